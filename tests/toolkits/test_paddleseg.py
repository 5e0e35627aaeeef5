"""PaddleSeg's own `train` and `evaluate`, under `ab.patch`."""

import random
import time

import numpy as np
import paddle
import paddleseg.core
import pytest
from paddleseg.core import evaluate
from PIL import Image

import anybatch as ab
from tests.support import data_path
from tests.toolkits.segmentation import (
    NORMALIZE,
    SCALING,
    Halving,
    Pooling,
    build,
    padded_miou,
    train,
    write_project,
)

IMAGENET = {"type": "Normalize", "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


@pytest.fixture(autouse=True)
def seeded_and_quick(monkeypatch):
    """`train` ends with a sleep."""
    monkeypatch.setattr(
        paddleseg.core.train.__globals__["time"], "sleep", lambda s, sleep=time.sleep: sleep(s / 20)
    )
    seed()


def seed():
    paddle.seed(0)
    np.random.seed(0)
    random.seed(0)


def stock_loader(path, **options):
    return paddle.io.DataLoader(build(path)[1].train_dataset, batch_size=4, **options)


def shapes_seen(monkeypatch, kind):
    """The shapes that models of this class get, apart from our trials on one blank image."""
    shapes, forward = [], kind.forward

    def noting(model, image):
        if float(image.abs().max()) > 0 and image.shape[-1] < 100:
            shapes.append(tuple(image.shape))
        return forward(model, image)

    monkeypatch.setattr(kind, "forward", noting)
    return shapes


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("ignore_index", [255, -1])
def test_padding_is_what_the_configs_own_transform_would_write(tmp_path, workers, ignore_index, capfd):
    rotation = {"type": "RandomRotation", "max_rotation": 0, "im_padding_value": 20}
    path = write_project(
        tmp_path, train=(SCALING, rotation, IMAGENET), dataset={"ignore_index": ignore_index}
    )
    grey = (20 / 255 - np.array(IMAGENET["mean"])) / IMAGENET["std"]
    with ab.patch():
        batches = list(stock_loader(path, num_workers=workers))
    padding = [batch["label"].numpy().astype("int64") == ignore_index for batch in batches]
    assert sum(mask.sum() for mask in padding) > 0
    for batch, mask in zip(batches, padding):
        np.testing.assert_array_equal(np.isclose(batch["img"].numpy(), grey[:, None, None]).all(1), mask)
    assert capfd.readouterr().err.count("anybatch: PaddleSeg's samples differ in size") == 1


def test_real_scenes_keep_every_pixel(tmp_path):
    root = data_path("seg")
    stems = sorted(path.stem for path in (root / "images").iterdir())
    (tmp_path / "train.txt").write_text(
        "".join(f"{root}/images/{s}.jpg|{root}/labels/{s}.png\n" for s in stems)
    )
    path = write_project(
        tmp_path, train=(NORMALIZE,), dataset={"separator": "|", "edge": True, "num_classes": 2}
    )
    dataset = build(path)[1].train_dataset
    with ab.patch():
        (batch,) = paddle.io.DataLoader(dataset, batch_size=3)
    assert len({sample["img"].shape for sample in map(dataset.__getitem__, range(3))}) > 1
    for at in range(3):
        for key, fill in (("img", 0), ("label", 255), ("edge", 255)):
            own, row = dataset[at][key], batch[key].numpy()[at]
            height, width = own.shape[-2:]
            np.testing.assert_array_equal(row[..., :height, :width], own)
            assert (row[..., height:, :] == fill).all()
            assert (row[..., width:] == fill).all()


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_that_stacked_are_unchanged(tmp_path, workers, capfd):
    crop = {"type": "RandomPaddingCrop", "crop_size": [30, 30]}
    path = write_project(tmp_path, train=(SCALING, crop, NORMALIZE))

    def epoch():
        seed()
        options = {"shuffle": True, "num_workers": workers, "worker_init_fn": lambda worker: seed()}
        return [
            {
                key: repr(value) + str(np.asarray(value).tobytes())
                if key in ("img", "label")
                else repr(value)
                for key, value in batch.items()
            }
            for batch in stock_loader(path, **options)
        ]

    before = epoch()
    with ab.patch():
        assert epoch() == before
    assert "anybatch" not in capfd.readouterr().err


def test_sides_are_padded_to_the_multiple_that_the_model_needs(tmp_path, monkeypatch, capfd):
    shapes = shapes_seen(monkeypatch, Halving)
    scaling = SCALING | {"min_scale_factor": 0.6, "max_scale_factor": 1.1, "scale_step_size": 0.1}
    path = write_project(
        tmp_path, train=(scaling, NORMALIZE), model={"type": "Halving", "num_classes": 2}, iters=8
    )
    with ab.patch():
        model = train(path)
        assert {shape[2:] for shape in shapes if shape[0] == 4} == {(32, 32), (40, 40)}
        assert "multiples of 8, since Halving fails on" in capfd.readouterr().err
        # One size of the validation set is no multiple either.
        dataset = build(path)[1].val_dataset
        assert 0 < evaluate(model, dataset)[0] <= 1
        paddleseg.core.predict(
            model, None, dataset.transforms, [str(tmp_path / "val_4.png")], None, str(tmp_path)
        )
    with Image.open(tmp_path / "pseudo_color_prediction" / "val_4.png") as predicted:
        assert predicted.size == (39, 25)


def test_a_size_that_only_a_late_batch_has_is_tried_too(tmp_path, monkeypatch):
    forward = Pooling.forward

    def refuses_one_size(model, image):
        assert image.shape[-1] != 35
        return forward(model, image)

    monkeypatch.setattr(Pooling, "forward", refuses_one_size)
    shapes = shapes_seen(monkeypatch, Pooling)
    scaling = SCALING | {"min_scale_factor": 0.6, "max_scale_factor": 1.1, "scale_step_size": 0.1}
    with ab.patch():
        train(write_project(tmp_path, train=(scaling, NORMALIZE), iters=12))
    assert (4, 3, 36, 36) in shapes


def test_trying_the_model_leaves_training_as_it_was(tmp_path):
    """Sides of 30 are tried. Dropout and BatchNorm would show a trial that had left a trace."""
    path = write_project(tmp_path, train=({"type": "Resize", "target_size": [30, 30]}, NORMALIZE))

    def trained(**options):
        seed()
        _, parts = build(path)
        model = Pooling(2)
        model.features = paddle.nn.Sequential(model.features, paddle.nn.BatchNorm2D(8), paddle.nn.Dropout())
        optimizer = paddle.optimizer.SGD(0.1, model.parameters())
        with ab.patch(**options):
            paddleseg.core.train(
                model, parts.train_dataset, None, optimizer, str(tmp_path), 3, 4, losses=parts.loss
            )
        return [value.numpy() for value in model.state_dict().values()]

    for tried, untried in zip(trained(), trained(multiple_of=1)):
        np.testing.assert_array_equal(tried, untried)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda file: Image.open(file).convert("RGB").save(file), "3 channels"),
        (lambda file: file.write_bytes(b"not a picture"), "cannot identify"),
        (lambda file: file.unlink(), "No such file"),
    ],
)
def test_a_faulty_label_ends_training_with_its_name(tmp_path, workers, spoil, said):
    path = write_project(tmp_path)
    spoil(tmp_path / "train_6_label.png")
    with (
        ab.patch(),
        pytest.raises((ab.BatchError, OSError), match=rf"(?s){said}.*train_6_label\.png") as caught,
    ):
        train(path, num_workers=workers)
    assert "".join(caught.value.__notes__).count("_label.png") == 1


