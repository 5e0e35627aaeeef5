"""Run batches through `exact`, on each route in turn, and through the loop, and give a verdict."""

import itertools
import math
import traceback
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import torch

from anybatch import BatchError
from anybatch.torch import exact
from tests.exact.programs._disputes import TOLERANCE, distance, disturbed_loops, judge_gradient
from tests.exact.programs._loop import (
    Outcome,
    buffers_of,
    float64,
    gradients_of,
    run_loop,
    set_buffers,
    training_norms,
)
from tests.exact.programs._program import draw, initialise
from tests.exact.routes import ROUTES, as_if_large
from tests.programs import Result, corner, pad

# The engine catches its own exceptions, runs the loop, and says this in a fallback or a refusal.
_CAUGHT = "fails on a batch"
# PyTorch rejects these for how a tensor lies in memory. Their meaning is clear, and `exact` computes it.
_ABOUT_MEMORY = ("view size is not compatible", "a function that returns multiple views")


class _Wrong(Exception):
    """A broken promise that needs no comparison with the loop."""


def check_program(program):
    model_class = program.model_class()
    return check(model_class, program.fields, program.batches, stops_gradients=program.stops_gradients)


def check(model_class, fields, batches, *, stops_gradients=False):
    result = Result()
    with float64():
        model = initialise(model_class())
        wrappers = {route: exact(model, with_sizes=True, route=route) for route in ROUTES}
        for batch in batches:
            seed = batch.samples[0].seed
            with as_if_large(seed) if seed % 2 else nullcontext():
                _Comparison(model, fields, batch, result, stops_gradients).run(wrappers)
            if result.failed:
                break
    return result


class _Comparison:
    """One batch, by the loop and on each route."""

    def __init__(self, model, fields, batch, result, stops_gradients):
        self._model = model
        self._fast = None
        self._fields = fields
        self._batch = batch
        self._result = result
        self._stops_gradients = stops_gradients
        self._samples = [draw(sample, fields) for sample in batch.samples]
        self._nearby = None

    def run(self, wrappers):
        before = after = buffers_of(self._model)
        try:
            expected = run_loop(self._model, self._samples, grad=self._batch.grad)
        except Exception as error:
            expected = error
        if not isinstance(expected, Exception) and not _are_usable(expected.outputs):
            return
        for route, self._fast in wrappers.items():
            set_buffers(self._model, before)
            if isinstance(expected, Exception):
                self._expect_error(expected)
            else:
                after = self._run_route(expected, before)
            if self._result.failed:
                self._result.detail = f"route {route!r}: {self._result.detail}"
                break
        set_buffers(self._model, after)

    def _run_route(self, expected, before):
        """Gives the buffers to go on with."""
        try:
            found = self._run_exact(expected)
        except Exception as error:
            set_buffers(self._model, before)
            self._note_error(error)
            return before
        set_buffers(self._model, before)
        self._note_fallbacks()
        self._compare(found, expected)
        return found.buffers

    def _expect_error(self, error):
        # The loop's inputs need gradients, which may be why it raises.
        self._batch = replace(self._batch, only_weights=False)
        try:
            self._call(self._fast.per_sample)
        except Exception:
            return
        if any(words in str(error) for words in _ABOUT_MEMORY):
            self._result.note("accepted")
        elif any(self._disturbed()):
            self._result.note("ill-conditioned")
        else:
            self._result.note("wrong", "only the loop raises", f"{type(error).__name__}: {error}")

    def _note_error(self, error):
        if isinstance(error, _Wrong):
            self._result.note("wrong", str(error))
        elif _CAUGHT in str(error):
            self._result.note("crashed", _CAUGHT, str(error))
        elif isinstance(error, BatchError) and training_norms(self._model):
            self._result.note("refused", "BatchNorm", str(error))
        elif not all(self._disturbed()):
            self._result.note("ill-conditioned")
        else:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            symptom = f"{type(error).__name__} in {Path(frame.filename).name}, {frame.name}"
            self._result.note("crashed", symptom, str(error))

    def _note_fallbacks(self):
        for fallback in self._fast.fallbacks:
            self._result.batched = False
            if _CAUGHT in fallback:
                self._result.note("crashed", _CAUGHT, fallback)

    def _call(self, function):
        """What the wrapper returns for the batch, and the padded tensors that it was given."""
        inputs = []
        sizes = []
        for field, tensors in zip(self._fields, zip(*self._samples)):
            arrays = [tensor.detach().numpy() for tensor in tensors]
            padded, table = map(torch.from_numpy, pad(arrays, field, self._batch.extra))
            is_constant = field.integer or self._batch.only_weights
            inputs.append(padded.requires_grad_(self._batch.grad and not is_constant))
            sizes.append(table)
        copies = [padded.detach().clone() for padded in inputs]
        with torch.set_grad_enabled(self._batch.grad):
            returned = function(*inputs, tuple(sizes))
        for padded, copy in zip(inputs, copies):
            if not torch.equal(padded.detach().nan_to_num(77), copy.nan_to_num(77)):
                raise _Wrong("an input is modified")
        return returned, inputs

    def _outputs(self, expected):
        if not self._batch.joined or not _can_join(expected.outputs):
            return self._call(self._fast.per_sample)
        try:
            (padded, sizes), inputs = self._call(self._fast)
        except BatchError as error:
            # Where nothing tells which axis is the batch's, the error asks for this.
            if ".per_sample(" not in str(error):
                raise
            return self._call(self._fast.per_sample)
        return _unpadded(padded, list(sizes.values()), expected.outputs), inputs

    def _run_exact(self, expected):
        outputs, inputs = self._outputs(expected)
        if list(map(len, outputs)) != list(map(len, expected.outputs)):
            raise _Wrong("the outputs have another structure")
        found = Outcome(outputs, buffers_of(self._model))
        if expected.gradients is not None:
            found.gradients = self._gradients(outputs, inputs, expected.gradients)
        return found

    def _gradients(self, outputs, inputs, expected):
        leaves = dict(self._model.named_parameters())
        for field, padded in enumerate(inputs):
            if padded.requires_grad:
                leaves[field] = padded
        gradients = gradients_of(outputs, leaves) if leaves else {}
        for field in range(len(inputs)):
            for position, row in enumerate(gradients.pop(field, ())):
                real = row[corner(self._samples[position][field].shape)]
                gradients[position, field] = real
                if row.count_nonzero() != real.count_nonzero() and _is_finite(expected, (position, field)):
                    raise _Wrong("the padding has a gradient")
        return gradients

    def _compare(self, found, expected):
        self._result.compared += 1
        for position, tensors in enumerate(expected.outputs):
            for number in range(len(tensors)):
                if not self._agree("output", (position, number), found, expected):
                    return
        for name in expected.buffers:
            if not self._agree("buffer", name, found, expected):
                return
        if expected.gradients is None:
            return
        self._result.differentiated += 1
        for name in expected.gradients:
            if isinstance(name, str) or not self._batch.only_weights:
                self._agree("gradient", name, found, expected)

    def _agree(self, kind, name, found, expected):
        ours = _part(found, kind, name)
        theirs = _part(expected, kind, name)
        apart = distance(ours, theirs)
        if apart <= TOLERANCE or (kind == "gradient" and not _is_finite(expected.gradients, name)):
            return True
        winner = "loop"
        for outcome in self._disturbed():
            if outcome is None or distance(_part(outcome, kind, name), theirs) >= min(apart / 10, 1e-3):
                winner = "both"
        if winner == "loop" and kind == "gradient":
            winner = judge_gradient(
                self._model, self._samples, name, ours, theirs, stops_gradients=self._stops_gradients
            )
        if winner == "exact":
            self._result.loop_faults += 1
        elif winner == "both":
            self._result.note("ill-conditioned")
        else:
            detail = f"{kind} {name} is off by {apart:.2g}\nexact: {_brief(ours)}\nloop:  {_brief(theirs)}"
            self._result.note("wrong", kind, detail)
        return winner == "exact"

    def _disturbed(self):
        if self._nearby is None:
            self._nearby = disturbed_loops(self._model, self._samples, grad=self._batch.grad)
        return self._nearby


