"""Which samples of a window can share a batch, and what to tell the user about those that cannot."""

from collections.abc import Hashable, Sequence

from anybatch._core import Path, Tree, first_few, format_path
from anybatch._exact._predict._items import PreparedSample, SampleKind


def group_by_kind(window: list[PreparedSample]) -> dict[SampleKind, list[PreparedSample]]:
    groups: dict[SampleKind, list[PreparedSample]] = {}
    for item in window:
        groups.setdefault(item.kind, []).append(item)
    return groups


def differing_fields(kinds: list[SampleKind]) -> dict[SampleKind, tuple[Path, ...]]:
    """For each kind, the top-level fields that set it apart from others with the same tensors."""
    families: dict[Hashable, list[SampleKind]] = {}
    for kind in kinds:
        families.setdefault(kind._replace(constants=()), []).append(kind)
    differing: dict[SampleKind, tuple[Path, ...]] = {}
    for family in families.values():
        common = set(family[0].constants)
        for kind in family:
            common.intersection_update(kind.constants)
        fields: dict[Path, None] = {}
        for kind in family:
            for path, value in kind.constants:
                if (path, value) not in common:
                    fields[path[:1]] = None
        differing.update(dict.fromkeys(family, tuple(fields)))
    return differing


def warning_of_fields(window: list[PreparedSample]) -> str | None:
    """What to say if values other than tensors keep most samples out of any batch."""
    groups = group_by_kind(window)
    differing = differing_fields(list(groups))
    fields: dict[Path, None] = {}
    positions = []
    for kind, items in groups.items():
        if len(items) == 1 and kind.subclass is None and differing[kind]:
            positions.append(items[0].position)
            fields.update(dict.fromkeys(differing[kind]))
    if 2 * len(positions) <= len(window):
        return None
    return (
        f"Samples {first_few(positions)} run one at a time, which is slower: "
        f"they differ in {field_names(list(fields))}, "
        "and only tensors can differ within a batch. Give a number that is a sample's own as a tensor. "
        f"If the model does not need them, leave them out:\n  inputs={_leaving_out(window[0].value, list(fields))}"
    )


def field_names(fields: Sequence[Path]) -> str:
    return first_few([repr(format_path(field)) for field in fields])


def _leaving_out(value: Tree, fields: Sequence[Path]) -> str:
    """The source of a function that gives a sample without these fields."""
    if not isinstance(value, dict):
        return "FUNCTION_THAT_PICKS_THE_REST"
    keys = [field[0] for field in fields]
    return f"lambda sample: {{key: sample[key] for key in sample if key not in {keys!r}}}"
