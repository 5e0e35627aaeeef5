"""Which fields of a sample the model gets, and which of them are options rather than data.

A row of a dataset holds more than the model takes, and a number in it can be either of two things:

    {"input_ids": [5, 6, 7], "labels": 1, "logits_to_keep": 1, "text": "a red fox"}

`labels` is the sample's own, and becomes a tensor with a batch axis. `logits_to_keep` must stay an integer: as a
tensor it means an index. `text` is not for the model. The values cannot tell these apart, so the signature does.
"""

import re
from collections.abc import Callable, Hashable, Mapping
from inspect import Parameter
from typing import Any

from anybatch._core import Tree, TreeWalker, argument_binder, rebuild, signature_of
from anybatch._exact._predict._items import MODEL_IO, Option

NAMED_PARAMETERS = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)

_NUMBERS = (bool, int, float)
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_NUMBER_TYPE = re.compile(r"\b(bool|int|float)\b")
_TENSOR_TYPE = re.compile(r"Tensor|Array")
_MAPPING_TYPE = re.compile(r"^(<class ')?(\w+\.)*(dict|Dict|Mapping|MutableMapping)\b")


class SignatureReader:
    """Turns samples into the arguments of one model."""

    walker: TreeWalker = MODEL_IO
    """Walks the model's arguments."""

    def __init__(self, model: Callable[..., Tree]) -> None:
        self._arguments = argument_binder(model)
        self._signature = signature_of(model)
        parameters = self._signature.parameters.values()
        self._named = {
            parameter.name: parameter for parameter in parameters if parameter.kind in NAMED_PARAMETERS
        }
        self._positional = [parameter for parameter in parameters if parameter.kind in _POSITIONAL]
        self._takes_any_keyword = any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters)
        self._follows_signature = True
        self._signature_mattered = False
        self.left_out: dict[Hashable, None] = {}
        """The keys of the fields that the model did not get, in order."""

    def taken(self, sample: Tree) -> Tree:
        """The model's part of a sample, with its options boxed."""
        if self._follows_signature and isinstance(sample, Mapping):
            return self._read_keywords(sample)
        if self._follows_signature and isinstance(sample, tuple):
            return self._read_positional(sample)
        return sample

    def arguments(self, value: Tree) -> tuple[tuple[Tree, ...], dict[str, Tree]]:
        """The call for what `taken` gave, once its data has a batch axis."""
        args, kwargs = self.walker.map(_unboxed, self._arguments(value))
        return args, kwargs

    def ignore_signature(self) -> bool:
        """From now on give the model every field, and every number as a tensor. False if that changes nothing.

        A signature can mislead: `forward(self, x)` may want the dict that has the key "x", and
        `forward(self, x, scale=1.0)` a scale for each sample.
        """
        changes = self._follows_signature and self._signature_mattered
        if changes:
            self._follows_signature = False
            self.left_out.clear()
        return changes

    def _read_keywords(self, sample: Mapping[Any, Tree]) -> Mapping[Any, Tree]:
        taken = {key: value for key, value in sample.items() if self._takes(key, value)}
        if not taken or not self._binds((), taken):
            return sample
        if len(taken) < len(sample):
            if self._asks_for_mapping(sample):
                return sample
            self._signature_mattered = True
            self.left_out.update(dict.fromkeys(key for key in sample if key not in taken))
        for key, value in taken.items():
            taken[key] = self._boxed_if_option(value, self._parameter(key), is_keyword=True)
        return taken

    def _read_positional(self, sample: tuple[Tree, ...]) -> Tree:
        if not self._binds(sample, {}):
            return sample
        values = list(sample)
        for index, parameter in enumerate(self._positional[: len(sample)]):
            values[index] = self._boxed_if_option(values[index], parameter, is_keyword=False)
        keys = getattr(sample, "_fields", range(len(sample)))
        return rebuild(sample, dict(zip(keys, values)))

    def _takes(self, key: Hashable, value: object) -> bool:
        if key in self._named:
            return True
        if not self._takes_any_keyword or not isinstance(key, str):
            return False
        return self._takes_other_keyword(key, value)

    def _takes_other_keyword(self, key: str, value: object) -> bool:
        """Whether a model that has `**kwargs` gets a field for which it names no parameter."""
        return True

    def _parameter(self, key: str) -> Parameter | None:
        return self._named.get(key)

    def _binds(self, args: tuple[Tree, ...], kwargs: Mapping[str, Tree]) -> bool:
        try:
            self._signature.bind(*args, **kwargs)
        except TypeError:
            return False
        return True

    def _asks_for_mapping(self, sample: Mapping[Any, Tree]) -> bool:
        """Whether the first parameter is annotated as a mapping, and so wants the whole sample."""
        if not self._positional or not self._binds((sample,), {}):
            return False
        name = self._positional[0].name
        if isinstance(sample.get(name), Mapping):
            return False
        return bool(_MAPPING_TYPE.match(str(self._positional[0].annotation)))

    def _boxed_if_option(self, value: object, parameter: Parameter | None, *, is_keyword: bool) -> Tree:
        if not _is_option(value, parameter, is_keyword):
            return value
        self._signature_mattered = True
        return Option(value)


def _is_option(value: object, parameter: Parameter | None, is_keyword: bool) -> bool:
    """Whether Python numbers are to stay so. NumPy's numbers, like its arrays, are always data."""
    is_sequence = isinstance(value, (list, tuple))
    if not is_sequence and type(value) not in _NUMBERS:
        return False
    if parameter is None:
        return is_keyword and not is_sequence
    annotation = str(parameter.annotation)
    if is_sequence:
        declared = _NUMBER_TYPE.search(annotation) or isinstance(parameter.default, (list, tuple))
        if not declared or _TENSOR_TYPE.search(annotation):
            return False
        return _holds_only_numbers(value)
    if _NUMBER_TYPE.search(annotation):
        return True
    if _TENSOR_TYPE.search(annotation):
        return False
    return type(parameter.default) in _NUMBERS or (isinstance(value, bool) and parameter.default is None)


def _unboxed(leaf: object) -> object:
    if isinstance(leaf, Option):
        return leaf.value
    return leaf


def _holds_only_numbers(value: object) -> bool:
    if isinstance(value, (list, tuple)):
        return all(map(_holds_only_numbers, value))
    return type(value) in _NUMBERS
