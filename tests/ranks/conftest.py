import sys
from contextlib import suppress

import pytest

from tests.support import missing, need

need("torch")
if sys.platform != "linux":
    missing("these tests fork their ranks, which is safe only on Linux")

# Accelerate imports this on first use if it is installed, which would take seconds in every rank.
with suppress(pytest.skip.Exception):
    need("datasets")
