"""PyTorch's stock loader under `ab.patch`."""

import itertools
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils import data

import anybatch as ab
from tests.support import data_path, need

Pair = namedtuple("Pair", "left right")


def plain(value):
    if isinstance(value, dict):
        return type(value), {key: plain(inner) for key, inner in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value), [plain(inner) for inner in value]
    return (value.dtype, value.tolist()) if isinstance(value, torch.Tensor) else value


def nest(structure, array, number):
    """A sample with one array, wherever `structure` puts it, among fields of every stock kind."""
    others = {
        "size": [number, 2],
        "name": f"n{number}",
        "weight": number / 2,
        "pair": Pair(np.float32(number), "a"),
    }
    sample = array
    for kind in structure:
        sample = {
            "dict": {"x": sample, **others},
            "ordered": OrderedDict(x=sample, y=number),
            "tuple": (sample, number),
            "list": [others, sample],
            "namedtuple": Pair(sample, np.ones(2, "uint8")),
        }[kind]
    return sample


@given(
    st.lists(st.sampled_from(["dict", "ordered", "tuple", "list", "namedtuple"]), max_size=3),
    st.lists(st.integers(5, 8), min_size=1, max_size=5),
    st.sampled_from([np.asarray, torch.as_tensor]),
)
def test_a_batch_is_what_the_stock_collator_makes_of_padded_samples(structure, lengths, convert):
    def samples(padded_to):
        arrays = [np.pad(np.arange(n), (0, max(padded_to - n, 0)), constant_values=-7) for n in lengths]
        return [nest(structure, convert(array), at) for at, array in enumerate(arrays)]

    with ab.patch(fill=-7):
        (batch,) = data.DataLoader(samples(0), batch_size=5)
    assert plain(batch) == plain(data.default_collate(samples(max(lengths))))


class Noisy(data.Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        info = data.get_worker_info()
        assert info is None or info.dataset is self
        return nest(["dict", "tuple"], torch.rand(3), index)


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}])
def test_batches_that_stacked_are_unchanged(options, capfd):
    def two_epochs():
        torch.manual_seed(0)
        loader = data.DataLoader(Noisy(), batch_size=4, shuffle=True, **options)
        return [plain(batch) for _ in range(2) for batch in loader], torch.rand(1).item()

    before = two_epochs()
    with ab.patch(fill=3):
        assert two_epochs() == before
    assert not capfd.readouterr().err


def test_a_collator_of_the_programs_own_is_left_alone():
    with ab.patch(), pytest.raises(RuntimeError, match="equal size"):
        list(data.DataLoader([torch.ones(2), torch.ones(3)], batch_size=2, collate_fn=torch.stack))


def test_coco_targets_are_one_list_an_image_in_every_batch():
    vision = need("torchvision")
    root = data_path("coco")
    dataset = vision.datasets.CocoDetection(
        root / "images", root / "instances.json", vision.transforms.ToTensor()
    )
    dataset = data.Subset(dataset, range(9))
    with ab.patch():
        batches = list(data.DataLoader(dataset, batch_size=4))
    assert [len(images) for images, _ in batches] == [4, 4, 1]
    assert [target for _, targets in batches for target in targets] == [target for _, target in dataset]


def test_lists_of_tokens_have_one_form_also_where_their_lengths_agree():
    with ab.patch({"ids": ab.Pad(fill=9)}):
        batches = data.DataLoader([{"ids": [1] * length} for length in (2, 2, 1, 3)], batch_size=2)
        assert [batch["ids"].tolist() for batch in batches] == [[[1, 1], [1, 1]], [[1, 9, 9], [1, 1, 1]]]


def test_a_list_that_turns_out_ragged_late_asks_for_one_form():
    samples = [{"ids": [1, 2]} for _ in range(200)]
    samples[101] = {"ids": [1]}
    with ab.patch(fill=0), pytest.raises(ab.BatchError, match=r'(?s)another form.*{"ids": Pad\(fill=FILL\)}'):
        list(data.DataLoader(samples, batch_size=2))
    with ab.patch({"ids": ab.Pad(fill=0)}):
        assert {batch["ids"].shape for batch in data.DataLoader(samples, batch_size=2)} == {(2, 2)}


def test_integers_need_a_fill_and_a_loader_without_the_field_goes_on(capfd):
    labelled = [{"image": torch.ones(3, 9, side), "label": torch.ones(9, side).long()} for side in (9, 12)]
    with ab.patch(), pytest.raises(ab.BatchError, match=r"(?s)'label'.*--fill FIELD=VALUE"):
        list(data.DataLoader(labelled, batch_size=2))
    with ab.patch({"label": ab.Pad(fill=255)}):
        assert next(iter(data.DataLoader(labelled, batch_size=2)))["label"][0, 0, -1] == 255
        unlabelled = [{"image": sample["image"]} for sample in labelled]
        assert next(iter(data.DataLoader(unlabelled, batch_size=2)))["image"].shape == (2, 3, 9, 12)
    assert "list has no field 'label'" in capfd.readouterr().err


