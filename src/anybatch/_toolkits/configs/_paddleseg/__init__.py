"""The doctor for a PaddleSeg config. Each dataset is read twice: its files, and its samples after the transforms.

The files show what the transforms would hide or blur: a crop pads labels with 255, so afterwards a mask of 0 and 1
may hold only 0 and 255. The samples show what the loader has to stack, and what the loss is given.

    _split      the steps for one dataset        _labels     the classes in the labels
    _dataset    builds it from the config        _sizes      images of different sizes
"""

from anybatch._toolkits.configs._paddleseg._dataset import SPLITS
from anybatch._toolkits.configs._paddleseg._split import split_jobs

__all__ = ["SPLITS", "split_jobs"]
