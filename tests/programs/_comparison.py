"""Run a program's batches through `exact`, on each route in turn, and through the loop, and give a verdict.

The tolerance is never loosened. Where the two differ, the loop runs again with its values disturbed in the last
digits. If it moves as far, the program sits on a tie or magnifies rounding, and neither result is the better one.
For a gradient, finite differences have the last word.
"""

import contextlib
import math
import re
import traceback
from pathlib import Path

import numpy as np

from anybatch import BatchError
from tests.programs._batches import corner, fill_of, pad
from tests.programs._loop import Loop, Outcome, is_float
from tests.programs._result import Result

TOLERANCE = 1e-4
_TRIALS = 8
_ON_HOST = ("eager", "host")
_GRAPHS = ("open", "static", "xla")
# Finite differences see through these, and would side with an engine that ignores them.
_SETS_GRADIENTS = re.compile("_gradient|Gradient|detach|no_grad|straight_through|running_sum")
# A compiled function raises the framework's own error, with these words in it.
_REFUSED_IN_THE_RUN = "exact cannot run some samples"
# The planner catches every exception, and gives it as the reason for a fallback or a refusal. Only the model's own
# Python may fail on unknown sizes, and not with the errors of a slip.
_CAUGHT = re.compile(
    r"(?<!the model) cannot be traced with unknown sizes"
    r"|unknown sizes \((Assertion|Attribute|Key|Name|UnboundLocal|Recursion)Error"
)


class _Wrong(Exception):
    """A broken promise that needs no comparison of values."""


def compare(framework, program):
    result = Result()
    model = framework.model(program)
    wrapper = model.wrapped()
    for batch in program.batches:
        _Comparison(framework, model, wrapper, program, batch, result).run()
        if result.failed:
            break
    return result


