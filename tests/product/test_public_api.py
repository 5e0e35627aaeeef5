"""The public API only grows: `public_api.txt` lists what programs may rely on.

To add a name or an option, run `python -m tests.product.test_public_api`. No line may be removed or changed.
"""

import argparse
import dataclasses
import inspect
from pathlib import Path

from tests.support import need, run_python

SNAPSHOT = Path(__file__).with_name("public_api.txt")
MODULES = ("", ".masked", ".geometry", ".torch", ".paddle", ".tensorflow", ".jax")
# Objects that public functions return.
RETURNED = (
    "_doctor._cost:Cost",
    "_doctor._finding:Finding",
    "_doctor._report:FieldSummary",
    "_doctor._report:Report",
    "_doctor._skipped:Skipped",
    "_check_padding:Leak",
    "_plan._stats:Stats",
    "_run._patch:Patch",
    "jax._dataset:BatchDataset",
    "_exact._predict._report:PredictReport",
    "torch._exact._module:Exact",
    "torch._training._fit_budget:Budget",
)


def parameters(name, function):
    """One line for each, so that adding a keyword changes no other line."""
    listed = [
        p for p in inspect.signature(function).parameters.values() if p.name != "self" and p.name[0] != "_"
    ]
    for at, parameter in enumerate(listed):
        place = "keyword" if parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD) else at
        yield f"{name}({parameter.replace(annotation=parameter.empty)}) {place}"


def describe(name, value):
    yield name
    if inspect.isfunction(value):
        yield from parameters(name, value)
    elif inspect.isclass(value):
        own = [base for base in value.__mro__ if base.__module__.startswith("anybatch")]
        members = {key: member for base in reversed(own) for key, member in vars(base).items()}
        for key, member in members.items():
            if key in ("__init__", "__call__") and inspect.isfunction(member):
                yield from parameters(name if key == "__init__" else f"{name}.{key}", member)
            elif "_" not in (key[0], key[-1]):
                yield from describe(f"{name}.{key}", member)
        if dataclasses.is_dataclass(value):
            yield from (f"{name}.{field.name}" for field in dataclasses.fields(value) if field.name[0] != "_")


def command_line():
    for command in need("anybatch._cli").COMMANDS:
        parser = argparse.ArgumentParser(add_help=False)
        need(f"anybatch._cli._{command}").add_arguments(parser)
        yield from (f"$ anybatch {command} {(a.option_strings or [a.dest])[-1]}" for a in parser._actions)


def public_api():
    lines = {*command_line()}
    lines |= {f"loader option {name}" for name in need("anybatch._loader").Planning.__annotations__}
    for module in (need(f"anybatch{suffix}") for suffix in MODULES):
        for name in module.__all__:
            lines |= {*describe(f"{module.__name__}.{name}", getattr(module, name))}
    for module, _, name in (entry.partition(":") for entry in RETURNED):
        lines |= {
            line
            for line in describe(name, getattr(need(f"anybatch.{module}"), name))
            if not line.startswith(f"{name}(")
        }
    return sorted(lines)


def test_the_public_api_is_the_recorded_one():
    assert public_api() == SNAPSHOT.read_text("utf-8").splitlines()


def test_importing_and_collating_load_no_framework():
    program = (
        "import sys, anybatch as ab, anybatch.geometry; ab.collate([[1.0], [2.0, 3.0]]); ab.doctor([1, 2]);"
        "list(ab.BatchSampler([1, 2], batch_size=2)); print(*sys.modules)"
    )
    loaded = set(run_python(["-c", program]).stdout.split())
    assert "anybatch._collate" in loaded
    assert loaded.isdisjoint({"torch", "paddle", "tensorflow", "jax", "matplotlib", "jinja2"})


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(public_api()) + "\n", "utf-8")
