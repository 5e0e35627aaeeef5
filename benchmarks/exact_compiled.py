"""ResNet-50 through `exact` against the plain padded model, both compiled. The first run compiles for minutes."""

from functools import partial

import torch

from anybatch.torch import exact
from benchmarks._harness import interleave, main, table
from benchmarks._ragged_cases import planned_images, resnet50
from benchmarks._ways import padded, passes


def measure(training, batches):
    model = resnet50().train(training)
    work = {
        "exact": partial(passes, model, torch.compile(exact(model, strict=True)), batches),
        "plain": partial(passes, model, torch.compile(model), [batch[:1] for batch in batches]),
    }
    times = interleave(work, rounds=5 if training else 9)
    speed, ratio = 16 * len(batches) / times["exact"], times["plain"] / times["exact"]
    return ["Training" if training else "Forward", f"{speed:.1f}", f"{ratio:.2f}"]


def run(scale: int = 1) -> str:
    torch.set_num_threads(1)
    batches = [padded(planned_images(100, 171))] * scale
    rows = [measure(training, batches) for training in (False, True)]
    return f"""## Exact batches, compiled

ResNet-50 under `torch.compile` on one CPU thread, in float32, on one planned batch of 16 of COCO's shapes
resized to 100/171. The ratio is the throughput of `exact` over that of the plain padded model,
which is compiled too.

{table(["Pass", "Images a second", "Against plain padding"], rows)}"""


if __name__ == "__main__":
    main(run)