def test_a_label_that_only_the_loss_refuses_is_among_the_files_named(tmp_path):
    path = write_project(tmp_path, train=(NORMALIZE,))
    Image.new("L", (32, 32), 7).save(tmp_path / "train_6_label.png")
    with (
        ab.patch(),
        pytest.raises((IndexError, ValueError), match=r"(?s)is one of these.*train_6_label\.png"),
    ):
        train(path)


@pytest.mark.parametrize(
    "loss", ["BCELoss", "FocalLoss", "LovaszSoftmaxLoss", "DiceLoss", "OhemCrossEntropyLoss"]
)
def test_the_toolkits_losses_take_padded_labels(tmp_path, loss):
    path = write_project(tmp_path, loss={"types": [{"type": loss}], "coef": [1]}, iters=2)
    with ab.patch():
        model = train(path)
    assert all(np.isfinite(value.numpy()).all() for value in model.parameters())
    assert np.abs(model.classes.bias.numpy()).max() > 0


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    seed()
    with ab.patch():
        return folder, train(write_project(folder, iters=60), log_iters=1000)


RESIZE = {"type": "Resize", "target_size": [40, 40]}


@pytest.mark.parametrize(
    ("steps", "options"),
    [
        ((NORMALIZE,), {}),
        ((NORMALIZE,), {"num_workers": 2}),
        ((RESIZE, NORMALIZE), {}),
        (
            (
                {"type": "ResizeByLong", "long_size": 48},
                {"type": "Padding", "target_size": [48, 48]},
                NORMALIZE,
            ),
            {},
        ),
        ((RESIZE, NORMALIZE), {"aug_eval": True, "scales": [0.75, 1.0], "flip_horizontal": True}),
        ((NORMALIZE,), {"is_slide": True, "crop_size": (24, 24), "stride": (16, 16)}),
    ],
)
def test_evaluation_in_batches_gives_the_scores_of_batch_size_one(trained, request, steps, options):
    folder, model = trained
    dataset = build(write_project(folder, val=steps))[1].val_dataset
    shapes = []
    request.addfinalizer(
        model.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape)).remove
    )
    with ab.patch():
        alone = evaluate(model, dataset, print_detail=False, **options)
        calls_alone = len(shapes)
        if steps == (NORMALIZE,) and not options:
            assert abs(padded_miou(model, dataset) - alone[0]) > 0.01
    shapes.clear()
    with ab.patch(eval_batch_size=8):
        batched = evaluate(model, dataset, print_detail=False, **options)
    assert alone[0] > 0.6
    assert max(shape[0] for shape in shapes) == 8
    assert len(shapes) < calls_alone / 2
    for one, other in zip(alone, batched):
        np.testing.assert_allclose(one, other, atol=5e-5)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda image: image - image.mean(), "other logits in a batch"),
        (lambda image: image / image.abs().max().clip(min=1), "other logits in a batch"),
        (lambda image: image - 0.002 * image.mean(), "other logits in a batch"),
        (lambda image: image[:1], "does not give logits for each"),
        (lambda image: image.reshape([1, 3, *image.shape[2:]]), "raises ValueError"),
    ],
)
def test_a_model_written_for_one_image_is_evaluated_so(trained, change, reason, capfd):
    folder, inner = trained

    class ForOne(paddle.nn.Layer):
        def forward(self, image):
            return [inner.classes(paddle.nn.functional.relu(inner.features(change(image))))]

    dataset = build(write_project(folder))[1].val_dataset
    with ab.patch():
        alone = evaluate(ForOne(), dataset, print_detail=False)[0]
    with ab.patch(eval_batch_size=8):
        assert evaluate(ForOne(), dataset, print_detail=False)[0] == alone
    assert reason in capfd.readouterr().err


def test_an_unknown_version_is_named_and_left_alone(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(paddleseg, "__version__", "3.1.0")
    original = paddleseg.core.evaluate
    with ab.patch(eval_batch_size=8):
        assert paddleseg.core.evaluate is original
        with pytest.raises(ab.BatchError, match=r"(?s)'label'.*--fill"):
            list(stock_loader(write_project(tmp_path)))
    assert "PaddleSeg 3.1.0 is not a version that anybatch knows" in capfd.readouterr().err


def test_a_checkout_is_known_by_its_functions(monkeypatch, capfd):
    monkeypatch.setattr(paddleseg, "__version__", "0.0.0.dev0")
    original = paddleseg.core.evaluate
    with ab.patch():
        assert paddleseg.core.evaluate is not original
    assert paddleseg.core.evaluate is original
    monkeypatch.setattr(paddleseg.core.infer, "inference", lambda model, im, ori_shape=None: None)
    with ab.patch():
        assert paddleseg.core.evaluate is original
    assert "its inference takes (model, im, ori_shape)" in capfd.readouterr().err
