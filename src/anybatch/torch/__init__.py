"""anybatch for PyTorch: the loader, exact batches, and training within a memory limit."""

from typing import TYPE_CHECKING

from anybatch._core import import_optional, lazy_exports

import_optional("torch")

if TYPE_CHECKING:
    from anybatch.torch._check_padding import check_padding
    from anybatch.torch._exact import Exact, exact, register_rule
    from anybatch.torch._loader import DataLoader
    from anybatch.torch._predict import predict
    from anybatch.torch._training import Budget, Trial, accumulate, fit_budget

__all__ = [
    "Budget",
    "DataLoader",
    "Exact",
    "Trial",
    "accumulate",
    "check_padding",
    "exact",
    "fit_budget",
    "predict",
    "register_rule",
]

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "_loader": "DataLoader",
            "_exact": "Exact exact register_rule",
            "_predict": "predict",
            "_check_padding": "check_padding",
            "_training": "Budget Trial accumulate fit_budget",
        },
    )
