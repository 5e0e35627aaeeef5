"""Generates source code that corrects one field's odd values.

Each function returns code that defines `mend`, unless it says otherwise:

    >>> print(to_mono(axis=0, keep_axis=False))
    def mend(sound):
        return sound if sound.ndim == 1 else sound.mean(0)

Users apply `mend` to every sample, so it must leave a good value as it is, and keep its dtype and its library.
Where no code is right for all the values that can reach it, the result is empty, and the finding explains in words.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from textwrap import dedent

from anybatch._collate import to_source
from anybatch._core import dtype_kind
from anybatch._doctor._scanning import ValueForm

_NUMPY = "import numpy as np\n"
_PILLOW = _NUMPY + "from PIL import Image\n"
_INDEXED_ALIKE = ("numpy", "torch", "paddle", "jax")
_SEE_THROUGH = {"RGBA", "LA", "PA", "RGBa", "La", "P"}


def _function(arguments: str, *body: str, imports: str = "") -> str:
    lines = [imports] if imports else []
    lines.append(f"def mend({arguments}):")
    for line in body:
        lines.append(f"    {line}")
    return "\n".join(lines)


def _subscript(axis: int, rank: int, index: str) -> str:
    """Source that indexes one axis: `[0]`, `[:, 0]` or `[..., 0]`."""
    if axis > 0 and axis == rank - 1:
        return f"[..., {index}]"
    return f"[{':, ' * axis}{index}]"


def can_index(form: ValueForm) -> bool:
    return form.kind == "array" and form.framework in _INDEXED_ALIKE


def _cast(form: ValueForm) -> str:
    """The method that changes an array's dtype."""
    return "to" if form.framework == "torch" else "astype"


def is_16_bit(mode: str) -> bool:
    return mode.startswith("I;16")


def to_mode(target: str, modes: Collection[str]) -> str:
    """For photographs in these `modes`. Pillow's `convert` alone clips 16 bits and uncovers transparent pixels."""
    if "I" in modes or "F" in modes:
        return ""  # These modes do not say which value is white.
    arguments, body, imports = "image", [], ""
    if is_16_bit(target):
        body += [
            'if image.mode.startswith("I;16"):',
            '    return Image.fromarray(np.asarray(image).astype("uint16"))',
        ]
        imports = _PILLOW
    elif any(map(is_16_bit, modes)):
        body += [
            'if image.mode.startswith("I;16"):',
            '    image = Image.fromarray((np.asarray(image) / 257).round().astype("uint8"))',
        ]
        imports = _PILLOW
    if target not in _SEE_THROUGH and _SEE_THROUGH.intersection(modes):
        arguments = 'image, background="white"'
        body += [
            'if image.mode in ("RGBA", "LA", "PA", "P"):',
            '    image = Image.alpha_composite(Image.new("RGBA", image.size, background), image.convert("RGBA"))',
        ]
        imports = imports or "from PIL import Image\n"
    if is_16_bit(target):
        body.append('return Image.fromarray(np.asarray(image.convert("L")).astype("uint16") * 257)')
    else:
        body.append(f"return image.convert({to_source(target)})")
    return _function(arguments, *body, imports=imports)


def to_depth(form: ValueForm) -> str:
    """For NumPy images of 8 and 16 bits: all get the depth of `form`. 65,535 is 255 times 257."""
    if form.dtype == "uint8":
        other, scaled = "uint16", '(image / 257).round().astype("uint8")'
    else:
        other, scaled = "uint8", 'image.astype("uint16") * 257'
    return _function("image", f'if image.dtype == "{other}":', f"    return {scaled}", "return image")


def upright(name: str = "image") -> str:
    return _function(name, f"return ImageOps.exif_transpose({name})", imports="from PIL import ImageOps\n")


def as_stored() -> str:
    """Defines `mend(file)`, which reads the file."""
    read = "return cv2.imread(file, cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION)"
    return _function("file", read, imports="import cv2\n")


def to_channels(form: ValueForm, axis: int, count: int) -> str:
    """For 3, grey is repeated. For 1, colours are averaged, which is right in any order. Alpha is dropped."""
    body = ["if image.ndim == 2:", f"    image = image{_subscript(axis, 3, 'None')}"]
    if count == 3:
        first, repeated = _subscript(axis, 3, ":3"), _subscript(axis, 3, "[0, 0, 0]")
        if form.framework == "jax" and axis == 0:
            repeated = "[[0, 0, 0], :]"  # JAX refuses a bare list as an index.
        body.append(f"return image{first} if image.shape[{axis}] >= 3 else image{repeated}")
        return _function("image", *body)
    if count != 1 or form.framework == "paddle":
        return ""
    mean = f"(image{_subscript(axis, 3, ':3')} / 3).sum({axis}){_subscript(axis, 3, 'None')}"
    if dtype_kind(form.dtype) != "f":
        mean += ".round()"
    body += [f"if image.shape[{axis}] < 3:", f"    return image{_subscript(axis, 3, ':1')}"]
    body += [f"grey = {mean}", f"return grey.{_cast(form)}(image.dtype)"]
    return _function("image", *body)


def to_one_channel(form: ValueForm, axis: int, dtype: str) -> str:
    """For labels whose channels are all equal. A picture gets `dtype`, which must hold every label's classes."""
    if form.kind != "picture":
        return _function("label", f"return label if label.ndim == 2 else label{_subscript(axis, 3, '0')}")
    first = "classes = np.atleast_3d(label)[..., 0]"
    return _function(
        "label", first, f"return Image.fromarray(classes.astype({to_source(dtype)}))", imports=_PILLOW
    )


def resave_labels(preamble: str, files: str) -> str:
    """Rewrites 8-bit PNG files whose channels are equal. `CheckContext.label_files_code` gives the arguments."""
    return _rewrite(preamble, files, "label.getchannel(0)")


