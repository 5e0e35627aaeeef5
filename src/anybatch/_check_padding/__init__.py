"""`check_padding`: whether padding changes a model's results, in any framework."""

from anybatch._check_padding._check import (
    CHECKED,
    Fill,
    Leak,
    PaddingCheck,
    Spot,
    Visit,
    arrays_in,
    check_padding,
    exact_advice,
)

__all__ = [
    "CHECKED",
    "Fill",
    "Leak",
    "PaddingCheck",
    "Spot",
    "Visit",
    "arrays_in",
    "check_padding",
    "exact_advice",
]
