"""The fields of a `tf.data` element as the graph knows them, and the operations that raise their errors."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import tensorflow as tf

from anybatch._collate import MISSING, Column, Drop, Field, Keep, Nested, Pack, SampleOrigin, SampleStructure
from anybatch._core import (
    BatchError,
    Tree,
    get_field,
    holds_every,
    no_such_path,
    parse_path,
    path_matches,
)
from anybatch._loader import Collate
from anybatch.tensorflow._signature import PartialShape
from anybatch.tensorflow._tf_data import map_elements


class GraphField(Field):
    """A field of every sample. `values` holds one traced example, which is good only for its type and shape."""

    @property
    def example(self) -> tf.Tensor | tf.RaggedTensor | tf.SparseTensor:
        return self.values[0]

    @property
    def shape(self) -> PartialShape:
        return tuple(self.example.shape)

    @property
    def dtype(self) -> tf.DType:
        """The dtype in the batch."""
        return tf.as_dtype(getattr(self.layout, "dtype", None) or self.example.dtype)

    @property
    def column(self) -> Column:
        """The field as the collator's own checks take it."""
        return Column(self, [self.shape], self.dtype.name)  # type: ignore[list-item]

    @property
    def unknown_axes(self) -> tuple[int, ...]:
        """The axes whose lengths the graph does not know."""
        return tuple(axis for axis, length in enumerate(self.shape) if length is None)

    @property
    def declared_axes(self) -> tuple[int, ...] | None:
        """The axes that its layout lets vary, or None if the layout does not say."""
        return self.column.declared_axes()

    @property
    def is_dense(self) -> bool:
        return isinstance(self.example, tf.Tensor)

    def _offenders(self, seen: Sequence[str], by: Sequence[Hashable]) -> list[str]:
        return [f"  signature: {text}" for text in seen]

    def require(
        self, condition: tf.Tensor, error: BatchError, shown: tf.Tensor, label: str = "samples' shapes"
    ) -> tf.Operation:
        """An operation that stops the pipeline with the text of `error`, unless all of `condition` holds."""
        holds = tf.reduce_all(condition)
        template = f"\nanybatch.BatchError: {error}\nThe {label}:\n\0\n"
        text = tf.strings.format(template, [shown], placeholder="\0", summarize=16)
        # TensorFlow 2.22's Assert escapes quotes and line breaks, which ruins a fix to paste. Parsing the text
        # as a number fails first and quotes it whole: test_the_fix_in_an_error_works.
        quoted = tf.strings.to_number(tf.where(holds, "0", text))
        return tf.raw_ops.Assert(condition=holds, data=[quoted])


def read_fields(
    dataset: tf.data.Dataset, collator: Collate
) -> tuple[Tree, SampleStructure, list[GraphField]]:
    """A traced element of the dataset, its structure, and the fields that hold tensors and are not dropped."""
    sample = _traced_element(dataset)
    rules = collator._rules
    if rules.flattens:
        raise ValueError(
            "Flatten() applies to a Python dataset. In tf.data, batch this:\n  dataset.unbatch()"
        )
    walk = SampleStructure([sample], rules, SampleOrigin([0], None))
    fields = []
    for found in walk.fields:
        field = GraphField(
            found.path, found.values, found.layout, found.origin, None, found.rules, found.walk
        )
        if field.example is MISSING:
            if not isinstance(field.layout, (Keep, Drop)):
                present = [other.path for other in walk.fields if other.values[0] is not MISSING]
                raise no_such_path(field.path, present)
            found.values[0] = None
        if isinstance(field.example, tf.RaggedTensor) and not rules.layout(field.path):
            found.layout = field.layout = Keep()
        if not isinstance(field.layout, Drop) and field.example is not None:
            _check_layout(field)
            fields.append(field)
    return sample, walk, fields


def _traced_element(dataset: tf.data.Dataset) -> Tree:
    elements = []

    def record(element: Tree) -> int:
        elements.append(element)
        return 0

    map_elements(dataset, record)
    return elements[0]


def find_field(fields: Sequence[GraphField], name: Any) -> GraphField:
    """The first field that a user's path matches."""
    path = parse_path(name)
    for field in fields:
        if path_matches(path, field.path):
            return field
    raise no_such_path(path, [field.path for field in fields])


