"""The CUDA tests, and then ResNet-50 and BERT-base beside the loop, plain padding and hand-packed code.

    python -m benchmarks.gpu

It needs PyTorch and torchvision, and no downloads, data or installed package. Without a GPU it runs small, on the CPU.
With one it rewrites its section of docs/benchmarks.md. It exits with 1 if a test fails.
"""

import subprocess
import sys
import traceback
from collections import defaultdict
from functools import partial
from importlib.util import find_spec

import numpy as np
import torch
import torchvision

from benchmarks._harness import ROOT, interleave, publish, table

sys.path.insert(0, str(ROOT / "src"))

import anybatch as ab
from anybatch.torch import exact
from benchmarks._models import Bert, packed_tokens
from benchmarks._ways import padded, padding_of, passes, peak_bytes, placed, sentence_lengths, ways
from tests.gpu.checks import ANYWHERE, CUDA_ONLY, assert_near

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
FORCED = ("padded", "packed", "groups")
# The commonest shapes of COCO val2017, and their share of it in per cent.
COCO = {
    (480, 640): 21,
    (427, 640): 12,
    (640, 480): 7,
    (375, 500): 5,
    (426, 640): 4,
    (640, 427): 3,
    (428, 640): 3,
    (425, 640): 3,
}
UPRIGHT = 0.35
"""The share of the others that are higher than wide."""
# These share their helpers with tests for the CPU.
OTHER_TESTS = ["tests/collate/test_arrays.py", "tests/memory/test_leaves.py", "tests/memory/test_ranks.py"]


def run_checks():
    """Whether all have passed."""
    failed = 0
    for check in ANYWHERE + CUDA_ONLY * GPU:
        try:
            check(DEVICE)
            print("passed:", check.__name__, flush=True)
        except Exception:
            print("FAILED:", check.__name__, traceback.format_exc(), flush=True)
            failed += 1
    if GPU and find_spec("pytest"):
        command = [sys.executable, "-m", "pytest", "-q", "-k", "cuda or gpu", "-o", "addopts=", *OTHER_TESTS]
        try:
            failed += subprocess.run(command, cwd=ROOT, timeout=120).returncode
        except subprocess.TimeoutExpired as error:
            print("FAILED:", error)
            failed += 1
    return not failed


def coco_sizes(count, short, long):
    rng = np.random.default_rng(0)
    shapes, shares = np.array(list(COCO)), np.array(list(COCO.values()))
    common = shapes[rng.choice(len(shapes), count, p=shares / shares.sum())]
    others = np.stack([rng.integers(320, 641, count), np.full(count, 640)], axis=1)
    others = np.where(rng.random((count, 1)) < UPRIGHT, others[:, ::-1], others)
    sizes = np.where(rng.random((count, 1)) < shares.sum() / 100, common, others)
    scale = np.minimum(short / sizes.min(axis=1), long / sizes.max(axis=1))
    return np.rint(sizes * scale[:, None]).astype(np.int64)


def image_batches(*, planned):
    sizes = coco_sizes(5000, 600, 1024) if GPU else coco_sizes(100, 40, 68)
    size, count = (16, 12) if GPU else (2, 3)
    plan = (
        list(ab.BatchSampler(sizes, batch_size=size)) if planned else np.arange(size * 40).reshape(-1, size)
    )
    plan = [rows for rows in plan if len(rows) == size and np.ptp(sizes[rows], axis=0).any()]
    return [[torch.rand(3, *sizes[row], device=DEVICE) for row in rows] for rows in plan[:count]]


def equal_shapes(samples):
    """What people do by hand for images."""
    groups = defaultdict(list)
    for sample in samples:
        groups[sample.shape].append(sample)
    return [(placed(torch.stack(group)),) for group in groups.values()]


def compare(name, model, batches, by_hand):
    """`by_hand` makes work of some batches. The first third are timed, and the others serve as new shapes."""
    rows, count = [], len(batches) // 3
    for training in (False, True):
        known, new = batches[:count], batches[count * (1 + training) : count * (2 + training)]
        work = {**ways(model.train(training), known, *FORCED), "hand": by_hand(known)}
        seconds = interleave(work, rounds=5 if GPU else 1, warmup=2 * GPU)
        ratios = [seconds[way] / seconds["exact"] for way in ("loop", "plain", "hand", *FORCED)]
        ratios.append(peak_bytes(work["exact"], on_gpu=GPU) / peak_bytes(work["plain"], on_gpu=GPU))
        # Libraries make a plan for each new shape. `exact` goes first, so that it finds none of plain padding's.
        work = ways(model, new)
        ours, theirs = (interleave({way: work[way]}, rounds=1, warmup=0)[way] for way in ("exact", "plain"))
        label = f"{name}, {'training' if training else 'forward'}"
        padding, speed = np.mean(list(map(padding_of, known))), sum(map(len, known)) / seconds["exact"]
        rows.append(
            [label, f"{padding:.0%}", f"{speed:,.0f}", *(f"{x:.2f}" for x in (*ratios, theirs / ours))]
        )
        print(*rows[-1], sep="  ", flush=True)
    return rows


def resnet_rows():
    model, rows = torchvision.models.resnet50() if GPU else narrow_resnet(), []
    model = model.to(DEVICE, memory_format=torch.channels_last)

    def by_hand(batches):
        return partial(
            passes, model, model, [group for samples in batches for group in equal_shapes(samples)]
        )

    for name, planned in (("planned", True), ("random", False)):
        rows += compare(f"ResNet-50, {name} batches", model, image_batches(planned=planned), by_hand)
    return rows


def narrow_resnet():
    return torchvision.models.ResNet(torchvision.models.resnet.Bottleneck, [1] * 4, width_per_group=8)


def bert_rows():
    model = (Bert() if GPU else Bert(32, 2, 2, words=1000)).to(DEVICE).eval()
    count, longest = (64, 512) if GPU else (4, 32)
    batches = []
    for seed in range(12 if GPU else 3):
        batches.append(
            [torch.randint(1000, (n,), device=DEVICE) for n in sentence_lengths(count, longest, seed)]
        )
    with torch.no_grad(), torch.autocast(DEVICE.type, torch.bfloat16, enabled=GPU):
        # The timings mean nothing unless both compute the same.
        ours = exact(model, strict=True).per_sample(*padded(batches[0]))
        assert_near(torch.cat(ours, 1)[0], model.packed(*packed_tokens(batches[0])))

    def by_hand(batches):
        return partial(passes, model, model.packed, list(map(packed_tokens, batches)))

    return compare("BERT-base", model, batches, by_hand)


def section():
    header = ["Work", "Padding", "Samples a second", "The loop", "Plain padding", "By hand"]
    header += [*(f"`{route}`" for route in FORCED), "Memory", "Plain padding, new shapes"]
    place = f"{torch.cuda.get_device_name()}, in bfloat16" if GPU else "a CPU, with small models and samples"
    return f"""## Exact batches on a GPU

On {place}, with torch {torch.__version__}. Images have COCO's shapes at 600/1024 and come 16 to a
batch, with channels last. Texts have up to 512 tokens and come 64 to a batch, with no dropout inside attention. Each
ratio is the speed of `exact` over that of another way, or of one of its own routes. By hand, images run in groups of
equal shapes, and texts are packed for `varlen_attn`. Memory is the peak of `exact` over that of plain padding.
The last column is a single pass over batches that have not run before.

{table(header, resnet_rows() + bert_rows())}"""


if __name__ == "__main__":
    has_passed = run_checks()
    figures = section()
    print(figures)
    if GPU and has_passed:
        publish("gpu", figures)
    sys.exit(not has_passed)
