"""Grouped matrix products, as mixtures of experts call them."""

import torch
import torch.nn.functional as F

from anybatch._exact import OpCall, Unsupported, Value, rules
from anybatch.torch._exact._operations._table import RULES, TorchRule, functions_named, rule


@rule(*functions_named("grouped_mm", F), *functions_named("_grouped_mm", torch))
def grouped_mm(
    call: OpCall,
    mat_a: Value,
    mat_b: Value,
    offs: Value | None = None,
    bias: Value | None = None,
    out_dtype: torch.dtype | None = None,
) -> Value:
    if offs is None or bias is not None:
        raise Unsupported
    options = {} if out_dtype is None else {"out_dtype": out_dtype}
    return rules.grouped_product(call, mat_a, mat_b, offs, **options)


# Transformers calls an operator of its own where PyTorch has no grouped product for the device.
RULES.operators["transformers::grouped_mm_fallback"] = TorchRule(grouped_mm)
