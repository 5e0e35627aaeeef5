import pytest

from tests.support import need

torch = need("torch")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
