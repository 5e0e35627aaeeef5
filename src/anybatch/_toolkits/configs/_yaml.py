"""A config's values with the file and line of each, merged with its base files by its toolkit's rules.

The toolkits' own loaders drop the lines, and PaddleDetection's writes into the registry that the user's program
shares. So the files are read here, and only the datasets and transforms are built by the toolkit.

    config = load_config("my.yml")
    config["TrainReader"]["batch_size"]             8
    config["TrainReader"].lines["batch_size"]       _base_/reader.yml:14
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

from anybatch._core import BatchError, Children, Tree, TreeWalker, import_optional

_SEG_BASE = "_base_"
_DET_BASE = "_BASE_"
_INHERITED = "_inherited_"


class FileLine(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class YamlMapping(dict[str, Any]):
    """A mapping with the line of each key. `tag` is the name in a tag such as `!COCODataSet`."""

    def __init__(self, tag: str = "") -> None:
        super().__init__()
        self.tag = tag
        self.lines: dict[str, FileLine] = {}

    def without(self, *left_out: str) -> YamlMapping:
        """A shallow copy without these keys."""
        copy = YamlMapping(self.tag)
        for key, value in self.items():
            if key not in left_out:
                copy[key] = value
                copy.lines[key] = self.lines[key]
        return copy


class YamlList(list[Any]):
    """A sequence with the line of each item. `is_block` says that each item stands after a dash."""

    def __init__(self, values: Iterable[object], lines: list[FileLine], is_block: bool) -> None:
        super().__init__(values)
        self.lines = lines
        self.is_block = is_block


class _YamlWalker(TreeWalker):
    """Enters every mapping and every list, also a list of numbers."""

    def children(self, node: Tree) -> Children | None:
        if isinstance(node, list):
            return dict(enumerate(node))
        return node if isinstance(node, dict) else None


def to_builtins(value: Tree) -> Tree:
    """A copy made of plain dicts and lists."""
    return _YamlWalker().map(lambda leaf: leaf, value)


def load_config(file: str, chain: tuple[str, ...] = ()) -> YamlMapping:
    """`chain` has the files that led to this one, through their bases."""
    if not os.path.isfile(file):
        ending = f", a base of {chain[-1]}." if chain else "."
        raise BatchError(f"There is no file {file}{ending}")
    if os.path.realpath(file) in map(os.path.realpath, chain):
        raise BatchError(f"{file} is among its own bases, through {chain[-1]}.")
    content = _read(file)
    config = content.without(_SEG_BASE, _DET_BASE)

    # In PaddleSeg the first base wins over the later ones, and in PaddleDetection the last.
    for base in _load_bases(content, _SEG_BASE, file, chain):
        config = _merged(config, base)
    if _DET_BASE not in content:
        return config
    merged = YamlMapping()
    for layer in [*_load_bases(content, _DET_BASE, file, chain), config]:
        merged = _merged(layer, merged)
    return merged


def _load_bases(content: YamlMapping, key: str, file: str, chain: tuple[str, ...]) -> list[YamlMapping]:
    names = content.get(key, [])
    if isinstance(names, str) and key == _SEG_BASE:
        names = [names]
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise BatchError(f"{content.lines[key]}: {key} must be a list of files.")
    bases = []
    for name in names:
        base_file = os.path.join(os.path.dirname(file), os.path.expanduser(name))
        bases.append(load_config(_shortest(base_file), (*chain, file)))
    return bases


def _shortest(file: str) -> str:
    """The path without "..", unless a link makes that another file."""
    short = os.path.normpath(file)
    return short if os.path.realpath(short) == os.path.realpath(file) else file


def _merged(override: YamlMapping, base: YamlMapping) -> YamlMapping:
    """Mappings are merged key by key. Lists and tagged objects are replaced whole."""
    if not override.get(_INHERITED, True):
        return override.without(_INHERITED)
    merged = base.without()
    merged.lines.update(override.lines)
    for key, value in override.items():
        if _is_mergeable(value) and _is_mergeable(base.get(key)):
            merged[key] = _merged(value, base[key])
        else:
            merged[key] = value
    return merged


def _is_mergeable(value: object) -> bool:
    return isinstance(value, YamlMapping) and not value.tag


def _read(file: str) -> YamlMapping:
    yaml = import_optional("yaml")
    # Constructors are registered on a class, so this needs one of its own. Tags are kept as names, and run nothing.
    loader: Any = type("ConfigLoader", (yaml.SafeLoader,), {})
    for tag in ("tag:yaml.org,2002:map", "tag:yaml.org,2002:seq"):
        loader.add_constructor(tag, lambda loader, node: _construct(file, loader, "", node))
    for prefix in ("!", "tag:yaml.org,2002:python/"):
        loader.add_multi_constructor(prefix, partial(_construct, file))
    try:
        # The toolkits read UTF-8 only, so a file in another encoding would not train either.
        with open(file, encoding="utf-8") as stream:
            content = yaml.load(stream, loader)
    except UnicodeDecodeError as error:
        raise BatchError(f"{file} is not text in UTF-8. Save it in that encoding.") from error
    except (yaml.YAMLError, ValueError) as error:
        raise BatchError(f"{file} is not valid YAML: {error}") from error
    if not isinstance(content, YamlMapping):
        raise BatchError(f"{file} is not a config: it holds no keys.")
    return content


def _construct(file: str, loader: Any, tag: str, node: Any) -> object:
    if node.id == "scalar":
        return node.value
    if node.id == "sequence":
        lines = [FileLine(file, item.start_mark.line + 1) for item in node.value]
        return YamlList(loader.construct_sequence(node, deep=True), lines, is_block=not node.flow_style)
    mapping = YamlMapping(tag)
    mapping.update(loader.construct_mapping(node, deep=True))
    for key, _ in node.value:
        mapping.lines[loader.construct_object(key)] = FileLine(file, key.start_mark.line + 1)
    return mapping
