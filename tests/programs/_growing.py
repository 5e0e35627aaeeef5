"""Grow a program from a seed, one step at a time.

Each step is run at once on a few guiding samples. That tells the shapes and the ragged axes of its result, so no
recipe has to know the framework's rules for them. A step that the framework rejects is drawn again.
"""

from abc import ABC, abstractmethod
from dataclasses import replace

from tests.programs._batches import Sample, length_names
from tests.programs._templates import Filler, Unfit, Variable, pick_recent

# No two lengths are equal in both, so that axes of one length in every guide are so for all sizes.
_GUIDES = [{"T": 6, "S": 3, "H": 4, "W": 5}, {"T": 4, "S": 7, "H": 6, "W": 2}]
MOST_ELEMENTS = 1500
_ATTEMPTS = 30


class Grower(ABC):
    """`adapters` has, for each kind of tensor, a recipe that makes one where no live variable suits a step."""

    filler = Filler

    def __init__(self, rng, fields, batches, *, macros, adapters):
        self.steps = []
        self._rng = rng
        self._macros = macros
        self._adapters = adapters
        self._pool = []
        self._count = len(fields)
        guides = [Sample(position, lengths) for position, lengths in enumerate(_GUIDES)]
        # The last guide is as small as any sample, so that few programs fail in the loop.
        if rng.random() < 0.85:
            guides.append(Sample(2, _smallest(fields, batches)))
        self._scopes = []
        for guide in guides:
            inputs = self._inputs(guide, fields)
            self._scopes.append({f"v{position}": tensor for position, tensor in enumerate(inputs)})
        for name in self._scopes[0]:
            self._pool.append(Variable(name, [scope[name] for scope in self._scopes], name))

    @abstractmethod
    def _inputs(self, guide, fields):
        """A guiding sample's tensors, as batches of one."""

    @abstractmethod
    def _run(self, step, code):
        """Make the step's layers, and run its compiled code in each of the scopes."""

    @abstractmethod
    def _usable(self, values):
        """Whether a step's results for the guides can be a variable."""

    def _suits(self, variable, recipe):
        return variable.kind == recipe.kind and variable.rank in recipe.ranks

    def _variable(self, step, values, subject, recipe):
        return Variable(step.defines, values, step.defines, final=recipe.final)

    def grow(self, recipes, weights, count):
        """Draw from the families by their weights, up to `count` steps."""
        for _ in range(_ATTEMPTS):
            if len(self.steps) >= count:
                break
            family = self._rng.choices(list(weights), list(weights.values()))[0]
            self.add(self._rng.choice(recipes.families[family]))

    def add(self, recipe):
        """Add a step of this recipe if possible. Demanding recipes get help, or they would be rare."""
        if any(self._attempt(recipe) for _ in range(3)):
            return True
        if not self._attempt(self._adapters[recipe.kind]):
            return False
        if any(self._attempt(recipe) for _ in range(2)):
            return True
        self.steps.pop()
        self._pool.pop()
        return False

    def _attempt(self, recipe):
        name = f"v{self._count}"
        try:
            subject = pick_recent(self._rng, [other for other in self._pool if self._suits(other, recipe)])
            filler = self.filler(self._rng, self._macros, self._pool, subject, name, edits=recipe.edits)
            step = filler.step(recipe.template)
        except Unfit:
            return False
        if not self._runs(step):
            return False
        if step.defines:
            values = [scope[name] for scope in self._scopes]
            if not self._usable(values):
                return False
            self._pool.append(self._variable(step, values, subject, recipe))
            step = replace(step, number=self._pool[-1].kind == "number", pooled=recipe.pooled)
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

    def _runs(self, step):
        # Outside the `try`, so that a slip in a template is not taken for a step that does not fit.
        code = compile(step.code, "<step>", "exec")
        try:
            self._run(step, code)
        except NameError:
            raise
        except Exception:
            return False
        return True


def _smallest(fields, batches):
    lengths = {}
    for name in length_names(fields):
        lengths[name] = min(sample.lengths[name] for batch in batches for sample in batch.samples)
    return lengths
