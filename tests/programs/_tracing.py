"""Programs for the frameworks that trace: JAX, TensorFlow and Paddle.

They run in float32, as their users' models do. Between steps, each tensor has the batch axis first or is a scalar.
"""

import linecache
import random
import re
import textwrap
import warnings
import zlib
from abc import ABC, abstractmethod
from types import ModuleType, SimpleNamespace

import numpy as np

from tests.programs._batches import Batch, length_names, random_fields, random_samples
from tests.programs._comparison import compare
from tests.programs._framework import Framework
from tests.programs._growing import MOST_ELEMENTS, Grower
from tests.programs._program import Program
from tests.programs._templates import BatchFirstFiller, Recipe

_GENERAL = {
    "pointwise": 9,
    "integers": 3,
    "noise": 1,
    "convolution": 8,
    "pooling": 5,
    "normalisation": 4,
    "reductions": 8,
    "sorting": 2,
    "indexing": 7,
    "joining": 6,
    "resampling": 4,
    "products": 4,
    "sequences": 4,
    "losses": 2,
    "creation": 2,
    "shapes": 9,
    "sizes": 3,
    "control": 3,
    "gradients": 2,
    "infinities": 2,
    "unusual": 1,
}
# How often a program of each profile draws from each family.
_PROFILES = {
    "rules": _GENERAL,
    "layers": {**_GENERAL, "convolution": 35, "pooling": 20, "resampling": 15, "sequences": 15},
    "sizes": {**_GENERAL, "sizes": 25, "control": 15, "creation": 10, "shapes": 30, "joining": 15},
    "training": {**_GENERAL, "batch_norm": 50, "convolution": 15},
}
_ROTATION = ["rules", "layers", "sizes", "rules", "layers", "rules", "sizes", "training"]


class Model(ABC):
    """A program's weights and layers, which its steps reach through `self.layers`."""

    layers: object

    @abstractmethod
    def wrapped(self):
        """`exact` of the program, with `with_sizes=True`."""

    @abstractmethod
    def prepare(self, function, route, *, differentiated, open_axes=None):
        """Make `function(tensors)`, which gives a loss and a list of lists of tensors, a function of NumPy arrays.

        That gives the lists and the loss's gradients: by name for the weights, and by position for the inputs in
        `differentiated`. It gives no gradients if that is None. `open_axes` has each input's axes that may vary.
        """

    def call(self, function, inputs, sizes):
        return function(*inputs, sizes[0] if len(inputs) == 1 else tuple(sizes))

    @abstractmethod
    def state(self):
        """The weights and the running statistics by name, as NumPy arrays."""

    @abstractmethod
    def set_state(self, state): ...


