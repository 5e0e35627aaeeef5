"""Resizing an image together with everything that is drawn on it."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import lru_cache, partial
from numbers import Real
from typing import Any

import numpy as np

from anybatch._core import (
    WILDCARD,
    BatchError,
    Path,
    PathSpec,
    format_path,
    is_number,
    parse_path,
    path_matches,
)
from anybatch.geometry._axes import AXES, image_axis, matching_axis
from anybatch.geometry._coordinates import (
    Move,
    move_boxes,
    move_keypoints,
    move_polygon,
    onto_canvas,
    rewrite,
)
from anybatch.geometry._fields import Spellings, add, edit, parse_all
from anybatch.geometry._fills import check_fill, find_mask_fill
from anybatch.geometry._frame import BOX_FORMATS, KEYPOINT_FORMATS, VERSION, Frame, choice
from anybatch.geometry._libraries import HOST, Library, library_of
from anybatch.geometry._libraries._base import Fill
from anybatch.geometry._rule import Rule, as_given
from anybatch.geometry._segmentation import draw, encode

_KINDS = ("image", "boxes", "masks", "keypoints", "polygons")
_IF_OPTIONAL = "\nIf only some samples have this annotation, pass Resize(..., optional=True)."
_WORDS = {
    "channels": tuple(AXES),
    "box_format": BOX_FORMATS,
    "keypoint_format": KEYPOINT_FORMATS,
    "interpolation": ("bilinear", "bicubic", "nearest"),
    "align": ("center", "corner"),
}


@dataclass(frozen=True, eq=False, repr=False)
class Resize:
    """Resize a sample's image without distorting it, and move its annotations with it.

    The scale is the largest that meets every limit given. Each field stays in its library and on
    its device; the sample passed in is never changed. It can be mapped over a `tf.data.Dataset`.

    Args:
        short, long: Limits on the shorter and the longer side.
        canvas: A fixed `(height, width)`. The image is fitted inside, and the rest is filled.
        pixels: A limit on height times width.
        upscale: Whether small images are enlarged.
        image: The path of an image or video, or a list of paths to several of one size.
        channels: "first" for `[..., H, W]`, "last" for `[..., H, W, C]`. Needed where neither
            the type nor the shape tells.
        boxes: Paths of `[..., 4]` boxes.
        box_format: "xyxy", "xywh", "cxcywh" or "yxyx". By default, what a `BoundingBoxes` says,
            or else "xyxy".
        masks: Paths of label maps and instance masks, `[..., H, W]` or `[..., H, W, C]`.
        keypoints: Paths of `[..., 2]` points, or `[..., 3]` with visibility.
        keypoint_format: "xy" or "yx".
        polygons: Paths of COCO segmentations: polygons in lists of any depth, or run lengths.
        normalized: Coordinates are fractions of the image, before and after.
        optional: Samples may lack annotations, or hold None for them.
        record: Where to add the int32 array that `restore` needs.
        interpolation: For images: "bilinear", "bicubic" or "nearest". Masks always take the nearest.
        antialias: By default as the library has it: on in Pillow and torchvision, off in TensorFlow.
        align: Where the image lies on the canvas: "center", or the top left "corner".
        fill: The canvas around images: a number, or one for each channel.
        mask_fill: The canvas around integer masks: a number, or `{path: number}`.

    Examples:
        >>> import numpy as np
        >>> resize = Resize(short=600, long=1024, boxes="boxes", box_format="xyxy", record="geometry")
        >>> sample = resize({"image": np.zeros((400, 500, 3), np.uint8), "boxes": np.array([[0, 0, 100, 200]])})
        >>> sample["image"].shape, sample["boxes"].tolist()
        ((600, 750, 3), [[0.0, 0.0, 150.0, 300.0]])
    """

    _: KW_ONLY
    short: int | None = None
    long: int | None = None
    canvas: tuple[int, int] | None = None
    pixels: int | None = None
    upscale: bool = True
    image: Spellings = "image"
    channels: str | None = None
    boxes: Spellings = None
    box_format: str | None = None
    masks: Spellings = None
    keypoints: Spellings = None
    keypoint_format: str = "xy"
    polygons: Spellings = None
    normalized: bool = False
    optional: bool = False
    record: PathSpec | None = None
    interpolation: str = "bilinear"
    antialias: bool | None = None
    align: str = "center"
    fill: Fill = 0
    mask_fill: float | Mapping[PathSpec, float] | None = None
    _rule: Rule = field(init=False)
    _paths: tuple[tuple[str, Path], ...] = field(init=False)

    def __post_init__(self) -> None:
        put = partial(object.__setattr__, self)
        put("_rule", Rule(self.short, self.long, self.canvas, self.pixels, self.upscale))
        put("_paths", tuple((kind, path) for kind in _KINDS for path in parse_all(getattr(self, kind))))
        for name, allowed in _WORDS.items():
            if getattr(self, name) is not None or name not in ("channels", "box_format"):
                put(name, choice(name, getattr(self, name), allowed))
        if not parse_all(self.image):
            raise ValueError('image must be the path of the image, such as "image", or "" for a bare one.')
        for index, (kind, path) in enumerate(self._paths):
            for other, earlier in self._paths[:index]:
                if path_matches(path, earlier) or path_matches(earlier, path):
                    raise ValueError(f"{format_path(path)!r} is named in {other} and again in {kind}.")
        if self.record is not None and (not parse_path(self.record) or WILDCARD in parse_path(self.record)):
            raise ValueError(f'record must name one new field, such as "geometry"; got {self.record!r}.')
        if np.ndim(self.fill) > 1 or not all(map(is_number, np.ravel(self.fill))):
            raise ValueError(f"fill must be a number, or one for each channel; got {self.fill!r}.")
        if np.ndim(self.fill):
            put("fill", tuple(np.ravel(self.fill).tolist()))
        fills = self.mask_fill if isinstance(self.mask_fill, Mapping) else {}
        if not all(isinstance(fill, Real) for fill in fills.values() or [self.mask_fill or 0]):
            raise ValueError(f"mask_fill must be a number or {{path: number}}; got {self.mask_fill!r}.")
        for key in fills:
            if not any(
                path_matches(mask, parse_path(key)) or path_matches(parse_path(key), mask)
                for mask in parse_all(self.masks)
            ):
                raise ValueError(f"mask_fill names {key!r}, which is not among masks={self.masks!r}.")

    def __repr__(self) -> str:
        options = (option for option in self.__dataclass_fields__.values() if option.init)
        changed = (option.name for option in options if np.any(getattr(self, option.name) != option.default))
        return f"Resize({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"

    def output_size(self, size: Any) -> Any:
        """The `(height, width)` that comes out, for one original size or a table `[N, 2]` of them.

        This is what a sampler plans from, and no image is decoded for it.

        Examples:
            >>> Resize(short=600, long=1024).output_size([(400, 500), (500, 333)]).tolist()
            [[600, 750], [901, 600]]
        """
        sizes = self._rule.table(size)
        if self._rule.canvas:
            sizes[...] = self._rule.canvas
        return as_given(sizes)

    def __call__(self, sample: Any, /, *more: Any) -> Any:
        """The resized sample. Several arguments are one tuple, as torchvision and `tf.data` pass it."""
        if more:
            sample = (sample, *more)
        job = _Job(self)
        for kind, path in self._paths:
            change = partial(job.guarded, kind)
            if kind == "image":
                sample = edit(sample, path, change)
            else:
                sample = edit(sample, path, change, optional=self.optional, advice=_IF_OPTIONAL)
            if not hasattr(job, "frame"):
                raise BatchError(f"Cannot resize {format_path(path)!r}: it holds no image.")
        return sample if self.record is None else add(sample, parse_path(self.record), job.record())

    # Nothing here branches on a tensor, so AutoGraph, which would spend seconds rewriting it all, is
    # told that it is done. Should TensorFlow stop reading the mark, tracing is merely slower.
    autograph_info__ = None


@lru_cache(maxsize=4096)
def _new_size(rule: Rule, height: int, width: int) -> tuple[int, int]:
    new_height, new_width = rule.apply(height, width)
    return int(new_height), int(new_width)


class _Job:
    """One sample on its way through a `Resize`. The first image settles the frame for the rest."""

    frame: Frame
    library: Library
    first: Any

    def __init__(self, options: Resize) -> None:
        self.options = options
        self.box_format = options.box_format
        self.math: Library = HOST

    def guarded(self, kind: str, path: Path, value: Any) -> Any:
        try:
            if value is None and kind == "image":
                raise BatchError("it is None. Mend the sample or leave it out")
            if value is None:
                raise BatchError("it is None. If annotations may be absent, pass optional=True")
            return getattr(self, kind)(path, value)
        except BatchError as error:
            raise BatchError(f"Cannot resize {format_path(path)!r}: {error}.") from error.__cause__

    def image(self, path: Path, image: Any) -> Any:
        if isinstance(image, (list, tuple)) and not any(map(is_number, image)):
            return type(image)(self.image(path, each) for each in image)
        options, library = self.options, _library(image)
        if not hasattr(self, "frame"):
            axis = image_axis(image, library, options.channels)
            self._settle(path, image, library, axis)
        else:
            axis, image = self._matched(path, image, library)
        if options.interpolation == "nearest" or library.dtype_name(image) == "bool":
            out = library.nearest(image, axis, self.frame.new)
        else:
            out = library.resample(image, axis, self.frame.new, options.interpolation, options.antialias)
        return self._finish(out, image, library, axis, options.fill)

    def masks(self, path: Path, mask: Any) -> Any:
        if isinstance(mask, (list, tuple)) and not any(map(is_number, mask)):
            return type(mask)(self.masks(path, each) for each in mask)
        library = _library(mask)
        if library.shape(mask) == (0,):
            return mask
        axis, mask = self._matched(path, mask, library)
        options, fill = self.options, 0.0
        if options.canvas:
            fill = find_mask_fill(options.mask_fill, parse_all(options.masks), path, library.dtype_name(mask))
        return self._finish(library.nearest(mask, axis, self.frame.new), mask, library, axis, fill)

    def boxes(self, path: Path, boxes: Any) -> Any:
        library = library_of(boxes)
        if declared := library and library.declared_format(boxes):
            if declared not in BOX_FORMATS:
                raise BatchError(f"its format is {declared}, and the known ones are {', '.join(BOX_FORMATS)}")
            if self.options.normalized:
                raise BatchError("BoundingBoxes are in pixels. Leave out normalized=True")
            if self.box_format not in (None, declared):
                raise BatchError(
                    f"it says that it is {declared}, not {self.box_format}. Leave out box_format"
                )
            self.box_format = declared
        move, format = self._move(), self.box_format or "xyxy"
        return rewrite(boxes, lambda values, math: move_boxes(values, move, format, math), self.frame.canvas)

    def keypoints(self, path: Path, points: Any) -> Any:
        move, format, flat = self._move(), self.options.keypoint_format, isinstance(points, (list, tuple))
        return rewrite(
            points,
            lambda values, math: move_keypoints(values, move, format, math, flat=flat),
            self.frame.canvas,
        )

    def polygons(self, path: Path, outline: Any) -> Any:
        if isinstance(outline, Mapping):
            if not {"size", "counts"} <= outline.keys():
                raise BatchError(
                    "it is a dict without run lengths. For a list of annotations, "
                    f"name their field: polygons={format_path((*path, WILDCARD, 'segmentation'))!r}"
                )
            mask = HOST.nearest(draw(outline, self.frame.original), -2, self.frame.new)
            return encode(HOST.place(mask, -2, self.frame.corner, self.frame.canvas, False), outline)
        if isinstance(outline, (list, tuple)) and not any(map(is_number, outline)):
            return type(outline)(self.polygons(path, each) for each in outline)
        if hasattr(outline, "flat_values"):  # A ragged tensor.
            return outline.with_flat_values(self.polygons(path, outline.flat_values))
        move = self._move()
        return rewrite(outline, lambda values, math: move_polygon(values, move, math), self.frame.canvas)

    def record(self) -> Any:
        frame = self.frame._replace(box_format=BOX_FORMATS.index(self.box_format or "xyxy"))
        if self.math is not HOST:
            return self.math.xp.stack(list(frame))
        return self.library.from_numpy(np.array(frame, np.int32), self.first)

    def _settle(self, path: Path, image: Any, library: Library, axis: int) -> None:
        options, rule = self.options, self.options._rule
        self.library, self.first = library, image
        height, width = library.size(image, axis)
        if isinstance(height, int):
            if not height or not width:
                raise BatchError(
                    f"it has no pixels, in shape {library.shape(image)}. Mend it or leave it out"
                )
            new = _new_size(rule, height, width)
        else:
            self.math = library
            message = f"Cannot resize {format_path(path)!r}: it has no pixels. Its height and width:"
            height = library.checked(height, (height > 0) & (width > 0), message, (height, width))
            new = rule.apply(height, width, library)
        canvas = rule.canvas or new
        centered = rule.canvas and options.align == "center"
        top, left = ((whole - part) // 2 if centered else 0 for whole, part in zip(canvas, new))
        points = KEYPOINT_FORMATS.index(options.keypoint_format)
        self.frame = Frame(
            VERSION, height, width, *new, top, left, *canvas, 0, points, int(options.normalized)
        )

    def _matched(self, path: Path, array: Any, library: Library) -> tuple[int, Any]:
        """Where an array has the image's size. A graph checks that when it runs."""
        size = self.frame.original
        axis = matching_axis(array, library, size)
        own = library.size(array, axis)
        if not all(isinstance(length, int) for length in (*own, *size)):
            message = f"Cannot resize {format_path(path)!r}: it does not match the image. Its size, then the image's:"
            array = library.checked(array, (own[0] == size[0]) & (own[1] == size[1]), message, (*own, *size))
        return axis, array

    def _move(self) -> Move:
        frame = self.frame
        source, target = (frame.original, frame.canvas) if self.options.normalized else ((1, 1), (1, 1))
        return onto_canvas(frame, source, target, self.math)

    def _finish(self, out: Any, original: Any, library: Library, axis: int, fill: Fill) -> Any:
        if self.options.canvas:
            shape = library.shape(out)
            channels = shape[-1 if axis == -3 else -3] if len(shape) > 2 else 1
            check_fill(fill, library.dtype_name(out), channels)
            if isinstance(fill, tuple) and len(set(fill)) == 1:
                fill = fill[0]
            out = library.place(out, axis, self.frame.corner, self.frame.canvas, fill)
        return library.rewrap(out, original, self.frame.canvas)


def _library(value: Any) -> Library:
    library = library_of(value)
    if library is None:
        raise BatchError(f"it is a {type(value).__name__}, not an array or a Pillow image. Decode it first")
    return library
