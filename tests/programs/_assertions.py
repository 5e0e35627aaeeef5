"""What each framework's tests assert about its programs."""

import sys

import pytest

from anybatch._exact import KINDS, Tape
from tests.programs._sweep import minimal_script

# PyTorch has no operation of these kinds. Its tests require that its recipes reach all the others and none of
# these, and JAX's tests require that theirs reach these.
KINDS_OF_TRACES = frozenset({"draw", "each_position", "windows"})


def assert_agrees(framework, program):
    result = framework.check(program)
    if result.failed:
        pytest.fail(minimal_script(framework, program, result), pytrace=False)
    return result


def unreached_kinds(monkeypatch):
    """The set of all kinds of rule. From now on, each leaves it when its rule emits a step."""
    # By identity, since hashing the code of every frame would take longer than the programs do.
    names = {id(rule.__code__): name for name, rule in KINDS.items()}
    missing = set(KINDS)
    emit = Tape.emit

    def noting_the_rule(*args, **kwargs):
        frame = sys._getframe()
        while frame is not None:
            missing.discard(names.get(id(frame.f_code)))
            frame = frame.f_back
        return emit(*args, **kwargs)

    monkeypatch.setattr(Tape, "emit", noting_the_rule)
    return missing
