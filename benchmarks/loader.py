"""The whole PyTorch loader with one worker, against the stock loader with the usual collators."""

import json

import numpy as np
import torch
from torch.utils import data
from torchvision.io import decode_jpeg, read_file

import anybatch as ab
from anybatch.torch import DataLoader
from benchmarks._harness import DATA, interleave, main, table
from benchmarks._workloads import as_tuples, coco_rows, hand_padded, target

BATCH = 16


class Decoded(data.Dataset):
    """Images that cost nothing to get. Each is a new tensor over memory that the worker already has."""

    def __init__(self, count, dtype):
        self.rows, self.count = coco_rows(512), count
        self.pixels = torch.full((16, 3 * 640 * 640), 7, dtype=dtype).numpy()
        self.targets = [{k: v.numpy() for k, v in target(objects).items()} for *_, objects in self.rows]

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        height, width, _ = self.rows[index % 512]
        pixels = self.pixels[index % 16, : 3 * height * width].reshape(3, height, width)
        # A cached tensor would move to shared memory once and then travel free, which no decoder's does.
        return torch.from_numpy(pixels), {
            k: torch.from_numpy(v) for k, v in self.targets[index % 512].items()
        }


class Jpegs(data.Dataset):
    def __init__(self, count, dtype):
        notes = json.loads((DATA / "coco" / "instances.json").read_text())
        owners = [note["image_id"] for note in notes["annotations"]]
        self.files = [
            (DATA / "coco" / "images" / i["file_name"], owners.count(i["id"])) for i in notes["images"]
        ]
        self.count, self.dtype = count, dtype

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        path, objects = self.files[index % len(self.files)]
        return decode_jpeg(read_file(str(path))).to(self.dtype), target(objects)


def consume(loader):
    """Read one element of every page of every image."""
    for images, _ in loader:
        for image in [images] if isinstance(images, torch.Tensor) else images:
            flat = image.numpy().ravel("K")
            flat[:: 4096 // flat.itemsize].sum()


def speed_row(kind, dtype, batches, persistent, goal):
    dataset = kind(BATCH * batches, dtype)
    options = {"batch_size": BATCH, "num_workers": 1, "persistent_workers": persistent}
    loaders = {
        "ours": DataLoader(dataset, fill=0, **options),
        "stock": data.DataLoader(dataset, collate_fn=ab.Collate(fill=0), **options),
        "tuples": data.DataLoader(dataset, collate_fn=as_tuples, **options),
        "hand": data.DataLoader(dataset, collate_fn=hand_padded, **options),
    }
    times = interleave(
        {name: lambda loader=loader: consume(loader) for name, loader in loaders.items()}, rounds=5
    )
    work = f"{str(dtype)[6:]}, {'with JPEG decoding' if kind is Jpegs else 'no decoding'}"
    worker = "persistent" if persistent else "new each epoch"
    speedup = min(times["tuples"], times["hand"]) / times["ours"]
    milliseconds = [f"{seconds / batches * 1e3:.1f}" for seconds in times.values()]
    return [work, worker, *milliseconds, f"{speedup:.1f}", goal]


def run(scale: int = 1) -> str:
    torch.set_num_threads(1)
    np.random.seed(0)
    work = [
        (Decoded, torch.float32, 24, True, 2),
        (Decoded, torch.uint8, 96, True, 4),
        (Decoded, torch.float32, 24, False, ""),
        (Decoded, torch.uint8, 96, False, ""),
        (Jpegs, torch.float32, 6, True, ""),
        (Jpegs, torch.uint8, 6, True, ""),
    ]
    speeds = [speed_row(kind, dtype, batches * scale, *rest) for kind, dtype, batches, *rest in work]
    header = [
        "Work",
        "Worker",
        "anybatch loader",
        "PyTorch's loader with `Collate`",
        "`tuple(zip(*batch))`",
        "Hand-written padding",
    ]
    return f"""## The PyTorch loader

One worker; batches of {BATCH} COCO-sized images, each with five small target tensors; the caller reads every page.
Figures are milliseconds a batch, the median of interleaved epochs. The speed-up is over the faster of the two peers.
By default a worker is new each epoch, and must first fill its buffers: here in an epoch of {24 * scale} batches in
float32, or {96 * scale} in uint8.

{table([*header, "Speed-up", "Target"], speeds)}
"""


if __name__ == "__main__":
    main(run)
