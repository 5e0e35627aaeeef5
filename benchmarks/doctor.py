"""The doctor against a bare loop over a dataset, against decoding a folder, and on a million samples."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import anybatch as ab
from benchmarks._harness import DATA, ROOT, interleave, main, shape_table, table


class Repeated:
    def __init__(self, load, count):
        self.load, self.count = load, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.load(index)


def python_datasets(scale):
    import soundfile
    from PIL import Image
    from torchvision.datasets import CocoDetection
    from torchvision.transforms import v2

    root = DATA / "coco"
    floats = [v2.ToImage(), v2.ToDtype(sys.modules["torch"].float32, scale=True)]
    crop = v2.Compose([v2.RandomResizedCrop(224), *floats, v2.Normalize([0.5] * 3, [0.25] * 3)])
    coco = CocoDetection(root / "images", root / "instances.json", transform=v2.Compose(floats))
    photos, sounds = sorted((root / "images").iterdir()), sorted((DATA / "audio").glob("*.flac"))
    scenes, labels = (sorted((DATA / "seg" / name).iterdir()) for name in ("images", "labels"))

    def scene(index):
        image, label = (np.asarray(Image.open(files[index % len(files)])) for files in (scenes, labels))
        return {"image": image, "label": label}

    count = 250 * scale
    return {
        "classification: JPEG, crop, normalise": Repeated(
            lambda i: (crop(Image.open(photos[i % 50])), i), count
        ),
        "detection: `CocoDetection` as floats": Repeated(lambda i: coco[i % 50], count),
        "segmentation: JPEG and PNG": Repeated(scene, count),
        "speech: FLAC": Repeated(lambda i: soundfile.read(sounds[i % 12], dtype="float32")[0], count),
    }


def loop(dataset):
    for index in range(len(dataset)):
        dataset[index]


def against_a_loop(scale):
    rows = []
    for name, dataset in python_datasets(scale).items():
        work = {"loop": lambda d=dataset: loop(d), "doctor": lambda d=dataset: ab.doctor(d, progress=False)}
        seconds = interleave(work, rounds=3, warmup=0)
        each = [f"{1e3 * seconds[key] / len(dataset):.2f}" for key in work]
        rows.append([name, len(dataset), *each, f"{seconds['doctor'] / seconds['loop']:.2f}"])
    return table(["Dataset", "Samples", "Bare loop, ms a sample", "Doctor", "Ratio"], rows)


def against_decoding(scale):
    from PIL import Image

    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(DATA / "coco" / "images", Path(folder, "0"))
        for copy in range(1, 16 * scale):
            shutil.copytree(Path(folder, "0"), Path(folder, str(copy)), copy_function=os.link)
        files = sorted(map(str, Path(folder).rglob("*.jpg")))

        def each(action):
            for file in files:
                with Image.open(file) as image:
                    action(image)

        work = {
            "Decoding with Pillow": lambda: each(lambda image: image.load()),
            "`Image.open` alone": lambda: each(lambda image: image.size),
            "`ab.doctor(folder)`": lambda: ab.doctor(folder, progress=False),
        }
        seconds = interleave(work, rounds=3, warmup=0)
    slowest = seconds["Decoding with Pillow"]
    rows = [[name, f"{1e6 * own / len(files):.0f}", f"{slowest / own:.1f}"] for name, own in seconds.items()]
    return table(
        [f"{len(files):,} COCO JPEG files", "Microseconds a file", "Times as fast as decoding"], rows
    )


def million(count):
    """Runs in a process of its own, so that the peak is the doctor's."""
    sizes = list(zip(*(column.tolist() for column in shape_table("imagenet_val").values())))
    pixels, boxes = np.zeros((5005, 5005, 3), np.uint8), np.ones((20, 4), np.float32)

    def load(index):
        height, width, objects = sizes[index % len(sizes)]
        image = pixels[:height, :width, : 3 if index % 1000 else 1]
        return {"image": image, "boxes": boxes[:objects], "labels": [1] * objects, "id": index}

    start = time.perf_counter()
    text = str(ab.doctor(Repeated(load, count), progress=False, framework="numpy"))
    seconds = time.perf_counter() - start
    # Unlike getrusage, this peak is not inherited from the parent process.
    peak = next(
        line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM")
    )
    print(json.dumps([seconds, int(peak.split()[1]) * 1024 / 1e6, len(text.splitlines())]))


def run(scale):
    count = 1_000_000 * scale
    program = f"from benchmarks.doctor import million; million({count})"
    output = subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True, capture_output=True).stdout
    seconds, megabytes, lines = json.loads(output)
    return f"""## The doctor

One process, files in the page cache. The doctor's time is all of it: reading, checks, rereads and the plan.

{against_a_loop(scale)}

{against_decoding(scale)}

On {count:,} samples of four fields with ImageNet's sizes, one in a thousand of them grey, the whole process peaks
at {megabytes:.0f} MB and the report has {lines} lines. It takes {1e6 * seconds / count:.0f} microseconds a sample,
which is the doctor's own cost where loading costs next to nothing.
"""


if __name__ == "__main__":
    main(run)
