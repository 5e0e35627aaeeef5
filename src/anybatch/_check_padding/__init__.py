"""`check_padding`: whether padding changes a model's results, in any framework.

    _function     `anybatch.check_padding`, for any callable
    _check        the runs that find a leak, its first layer and its cause
    _batches      the padded batches for those runs
    _comparison   how far an array of a padded run is from that of the sample alone
    _report       the `Leak` that is returned

Each framework has a `check_padding` of its own. It gives `PaddingCheck` a function that runs the model and shows the
arrays between its layers.
"""

from anybatch._check_padding._batches import Fill
from anybatch._check_padding._check import DEFAULT_LIMIT, ArrayLocation, ArrayVisitor, PaddingCheck
from anybatch._check_padding._comparison import arrays_in
from anybatch._check_padding._function import check_padding
from anybatch._check_padding._report import Leak, exact_advice

__all__ = [
    "DEFAULT_LIMIT",
    "ArrayLocation",
    "ArrayVisitor",
    "Fill",
    "Leak",
    "PaddingCheck",
    "arrays_in",
    "check_padding",
    "exact_advice",
]
