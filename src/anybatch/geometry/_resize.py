"""Resizing an image together with its masks, boxes, keypoints and polygons.

`Resize` holds the options. For each sample it makes a `_SampleResizer`, and gives it the named fields, images
first. The first image fixes the geometry record: the new size, and the place on the canvas. Every other field is
checked against that record and moved by it.

The same code runs on arrays and inside a TensorFlow graph. There the sizes are tensors, so nothing here branches
on a size that is not an `int`, and the checks on such sizes become assertions in the graph.
"""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, fields
from functools import lru_cache, partial
from numbers import Real
from typing import TypeGuard

import numpy as np

from anybatch._backends import (
    CHANNELS_FIRST,
    CHANNELS_LAST,
    Backend,
    CanvasFill,
    HeightWidth,
    ImageBackend,
    NativeArray,
    NativeImage,
    image_backend_of,
)
from anybatch._core import (
    WILDCARD,
    BatchError,
    Path,
    PathSpec,
    Tree,
    format_path,
    is_number,
    parse_path,
    path_matches,
)
from anybatch.geometry._arguments import NUMPY, parse_choice
from anybatch.geometry._coordinates import (
    PIXELS,
    Coordinates,
    ScaleShift,
    apply_in_float64,
    declared_box_format,
    move_boxes,
    move_keypoints,
    move_polygon,
    original_to_canvas,
)
from anybatch.geometry._fields import PathOption, add_record, parse_paths, update_fields
from anybatch.geometry._images import (
    HEIGHT_AXES,
    MaskFill,
    check_canvas_fill,
    find_image_axis,
    find_mask_fill,
    find_matching_axis,
)
from anybatch.geometry._record import BOX_FORMATS, KEYPOINT_FORMATS, RECORD_VERSION, GeometryRecord
from anybatch.geometry._segmentation import draw_mask, encode_mask
from anybatch.geometry._size_limits import SizeLimits, tuple_if_one_size

# The options that name fields, in the order of resizing. `_SampleResizer` has a method `resize_KIND` for each.
_FIELD_KINDS = ("image", "boxes", "masks", "keypoints", "polygons")

_CHOICES = {
    "channels": tuple(HEIGHT_AXES),
    "box_format": BOX_FORMATS,
    "keypoint_format": KEYPOINT_FORMATS,
    "interpolation": ("bilinear", "bicubic", "nearest"),
    "align": ("center", "corner"),
}
_MAY_BE_NONE = ("channels", "box_format")

_OPTIONAL_ADVICE = "\nIf only some samples have this annotation, pass Resize(..., optional=True)."


