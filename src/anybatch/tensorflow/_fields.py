"""The fields of a `tf.data` element as the graph knows them, and how their faults are raised."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf

from anybatch._collate import MISSING, Column, Drop, Field, Keep, Nested, Pack, SampleOrigin, Walk
from anybatch._core import BatchError, get_field, holds_every, no_such_path
from anybatch._loader import Collate
from anybatch.tensorflow._versions import inline_map

Known = tuple[int | None, ...]
"""A shape with None for each length that is known only at run time."""


class GraphField(Field):
    """A field of every sample. `values` holds one traced example, good only for its type and shape."""

    @property
    def example(self) -> Any:
        return self.values[0]

    @property
    def shape(self) -> Known:
        return tuple(self.example.shape)

    @property
    def dtype(self) -> Any:
        return tf.as_dtype(getattr(self.layout, "dtype", None) or self.example.dtype)

    @property
    def column(self) -> Column:
        """The field as the collator's own checks take it."""
        return Column(self, [self.shape], self.dtype.name)  # type: ignore[list-item]

    @property
    def unknown(self) -> tuple[int, ...]:
        return tuple(axis for axis, length in enumerate(self.shape) if length is None)

    @property
    def declared(self) -> tuple[int, ...] | None:
        """The axes that its layout lets vary, or None if it does not say."""
        return self.column.declared_axes()

    @property
    def is_dense(self) -> bool:
        return isinstance(self.example, tf.Tensor)

    def _offenders(self, seen: Sequence[str], by: Sequence[Hashable]) -> list[str]:
        return [f"  signature: {text}" for text in seen]

    def require(self, condition: Any, fault: BatchError, shown: Any, label: str = "samples' shapes") -> Any:
        """An operation that stops the pipeline with the text of `fault`, unless all of `condition` holds."""
        holds = tf.reduce_all(condition)
        template = f"\nanybatch.BatchError: {fault}\nThe {label}:\n\0\n"
        text = tf.strings.format(template, [shown], placeholder="\0", summarize=16)
        # TensorFlow 2.22's Assert escapes quotes and line breaks, which ruins a fix to paste. Parsing the text
        # as a number fails first and quotes it whole: test_the_fix_in_an_error_works.
        quoted = tf.strings.to_number(tf.where(holds, "0", text))
        return tf.raw_ops.Assert(condition=holds, data=[quoted])


def traced(function: Callable[..., Any]) -> Any:
    """Without AutoGraph, which is slow to start and would wrap our errors in its own."""
    return tf.autograph.experimental.do_not_convert(lambda *args: function(*args))


def map_elements(dataset: Any, function: Callable[[Any], Any]) -> Any:
    """`dataset.map`, but a tuple arrives as one argument like any other element."""
    spread = type(dataset.element_spec) is tuple
    operations: set[str] = set()

    def whole(*args: Any) -> Any:
        result = function(args if spread else args[0])
        operations.update(operation.type for operation in tf.compat.v1.get_default_graph().get_operations())
        return result

    if inline := inline_map():
        mapped = inline(dataset, traced(whole))
        # The inline executor has no control flow: test_samples_of_rank_six_and_up.
        if not any(name.endswith(("While", "If", "Case")) for name in operations):
            return mapped
    return dataset.map(traced(whole))


def read_fields(dataset: Any, collator: Collate) -> tuple[Any, Walk, list[GraphField]]:
    """A traced element of the dataset, its structure, and the fields that hold tensors and are not dropped."""
    examples: list[Any] = []
    map_elements(dataset, lambda sample: examples.append(sample) or 0)  # type: ignore[func-returns-value]
    if collator._rules.flattens:
        raise ValueError(
            "Flatten() applies to a Python dataset. In tf.data, batch this:\n  dataset.unbatch()"
        )
    walk = Walk(examples[:1], collator._rules, SampleOrigin([0], None))
    fields = []
    for found in walk.fields:
        field = GraphField(
            found.path, found.values, found.layout, found.origin, None, found.rules, found.walk
        )
        if field.example is MISSING and isinstance(field.layout, (Keep, Drop)):
            found.values[0] = None
        elif field.example is MISSING:
            raise no_such_path(
                field.path, [other.path for other in walk.fields if other.values[0] is not MISSING]
            )
        if isinstance(field.example, tf.RaggedTensor) and not collator._rules.layout(field.path):
            found.layout = field.layout = Keep()
        if not isinstance(field.layout, Drop) and field.example is not None:
            _check(field)
            fields.append(field)
    return examples[0], walk, fields


