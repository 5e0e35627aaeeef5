"""Judge one model: does `exact` give the results of a loop over the samples, and how much of it runs batched?

A case has four samples. They form two batches that share the third, so the second call meets new sizes.
"""

import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch
from torch import nn

import anybatch as ab
from anybatch.torch import exact

TOLERANCE = 1e-4
GARBAGE = 1_000_003
"""The padding of integer fields. It is outside every vocabulary, so a lookup of it raises."""
HUGE = 1e30
"""Models write the largest float where they mean infinity. Such values must not set the scale of an error."""

Sample = torch.Tensor | dict[str, torch.Tensor]


@dataclass(frozen=True)
class Case:
    """A model with its samples. A sample is the model's one argument, or a dict of its keyword arguments."""

    model: nn.Module
    samples: Sequence[Sample]
    options: Mapping[str, object] = field(default_factory=dict)
    remark: str = ""
    thorough: bool = False
    """Also compare the parameters' gradients, and the padded output of an ordinary call."""


@dataclass
class Result:
    verdict: str
    error: float | None = None
    gradient_error: float | None = None
    plain_error: float | None = None
    detail: str = ""
    log: list[str] = field(default_factory=list)
    """Every fallback, or the traceback of a crash."""


def leaves(output: object, path: str = "output") -> dict[str, object]:
    """Every tensor and plain value by its path, those inside objects such as a cache included."""
    if isinstance(output, Mapping):
        children = dict(output)
    elif isinstance(output, list | tuple):
        children = dict(enumerate(output))
    elif hasattr(output, "__dict__") and not isinstance(output, torch.Tensor | type):
        children = vars(output)
    else:
        return {path: output}
    found = {}
    for key, child in children.items():
        found |= leaves(child, f"{path}.{key}")
    return found


def difference(found: object, expected: object, floor: float = 1e-30) -> float:
    """The largest difference as a share of the largest value. It is infinite where the two are not alike."""
    if not isinstance(expected, torch.Tensor):
        alike = type(found) is type(expected) and found == expected
        return 0.0 if alike else float("inf")
    if not isinstance(found, torch.Tensor) or (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return float("inf")
    found, expected = found.detach().double(), expected.detach().double()
    ordinary = expected.abs() < HUGE
    if found.isnan().any() or not torch.equal(found[~ordinary], expected[~ordinary]):
        return float("inf")
    if not ordinary.any():
        return 0.0
    scale = expected[ordinary].abs().max().clamp(min=floor)
    return float((found - expected)[ordinary].abs().max() / scale)


def output_errors(found: object, expected: object) -> dict[str, float]:
    found, expected = leaves(found), leaves(expected)
    errors = dict.fromkeys(found.keys() ^ expected.keys(), float("inf"))
    for path in found.keys() & expected.keys():
        errors[path] = difference(found[path], expected[path])
    return errors


def row_error(batch: object, row: int, rows: int, own: torch.Tensor) -> float:
    """A row of a padded output must be the sample's own output, followed by zeros."""
    if not isinstance(batch, torch.Tensor):
        return float("inf")
    if batch.ndim == 0 and not batch.is_floating_point():
        # A setting, such as a cache's window, gains no axis.
        return difference(batch, own)
    if batch.ndim == own.ndim + 1:
        own = own[None]
    # The batch axis stays where the model has it, which is not always first.
    errors = [float("inf")]
    for axis, (padded, alone) in enumerate(zip(batch.shape, own.shape)):
        if (padded, alone) == (rows, 1):
            found = batch.narrow(axis, row, 1)
            wanted = own.new_zeros(found.shape)
            wanted[tuple(map(slice, own.shape))] = own
            errors.append(difference(found, wanted))
    return min(errors)


def padded_errors(found: object, expected: Sequence[object]) -> dict[str, float]:
    found = leaves(found)
    errors = {}
    for row, output in enumerate(expected):
        for path, own in leaves(output).items():
            if isinstance(own, torch.Tensor):
                errors[f"padded {path}, row {row}"] = row_error(found.get(path), row, len(expected), own)
    return errors


def gradients(model: nn.Module, outputs: object) -> dict[str, torch.Tensor]:
    """The parameters' gradients for a loss that weighs every element of every output differently."""
    loss = torch.zeros((), requires_grad=True)
    for tensor in leaves(outputs).values():
        if isinstance(tensor, torch.Tensor) and tensor.requires_grad:
            weights = torch.arange(1, tensor.numel() + 1).sin().view(tensor.shape)
            loss = loss + (tensor.where(tensor.abs() < HUGE, 0) * weights).sum()
    parameters = {name: value for name, value in model.named_parameters() if value.requires_grad}
    found = torch.autograd.grad(loss, list(parameters.values()), allow_unused=True, materialize_grads=True)
    return dict(zip(parameters, found))


def gradient_errors(model: nn.Module, found: object, expected: object) -> dict[str, float]:
    ours, theirs = gradients(model, found), gradients(model, expected)
    # A gradient that is zero but for rounding, such as that of a key's bias, is held to the scale of the others.
    floor = 1e-2 * max(float(gradient.abs().max()) for gradient in theirs.values() if gradient.numel())
    return {f"gradient of {name}": difference(ours[name], theirs[name], floor) for name in theirs}


def run_alone(case: Case, sample: Sample) -> object:
    if isinstance(sample, dict):
        return case.model(**{name: value[None] for name, value in sample.items()}, **case.options)
    return case.model(sample[None])


def hostile_layout(tensor: torch.Tensor) -> ab.Pad:
    fill = float("nan") if tensor.is_floating_point() else GARBAGE
    return ab.Pad(axes=range(tensor.ndim), fill=fill)


def run_batch(call: Callable, case: Case, samples: Sequence[Sample]) -> object:
    first = samples[0]
    if not isinstance(first, dict):
        return call(*ab.Collate({"": hostile_layout(first)}, with_sizes=True)(samples))
    layouts = {name: hostile_layout(value) for name, value in first.items() if value.ndim}
    batch, sizes = ab.Collate(layouts, with_sizes=True)(samples)
    return call(**batch, **case.options, sizes=sizes)


@contextmanager
def counting_runs(model: nn.Module) -> Iterator[Counter]:
    """Count how often the Python of each submodule runs."""
    runs = Counter()
    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(lambda module, _: runs.update([module])))
        yield runs