def distance(found, expected):
    """The largest difference, as a share of the array's scale."""
    if found is None or (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return math.inf
    found, expected = found.astype(np.float64), expected.astype(np.float64)
    differs = (found != expected) & ~(np.isnan(found) & np.isnan(expected))
    if not differs.any():
        return 0.0
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    return np.nan_to_num(np.abs(found[differs] - expected[differs]), nan=math.inf).max() / scale


class _Comparison:
    """One batch, by the loop and on each route."""

    def __init__(self, framework, model, wrapper, program, batch, result):
        self._framework = framework
        self._model = model
        self._wrapper = wrapper
        self._program = program
        self._batch = batch
        self._result = result
        self._samples = [framework.draw(sample, program.fields) for sample in batch.samples]
        self._rows = [
            row for row in range(len(batch.samples) + len(batch.fillers)) if row not in batch.fillers
        ]
        self._loop = Loop(framework, model, program, self._samples, only_weights=batch.only_weights)
        self._grad = batch.grad
        self._nearby = None
        self._before = model.state()

    def run(self):
        expected = self._run_loop()
        for route in self._framework.routes(self._batch):
            outcome, symptom, detail = self._judge(route, expected)
            self._model.set_state(self._before)
            self._result.runs[route, outcome] += 1
            if outcome in ("fallback", "refused"):
                self._result.batched = False
                self._result.reasons.append(f"{route}: {symptom}")
            if outcome not in ("batched", "fallback", "both raise"):
                self._result.note(outcome, symptom, f"route {route!r}: {detail}")
            if self._result.failed:
                break

    def _run_loop(self):
        """The loop's outcome or its error. Some functions have no derivative."""
        try:
            return self._loop.run(grad=self._grad)
        except Exception as error:
            if not self._grad:
                return error
        self._grad = False
        return self._run_loop()

    def _judge(self, route, expected):
        """One of `OUTCOMES`, a symptom and a detail."""
        try:
            returned, gradients = self._run_exact(route)
        except Exception as error:
            if isinstance(expected, Exception):
                return "both raise", "", ""
            return self._judge_error(route, error)
        if route == "xla" and self._marks_a_refusal(returned):
            return ("both raise" if isinstance(expected, Exception) else "refused"), "marked with NaN", ""
        if isinstance(expected, Exception):
            if any(words in str(expected) for words in self._framework.needless_errors):
                return "accepted", "", ""
            return "wrong", "only the loop raises", f"{type(expected).__name__}: {expected}"
        fallbacks = self._wrapper.fallbacks if route in _ON_HOST else []
        for reason in fallbacks:
            if _CAUGHT.search(reason):
                return "crashed", _without_numbers(reason), reason
        try:
            outputs = self._each_samples_outputs(route, returned, expected)
            found = Outcome(outputs, self._each_samples_gradients(gradients, expected), self._model.state())
        except _Wrong as error:
            return "wrong", error.args[0], " ".join(map(str, error.args[1:]))
        self._model.set_state(self._before)
        self._result.compared += 1
        self._result.differentiated += self._grad
        difference = self._difference(route, found, expected)
        if difference is not None:
            return difference
        return ("fallback", fallbacks[0], "") if fallbacks else ("batched", "", "")

    def _judge_error(self, route, error):
        text = str(error)
        if _CAUGHT.search(text):
            return "crashed", _without_numbers(text), "".join(traceback.format_exception(error))
        if _REFUSED_IN_THE_RUN in text:
            place = re.search("does not fit (.*)", text)
            return "refused", f"in the run, at {place[1]}" if place else "in the run", text
        # Once the loop has run, a sample that "fails in the model" has been given something else than it was there.
        # AutoGraph gives an error another type, and names the first in the text.
        if (isinstance(error, BatchError) or "BatchError: " in text) and "as it would alone" not in text:
            return (
                "refused",
                re.sub(r".*(traced sizes|BatchError): ", "", text, flags=re.DOTALL).partition("\n")[0],
                text,
            )
        if self._fails_as_a_graph(route):
            return "both raise", "", ""
        frame = traceback.extract_tb(error.__traceback__)[-1]
        symptom = f"{type(error).__name__} in {Path(frame.filename).name}, {frame.name}"
        return "crashed", symptom, f"{text}\n{''.join(traceback.format_exception(error))}"

    def _marks_a_refusal(self, returned):
        """XLA drops assertions. A sample for which another graph raises then has sizes of 0, and NaN for floats."""
        for y, table in [parts for parts in returned if len(parts) == 2]:
            has_mark = np.isnan(y).any() or not is_float(y) or not y.size
            if not has_mark or table[self._rows].any(1).all():
                return False
        before = self._model.state()
        try:
            self._run_exact("static")
        except Exception as error:
            return _REFUSED_IN_THE_RUN in str(error)
        finally:
            self._model.set_state(before)
        return False

    def _fails_as_a_graph(self, route):
        """TensorFlow's graphs reject some empty results that its eager mode gives, and XLA lacks some operations."""
        if route not in _GRAPHS:
            return False
        try:
            self._loop.run("xla" if route == "xla" else "static", grad=self._grad)
        except Exception as error:
            # The loop's steps are not converted by AutoGraph, so a Python branch on a tensor says nothing.
            return "OperatorNotAllowedInGraphError" not in repr(error)
        return False

    def _other_roundings(self, route):
        if self._nearby is None:
            self._nearby = list(self._loop.disturbed(_TRIALS, grad=self._grad))
        yield from self._nearby
        # XLA computes some of TensorFlow's operations differently.
        if route == "xla":
            with contextlib.suppress(Exception):
                yield self._loop.run(route, grad=self._grad)

    def _padded(self):
        """Each field's padded batch and its table, with the filler rows."""
        batches, tables = [], []
        count = len(self._rows) + len(self._batch.fillers)
        for field, arrays in zip(self._program.fields, zip(*self._samples)):
            padded, table = pad(arrays, field, self._batch.extra)
            batches.append(np.full((count, *padded.shape[1:]), fill_of(field), padded.dtype))
            tables.append(np.zeros((count, table.shape[1]), np.int32))
            batches[-1][self._rows], tables[-1][self._rows] = padded, table
        return batches, tables

    def _is_per_sample(self, route):
        return route in _ON_HOST and not self._batch.joined

    def _run_exact(self, route):
        batches, tables = self._padded()
        model, count = self._model, len(batches)

        def function(tensors):
            sizes = tables if route in _ON_HOST else tensors[count:]
            if self._is_per_sample(route):
                return self._per_sample_loss(model.call(self._wrapper.per_sample, tensors[:count], sizes))
            return self._joined_loss(*model.call(self._wrapper, tensors[:count], sizes))

        differentiated = [] if self._grad else None
        if self._grad and not self._batch.only_weights:
            differentiated = [index for index, batch in enumerate(batches) if is_float(batch)]
        open_axes = []
        for field in self._program.fields:
            open_axes.append([0] + [axis for axis, own in enumerate(field.axes, 1) if isinstance(own, str)])
        open_axes += [[0]] * count
        run = model.prepare(function, route, differentiated=differentiated, open_axes=open_axes)
        return run(batches + tables)

    def _per_sample_loss(self, results):
        results = [[] if outputs is None else outputs for outputs in results]
        return sum(self._framework.loss(y) for outputs in results for y in outputs if is_float(y)), results

    def _joined_loss(self, outputs, sizes):
        """With each output and its table. One that has none is the same for all samples, and each counts it."""
        loss = 0.0
        results = []
        for number, y in enumerate(outputs):
            table = sizes.get(str(number), sizes.get((number,)))
            results.append([y] if table is None else [y, table])
            if is_float(y):
                loss += self._framework.loss(y) * (len(self._rows) if table is None else 1)
        return loss, results

    def _each_samples_outputs(self, route, returned, expected):
        if self._is_per_sample(route):
            if any(returned[row] for row in self._batch.fillers):
                raise _Wrong("a filler row has outputs")
            return [returned[row] for row in self._rows]
        columns = []
        for parts, alone in zip(returned, zip(*expected.outputs), strict=True):
            columns.append(parts * len(alone) if len(parts) == 1 else self._unpadded(*parts, alone))
        return list(zip(*columns))

    def _unpadded(self, padded, table, alone):
        """Each sample's output. The batch lies along an axis of length 1 in the loop's, or along a new one in front."""
        if table[list(self._batch.fillers)].any():
            raise _Wrong("a filler row has sizes", table)
        readings = []
        if padded.ndim > alone[0].ndim:
            readings.append([padded[row][(*corner(table[row]), ...)] for row in self._rows])
        for axis in range(padded.ndim if padded.ndim == alone[0].ndim else 0):
            if padded.shape[axis] == len(table) and table.shape[1] < padded.ndim:
                moved = np.moveaxis(padded, axis, 0)
                readings.append([np.expand_dims(moved[row][corner(table[row])], axis) for row in self._rows])
        if not readings:
            raise _Wrong("an output has no batch axis", padded.shape, table)
        rows = min(readings, key=lambda rows: max(map(distance, rows, alone)))
        if np.count_nonzero(padded) != sum(map(np.count_nonzero, rows)):
            raise _Wrong("an output's padding is not zero", _brief(padded), table.tolist())
        if [row.size for row in rows] != table[self._rows].prod(1).tolist():
            raise _Wrong("an output is smaller than its sizes", padded.shape, table.tolist())
        return rows

    def _each_samples_gradients(self, gradients, expected):
        if gradients is None:
            return None
        is_defined = all(np.isfinite(gradient).all() for gradient in expected.gradients.values())
        for field in range(len(self._program.fields)):
            padded = gradients.pop(field, None)
            if padded is None:
                continue
            real = 0
            for position, row in enumerate(self._rows):
                gradients[position, field] = padded[row][corner(self._samples[position][field].shape)]
                real += np.count_nonzero(gradients[position, field])
            if is_defined and np.count_nonzero(padded) != real:
                raise _Wrong("the padding has a gradient", _brief(padded))
        return gradients

    def _difference(self, route, found, expected):
        """The verdict on the first output that differs, or else on the gradient that differs most."""
        ours, theirs = _parts(found), _parts(expected)
        distances = {}
        for (kind, name), array in ours.items():
            apart = distance(array, theirs[kind, name])
            if apart > TOLERANCE and (kind != "gradient" or _is_finite(expected.gradients, name)):
                distances[kind, name] = apart
        if not distances:
            return None
        part = next(iter(distances))
        kind, name = part
        if kind == "gradient":
            part = kind, name = max(distances, key=distances.get)
        detail = f"{kind} {name} is off by {distances[part]:.2g}"
        detail += f"\nexact: {_brief(ours[part])}\nloop:  {_brief(theirs[part])}"
        for other in self._other_roundings(route):
            if distance(_parts(other)[part], theirs[part]) >= min(distances[part] / 4, 1e-2):
                return "ill-conditioned", kind, detail
        if kind == "gradient" and self._is_the_loops_fault(name, ours[part], theirs[part]):
            self._result.loop_faults += 1
            return None
        return "wrong", kind, detail

    def _is_the_loops_fault(self, name, ours, theirs):
        """A framework's own backward pass can be wrong. Finite differences must side with `exact` clearly."""
        is_derivative = not any(_SETS_GRADIENTS.search(step.code) for step in self._program.steps)
        if not is_derivative or not math.isfinite(distance(ours, theirs)):
            return False
        gap = np.linalg.norm(ours - theirs)
        direction = (ours - theirs) / gap
        return abs(self._loop.slope(name, direction) - np.vdot(ours, direction)) < gap / 5


def _parts(outcome):
    parts = {}
    for position, outputs in enumerate(outcome.outputs):
        for number, output in enumerate(outputs):
            parts["output", (position, number)] = output
    for kind, arrays in [("state", outcome.state), ("gradient", outcome.gradients or {})]:
        for name, array in arrays.items():
            parts[kind, name] = array
    return parts


def _is_finite(gradients, name):
    """Whether a gradient is defined. How far a NaN spreads within its own sample is not promised."""
    related = [name]
    for other in gradients:
        if isinstance(other, tuple) and (isinstance(name, str) or other[0] == name[0]):
            related.append(other)
    return all(np.isfinite(gradients[other]).all() for other in related)


def _without_numbers(text):
    return re.sub(r"\d+", "N", text.strip().partition("\n")[0])


def _brief(array):
    return f"{array.dtype} {list(array.shape)} {array.astype(np.float64).ravel()[:16].round(4).tolist()}"
