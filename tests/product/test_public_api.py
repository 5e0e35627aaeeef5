"""The public API: `public_api.txt` records it, and the reference documents all of it.

After a change to it, run `python -m tests.product.test_public_api` and read the diff. A line that goes or changes can
break a user's program, so it needs a gain for users and an upgrade step in CHANGELOG.md.
"""

import argparse
import dataclasses
import inspect
import re
from functools import cache
from pathlib import Path

import pytest

from tests.product.test_source import classes_by_name
from tests.support import ROOT, need, run_python

SNAPSHOT = Path(__file__).with_name("public_api.txt")
MODULES = ("", ".masked", ".geometry", ".torch", ".paddle", ".tensorflow", ".jax")
LOADERS = ("torch.DataLoader", "paddle.DataLoader", "tensorflow.batch", "jax.batch")


@cache
def public_objects():
    """Every public function, class and module, by its full name."""
    objects = {}
    for module in (need(f"anybatch{suffix}") for suffix in MODULES):
        for name in module.__all__:
            objects[f"{module.__name__}.{name}"] = getattr(module, name)
    return objects


def members(cls):
    """The attributes that our own classes give to `cls`."""
    own = [base for base in cls.__mro__ if base.__module__.startswith("anybatch")]
    return {key: member for base in reversed(own) for key, member in vars(base).items()}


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
        for key, member in members(value).items():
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
    for name, value in public_objects().items():
        lines.update(describe(name, value))
    return sorted(lines)


def returned_types(name, value):
    """The annotation of everything that a public function or class hands to its caller."""
    if isinstance(value, property):
        value = value.fget
    if inspect.isfunction(value):
        yield name, str(inspect.signature(value).return_annotation)
    elif inspect.isclass(value):
        for key, member in members(value).items():
            if key[0] != "_" or key in ("__call__", "__iter__"):
                yield from returned_types(f"{name}.{key}", member)
        if dataclasses.is_dataclass(value):
            for field in dataclasses.fields(value):
                if field.name[0] != "_" and not name.endswith(("Collate", "Fields", "Flatten")):
                    yield f"{name}.{field.name}", str(field.type)


def test_the_public_api_is_the_recorded_one():
    assert public_api() == SNAPSHOT.read_text("utf-8").splitlines()


def test_every_class_that_we_return_is_public():
    public = {value.__name__ for value in public_objects().values() if inspect.isclass(value)}
    private = classes_by_name().keys() - public
    annotations = [found for item in public_objects().items() for found in returned_types(*item)]
    assert any("Report" in annotation for _, annotation in annotations)
    hidden = [(name, text) for name, text in annotations if private & set(re.findall(r"\w+\b(?!\.)", text))]
    assert hidden == []


def test_the_reference_lists_every_public_name():
    listed = set(re.findall(r"^::: (\S+)", (ROOT / "docs" / "reference.md").read_text("utf-8"), re.MULTILINE))
    # `masked` is listed as a whole module, and `collate` is an instance of `Collate`.
    wanted = {name for name in public_objects() if not name.startswith("anybatch.masked.")}
    assert listed == wanted - {"anybatch.collate"}
    assert [name for name, value in public_objects().items() if not inspect.getdoc(value)] == []


@pytest.mark.parametrize("loader", LOADERS)
def test_a_loader_names_and_documents_every_option(loader):
    value = public_objects()[f"anybatch.{loader}"]
    named = inspect.signature(value).parameters
    planning = inspect.signature(public_objects()["anybatch.BatchSampler"]).parameters
    assert planning.keys() - named.keys() == set()
    assert [p.name for p in named.values() if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)] == []
    documented = set(re.findall(r"\w+", inspect.getdoc(value)))
    inherited = inspect.signature(value.__base__).parameters if inspect.isclass(value) else {}
    assert named.keys() - inherited.keys() - documented == set()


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
