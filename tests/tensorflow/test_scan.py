"""Choosing buckets reads samples. That loses none, and ends."""

import itertools

import numpy as np
import pytest

import anybatch as ab
from tests.support import need, run_python
from tests.tensorflow.streams import images, random_sizes, tf

_scan = need("anybatch.tensorflow._graph._scan")
batch = ab.tensorflow.batch
plain = tf.autograph.experimental.do_not_convert
SIGNATURE = {"id": tf.TensorSpec((), tf.int64), "wave": tf.TensorSpec([None], tf.float32)}
STATIC = {"max_shapes": 2, "real": "real"}


def clips(indices):
    return ({"id": index, "wave": np.ones(index % 7 + 5, np.float32)} for index in indices)


def generated(function):
    return tf.data.Dataset.from_generator(function, output_signature=SIGNATURE)


def ids(batches):
    return sorted(int(index) for one in batches for index in one["id"].numpy()[one.get("real", ...)])


@pytest.fixture(autouse=True)
def short_head(monkeypatch):
    monkeypatch.setattr(_scan, "HEAD", 16)


AROUND = {
    "bare": lambda source: source,
    "read ahead": lambda source: source.shuffle(5).prefetch(3),
    "captured": lambda source: tf.data.Dataset.range(1).flat_map(plain(lambda _: source)),
    "as a value": lambda source: tf.data.Dataset.from_tensor_slices([source]).interleave(plain(lambda x: x)),
}


@pytest.mark.parametrize("around", AROUND)
@pytest.mark.parametrize(("count", "options"), [(40, {"bucket": True}), (9, {"budget": 40}), (40, STATIC)])
def test_a_generator_that_can_be_read_once_gives_every_sample(around, count, options):
    once = clips(range(count))
    assert ids(batch(AROUND[around](generated(lambda: once)), 4, **options)) == list(range(count))


@pytest.mark.parametrize("options", [{"bucket": True}, STATIC])
def test_a_generator_is_called_once_for_each_pass(options):
    starts = itertools.count(0, 100)
    batches = batch(generated(lambda: clips(np.arange(20) + next(starts))), 4, **options)
    assert [ids(batches) for _ in range(3)] == [list(range(start, start + 20)) for start in (0, 100, 200)]


def test_a_generator_keeps_its_options_and_its_repetition():
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    batches = batch(generated(lambda: clips(range(9))).repeat().with_options(options), 4, bucket=True)
    assert batches.cardinality() == tf.data.INFINITE_CARDINALITY
    assert batches.options().experimental_distribute == options.experimental_distribute
    assert len(ids(batches.take(10))) == 40


def test_no_more_than_a_limit_is_kept(monkeypatch):
    monkeypatch.setattr(_scan, "_MOST_KEPT_BYTES", 200)
    read = []
    source = generated(lambda: clips(read.append(index) or index for index in range(40)))
    batches = batch(source, 4, bucket=True)
    assert len(read) < 16
    assert ids(batches) == read == list(range(40))
    with pytest.raises(ab.BatchError, match=r"(?s)only once.*sizes="):
        batch(source, 4, **STATIC)
    assert ids(batch(source, 4, sizes={"wave": [[11]]}, **STATIC)) == list(range(40))


def test_a_mapped_python_function_finds_the_random_state_as_it_was():
    def draw(sample):
        return {**sample, "drawn": tf.ensure_shape(tf.numpy_function(np.random.rand, [], tf.float64), ())}

    np.random.seed(0)
    batches = batch(images(random_sizes(6)).map(plain(draw)), 2, bucket=True)
    drawn = np.concatenate([one["drawn"] for one in batches])
    assert sorted(drawn) == sorted(np.random.RandomState(0).rand(6))


def odd(dataset):
    return dataset.filter(plain(lambda sample: sample["id"] % 2 == 1))


def test_a_dataset_that_repeats_is_refused_whatever_follows():
    source = images(random_sizes(6))
    for endless in (odd(source.repeat()), odd(source).concatenate(source.repeat().batch(1).unbatch())):
        with pytest.raises(ab.BatchError, match=r"(?s)repeats.*sizes="):
            batch(endless, 2, **STATIC)


