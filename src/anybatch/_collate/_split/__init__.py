"""From a batch back to its samples.

_collated.py       reads how each field of a batch is laid out. Both ways of splitting start from it.
_uncollate.py      `uncollate`: one sample at a time, without padding
_crop.py           cropping a single array, which may be a model's output
_slice.py          `BatchSlicer`: smaller batches that keep their padding, for `accumulate`
_slice_packed.py   the same for packed fields, whose offsets and segments must be renumbered
_mask.py           `mask`: the padding of an array as booleans, for code that does not split it
"""

from anybatch._collate._split._collated import ALL_LISTS_WALKER
from anybatch._collate._split._mask import mask
from anybatch._collate._split._slice import BatchSlicer
from anybatch._collate._split._slice_packed import CannotSlice
from anybatch._collate._split._uncollate import uncollate

__all__ = ["ALL_LISTS_WALKER", "BatchSlicer", "CannotSlice", "mask", "uncollate"]
