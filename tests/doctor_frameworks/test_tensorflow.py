"""`tf.data` datasets, and the resize of the TensorFlow Object Detection API."""

import numpy as np

import anybatch as ab
from anybatch.geometry import resized_size
from tests.doctor.support import batches, faults, loaded, only
from tests.support import need

tf = need("tensorflow")


def stream(shapes):
    samples = [{"image": np.ones(shape, np.float32), "name": "a"} for shape in shapes]
    signature = {"image": tf.TensorSpec([None] * 3), "name": tf.TensorSpec([], tf.string)}
    return tf.data.Dataset.from_generator(lambda: iter(samples), output_signature=signature)


def test_a_resize_that_keeps_the_aspect_ratio():
    dataset = stream((*resized_size(size, short=600, long=1024), 3) for size in [(400, 500), (500, 333)])
    report = ab.doctor(dataset, batch_size=2)
    assert report.ok
    finding = only(report, "aspect")
    assert "always 600" in finding.message
    (batch,) = batches(finding.fix, dataset)
    assert batch["image"].shape == (2, 901, 750, 3)


def test_an_odd_element_is_left_out_in_the_graph():
    dataset = stream([(8 + at, 8, 1 if at == 2 else 3) for at in range(6)])
    report = ab.doctor(dataset, batch_size=2)
    assert faults(report) == [("channels", "image", (2,))]
    assert loaded(report.findings[0].fix, dataset, "image") == 5


def test_repeated_and_ragged_datasets():
    assert ab.doctor(tf.data.Dataset.range(3).repeat(), limit=10).stopped == "limit"
    report = ab.doctor(tf.data.Dataset.from_tensor_slices(tf.ragged.constant([[[1], [2, 3]], [[4]]])))
    assert (report.ok, report.read) == (True, 2)


def test_sparse_tensors_are_read_and_not_made_dense():
    def make(n):
        value = tf.where(n == 2, np.nan, 1.0)
        return {"x": tf.ones([3]), "tags": tf.SparseTensor([[0, 0]], [value], [n + 1, 2**40])}

    report = ab.doctor(tf.data.Dataset.range(4).map(make))
    assert faults(report) == [("nan", "tags", (2,))]
    tags = next(field for field in report.fields if field.path == "tags")
    assert (tags.type, tags.axes) == ("sparse float32", ((1, 4), (2**40, 2**40)))
