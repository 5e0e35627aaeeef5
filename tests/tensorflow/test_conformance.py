import anybatch as ab
from tests.conformance import Conformance
from tests.tensorflow.streams import stream, tf


class TensorFlow(Conformance):
    framework = "tensorflow"
    workers = (0,)
    errors = (ab.BatchError, tf.errors.InvalidArgumentError)

    def strings(self, kept):
        return [text.decode() for text in kept.numpy()]


class TestGraph(TensorFlow):
    def batches(self, samples, *, batch_size, workers, **options):
        return ab.tensorflow.batch(stream(samples), batch_size, **options)


class TestPythonDataset(TensorFlow):
    workers = (0, 2)
    slow_workers = True

    def batches(self, samples, *, batch_size, workers, **options):
        return ab.tensorflow.batch(samples, batch_size, num_workers=workers, **options)


class TestEagerTensors(TensorFlow):
    errors = (ab.BatchError,)

    def array(self, values):
        return tf.constant(values)

    def strings(self, kept):
        return kept

    def batches(self, samples, *, batch_size, workers, **options):
        collate = ab.Collate(framework="tensorflow", **options)
        return [collate(samples[at : at + batch_size]) for at in range(0, len(samples), batch_size)]