def test_a_layout_that_is_more_than_a_fill_holds_for_every_batch():
    samples = [{"boxes": torch.ones(count, 4)} for count in (2, 2, 1, 2)]
    with ab.patch({"boxes": ab.Pad(axes=0, mask="real")}):
        assert [batch["real"].sum() for batch in data.DataLoader(samples, batch_size=2)] == [4, 3]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("fault", ["grey", "broken"])
def test_a_faulty_sample_is_named_by_its_file(tmp_path, workers, fault):
    vision = need("torchvision")
    (tmp_path / "cats").mkdir()
    for at in range(8):
        Image.new("L" if at == 5 else "RGB", (20 + at, 20)).save(tmp_path / "cats" / f"{at}.png")
    if fault == "broken":
        (tmp_path / "cats" / "5.png").write_bytes(b"not a picture")

    def load(file):
        with Image.open(file) as image:
            return vision.transforms.functional.to_tensor(image)

    loader = data.DataLoader(
        vision.datasets.ImageFolder(tmp_path, loader=load), batch_size=4, num_workers=workers
    )
    with ab.patch():
        batches = iter(loader)
        assert len(next(batches)[0]) == 4
        with pytest.raises((ab.BatchError, OSError), match=r"dataset index 5: \S*5\.png"):
            next(batches)
        assert list(batches) == []


LENGTHS = np.random.default_rng(0).integers(1, 100, 403).tolist()
CLIPS = [(torch.ones(length), index) for index, length in enumerate(LENGTHS)]


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"shuffle": True},
        lambda: {"shuffle": True, "drop_last": True},
        lambda: {"sampler": data.DistributedSampler(CLIPS, num_replicas=2, rank=1)},
        lambda: {"sampler": data.WeightedRandomSampler(LENGTHS, 300)},
    ],
)
def test_bucketing_regroups_what_the_sampler_draws(options):
    def epoch(**patch):
        torch.manual_seed(0)
        with ab.patch(**patch):
            batches = list(data.DataLoader(CLIPS, batch_size=8, **options()))
        ids = sorted(index for _, indices in batches for index in indices.tolist())
        return (
            ids,
            [len(indices) for _, indices in batches],
            sum(int((clips == 0).sum()) for clips, _ in batches),
        )

    *stock, padding = epoch()
    *bucketed, less_padding = epoch(bucket=True)
    assert bucketed == stock
    assert less_padding < padding / 2


def test_bucketing_leaves_a_loader_that_does_not_shuffle_in_its_order(capfd):
    with ab.patch(bucket=True):
        assert torch.cat([indices for _, indices in data.DataLoader(CLIPS, batch_size=8)]).tolist() == list(
            range(403)
        )
    assert "does not shuffle" in capfd.readouterr().err


def test_a_second_patch_replaces_the_first_and_undo_restores_the_loader():
    loader = data.DataLoader([torch.ones(1), torch.ones(2)], batch_size=2)
    stock = data.DataLoader.__iter__
    ab.patch(fill=5)
    assert next(iter(loader))[0, 1] == 5
    second = ab.patch(fill=6)
    assert next(iter(loader))[0, 1] == 6
    second.undo()
    assert data.DataLoader.__iter__ is stock


def test_bucketing_reads_an_endless_sampler_in_parts():
    class Endless(data.Sampler):
        shuffle = True

        def __iter__(self):
            return itertools.cycle(range(400))

    with ab.patch(bucket=True):
        batches = list(itertools.islice(data.DataLoader(CLIPS[:400], batch_size=8, sampler=Endless()), 102))
    assert {index for _, indices in batches for index in indices.tolist()} == set(range(400))


def test_accelerate_resumes_a_bucketed_epoch_where_it_stopped():
    accelerate = need("accelerate")
    loader = data.DataLoader(
        CLIPS, batch_size=8, sampler=data.DistributedSampler(CLIPS, num_replicas=1, rank=0)
    )
    with ab.patch(bucket=True):
        whole = [indices.tolist() for _, indices in loader]
        assert [indices.tolist() for _, indices in accelerate.skip_first_batches(loader, 20)] == whole[20:]


def test_samples_that_agree_within_each_batch_are_unchanged():
    samples = [{"ids": [1] * (2 + at // 4), **({"extra": np.ones(2)} if at % 4 else {})} for at in range(16)]
    before = list(map(plain, data.DataLoader(samples, batch_size=4)))
    with ab.patch(fill=0):
        assert list(map(plain, data.DataLoader(samples, batch_size=4))) == before


def test_a_subclass_keeps_its_own_state_and_workers():
    class Own(data.DataLoader):
        __hash__ = None

        def __del__(self):
            deleted.append(True)

    deleted, samples = [], [torch.ones(1), torch.ones(2)]
    loader = Own(samples, batch_size=2, num_workers=1, persistent_workers=True)
    with ab.patch():
        assert next(iter(loader)).shape == (2, 2)
        samples[1] = torch.ones(3)
        assert next(iter(loader)).shape == (2, 2)
        # This is how trainers make persistent workers read a dataset that has changed.
        loader._iterator = None
        assert next(iter(loader)).shape == (2, 3)
    assert (loader.dataset, loader.collate_fn, deleted) == (samples, data.default_collate, [])
