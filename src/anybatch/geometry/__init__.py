"""Resizing without distortion, and mapping a model's results back to each original image.

    annotations --from_coco--> sample --Resize--> resized sample and its record --collate, model--> results
                                                                       └-----------restore-------------┘

Nothing here depends on an array library: pixels are moved by the backends in `anybatch._backends`.

Modules, in the order that data flows:
    _coco: `from_coco`. `_segmentation` draws its masks, and `_numbers` reads the numbers in an annotation.
    _resize: `Resize`. It finds fields with `_fields`, the new size with `_size_limits`, and an image's axes
        and fill with `_images`. `_coordinates` moves boxes and points.
    _record: The stored record that says where the original image lies on the resized one.
    _renormalize, _restore: The functions of those names, which read that record.
    _arguments: Checks of the options that several of these functions share.
    _rule: A name that old pickles of `Resize` hold.
"""

from anybatch.geometry._coco import from_coco
from anybatch.geometry._renormalize import renormalize
from anybatch.geometry._resize import Resize
from anybatch.geometry._restore import restore
from anybatch.geometry._segmentation import decode_run_lengths as decode_run_lengths  # For the doctor.
from anybatch.geometry._size_limits import resized_size

__all__ = ["Resize", "from_coco", "renormalize", "resized_size", "restore"]
