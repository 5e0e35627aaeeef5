"""`--eval-batch-size` on images of many sizes, which run through `exact` where that is faster."""

import queue

import numpy as np
import paddle
import pytest
from paddleseg.core import evaluate

import anybatch as ab
from anybatch._backends._paddle_versions import PADDLE_HAS_PIR
from anybatch._toolkits import _similar_shapes
from tests.toolkits import detection, segmentation

SIZES = np.random.default_rng(0).integers(16, 36, (200, 2)).tolist()
USED = "similar sizes at once too"

needs_paddle_3 = pytest.mark.skipif(not PADDLE_HAS_PIR, reason="exact needs Paddle 3")


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    path = segmentation.write_project(folder)
    segmentation.write_pairs(folder, "val", SIZES)
    return segmentation.build(path)[1].val_dataset


@pytest.fixture
def few_images_pay(monkeypatch):
    monkeypatch.setattr(_similar_shapes, "_FEWEST_IMAGES", 0)


@pytest.fixture
def batches(monkeypatch):
    """The number of images in each batch that runs through `exact`."""
    counts, run = [], _similar_shapes.SimilarShapes.run

    def counting(self, images):
        results = run(self, images)
        counts.append(0 if results is None else len(results))
        return results

    monkeypatch.setattr(_similar_shapes.SimilarShapes, "run", counting)
    return counts


def scores(model, dataset, eval_batch_size, **options):
    with ab.patch(eval_batch_size=eval_batch_size):
        return np.hstack(evaluate(model, dataset, print_detail=False, **options))


def first(dataset, count, monkeypatch):
    monkeypatch.setattr(dataset, "file_list", dataset.file_list[:count])
    return dataset


def pooling():
    paddle.seed(0)
    return segmentation.Pooling(2)


def test_segmentation_gives_the_scores_of_batch_size_one(scenes, batches, capfd):
    model = pooling()
    alone = scores(model, scenes, None)
    assert not batches
    np.testing.assert_allclose(scores(model, scenes, 8), alone, atol=5e-5)
    assert (USED in capfd.readouterr().err) == PADDLE_HAS_PIR
    assert not PADDLE_HAS_PIR or (sum(batches) > 150 and max(batches) == 8)
    with ab.patch():
        assert abs(segmentation.padded_miou(model, scenes) - alone[0]) > 1e-3


@needs_paddle_3
def test_a_short_dataset_does_not_pay_for_a_trace(scenes, batches, monkeypatch):
    scores(pooling(), first(scenes, 12, monkeypatch), 8)
    assert not batches


@needs_paddle_3
@pytest.mark.usefixtures("few_images_pay")
@pytest.mark.parametrize("options", [{"aug_eval": True, "flip_horizontal": True}, {}], ids=["flips", "plain"])
def test_what_exact_cannot_run_is_evaluated_as_before(scenes, batches, monkeypatch, capfd, options):
    class ReadsValues(segmentation.Pooling):
        def forward(self, image):
            return super().forward(image * (image.numpy().size > 0))

    model, dataset = ReadsValues(2), first(scenes, 16, monkeypatch)
    np.testing.assert_allclose(
        scores(model, dataset, 8, **options), scores(model, dataset, None, **options), atol=5e-5
    )
    assert batches == ([] if options else [0])
    assert ("in ReadsValues: " in capfd.readouterr().err) == (not options)


def test_large_images_are_padded_only_by_a_little():
    assert _similar_shapes.saving([(40, 50), (42, 48), (44, 50)]) > 0
    assert _similar_shapes.saving([(40, 50), (80, 30)]) < 0
    assert _similar_shapes.saving([(500, 375), (500, 374)]) < 0


@needs_paddle_3
@pytest.mark.usefixtures("few_images_pay")
def test_detection_gives_the_boxes_of_batch_size_one(tmp_path, batches, monkeypatch):
    detection.write_coco(tmp_path, 12, sizes=[(40, width) for width in range(36, 48)])
    reader = detection.reader({"Resize": {"target_size": [40, 64], "keep_ratio": True}}, 1)
    path = detection.write_project(tmp_path, EvalReader=reader)
    # `exact` does not look into this, and so takes the count for no side effect.
    eager_calls = queue.SimpleQueue()
    forward = detection.SmallBackbone.forward

    def counted(backbone, inputs):
        if paddle.in_dynamic_mode():
            eager_calls.put(1)
        return forward(backbone, inputs)

    monkeypatch.setattr(detection.SmallBackbone, "forward", counted)

    def boxes(**options):
        paddle.seed(0)
        with ab.patch(**options):
            trainer = detection.Trainer(detection.load(path), mode="eval")
            for weight in trainer.model.yolo_head.pred_cls.parameters():
                weight.set_value(paddle.randn(weight.shape))
            metric, found = trainer._metrics[0], []
            metric.log = lambda: found.extend(metric.results["bbox"])
            trainer.evaluate()
        assert "forward" not in vars(trainer.model.backbone)
        return np.array(sorted([box["image_id"], box["score"], *box["bbox"]] for box in found))

    alone = boxes()
    assert len(alone) > 100
    np.testing.assert_allclose(boxes(eval_batch_size=8), alone, atol=1e-3)
    assert sum(batches) >= 10
    assert eager_calls.qsize() <= 12 + 2
