import numpy as np
import pytest

import anybatch as ab
from tests.support import need
from tests.tensorflow.keras_cases import CASES, check_same_as_one_batch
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
    if not hasattr(keras.utils, "PyDataset"):
        pytest.skip("Keras 2 has no PyDataset")

    class Collated(keras.utils.PyDataset):
        def __len__(self):
            return 4

        def __getitem__(self, at):
            return ab.collate(SAMPLES[2 * at : 2 * at + 2])

    with pytest.raises(Exception, match="shape"):
        brightest().fit(Collated(), shuffle=False, verbose=0)


def test_fit_evaluate_and_predict_see_every_sample_in_every_epoch():
    dataset, model, steps = ab.tensorflow.batch(stream(SAMPLES), 2, bucket_by="0"), brightest(), []
    assert sorted(model.predict(dataset, verbose=0).ravel()) == [3 * at for at in range(7)]
    before = model.evaluate(dataset, verbose=0)
    assert before[1] == pytest.approx(6)
    count = keras.callbacks.LambdaCallback(on_train_batch_end=lambda step, logs: steps.append(step))
    model.fit(dataset, epochs=3, shuffle=False, callbacks=[count], verbose=0)
    assert steps == [*range(len(list(dataset)))] * 3
    assert model.evaluate(dataset, verbose=0)[1] < 1


@pytest.mark.parametrize(
    ("case", "source"), list(zip(CASES, [list, stream, list, stream])), ids=[case.__name__ for case in CASES]
)
def test_static_shapes_change_no_loss_metric_or_prediction(case, source):
    model, samples = case(keras)
    # Tracing takes seconds, so only one case does.
    model.run_eagerly = case is not CASES[0]
    batches = ab.tensorflow.batch(source(samples), 4, max_shapes=4, real="real")
    check_same_as_one_batch(model, samples, batches)


def test_the_flag_on_filler_rows_that_were_asked_for_is_keras_sample_weight():
    dataset = ab.tensorflow.batch(SAMPLES, 4, max_shapes=1, real="real", fillers=True)
    model = brightest()
    model.run_eagerly = True
    model.layers[0].kernel.assign(np.zeros((1, 1, 3, 1)))
    assert model.evaluate(dataset, verbose=0)[1] == pytest.approx(3)


def test_each_epoch_of_fit_trains_on_every_sample_once_in_a_new_order():
    sizes = np.random.default_rng(0).integers(6, 17, (30, 2))
    samples = [(np.ones((*size, 3), np.float32), np.float32(at)) for at, size in enumerate(sizes)]
    model, epochs = brightest(), []

    def loss(labels, outputs):
        epochs[-1].extend(labels.numpy().ravel().tolist())
        return keras.losses.mean_squared_error(labels, outputs)

    model.compile(keras.optimizers.SGD(0.0), loss, run_eagerly=True)
    begin = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, logs: epochs.append([]))
    dataset = ab.tensorflow.batch(samples, shuffle=True, budget=700)
    model.fit(dataset, epochs=4, shuffle=False, callbacks=[begin], verbose=0)
    assert [sorted(seen) for seen in epochs] == [[*range(30)]] * 4
    assert len({tuple(seen) for seen in epochs}) == 4
