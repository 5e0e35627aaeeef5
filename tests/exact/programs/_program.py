"""A program as a PyTorch module, with some of its steps inside submodules.

The source that is printed is the source that runs, so a failure can be pasted into a file and studied there.
"""

import itertools
import math
import re
import textwrap
import zlib

import torch
import torch.nn.functional as F
from torch import nn

from tests.programs import Program

_STOPS_GRADIENTS = re.compile(r"detach|no_grad|\.data\b|\.item\(|tolist|numpy|\bfloat\(v")
_HEADER = """import math

import torch
import torch.nn.functional as F
from torch import nn

from tests.exact.programs import check
from tests.programs import Batch, Field, Sample
"""


class TorchProgram(Program):
    @property
    def stops_gradients(self):
        """Whether the gradient is meant to differ from the function's derivative."""
        return any(_STOPS_GRADIENTS.search(step.code) for step in self.steps)

    def model_source(self):
        classes = []
        _write_class(classes, "Model", self.steps, 0, self.inputs, self.outputs, self.evaluation)
        return "\n\n".join(classes)

    def model_class(self):
        names = namespace()
        exec(compile(self.model_source(), "<program>", "exec"), names)
        return names["Model"]

    def script(self):
        """A file that repeats the comparison, when run with the repository's root on the path."""
        lines = [_HEADER, "", self.model_source(), "", f"fields = {self.fields!r}", "batches = ["]
        lines.extend(f"    {batch!r}," for batch in self.batches)
        lines.append("]")
        lines.append(f"result = check(Model, fields, batches, stops_gradients={self.stops_gradients})")
        lines.append("print(result)")
        return "\n".join(lines) + "\n"


def namespace():
    return {"math": math, "torch": torch, "F": F, "nn": nn, "__name__": "program"}


def draw(sample, fields):
    return [torch.from_numpy(array) for array in sample.draw(fields)]


def initialise(model):
    """Draw each weight from its own name, so that it stays the same when other steps are removed."""
    generator = torch.Generator()
    for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
        if not tensor.is_floating_point():
            continue
        own_name = re.sub(r"block\d+\.", "", name)
        generator.manual_seed(zlib.crc32(own_name.encode()))
        if name.endswith("running_var"):
            tensor.data.uniform_(0.5, 1.5, generator=generator)
        else:
            tensor.data.normal_(0.1, 0.5, generator=generator)
    return model


def _write_class(classes, name, steps, depth, arguments, results, evaluation=False):
    """Append a module's source to `classes`, after that of its submodules."""
    setup = ["super().__init__()"]
    body = []
    done = 0
    for scope, group in itertools.groupby(steps, lambda step: step.scope[depth : depth + 1]):
        group = list(group)
        done += len(group)
        if not scope:
            for step in group:
                setup.extend(f"self.{attribute} = {source}" for attribute, source in step.attributes)
                body.append(step.code)
            continue
        defined = {step.defines for step in group}
        taken = sorted(_read_by(group) - defined)
        returned = sorted(defined & (_read_by(steps[done:]) | set(results)))
        inner = f"{name}_{done}"
        _write_class(classes, inner, group, depth + 1, taken, returned)
        setup.append(f"self.block{done} = {inner}()")
        call = f"self.block{done}({', '.join(taken)})"
        body.append(f"{', '.join(returned)} = {call}" if returned else call)
    if evaluation:
        setup.append("self.eval()")
    if depth == 0:
        body.append(f"return [{', '.join(results)}]")
    else:
        body.append(f"return {', '.join(results)}".strip())
    lines = [f"class {name}(nn.Module):", "    def __init__(self):", _indented(setup), ""]
    lines += [f"    def forward({', '.join(['self', *arguments])}):", _indented(body), ""]
    classes.append("\n".join(lines))


def _read_by(steps):
    names = set()
    for step in steps:
        names.update(step.reads)
    return names


def _indented(lines):
    return textwrap.indent("\n".join(lines), " " * 8)
