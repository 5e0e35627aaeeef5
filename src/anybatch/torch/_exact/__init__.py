"""Exact batches: record what a model does to one sample, and replay it on a padded batch.

_module      the wrapper           _recorder    runs the model on one sample, with `_proxies`
_inputs      arguments and sizes   _tape        the steps recorded, over sizes that are `_symbols`
_runner      which program runs    _program     the steps as one Python function
_outputs     joining the results   _rules       the table that the files in `_families` fill
"""

from anybatch.torch._exact._module import exact
from anybatch.torch._exact._rules import register_rule

__all__ = ["exact", "register_rule"]
