"""What is known of a tensor without its data.

The model sees a *logical* tensor, the one that it would have at batch size 1. Behind it is a *physical* tensor that
holds all B samples, padded at the end of each ragged axis. The samples lie along a new first axis, or else along the
logical first axis, if that has length 1:

    logical [1, C, h, w]     offset 1: physical [B, 1, C, H, W]
                             offset 0: physical [B, C, H, W]

So logical axis `a` is physical axis `a + offset`, and `Spec.axis_offset` says which of the two a tensor has. Offset 1
suits any tensor. Offset 0 is what the framework's own convolution or pooling expects.

A tensor that is the same for all samples, such as a weight, is *shared*, and is its own physical tensor.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, Literal, NamedTuple, TypeAlias
from weakref import WeakValueDictionary

from anybatch._exact._ir._symbols import Dim, Expr

Category = Literal["bool", "int", "float", "complex"]
DType: TypeAlias = Any
"""One of the framework's dtypes."""


class PaddingContent(Enum):
    """What the padding of a tensor holds."""

    ZEROS = "zeros"
    FINITE = "any finite numbers"
    ANYTHING = "anything, infinities and NaN too"


class ElementType(NamedTuple):
    """What a tensor is made of. The dtype and the device are the framework's own."""

    dtype: DType
    category: Category
    device: Any


@dataclass(frozen=True, eq=False)
class Spec:
    """All that the lowering of an operation may depend on. Equal specs are one object: make them with `spec_of`."""

    shape: tuple[Dim, ...]
    elements: ElementType
    axis_offset: int
    """0 or 1. Logical axis `a` is physical axis `a` plus this."""
    shared: bool
    padding: PaddingContent
    bounded: bool
    """False if real elements may be infinite on purpose, as in a mask of logits, and so may spread into padding."""
    nonnegative: bool
    """Whether no real element is negative, as after a ReLU."""
    traits: Hashable
    """What else the framework's reader needs to know."""
    formulas: tuple[Expr, ...]
    """The lengths that differ between samples."""


_specs: "WeakValueDictionary[Hashable, Spec]" = WeakValueDictionary()


def spec_of(
    shape: Sequence[Dim],
    elements: ElementType,
    *,
    axis_offset: int = 0,
    shared: bool = False,
    padding: PaddingContent = PaddingContent.ZEROS,
    bounded: bool = False,
    nonnegative: bool = False,
    traits: Hashable = None,
) -> Spec:
    """The one `Spec` with these fields."""
    shape = tuple(shape)
    formulas = tuple(length for length in shape if isinstance(length, Expr))
    if not formulas:
        padding = PaddingContent.ZEROS
    fields = (shape, elements, axis_offset, shared, padding, bounded, nonnegative, traits)
    # BATCH and UNIT equal 1, and only their types tell them apart.
    key = (*fields, *map(type, shape))
    return _specs.get(key) or _specs.setdefault(key, Spec(*fields, formulas))


def respec(spec: Spec, **changes: Any) -> Spec:
    """A spec with some fields changed. It is not `nonnegative` unless the changes say so."""
    fields = {**vars(spec), "nonnegative": False, **changes}
    del fields["formulas"]
    return spec_of(**fields)
