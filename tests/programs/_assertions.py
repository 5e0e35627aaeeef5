"""What each framework's tests assert about its programs."""

import sys
from collections import Counter

import pytest

from anybatch._exact import LOWERING_RULES, Tape
from tests.programs._batches import Batch, Field, Sample
from tests.programs._program import Program, Step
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
    names = {id(rule.__code__): name for name, rule in LOWERING_RULES.items()}
    missing = set(LOWERING_RULES)
    emit = Tape.emit

    def noting_the_rule(*args, **kwargs):
        frame = sys._getframe()
        while frame is not None:
            missing.discard(names.get(id(frame.f_code)))
            frame = frame.f_back
        return emit(*args, **kwargs)

    monkeypatch.setattr(Tape, "emit", noting_the_rule)
    return missing


def batched_share(results, *routes):
    """Of the batches that the loop can run, the share that these routes ran without a fallback or a refusal."""
    runs = sum((result.runs for result in results), Counter())
    total = sum(count for key, count in runs.items() if key[0] in routes and key[1] != "both raise")
    return sum(runs[route, "batched"] for route in routes) / total


def one_step(code):
    """The program `v1 = code` on sequences `v0` of two channels, with extra padding and a filler row."""
    samples = (Sample(1, {"T": 3}), Sample(2, {"T": 6}), Sample(3, {"T": 1}))
    batch = Batch(samples, extra=1, grad=True, joined=True, fillers=(1,))
    return Program((Field(("T", 2)),), (Step(f"v1 = {code}", "v1"),), ("v1",), (batch,))
