"""State and side effects that are not plain attributes of a layer. None may be frozen, or be left with a stand-in."""

import array
import builtins
import contextvars
import datetime
import functools
import itertools
import logging
import multiprocessing
import os
import queue
import random
import signal
import threading
import time
from collections import UserDict
from dataclasses import dataclass
from random import random as draw
from time import perf_counter
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from paddle import in_dynamic_mode, nn

from anybatch import BatchError, BatchWarning
from anybatch.paddle import exact
from tests.paddle_exact.compare import assert_exact, noise, pad
from tests.paddle_exact.test_python import SEQUENCES, Module, named

GAIN = 2.0


class Helpers:
    gain = 2.0

    def method(self):
        return GAIN

    @staticmethod
    def static():
        return GAIN

    @property
    def attribute(self):
        return GAIN


class Derived(Helpers):
    pass


class Settings(dict):
    pass


@dataclass(slots=True)
class Slotted:
    gain: object = 2.0


def with_a_default(*, gains=[2.0]):  # noqa: B006
    return gains[0]


def chain(depth):
    return SimpleNamespace(gain=2.0) if depth == 0 else SimpleNamespace(inner=chain(depth - 1))


def settings():
    made = Settings()
    made.gain = 2.0
    return made


def set_global(held, patch):
    patch.setitem(globals(), "GAIN", 3.0)


def set_gain(held, patch):
    held.gain = 3.0


def set_item(held, patch):
    held[7] = 3.0


PLACES = {
    "a method of an object": (Derived, lambda held: held.method(), set_global),
    "a static method": (Derived, lambda held: held.static(), set_global),
    "a property": (Derived, lambda held: held.attribute, set_global),
    "a base class": (
        Derived,
        lambda held: held.gain,
        lambda held, patch: patch.setattr(Helpers, "gain", 3.0),
    ),
    "a slot": (Slotted, lambda held: held.gain, set_gain),
    "an attribute of a dict": (settings, lambda held: held.gain, set_gain),
    "a deep object": (
        lambda: chain(4),
        lambda held: held.inner.inner.inner.inner.gain,
        lambda held, patch: set_gain(held.inner.inner.inner.inner, patch),
    ),
    "a UserDict": (lambda: UserDict(a=2.0), lambda held: held["a"], lambda held, patch: held.update(a=3.0)),
    "a scheduler": (
        lambda: paddle.optimizer.lr.StepDecay(1.0, 1),
        lambda held: held(),
        lambda held, patch: held.step(),
    ),
    "a keyword's default": (
        lambda: with_a_default,
        lambda held: held(),
        lambda held, patch: patch.setitem(held.__kwdefaults__, "gains", [3.0]),
    ),
    "the environment": (
        tuple,
        lambda held: float(os.environ.get("GAIN_OF_A_TEST", 2)),
        lambda held, patch: patch.setenv("GAIN_OF_A_TEST", "3"),
    ),
    "a long list": (lambda: [2.0] * 5000, lambda held: held[7], set_item),
    "a long dict": (lambda: dict.fromkeys(range(5000), 2.0), lambda held: held[7], set_item),
    "a list in a long list": (
        lambda: [[2.0] * 8 for _ in range(5000)],
        lambda held: held[0][7],
        lambda held, patch: set_item(held[0], patch),
    ),
    "a long UserDict": (lambda: UserDict.fromkeys(range(5000), 2.0), lambda held: held[7], set_item),
    "an array of Python's": (lambda: array.array("d", [2.0] * 8), lambda held: held[7], set_item),
    "shared memory": (lambda: multiprocessing.Array("d", [2.0] * 8), lambda held: held[7], set_item),
    "a thread's own object": (threading.local, lambda held: getattr(held, "gain", 2.0), set_gain),
    "a context variable": (
        lambda: contextvars.ContextVar("gain"),
        lambda held: held.get(2.0),
        lambda held, patch: held.set(3.0),
    ),
    "a class of Paddle's": (
        nn.Identity,
        lambda held: held(paddle.ones([1])),
        lambda held, patch: patch.setattr(nn.Identity, "forward", lambda self, x: x * 3),
    ),
}


@pytest.mark.parametrize(("make", "read", "change"), PLACES.values(), ids=PLACES.keys())
def test_a_change_is_seen_in(make, read, change, monkeypatch):
    model = Module(lambda self, x: x * read(self.held), held=make())
    fast = exact(model, strict=True)
    before = fast(*pad(SEQUENCES)).numpy()
    change(model.held, monkeypatch)
    assert not np.allclose(fast(*pad(SEQUENCES)).numpy(), before)
    assert_exact(model, SEQUENCES, fast=fast)


