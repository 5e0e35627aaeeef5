"""How near the route that `exact` chooses is to the best one, and how many operations it adds to a model's."""

import torch

from benchmarks._harness import interleave, main, table
from benchmarks._models import UNet, conformer
from benchmarks._ragged_cases import CASES, resnet18, resnet50
from benchmarks._ways import operators, ways

FORCED = ("padded", "packed", "groups")
TOO_SLOW_PADDED = ("600/1024", "512 tokens")


def routes(name, scale):
    model, samples = CASES[name]()
    work = ways(model.eval(), [samples] * scale, *FORCED)
    seconds = interleave({way: work[way] for way in ("exact", *FORCED)}, rounds=7)
    return [name, *(f"{seconds[route] / seconds['exact']:.2f}" for route in FORCED)]


def operations(name, model, samples):
    """`samples` gives four samples of about some size."""
    row = [name]
    for training, size in ((False, 100), (True, 24), (True, 100)):
        work = ways(model.train(training), [samples(size)], "padded")
        row.append(f"{len(operators(work['padded'])) / len(operators(work['plain'])):.2f}")
    return row


def images(side):
    return [torch.rand(3, side - row, side + 8 - 2 * row) for row in range(4)]


def frames(length):
    return [torch.rand(length - 3 * row, 80) for row in range(4)]


def run(scale: int = 1) -> str:
    torch.manual_seed(0)
    counts = [
        operations("ResNet-18", resnet18(), images),
        operations("ResNet-50", resnet50(), images),
        operations("U-Net with transposed convolutions", UNet(), images),
        operations("U-Net with bilinear steps up", UNet(bilinear=True), images),
        operations("Conformer", conformer(), frames),
    ]
    times = [routes(name, scale) for name in CASES if not any(words in name for words in TOO_SLOW_PADDED)]
    return f"""## Routes and operations

The time of a forward pass on each forced route, over that on the route that `exact` chooses, on
{torch.get_num_threads()} CPU threads. A figure under 1 means that the choice was not the best.

{table(["Work", *(f"`{route}`" for route in FORCED)], times)}

The kernels that `exact` runs on the padded route, over those of the plain model, for four samples of different sizes.
Views and allocations are not counted. Each group of a split batch runs the model's kernels once more. On small samples
BatchNorm trains in the way that it does on a GPU. On larger ones a CPU takes a way with more kernels,
which is faster there. A layer at which strides have made all sizes equal adds none, as is common at size 24.

{table(["Model", "Forward", "Training, size 24", "Training, size 100"], counts)}"""


if __name__ == "__main__":
    main(run)
