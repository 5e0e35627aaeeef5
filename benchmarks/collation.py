"""Collation in one process, against a plain copy and the usual ways to pad."""

import tracemalloc
import warnings
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

import anybatch as ab
from benchmarks._harness import interleave, main, table
from benchmarks._workloads import coco_rows, image, zeros_then_copy


def pad_and_stack(images):
    height, width = max(i.shape[1] for i in images), max(i.shape[2] for i in images)
    return torch.stack([F.pad(i, (0, width - i.shape[2], 0, height - i.shape[1])) for i in images])


def images_row(dtype, count):
    from mmengine.model import stack_batch
    from monai.data import pad_list_data_collate

    images = [image(height, width, dtype) for height, width, _ in coco_rows(count)]
    collate = ab.Collate(fill=0)
    output = collate(images)
    peers = {
        "zeros, then copy": lambda: zeros_then_copy(images),
        "`F.pad` + `stack`": lambda: pad_and_stack(images),
        "`to_padded_tensor`": lambda: torch.nested.nested_tensor(images).to_padded_tensor(0),
        "MONAI": lambda: pad_list_data_collate([{"image": i} for i in images], method="end")["image"],
        "mmengine": lambda: stack_batch(images),
    }
    assert all(torch.equal(output, peer()) for peer in peers.values())
    copies = {"numpy": output.numpy().copy, "torch": output.clone}
    times = interleave({"ours": lambda: collate(images), **copies, **peers}, rounds=101)
    copy = min(times[name] for name in copies)
    tracemalloc.start()
    collate(images)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    ratios = [f"{times[name] / copy:.2f}" for name in ("ours", *peers)]
    return list(peers), [str(dtype)[6:], f"{copy * 1e3:.1f} ms", *ratios, f"{peak / output.nbytes:.3f}"]


def versus(name, ours, peer_name, peer, target, rounds):
    times = interleave({"ours": ours, "peer": peer}, rounds=rounds, warmup=3)
    microseconds = [f"{times[who] * 1e6:,.0f} µs" for who in ("ours", "peer")]
    return [name, microseconds[0], peer_name, microseconds[1], f"{times['peer'] / times['ours']:.2f}", target]


def other_rows(scale):
    generator = np.random.default_rng(0)
    lists = [generator.integers(0, 50_000, n).tolist() for n in generator.integers(8, 201, 256 * scale)]
    tensors = [torch.tensor(tokens) for tokens in lists]
    collate, stock = partial(ab.Collate(fill=0, framework="torch")), partial(pad_sequence, batch_first=True)
    assert torch.equal(collate(lists), stock(tensors))
    yield versus(
        f"{len(lists)} token tensors of 8 to 200",
        *(lambda: collate(tensors), "`pad_sequence`", lambda: stock(tensors), 1.5, 300),
    )
    yield versus(
        f"{len(lists)} token lists of 8 to 200",
        *(lambda: collate(lists), "`pad_sequence`", lambda: stock([torch.tensor(x) for x in lists]), 5, 100),
    )
    for count, shape, rounds in (
        (16, (3, 480, 640), 15),
        (64, (3, 224, 224), 15),
        (32, (3, 224, 224), 60),
        (1024, (3, 32, 32), 60),
        (256, (3, 32, 32), 200),
        (256, (128,), 300),
        (8, (16,), 300),
    ):
        samples = [(torch.rand(shape), label) for label in range(count * scale)]
        name = f"{len(samples)} equal float32 `{list(shape)}`, with labels"
        yield versus(
            name,
            partial(ab.collate, samples),
            "`default_collate`",
            partial(default_collate, samples),
            1,
            rounds,
        )


def run(scale: int = 1) -> str:
    torch.set_num_threads(1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        results = [images_row(dtype, 16 * scale) for dtype in (torch.float32, torch.uint8)]
    header = ["Images", "Plain copy", "anybatch", *results[0][0], "Our peak memory / output"]
    return f"""## Collation

One thread, median times, all candidates interleaved. The first table pads {16 * scale} images with sizes drawn from
COCO val2017. Each figure is a time divided by that of a plain copy of the finished batch (the faster of NumPy's and
PyTorch's), so lower is better. The targets are 1.25 for time and 1.1 for memory, which `tracemalloc` measures.

{table(header, [row for _, row in results])}

{table(["Work", "anybatch", "Peer", "Peer's time", "Speed-up", "Target"], other_rows(scale))}
"""


if __name__ == "__main__":
    main(run)