class TracingFramework(Framework):
    imports: str
    """The source that defines every name that recipes use."""
    macros: dict[str, str]
    adapters: dict[str, Recipe]
    layouts: tuple[str, ...]
    arrays: ModuleType
    """A module with NumPy's `reshape` and `transpose`, and `concat`."""
    channel_axis = -1
    integer_dtype = np.int32
    batch_count = 2
    batch_kinds = ("ragged",) * 5 + ("ones",) * 4 + ("single", "equal")
    """None is "empty", since the kernels of TensorFlow and Paddle end the process for some empty inputs."""
    needless_errors: tuple[str, ...] = ()
    """Words of the errors that the framework raises for steps with a clear meaning, which `exact` may compute."""

    @abstractmethod
    def routes(self, batch):
        """The ways in which to call `exact`. Sizes are on the host on "eager" and "host", and else traced."""

    @abstractmethod
    def model(self, program): ...

    @abstractmethod
    def tensor(self, array): ...

    @abstractmethod
    def loss(self, y):
        """The sum of `sqrt(1 + (y - 0.3) ** 2)` over the finite elements of a float tensor.

        Its slope differs from element to element, whatever the layout, and is not zero in the padding.
        """

    def run_guide(self, code, scope):
        exec(code, scope)

    def namespace(self):
        names = {"__name__": __name__}
        exec(self.imports, names)
        return names

    def forward(self, program):
        """The steps as `forward(self, *inputs)`. AutoGraph needs to find its source."""
        body = [step.code for step in program.steps] + [f"return [{', '.join(program.outputs)}]"]
        source = f"def forward({', '.join(['self', *program.inputs])}):\n"
        source += textwrap.indent("\n".join(body), "    ") + "\n"
        filename = f"program_{zlib.crc32(source.encode())}.py"
        linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
        names = self.namespace()
        exec(compile(source, filename, "exec"), names)
        return names["forward"]

    def make_layers(self, steps, owner):
        names = self.namespace()
        for step in steps:
            for attribute, source in step.attributes:
                setattr(owner, attribute, eval(source, names))
        return owner

    def draw(self, sample, fields):
        arrays = sample.draw(fields, np.float32)
        return [x.astype(self.integer_dtype) if field.integer else x for x, field in zip(arrays, fields)]

    def profile_of(self, seed):
        return _ROTATION[seed % len(_ROTATION)]

    def generate(self, seed, *, last=None):
        rng = random.Random(seed)
        fields = random_fields(rng, self.layouts)
        batches = tuple(
            _random_batch(rng, fields, rng.choice(self.batch_kinds)) for _ in range(self.batch_count)
        )
        count = rng.randint(2, 6) if last is None else rng.randint(0, 1)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            grower = _TracingGrower(self, rng, fields, batches)
            grower.grow(self.recipes, _PROFILES[self.profile_of(seed)], count)
            if last is not None and not grower.add(last):
                return None
        return Program(fields, tuple(grower.steps), grower.outputs(), batches)

    def check(self, program):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return compare(self, program)

    def script(self, program):
        lines = ["from tests.programs import Batch, Field, Program, Sample, Step, load", "", "steps = ("]
        for step in program.steps:
            parts = [repr(step.code), repr(step.defines)]
            if step.attributes:
                parts.append(repr(step.attributes))
            if step.pooled:
                parts.append("pooled=True")
            lines.append(f"    Step({', '.join(parts)}),")
        lines += [")", f"fields = {program.fields!r}", "batches = ("]
        lines.extend(f"    {batch!r}," for batch in program.batches)
        lines += [
            ")",
            f"print(load({self.name!r}).check(Program(fields, steps, {program.outputs!r}, batches)))",
        ]
        return "\n".join(lines) + "\n"


def initial_value(name, shape, *, positive=False):
    """Each weight is drawn from its own name, so that it stays the same when other steps are removed."""
    generator = np.random.default_rng(zlib.crc32(name.encode()))
    values = generator.uniform(0.5, 1.5, shape) if positive else generator.normal(0.05, 0.4, shape)
    return np.asarray(values, np.float32)


def _random_batch(rng, fields, kind):
    samples = random_samples(rng, length_names(fields), kind)
    has_fixed_axis = any(isinstance(axis, int) for field in fields for axis in field.axes)
    if not has_fixed_axis and not all(any(sample.lengths.values()) for sample in samples):
        # A sample with only zeros for sizes would be a filler.
        samples = random_samples(rng, length_names(fields), "ones")
    fillers = ()
    if rng.random() < 0.3:
        count = rng.randint(1, 2)
        fillers = tuple(sorted(rng.sample(range(len(samples) + count), count)))
    grad, joined, only_weights = rng.random() < 0.85, rng.random() < 0.75, rng.random() < 0.2
    return Batch(samples, rng.choice([0, 0, 1, 2]), grad, joined, only_weights, fillers)


class _TracingGrower(Grower):
    filler = BatchFirstFiller

    def __init__(self, framework, rng, fields, batches):
        self._framework = framework
        super().__init__(rng, fields, batches, macros=framework.macros, adapters=framework.adapters)
        self._input_names = list(self._scopes[0])
        self._layers = SimpleNamespace()
        for scope in self._scopes:
            scope.update(framework.namespace(), self=self._layers)

    def _inputs(self, guide, fields):
        return [self._framework.tensor(x[None]) for x in self._framework.draw(guide, fields)]

    def _run(self, step, code):
        self._framework.make_layers([step], self._layers)
        for scope in self._scopes:
            self._framework.run_guide(code, scope)

    def _usable(self, values):
        for value, scope in zip(values, self._scopes):
            # Most results of no elements are slips, which would leave the later steps little to work on.
            least = not any(0 in tuple(scope[name].shape) for name in self._input_names)
            if not re.search(r"\b(float32|int32|int64|bool)\b", str(getattr(value, "dtype", ""))):
                return False
            if len(value.shape) > 5 or not least <= np.prod(tuple(value.shape)) <= MOST_ELEMENTS:
                return False
        return True

    def _variable(self, step, values, subject, recipe):
        variable = super()._variable(step, values, subject, recipe)
        if any(shape[:1] not in ((), (1,)) for shape in variable.shapes):
            variable.final = True
        return variable