@contextmanager
def contiguous_norm_gradients(model: nn.Module) -> Iterator[None]:
    """Keep the loop right where PyTorch is not.

    In torch 2.14.1, evaluation-mode batch_norm has a wrong backward pass at batch size 1 when the incoming gradient
    is transposed, as in RT-DETR.
    """

    def on_output(module: nn.Module, inputs: object, output: torch.Tensor) -> None:
        if output.requires_grad:
            output.register_hook(lambda gradient: gradient.clone(memory_format=torch.contiguous_format))

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                hooks.enter_context(module.register_forward_hook(on_output))
        yield


def count_paths(runs: Counter, loop_runs: Counter, samples: int) -> int:
    """The most times that one call of a submodule was made for the batch."""
    paths = 1
    for module, count in loop_runs.items():
        paths = max(paths, runs[module] * samples // count)
    return min(paths, samples)


def plain_error(case: Case, expected: Sequence[object]) -> float | None:
    """What zeros in the padding do to the third sample without `exact`, where the output's shape allows a figure."""
    samples = case.samples[:3]
    if len(samples) < 3 or not isinstance(expected[2], torch.Tensor) or samples[0].shape == samples[2].shape:
        return None
    plain = case.model(ab.collate(samples)[2][None])
    if plain.shape != expected[2].shape:
        return None
    return difference(plain, expected[2])


def compare(case: Case, expected: Sequence[object], loop_runs: Counter) -> Result:
    fast = exact(case.model)
    first, second = case.samples[:3], case.samples[2:]
    with counting_runs(case.model) as runs:
        found = run_batch(fast.per_sample, case, first)
    fallbacks = list(fast.fallbacks)
    errors = output_errors(found, expected[:3])
    result = Result("fast", detail=case.remark)

    if case.thorough:
        errors |= padded_errors(run_batch(fast, case, second), expected[2:])
    elif second:
        errors |= output_errors(
            {"second": run_batch(fast.per_sample, case, second)}, {"second": expected[2:]}
        )
    result.log = list(dict.fromkeys([*fallbacks, *fast.fallbacks]))
    result.error = max(errors.values())
    if case.thorough:
        backward = gradient_errors(case.model, found, expected[:3])
        result.gradient_error = max(backward.values())
        errors |= backward

    worst = max(errors, key=errors.__getitem__)
    whole = [note for note in result.log if note.startswith("the model")]
    paths = count_paths(runs, loop_runs, len(first))
    if errors[worst] > TOLERANCE:
        result.verdict, result.detail = "WRONG", worst
    elif whole:
        result.verdict, result.detail = "per sample", whole[0]
    elif result.log:
        result.verdict, result.detail = "partly per sample", result.log[0]
    elif paths > 1:
        remarks = [case.remark, f"{len(first)} sizes take up to {paths} paths"]
        result.detail = "; ".join(filter(None, remarks))
    return result


def judge(case: Case) -> Result:
    """The verdict on a case. An error in the plain loop is a fault of the case, and is raised."""
    with torch.set_grad_enabled(case.thorough):
        with counting_runs(case.model) as loop_runs, contiguous_norm_gradients(case.model):
            expected = [run_alone(case, sample) for sample in case.samples[:3]]
        expected += [run_alone(case, sample) for sample in case.samples[3:]]
        for path, value in leaves(expected).items():
            if isinstance(value, torch.Tensor) and value.isnan().any():
                raise ValueError(f"The plain model gives NaN in {path}, so the case would show nothing.")
        try:
            result = compare(case, expected, loop_runs)
        except Exception as error:
            return Result("CRASH", detail=f"{type(error).__name__}: {error}", log=[traceback.format_exc()])
        result.plain_error = plain_error(case, expected)
    return result
