"""`fit`, `evaluate` and `predict` on our datasets. This is also the file that runs on Keras 2."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import anybatch as ab
from anybatch.tensorflow import exact
from benchmarks.exact_tensorflow_models import padded
from tests.tensorflow_exact.checks import arrays, assert_close

IMAGES = arrays((6, 9, 3), (11, 5, 3), (7, 7, 3), (4, 12, 3), (8, 6, 3))
MASKS = [image.argmax(-1).astype("int32") for image in IMAGES]
LABELS = [np.int32(label) for label in (0, 2, 1, 1, 0)]
PIXELS = list(zip(IMAGES, MASKS))
LAYOUTS = {"0": ab.Pad(fill=np.nan, axes=(0, 1)), "1": ab.Pad(fill=255)}


def batches(samples, size=3, layouts=LAYOUTS, **options):
    return ab.tensorflow.batch(samples, size, layouts=layouts, with_sizes=True, **options)


def one_by_one(samples, layouts=LAYOUTS):
    return ab.tensorflow.batch(samples, 1, layouts=layouts)


def twins(build, **options):
    """Two equal models, both compiled."""
    models = []
    for _ in range(2):
        keras.utils.set_random_seed(0)
        models.append(build())
        models[-1].compile(keras.optimizers.SGD(0.1), **{name: make() for name, make in options.items()})
    return models


def segmenter():
    first = layers.Conv2D(
        4, 3, padding="same", bias_initializer="ones", kernel_regularizer="l2", activity_regularizer="l1"
    )
    last = layers.Conv2D(3, 3, padding="same", activation="softmax")
    return keras.Sequential([keras.Input((None, None, 3)), first, last])


def segmenters(jit_compile=False):
    return twins(
        segmenter,
        loss=lambda: "sparse_categorical_crossentropy",
        metrics=lambda: ["accuracy", keras.metrics.MeanIoU(3, sparse_y_pred=False, name="iou")],
        jit_compile=lambda: jit_compile,
    )


def classifier(*middle):
    stack = [layers.Conv2D(4, 3, padding="same"), *middle, layers.GlobalAveragePooling2D(), layers.Dense(3)]
    return keras.Sequential([keras.Input((None, None, 3)), *stack])


def assert_evaluates_alike(model, twin, ours, theirs):
    expected = twin.evaluate(theirs, verbose=0, return_dict=True)
    assert exact(model).evaluate(ours, verbose=0, return_dict=True) == pytest.approx(expected, rel=1e-5)


def step_on_the_mean_loss(model, samples):
    with tf.GradientTape() as tape:
        losses = [
            model.compute_loss(x[None], tf.constant(y[None]), model(x[None], training=True))
            for x, y in samples
        ]
        loss = tf.reduce_mean(losses)
    model.optimizer.apply_gradients(
        zip(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    )
    return loss


def test_evaluate_gives_the_loss_and_metrics_of_batch_size_one_for_padded_targets():
    assert_evaluates_alike(*segmenters(), batches(PIXELS), one_by_one(PIXELS))


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_step_of_fit_follows_the_mean_of_the_samples_losses_and_not_the_filler_rows(jit_compile):
    model, twin = segmenters(jit_compile)
    dataset = batches(PIXELS, 8, max_shapes=1)
    assert dataset.element_spec[0][0].shape[0] > len(PIXELS)
    history = exact(model).fit(dataset, verbose=0, shuffle=False).history
    twin.reset_metrics()
    for x, y in PIXELS:
        logs = twin.compute_metrics(x[None], tf.constant(y[None]), twin(x[None]), None)
    assert_close(history["accuracy"], [logs["accuracy"]])
    assert_close(history["loss"], [step_on_the_mean_loss(twin, PIXELS)])
    for ours, theirs in zip(model.weights, twin.weights):
        assert_close(ours, theirs)


def test_masks_weights_and_several_outputs_count_as_at_batch_size_one():
    def build():
        tokens = keras.Input((None,), dtype="int32", name="tokens")
        x = layers.Embedding(9, 4, mask_zero=True)(tokens)
        outputs = {
            "tags": layers.Dense(3, name="tags")(x),
            "topic": layers.GlobalAveragePooling1D(name="topic")(x),
        }
        return keras.Model({"tokens": tokens}, outputs)

    def losses():
        return {"tags": keras.losses.SparseCategoricalCrossentropy(from_logits=True), "topic": "mse"}

    samples = []
    for tokens in ([3, 0, 4, 1], [5, 2], [1, 1, 0, 0, 7, 8]):
        tokens = np.array(tokens, "int32")
        targets = {"tags": tokens % 3, "topic": np.ones(4, "float32")}
        samples.append(
            ({"tokens": tokens}, targets, {"tags": tokens / np.float32(4), "topic": np.float32(0.5)})
        )
    layouts = {"0.tokens": ab.Pad(fill=1), "1.tags": ab.Pad(fill=-100), "2.tags": ab.Pad(fill=9)}
    models = twins(build, loss=losses, weighted_metrics=lambda: {"tags": ["accuracy"]})
    assert_evaluates_alike(*models, batches(samples, 2, layouts), one_by_one(samples, layouts))


def test_a_loss_that_sums_over_the_batch_axis_is_each_samples_own_in_training():
    def dice(truth, predicted):
        truth = tf.one_hot(tf.cast(truth, tf.int32), 3)
        overlap = tf.reduce_sum(truth * predicted, (0, 1, 2))
        return 1 - tf.reduce_mean(2 * overlap / tf.reduce_sum(truth + predicted, (0, 1, 2)))

    model, twin = twins(segmenter, loss=lambda: dice, run_eagerly=lambda: True)
    (element,) = batches(PIXELS, 5)
    assert_close(exact(model).train_on_batch(*element), step_on_the_mean_loss(twin, PIXELS))


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_batch_norm_takes_its_statistics_over_the_real_elements_and_moves_them_once(mode):
    model, reference = layers.BatchNormalization(momentum=0.5), layers.BatchNormalization(momentum=0.5)
    model.build((None, None, None, 3))
    batch, sizes = padded([*IMAGES, IMAGES[0]])
    sizes[-1] = 0
    pixels = tf.constant(np.concatenate([image.reshape(-1, 3) for image in IMAGES])[None, None])

    def gradients(norm, x, *sizes):
        with tf.GradientTape() as tape:
            tape.watch(x)
            output = norm(x, *sizes, training=True)
            loss = tf.reduce_sum(tf.sin(output))
        return output, *tape.gradient(loss, [x, *norm.trainable_weights])

    def real(batch):
        parts = [row[:height, :width].reshape(-1, 3) for row, (height, width, _) in zip(batch.numpy(), sizes)]
        return np.concatenate(parts)[None, None]

    run = gradients if mode == "eager" else tf.function(gradients)
    output, of_input, *of_weights = run(exact(model), batch, tf.constant(sizes))
    for ours, theirs in zip([real(output), real(of_input), *of_weights], gradients(reference, pixels)):
        assert_close(ours, theirs)
    assert_close(model.moving_mean, reference.moving_mean)
    assert_close(model.moving_variance, reference.moving_variance)

    run(exact(model), batch, tf.zeros_like(sizes))
    assert_close(model.moving_variance, reference.moving_variance)


def test_layer_norm_of_constant_length_is_not_taken_for_a_batch_statistic():
    """Keras 2 computes it with a fused BatchNorm whose first axis has the length 1."""
    model = keras.Sequential([layers.Reshape((2, 2)), layers.LayerNormalization()])
    model = classifier(layers.Lambda(lambda x: x[:, :1, :1]), model, layers.Reshape((1, 1, 4)))
    outputs = exact(model, strict=True)(*padded(IMAGES), training=True)
    assert_close(outputs, np.concatenate([model(image[None]) for image in IMAGES]))


def test_predict_gives_a_row_for_each_real_sample():
    model = classifier()
    predicted = exact(model).predict(batches(PIXELS, 2, max_shapes=2), verbose=0)
    expected = np.concatenate([model(image[None]) for image in IMAGES])
    assert_close(predicted[predicted[:, 0].argsort()], expected[expected[:, 0].argsort()])


def test_predict_gives_outputs_of_different_shapes_as_a_ragged_tensor():
    model = segmenter()
    dataset = batches(IMAGES, 2, {"": LAYOUTS["0"]})
    predicted = exact(model).predict(dataset, verbose=0)
    assert predicted.shape.as_list() == [5, None, None, 3]
    for own, image in zip(predicted, IMAGES):
        assert_close(own.to_tensor(), model(image[None])[0])
    assert_close(exact(model).predict_on_batch(*next(iter(dataset)))[1].to_tensor(), predicted[1].to_tensor())


def test_what_callbacks_and_checkpoints_save_is_the_model(tmp_path):
    model, twin = twins(classifier, loss=lambda: keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    fast, dataset = exact(model), batches(list(zip(IMAGES, LABELS)), layouts={"0": LAYOUTS["0"]})
    callbacks = [
        keras.callbacks.ModelCheckpoint(str(tmp_path / "a.weights.h5"), save_weights_only=True),
        keras.callbacks.LearningRateScheduler(lambda epoch: 0.5),
        keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: setattr(fast, "stop_training", True)),
    ]
    history = fast.fit(
        dataset, epochs=3, validation_data=dataset, callbacks=callbacks, verbose=0, shuffle=False
    )
    assert len(history.history["val_loss"]) == 1
    assert float(model.optimizer.learning_rate.numpy()) == 0.5

    twin.optimizer.build(twin.trainable_weights)
    twin.load_weights(str(tmp_path / "a.weights.h5"))
    fast.save(str(tmp_path / "a.keras"))
    restored, through_wrapper = classifier(), classifier()
    path = tf.train.Checkpoint(model=fast).write(str(tmp_path / "a"))
    tf.train.Checkpoint(model=restored).read(path).expect_partial()
    tf.train.Checkpoint(model=exact(through_wrapper)).read(path).expect_partial()
    for other in (twin, keras.models.load_model(str(tmp_path / "a.keras")), restored, through_wrapper):
        for ours, theirs in zip(other.get_weights(), model.get_weights(), strict=True):
            assert np.array_equal(ours, theirs)


def test_a_call_leaves_the_mean_of_the_added_losses_and_the_mask():
    model = segmenter()
    fast = exact(model)
    for _ in range(2):
        fast(*padded(IMAGES))
    found = tf.add_n(fast.losses)
    expected = []
    for image in IMAGES:
        model(image[None])
        expected.append(tf.add_n(model.losses))
    assert_close(found, np.mean(expected))

    embedded = exact(layers.Embedding(4, 2, mask_zero=True))(tf.constant([[1, 0, 2], [3, 3, 3]]), [[3], [1]])
    assert embedded._keras_mask.numpy().tolist() == [[True, False, True], [True, False, False]]
    with pytest.raises(ab.BatchError, match="carries a Keras mask"):
        exact(layers.Dense(2))(embedded, [[3, 2], [1, 2]])


def test_what_fit_cannot_do_is_refused():
    class OwnStep(keras.Sequential):
        def train_step(self, data):
            return {}

    model, _ = segmenters()
    with pytest.raises(ab.BatchError, match="with_sizes=True"):
        exact(model).evaluate(one_by_one(PIXELS), verbose=0)
    with pytest.raises(ab.BatchError, match="class_weight"):
        exact(model).fit(batches(PIXELS), class_weight={0: 1.0})
    with pytest.raises(ab.BatchError, match="OwnStep has its own train_step"):
        exact(OwnStep([layers.Dense(1)])).fit(batches(PIXELS))


def test_batch_norm_under_a_keras_mask_counts_the_real_elements_that_are_not_masked():
    def build():
        return keras.Sequential(
            [layers.Embedding(9, 4, mask_zero=True), layers.BatchNormalization(momentum=0.5)]
        )

    model, twin = twins(build)
    model.build((None, None))
    twin.build((None, None))
    twin.set_weights(model.get_weights())
    outputs = exact(model)(tf.constant([[3, 0, 4], [5, 2, 8]]), [[3], [2]], training=True)
    assert_close(outputs[1, :2], twin(tf.constant([[3, 0, 4, 5, 2]]), training=True)[0, 3:])
    assert_close(model.layers[1].moving_mean, twin.layers[1].moving_mean)


def regressor(*stack):
    return keras.Sequential([keras.Input((None, 3)), *stack, layers.GlobalAveragePooling1D()])


SERIES = [(frames, np.ones(1, "float32")) for frames in arrays((5, 3), (1, 3), (7, 3))]
FRAMES = {"0": ab.Pad(fill=np.nan)}


@pytest.mark.parametrize("method", ["fit", "evaluate", "predict"])
def test_a_sample_that_the_model_rejects_raises_though_xla_drops_assertions(method):
    model = regressor(layers.Conv1D(1, 3))
    model.compile("sgd", "mse", jit_compile=True)
    options = {"shuffle": False} if method == "fit" else {}
    with pytest.raises(tf.errors.InvalidArgumentError, match="jit_compile=False"):
        getattr(exact(model), method)(batches(SERIES, 3, FRAMES), verbose=0, **options)
    assert np.isfinite(model.get_weights()[0]).all()


def test_compiling_again_renews_the_traces_and_leaves_the_metrics_that_keras_leaves():
    model = regressor(layers.Dense(1), layers.Rescaling(1.0))
    fast, dataset = exact(model), batches(SERIES, 3, FRAMES)
    fast.compile("sgd", "mse", metrics=["mae"])
    before = fast.predict_on_batch(*next(iter(dataset)))
    model.layers[1].scale = 2.0
    fast.compile("sgd", "mse")
    assert_close(fast.predict_on_batch(*next(iter(dataset))), 2 * before)
    assert_evaluates_alike(model, model, dataset, one_by_one(SERIES, FRAMES))


@pytest.mark.parametrize("on_wrapper", [False, True])
def test_an_optimizer_that_is_assigned_after_compile_is_the_one_that_steps_and_is_scheduled(on_wrapper):
    model = regressor(layers.Dense(1))
    fast, optimizer = exact(model), keras.optimizers.SGD(0.1)
    fast.compile("adam", "mse")
    (fast if on_wrapper else model).optimizer = optimizer
    schedule = keras.callbacks.LearningRateScheduler(lambda epoch: 0.5)
    fast.fit(batches(SERIES, 3, FRAMES), callbacks=[schedule], verbose=0, shuffle=False)
    assert (optimizer.iterations.numpy(), optimizer.learning_rate.numpy()) == (1, 0.5)
