import pytest

from tests.support import need


def pytest_pycollect_makemodule():
    need("paddle")


def pytest_collection_modifyitems(items):
    """A caller that waits on Paddle's queue waits in C++, where the usual timeout's signal is not handled."""
    for item in items:
        if item.path.parent.name == "paddle":
            item.add_marker(pytest.mark.timeout(100, method="thread"))
