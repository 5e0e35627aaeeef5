"""torchvision, Albumentations, MONAI and Hugging Face datasets, through the loader that is suggested."""

import numpy as np
import pytest

import anybatch as ab
from tests.doctor.support import Made, batches, faults, loaded, mended, only, picture, run, save
from tests.support import data_path, need

torch, torchvision = need("torch"), need("torchvision")
v1, v2 = torchvision.transforms, need("torchvision.transforms.v2")
Subset = torch.utils.data.Subset


@pytest.fixture(autouse=True)
def seeded_torch():
    torch.manual_seed(0)


def coco(**transforms):
    root = data_path("coco")
    return torchvision.datasets.CocoDetection(root / "images", root / "instances.json", **transforms)


def folder(root, transform):
    for at, size in enumerate([(40, 60), (60, 40), (40, 50), (48, 48)]):
        save(picture(*size), root / "cats" / f"{at}.jpg")
    return torchvision.datasets.ImageFolder(root, transform)


def one_size(dataset, key):
    return len({tuple(dataset[at][key].shape) for at in list(range(len(dataset))) * 4}) == 1


def test_coco_detection_has_ragged_lists_and_no_fault():
    dataset = Subset(coco(transform=v1.PILToTensor()), range(8))
    report = ab.doctor(dataset, batch_size=4)
    assert report.ok
    assert [(f.kind, f.path) for f in report.findings] == [("ragged", "0"), ("ragged", "1")]
    counts = [
        len(entries) for _, annotations in batches(report.findings[1].fix, dataset) for entries in annotations
    ]
    assert sorted(counts) == sorted(len(dataset[at][1]) for at in range(8))


@pytest.mark.parametrize("size", [(64, 64), (700, 700)])
def test_a_resize_of_the_image_alone_leaves_coco_boxes_behind(size):
    dataset = coco(transform=v1.Compose([v1.Resize(size), v1.ToTensor()]))
    finding = only(ab.doctor(dataset, limit=3), "boxes")
    assert finding.indices == (0, 1, 2)
    assert "Resize (dataset.transform.transforms[0]) was observed" in finding.message
    record = dataset.coco.imgs[dataset.ids[0]]
    assert finding.files[0].endswith(record["file_name"])
    before = dataset[0][1]
    after = run(finding.fix)["mend"](before, (record["height"], record["width"]), size)
    assert after[0]["bbox"][0] == pytest.approx(before[0]["bbox"][0] * size[1] / record["width"])


def test_an_image_without_objects_has_no_boxes_key():
    steps = v2.Compose([v2.ToImage(), v2.Resize((32, 32))])
    dataset = Subset(torchvision.datasets.wrap_dataset_for_transforms_v2(coco(transforms=steps)), range(3, 9))
    report = ab.doctor(dataset, batch_size=6)
    missing = [(finding.path, finding.indices) for finding in report.findings if finding.kind == "missing"]
    assert report.ok
    assert missing == [("1.boxes", (2,)), ("1.labels", (2,))]
    assert report.findings[0].files[0].endswith("58636.jpg")
    ((_, target),) = batches(report.findings[0].fix, dataset)
    assert sorted(target["boxes_mask"].sum(1).tolist())[0] == 0
    assert len(target["boxes"]) == 6


def test_videos_of_different_lengths():
    dataset = [{"frames": torch.ones(1, 3, length, 10, 10)} for length in (90, 211, 370)]
    report = ab.doctor(dataset, batch_size=3)
    assert report.ok
    assert "axis 2 from 90 to 370" in only(report, "ragged").message
    (batch,) = batches(report.findings[0].fix, dataset)
    assert batch["frames"].size() == (3, 1, 3, 370, 10, 10)
    assert sorted(batch["frames_mask"].sum(1).tolist()) == [90, 211, 370]


