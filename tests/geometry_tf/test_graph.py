import numpy as np
import pytest

from anybatch import BatchError
from anybatch.geometry import Resize, from_coco, renormalize, resized_size, restore
from tests.geometry.scoring import average_precision, detections
from tests.support import need

tf = need("tensorflow")


def stream(samples, **shapes):
    """A dataset whose graph knows only the lengths given."""
    signature = {name: tf.TensorSpec(shape, samples[0][name].dtype) for name, shape in shapes.items()}
    return tf.data.Dataset.from_generator(lambda: samples, output_signature=signature)


def sample(height, width, count):
    random = np.random.default_rng(height)
    return {
        "image": random.integers(0, 256, (height, width, 3), np.uint8),
        "label": random.integers(0, 9, (height, width, 1), np.int32),
        "instances": random.random((count, height, width)) < 0.5,
        "boxes": random.random((count, 4), np.float32),
        "points": random.integers(0, 2, (count, 5, 3)).astype(np.float32),
        "polygon": random.random(2 * count, np.float32),
    }


SHAPES = {
    "image": (None, None, 3),
    "label": (None, None, 1),
    "instances": (None, None, None),
    "boxes": (None, 4),
    "points": (None, 5, 3),
    "polygon": (None,),
}
FIELDS = {"masks": ["label", "instances"], "boxes": "boxes", "keypoints": "points", "polygons": "polygon"}


def test_sizes_agree_with_tensorflow_on_thousands_of_images():
    drawn = np.random.default_rng(0).integers(30, 3000, (400_000, 2))
    ours = resized_size(drawn, short=600, long=1024)
    scale = np.minimum(600 / drawn.min(1), 1024 / drawn.max(1))
    hard = (np.rint(drawn * scale[:, None]) != ours).any(1)  # Where doubles would round the other way.
    assert hard.sum() > 10
    sizes = np.concatenate([drawn[:3000], drawn[hard]]).astype(np.int32)

    def real(size):
        target = tf.where(size[0] < size[1], [600, 1024], [1024, 600])
        no_images = tf.zeros([0, size[0], size[1], 1])
        return tf.shape(tf.image.resize(no_images, target, preserve_aspect_ratio=True))[1:3]

    def in_graph(size):
        out = Resize(short=600, long=1024, image="", channels="last")(tf.zeros([0, size[0], size[1], 1]))
        return tf.shape(out)[1:3]

    dataset = tf.data.Dataset.from_tensor_slices(sizes).map(lambda size: (real(size), in_graph(size)))
    expected, graph = dataset.batch(len(sizes)).get_single_element()
    np.testing.assert_array_equal(resized_size(sizes, short=600, long=1024), expected)
    np.testing.assert_array_equal(graph, expected)


@pytest.mark.parametrize(
    "options",
    [
        {"short": 30, "long": 50},
        {"pixels": 700, "normalized": True, "box_format": "cxcywh"},
        {"canvas": (40, 48), "fill": (1, 2, 3), "mask_fill": 255, "normalized": True, "box_format": "yxyx"},
    ],
)
def test_a_graph_eager_tensors_and_numpy_give_the_same_sample(options):
    samples = [sample(20, 33, 2), sample(61, 17, 0), sample(1, 90, 1)]
    options = {**options, "channels": "last"}
    resize = Resize(**options, **FIELDS, record="geometry")
    dataset = stream(samples, **SHAPES).map(resize)
    size = options.get("canvas", (None, None))
    assert dataset.element_spec["image"] == tf.TensorSpec((*size, 3), tf.uint8)
    assert dataset.element_spec["instances"] == tf.TensorSpec((None, *size), tf.bool)
    assert dataset.element_spec["geometry"] == tf.TensorSpec((12,), tf.int32)
    on_host = Resize(**options, **FIELDS, record="geometry", antialias=False)
    for given, graph in zip(samples, dataset, strict=True):
        eager = resize(tf.nest.map_structure(tf.constant, given))
        for name, expected in on_host(given).items():
            for result in graph[name], eager[name]:
                assert (result.shape, result.numpy().dtype) == (expected.shape, expected.dtype)
                np.testing.assert_allclose(
                    result.numpy() * 1.0, expected * 1.0, atol=1.0 * (name == "image") + 1e-6
                )


@pytest.mark.parametrize(
    ("shape", "channels", "expected"),
    [
        ((20, 30), None, (40, 60)),
        ((5, 20, 30, 3), None, (5, 40, 60, 3)),
        ((2, 5, 20, 30, 3), None, (2, 5, 40, 60, 3)),
        ((3, 20, 30), "first", (3, 40, 60)),
    ],
)
def test_video_and_other_layouts_keep_static_shapes_and_match_numpy(shape, channels, expected):
    array = np.random.default_rng(0).random(shape, np.float32)
    resize = Resize(short=40, image="", channels=channels)
    dataset = tf.data.Dataset.from_tensors(array).map(resize)
    assert dataset.element_spec.shape == expected
    np.testing.assert_allclose(dataset.get_single_element(), resize(array), atol=1e-5)


