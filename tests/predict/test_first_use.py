"""Names are imported on first use, which may come from several threads, or just before a fork."""

import os

import pytest

from tests.support import run_python

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

FILES = {
    "library/__init__.py": (
        "from anybatch._core._lazy import lazy_exports\n"
        "__getattr__, __dir__ = lazy_exports(__name__, {'_whole': 'whole', '_part': 'part'})"
    ),
    "library/_whole.py": "from tangled import value as whole",
    "library/_part.py": "from tangled.part import value as part",
    "tangled/__init__.py": "from tangled.part import value",
    "tangled/part.py": "value = 1",
}


def run(program, **options):
    return run_python(["-m", "tests.predict.first_use", program], **options)


def test_two_threads_that_enter_one_package_by_different_names_both_get_theirs(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    run("two_threads", env={"PYTHONPATH": path})


@needs_fork
def test_a_process_that_is_forked_during_a_first_use_can_use_every_name():
    run("fork_while_loading")


@needs_fork
def test_our_packages_are_entered_before_their_parts():
    run("import_order")
