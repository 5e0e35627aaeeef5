"""Running one window of samples in a framework that traces its models.

Samples are padded on the host, and run through `exact`, which tells each output's batch axis and sizes. Where there
is no `exact`, only samples of equal shapes share a batch, which is a plain call. That needs no padding, but a model
could still mix its samples, so the first batch of each kind is compared with two of its samples alone.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

import numpy as np

from anybatch._backends import backend_of, get_backend
from anybatch._core import Array, BatchError, Tree, dtype_kind, evaluating, storage_dtype
from anybatch._exact._ir import Tensor
from anybatch._exact._predict._axes import Axes, KnownAxes, Shapes, unknown_axis_error
from anybatch._exact._predict._equal_shapes import require_same, row_of
from anybatch._exact._predict._fixes import failure_text, inputs_advice, no_tensor_error
from anybatch._exact._predict._items import (
    MODEL_IO,
    PreparedSample,
    SampleKind,
    count_elements,
    identity_of,
    rows_within_budget,
)
from anybatch._exact._predict._padding import HostArray, as_data, on_host, own_part, pad, sizes_by_path
from anybatch._exact._predict._runner import SampleOutput, WindowRunner
from anybatch._exact._predict._signature import SignatureReader
from anybatch._exact._predict._static_shapes import StaticShape, StaticShapePlanner
from anybatch._exact._traced import BatchOutputs, TracedExact
from anybatch._plan import check_integer


class ArrayRunner(WindowRunner):
    """A framework names itself, and overrides the public methods whose defaults do not suit it."""

    framework: str

    def __init__(
        self,
        model: Callable[..., Tree],
        exact: TracedExact | None,
        *,
        batch_size: int,
        budget: float | None,
        keep_batch_axis: bool,
        strict: bool,
        max_shapes: int | None = None,
    ) -> None:
        """`exact` runs `model` and pools nothing. With `max_shapes`, batches have few shapes and filler rows."""
        super().__init__(SignatureReader(model), batch_size, budget, strict=strict)
        self.model = model
        self._exact = exact
        if exact is not None:
            # A warning is for the caller of `predict`, and a batch of one loses nothing by a fallback.
            exact.warns = False
        self._keep_batch_axis = keep_batch_axis
        if max_shapes is not None:
            max_shapes = check_integer("max_shapes", max_shapes, 1)
        self._max_shapes = max_shapes
        self._planners: dict[SampleKind, StaticShapePlanner] = {}
        self._static_shape: StaticShape | None = None
        """That of the planned batch which is running."""
        self._axes = KnownAxes()
        self._compared: set[SampleKind] = set()
        self._slowdowns: dict[str, bool] = {}
        """Why samples of a batch ran one at a time, and whether the user has been warned."""

    def call_model(self, args: tuple[Tree, ...], kwargs: dict[str, Tree]) -> Tree:
        """A plain call in evaluation mode."""
        return self.model(*args, **kwargs)

    def evaluating(self) -> AbstractContextManager[object]:
        return evaluating(self.model)

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, MemoryError)

    def with_message(self, error: Exception, text: str) -> Exception:
        """The model's own error with a text that names the sample."""
        error.args = (text, *error.args[1:])
        return error

    def to_framework(self, values: Array, dtype: str) -> Tensor:
        """A NumPy array that nothing else holds, as an input or a result."""
        return get_backend(self.framework).from_numpy(values, dtype)

    def surely_runs(self, args: tuple[Tree, ...], kwargs: dict[str, Tree]) -> bool:
        """True if there is a cheaper way than a plain call to tell that the model takes these arguments."""
        return False

    def prepare(self, position: int, sample: Tree) -> PreparedSample:
        value = MODEL_IO.map(as_data, self._reader.taken(sample))
        arrays = []
        outline = []
        constants = []
        for path, leaf in MODEL_IO.leaves_with_paths(value):
            if isinstance(leaf, HostArray):
                arrays.append(leaf)
                outline.append((path, len(leaf.shape), leaf.dtype))
            else:
                constants.append((path, identity_of(leaf)))
        if not arrays:
            raise no_tensor_error(position, sample)
        shapes = [array.shape for array in arrays]
        return PreparedSample(
            position, sample, value, arrays, shapes, SampleKind(tuple(outline), tuple(constants))
        )

    def count_bytes(self, values: Tree) -> int:
        total = 0
        for _, leaf in MODEL_IO.leaves_with_paths(values):
            backend = backend_of(leaf)
            if isinstance(leaf, HostArray):
                total += leaf.values.nbytes
            elif backend is not None and backend.dtype_name(leaf) != "object":
                total += int(np.prod(leaf.shape)) * storage_dtype(backend.dtype_name(leaf)).itemsize
        return total

    def _plan(self, items: list[PreparedSample]) -> Iterator[list[PreparedSample]]:
        if self._exact is None:
            yield from self._plan_equal_shapes(items)
        elif self._max_shapes is None:
            yield from super()._plan(items)
        else:
            for shape, batch in self._planner(items[0], self._max_shapes).plan(items):
                self._static_shape = shape
                yield [item._replace(shapes=list(shape.shapes)) for item in batch]

    def _planner(self, item: PreparedSample, max_shapes: int) -> StaticShapePlanner:
        # Other values, such as a text, may make every sample a kind of its own, but do not change the shapes.
        key = SampleKind(item.kind.tensors)
        if key not in self._planners:
            has_tokens = _holds_tokens(item)
            self._planners[key] = StaticShapePlanner(
                self.batch_size, self._budget, max_shapes, has_tokens=has_tokens
            )
        return self._planners[key]

    def _plan_equal_shapes(self, items: list[PreparedSample]) -> Iterator[list[PreparedSample]]:
        by_shape: dict[tuple[tuple[int, ...], ...], list[PreparedSample]] = {}
        for item in items:
            by_shape.setdefault(tuple(item.shapes), []).append(item)
        for equal in by_shape.values():
            rows = rows_within_budget(self.batch_size, self._budget, count_elements(equal[:1]))
            for start in range(0, len(equal), rows):
                yield equal[start : start + rows]

    def _width(self, batch: list[PreparedSample], why_alone: str | None) -> tuple[int, str]:
        width, reason = super()._width(batch, why_alone)
        if self._exact is None and len(batch) == 1 and not (why_alone or self._batch_failure):
            reason = "only equal shapes share a batch, and no other sample of this shape was left"
        return width, reason

    def _fallbacks(self) -> Sequence[str]:
        if self._exact is None:
            return ()
        return self._exact.fallbacks

    def _alone(self, item: PreparedSample) -> SampleOutput:
        if self._exact is None or self._batch_failure is not None:
            return self._call(item), None
        try:
            return self._through_exact([item])[0]
        except Exception as error:
            failure = error
        # If the model rejects the sample, this raises the model's own error.
        output = self._call(item)
        if self._strict and not self.is_out_of_memory(failure):
            raise failure
        return output, None

    def _call(self, item: PreparedSample) -> Tree:
        try:
            return self._call_on_equal_shapes([item])
        except Exception as error:
            text = failure_text(error, item)
            if not isinstance(item.value, HostArray):
                text += inputs_advice(item, list(_shapes(item.value)))
            named = self.with_message(error, text)
            if named is error:
                raise
            raise named from error

    def _try_each(self, items: list[PreparedSample]) -> None:
        for item in items:
            if not self.surely_runs(*self._stacked_arguments([item])):
                self._call(item)
            self._model_has_run = True

    def _stacked_arguments(self, items: Sequence[PreparedSample]) -> tuple[tuple[Tree, ...], dict[str, Tree]]:
        batches = []
        for column in zip(*(item.tensors for item in items)):
            batches.append(self.to_framework(np.stack([array.values for array in column]), column[0].dtype))
        return self._reader.arguments(_with_arrays(items[0], batches))

    def _call_on_equal_shapes(self, items: Sequence[PreparedSample]) -> Tree:
        """The output of a plain call, on the host."""
        output = self.call_model(*self._stacked_arguments(items))
        return MODEL_IO.map(lambda leaf: on_host(leaf) or leaf, output)

    def _batched(self, items: list[PreparedSample]) -> Sequence[SampleOutput]:
        if self._exact is not None:
            outputs = self._through_exact(items)
            for reason in self._exact.fallbacks:
                self._slowdowns.setdefault(reason, False)
            return outputs
        return self._without_exact(items)

    def _without_exact(self, items: list[PreparedSample]) -> list[SampleOutput]:
        """A plain batch of equal shapes. The first of each kind is compared with two of its samples alone."""
        output = self._call_on_equal_shapes(items)
        first = items[0]
        if first.kind not in self._compared:
            doubled = self._call_on_equal_shapes([first, first])
            alone = self._call(first)
            axes = self._axes.add_measured(first, _shapes(alone), _shapes(doubled))
            require_same(alone, row_of(output, axes, 0, len(items)))
            require_same(self._call(items[-1]), row_of(output, axes, len(items) - 1, len(items)))
            self._compared.add(first.kind)
        axes = self._axes.measured(first.kind, _shapes(output)) or {}
        return [(row_of(output, axes, row, len(items)), axes) for row in range(len(items))]

    def _through_exact(self, items: list[PreparedSample]) -> list[SampleOutput]:
        """The results. They are finished, so no axes are left to take out."""
        assert self._exact is not None
        rows = len(items)
        if self._static_shape is not None:
            room = self._fits / max(self._static_shape.row_elements, 1)
            rows = max(rows, int(min(self._static_shape.rows, room)))
        batches = []
        tables = {}
        for index in range(len(items[0].tensors)):
            samples = [item.tensors[index] for item in items]
            shapes = [item.shapes[index] for item in items]
            batch, sizes = pad(samples, [max(lengths) for lengths in zip(*shapes)], rows)
            batches.append(self.to_framework(batch.values, batch.dtype))
            tables[id(batches[-1])] = sizes
        args, kwargs = self._reader.arguments(_with_arrays(items[0], batches))
        if "sizes" in kwargs:
            raise BatchError("The model takes an argument named sizes, which exact keeps for itself.")
        kwargs = {**kwargs, "sizes": sizes_by_path(args, kwargs, tables)}
        results: dict[int, Tree] = {}
        for group, outputs in self._exact.run_groups(args, kwargs, np.arange(rows) < len(items)):
            positions = np.flatnonzero(group < len(items)).tolist()
            results.update(zip(group[positions].tolist(), self._split(outputs, positions)))
        return [(results[row], {}) for row in range(len(items))]

    def _split(self, outputs: BatchOutputs, rows: list[int]) -> Iterator[Tree]:
        batches = [on_host(leaf.tensor) for leaf in outputs.leaves]
        for row in rows:
            if None in batches:
                # It holds texts, which only the framework can slice.
                yield outputs.of_sample(row, keep_batch_axis=self._keep_batch_axis)
                continue
            arrays = []
            for leaf, batch in zip(outputs.leaves, batches):
                assert batch is not None
                values = own_part(batch.values, leaf, row, keep_batch_axis=self._keep_batch_axis)
                arrays.append(self.to_framework(values, batch.dtype))
            yield outputs.structure.rebuild(arrays)

    def _result(self, item: PreparedSample, output: SampleOutput, *, was_batched: bool) -> Tree:
        value, axes = output
        if self._keep_batch_axis:
            axes = {}
        elif axes is None:
            axes = self._find_axes(item, value)
        leaves = []
        for path, leaf in MODEL_IO.leaves_with_paths(value):
            if isinstance(leaf, HostArray):
                values = leaf.values
                if axes.get(path) is not None:
                    values = values.squeeze(axes[path])
                leaf = self.to_framework(np.array(values, order="C"), leaf.dtype)
            leaves.append(leaf)
        return MODEL_IO.with_leaves(value, leaves)

    def _find_axes(self, item: PreparedSample, output: Tree) -> Axes:
        """For the output of a plain call on one sample."""
        shapes = _shapes(output)
        self._axes.check(item, shapes)
        axes = self._axes.find(item, shapes)
        if axes is not None:
            return axes
        try:
            doubled = self._call_on_equal_shapes([item, item])
        except Exception as error:
            raise unknown_axis_error(item, (), "the model fails on two copies of the sample") from error
        return self._axes.add_measured(item, shapes, _shapes(doubled))

    def _warnings(self, window: list[PreparedSample]) -> Iterator[str]:
        if self._batch_failure is not None:
            self._slowdowns.setdefault(self._batch_failure, False)
        for reason, has_warned in self._slowdowns.items():
            if not has_warned:
                self._slowdowns[reason] = True
                yield f"Samples run one at a time, which is slower: {reason}."
        yield from super()._warnings(window)


def _holds_tokens(item: PreparedSample) -> bool:
    """Whether a sample is made of rows, of which one at least holds integers."""
    if any(len(array.shape) > 1 for array in item.tensors):
        return False
    return any(array.shape and dtype_kind(array.dtype) in "iu" for array in item.tensors)


def _with_arrays(item: PreparedSample, arrays: Sequence[Tensor]) -> Tree:
    """The item's value with other arrays."""
    remaining = iter(arrays)

    def replaced(leaf: object) -> object:
        if isinstance(leaf, HostArray):
            return next(remaining)
        return leaf

    return MODEL_IO.map(replaced, item.value)


def _shapes(output: Tree) -> Shapes:
    shapes = {}
    for path, leaf in MODEL_IO.leaves_with_paths(output):
        if isinstance(leaf, HostArray):
            shapes[path] = leaf.shape
    return shapes
