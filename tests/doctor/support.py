"""Small datasets, and running what a report suggests."""

import json
import warnings

import numpy as np

import anybatch as ab
from anybatch._core._paths import parse_path
from anybatch._core._tree import get_field, replace_field
from tests.support import need


def examine(dataset, **options):
    """A report whose loader call needs no framework."""
    return ab.doctor(dataset, **{"framework": "numpy", "batch_size": 4, **options})


def faults(report):
    return [(f.kind, f.path, f.indices) for f in report.findings if f.severity != "note"]


def only(report, kind):
    found = [finding for finding in report.findings if finding.kind == kind]
    assert len(found) == 1, str(report)
    return found[0]


def run(source, **names):
    exec(source, names)
    return names


def batches(source, dataset):
    """Every batch of a suggested loader."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The sizes of .* change between reads", ab.BatchWarning)
        return list(run(source, dataset=dataset)["loader"])


def loaded(source, dataset, path):
    """The number of samples that a suggested loader delivers."""
    return sum(len(get_field(batch, parse_path(path))) for batch in batches(source, dataset))


def mended(finding, dataset):
    """The samples, with the suggested function applied to the finding's field."""
    mend, path = run(finding.fix)["mend"], parse_path(finding.path)
    samples = (dataset[index] for index in range(len(dataset)))
    return [replace_field(sample, path, mend(get_field(sample, path))) for sample in samples]


def having(count, usual, odd):
    """`count` samples like `usual`, apart from the changes in `odd`, by index."""
    return [{**usual, **odd.get(index, {})} for index in range(count)]


class Made:
    def __init__(self, count, make):
        self.count, self.make = count, make

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if index >= self.count:
            raise IndexError(index)
        return self.make(index)


def write_coco(folder, edit=None, file="instances.json", images="images", count=4):
    """Images of 32 x 40 with a box each. `edit` changes the content before it is written."""
    content = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "cat"}]}
    for at in range(count):
        save(picture(32, 40), folder / images / f"p{at}.png")
        content["images"].append({"id": at, "file_name": f"p{at}.png", "height": 32, "width": 40})
        shape = {"bbox": [2, 2, 30, 20], "area": 600, "iscrowd": 0, "segmentation": [[2, 2, 32, 2, 32, 22]]}
        content["annotations"].append({"id": at + 1, "image_id": at, "category_id": 1, **shape})
    if edit:
        edit(content)
    (folder / file).parent.mkdir(parents=True, exist_ok=True)
    (folder / file).write_text(json.dumps(content))
    return folder / file


def picture(height=32, width=32, mode="RGB"):
    noise = np.random.default_rng(height * width).integers(0, 256, (height, width, 3), np.uint8)
    return need("PIL.Image").fromarray(noise).convert(mode)


def classes(height=32, width=32, values=(0, 1, 2)):
    return np.resize(np.array(values, np.uint8), (height, width))


def save(image, file, **options):
    file.parent.mkdir(parents=True, exist_ok=True)
    (need("PIL.Image").fromarray(image) if isinstance(image, np.ndarray) else image).save(file, **options)
    return file


def turned(image, file, orientation=6):
    """Saved with an EXIF tag, by default that of a camera held upright."""
    exif = image.getexif()
    exif[0x0112] = orientation
    return save(image, file, exif=exif)


def write_pairs(folder, count=4, values=(0, 1, 2), stem="p", size=lambda at: (32, 32)):
    """Images, labels and PaddleSeg's list.txt of them. Returns the names on its lines."""
    pairs = [(f"images/{stem}{at}.jpg", f"labels/{stem}{at}.png") for at in range(count)]
    for at, (image, label) in enumerate(pairs):
        save(picture(*size(at)), folder / image)
        save(classes(*size(at), values), folder / label)
    (folder / "list.txt").write_text("".join(f"{image} {label}\n" for image, label in pairs))
    return pairs
