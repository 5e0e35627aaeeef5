"""Changes to a config, each as YAML to paste and the words that say where."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from anybatch._core import import_optional
from anybatch._toolkits.configs._yaml import YamlList, YamlMapping, to_builtins

TransformEntry: TypeAlias = Mapping[str, object]
"""One item of a config's list of transforms, such as `{"PadBatch": {"pad_to_stride": 32}}`."""


class ConfigEdit(NamedTuple):
    instruction: str
    """A clause such as "add this to `transforms`, above the step at my.yml:12"."""
    yaml: str


def set_key(config: YamlMapping, section: str, key: str, value: object) -> ConfigEdit:
    line = _one_line({key: value}).removeprefix("{").removesuffix("}")
    if key in config[section]:
        return ConfigEdit(f"put this in place of the `{key}` at {config[section].lines[key]}", line)
    return ConfigEdit(f"add this among the keys of {section} ({config.lines[section]})", line)


def add_steps(
    config: YamlMapping, section: str, key: str, position: int, *steps: TransformEntry
) -> ConfigEdit:
    """Insert transforms at this position of a section's list."""
    entries = config[section].get(key) or []
    if not isinstance(entries, YamlList) or not entries.is_block:
        return set_key(config, section, key, [*entries[:position], *steps, *entries[position:]])
    lines = "\n".join(f"- {_one_line(step)}" for step in steps)
    if position < len(entries):
        return ConfigEdit(f"add this to `{key}`, above the step at {entries.lines[position]}", lines)
    return ConfigEdit(f"add this to `{key}`, after the last step ({entries.lines[-1]})", lines)


def _one_line(value: Mapping[str, object]) -> str:
    yaml = import_optional("yaml")
    text: str = yaml.safe_dump(
        to_builtins(value), default_flow_style=True, sort_keys=False, width=float("inf")
    )
    return text.strip()
