"""Memory, descriptors and shared buffers over a very long epoch of the PyTorch loader."""

import time

import psutil
import torch

from anybatch.torch import DataLoader
from benchmarks._harness import main, table

BATCHES = 100_000


class Clips(torch.utils.data.Dataset):
    """Just large enough for each batch to take a shared buffer, with a kept field and a small one."""

    def __init__(self, count):
        self.count, self.values = count, torch.ones(60_000)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return {"sound": self.values[: 20_000 + index * 7919 % 40_000], "id": index, "name": str(index)}


def footprint():
    """Over this process and its workers: proportional resident megabytes, descriptors and mapped buffers."""
    family = [psutil.Process(), *psutil.Process().children()]
    buffers = [m for p in family for m in p.memory_maps(grouped=False) if "memfd:anybatch" in m.path]
    megabytes = sum(p.memory_full_info().pss for p in family) / 1e6
    return f"{megabytes:,.1f}", sum(p.num_fds() for p in family), len(buffers)


def run(scale: int = 1) -> str:
    total, rows = BATCHES * scale, []
    for step, batch in enumerate(DataLoader(Clips(2 * (total + 8)), batch_size=2, num_workers=1), 1):
        assert batch["id"][0] == 2 * (step - 1)
        if step in (total // 100, total // 10, total // 2, total):
            time.sleep(0.2)
            rows.append([f"{step:,}", *footprint()])
    return f"""## Soak

One epoch of {total:,} batches through one worker, each in a shared buffer. Figures are for caller and worker together.

{table(["After batch", "Resident MB", "Open descriptors", "Mapped buffers"], rows)}
"""


if __name__ == "__main__":
    main(run)