NUMBERS = {
    "imported by name": lambda self: draw(),
    "kept as a method": lambda self: self.draw(),
    "a rare distribution": lambda self: random.betavariate(1, 1),
    "a rare one of NumPy's": lambda self: np.random.standard_normal(),
    "a new generator": lambda self: random.Random().random(),
    "a new one of NumPy's": lambda self: np.random.default_rng().random(),
    "an iterator": lambda self: next(self.steps),
}


@named(NUMBERS)
def test_a_number_that_each_call_makes_anew_is_not_frozen(function):
    model = Module(lambda self, x: x * function(self), draw=random.random, steps=itertools.count())
    fast = exact(model)
    with pytest.warns(BatchWarning, match=r"draws random numbers|a call changes|calls next\(\)"):
        first = fast(*pad(SEQUENCES))
    assert not np.array_equal(fast(*pad(SEQUENCES)), first)
    assert type(draw) is type(len)


def test_a_draw_that_is_named_but_not_made_costs_nothing():
    def function(self, x):
        return x * draw() if self.training else x

    model = Module(function)
    model.eval()
    assert_exact(model, SEQUENCES)


@functools.lru_cache
def positions(length):
    return paddle.arange(length, dtype="float32")


def in_a_slot(self, x):
    if self.held.gain is None:
        self.held.gain = paddle.ones([4])
    return x * self.held.gain


def in_a_class(self, x):
    if type(self).table is None:
        type(self).table = paddle.ones([4])
    return x * self.table


@named({"lru_cache": lambda self, x: x * positions(4), "a slot": in_a_slot, "a class": in_a_class})
def test_a_cache_is_filled_with_real_tensors_and_then_serves_the_batch(function):
    class Caching(Module):
        table = None

    positions.cache_clear()
    model = Caching(function, held=Slotted(None))
    fast = exact(model)
    with pytest.warns(BatchWarning, match="a call changes"):
        fast(*pad(SEQUENCES))
    assert_exact(model, SEQUENCES, fast=fast)
    assert fast.fallbacks == ()


def test_a_queue_and_a_new_global_get_real_tensors():
    def reports(self, x):
        global LATEST
        LATEST = x
        self.queue.put(x)
        return x

    model = Module(reports, queue=queue.Queue())
    with pytest.warns(BatchWarning, match="a call changes"):
        exact(model)(*pad(SEQUENCES))
    assert {type(x) for x in [globals().pop("LATEST"), *model.queue.queue]} == {paddle.Tensor}


def test_a_stand_in_that_nothing_finds_stays_safe_to_touch():
    hidden = queue.SimpleQueue()
    exact(lambda x: hidden.put(x) or x * 2)(*pad(SEQUENCES))
    exact(lambda x: x.astype("int64"))(*pad(SEQUENCES))
    assert hidden.get().dtype == paddle.float32


QUESTIONS = {
    "in_dynamic_mode imported by name": lambda x: in_dynamic_mode(),
    "is_tensor of a size": lambda x: paddle.is_tensor(x.shape[1]),
    "hasattr of a size": lambda x: hasattr(x.shape[1], "__len__") or hasattr(x.shape[1], "shape"),
    "the type of a tensor": lambda x: type(x) is paddle.Tensor,
    "the type of a size": lambda x: type(x.shape[1]) is int,
    "the type of a fraction of a size": lambda x: type(x.shape[1] / 2) is float,
    "the type of a shape": lambda x: type(x.shape) is getattr(paddle, "Size", list),
    "the type of a class": lambda x: type(int) is type and isinstance(int, type),
    "whether a tensor is a value of a program": lambda x: isinstance(x, paddle.pir.Value),
    "whether it is one or the other": lambda x: isinstance(x, (paddle.pir.Value, paddle.Tensor)),
    "the class of a shape": lambda x: isinstance(x.shape, getattr(paddle, "Size", list)),
}


@named(QUESTIONS)
def test_the_answer_is_that_of_a_plain_call(function):
    assert_exact(lambda x: x * (1 + function(x)), SEQUENCES)
    assert not {"type", "isinstance"} & globals().keys()


@pytest.mark.parametrize("pick", [lambda x: x, lambda x: x.tanh()], ids=["the input", "a result"])
def test_the_model_sees_whether_its_input_needs_a_gradient(pick):
    fast = exact(lambda x: x * (2 if pick(x).stop_gradient else 3), strict=True)
    batch, sizes = pad(SEQUENCES)
    for stops, factor in [(True, 2), (False, 3), (True, 2)]:
        batch.stop_gradient = stops
        np.testing.assert_allclose(fast.per_sample(batch, sizes)[0].numpy()[0], SEQUENCES[0] * factor)


