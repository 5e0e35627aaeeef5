from tests.support import need


def pytest_pycollect_makemodule():
    need("torch")
