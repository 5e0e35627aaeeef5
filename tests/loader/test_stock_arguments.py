"""Our loader takes what the stock one takes, and gives the same order."""

import inspect
import random

import numpy as np
import pytest
import torch
from torch.utils import data

import anybatch as ab
from anybatch.torch import DataLoader
from tests.loader.datasets import Images, Stream, as_tuples, check
from tests.support import need

WORKERS = pytest.mark.parametrize("workers", [0, 2])


def ids(samples):
    return [sample["id"] for sample in samples]


@WORKERS
@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 5},
        {"batch_size": 5, "shuffle": True, "drop_last": True},
        {"batch_size": 2, "sampler": data.WeightedRandomSampler([1.0] * 12, 7)},
        {"batch_sampler": [[3], [1, 4, 1]]},
        {},
    ],
)
def test_the_order_and_length_are_the_stock_loaders(options, workers):
    torch.manual_seed(0)
    stock = data.DataLoader(Images(), collate_fn=ids, **options)
    expected = list(stock)
    torch.manual_seed(0)
    loader = DataLoader(Images(), num_workers=workers, **options)
    assert isinstance(loader, data.DataLoader)
    assert (len(loader), loader.batch_size) == (len(stock), stock.batch_size)
    assert list(map(check, loader)) == expected


def test_the_signature_is_the_stock_one_followed_by_documented_options():
    def outline(parameters):
        return [(parameter.name, parameter.kind, parameter.default) for parameter in parameters]

    stock = inspect.signature(data.DataLoader.__init__).parameters.values()
    ours = list(inspect.signature(DataLoader.__init__).parameters.values())
    assert outline(ours[: len(stock)]) == outline(stock)
    for parameter in ours[len(stock) :]:
        assert parameter.kind is parameter.KEYWORD_ONLY
        assert f" {parameter.name}: " in DataLoader.__doc__
    assert {parameter.name for parameter in ours} >= inspect.signature(ab.BatchSampler).parameters.keys()


def test_a_mistyped_option_is_answered_with_the_nearest():
    with pytest.raises(TypeError, match=r"no option 'max_shape'\. Did you mean 'max_shapes'"):
        DataLoader(Images(), max_shape=4)


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_persistent_workers_serve_several_epochs(context):
    options = {"multiprocessing_context": context, "persistent_workers": True, "prefetch_factor": 3}
    loader = DataLoader(Images(), 4, True, num_workers=1, **options)
    for _ in range(3):
        assert sorted(index for batch in loader for index in check(batch)) == list(range(12))


@WORKERS
def test_an_iterable_dataset(workers):
    loader = DataLoader(Stream(), batch_size=4, num_workers=workers)
    assert sorted(index for batch in loader for index in check(batch)) == list(range(12))


@WORKERS
def test_no_batch_size_yields_the_samples(workers):
    samples = list(DataLoader(Images(3), batch_size=None, num_workers=workers))
    assert [torch.equal(a["image"], b["image"]) for a, b in zip(samples, Images(3))] == [True] * 3


@WORKERS
def test_a_collate_fn_of_the_users_own(workers):
    for at, (images, _, indices, _) in enumerate(
        DataLoader(Images(4), 2, num_workers=workers, collate_fn=as_tuples)
    ):
        assert indices == (2 * at, 2 * at + 1)
        assert all(torch.equal(image, Images()[index]["image"]) for image, index in zip(images, indices))


@WORKERS
def test_a_collate_fn_may_wrap_ours_and_change_the_batch(workers):
    def collate(samples):
        batch = ab.collate(samples)
        batch["image"] *= 2
        return batch["image"], batch["image"][:, 0].transpose(1, 2), batch["image"] + 1, batch["name"]

    loader = data.DataLoader(Images(2), 2, num_workers=workers, collate_fn=collate)
    ((image, view, derived, names),) = list(loader)
    assert [type(value) for value in (image, view, derived, names)] == [torch.Tensor] * 3 + [list]
    assert torch.equal(image, 2 * ab.collate(list(Images(2)))["image"])
    assert torch.equal(view, image[:, 0].transpose(1, 2))
    assert torch.equal(derived, image + 1)


@WORKERS
@pytest.mark.filterwarnings("ignore:.*pin_memory.*")
def test_pinning(workers):
    for batch in DataLoader(Images(4), 2, num_workers=workers, pin_memory=True):
        check(batch)
        assert batch["image"].is_pinned() == torch.cuda.is_available()


@WORKERS
def test_every_layout_crosses_a_worker(workers):
    layouts = {"image": ab.Keep(), "boxes": ab.Nested(), "name": ab.Drop()}
    ((batch, sizes),) = list(DataLoader(Images(3), 3, num_workers=workers, layouts=layouts, with_sizes=True))
    assert batch["boxes"].is_nested
    for found, sample in zip(ab.uncollate(batch, sizes), Images(3), strict=True):
        assert torch.equal(found["image"], sample["image"])
        assert torch.equal(found["boxes"], sample["boxes"])


@WORKERS
def test_kept_tv_tensors_keep_their_metadata(workers):
    BoundingBoxes = need("torchvision.tv_tensors").BoundingBoxes
    samples = [
        {"boxes": BoundingBoxes(torch.ones(n, 4), format="XYWH", canvas_size=(n, 9))} for n in (1, 9000)
    ]
    (batch,) = DataLoader(samples, 2, num_workers=workers, layouts={"boxes": ab.Keep()})
    assert [(b.format.name, b.canvas_size, len(b)) for b in batch["boxes"]] == [
        ("XYWH", (1, 9), 1),
        ("XYWH", (9000, 9), 9000),
    ]


@WORKERS
def test_a_batch_with_no_sample_left_is_none(workers):
    batches = list(DataLoader([None, None, {"x": 1}, None], 2, num_workers=workers, skip_none="skipped"))
    assert batches == [None, {"x": 1, "skipped": 1}]


def test_the_probe_gives_an_all_empty_batch_the_dtype_and_rank_of_the_others():
    samples = [{"boxes": np.ones((2, 4), "float16"), "labels": [1, 2]}, {"boxes": [], "labels": []}]
    _, batch = DataLoader(samples, batch_size=1)
    assert [(v.shape, v.dtype) for v in batch.values()] == [((1, 0, 4), torch.float16), ((1, 0), torch.int64)]


def test_the_probe_leaves_the_random_state_alone():
    class Augmented:
        def __len__(self):
            return 9

        def __getitem__(self, index):
            return random.random(), np.random.rand(), torch.rand(())

    def draws(build):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        build()
        return Augmented()[0]

    assert draws(lambda: DataLoader(Augmented(), 3, True)) == draws(lambda: None)


def test_layouts_beside_a_collate_fn_are_refused():
    with pytest.raises(ValueError, match="cannot go with collate_fn"):
        DataLoader(Images(), collate_fn=as_tuples, fill=0)


def test_many_shapes_under_cudnn_autotuning_warn_once_and_static_shapes_do_not(monkeypatch):
    monkeypatch.setattr("anybatch._transport._torch._shapes", set())
    images = [torch.ones(1, 2, width) for width in range(1, 90)]
    list(DataLoader(images))
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    list(DataLoader(images, batch_size=16, max_shapes=8, real="real"))
    with pytest.warns(ab.BatchWarning, match="cudnn.benchmark") as caught:
        list(DataLoader(images))
    assert len(caught) == 1
