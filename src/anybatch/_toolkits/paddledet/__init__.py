"""PaddleDetection under `anybatch run`: ragged ground truth, calibration, and evaluation in batches.

_install        wraps the readers, which tell us what a loader's batches are for
_batches        the collator for such a loader
_image_sizes    finds out beforehand whether its images vary, and how large they get
_padding        pads the ground truth, and for calibration the images
_evaluation     `--eval-batch-size`; `_features` runs the backbone and the neck on images of different sizes
"""

from anybatch._toolkits.paddledet._install import install

__all__ = ["install"]