def dense_parts(field: GraphField, sample: Tree) -> list[tf.Tensor]:
    """The dense tensors that make up a field: its values, and then what places them if it is ragged or sparse."""
    value = get_field(sample, field.path)
    if isinstance(value, tf.SparseTensor):
        rank = len(field.shape)
        indices = tf.ensure_shape(value.indices, [None, rank])
        return [value.values, indices, tf.ensure_shape(value.dense_shape, [rank])]
    if isinstance(value, tf.RaggedTensor):
        return [_cast_checked(field, value.flat_values), *value.nested_row_lengths()]
    return [_cast_checked(field, value)]


def _check_layout(field: GraphField) -> None:
    """Raise if the graph cannot batch this kind of value with the field's layout."""
    example = field.example
    if not isinstance(example, (tf.Tensor, tf.RaggedTensor, tf.SparseTensor)):
        advice = f"Map the dataset to tensors first, or leave it out:\n{field.fix(Drop())}"
        raise field.error(f"it is a {type(example).__name__}, not a tensor", advice=advice)
    if isinstance(example, tf.SparseTensor) and not isinstance(field.layout, Keep):
        advice = f"Map it to tf.sparse.to_dense(value) first, or batch it as it is:\n{field.fix(Keep())}"
        raise field.error("it is a sparse tensor", advice=advice)
    if example.shape.rank is None:
        advice = (
            "Decode images with tf.io.decode_image(data, channels=3, expand_animations=False), "
            "or declare the rank, for example:\n  tf.ensure_shape(value, [None, None, 3])"
        )
        raise field.error("its rank is unknown to the graph", advice=advice)
    if isinstance(example, tf.RaggedTensor) and not isinstance(field.layout, (Keep, Nested)):
        advice = f"Map it to value.to_tensor(fill) first, or batch it as it is:\n{field.fix(Nested())}"
        raise field.error("it is a ragged tensor already", advice=advice)
    if isinstance(field.layout, Pack) and field.layout.rows:
        advice = "Pass the samples as a Python dataset, with pack=..., or pack one row a batch:\n"
        raise field.error("rows are filled by the planner", advice=advice + field.fix(rows=None), verb="pack")
    if example.dtype == tf.string and field.dtype != tf.string:
        raise field.error("it holds strings", advice="Map it through tf.strings.to_number first.")


def _cast_checked(field: GraphField, value: tf.Tensor) -> tf.Tensor:
    """The value in its layout's dtype. Floats may round; any other change stops the pipeline."""
    old = value.dtype
    new = field.dtype
    if old == new:
        return value
    if old.is_complex and not new.is_complex:
        raise field.error(f"complex numbers do not fit {new.name}")
    result = tf.cast(value, new)
    if _is_safe_cast(old, new):
        return result

    is_kept = _survives_cast(value, result)
    error = field.error(f"a value does not fit {new.name}", advice="Correct it, or choose a wider dtype.")
    extremes = tf.stack([tf.reduce_min(value), tf.reduce_max(value)])
    check = field.require(is_kept, error, extremes, "sample's least and largest value")
    with tf.control_dependencies([check]):
        return tf.identity(result)


def _is_safe_cast(old: tf.DType, new: tf.DType) -> bool:
    """Whether no value of the old dtype can overflow in the new one, and no integer is rounded."""
    if old.is_integer and (new.is_floating or new.is_complex):
        return holds_every(new.name, old.name)
    if old.is_bool or new.is_complex:
        return True
    if new.is_bool or (old.is_floating and new.is_integer):
        return False
    return bool(int(new.min) <= int(old.min) and int(old.max) <= int(new.max))


def _survives_cast(value: tf.Tensor, result: tf.Tensor) -> tf.Tensor:
    """For each element, whether the cast has kept it."""
    old = value.dtype
    new = result.dtype
    if new.is_floating and old.is_floating:
        return ~tf.math.is_inf(result) | tf.math.is_inf(value)
    if new.is_floating or new.is_complex:
        # The largest integers round up to a float past their range, which a cast back would clip.
        floats = tf.cast(tf.math.real(result), tf.float64)
        is_equal = tf.equal(tf.cast(floats, old), value)
        return is_equal & (floats < float(int(old.max) + 1)) & (floats >= float(old.min))
    same_sign = tf.equal(tf.cast(value, tf.float32) < 0, tf.cast(result, tf.float32) < 0)
    return tf.equal(tf.cast(result, old), value) & same_sign
