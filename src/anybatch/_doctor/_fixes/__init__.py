"""The source code that a report offers for pasting. Checks import this package as `fixes`.

_snippets     `mend` functions for one field's values, and loops that rewrite label files
_even_sizes   the crop or resize that gives a random pipeline one size
_layouts      chooses a layout and a fill for each field
_loader_call  writes the loader call with those layouts
"""

from anybatch._doctor._fixes._even_sizes import even_sizes
from anybatch._doctor._fixes._layouts import ChosenLayouts, choose_layouts
from anybatch._doctor._fixes._loader_call import choose_framework, loader_call, with_fixes
from anybatch._doctor._fixes._snippets import (
    as_stored,
    can_index,
    is_16_bit,
    local_name,
    resave_labels,
    resave_white_as_one,
    scale_annotations,
    scale_boxes,
    to_channels,
    to_depth,
    to_mode,
    to_mono,
    to_one_channel,
    trim,
    upright,
    white_to_one,
)

__all__ = [
    "ChosenLayouts",
    "as_stored",
    "can_index",
    "choose_framework",
    "choose_layouts",
    "even_sizes",
    "is_16_bit",
    "loader_call",
    "local_name",
    "resave_labels",
    "resave_white_as_one",
    "scale_annotations",
    "scale_boxes",
    "to_channels",
    "to_depth",
    "to_mode",
    "to_mono",
    "to_one_channel",
    "trim",
    "upright",
    "white_to_one",
    "with_fixes",
]