@pytest.mark.parametrize("library", [v1, v2])
def test_a_resize_with_one_number_keeps_the_aspect_ratio(tmp_path, library):
    dataset = folder(tmp_path, library.Compose([library.Resize(24), library.PILToTensor()]))
    finding = only(ab.doctor(dataset), "aspect")
    assert "always 24. Resize (dataset.transform.transforms[0]) was observed to keep" in finding.message
    assert loaded(finding.fix, dataset, "0") == 4


@pytest.mark.parametrize(
    ("library", "step"),
    [(v2, v2.RandomResize(16, 40)), (v1, v1.RandomChoice([v1.Resize((20, 20)), v1.Resize((30, 30))]))],
)
def test_a_random_size_in_torchvision(tmp_path, library, step):
    dataset = folder(tmp_path, library.Compose([library.RandomHorizontalFlip(), step, library.PILToTensor()]))
    state = torch.get_rng_state()
    finding = only(ab.doctor(dataset), "changing")
    assert torch.equal(state, torch.get_rng_state())
    assert f"{type(step).__name__} (dataset.transform.transforms[1]) was observed" in finding.message
    run(finding.fix, dataset=dataset)
    assert one_size(dataset, 0)


def test_a_random_size_in_albumentations():
    A = need("albumentations")
    sample = {"image": np.zeros((32, 32, 3), np.uint8), "mask": np.ones((32, 32), np.uint8)}
    dataset = Made(4, lambda _: dataset.augment(**sample))
    dataset.augment = A.Compose([A.HorizontalFlip(), A.RandomScale(0.4, p=0.7)], seed=0)
    state = dataset.augment.py_random.getstate(), dataset.augment.random_generator.bit_generator.state
    finding = only(ab.doctor(dataset), "changing")
    assert state == (
        dataset.augment.py_random.getstate(),
        dataset.augment.random_generator.bit_generator.state,
    )
    assert "RandomScale (dataset.augment.transforms[1]) was observed" in finding.message
    run(finding.fix, dataset=dataset)
    assert one_size(dataset, "mask")


def test_a_random_size_in_monai():
    monai, keys = need("monai"), ["image", "label"]
    T = monai.transforms

    def make():
        steps = T.Compose(
            [T.RandFlipd(keys), T.RandSpatialCropd(keys, 8, random_size=True), T.ScaleIntensityd("image")]
        )
        sample = {"image": np.random.rand(1, 16, 16, 16), "label": np.ones((1, 16, 16, 16), np.uint8)}
        return monai.data.Dataset([sample] * 4, steps.set_random_state(0))

    dataset = make()
    finding = only(ab.doctor(dataset), "changing")
    assert dataset[0]["image"].shape == make()[0]["image"].shape
    assert "RandSpatialCropd (dataset.transform.transforms[1]) was observed" in finding.message
    run(finding.fix, dataset=dataset)
    assert one_size(dataset, "label")
    assert all((dataset[0]["label"] == 1).all() for _ in range(8))


def test_odd_tensors_are_mended_and_named_through_subsets(tmp_path):
    from PIL import Image

    whole = folder(tmp_path, v1.Compose([v1.Resize((16, 16)), v1.ToTensor()]))
    whole.loader = lambda file: Image.open(file).copy()
    save(picture(mode="L"), tmp_path / "cats" / "2.jpg")
    dataset = Subset(whole, [0, 1]) + Subset(whole, [3, 2])
    finding = only(ab.doctor(dataset), "channels")
    assert (finding.indices, finding.files) == ((3,), (str(tmp_path / "cats" / "2.jpg"),))
    assert "file in mode L" in finding.seen[0]
    assert torch.utils.data.default_collate(mended(finding, dataset))[0].shape == (4, 3, 16, 16)


