"""ResNet-50 through `exact`, against the plain padded model, batch size 1, and groups of equal shapes."""

from collections import defaultdict
from functools import partial

import numpy as np
import torch
import torchvision

import anybatch as ab
from anybatch.torch import exact
from benchmarks._harness import interleave, main, table
from benchmarks._plan_tables import coco

GPU = torch.cuda.is_available()
DEVICE, SHORT, LONG = ("cuda", 600, 1024) if GPU else ("cpu", 100, 171)
WHERE = f"{torch.cuda.get_device_name()}, bfloat16, channels last" if GPU else "one CPU thread, float32"


def planned(count):
    """Batches of 16 at evenly spaced ranks of padding, among those that have any. Each is (samples, batch, sizes)."""
    sizes = coco(SHORT, LONG)
    plan = [
        batch
        for batch in ab.BatchSampler(sizes, batch_size=16)
        if len(batch) == 16 and np.ptp(sizes[batch], 0).any()
    ]
    plan.sort(key=lambda batch: sizes[batch].max(axis=0).prod() / sizes[batch].prod(axis=1).sum())
    for rank in (np.arange(count) + 0.5) / count * len(plan):
        samples = [torch.rand(3, *sizes[index]) for index in plan[int(rank)]]
        yield samples, placed(ab.collate(samples)), [sample.shape for sample in samples]


def placed(item):
    return item.to(DEVICE, memory_format=torch.channels_last) if GPU else item


def resnet(training):
    torch.set_num_threads(1)
    return placed(torchvision.models.resnet50()).train(training)


def passes(model, calls):
    """One forward pass for each call, and in training a backward pass."""
    for arguments in calls:
        with torch.set_grad_enabled(model.training), torch.autocast(DEVICE, torch.bfloat16, enabled=GPU):
            loss = model(*arguments).sum()
        if model.training:
            loss.backward()
            model.zero_grad()
    if GPU:
        torch.cuda.synchronize()


def peak_bytes(work):
    """The most memory that tensors made during the work hold at once."""
    if GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return np.cumsum([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).max()


def equal_groups(samples):
    groups = defaultdict(list)
    for sample in samples:
        groups[sample.shape].append(sample)
    return [(placed(torch.stack(group)),) for group in groups.values()]


def tiny_images():
    """Forward passes that are so short that the model's Python shows."""
    model, rows = placed(torchvision.models.resnet18()).eval(), []
    for side in (32, 64):
        sizes = [(3, side, side + 8 - row % 3) for row in range(16)]
        batch = placed(torch.rand(16, *sizes[0]))
        work = {
            "exact": partial(passes, exact(model, strict=True), [(batch, sizes)]),
            "plain": partial(passes, model, [(batch,)]),
        }
        times = interleave(work, rounds=41)
        more = times["exact"] - times["plain"]
        rows.append([f"{side} by {side + 8}", f"{times['plain'] / times['exact']:.2f}", f"{more * 1e3:.0f}"])
    return table(["Images", "Against plain padding", "Milliseconds more a call"], rows)


def run(scale: int = 1) -> str:
    batches, rows = list(planned(scale * (12 if GPU else 1))), []
    for training in (False, True):
        model = resnet(training)
        work = {
            "exact": partial(passes, exact(model, strict=True), [batch[1:] for batch in batches]),
            "plain": partial(passes, model, [batch[1:2] for batch in batches]),
            "alone": partial(passes, model, [(placed(x[None]),) for batch in batches for x in batch[0]]),
            "groups": partial(
                passes, model, [group for batch in batches for group in equal_groups(batch[0])]
            ),
        }
        times = interleave(work, rounds=11)
        rows.append(
            [
                "Training" if training else "Forward",
                f"{16 * len(batches) / times['exact']:.1f}",
                *(f"{times[name] / times['exact']:.2f}" for name in ("plain", "alone", "groups")),
                f"{peak_bytes(work['exact']) / peak_bytes(work['plain']):.2f}",
            ]
        )
    header = [
        "Pass",
        "Images a second",
        "Against plain padding",
        "Against batch size 1",
        "Against equal shapes",
    ]
    return f"""## Exact batches

ResNet-50 on {WHERE}, with COCO's shapes resized to {SHORT}/{LONG}, in planned batches of 16 that have padding.
The ratios are the throughput of `exact` over that of the other way; "equal shapes" splits each batch into groups
of one shape. Plain padding gives wrong results. Memory is the peak of `exact` over that of plain padding.

{table([*header, "Memory"], rows)}

The model's Python runs on stand-ins in every call, and that cost does not shrink with the samples. Forward passes of
ResNet-18 on 16 tiny images show it:

{tiny_images()}"""


if __name__ == "__main__":
    main(run)
