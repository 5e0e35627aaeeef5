"""A config's values with the file and line of each, merged with its base files by its toolkit's rules.

The toolkits' own loaders drop the lines, and PaddleDetection's writes into the registry that the user's program
shares. So the files are read here, and only the datasets and transforms are built by the toolkit.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any, NamedTuple

from anybatch._core import BatchError, import_optional

_SEG_BASE, _DET_BASE, _INHERITED = "_base_", "_BASE_", "_inherited_"


class Place(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Table(dict[Any, Any]):
    """A mapping with the place of each key. `tag` is the name in a tag such as `!COCODataSet`."""

    def __init__(self, tag: str = "", is_block: bool = True) -> None:
        super().__init__()
        self.tag, self.is_block = tag, is_block
        self.places: dict[Any, Place] = {}

    def take(self, other: Table, keys: Iterable[Any]) -> None:
        for key in keys:
            self[key], self.places[key] = other[key], other.places[key]

    def without(self, *keys: str) -> Table:
        copy = Table(self.tag, self.is_block)
        copy.take(self, [key for key in self if key not in keys])
        return copy


class Items(list[Any]):
    """A sequence with the place of each item. `is_block` says that each stands after a dash."""

    def __init__(self, values: Iterable[Any], places: list[Place], is_block: bool) -> None:
        super().__init__(values)
        self.places, self.is_block = places, is_block


def plain(value: Any) -> Any:
    """A copy made of dicts and lists."""
    if isinstance(value, dict):
        return {key: plain(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [plain(inner) for inner in value]
    return value


def one_line(value: Any) -> str:
    """A dict or a list as YAML."""
    yaml = import_optional("yaml")
    text: str = yaml.safe_dump(plain(value), default_flow_style=True, sort_keys=False, width=float("inf"))
    return text.strip()


def load_config(file: str, chain: tuple[str, ...] = ()) -> Table:
    """`chain` has the files that led to this one, through their bases."""
    if not os.path.isfile(file):
        raise BatchError(f"There is no file {file}" + (f", a base of {chain[-1]}." if chain else "."))
    if os.path.realpath(file) in map(os.path.realpath, chain):
        raise BatchError(f"{file} is among its own bases, through {chain[-1]}.")
    own = _read(file)

    def bases(key: str) -> list[Table]:
        names = own.get(key, [])
        if isinstance(names, str) and key == _SEG_BASE:
            names = [names]
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise BatchError(f"{own.places[key]}: {key} must be a list of files.")
        files = [os.path.join(os.path.dirname(file), os.path.expanduser(name)) for name in names]
        return [load_config(_shortest(base), (*chain, file)) for base in files]

    config = own.without(_SEG_BASE, _DET_BASE)
    # In PaddleSeg the first base wins over the later ones, and in PaddleDetection the last.
    for base in bases(_SEG_BASE):
        config = _merged(config, base)
    if _DET_BASE in own:
        layers, config = [*bases(_DET_BASE), config], Table()
        for layer in layers:
            config = _merged(layer, config)
    return config


def _shortest(file: str) -> str:
    """Without "..", unless a link makes that another file."""
    short = os.path.normpath(file)
    return short if os.path.realpath(short) == os.path.realpath(file) else file


def _merged(own: Table, base: Table) -> Table:
    """Mappings are merged key by key. Lists and tagged objects are replaced whole."""
    if not own.get(_INHERITED, True):
        return own.without(_INHERITED)
    merged = base.without()
    merged.take(own, own)
    merged.is_block = own.is_block
    for key, value in own.items():
        if all(isinstance(one, Table) and not one.tag for one in (value, base.get(key))):
            merged[key] = _merged(value, base[key])
    return merged


def _read(file: str) -> Table:
    yaml = import_optional("yaml")

    def place(node: Any) -> Place:
        return Place(file, node.start_mark.line + 1)

    def construct(loader: Any, node: Any, tag: str = "") -> Any:
        if isinstance(node, yaml.SequenceNode):
            values = loader.construct_sequence(node, deep=True)
            return Items(values, list(map(place, node.value)), not node.flow_style)
        if isinstance(node, yaml.ScalarNode):
            return node.value
        table = Table(tag, not node.flow_style)
        table.update(loader.construct_mapping(node, deep=True))
        table.places = {loader.construct_object(key): place(key) for key, _ in node.value}
        return table

    # Tags are kept as names, so reading a config runs nothing.
    reader: Any = type("Reader", (yaml.SafeLoader,), {})
    reader.add_constructor("tag:yaml.org,2002:map", construct)
    reader.add_constructor("tag:yaml.org,2002:seq", construct)
    for prefix in ("!", "tag:yaml.org,2002:python/"):
        reader.add_multi_constructor(prefix, lambda loader, tag, node: construct(loader, node, tag))
    try:
        with open(file, encoding="utf-8") as stream:
            content = yaml.load(stream, reader)
    except UnicodeDecodeError as error:
        raise BatchError(f"{file} is not text in UTF-8. Save it in that encoding.") from error
    except (yaml.YAMLError, ValueError) as error:
        raise BatchError(f"{file} is not valid YAML: {error}") from error
    if not isinstance(content, Table):
        raise BatchError(f"{file} is not a config: it holds no keys.")
    return content
