"""Grow a program from a seed, one step at a time.

Each step is run at once on a few guiding samples. That tells the shapes, the ragged axes and the aliases of its
result, so no recipe has to know PyTorch's rules for them. A step that PyTorch rejects is drawn again.
"""

import random
from dataclasses import replace

import torch
from torch import nn

from tests.exact.programs._batches import Sample, length_names, random_batches, random_fields
from tests.exact.programs._loop import float64
from tests.exact.programs._program import Program, initialise, namespace
from tests.exact.programs._recipes import ADAPTERS, FAMILIES, PROFILES
from tests.exact.programs._templates import Filler, Unfit, Variable, pick_recent

_ROTATION = ["rules", "views", "rules", "sizes", "views", "rules", "infinities", "training", "rules", "views"]
# No two lengths are equal in both, so that axes of one length in every guide are so for all sizes.
_GUIDES = [{"T": 6, "S": 3, "H": 4, "W": 5}, {"T": 4, "S": 7, "H": 6, "W": 2}]
_MOST_ELEMENTS = 1500
_ATTEMPTS = 30


def profile_of(seed):
    return _ROTATION[seed % len(_ROTATION)]


def generate(seed, *, last=None):
    """The program of a seed. With a recipe as `last`, a short program that ends in it, or None if it does not fit."""
    rng = random.Random(seed)
    weights = PROFILES[profile_of(seed)]
    fields = random_fields(rng)
    # Some programs are valid only without gradients, such as those that edit a result of `split`.
    grad = rng.random() < 0.85
    batches = random_batches(rng, fields, grad=grad)
    count = rng.randint(3, 8) if profile_of(seed) == "views" else rng.randint(2, 6)
    if last is not None:
        count = rng.randint(0, 1)
    with float64(), torch.set_grad_enabled(grad):
        builder = _Builder(rng, fields, batches)
        for _ in range(_ATTEMPTS):
            if len(builder.steps) >= count:
                break
            family = rng.choices(list(weights), list(weights.values()))[0]
            builder.add(rng.choice(FAMILIES[family]))
        if last is not None and not builder.add(last):
            return None
    evaluation = rng.random() < 0.5 and last is None and "batch_norm" not in weights
    return Program(fields, _nested(rng, builder.steps), builder.outputs(), batches, evaluation)


class _Builder:
    def __init__(self, rng, fields, batches):
        self.steps = []
        self._rng = rng
        self._layers = nn.Module()
        self._pool = []
        self._count = len(fields)
        guides = [Sample(position, lengths) for position, lengths in enumerate(_GUIDES)]
        # The last guide is as small as any sample, so that few programs fail in the loop.
        if rng.random() < 0.85:
            guides.append(Sample(2, _smallest(fields, batches)))
        self._scopes = []
        for guide in guides:
            scope = {**namespace(), "self": self._layers}
            for position, tensor in enumerate(guide.draw(fields)):
                scope[f"v{position}"] = tensor.requires_grad_(tensor.is_floating_point())[None].clone()
            self._scopes.append(scope)
        for position in range(len(fields)):
            name = f"v{position}"
            self._pool.append(Variable(name, [scope[name] for scope in self._scopes], name))

    def add(self, recipe):
        """Add a step of this recipe if possible. Demanding recipes get help, or they would be rare."""
        if recipe.finite and not self._is_finite():
            return False
        if any(self._attempt(recipe) for _ in range(3)):
            return True
        if not self._attempt(ADAPTERS[recipe.kind]):
            return False
        if any(self._attempt(recipe) for _ in range(2)):
            return True
        self.steps.pop()
        self._pool.pop()
        return False

    def _attempt(self, recipe):
        name = f"v{self._count}"
        try:
            subject = pick_recent(self._rng, [other for other in self._pool if _suits(other, recipe)])
            step = Filler(self._rng, self._pool, subject, name, edits=recipe.edits).step(recipe.template)
        except Unfit:
            return False
        if not self._runs(step):
            return False
        if step.defines:
            values = [scope[name] for scope in self._scopes]
            if not _usable(values):
                return False
            self._pool.append(self._variable(step, values, subject, recipe))
            step = replace(step, number=self._pool[-1].kind == "number")
        self.steps.append(step)
        self._count += 1
        return True

    def outputs(self):
        """Every tensor that nothing reads, most that an edit may have reached, and a few others."""
        read = set()
        edits = False
        for step in self.steps:
            read.update(step.reads)
            edits = edits or not step.defines
        tensors = [variable.name for variable in self._pool if variable.kind != "number"]
        chosen = []
        for name in tensors:
            if name not in read or self._rng.random() < (0.7 if edits else 0.2):
                chosen.append(name)
        return tuple(chosen or tensors)

    def _is_finite(self):
        if any("math.inf" in step.code for step in self.steps):
            return False
        for variable in self._pool:
            if variable.kind == "float" and not all(value.data.isfinite().all() for value in variable.values):
                return False
        return True

    def _runs(self, step):
        # Outside the `try`, so that a slip in a template is not taken for a step that does not fit.
        code = compile(step.code, "<step>", "exec")
        try:
            made = nn.Module()
            for attribute, source in step.attributes:
                setattr(made, attribute, eval(source, namespace()))
                setattr(self._layers, attribute, getattr(made, attribute))
            # One guide may have too few values for batch statistics.
            initialise(made).eval()
            for scope in self._scopes:
                exec(code, scope)
        except NameError:
            raise
        except Exception:
            return False
        return True

    def _variable(self, step, values, subject, recipe):
        variable = Variable(step.defines, values, step.defines)
        if variable.kind == "number":
            return variable
        if recipe.aliases or any(map(_share_memory, values, subject.values)):
            variable.storage = subject.storage
            variable.overlaps = subject.overlaps or ".unfold(" in step.code
        return variable


def _smallest(fields, batches):
    lengths = {}
    for name in length_names(fields):
        lengths[name] = min(sample.lengths[name] for batch in batches for sample in batch.samples)
    return lengths


def _suits(variable, recipe):
    if variable.kind != recipe.kind or variable.rank not in recipe.ranks:
        return False
    # Writing to elements that share one place in memory has no defined result.
    return not recipe.edits or not (variable.overlaps or any(map(_is_expanded, variable.values)))


def _is_expanded(tensor):
    return any(stride == 0 and length > 1 for stride, length in zip(tensor.stride(), tensor.shape))


def _share_memory(first, second):
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def _usable(values):
    if all(type(value) is int for value in values):
        return max(values) < 40
    for value in values:
        if not isinstance(value, torch.Tensor) or value.dtype not in (torch.float64, torch.int64, torch.bool):
            return False
        if value.numel() > _MOST_ELEMENTS or value.ndim > 5 or value.dtype != values[0].dtype:
            return False
    return values[0].numel() > 0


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
