"""cuDNN and cuBLAS report a lack of memory in their own words, as a plain RuntimeError."""

import re

import pytest
import torch
from torch import nn

from anybatch.torch import accumulate, fit_budget

CERTAIN = [
    "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    "cuDNN Frontend error: CUDA_ERROR_OUT_OF_MEMORY",
]
LIKELY = [
    "FIND was unable to find an engine to execute this computation",
    "GET was unable to find an engine to execute this computation",
    "Unable to find a valid cuDNN algorithm to run convolution",
    "CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`",
    "cuDNN error: CUDNN_STATUS_NOT_INITIALIZED",
    "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR",
]
OTHERS = [
    "cuDNN error: CUDNN_STATUS_BAD_PARAM",
    "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_COMPILATION_FAILED",
    "CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm`",
    "CUDA error: device-side assert triggered",
]


def failing(wording, most):
    """Calls of `accumulate` and of `fit_budget` whose batches fail above `most` samples, and their model."""
    model = nn.Linear(1, 1)

    def loss_fn(batch):
        if len(batch) > most:
            raise RuntimeError(wording)
        return model(batch).sum(), len(batch)

    def accumulating():
        return accumulate(model, [torch.arange(4.0)[:, None]], loss_fn)

    def fitting():
        dataset, options = [torch.ones(1)] * 8, {"max_bytes": 2**20, "epochs": 1, "max_trials": 5}
        return fit_budget(lambda x: loss_fn(x)[0].backward(), dataset, [1] * 8, model=model, **options)

    return accumulating, fitting, model


@pytest.mark.filterwarnings("ignore:The sizes do not explain")  # The bytes of tensors do not, here.
@pytest.mark.parametrize("wording", CERTAIN + LIKELY)
def test_a_smaller_batch_is_tried(wording):
    accumulating, fitting, model = failing(wording, most=2)
    accumulating()
    assert model.weight.grad == 1.5
    budget = fitting()
    assert budget <= 2
    assert None in [trial.peak for trial in budget.trials]


@pytest.mark.parametrize("wording", LIKELY)
def test_words_that_may_have_another_cause_reach_the_user(wording):
    for call in failing(wording, most=0)[:2]:
        with pytest.raises(torch.OutOfMemoryError, match=f"cause is another.*{re.escape(wording)}"):
            call()


@pytest.mark.parametrize("wording", OTHERS)
def test_other_errors_pass_through(wording):
    for call in failing(wording, most=0)[:2]:
        with pytest.raises(RuntimeError, match=f"^{re.escape(wording)}$"):
            call()
