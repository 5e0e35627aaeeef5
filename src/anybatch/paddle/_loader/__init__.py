"""Paddle's DataLoader for samples of any shape, and a dataset that pads itself under Paddle's own loader.

Paddle's iterator hangs on an error in its thread or worker, and its queue cannot carry every batch. Our loader still
uses that iterator to run the thread and the workers, but gives it nothing that can fail:

    _data_loader   the public class: options, epochs and state
    _job           the ranks and the random generator that a plan follows
    _iterator      sends requests for batches, and turns the answers into batches or errors
    _workers       starts, watches and ends Paddle's thread and workers
    _fetch         answers a request there: it reads, collates, and captures any error

For a loader that a toolkit builds:

    _padded        the public `Padded`
    _stack         takes the place of Paddle's default collator there, to name the field in an error
"""

from anybatch.paddle._loader._data_loader import DataLoader
from anybatch.paddle._loader._padded import Padded

__all__ = ["DataLoader", "Padded"]
