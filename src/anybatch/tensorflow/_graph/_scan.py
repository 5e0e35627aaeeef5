"""Reading the shapes of a `tf.data` pipeline's samples, within a bound and without losing any.

Most pipelines start anew for each iterator, so they are simply read. A Python generator may not: it can be
an open reader, or count its own epochs. Its samples are therefore kept, and the pass that was begun for
their shapes becomes the first pass of the result:

    scan          s0 s1 ... s511                   from one iterator, which stays open
    first pass    s0 s1 ... s511 s512 ... end      the kept samples, then the rest of that iterator
    later ones    the pipeline as it was given

If anything else reads the generator in between, it must be one that starts over, and it may have a single
position for all of its readers. The kept pass is then given up.
"""

import atexit
import time
import weakref
from collections import deque
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from anybatch._core import Array, BatchError, preserved_random_state
from anybatch._sizes import progress_bar
from anybatch.tensorflow._graph._flat_samples import FlatSample, FlatSamples
from anybatch.tensorflow._graph._pipeline import (
    Finiteness,
    end_iterator,
    finiteness,
    generator_passes,
    reads_generator,
)
from anybatch.tensorflow._tf_data import without_autograph

HEAD = 512
"""Samples read to choose buckets whose batches are padded only to their largest sample."""
_LONGEST_SCAN = 10_000_000
_SECONDS_TO_END = 15.0
"""How long a pipeline is read if it may have no end."""
_MOST_KEPT_BYTES = 1_000_000_000


def scan_shapes(samples: FlatSamples, *, whole: bool) -> tuple[Array | None, bool]:
    """The shape vectors of the first samples or of all, and whether those were all. None if there are none."""
    dataset = samples.dataset
    count = int(dataset.cardinality())
    limit = HEAD
    may_be_endless = False
    if whole:
        extent = finiteness(dataset)
        if extent is Finiteness.INFINITE or count > _LONGEST_SCAN:
            raise _too_long()
        limit = _LONGEST_SCAN + 1
        may_be_endless = extent is Finiteness.UNKNOWN

    kept = None
    if reads_generator(dataset):
        kept = _KeptPass(dataset)
        chunks = kept.read(limit)
    else:
        chunks = _read_anew(dataset, limit)

    deadline = time.monotonic() + _SECONDS_TO_END
    vectors = []
    samples_read = 0
    total = count if whole and count > 0 else None
    with progress_bar(total, "Finding sizes") as bar:
        for chunk in chunks:
            vectors.append(chunk)
            samples_read += len(chunk)
            bar.update(len(chunk))
            if may_be_endless and time.monotonic() > deadline:
                raise _may_be_endless(samples_read)

    has_ended = samples_read < limit if kept is None else kept.ended
    if whole and not has_ended:
        if samples_read == limit:
            raise _too_long()
        raise _too_large_to_keep()
    if kept is not None:
        samples.read_from(kept.dataset())
    if not vectors:
        return None, has_ended
    return np.concatenate(vectors), has_ended


