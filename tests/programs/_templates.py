"""Turn a recipe's template into a step's source, given the variables that are alive.

    {a|b|c}     one of the alternatives, which may hold braces themselves
    {name}      a macro of the framework's, drawn anew each time, or a method of `Filler`, drawn once a step
    `source`    a layer or weight, which is made in `__init__`
    ;;          a line break

So "`nn.Linear({w}, {2|3})`({x})" may become `self.m4_0(v2)`, with `self.m4_0 = nn.Linear(4, 3)`.
"""

import re
import textwrap
from collections import defaultdict
from dataclasses import dataclass

from tests.programs._program import Step


@dataclass(frozen=True)
class Recipe:
    template: str
    ranks: range | tuple[int, ...] = range(1, 7)
    kind: str = "float"
    """The ranks and the kind of tensor that x may be."""
    aliases: bool = False
    """Whether the result may share memory with x, for some sizes."""
    edits: bool = False
    finite: bool = False
    """Whether it needs finite operands, because the framework's own kernels disagree about the others."""
    pooled: bool = False
    """Whether it takes statistics of x over all samples, for each channel."""
    final: bool = False
    """Whether its result can only be an output, since the batch axis has moved or gone."""


class Recipes:
    """A framework's recipes, by family. `defaults` are the options of those that name no other."""

    def __init__(self, **defaults):
        self.families = defaultdict(list)
        self._defaults = defaults

    def add(self, family, templates, **options):
        """One template a line. A line that starts with a space continues the one before."""
        for template in textwrap.dedent(templates).strip().replace("\n ", "").splitlines():
            self.families[family].append(Recipe(template, **self._defaults | options))

    def __iter__(self):
        for recipes in self.families.values():
            yield from recipes


class Unfit(Exception):
    """The live variables do not have what the template needs."""


@dataclass
class Variable:
    name: str
    values: list
    """What it holds for each of the samples that guide the generator."""
    storage: str
    """The same for all variables that may share memory, for any sizes."""
    overlaps: bool = False
    """Whether two of its elements may be one place in memory."""
    final: bool = False

    @property
    def kind(self):
        value = self.values[0]
        if isinstance(value, int):
            return "number"
        if self.final or any(len(other.shape) != self.rank for other in self.values):
            return "output"
        return re.search("float|int|bool", str(value.dtype))[0]

    @property
    def rank(self):
        return len(self.values[0].shape)

    @property
    def shapes(self):
        return [tuple(value.shape) for value in self.values]

    def is_ragged(self, axis):
        return len({shape[axis] for shape in self.shapes}) > 1


def pick_recent(rng, variables):
    """Mostly a late variable, so that programs are deep; but any may be read again."""
    if not variables:
        raise Unfit
    if rng.random() < 0.45:
        return variables[-1]
    return rng.choice(variables)


