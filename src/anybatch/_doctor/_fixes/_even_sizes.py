"""The step that brings a pipeline's random sizes back to one, as source code for the pipeline's own library.

A crop pads what is too small and cuts through objects. That is right for an image alone, and for a class map
if we know the class that the loss ignores. Otherwise a resize is offered, which needs no fill and loses no box.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from anybatch._collate import role_from_key, to_source
from anybatch._core import dtype_kind
from anybatch._doctor._context import CheckContext
from anybatch._doctor._scanning import ScannedField
from anybatch._doctor._transforms import TransformCall, height_and_width


class _NewTransform(NamedTuple):
    imports: str
    code: str
    verb: str


def even_sizes(context: CheckContext, call: TransformCall, shape: tuple[int, ...]) -> tuple[str, str]:
    """Advice, and lines that add a step after `call` to give the height and width of `shape`. Both may be empty."""
    step = call.step
    if step.list_source is None or step.position is None:
        return "", ""
    masks = [field for field in context.arrays if field.role == "mask"]
    has_objects = any(map(_places_objects, context.fields))
    fill = _label_fill(context, masks)
    can_crop = not has_objects and (not masks or fill is not None)
    size = height_and_width(shape)

    new = None
    if step.library.startswith("paddleseg"):
        new = _paddleseg(size, fill, can_crop)
    elif step.library.startswith("torchvision.transforms.v2"):
        # It tells labels from images by their types alone.
        if all(field.usual.typed == "mask" for field in masks) and _boxes_are_typed(context):
            new = _torchvision(size, fill, can_crop, "torchvision.transforms.v2")
    elif step.library.startswith("torchvision"):
        if not masks and not has_objects:
            new = _torchvision(size, None, True, "torchvision.transforms")
    elif step.library.startswith("albumentations"):
        if not getattr(step.call, "_additional_targets", None):
            new = _albumentations(size, fill, can_crop)
    elif step.library.startswith("monai") and not has_objects:
        new = _monai(shape[1:], list(getattr(step.call, "keys", ())), masks)
    if new is None:
        return "", ""
    advice = (
        f"If that is meant, the loader call pads. If not, {new.verb} to one size after it. This size was seen "
        "in one sample, so put in the one that your model takes:"
    )
    lines = [
        new.imports,
        "",
        f"steps = list({step.list_source})",
        f"steps.insert({step.position + 1}, {new.code})",
        f"{step.list_source} = steps",
    ]
    return advice, "\n".join(lines)


def _places_objects(field: ScannedField) -> bool:
    """Boxes, keypoints, or a stack of masks with one for each object."""
    if field.role == "boxes" or role_from_key(field.path) == "boxes" or "point" in str(field.path[-1:]):
        return True
    return field.role == "mask" and field.usual.rank > 2 and "masks" in str(field.path[-1:])


def _boxes_are_typed(context: CheckContext) -> bool:
    for field in context.fields:
        if field.role == "boxes":
            value = context.value(int(field.groups[0].rows[0]), field.path)
            if not hasattr(value, "canvas_size"):
                return False
    return True


def _label_fill(context: CheckContext, masks: list[ScannedField]) -> int | None:
    """The ignore index, if we were told it and every mask can hold it."""
    if not masks or not context.ignore_index_is_known:
        return None
    for field in masks:
        dtype = field.usual.dtype
        # Labels are often 8 bits until the last step widens them.
        if dtype_kind(dtype) not in "iu" or not 0 <= context.ignore_index <= min(np.iinfo(dtype).max, 255):
            return None
    return context.ignore_index


def _paddleseg(size: tuple[int, ...], fill: int | None, can_crop: bool) -> _NewTransform:
    height, width = size
    if not can_crop:
        code = f"Resize(target_size=({width}, {height}))"
        return _NewTransform("from paddleseg.transforms import Resize", code, "resize")
    padding = "" if fill is None else f", label_padding_value={fill}"
    code = f"RandomPaddingCrop(crop_size=({width}, {height}){padding})"
    return _NewTransform("from paddleseg.transforms import RandomPaddingCrop", code, "crop")


def _torchvision(size: tuple[int, ...], fill: int | None, can_crop: bool, module: str) -> _NewTransform:
    if not can_crop:
        return _NewTransform(f"from {module} import Resize", f"Resize({size})", "resize")
    imports, padding = f"from {module} import RandomCrop", ""
    if fill is not None:
        imports += "\nfrom torchvision.tv_tensors import Mask"
        padding = f', fill={{Mask: {fill}, "others": 0}}'
    return _NewTransform(imports, f"RandomCrop({size}, pad_if_needed=True{padding})", "crop")


def _albumentations(size: tuple[int, ...], fill: int | None, can_crop: bool) -> _NewTransform:
    height, width = size
    if not can_crop:
        return _NewTransform("from albumentations import Resize", f"Resize({height}, {width})", "resize")
    padding = "" if fill is None else f", fill_mask={fill}"
    code = f"RandomCrop({height}, {width}, pad_if_needed=True{padding})"
    return _NewTransform("from albumentations import RandomCrop", code, "crop")


def _monai(volume: tuple[int, ...], keys: list[str], masks: list[ScannedField]) -> _NewTransform | None:
    """MONAI's crop pads every key with one value, so labels are resized."""
    if not masks:
        name = "ResizeWithPadOrCropd" if keys else "ResizeWithPadOrCrop"
        arguments = f"{to_source(keys)}, {volume}" if keys else str(volume)
        return _NewTransform(f"from monai.transforms import {name}", f"{name}({arguments})", "crop")
    if not keys:
        return None
    modes = ["area" if role_from_key((key,)) == "image" else "nearest-exact" for key in keys]
    code = f"Resized({to_source(keys)}, {volume}, mode={to_source(modes)})"
    return _NewTransform("from monai.transforms import Resized", code, "resize")
