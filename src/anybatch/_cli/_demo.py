"""Train and evaluate a small ResNet on photos of mixed sizes.

With no folder, the model learns which of scikit-image's photos a crop comes from.
With a COCO folder, it learns the class of each image's largest object.
"""

import argparse
from importlib.util import find_spec
from pathlib import Path

from anybatch._core import BatchError

_NEEDED = {"torch": "torch", "torchvision": "torchvision", "PIL": "pillow"}
"""The packages that the demo imports, with their names for pip."""
_FOR_PHOTOS = {"skimage": "scikit-image"}
_FOR_COCO = {"pycocotools": "pycocotools"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "coco", nargs="?", type=Path, help="a folder with COCO images and their instances JSON"
    )
    parser.add_argument("--steps", type=int, default=40, help="training steps (default: %(default)s)")
    parser.add_argument("--batch-size", type=int, default=16, help="images a batch (default: %(default)s)")
    parser.add_argument("--num-workers", type=int, default=1, help="loader processes (default: %(default)s)")
    parser.add_argument(
        "--limit", type=int, default=640, help="the most images to use (default: %(default)s)"
    )
    parser.set_defaults(refuse=parser.error)


def run(options: argparse.Namespace) -> int:
    for name, least in {"steps": 1, "batch_size": 2, "num_workers": 0, "limit": 8}.items():
        if getattr(options, name) < least:
            options.refuse(f"--{name.replace('_', '-')} must be at least {least}")
    _check_installed(_NEEDED | (_FOR_COCO if options.coco else _FOR_PHOTOS))
    from anybatch._cli import _demo_data, _demo_job

    if options.coco:
        task = _demo_data.largest_objects(options.coco, options.limit)
    else:
        task = _demo_data.photo_crops(options.limit)
    _demo_job.run(task, steps=options.steps, batch_size=options.batch_size, workers=options.num_workers)
    return 0


def _check_installed(packages: dict[str, str]) -> None:
    missing = [distribution for module, distribution in packages.items() if find_spec(module) is None]
    if missing:
        raise BatchError(
            f"The demo needs packages that are not installed. Install them with:\n  pip install {' '.join(missing)}"
        )
