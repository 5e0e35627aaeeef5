"""For tests on every route: making small tensors take the routes and the kernels of large ones."""

import random
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import pytest

from tests.support import need

torch = need("torch")

from anybatch._exact import ROUTES, DeviceRates  # noqa: E402
from anybatch.torch._exact import _rates  # noqa: E402
from anybatch.torch._exact._kernels import _batch_statistics, _bit_masks, _normalisation  # noqa: E402

routes = pytest.mark.parametrize("route", ROUTES)
LENGTHS = (9, 30, 2, 30, 17, 1)


def tokens(lengths):
    return [
        torch.randint(50, (length,), generator=torch.Generator().manual_seed(length)) for length in lengths
    ]


@contextmanager
def as_if_large(seed=0):
    """On a device so slow that a few elements of padding are worth a group. The seed decides how slow."""
    rng = random.Random(seed)
    multiply, byte = 10 ** rng.randint(-5, -3), 10 ** rng.randint(-7, -5)
    rates = DeviceRates(10 ** rng.randint(-5, -3), byte, 0, (multiply,) * 3)
    with ExitStack() as stack:
        stack.enter_context(patch.object(_rates, "_of_a_cpu", lambda threads: rates))
        stack.enter_context(patch.object(_batch_statistics, "_SUMS_PAY_FROM", 1))
        stack.enter_context(patch.object(_bit_masks, "_PAYS_FROM", 1))
        stack.enter_context(patch.object(_normalisation, "_SLICES_PAY_FROM", 1))
        yield