@dataclass(frozen=True, eq=False, repr=False)
class Resize:
    """Resize a sample's image without distorting it, and move its annotations with it.

    The scale is the largest that meets every limit given. Each field stays in its library and on
    its device; the sample passed in is never changed. It can be mapped over a `tf.data.Dataset`.

    Images keep their dtype: integers are rounded, and clipped where a bicubic filter overshoots. Masks, and
    images with a palette or of one bit, take the pixel under each new pixel's centre, so they keep every id.
    Coordinates are scaled and shifted, and never clipped or dropped.

    Args:
        short: A limit on the shorter side.
        long: A limit on the longer side. The sizes are those of `tf.image.resize(preserve_aspect_ratio=True)`.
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
        keypoints: Paths of `[..., 2]` points, or `[..., 3]` with visibility. COCO's unlabelled point
            `(0, 0, 0)` is not moved.
        keypoint_format: "xy" or "yx".
        polygons: Paths of COCO segmentations: polygons in lists of any depth, or run lengths.
        normalized: Coordinates are fractions of the image, before and after.
        optional: Samples may lack annotations, or hold None for them.
        record: Where to add the int32 array that `restore` needs.
        interpolation: For images: "bilinear", "bicubic" or "nearest". Masks always take the nearest.
        antialias: By default as the library has it: on in Pillow and torchvision, off in TensorFlow.
        align: Where the image lies on the canvas: "center", or the top left "corner".
        fill: The canvas around images: a number, or one for each channel.
        mask_fill: The canvas around integer masks: a number, or `{path: number}`. They need it with
            `canvas`, since any value may be a real class. Boolean and float masks get 0 by default.

    Raises:
        BatchError: When it is called on an image without pixels, or on a mask of another size than its image.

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
    image: PathOption = "image"
    channels: str | None = None
    boxes: PathOption = None
    box_format: str | None = None
    masks: PathOption = None
    keypoints: PathOption = None
    keypoint_format: str = "xy"
    polygons: PathOption = None
    normalized: bool = False
    optional: bool = False
    record: PathSpec | None = None
    interpolation: str = "bilinear"
    antialias: bool | None = None
    align: str = "center"
    fill: CanvasFill = 0
    mask_fill: MaskFill = None
    _limits: SizeLimits = field(init=False)
    _patterns: tuple[tuple[str, Path], ...] = field(init=False)

    # Nothing here branches on a tensor, so this mark stops AutoGraph from spending seconds on rewriting it all.
    # Should TensorFlow stop reading the mark, tracing is merely slower.
    autograph_info__ = None

    def __post_init__(self) -> None:
        assign = partial(object.__setattr__, self)
        assign("_limits", SizeLimits(self.short, self.long, self.canvas, self.pixels, self.upscale))
        patterns = []
        for kind in _FIELD_KINDS:
            for pattern in parse_paths(getattr(self, kind)):
                patterns.append((kind, pattern))
        assign("_patterns", tuple(patterns))
        for name, allowed in _CHOICES.items():
            value = getattr(self, name)
            if value is not None or name not in _MAY_BE_NONE:
                assign(name, parse_choice(name, value, allowed))
        self._check_paths()
        self._check_fills()
        if np.ndim(self.fill):
            assign("fill", tuple(np.ravel(self.fill).tolist()))

    def _check_paths(self) -> None:
        if not parse_paths(self.image):
            raise ValueError('image must be the path of the image, such as "image", or "" for a bare one.')
        for index, (kind, pattern) in enumerate(self._patterns):
            for earlier_kind, earlier in self._patterns[:index]:
                if _overlap(pattern, earlier):
                    raise ValueError(
                        f"{format_path(pattern)!r} is named in {earlier_kind} and again in {kind}."
                    )
        if self.record is not None:
            path = parse_path(self.record)
            if not path or WILDCARD in path:
                raise ValueError(f'record must name one new field, such as "geometry"; got {self.record!r}.')

    def _check_fills(self) -> None:
        if np.ndim(self.fill) > 1 or not all(map(is_number, np.ravel(self.fill))):
            raise ValueError(f"fill must be a number, or one for each channel; got {self.fill!r}.")
        if isinstance(self.mask_fill, Mapping):
            names, mask_fills = list(self.mask_fill), list(self.mask_fill.values())
        else:
            names, mask_fills = [], [self.mask_fill or 0]
        if not all(isinstance(fill, Real) for fill in mask_fills):
            raise ValueError(f"mask_fill must be a number or {{path: number}}; got {self.mask_fill!r}.")
        for name in names:
            if not any(_overlap(parse_path(name), pattern) for pattern in parse_paths(self.masks)):
                raise ValueError(f"mask_fill names {name!r}, which is not among masks={self.masks!r}.")

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        if "_rule" in state:
            # Release 0.1.0 pickled the derived fields under other names.
            del vars(self)["_rule"], vars(self)["_paths"]
            Resize.__post_init__(self)

    def __repr__(self) -> str:
        arguments = []
        for option in fields(self):
            value = getattr(self, option.name)
            if option.init and np.any(value != option.default):
                arguments.append(f"{option.name}={value!r}")
        return f"Resize({', '.join(arguments)})"

    def output_size(self, size: NativeArray) -> NativeArray:
        """The `(height, width)` that comes out, for one original size or a table `[N, 2]` of them.

        This is what a sampler plans from, and no image is decoded for it.

        Examples:
            >>> Resize(short=600, long=1024).output_size([(400, 500), (500, 333)]).tolist()
            [[600, 750], [901, 600]]
        """
        sizes = self._limits.apply_to_table(size)
        if self._limits.canvas:
            sizes[...] = self._limits.canvas
        return tuple_if_one_size(sizes)

    def __call__(self, sample: Tree, /, *more: Tree) -> Tree:
        """The resized sample. Several arguments are one tuple, as torchvision and `tf.data` pass it."""
        if more:
            sample = (sample, *more)
        resizer = _SampleResizer(self)
        for kind, pattern in self._patterns:
            resize = partial(resizer.resize_field, kind)
            if kind == "image":
                sample = update_fields(sample, pattern, resize)
            else:
                sample = update_fields(
                    sample, pattern, resize, optional=self.optional, advice=_OPTIONAL_ADVICE
                )
            if resizer.first_image is None:
                raise BatchError(f"Cannot resize {format_path(pattern)!r}: it holds no image.")
        if self.record is None:
            return sample
        return add_record(sample, parse_path(self.record), resizer.record_array())


class _SampleResizer:
    """Resizes the fields of one sample. Its first image sets `record`, which all the others follow."""

    record: GeometryRecord

    def __init__(self, options: Resize) -> None:
        self.options = options
        self.first_image: NativeImage | None = None
        self.box_format = options.box_format  # If that is None, boxes may declare their own.
        self.ops = NUMPY  # The backend of the numbers in `record`.

    def resize_field(self, kind: str, path: Path, value: Tree) -> Tree:
        try:
            if value is None and kind == "image":
                raise BatchError("it is None. Fix the sample or leave it out")
            if value is None:
                raise BatchError("it is None. If annotations may be absent, pass optional=True")
            return getattr(self, f"resize_{kind}")(path, value)
        except BatchError as error:
            raise BatchError(f"Cannot resize {format_path(path)!r}: {error}.") from error.__cause__

    def resize_image(self, path: Path, image: NativeImage) -> NativeImage:
        if _is_list_of_entries(image):
            return type(image)(self.resize_image(path, each) for each in image)
        options = self.options
        backend = _image_backend(image)
        if self.first_image is None:
            axis = find_image_axis(image, backend, options.channels)
            self.record = self._make_record(path, image, backend, axis)
            self.first_image = image
        else:
            axis, image = self._match_first_image(path, image, backend)

        size = self.record.resized_size
        if options.interpolation == "nearest" or backend.dtype_name(image) == "bool":
            resized = backend.resize_nearest(image, axis, size)
        else:
            resized = backend.interpolate(image, axis, size, options.interpolation, options.antialias)
        if options.canvas:
            resized = self._pad_to_canvas(resized, backend, axis, options.fill)
        return backend.rewrap(resized, image, self.record.canvas)

    def resize_masks(self, path: Path, mask: NativeImage) -> NativeImage:
        if _is_list_of_entries(mask):
            return type(mask)(self.resize_masks(path, each) for each in mask)
        options = self.options
        backend = _image_backend(mask)
        if backend.static_shape(mask) == (0,):
            return mask
        axis, mask = self._match_first_image(path, mask, backend)
        resized = backend.resize_nearest(mask, axis, self.record.resized_size)
        if options.canvas:
            fill = find_mask_fill(
                options.mask_fill, parse_paths(options.masks), path, backend.dtype_name(mask)
            )
            resized = self._pad_to_canvas(resized, backend, axis, fill)
        return backend.rewrap(resized, mask, self.record.canvas)

    def resize_boxes(self, path: Path, boxes: Coordinates) -> Coordinates:
        declared = declared_box_format(boxes)
        if declared:
            if declared not in BOX_FORMATS:
                raise BatchError(f"its format is {declared}, and the known ones are {', '.join(BOX_FORMATS)}")
            if self.options.normalized:
                raise BatchError("BoundingBoxes are in pixels. Leave out normalized=True")
            if self.box_format not in (None, declared):
                raise BatchError(
                    f"it says that it is {declared}, not {self.box_format}. Leave out box_format"
                )
            self.box_format = declared
        transform = self._transform()

        def move(values: NativeArray, ops: Backend) -> NativeArray:
            return move_boxes(values, transform, self.box_format or "xyxy", ops)

        return apply_in_float64(move, boxes, self.record.canvas)

    def resize_keypoints(self, path: Path, points: Coordinates) -> Coordinates:
        transform = self._transform()
        flat = isinstance(points, (list, tuple))

        def move(values: NativeArray, ops: Backend) -> NativeArray:
            return move_keypoints(values, transform, self.options.keypoint_format, ops, flat=flat)

        return apply_in_float64(move, points, self.record.canvas)

    def resize_polygons(self, path: Path, segmentation: Tree) -> Tree:
        if isinstance(segmentation, Mapping):
            return self._resize_run_lengths(path, segmentation)
        if _is_list_of_entries(segmentation):
            return type(segmentation)(self.resize_polygons(path, each) for each in segmentation)
        if hasattr(segmentation, "flat_values"):  # A ragged tensor.
            return segmentation.with_flat_values(self.resize_polygons(path, segmentation.flat_values))
        transform = self._transform()

        def move(values: NativeArray, ops: Backend) -> NativeArray:
            return move_polygon(values, transform, ops)

        return apply_in_float64(move, segmentation, self.record.canvas)

    def record_array(self) -> NativeArray:
        """The record as int32, in the library of the first image."""
        record = self.record._replace(box_format=BOX_FORMATS.index(self.box_format or "xyxy"))
        if self.ops is not NUMPY:
            return self.ops.module.stack(list(record))
        return _image_backend(self.first_image).from_numpy_like(np.array(record, np.int32), self.first_image)

    def _make_record(
        self, path: Path, image: NativeImage, backend: ImageBackend, axis: int
    ) -> GeometryRecord:
        options = self.options
        height, width = backend.image_size(image, axis)
        if isinstance(height, int):
            if not height or not width:
                raise BatchError(
                    f"it has no pixels, in shape {backend.static_shape(image)}. Fix it or leave it out"
                )
            new_height, new_width = _resized_size(options._limits, height, width)
        else:
            assert isinstance(backend, Backend)
            self.ops = backend
            message = f"Cannot resize {format_path(path)!r}: it has no pixels. Its height and width:"
            height = backend.assert_in_graph(height, (height > 0) & (width > 0), message, (height, width))
            new_height, new_width = options._limits.apply(height, width, backend)

        canvas_height, canvas_width = options._limits.canvas or (new_height, new_width)
        top = left = 0
        if options._limits.canvas and options.align == "center":
            top = (canvas_height - new_height) // 2
            left = (canvas_width - new_width) // 2
        return GeometryRecord(
            RECORD_VERSION,
            height,
            width,
            new_height,
            new_width,
            top,
            left,
            canvas_height,
            canvas_width,
            box_format=0,  # `record_array` sets it, once the boxes have been seen.
            keypoint_format=KEYPOINT_FORMATS.index(options.keypoint_format),
            normalized=int(options.normalized),
        )

    def _match_first_image(
        self, path: Path, array: NativeImage, backend: ImageBackend
    ) -> tuple[int, NativeImage]:
        """The position of the height in an array of the first image's size, and the array with that size checked."""
        expected = self.record.original_size
        axis = find_matching_axis(array, backend, expected)
        size = backend.image_size(array, axis)
        lengths = (*size, *expected)
        if not all(isinstance(length, int) for length in lengths):
            message = f"Cannot resize {format_path(path)!r}: it does not match the image. Its size, then the image's:"
            matches = (size[0] == expected[0]) & (size[1] == expected[1])
            array = backend.assert_in_graph(array, matches, message, lengths)
        return axis, array

    def _resize_run_lengths(self, path: Path, run_lengths: Mapping[str, object]) -> dict[str, object]:
        if "size" not in run_lengths or "counts" not in run_lengths:
            raise BatchError(
                "it is a dict without run lengths. For a list of annotations, "
                f"name their field: polygons={format_path((*path, WILDCARD, 'segmentation'))!r}"
            )
        record = self.record
        mask = draw_mask(run_lengths, record.original_size)
        mask = NUMPY.resize_nearest(mask, CHANNELS_FIRST, record.resized_size)
        mask = NUMPY.pad_to_canvas(mask, CHANNELS_FIRST, record.corner, record.canvas, fill=False)
        return encode_mask(mask, like=run_lengths)

    def _transform(self) -> ScaleShift:
        record = self.record
        if self.options.normalized:
            return original_to_canvas(record, record.original_size, record.canvas, self.ops)
        return original_to_canvas(record, PIXELS, PIXELS, self.ops)

    def _pad_to_canvas(
        self, image: NativeImage, backend: ImageBackend, axis: int, fill: CanvasFill
    ) -> NativeImage:
        shape = backend.static_shape(image)
        if len(shape) == 2:
            channels = 1
        elif axis == CHANNELS_LAST:
            channels = shape[-1]
        else:
            channels = shape[-3]
        check_canvas_fill(fill, backend.dtype_name(image), channels)
        if isinstance(fill, tuple) and len(set(fill)) == 1:
            fill = fill[0]
        return backend.pad_to_canvas(image, axis, self.record.corner, self.record.canvas, fill)


@lru_cache(maxsize=4096)
def _resized_size(limits: SizeLimits, height: int, width: int) -> HeightWidth:
    new_height, new_width = limits.apply(height, width)
    return int(new_height), int(new_width)


def _overlap(one: Path, other: Path) -> bool:
    return path_matches(one, other) or path_matches(other, one)


def _is_list_of_entries(value: object) -> TypeGuard[list[Tree] | tuple[Tree, ...]]:
    """Whether a list holds several images, masks or polygons, rather than the numbers of one."""
    return isinstance(value, (list, tuple)) and not any(map(is_number, value))


def _image_backend(value: object) -> ImageBackend:
    backend = image_backend_of(value)
    if backend is None:
        raise BatchError(f"it is a {type(value).__name__}, not an array or a Pillow image. Decode it first")
    return backend