def _part(outcome, kind, name):
    if kind == "output":
        return outcome.outputs[name[0]][name[1]]
    if kind == "buffer":
        # Whether the mean of infinities is NaN depends on how they lie in memory.
        return outcome.buffers[name].nan_to_num(math.inf, math.inf, math.inf)
    return (outcome.gradients or {}).get(name)


def _is_finite(gradients, name):
    """Whether a gradient is defined. How far a NaN spreads within its own sample is not promised."""
    related = [name]
    for other in gradients:
        if isinstance(other, tuple) and (isinstance(name, str) or other[0] == name[0]):
            related.append(other)
    return all(gradients[other].isfinite().all() for other in related)


def _are_usable(outputs):
    """Autograd rejects any use of a result of `split` or `unbind` whose base has been edited since."""
    try:
        for tensor in itertools.chain(*outputs):
            tensor.clone()
    except RuntimeError:
        return False
    return True


def _can_join(outputs):
    """Whether each output has one rank and type in all samples."""
    return all(len({(x.ndim, x.dtype) for x in tensors}) == 1 for tensors in zip(*outputs))


def _unpadded(padded, tables, expected):
    """Each sample's outputs, cut from the padded ones."""
    columns = []
    for tensor, table, alone in zip(padded, tables, zip(*expected), strict=True):
        # The batch lies along an axis of length 1 in the loop's output, or along a new one in front.
        readings = []
        if tensor.ndim > alone[0].ndim:
            readings.append(_rows(tensor, table))
        else:
            for axis in range(tensor.ndim):
                if tensor.shape[axis] == len(alone):
                    readings.append([row.unsqueeze(axis) for row in _rows(tensor.movedim(axis, 0), table)])
        if not readings:
            raise _Wrong("an output has no batch axis")
        rows = min(readings, key=lambda rows: max(map(distance, rows, alone)))
        if tensor.count_nonzero() != sum(row.count_nonzero() for row in rows):
            raise _Wrong("an output's padding is not zero")
        columns.append(rows)
    return [list(outputs) for outputs in zip(*columns)]


def _rows(tensor, table):
    return [row[corner(shape)] for row, shape in zip(tensor, table.tolist(), strict=True)]


def _brief(tensor):
    if not isinstance(tensor, torch.Tensor):
        return repr(tensor)
    values = [round(value, 4) if math.isfinite(value) else value for value in tensor.flatten()[:12].tolist()]
    return f"{tensor.dtype} {list(tensor.shape)} {values}"