def test_a_long_list_is_watched_if_a_computed_name_may_reach_it():
    model = Module(lambda self, x: x * getattr(self, f"table{len(x.shape)}")[7], table3=[2.0] * 5000)
    fast = exact(model, strict=True)
    fast(*pad(SEQUENCES))
    model.table3[7] = 3.0
    assert_exact(model, SEQUENCES, fast=fast)


def test_a_long_list_that_no_code_names_is_not_watched():
    traces = queue.SimpleQueue()
    model = Module(lambda self, x: traces.put(1) or x, vocabulary=list(range(5000)))
    fast = exact(model, strict=True)
    fast(*pad(SEQUENCES))
    before = traces.qsize()
    model.vocabulary[7] = -1
    fast(*pad(SEQUENCES))
    assert traces.qsize() == before


CLOCKS = {
    "time": lambda self: time.time(),
    "imported by name": lambda self: perf_counter(),
    "kept in an attribute": lambda self: self.clock(),
    "datetime": lambda self: datetime.datetime.now().second,
}


@named(CLOCKS)
def test_the_time_is_not_frozen(function):
    model = Module(lambda self, x: x + function(self), clock=time.monotonic)
    with pytest.raises(BatchError, match="reads the clock"):
        exact(model, strict=True)(*pad(SEQUENCES))


def read_with_open(path):
    with open(path) as file:
        return float(file.read())


FILE_READERS = {
    "open": read_with_open,
    "pathlib": lambda path: float(path.read_text()),
    "NumPy": lambda path: float(np.loadtxt(path)),
    "NumPy's bytes": lambda path: float(np.fromfile(path, "uint8")[0]),
    "its size": lambda path: os.path.getsize(path),
}


@named(FILE_READERS)
def test_a_file_is_read_in_each_call(function, tmp_path):
    path = tmp_path / "gain.txt"
    path.write_text("2")
    model = Module(lambda self, x: x * function(path))
    fast = exact(model)
    with pytest.warns(BatchWarning, match="uses a file"):
        fast(*pad(SEQUENCES))
    path.write_text("3.5")
    assert_exact(model, SEQUENCES, fast=fast)


def test_a_stored_array_is_loaded_in_each_call(tmp_path):
    path = tmp_path / "gain.npy"
    np.save(path, 2.0)
    with pytest.raises(BatchError, match="uses a file"):
        exact(Module(lambda self, x: x * float(np.load(path))), strict=True)(*pad(SEQUENCES))


def test_a_trace_changes_no_builtin(capsys):
    before = dict(vars(builtins))

    def forward(self, x):
        print([name for name, value in before.items() if vars(builtins)[name] is not value])
        return x * 2 if type(x.shape[1]) is int else x

    exact(Module(forward), strict=True)(*pad(SEQUENCES))
    assert set(capsys.readouterr().out.split()) == {"[]"}
    assert "type" not in globals()


def test_logging_and_an_unused_clock_cost_nothing():
    logger = logging.getLogger(__name__)
    assert_exact(Module(lambda self, x: logger.warning("called") or x, clock=time.monotonic), SEQUENCES)


def count_in_an_object(self, x):
    self.held.gain += 1
    return x * self.held.gain


def count_in_a_list(self, x):
    self.history.append(1)
    return x * len(self.history)


def count_in_an_array(self, x):
    self.counts[0] += 1
    return x * float(self.counts[0])


def count_in_an_attribute(self, x):
    self.calls += 1
    return x * self.calls


SIDE_EFFECTS = {
    "an object": count_in_an_object,
    "a list": count_in_a_list,
    "an array": count_in_an_array,
    "an attribute": count_in_an_attribute,
    "a buffer": lambda self, x: x * self.total.add_(paddle.ones([1])).clone(),
    "a generator of NumPy's": lambda self, x: x * self.rng.random(),
    "a generator of Python's": lambda self, x: x * self.generator.random(),
}