def _read_anew(dataset: tf.data.Dataset, limit: int) -> Iterator[Array]:
    vectors = dataset.map(without_autograph(lambda vector, *_: vector)).take(limit)
    # The pipeline may call Python functions that draw random numbers.
    with preserved_random_state():
        yield from vectors.batch(HEAD // 4).as_numpy_iterator()


class _KeptPass:
    """A pass whose first samples are read early, and still given in their turn."""

    def __init__(self, source: tf.data.Dataset) -> None:
        self._passes_before = generator_passes(source)
        self._close_other_passes()
        self.ended: bool = False
        self._source = source
        self._iterator = iter(source)
        self._samples: deque[FlatSample] = deque()
        self._unclaimed = [True]
        _kept_passes.add(self)

    def read(self, limit: int) -> Iterator[Array]:
        """The shape vector of each sample, until there are enough or they take too much memory."""
        size = 0
        while len(self._samples) < limit and size <= _MOST_KEPT_BYTES:
            sample = next(self._iterator, None)
            if sample is None:
                self.ended = True
                return
            self._samples.append(sample)
            size += sum(map(_bytes_of, sample))
            yield sample[0].numpy()[None]

    def dataset(self) -> tf.data.Dataset:
        """The source, except that its next pass begins with the kept samples."""
        source = self._source
        first_pass = tf.data.Dataset.from_generator(self._kept_samples, output_signature=source.element_spec)
        if not self.ended:
            rest = tf.data.Dataset.counter().map(
                without_autograph(lambda _: self._iterator.get_next_as_optional())
            )
            rest = rest.take_while(without_autograph(lambda sample: sample.has_value()))
            first_pass = first_pass.concatenate(
                rest.map(without_autograph(lambda sample: sample.get_value()))
            )

        def choose_pass(is_first: tf.Tensor) -> tf.data.Dataset:
            return tf.cond(is_first, lambda: first_pass, lambda: source)

        passes = tf.data.Dataset.from_generator(self._one_pass, output_signature=tf.TensorSpec((), tf.bool))
        dataset = passes.flat_map(without_autograph(choose_pass)).with_options(source.options())
        count = int(source.cardinality())
        if count == tf.data.UNKNOWN_CARDINALITY:
            return dataset
        return dataset.apply(tf.data.experimental.assert_cardinality(count))

    def close(self) -> None:
        self._samples.clear()
        if self in _kept_passes:
            _kept_passes.discard(self)
            end_iterator(self._iterator, self._source)

    def _one_pass(self) -> Iterator[bool]:
        """Yields whether this is the kept pass. It is resumed or closed when the pass ends or is left."""
        is_kept = self._claim()
        if is_kept and not self.ended and self._has_started_over():
            self.close()
            is_kept = False
        if not is_kept:
            self._close_other_passes()
        try:
            yield is_kept
        finally:
            if is_kept:
                self.close()

    def _close_other_passes(self) -> None:
        """This is about to start its generators over, so passes that others have kept of them are void."""
        for other in list(_kept_passes):
            shares_generator = self._passes_before.keys() & other._passes_before.keys()
            if shares_generator and not other.ended and other._claim():
                other.close()

    def _has_started_over(self) -> bool:
        now = generator_passes(self._source)
        return any(now[generator] > before + 1 for generator, before in self._passes_before.items())

    def _claim(self) -> bool:
        """True for the first caller only. `list.pop` is atomic, so this holds across threads."""
        try:
            return self._unclaimed.pop()
        except IndexError:
            return False

    def _kept_samples(self) -> Iterator[FlatSample]:
        while self._samples:
            yield self._samples.popleft()


_kept_passes: weakref.WeakSet[_KeptPass] = weakref.WeakSet()


@atexit.register
def _close_kept_passes() -> None:
    """A thread of theirs that is still in Python when the interpreter ends would keep it from ending."""
    for kept in list(_kept_passes):
        kept.close()


def _bytes_of(tensor: tf.Tensor) -> int:
    if tensor.dtype == tf.string:
        return int(tf.reduce_sum(tf.strings.length(tensor)))
    return int(tensor.shape.num_elements() * tensor.dtype.size)


_GIVE_SIZES = "  sizes=...  # by field, the shapes of all samples or of the largest ones"


def _too_long() -> BatchError:
    return BatchError(
        f"max_shapes reads the size of every sample, and this dataset repeats or has over {_LONGEST_SCAN:,}. "
        f"Batch before repeat(), or give the sizes:\n{_GIVE_SIZES}"
    )


def _may_be_endless(read: int) -> BatchError:
    return BatchError(
        f"max_shapes reads the size of every sample, and this dataset may be endless: it has given {read:,} "
        f"in {_SECONDS_TO_END:g} s. Give the sizes, or say how many samples there are:\n{_GIVE_SIZES}\n"
        "  dataset.apply(tf.data.experimental.assert_cardinality(count))"
    )


def _too_large_to_keep() -> BatchError:
    return BatchError(
        "max_shapes reads the size of every sample. A generator may give its samples only once, so they are "
        f"kept until the first pass, and these take over {_MOST_KEPT_BYTES / 1e9:g} GB. Give the sizes:\n"
        f"{_GIVE_SIZES}"
    )
