"""Which fields of a sample a PyTorch model gets. Tokenizers and the models of Transformers need more care."""

import inspect
import sys
from collections.abc import Callable, Hashable
from inspect import Parameter

from torch import Tensor, nn

from anybatch._core import Tree, forward_of, map_leaves, signature_of, uncompiled
from anybatch._exact import prediction
from anybatch.torch._exact import MODEL_WALKER, tensors_in
from anybatch.torch._predict._items import as_tensor
from anybatch.torch._predict._tokenized import is_tokenized, without_batch_axis

_PEFT_KEYWORDS = ("adapter_names", "alora_offsets")


class ArgumentReader(prediction.SignatureReader):
    """Reads samples for one model."""

    walker = MODEL_WALKER

    def __init__(self, model: Callable[..., Tree]) -> None:
        super().__init__(model)
        self._forwarded = _forwarded_parameters(uncompiled(model))

    def read(self, position: int, sample: Tree) -> tuple[Tree, tuple[Hashable, ...]]:
        """The model's part of a sample with its options boxed, and the keys of fields that get no batch axis."""
        as_given: list[Hashable] = []
        if is_tokenized(sample):
            sample, as_given = without_batch_axis(position, sample)
        sample = self.taken(sample)
        return sample, tuple(key for key in as_given if key in sample)

    def _parameter(self, key: str) -> Parameter | None:
        # An adapter's own signature has no annotations, but the model inside it has.
        return (self._forwarded or {}).get(key) or super()._parameter(key)

    def _takes_other_keyword(self, key: str, value: Tree) -> bool:
        if self._forwarded is None or key in self._forwarded:
            return True
        # Transformers hands other keywords down to layers that may use them. Flags and arrays are of that
        # sort, and so is a cache under an older name. A text or an id would give each sample its own batch.
        if isinstance(value, bool) or tensors_in(value):
            return True
        return type(value) not in (int, float) and isinstance(as_tensor(value), Tensor)


def as_tensors(value: Tree) -> Tree:
    """A sample with tensors for its arrays, numbers and lists of numbers."""
    return map_leaves(lambda _, leaf: as_tensor(leaf), value)


def _forwarded_parameters(model: object) -> dict[str, Parameter | None] | None:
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
            if parameter.kind in prediction.NAMED_PARAMETERS:
                parameters[parameter.name] = parameter
    return parameters


def _is_from_transformers(model: nn.Module) -> bool:
    """Whether the library wrote its `forward`. A user's subclass may read any keyword."""
    home = getattr(inspect.unwrap(forward_of(model)), "__module__", None) or ""
    return home.startswith(("transformers.", "peft."))
