"""Keys under which `group_by_window` puts only samples of one shape together, as `mixing=0` asks.

A window's size and its padded shape are computed from its key alone. So the key has a hash of the sample's
lengths in its high bits, and in its low ones the number that these need: a static shape's position, or the rows.
If two shapes ever shared a hash, their batches would be padded like any others.
"""

from typing import Any

import tensorflow as tf

_LOW_BITS = 20
MOST_ROWS = 2**_LOW_BITS - 1


def make_key(lengths: Any, number: Any) -> Any:
    """One int64 from a vector of lengths and a number of at most `MOST_ROWS`."""
    hashed = tf.bitcast(tf.fingerprint(lengths[None]), tf.int64)[0]
    return hashed - number_in(hashed) + number


def number_in(key: Any) -> Any:
    return key % 2**_LOW_BITS
