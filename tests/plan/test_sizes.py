"""Finding sizes: from records where they are right, and by loading where they are not."""

import os
import random

import numpy as np
import pytest

import anybatch as ab
from anybatch.geometry import Resize
from tests.plan.datasets import Pictures, RandomlyResized, Slow
from tests.support import data_path, need

torch, torchvision, Image = need("torch"), need("torchvision"), need("PIL.Image")
v2, data = need("torchvision.transforms.v2"), torch.utils.data

READS = []
SHAPES = np.random.default_rng(0).integers(20, 90, (60, 2))


class Counted:
    def __getitem__(self, index):
        READS.append(index)
        return super().__getitem__(index)


class Folder(Counted, torchvision.datasets.ImageFolder):
    pass


class Coco(Counted, torchvision.datasets.CocoDetection):
    pass


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """JPEGs and PNGs, with one in upper case and some that their EXIF data turns on their side."""
    root = tmp_path_factory.mktemp("images")
    (root / "class").mkdir()
    for at, (height, width) in enumerate(SHAPES.tolist()):
        exif = Image.Exif()
        exif[0x0112] = 6 if at % 20 == 3 else 1
        suffix = "JPG" if at == 0 else "jpg" if at % 2 else "png"
        Image.new("RGB", (width, height)).save(root / "class" / f"{at:02}.{suffix}", exif=exif)
    return root


def found_and_read(dataset):
    READS.clear()
    (sizes,) = ab.find_sizes(dataset, num_workers=0).values()
    reads = len(READS)
    images = (dataset[index][0] for index in range(len(dataset)))
    assert sizes.tolist() == [list(v2.functional.get_size(image)) for image in images]
    return reads


@pytest.mark.parametrize(
    "transform",
    [
        None,
        v2.Compose([v2.ToImage(), v2.RandomHorizontalFlip(), v2.Resize(30, max_size=50)]),
        torchvision.transforms.Resize(24),
        need("PIL.ImageOps").exif_transpose,
    ],
    ids=["plain", "v2 resize", "v1 resize", "upright"],
)
def test_an_image_folder_is_measured_from_its_headers(folder, transform):
    assert found_and_read(Folder(folder, transform)) <= 18


def test_subsets_and_concatenations_are_measured_from_headers_too(folder):
    assert found_and_read(data.Subset(Folder(folder) + Folder(folder), range(119, 0, -2))) <= 18


def test_a_transform_that_touches_only_the_largest_images_is_noticed(folder):
    def shrink(image):
        return image.resize((9, 9)) if image.width * image.height == SHAPES.prod(axis=1).max() else image

    assert found_and_read(Folder(folder, shrink)) >= 60


def test_coco_is_measured_from_its_annotations():
    dataset = Coco(data_path("coco/images"), data_path("coco/instances.json"))
    assert found_and_read(dataset) <= 18


def test_our_resize_is_applied_to_the_sizes_and_not_the_images(folder):
    class Files:
        def __init__(self):
            self.paths = sorted((folder / "class").iterdir())
            self.transform = Resize(short=32, long=48, image="0")

        def __len__(self):
            return len(self.paths)

        def __getitem__(self, index):
            READS.append(index)
            return self.transform((Image.open(self.paths[index]).convert("RGB"), 1))

    assert found_and_read(Files()) <= 18


def test_a_scan_finds_the_axes_that_vary_and_small_fields_only_when_asked():
    dataset = Pictures()
    sizes = ab.find_sizes(dataset)
    assert sizes.keys() == {"image", "label"}
    assert np.array_equal(sizes["image"], dataset.shapes)
    assert ab.find_sizes(dataset, all_fields=True)["boxes"].ravel().tolist() == [i % 5 for i in range(96)]


def test_a_slow_dataset_is_scanned_by_several_processes(tmp_path):
    dataset = Slow(tmp_path)
    assert np.array_equal(ab.find_sizes(dataset, num_workers=3)["image"], dataset.shapes)
    assert len({path.name for path in tmp_path.iterdir()} - {str(os.getpid())}) >= 2


def test_a_long_scan_shows_its_progress(capsys, monkeypatch):
    monkeypatch.setattr("anybatch._sizes._find.PROGRESS_DELAY", 0)
    ab.find_sizes(Pictures())
    assert "Finding sizes" in capsys.readouterr().err


def test_sizes_that_change_cannot_be_listed_and_the_generators_are_left_alone():
    before = random.getstate()
    with pytest.raises(ab.BatchError, match=r"(?s)change between reads.*bucket=True"):
        ab.find_sizes(RandomlyResized())
    assert random.getstate() == before


class SometimesCropped:
    """Each of the three global generators shortens a sample with the given chance."""

    def __init__(self, chance):
        self.chance = chance

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        draws = random.random(), np.random.random(), torch.rand(()).item()
        return np.ones(10 + index % 7 - sum(draw < self.chance for draw in draws))


def test_a_transform_that_resizes_only_now_and_then_is_noticed():
    with pytest.raises(ab.BatchError, match="change between reads"):
        ab.find_sizes(SometimesCropped(0.01))


def test_ranks_with_their_own_seeds_find_the_same_sizes_even_if_a_rare_change_goes_unnoticed():
    def found(rank):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(rank)
        return ab.find_sizes(SometimesCropped(0.001))[""].ravel().tolist()

    assert found(0) == found(1) != [10 + index % 7 for index in range(1000)]


class Broken(Pictures):
    def size(self, index):
        return 1 // (index - 70) * 0 + self.shapes[index]


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (Broken(), "dataset index 70, to find its size, raised ZeroDivisionError"),
        ([np.ones((3, 4))] * 40 + [np.ones(4)], "(?s)rank differs.*dataset index 40"),
        (["some", "words"], "Give the sizes yourself"),
        ([], "empty"),
        (iter([np.ones(3)]), r"ab\.bucket"),
    ],
)
def test_a_dataset_that_cannot_be_measured_says_why(dataset, message):
    with pytest.raises((ab.BatchError, TypeError), match=message):
        ab.find_sizes(dataset)
