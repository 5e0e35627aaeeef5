import re
import runpy

import pytest

import anybatch as ab
from tests.support import ROOT, need

keras = need("keras")
COCO = need("pycocotools.coco").COCO
EXAMPLE = runpy.run_path(str(ROOT / "examples" / "train_keras_detector.py"))

# The second is Keras 2's, once it is seeded.
pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning:keras", "ignore:non-integer arguments to randrange:DeprecationWarning"
)


def test_a_keras_detector_trains_on_batches(coco, capsys):
    folder, _ = coco
    options = "--batch-size=2 --epochs=2 --steps=5 --eval-batch-size=2 --eval-batches=1"
    EXAMPLE["main"]([str(folder), str(folder.parent / "instances.json"), *options.split()])
    output = capsys.readouterr().out
    first, last = map(float, re.findall(r"loss: (\S+)", output))
    assert last < first
    assert "Average Precision" in output


def as_truth(results, images):
    truth = COCO()
    objects = [
        {**found, "id": at, "iscrowd": 0, "area": found["bbox"][2] * found["bbox"][3]}
        for at, found in enumerate(results, 1)
    ]
    categories = [{"id": label} for label in {found["category_id"] for found in results}]
    truth.dataset = {"info": {}, "images": list(images), "annotations": objects, "categories": categories}
    truth.createIndex()
    return truth


def test_batched_evaluation_gives_the_ap_of_batch_size_one_where_plain_padding_does_not(coco):
    folder, labelled = coco
    dataset = EXAMPLE["samples"](folder, labelled).take(12).cache()
    keras.utils.set_random_seed(0)
    # Its statistics are those of the whole canvas, so padding reaches every cell.
    model = keras.Sequential([EXAMPLE["small_detector"](2), keras.layers.GroupNormalization(groups=-1)])

    def plain(images, sizes):
        return model(images)

    alone = EXAMPLE["detect"](plain, EXAMPLE["evaluation_batches"](dataset, 1))
    # The model's own detections at batch size 1 serve as labels, so no training is needed for a high AP.
    truth = as_truth(alone, labelled.imgs.values())
    expected = EXAMPLE["average_precision"](alone, truth)
    batches = list(ab.tensorflow.batch(dataset, 4, layouts=EXAMPLE["LAYOUTS"], with_sizes=True))
    exact = EXAMPLE["detect"](EXAMPLE["exact_predictor"](model), batches)
    assert EXAMPLE["average_precision"](exact, truth) == pytest.approx(expected, abs=1e-6)
    assert EXAMPLE["average_precision"](EXAMPLE["detect"](plain, batches), truth) < expected - 0.1