def test_an_iterable_dataset_and_a_loader():
    class Sounds(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (torch.ones(100 * n, dtype=torch.bfloat16) for n in range(1, 41))

    report = ab.doctor(Sounds(), batch_size=4)
    assert (report.ok, report.total) == (True, 40)
    assert loaded(report.loader, Sounds(), "") == 40
    with pytest.raises(TypeError, match=r"loader\.dataset"):
        ab.doctor(torch.utils.data.DataLoader(Sounds()))


def test_hugging_face_datasets():
    datasets = need("datasets")
    images = [picture(mode="L" if at == 2 else "RGB") for at in range(5)]
    dataset = datasets.Dataset.from_dict({"image": images, "ids": [[1] * n for n in range(1, 6)]})
    for form in (dataset, dataset.with_format("torch"), dataset.to_iterable_dataset()):
        report = ab.doctor(form)
        assert faults(report) == [("channels", "image", (2,))]
        assert loaded(report.loader, form, "ids") == 4


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("compressed", [False, True])
def test_sparse_tensors_are_read_and_not_made_dense(compressed):
    def make(at):
        tags = torch.sparse_coo_tensor([[0], [7]], [torch.nan if at == 1 else 1.0], (2 + at, 2**40))
        return {"x": torch.ones(3), "tags": tags.to_sparse_csr() if compressed else tags}

    report = ab.doctor(Made(4, make), batch_size=4)
    assert faults(report) == [("nan", "tags", (1,))]
    assert (report.fields[1].type, report.fields[1].axes) == ("sparse float32", ((2, 5), (2**40, 2**40)))
    assert loaded(report.loader, Made(4, make), "tags") == 3


def test_typed_boxes_are_judged_and_scaled_in_their_format():
    def sample(box, canvas=(32, 32), box_format="XYXY"):
        boxes = torchvision.tv_tensors.BoundingBoxes([box], format=box_format, canvas_size=canvas)
        return {"image": torch.zeros(3, 32, 32), "boxes": boxes}

    boxes = [[2, 2, 9, 9], [9, 2, 4, 9], [4, 2, 4, 9]]
    assert [indices for *_, indices in faults(ab.doctor(list(map(sample, boxes))))] == [(1,), (2,)]
    assert ab.doctor([sample(box, box_format="XYWH") for box in boxes]).ok
    stale = sample([29, 16, 40, 20], (128, 64), "CXCYWH")
    scaled = run(only(ab.doctor([stale]), "boxes").fix)["mend"](stale["boxes"], (128, 64), (32, 32))
    assert (scaled.tolist(), scaled.format.name) == ([[14.5, 4, 20, 5]], "CXCYWH")
    assert ab.doctor([{**stale, "boxes": scaled}]).ok


@pytest.mark.parametrize("ignore_index", [None, 200])
@pytest.mark.parametrize("library", ["torchvision", "albumentations"])
def test_evening_out_sizes_pads_a_label_with_no_class(library, ignore_index):
    label = np.full((32, 32), 3, np.uint8)
    if library == "torchvision":
        sample = {"image": torch.ones(3, 32, 32), "mask": torchvision.tv_tensors.Mask(label)}
        dataset = Made(4, lambda _: dataset.steps(sample))
        dataset.steps = v2.Compose([v2.RandomResize(16, 40)])
    else:
        A = need("albumentations")
        dataset = Made(4, lambda _: dataset.steps(image=np.ones((32, 32, 3), np.uint8), mask=label))
        dataset.steps = A.Compose([A.RandomScale(0.5, p=1)], seed=0)
    run(only(ab.doctor(dataset, ignore_index=ignore_index), "changing").fix, dataset=dataset)
    assert one_size(dataset, "mask")
    values = np.unique([np.asarray(dataset[0]["mask"]) for _ in range(20)])
    assert values.tolist() == ([3] if ignore_index is None else [3, 200])


def test_a_crop_of_the_image_alone_is_not_offered_beside_a_label():
    dataset = Made(
        4, lambda _: {"image": dataset.steps(torch.ones(3, 32, 32)), "label": torch.eye(32).long()}
    )
    dataset.steps = v1.Compose([v1.RandomChoice([v1.Resize((20, 20)), v1.Resize((30, 30))])])
    report = ab.doctor(dataset)
    assert only(report, "changing").fix == report.loader
