"""PaddleSeg under `anybatch run`: padded training batches, and evaluation above batch size 1.

_install      wraps `train`, `evaluate` and `predict`, which tell us the model and the dataset
_padding      the collator, with fills from the config's transforms
_multiple     finds the multiple to which the model needs its sides rounded
_evaluation   `--eval-batch-size`
"""

from anybatch._toolkits.paddleseg._install import install

__all__ = ["install"]