def resave_white_as_one(preamble: str, files: str) -> str:
    """Rewrites PNG files of 8 bits. A second run changes nothing."""
    return _rewrite(preamble, files, "label.point(lambda value: 1 if value == 255 else value)")


def _rewrite(preamble: str, files: str, classes: str) -> str:
    """An interruption leaves each file old or new."""
    loop = f"""
        with Image.open(file) as label:
            classes, exif = {classes}, label.getexif()
        target = os.path.realpath(file)
        classes.save(target + ".new", "PNG", exif=exif, transparency=None, icc_profile=None)
        os.replace(target + ".new", target)"""
    body = "\n    ".join(dedent(loop).split("\n"))
    before = preamble or "\n"
    return f"import os\nfrom PIL import Image\n{before}for file in {files}:{body}"


def to_mono(axis: int, keep_axis: bool) -> str:
    added = _subscript(axis, 2, "None") if keep_axis else ""
    return _function("sound", f"return sound{added} if sound.ndim == 1 else sound.mean({axis}){added}")


def trim(form: ValueForm, shape: Sequence[int]) -> str:
    if form.kind == "picture":
        return _function("image", f"return image.crop((0, 0, {shape[1]}, {shape[0]}))")
    return _function("value", f"return value[{', '.join(f':{length}' for length in shape)}]")


def white_to_one(form: ValueForm, *, some_are_ones: bool) -> str:
    """Cuts halfway, where a blurred edge was drawn. `some_are_ones` says that other masks hold 0 and 1 already."""
    if form.kind == "picture":
        half = "values.max() // 2" if some_are_ones else "127"
        result = f'return Image.fromarray((values > {half}).astype("uint8"))'
        return _function("label", "values = np.asarray(label)", result, imports=_PILLOW)
    if not some_are_ones:
        return _function("label", "return label // 128")
    if not can_index(form):
        return ""
    return _function("label", f"return (label > label.max() / 2).{_cast(form)}(label.dtype)")


def scale_annotations() -> str:
    """Defines `mend(annotations, before, after)`, where the sizes are the image's height and width."""
    return dedent("""\
        def mend(annotations, before, after):
            y, x = after[0] / before[0], after[1] / before[1]

            def scale(numbers, *factors):
                return [number * factors[at % len(factors)] for at, number in enumerate(numbers)]

            scaled = [dict(entry) for entry in annotations]
            for entry in scaled:
                if "bbox" in entry:
                    entry["bbox"] = scale(entry["bbox"], x, y)
                if "area" in entry:
                    entry["area"] *= x * y
                if "keypoints" in entry:
                    entry["keypoints"] = scale(entry["keypoints"], x, y, 1)
                if isinstance(entry.get("segmentation"), list):
                    entry["segmentation"] = [scale(polygon, x, y) for polygon in entry["segmentation"]]
            return scaled""")


def scale_boxes(form: ValueForm, *, typed: bool) -> str:
    """Defines `mend(boxes, before, after)`. `typed` boxes are torchvision's. Whole numbers become floats."""
    scales = "y, x = after[0] / before[0], after[1] / before[1]"
    if typed:
        scaled = "scaled = boxes * torch.tensor([x, y, x, y], device=boxes.device)"
        result = "return BoundingBoxes(scaled, format=boxes.format, canvas_size=tuple(after))"
        imports = "import torch\nfrom torchvision.tv_tensors import BoundingBoxes\n"
        return _function("boxes, before, after", scales, scaled, result, imports=imports)
    dtype = form.dtype if dtype_kind(form.dtype or "int64") == "f" else "float32"
    results = {
        "numpy": (_NUMPY, f"(np.reshape(boxes, (-1, 4)) * scale).astype({to_source(dtype)})"),
        "jax": ("import jax.numpy as jnp\n", f"boxes.reshape(-1, 4) * jnp.array(scale, {to_source(dtype)})"),
        "torch": (
            "import torch\n",
            f"boxes.reshape(-1, 4) * torch.tensor(scale, dtype=torch.{dtype}, device=boxes.device)",
        ),
        "paddle": (
            "import paddle\n",
            f"boxes.reshape([-1, 4]).astype({to_source(dtype)}) * paddle.to_tensor(scale, {to_source(dtype)})",
        ),
        "tensorflow": (
            "import tensorflow as tf\n",
            f"tf.cast(boxes, {to_source(dtype)}) * tf.cast(tf.stack(scale), {to_source(dtype)})",
        ),
        None: ("", "[[number * factor for number, factor in zip(box, scale)] for box in boxes]"),
    }
    imports, result = results[form.framework]
    order = "scale = [x, y, x, y] if x_first else [y, x, y, x]"
    return _function("boxes, before, after, x_first=True", scales, order, f"return {result}", imports=imports)


def local_name(root: str) -> str:
    """Defines `mend(file_name)`, by the rule of `_sources/_locate.py`."""
    return dedent(f"""\
        import os, re, unicodedata, urllib.parse

        def parts(name):
            name = unicodedata.normalize("NFKC", urllib.parse.unquote(name)).strip().casefold()
            return tuple(re.split(r"[\\\\/]+|\\?d=", name))

        root, local = {to_source(root)}, {{}}
        for folder, _, names in os.walk(root, followlinks=True):
            for name in names:
                name = os.path.relpath(os.path.join(folder, name), root).replace(os.sep, "/")
                local[parts(name)] = name

        def mend(file_name):
            if os.path.isfile(os.path.join(root, file_name)):
                return file_name
            tails = (parts(file_name)[start:] for start in range(len(parts(file_name))))
            return next((local[tail] for tail in tails if tail in local), file_name)""")
