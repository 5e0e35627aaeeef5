"""The layouts: frozen dataclasses that say how one field is batched.

A layout only holds options, and validates them when it is built. `_pad.py` and `_pack.py` carry them out.
Its `repr` is Python source, because error messages print layouts for the user to paste.
The docstring of this package lists the steps for adding one.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

from anybatch._collate import _options as options
from anybatch._core import PathSpec, parse_path


def to_source(value: object) -> str:
    """A value as Python source, for a fix to paste."""
    text = repr(value)
    if isinstance(value, float) and text.lstrip("-") in ("inf", "nan"):
        return f'float("{text}")'
    if '"' in text or "\\" in text:
        return text
    return text.replace("'", '"')


@dataclass(frozen=True, repr=False)
class Placeholder:
    """In a fix, a name such as `PAD_ID` that stands for a value which only the user knows."""

    name: str
    meaning: str

    def __repr__(self) -> str:
        return self.name

    def explanation(self) -> str:
        return f"For {self.name}, put {self.meaning}."


@dataclass(frozen=True, repr=False)
class Layout:
    """How one field is batched."""

    def __repr__(self) -> str:
        arguments = []
        for option in fields(self):
            value = getattr(self, option.name)
            if value != option.default:
                arguments.append(f"{option.name}={to_source(value)}")
        return f"{type(self).__name__}({', '.join(arguments)})"

    @property
    def _siblings(self) -> tuple[str, ...]:
        """The keys of the arrays that this layout adds beside its field, such as masks and offsets, in order."""
        return ()

    def _validate(self, **validators: Callable[..., object]) -> None:
        """Replace each option that is set by the canonical form that its validator returns."""
        for name, validator in validators.items():
            value = getattr(self, name)
            if value is not None and not isinstance(value, Placeholder):
                object.__setattr__(self, name, validator(value))
        if len(set(self._siblings)) < len(self._siblings):
            raise ValueError(f"{self!r} uses one name twice.")


@dataclass(frozen=True, kw_only=True, repr=False)
class Pad(Layout):
    """Pad every sample to one shape: `[B, ...]`.

    It takes arrays, PIL images and lists. Lists of lists are padded at every level, and a list of frames
    becomes `[B, T, ...]`.

    Args:
        fill: A number, one number per channel, or `"edge"` to repeat the nearest real value.
            With this layout, floats, booleans and typed images default to 0. Other integers have no default.
        axes: The axes of a sample that may vary; the batch axis is not counted. A difference on any other
            axis is then an error. By default any axis may vary, unless the samples look as if they differ
            in their channels or in the order of their axes.
        multiple_of: Round the padded `axes` up to a multiple, one for all or one for each.
        shapes: Pad `axes` to the smallest of these shapes that fits. A sampler's `shapes` also
            fix the batch size, with filler rows.
        side: `"left"` puts the padding before the data. A tokenizer's mask and labels then need it too.
            A model with absolute positions can take them from the mask: `mask.cumsum(-1).clip(1) - 1`.
        mask: The key for a boolean `[B, *axes]` beside the field, True where data is real. Without `axes`
            it has the field's shape. For nested lists, a tuple of keys gives one mask per level,
            outermost first.
        dtype: Convert to this dtype. Floats may round; any other change of value raises.
        empty: The shape, such as `(0, 4)`, that stands in for a missing key, `None` or `[]`.
        own_size: The field is a map that need not have the height and width of its sample's image.

    Examples:
        >>> import anybatch as ab
        >>> collate = ab.Collate({"ids": ab.Pad(fill=0, side="left", mask="real")})
        >>> batch = collate([{"ids": [5]}, {"ids": [6, 7]}])
        >>> batch["ids"].tolist(), batch["real"].tolist()
        ([[0, 5], [6, 7]], [[False, True], [True, True]])
    """

    fill: float | Sequence[float] | str | None = None
    axes: int | Sequence[int] | None = None
    multiple_of: int | Sequence[int] | None = None
    shapes: Sequence[int | Sequence[int]] | Mapping[Any, Sequence[Sequence[int]]] | None = None
    side: str = "right"
    mask: str | Sequence[str] | None = None
    dtype: Any = None
    empty: Sequence[int] | None = None
    own_size: bool = False

    def __post_init__(self) -> None:
        self._validate(
            fill=options.fill,
            axes=partial(options.integers, "axes"),
            multiple_of=partial(options.integers, "multiple_of", least=1),
            shapes=options.shapes,
            mask=options.mask_keys,
            dtype=options.dtype,
            empty=options.empty,
        )
        options.side(self.side)
        if self.axes is None and (self.multiple_of is not None or self.shapes is not None):
            raise ValueError(
                "multiple_of and shapes need the axes that they apply to, for example:\n"
                "  Pad(axes=(-2, -1), multiple_of=32)"
            )
        if isinstance(self.multiple_of, tuple) and isinstance(self.axes, tuple):
            if len(self.multiple_of) not in (1, len(self.axes)):
                raise ValueError(f"multiple_of needs one number, or one for each of the axes {self.axes}.")
            if len(self.multiple_of) == 1:
                object.__setattr__(self, "multiple_of", self.multiple_of[0])

    @property
    def _siblings(self) -> tuple[str, ...]:
        if isinstance(self.mask, str):
            return (self.mask,)
        return tuple(self.mask or ())


@dataclass(frozen=True, kw_only=True, repr=False)
class Pack(Layout):
    """Concatenate the samples along one axis, with no padding.

    Args:
        axis: The axis of a sample that varies.
        offsets: The key for an int32 `[B + 1]`: where each sample starts, then the total. This is the
            `cu_seqlens` of variable-length attention.
        positions: The key for an int64 `[total]` that counts from 0 within each sample.
        segments: The key for an int64 `[total]`: each element's batch position, and -1 in padding.
        dtype: Convert to this dtype. Floats may round; any other change of value raises.
        empty: The shape, such as `(0, 4)`, that stands in for a missing key, `None` or `[]`.
        shift_by: The path of the field that this one indexes, as edges index nodes. Each sample's
            values grow by its offset there. That field is packed too, or is each sample's count.
        length: Pad the total to this length, or to the smallest of several that fits. With `max_samples`,
            a compiled step then sees one shape. Give an attention kernel this as its `max_seqlen`.
        fill: The number written into that padding.
        max_samples: Pad `offsets` to `max_samples + 1` entries, by repeating the total.
        rows: Give `[rows, length]`. A new row starts when the next sample does not fit.
        truncate: Cut a sample that is longer than `length`, rather than raise.

    Examples:
        >>> import anybatch as ab
        >>> collate = ab.Collate({"ids": ab.Pack(offsets="offsets", positions="positions")})
        >>> {key: value.tolist() for key, value in collate([{"ids": [5]}, {"ids": [6, 7]}]).items()}
        {'ids': [5, 6, 7], 'offsets': [0, 1, 3], 'positions': [0, 0, 1]}
    """

    axis: int = 0
    offsets: str | None = None
    positions: str | None = None
    segments: str | None = None
    dtype: Any = None
    empty: Sequence[int] | None = None
    shift_by: PathSpec | None = None
    length: int | Sequence[int] | None = None
    fill: float | None = None
    max_samples: int | None = None
    rows: int | None = None
    truncate: bool = False

    def __post_init__(self) -> None:
        options.integer("axis", self.axis)
        self._validate(
            offsets=partial(options.key, "offsets"),
            positions=partial(options.key, "positions"),
            segments=partial(options.key, "segments"),
            dtype=options.dtype,
            empty=options.empty,
            length=options.lengths,
            fill=options.fill,
            max_samples=partial(options.integer, "max_samples", least=1),
            rows=partial(options.integer, "rows", least=1),
        )
        if self.shift_by is not None:
            parse_path(self.shift_by)
        if isinstance(self.fill, (str, tuple)):
            raise ValueError(f"Pack's fill must be one number; got {self.fill!r}.")
        if (self.rows or self.truncate) and not isinstance(self.length, int):
            raise ValueError("rows and truncate need one length, for example Pack(length=2048, rows=4).")
        if self.rows and (self.offsets or self.shift_by is not None):
            raise ValueError("Rows end in padding, which offsets and shift_by cannot express. Use segments.")

    @property
    def _siblings(self) -> tuple[str, ...]:
        return tuple(name for name in (self.offsets, self.positions, self.segments) if name)

    @property
    def _lengths(self) -> tuple[int, ...]:
        """The totals to choose from, shortest first."""
        if isinstance(self.length, int):
            return (self.length,)
        return tuple(self.length or ())


@dataclass(frozen=True, kw_only=True, repr=False)
class Nested(Layout):
    """The framework's own ragged type: a jagged `torch.nested` tensor or a `tf.RaggedTensor`.

    The axis stays ragged in a batch whose samples happen to be equal. PyTorch's jagged tensors have one ragged
    axis, and no convolution or pooling across it.

    Args:
        axis: The axis of a sample that varies. By default the first; it is never guessed from sizes.
        dtype: Convert to this dtype. Floats may round; any other change of value raises.
        empty: The shape, such as `(0, 4)`, that stands in for a missing key, `None` or `[]`.
    """

    axis: int = 0
    dtype: Any = None
    empty: Sequence[int] | None = None

    def __post_init__(self) -> None:
        options.integer("axis", self.axis)
        self._validate(dtype=options.dtype, empty=options.empty)


@dataclass(frozen=True, kw_only=True, repr=False)
class Stack(Layout):
    """Stack samples whose shapes must be equal: `[B, ...]`.

    Args:
        dtype: Convert to this dtype. Floats may round; any other change of value raises.
    """

    dtype: Any = None

    def __post_init__(self) -> None:
        self._validate(dtype=options.dtype)


@dataclass(frozen=True, repr=False)
class Keep(Layout):
    """A list of B entries, each as its sample had it, and None where a sample lacks the key.

    Examples:
        >>> import anybatch as ab
        >>> ab.Collate({"ids": ab.Keep()})([{"ids": [5]}, {"ids": [6, 7]}, {}])
        {'ids': [[5], [6, 7], None]}
    """


@dataclass(frozen=True, repr=False)
class Drop(Layout):
    """Leave the field out of the batch, whether or not the samples have it."""


@dataclass(frozen=True, repr=False)
class Fields(Layout):
    """Treat a list as structure. A list of dicts becomes a dict of columns, each with its own layout.

    Examples:
        >>> import anybatch as ab
        >>> collate = ab.Collate({"": ab.Fields(), "bbox": ab.Pad(empty=(0, 4))})
        >>> collate([[{"bbox": [1.0, 2.0, 3.0, 4.0]}], []])["bbox"].shape
        (2, 1, 4)
    """


@dataclass(frozen=True, repr=False)
class Flatten(Layout):
    """For the path `""`: each item of the dataset is a list of samples, such as crops. They all join one batch.

    Other paths address the fields of those samples. A table is a list of its rows.

    Examples:
        >>> import anybatch as ab
        >>> ab.Collate({"": ab.Flatten()})([[{"x": 1}, {"x": 2}], [{"x": 3}]])["x"].tolist()
        [1, 2, 3]
    """
