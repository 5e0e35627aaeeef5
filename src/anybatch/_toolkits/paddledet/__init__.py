"""PaddleDetection under `anybatch run`: ragged ground truth, calibration, and evaluation in batches."""

from anybatch._toolkits.paddledet._install import install

__all__ = ["install"]