@named(SIDE_EFFECTS)
def test_a_trace_leaves_no_side_effect_of_its_own(function):
    def make():
        generators = {"rng": np.random.default_rng(0), "generator": random.Random(0)}
        counters = {"counts": np.zeros(1), "calls": 0, "total": paddle.zeros([1])}
        return Module(function, held=Slotted(), history=[], **counters, **generators)

    looped, fast = make(), exact(make())
    with pytest.warns(BatchWarning, match="a call changes|sets the attribute|writes to"):
        results = fast.per_sample(*pad(SEQUENCES)) + fast.per_sample(*pad(SEQUENCES))
    for result, sample in zip(results, SEQUENCES * 2):
        np.testing.assert_allclose(result.numpy(), looped(paddle.to_tensor(sample[None])).numpy(), atol=1e-5)


def test_what_another_thread_writes_during_a_trace_stays():
    requests, replies, written = queue.SimpleQueue(), queue.SimpleQueue(), []

    def serve():
        while requests.get():
            written.append("kept")
            replies.put(True)

    def model(x):
        if not written:
            requests.put(True)
            replies.get()
        return x * 2

    thread = threading.Thread(target=serve)
    thread.start()
    try:
        with pytest.raises(BatchError, match="a call changes"):
            exact(model, strict=True)(*pad(SEQUENCES))
    finally:
        requests.put(False)
        thread.join()
    assert written == ["kept"]


UNANSWERABLE = {
    "attribute 'grad'": lambda x: hasattr(x, "grad"),
    "seeds Paddle": lambda x: paddle.seed(0) is None,
}


@pytest.mark.parametrize(("reason", "function"), UNANSWERABLE.items(), ids=UNANSWERABLE.keys())
def test_what_a_trace_cannot_answer_runs_one_sample_at_a_time(reason, function):
    def model(x):
        return x * (1 + function(x))

    with pytest.warns(BatchWarning, match=reason):
        assert_exact(model, SEQUENCES, fast=exact(model))


def with_a_hook(self, x):
    hook = self.linear.register_forward_post_hook(lambda layer, inputs, output: output * 2)
    y = self.linear(x)
    hook.remove()
    return y


def frozen_for_a_moment(pick):
    def function(self, x):
        y = x * 2
        pick(self, y).stop_gradient = True
        first = self.linear(y)
        pick(self, y).stop_gradient = False
        return first + self.linear(y).tanh()

    return function


UNDONE = {
    "a hook": with_a_hook,
    "a frozen weight": frozen_for_a_moment(lambda self, y: self.linear.weight),
    "a frozen weight from parameters()": frozen_for_a_moment(lambda self, y: self.parameters()[0]),
    "a frozen result": frozen_for_a_moment(lambda self, y: y),
}


@named(UNDONE)
def test_what_a_call_does_and_then_undoes_is_not_left_half_done(function):
    model = Module(function)
    fast = exact(model)
    with pytest.warns(BatchWarning, match="adds a hook|stop_gradient|pass again"):
        fast(*pad(SEQUENCES))
    assert not model.linear.weight.stop_gradient
    assert_exact(model, SEQUENCES, fast=fast)
    expected = Module(function)(paddle.to_tensor(SEQUENCES[0][None]))
    np.testing.assert_allclose(fast.per_sample(*pad(SEQUENCES))[0], expected, atol=1e-6)


def test_a_shape_in_the_output_is_each_samples_own():
    results = exact(lambda x: (x, x.shape[1:]), strict=True).per_sample(*pad(SEQUENCES))
    assert [tuple(map(int, shape)) for _, shape in results] == [sample.shape for sample in SEQUENCES]


def test_an_attribute_that_becomes_a_parameter_can_be_read_again():
    model = nn.utils.weight_norm(nn.Linear(4, 4))
    fast = exact(model, strict=True)
    fast(*pad(SEQUENCES))
    nn.utils.remove_weight_norm(model)
    assert_exact(model, SEQUENCES, fast=fast)


@pytest.mark.parametrize("counts", [[3, 1, 1, 1], [1, 2, 1, 3, 2]])
def test_tile_takes_five_axes(counts):
    assert_exact(lambda x: x.tile(counts), noise((2, 3, 4, 5), (2, 2, 3, 4)))


def test_an_interrupt_waits_until_paddle_can_take_it():
    reached = queue.SimpleQueue()

    def interrupted(x):
        signal.raise_signal(signal.SIGINT)
        reached.put(True)
        return x * 2

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            exact(interrupted)(*pad(SEQUENCES))
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    assert reached.get_nowait()
    assert paddle.in_dynamic_mode()


def test_static_mode_is_refused():
    fast, batch = exact(nn.Tanh()), pad(SEQUENCES)
    paddle.enable_static()
    try:
        with pytest.raises(RuntimeError, match="only in dynamic mode"):
            fast(*batch)
    finally:
        paddle.disable_static()
