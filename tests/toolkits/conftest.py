import zlib  # noqa: F401  Paddle 2.6 crashes unless this is loaded first.

import pytest

from tests.support import need


def pytest_pycollect_makemodule():
    for module in ("paddle", "paddleseg", "ppdet"):
        need(module)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "toolkits":
            # A caller that waits on Paddle's queue waits in C++, where the usual timeout's signal is not handled.
            item.add_marker(pytest.mark.timeout(150, method="thread"))
            # The toolkits were written for Paddle 2 and older NumPy, and say so on most calls.
            item.add_marker(pytest.mark.filterwarnings("ignore", "error::anybatch.BatchWarning"))