def test_tuple_elements_and_ragged_polygons():
    polygons = tf.ragged.constant([[1.0, 2, 3, 4, 5, 6], [7, 8]])
    resize = Resize(canvas=(80, 60), image="0", polygons="1", record="2")
    _, moved, record = next(iter(tf.data.Dataset.from_tensors((tf.zeros((20, 30, 3)), polygons)).map(resize)))
    assert moved.to_list() == [[2, 24, 6, 28, 10, 32], [14, 36]]
    ragged = tf.ragged.constant([[[2.0, 24, 6, 28]], []], ragged_rank=1)
    back = restore(tf.stack([record, record]), boxes=ragged, logits=tf.ones((2, 80, 60, 7)))
    assert [boxes.numpy().tolist() for boxes in back["boxes"]] == [[[1, 2, 3, 4]], []]
    assert [logits.shape for logits in back["logits"]] == [(20, 30, 7)] * 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image": np.zeros((0, 33, 3), np.uint8)}, "'image.*it has no pixels"),
        (
            {"label": np.zeros((20, 34, 1), np.int32)},
            r"'label.*does not match the image.*\[20\] \[34\] \[20\] \[33\]",
        ),
    ],
)
def test_a_faulty_sample_stops_the_graph_with_its_reason(change, message):
    dataset = stream([{**sample(20, 33, 1), **change}], **SHAPES)
    resize = Resize(short=30, masks="label" if "label" in change else None)
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        list(dataset.map(resize))


def test_what_a_graph_cannot_know_is_refused_while_tracing():
    samples = [sample(20, 33, 1)]
    with pytest.raises(BatchError, match="expand_animations=False"):
        stream(samples, image=None).map(Resize(short=30))
    with pytest.raises(BatchError, match="channel order is ambiguous"):
        stream(samples, image=(None, None, None)).map(Resize(short=30))
    with pytest.raises(BatchError, match="cannot run in a graph"):
        tf.function(restore, autograph=False)(tf.ones(12, tf.int32))


def test_an_iterator_can_be_checkpointed(tmp_path):
    dataset = tf.data.Dataset.range(5, 9).map(lambda n: {"image": tf.zeros((n, 10, 3))}).map(Resize(long=20))
    iterator = iter(dataset)
    next(iterator)
    path = tf.train.Checkpoint(iterator=iterator).save(tmp_path / "state")
    fresh = iter(dataset)
    tf.train.Checkpoint(iterator=fresh).restore(path)
    assert next(fresh)["image"].shape == (12, 20, 3)


def test_ground_truth_resized_batched_and_restored_scores_one(coco):
    folder, truth = coco
    samples = []
    for image_id, info in truth.imgs.items():
        size = info["height"], info["width"]
        arrays = from_coco(truth.imgToAnns[image_id], size=size, box_format="yxyx", normalized=True)
        samples.append(
            {"id": np.int64(image_id), "file": tf.constant(str(folder / info["file_name"])), **arrays}
        )

    def decode(sample):
        return {**sample, "image": tf.io.decode_jpeg(tf.io.read_file(sample["file"]), channels=3)}

    def onto_batch(batch):
        canvas = tf.shape(batch["image"])[1:3]
        return {**batch, **renormalize(batch["geometry"], canvas=canvas, boxes=batch["boxes"])}

    resize = Resize(
        short=600, long=1024, boxes="boxes", box_format="yxyx", normalized=True, record="geometry"
    )
    dataset = stream(samples, id=(), file=(), boxes=(None, 4), labels=(None,), iscrowd=(None,))
    results = []
    for batch in dataset.map(decode).map(resize).padded_batch(8).map(onto_batch):
        canvas = batch["image"].shape[1:3]
        boxes = restore(batch["geometry"], boxes=batch["boxes"], canvas=canvas, to_format="xywh")["boxes"]
        for image_id, found, labels in zip(batch["id"].numpy(), boxes.numpy(), batch["labels"].numpy()):
            results += detections(image_id, found[labels > 0], labels[labels > 0])
    expected = [item["bbox"] for image_id in truth.imgs for item in truth.imgToAnns[image_id]]
    np.testing.assert_allclose([result["bbox"] for result in results], expected, atol=1e-3)
    assert average_precision(truth, results) == pytest.approx(1, abs=1e-9)
