"""Source code that mends one field's odd values. Each defines `mend`, unless it says otherwise."""

from __future__ import annotations

from collections.abc import Sequence

from anybatch._collate._layouts import source
from anybatch._doctor._ledger import Form
from anybatch._doctor._trace import Call

_NUMPY = "import numpy as np\n"
_PILLOW = _NUMPY + "from PIL import Image\n"
_INDEXED_ALIKE = ("numpy", "torch", "paddle", "jax")


def _function(name: str, *body: str, imports: str = "") -> str:
    return "\n".join(
        [*([imports] if imports else []), f"def mend({name}):", *(f"    {line}" for line in body)]
    )


def _subscript(axis: int, rank: int, index: str) -> str:
    return f"[..., {index}]" if axis == rank - 1 > 0 else f"[{':, ' * axis}{index}]"


def can_index(form: Form) -> bool:
    return form.kind == "array" and form.framework in _INDEXED_ALIKE


def to_mode(mode: str) -> str:
    return _function("image", f"return image.convert({source(mode)})")


def upright() -> str:
    return _function("image", "return ImageOps.exif_transpose(image)", imports="from PIL import ImageOps\n")


def as_stored() -> str:
    """Defines `mend(file)`, which reads the file."""
    read = "return cv2.imread(file, cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION)"
    return _function("file", read, imports="import cv2\n")


def to_channels(axis: int, rank: int, count: int) -> str:
    """Grey becomes colour by repetition, and further channels are dropped."""
    added = [f"if image.ndim == {rank - 1}:", f"    image = image{_subscript(axis, rank, 'None')}"]
    first = f"image{_subscript(axis, rank, f':{count}')}"
    repeated = f"image{_subscript(axis, rank, str([0] * count))}"
    result = first if count == 1 else f"{first} if image.shape[{axis}] >= {count} else {repeated}"
    return _function("image", *added, f"return {result}")


def to_one_channel(form: Form, axis: int) -> str:
    """For labels whose channels are all equal."""
    if form.kind != "picture":
        return _function("label", f"return label if label.ndim == 2 else label{_subscript(axis, 3, '0')}")
    first = "classes = np.atleast_3d(label)[..., 0]"
    return _function(
        "label", first, f"return Image.fromarray(classes.astype({source(form.dtype)}))", imports=_PILLOW
    )


def resave_labels(files: Sequence[str]) -> str:
    """Rewrites the files."""
    return f"from PIL import Image\n\nfor file in {source(list(files))}:\n    Image.open(file).getchannel(0).save(file)"


def to_mono(axis: int, keep_axis: bool) -> str:
    mixed = (
        f"sound.mean({axis})" if keep_axis is False else f"sound.mean({axis}){_subscript(axis, 2, 'None')}"
    )
    alone = f"sound{_subscript(axis, 2, 'None')}" if keep_axis else "sound"
    return _function("sound", f"return {alone} if sound.ndim == 1 else {mixed}")


def trim(form: Form, shape: Sequence[int]) -> str:
    if form.kind == "picture":
        return _function("image", f"return image.crop((0, 0, {shape[1]}, {shape[0]}))")
    return _function("value", f"return value[{', '.join(f':{length}' for length in shape)}]")


def white_to_one(form: Form) -> str:
    if form.kind == "picture":
        return _function(
            "label", 'return Image.fromarray((np.asarray(label) > 0).astype("uint8"))', imports=_PILLOW
        )
    return _function("label", "return label // 255")


def scale_boxes(entries: bool) -> str:
    """Defines `mend(boxes, before, after)`, where the sizes are the image's height and width."""
    scales = "y, x = after[0] / before[0], after[1] / before[1]"
    if entries:
        scaled = (
            '[{**entry, "bbox": [n * s for n, s in zip(entry["bbox"], (x, y, x, y))]} for entry in boxes]'
        )
        return _function("boxes, before, after", scales, f"return {scaled}")
    return _function(
        "boxes, before, after", scales, "return np.reshape(boxes, (-1, 4)) * (x, y, x, y)", imports=_NUMPY
    )


def crop_after(call: Call, size: Sequence[int], volume: Sequence[int], keys: Sequence[str]) -> str:
    """Adds the library's own crop to the dataset's pipeline, if we know both. `volume` is all spatial axes."""
    step, (height, width) = call.step, size
    crops = {
        "paddleseg": ("paddleseg.transforms", "RandomPaddingCrop", f"crop_size=({width}, {height})"),
        "torchvision.transforms.v2": (
            "torchvision.transforms.v2",
            "RandomCrop",
            f"({height}, {width}), pad_if_needed=True",
        ),
        "torchvision": ("torchvision.transforms", "RandomCrop", f"({height}, {width}), pad_if_needed=True"),
        "albumentations": ("albumentations", "RandomCrop", f"{height}, {width}, pad_if_needed=True"),
        "monai": ("monai.transforms", "ResizeWithPadOrCropd", f"{source(list(keys))}, {tuple(volume)}")
        if keys
        else ("monai.transforms", "ResizeWithPadOrCrop", f"{tuple(volume)}"),
    }
    found = next((crop for library, crop in crops.items() if step.library.startswith(library)), None)
    if found is None or step.home is None or step.position is None:
        return ""
    module, name, arguments = found
    added = f"steps = list({step.home})\nsteps.insert({step.position + 1}, {name}({arguments}))\n{step.home} = steps"
    return f"from {module} import {name}\n\n{added}"
