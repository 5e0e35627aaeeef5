"""Which fields of a sample the model gets, and which of them are options rather than data.

A row of a dataset holds more than the model takes, and a number in it can be either of two things:

    {"input_ids": [5, 6, 7], "labels": 1, "logits_to_keep": 1, "text": "a red fox"}

`labels` is the sample's own, and becomes a tensor with a batch axis. `logits_to_keep` must stay an integer: as a
tensor it means an index. `text` is not for the model. The values cannot tell these apart, so the signature does.
"""

import inspect
import re
import sys
from collections.abc import Hashable, Mapping
from inspect import Parameter
from typing import Any

from torch import Tensor, nn

from anybatch._models import caller, forward_of, signature_of, uncompiled
from anybatch._tree import map_leaves, rebuild
from anybatch.torch._exact import flatten, map_nested, tensors_in
from anybatch.torch._predict._items import Option, as_tensor
from anybatch.torch._predict._tokenized import is_tokenized, without_batch_axis

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_NUMBERS = (bool, int, float)
_NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_NUMBER_TYPE = re.compile(r"\b(bool|int|float)\b")
_MAPPING_TYPE = re.compile(r"^(<class ')?(\w+\.)*(dict|Dict|Mapping|MutableMapping)\b")
_PEFT_KEYWORDS = ("adapter_names", "alora_offsets")


class ArgumentReader:
    """Reads samples for one model."""

    def __init__(self, model: Any) -> None:
        self._arguments = caller(model)
        self._signature = signature_of(model)
        parameters = self._signature.parameters.values()
        self._named = {each.name: each for each in parameters if each.kind in _NAMED}
        self._positional = [each for each in parameters if each.kind in _POSITIONAL]
        self._takes_any_keyword = any(each.kind is Parameter.VAR_KEYWORD for each in parameters)
        self._forwarded = _forwarded_parameters(uncompiled(model))
        self._follows_signature = True
        self._signature_mattered = False
        self.left_out: dict[Hashable, None] = {}
        """The keys of the fields that the model did not get, in order."""

    def read(self, position: int, sample: Any) -> tuple[Any, tuple[Hashable, ...]]:
        """The model's part of a sample with its options boxed, and the keys of fields that get no batch axis."""
        as_given: list[Hashable] = []
        if is_tokenized(sample):
            sample, as_given = without_batch_axis(position, sample)
        if self._follows_signature and isinstance(sample, Mapping):
            sample = self._read_keywords(sample)
        elif self._follows_signature and isinstance(sample, tuple):
            sample = self._read_positional(sample)
        return sample, tuple(key for key in as_given if key in sample)

    def arguments(self, value: Any) -> Arguments:
        """The call for what `read` gave, once its data has a batch axis."""
        args, kwargs = map_nested(_unboxed, self._arguments(value))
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

    def _read_keywords(self, sample: Mapping[Any, Any]) -> Mapping[Any, Any]:
        taken = {key: value for key, value in sample.items() if self._takes(key, value)}
        if not taken or not self._binds((), taken):
            return sample
        if len(taken) < len(sample):
            if self._asks_for_mapping(sample):
                return sample
            self._signature_mattered = True
            self.left_out.update(dict.fromkeys(key for key in sample if key not in taken))
        for key, value in taken.items():
            # An adapter's own signature has no annotations, but the model inside it has.
            parameter = (self._forwarded or {}).get(key) or self._named.get(key)
            taken[key] = self._boxed_if_option(value, parameter, is_keyword=True)
        return taken

    def _read_positional(self, sample: tuple[Any, ...]) -> Any:
        if not self._binds(sample, {}):
            return sample
        values = list(sample)
        for index, parameter in enumerate(self._positional[: len(sample)]):
            values[index] = self._boxed_if_option(values[index], parameter, is_keyword=False)
        return rebuild(sample, dict(zip(getattr(sample, "_fields", range(len(sample))), values)))

    def _takes(self, key: Hashable, value: Any) -> bool:
        if key in self._named:
            return True
        if not self._takes_any_keyword or not isinstance(key, str):
            return False
        if self._forwarded is None or key in self._forwarded:
            return True
        # Transformers hands other keywords down to layers that may use them. Flags and arrays are of that
        # sort, and so is a cache under an older name. A text or an id would give each sample its own batch.
        if isinstance(value, bool) or tensors_in(value):
            return True
        return type(value) not in _NUMBERS and isinstance(as_tensor(value), Tensor)

    def _binds(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
        try:
            self._signature.bind(*args, **kwargs)
        except TypeError:
            return False
        return True

    def _asks_for_mapping(self, sample: Mapping[Any, Any]) -> bool:
        if not self._positional or not self._binds((sample,), {}):
            return False
        name = self._positional[0].name
        if isinstance(sample.get(name), Mapping):
            return False
        return bool(_MAPPING_TYPE.match(str(self._positional[0].annotation)))

    def _boxed_if_option(self, value: Any, parameter: Parameter | None, *, is_keyword: bool) -> Any:
        if not _is_option(value, parameter, is_keyword):
            return value
        self._signature_mattered = True
        return Option(value)


def as_tensors(value: Any) -> Any:
    """A sample with tensors for its arrays, numbers and lists of numbers."""
    return map_leaves(lambda _, leaf: as_tensor(leaf), value)


def _is_option(value: Any, parameter: Parameter | None, is_keyword: bool) -> bool:
    """Whether Python numbers are to stay so. NumPy's numbers, like its arrays, are always data."""
    is_sequence = isinstance(value, (list, tuple))
    if not is_sequence and type(value) not in _NUMBERS:
        return False
    if parameter is None:
        return is_keyword and not is_sequence
    annotation = str(parameter.annotation)
    if is_sequence:
        declared = _NUMBER_TYPE.search(annotation) or isinstance(parameter.default, (list, tuple))
        if not declared or "Tensor" in annotation:
            return False
        return all(type(leaf) in _NUMBERS for leaf in flatten(value))
    if _NUMBER_TYPE.search(annotation):
        return True
    if "Tensor" in annotation:
        return False
    return type(parameter.default) in _NUMBERS or (isinstance(value, bool) and parameter.default is None)


def _unboxed(leaf: Any) -> Any:
    if isinstance(leaf, Option):
        return leaf.value
    return leaf


def _forwarded_parameters(model: Any) -> dict[str, Parameter | None] | None:
    """The keywords that a model of Transformers or PEFT has a use for. None for a model of anyone else's."""
    if not isinstance(model, nn.Module) or not _is_from_transformers(model):
        return None
    parameters: dict[str, Parameter | None] = dict.fromkeys(_PEFT_KEYWORDS)
    shared = getattr(sys.modules.get("transformers.utils.generic"), "TransformersKwargs", None)
    parameters.update(dict.fromkeys(getattr(shared, "__annotations__", ())))

    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    inner_models = [module for module in model.modules() if isinstance(module, base)]
    if not inner_models or not all(map(_is_from_transformers, inner_models)):
        return None
    # The outermost model has the last word.
    for inner in reversed(inner_models):
        for parameter in signature_of(inner).parameters.values():
            if parameter.kind in _NAMED:
                parameters[parameter.name] = parameter
    return parameters


def _is_from_transformers(model: nn.Module) -> bool:
    """Whether the library wrote its `forward`. A user's subclass may read any keyword."""
    home = getattr(inspect.unwrap(forward_of(model)), "__module__", None) or ""
    return home.startswith(("transformers.", "peft."))
