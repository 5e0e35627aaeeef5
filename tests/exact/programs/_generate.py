"""PyTorch's programs. The guiding samples also tell which variables share memory, which matters to edits."""

import random
from dataclasses import replace

import torch
from torch import nn

from tests.exact.programs._loop import float64
from tests.exact.programs._program import TorchProgram, draw, initialise, namespace
from tests.exact.programs._recipes import ADAPTERS, MACROS, PROFILES, RECIPES
from tests.programs import MOST_ELEMENTS, Batch, Grower, length_names, random_fields, random_samples

_LAYOUTS = ["CT", "CT", "TC", "TC", "CHW", "CHW", "CHW", "HWC", "T", "TT", "CTHW", "C", "CTC"]
_ROTATION = ["rules", "views", "rules", "sizes", "views", "rules", "infinities", "training", "rules", "views"]


def profile_of(seed):
    return _ROTATION[seed % len(_ROTATION)]


def generate(seed, *, last=None):
    """The program of a seed. With a recipe as `last`, a short program that ends in it, or None if it does not fit."""
    rng = random.Random(seed)
    weights = PROFILES[profile_of(seed)]
    fields = random_fields(rng, _LAYOUTS)
    # Some programs are valid only without gradients, such as those that edit a result of `split`.
    grad = rng.random() < 0.85
    batches = _random_batches(rng, fields, grad=grad)
    count = rng.randint(3, 8) if profile_of(seed) == "views" else rng.randint(2, 6)
    if last is not None:
        count = rng.randint(0, 1)
    with float64(), torch.set_grad_enabled(grad):
        grower = _TorchGrower(rng, fields, batches, macros=MACROS, adapters=ADAPTERS)
        grower.grow(RECIPES, weights, count)
        if last is not None and not grower.add(last):
            return None
    evaluation = rng.random() < 0.5 and last is None and "batch_norm" not in weights
    return TorchProgram(fields, _nested(rng, grower.steps), grower.outputs(), batches, evaluation)


def _random_batches(rng, fields, *, grad):
    """Two or three batches. One is ragged; the others are often corner cases."""
    kinds = ["ragged", rng.choice(["ragged", "ones", "ones", "single", "equal", "empty"])]
    if rng.random() < 0.25:
        kinds.append(rng.choice(["ragged", "ones", "single", "equal"]))
    rng.shuffle(kinds)
    batches = []
    for kind in kinds:
        samples = random_samples(rng, length_names(fields), kind)
        extra = rng.choice([0, 0, 1, 2])
        differentiated, joined = grad and rng.random() < 0.7, rng.random() < 0.3
        batches.append(Batch(samples, extra, differentiated, joined, only_weights=samples[0].seed % 3 == 0))
    return tuple(batches)


class _TorchGrower(Grower):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self._layers = nn.Module()
        for scope in self._scopes:
            scope.update(namespace(), self=self._layers)

    def add(self, recipe):
        return (not recipe.finite or self._is_finite()) and super().add(recipe)

    def _is_finite(self):
        if any("math.inf" in step.code for step in self.steps):
            return False
        for variable in self._pool:
            if variable.kind == "float" and not all(value.data.isfinite().all() for value in variable.values):
                return False
        return True

    def _inputs(self, guide, fields):
        return [x.requires_grad_(x.is_floating_point())[None].clone() for x in draw(guide, fields)]

    def _run(self, step, code):
        made = nn.Module()
        for attribute, source in step.attributes:
            setattr(made, attribute, eval(source, namespace()))
            setattr(self._layers, attribute, getattr(made, attribute))
        # One guide may have too few values for batch statistics.
        initialise(made).eval()
        for scope in self._scopes:
            exec(code, scope)

    def _variable(self, step, values, subject, recipe):
        variable = super()._variable(step, values, subject, recipe)
        if variable.kind == "number":
            return variable
        if recipe.aliases or any(map(_share_memory, values, subject.values)):
            variable.storage = subject.storage
            variable.overlaps = subject.overlaps or ".unfold(" in step.code
        return variable

    def _suits(self, variable, recipe):
        if not super()._suits(variable, recipe):
            return False
        # Writing to elements that share one place in memory has no defined result.
        return not recipe.edits or not (variable.overlaps or any(map(_is_expanded, variable.values)))

    def _usable(self, values):
        if all(type(value) is int for value in values):
            return max(values) < 40
        for value in values:
            if not isinstance(value, torch.Tensor) or value.dtype not in (
                torch.float64,
                torch.int64,
                torch.bool,
            ):
                return False
            if value.numel() > MOST_ELEMENTS or value.ndim > 5 or value.dtype != values[0].dtype:
                return False
        return values[0].numel() > 0


def _is_expanded(tensor):
    return any(stride == 0 and length > 1 for stride, length in zip(tensor.stride(), tensor.shape))


def _share_memory(first, second):
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def _nested(rng, steps):
    """The steps, with runs of them moved into submodules up to two deep."""
    if rng.random() < 0.45:
        return tuple(steps)
    scope = ()
    nested = []
    for position, step in enumerate(steps):
        if scope and rng.random() < 0.4:
            scope = scope[: rng.randrange(len(scope))]
        while len(scope) < 2 and rng.random() < 0.35:
            scope = (*scope, position)
        nested.append(replace(step, scope=scope))
    return tuple(nested)
