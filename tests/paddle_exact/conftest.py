import zlib  # noqa: F401  Paddle 2.6 crashes unless this is loaded first.

from tests.support import need


def pytest_pycollect_makemodule():
    need("paddle")