def test_a_dataset_that_may_be_endless_is_read_for_a_limited_time(monkeypatch):
    monkeypatch.setattr(_scan, "_SECONDS_TO_END", 0.1)
    source = images(random_sizes(6))
    for endless in (
        generated(lambda: clips(itertools.count())),
        tf.data.Dataset.range(1).flat_map(plain(lambda _: source.repeat())),
        source.repeat().take_while(plain(lambda sample: sample["id"] >= 0)),
    ):
        with pytest.raises(ab.BatchError, match=r"(?s)may be endless.*sizes=.*assert_cardinality"):
            batch(endless, 2, **STATIC)


def test_a_dataset_that_surely_ends_is_read_however_long_that_takes(monkeypatch):
    monkeypatch.setattr(_scan, "_SECONDS_TO_END", 0)
    source = images(random_sizes(6))
    zipped = tf.data.Dataset.zip(odd(source), tf.data.Dataset.counter()).map(plain(lambda sample, _: sample))
    counted = generated(lambda: clips([1, 3, 5])).apply(tf.data.experimental.assert_cardinality(3))
    for finite in (odd(source), odd(source.repeat()).take(3), zipped, counted):
        assert ids(batch(finite, 2, **STATIC)) == [1, 3, 5]


def test_an_option_that_would_have_no_effect_is_refused():
    source = images(random_sizes(6)).map(
        plain(lambda sample: {**sample, "boxes": tf.ones((sample["id"], 4))})
    )
    with pytest.raises(ValueError, match="sizes would not be used"):
        batch(source, 2, layouts={"image": ab.Pad(axes=(0, 1), shapes=[(40, 40)])}, sizes={"image": [(9, 9)]})
    with pytest.raises(ValueError, match="sizes has nothing of that name"):
        batch(source, 2, bucket_by="boxes", sizes={"image": [(9, 9)]})
    with pytest.raises(ValueError, match="multiple_of rounds up the axes that vary"):
        batch(tf.data.Dataset.from_tensor_slices(np.ones((4, 5, 5))), 2, bucket=True, multiple_of=4)


class Reader:
    """Starts over for each pass, but has one position for all of them."""

    def __call__(self):
        self.position = 0
        while self.position < 100:
            self.position += 1
            yield from clips([self.position - 1])


@pytest.mark.parametrize("wrap", [generated, lambda reader: reader], ids=["graph", "python"])
def test_a_generator_that_starts_over_may_be_read_by_others_before_the_first_pass(wrap):
    source = wrap(Reader())
    batches = batch(source, 4, bucket=True)
    assert sum(1 for _ in (source() if callable(source) else source)) == 100
    assert ids(batches) == list(range(100))
    first, second = batch(source, 4, bucket=True), batch(source, 5, bucket=True)
    next(iter(second))
    assert ids(first) == ids(second) == list(range(100))


def test_a_first_pass_that_is_left_frees_a_cache_file_and_one_that_is_open_stays_whole(tmp_path):
    cached = generated(lambda: clips(range(200))).cache(str(tmp_path / "cache"))
    batches = batch(cached, 4, bucket=True)
    next(iter(batches))
    first, second = batch(cached, 4, bucket=True), batch(cached, 4, bucket=True)
    assert ids(first) == ids(second) == ids(batches) == list(range(200))

    batches = batch(generated(lambda: clips(range(200))), 4, bucket=True)
    first_pass = iter(batches)
    head = next(first_pass)
    assert ids(batches) == ids([head, *first_pass]) == list(range(200))


NEVER_READ = """
import itertools, time
from tests.tensorflow.test_scan import batch, clips, generated

slow = (time.sleep(0.02 * (index > 512)) or index for index in itertools.count())
batches = batch(generated(lambda: clips(slow)).prefetch(200), 4, bucket=True)
"""


def test_a_program_ends_though_the_kept_pass_is_reading_ahead():
    assert run_python(["-c", NEVER_READ], timeout=90, check=False).returncode == 0
