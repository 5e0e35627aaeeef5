"""The loops that fail in the stock loader, unchanged, on real photographs and clips."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import anybatch as ab
import anybatch.torch
from tests.support import data_path, need

torchvision = need("torchvision")
need("pycocotools")

WORKERS = pytest.mark.parametrize("workers", [0, 2])


def coco(**options):
    return torchvision.datasets.CocoDetection(
        data_path("coco/images"), data_path("coco/instances.json"), **options
    )


@pytest.fixture(scope="module")
def clips():
    samples = []
    for path in sorted(data_path("video").iterdir()):
        with need("av").open(str(path), metadata_errors="ignore") as video:
            frames = [frame.to_ndarray(format="rgb24")[::24, ::32].copy() for frame in video.decode(video=0)]
        samples.append({"frames": torch.from_numpy(np.stack(frames)).permute(3, 0, 1, 2)[None] / 255})
    return samples


def test_the_stock_collator_fails_on_both(clips):
    resized = torchvision.transforms.Compose([torchvision.transforms.Resize((8, 8)), np.array])
    with pytest.raises(RuntimeError, match="each element in list of batch should be of equal size"):
        next(iter(DataLoader(coco(transform=resized), batch_size=8)))
    with pytest.raises(RuntimeError, match="stack expects each tensor to be equal size"):
        next(iter(DataLoader(clips, batch_size=3)))


@WORKERS
def test_coco_detection_goes_into_a_model_with_every_annotation(workers):
    dataset, model = coco(transform=torchvision.transforms.ToTensor()), torch.nn.Conv2d(3, 2, 16, 16)
    annotations = []
    for img, anno in DataLoader(dataset, batch_size=8, num_workers=workers, collate_fn=ab.collate):
        assert len(model(img)) == len(anno)
        annotations += anno
    assert annotations == [dataset.coco.imgToAnns[image] for image in dataset.ids]
    assert sum(map(len, annotations)) == 382


@WORKERS
def test_uncollate_returns_every_coco_image_and_annotation(workers):
    dataset = coco()
    loader = anybatch.torch.DataLoader(dataset, batch_size=8, num_workers=workers, with_sizes=True)
    returned = (sample for batch, sizes in loader for sample in ab.uncollate(batch, sizes))
    for at, (image, notes) in zip(range(len(dataset)), returned, strict=True):
        assert np.array_equal(image, dataset[at][0])
        assert notes == dataset[at][1]


@WORKERS
def test_wrapped_coco_keeps_the_targets_of_a_batch_that_starts_with_an_empty_image(workers):
    dataset = torchvision.datasets.wrap_dataset_for_transforms_v2(
        coco(), target_keys=("boxes", "labels", "image_id")
    )
    empty = [dataset.ids.index(image) for image in (58636, 226111)]
    order = {"batch_sampler": [[empty[0], 0], empty], "num_workers": workers}
    layouts = {"1.boxes": ab.Pack(offsets="offsets"), "1.labels": ab.Pack()}
    (_, mixed), (_, nothing) = anybatch.torch.DataLoader(dataset, layouts=layouts, **order)
    assert torch.equal(mixed["boxes"], dataset[0][1]["boxes"])
    assert mixed["offsets"].tolist() == [0, 0, len(mixed["labels"])]
    assert (nothing["boxes"].shape, nothing["labels"].dtype) == ((0, 4), torch.int64)


@WORKERS
def test_clips_of_different_lengths_batch_along_an_inner_axis(clips, workers):
    sizes = [
        batch["frames"].size() for batch in DataLoader(clips, 7, num_workers=workers, collate_fn=ab.collate)
    ]
    assert sizes == [(7, 1, 3, 332, 11, 18)]


def test_a_masked_mean_over_padded_clips_is_each_clips_own(clips):
    batch = ab.Collate({"frames": ab.Pad(mask="mask")})(clips)
    expected = torch.stack([clip["frames"].mean() for clip in clips])
    torch.testing.assert_close(ab.masked.mean(batch["frames"], batch["mask"]), expected)