def parts_of(field: GraphField, sample: Any) -> list[Any]:
    """The dense tensors that carry a field: itself, or the values and then the rest of a ragged or sparse one."""
    value = get_field(sample, field.path)
    if isinstance(value, tf.SparseTensor):
        rank = len(field.shape)
        return [
            value.values,
            tf.ensure_shape(value.indices, [None, rank]),
            tf.ensure_shape(value.dense_shape, [rank]),
        ]
    if isinstance(value, tf.RaggedTensor):
        return [_convert(field, value.flat_values), *value.nested_row_lengths()]
    return [_convert(field, value)]


def _check(field: GraphField) -> None:
    example = field.example
    if not isinstance(example, (tf.Tensor, tf.RaggedTensor, tf.SparseTensor)):
        problem = f"it is a {type(example).__name__}, not a tensor"
        raise field.fault(
            problem, advice=f"Map the dataset to tensors first, or leave it out:\n{field.fix(Drop())}"
        )
    if isinstance(example, tf.SparseTensor) and not isinstance(field.layout, Keep):
        advice = f"Map it to tf.sparse.to_dense(value) first, or batch it as it is:\n{field.fix(Keep())}"
        raise field.fault("it is a sparse tensor", advice=advice)
    if example.shape.rank is None:
        advice = (
            "Decode images with tf.io.decode_image(data, channels=3, expand_animations=False), "
            "or declare the rank, for example:\n  tf.ensure_shape(value, [None, None, 3])"
        )
        raise field.fault("its rank is unknown to the graph", advice=advice)
    if isinstance(example, tf.RaggedTensor) and not isinstance(field.layout, (Keep, Nested)):
        advice = f"Map it to value.to_tensor(fill) first, or batch it as it is:\n{field.fix(Nested())}"
        raise field.fault("it is a ragged tensor already", advice=advice)
    if isinstance(field.layout, Pack) and field.layout.rows:
        advice = "Pass the samples as a Python dataset, with pack=..., or pack one row a batch:\n"
        raise field.fault("rows are filled by the planner", advice=advice + field.fix(rows=None), verb="pack")
    if example.dtype == tf.string and field.dtype != tf.string:
        raise field.fault("it holds strings", advice="Map it through tf.strings.to_number first.")


def _convert(field: GraphField, value: Any) -> Any:
    """The value in its layout's dtype. Floats may round; any other change stops the pipeline."""
    old, new = value.dtype, field.dtype
    if old == new:
        return value
    if old.is_complex and not new.is_complex:
        raise field.fault(f"complex numbers do not fit {new.name}")
    result = tf.cast(value, new)
    if _holds_all(new, old):
        return result
    if new.is_floating and old.is_floating:
        kept = ~tf.math.is_inf(result) | tf.math.is_inf(value)
    elif new.is_floating or new.is_complex:
        # The largest integers round up to a float past their range, which a cast back would clip.
        floats = tf.cast(tf.math.real(result), tf.float64)
        kept = (
            tf.equal(tf.cast(floats, old), value)
            & (floats < float(int(old.max) + 1))
            & (floats >= float(old.min))
        )
    else:
        same_sign = tf.equal(tf.cast(value, tf.float32) < 0, tf.cast(result, tf.float32) < 0)
        kept = tf.equal(tf.cast(result, old), value) & same_sign
    fault = field.fault(f"a value does not fit {new.name}", advice="Mend it, or choose a wider dtype.")
    extremes = tf.stack([tf.reduce_min(value), tf.reduce_max(value)])
    with tf.control_dependencies([field.require(kept, fault, extremes, "sample's least and largest value")]):
        return tf.identity(result)


def _holds_all(new: Any, old: Any) -> bool:
    """Whether no value of one dtype can overflow in another, nor an integer be rounded."""
    if old.is_integer and (new.is_floating or new.is_complex):
        return holds_every(new.name, old.name)
    if old.is_bool or new.is_complex:
        return True
    if new.is_bool or (old.is_floating and new.is_integer):
        return False
    return bool(int(new.min) <= int(old.min) and int(old.max) <= int(new.max))
