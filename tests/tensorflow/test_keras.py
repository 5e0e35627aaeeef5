import numpy as np
import pytest

import anybatch as ab
from tests.support import need
from tests.tensorflow.streams import stream

keras = need("keras")

# The first two batches agree on their shape, which is all that Keras looks at.
SIZES = [(8, 8)] * 4 + [(9, 12), (12, 9), (16, 16)]
SAMPLES = [(np.full((*size, 3), at, np.float32), np.float32(at)) for at, size in enumerate(SIZES)]


def brightest():
    """A model whose output is the largest pixel, times one weight that starts at 3."""
    layers = [
        keras.Input((None, None, 3)),
        keras.layers.Conv2D(1, 1, use_bias=False, kernel_initializer="ones"),
        keras.layers.GlobalMaxPooling2D(),
    ]
    model = keras.Sequential(layers)
    model.compile(keras.optimizers.SGD(0.005), "mse", weighted_metrics=["mae"])
    return model


def test_keras_fixes_a_pydatasets_shape_from_its_first_two_batches():
    class Collated(keras.utils.PyDataset):
        def __len__(self):
            return 4

        def __getitem__(self, at):
            return ab.collate(SAMPLES[2 * at : 2 * at + 2])

    with pytest.raises(Exception, match="shape"):
        brightest().fit(Collated(), shuffle=False, verbose=0)


@pytest.mark.parametrize(
    ("source", "options"),
    [(stream, {"bucket_by": "0"}), (list, {}), (list, {"budget": 300, "shuffle": True})],
    ids=["graph", "python", "python under a budget"],
)
def test_fit_evaluate_and_predict_see_every_sample_in_every_epoch(source, options):
    dataset, model, steps = ab.tensorflow.batch(source(SAMPLES), 2, **options), brightest(), []
    assert sorted(model.predict(dataset, verbose=0).ravel()) == [3 * at for at in range(7)]
    before = model.evaluate(dataset, verbose=0)
    assert before[1] == pytest.approx(6)
    count = keras.callbacks.LambdaCallback(on_train_batch_end=lambda step, logs: steps.append(step))
    model.fit(dataset, epochs=3, shuffle=False, callbacks=[count], verbose=0)
    assert steps == [*range(len(list(dataset)))] * 3
    assert model.evaluate(dataset, verbose=0)[1] < 1


def test_the_flag_on_filler_rows_is_keras_sample_weight():
    dataset = ab.tensorflow.batch(stream(SAMPLES), 4, max_shapes=1, real="real")
    model = brightest()
    model.layers[0].kernel.assign(np.zeros((1, 1, 3, 1)))
    assert model.evaluate(dataset, verbose=0)[1] == pytest.approx(3)


@pytest.mark.parametrize(
    "options", [{"batch_size": 4, "bucket": True}, {"budget": 700}], ids=["count", "budget"]
)
def test_each_epoch_of_fit_trains_on_every_sample_once_in_a_new_order(options):
    sizes = np.random.default_rng(0).integers(6, 17, (30, 2))
    samples = [(np.ones((*size, 3), np.float32), np.float32(at)) for at, size in enumerate(sizes)]
    model, epochs = brightest(), []

    def loss(labels, outputs):
        need("tensorflow").numpy_function(lambda seen: epochs[-1].extend(seen.ravel().tolist()), [labels], [])
        return keras.losses.mean_squared_error(labels, outputs)

    model.compile(keras.optimizers.SGD(0.0), loss, jit_compile=False)
    begin = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, logs: epochs.append([]))
    dataset = ab.tensorflow.batch(samples, shuffle=True, **options)
    model.fit(dataset, epochs=4, shuffle=False, callbacks=[begin], verbose=0)
    assert [sorted(seen) for seen in epochs] == [[*range(30)]] * 4
    assert len({tuple(seen) for seen in epochs}) == 4