class Filler:
    """The choices of one step. `subject` is the variable that the recipe is about."""

    first_axis = 0
    """The axes before this one are left where they are."""

    def __init__(self, rng, macros, pool, subject, name, *, edits):
        self._macros = macros
        self._rng = rng
        self._pool = pool
        self._subject = subject
        self._edits = edits
        self._chosen = {"x": subject.name, "v": name}

    def step(self, template):
        name = self._chosen["v"]
        code = self._expand(template).replace(";;", "\n")
        attributes = []

        def hoist(match):
            attribute = f"m{name[1:]}_{len(attributes)}"
            attributes.append((attribute, match[1]))
            return f"self.{attribute}"

        code = re.sub("`(.*?)`", hoist, code)
        if re.search(rf"\b{name}\b", code):
            return Step(code, name, tuple(attributes))
        if self._edits:
            return Step(code, None, tuple(attributes))
        return Step(f"{name} = {code}", name, tuple(attributes))

    def _expand(self, text):
        start = text.find("{")
        if start < 0:
            return text
        alternatives, end = _alternatives(text, start)
        if len(alternatives) > 1:
            middle = self._expand(self._rng.choice(alternatives))
        elif alternatives[0] in self._macros:
            middle = self._expand(self._macros[alternatives[0]])
        else:
            middle = str(self._choice(alternatives[0]))
        return text[:start] + middle + self._expand(text[end:])

    def _choice(self, name):
        if name not in self._chosen:
            self._chosen[name] = getattr(self, name)()
        return self._chosen[name]

    def _of_kind(self, kind):
        return [variable for variable in self._pool if variable.kind == kind]

    def _operand(self, candidates, otherwise):
        if not candidates or (candidates == [self._subject] and self._rng.random() < 0.7):
            return self._expand(otherwise)
        chosen = self._rng.choice(candidates)
        # An edit that reads the memory it writes has no defined result.
        if self._edits and chosen.storage == self._subject.storage:
            return f"{chosen.name}.clone()"
        return chosen.name

    def _axis(self, variable, excluded=None):
        axes = [axis for axis in range(self.first_axis, variable.rank) if axis != excluded]
        if not axes:
            raise Unfit
        weights = []
        for axis in axes:
            if variable.is_ragged(axis):
                weights.append(6)
            else:
                weights.append(3 if variable.shapes[0][axis] > 1 else 1)
        axis = self._rng.choices(axes, weights)[0]
        return self._rng.choice([axis, axis - variable.rank])

    def _fixed_length(self, axis):
        if not -self._subject.rank <= axis < self._subject.rank or self._subject.is_ragged(axis):
            raise Unfit
        return self._subject.shapes[0][axis]

    def _position(self):
        return self._choice("d") % self._subject.rank

    def y(self):
        """A float tensor that broadcasts to the shape of x."""
        candidates = []
        for variable in self._of_kind("float"):
            if all(map(_broadcasts_to, variable.shapes, self._subject.shapes)):
                candidates.append(variable)
        return self._operand(candidates, "{new_y}")

    def z(self):
        """A float tensor with the shape of x."""
        candidates = [other for other in self._of_kind("float") if other.shapes == self._subject.shapes]
        return self._operand(candidates, "{new_z}")

    def flags(self):
        """A boolean tensor with the shape of x."""
        candidates = [other for other in self._of_kind("bool") if other.shapes == self._subject.shapes]
        return self._operand(candidates, "({x} > 0.25)")

    def a(self):
        """Any float tensor with an axis."""
        candidates = [variable for variable in self._of_kind("float") if variable.rank > self.first_axis]
        return pick_recent(self._rng, candidates).name

    def g(self):
        """An axis of a."""
        name = self._choice("a")
        return self._axis(next(variable for variable in self._pool if variable.name == name))

    def like(self):
        """A float tensor that differs from x at most in the length of axis d."""
        axis = self._position()
        wanted = [_without(shape, axis) for shape in self._subject.shapes]
        candidates = []
        for variable in self._of_kind("float"):
            if variable.rank == self._subject.rank and [_without(s, axis) for s in variable.shapes] == wanted:
                candidates.append(variable)
        return self._operand(candidates, "{new_like}")

    def memory(self):
        """For x of shape [1, T, C], a tensor of shape [1, S, C]."""
        self._chosen["d"] = 1
        return self.like()

    def number(self):
        """A size that an earlier step computed."""
        numbers = self._of_kind("number")
        if not numbers:
            return self._expand("{length}")
        return self._rng.choice(numbers).name

    def d(self):
        """An axis of x, most often a ragged one."""
        return self._axis(self._subject)

    def e(self):
        """Another axis of x."""
        return self._axis(self._subject, self._position())

    def before(self):
        """The start of an index, up to axis d."""
        return ":, " * self._position()

    def column(self):
        """The shape that lays a vector along axis d."""
        return ", ".join(["-1"] + ["1"] * (self._subject.rank - 1 - self._position()))

    def index(self):
        """An index of slices, integers and new axes."""
        entries = []
        for _ in range(self._rng.randint(1, max(self._subject.rank - self.first_axis, 1))):
            entries.append(self._expand("{:|:|:|{slice}|{slice}|{slice}|0|-1|None}"))
        if self._rng.random() < 0.4:
            entries.insert(0, "...")
        return ":, " * self.first_axis + ", ".join(entries)

    def permutation(self):
        axes = list(range(self._subject.rank))
        first = self._rng.choice([self.first_axis, 1, 1])
        axes[first:] = self._rng.sample(axes[first:], len(axes[first:]))
        return tuple(axes)

    def c(self):
        """The number of channels, which must be fixed."""
        return self._fixed_length(1)

    def w(self):
        """The length of the last axis, which must be fixed."""
        return self._fixed_length(-1)

    def s(self):
        """The number of spatial axes."""
        return self._subject.rank - 2

    def spatial(self):
        """An output size for each spatial axis."""
        return self._for_each_spatial_axis("{1|2|3|5|{size}}")

    def margins(self):
        """Two amounts of padding for each spatial axis."""
        return self._for_each_spatial_axis("{0|1|1|2}, {0|1|1|2}")

    def linear(self):
        return {1: "linear", 2: "bilinear", 3: "trilinear"}[self.s()]

    def k(self):
        return self._rng.randint(1, 3)

    def p(self):
        """Axis d, counted from the front."""
        return self._position()

    def after(self):
        """The number of axes behind axis d."""
        return self._subject.rank - 1 - self._position()

    def rank(self):
        return self._subject.rank

    def inner(self):
        """The spatial axes, where the channels are last."""
        return tuple(range(1, self._subject.rank - 1))

    def window(self):
        """A kernel's length along each spatial axis."""
        return self._for_each_spatial_axis("{1|2|2|3|3|4}")

    def strides(self):
        return self._for_each_spatial_axis("{1|2|2|3}")

    def dilations(self):
        return self._for_each_spatial_axis("{1|2}")

    def pairs(self):
        """Padding before and after each spatial axis."""
        return self._for_each_spatial_axis("({0|1|2}, {0|1|2})")

    def _for_each_spatial_axis(self, template):
        return "(" + self._expand(f"{template}, " * self.s()).strip() + ")"


class BatchFirstFiller(Filler):
    """A trace takes a sum over the batch axis for a statistic of the batch, so no recipe meets that axis by chance."""

    first_axis = 1


def _alternatives(text, start):
    """What the bars divide between the brace at `start` and its partner, and the position after that."""
    parts = []
    depth = 0
    begin = start + 1
    for position in range(start, len(text)):
        character = text[position]
        if character == "{":
            depth += 1
        elif depth == 1 and character in "|}":
            parts.append(text[begin:position])
            begin = position + 1
        if character == "}":
            depth -= 1
            if depth == 0:
                return parts, position + 1
    raise ValueError(f"A brace is not closed in {text!r}.")


def _broadcasts_to(shape, target):
    if len(shape) > len(target):
        return False
    return all(length in (1, wanted) for length, wanted in zip(shape[::-1], target[::-1]))


def _without(shape, axis):
    return shape[:axis] + shape[axis + 1 :]
