"""PaddleSeg and PaddleDetection: their configs, their batches and their evaluation.

`anybatch run` imports this before the user's script, so it must not import NumPy or a framework.
"""

from anybatch._toolkits._watch import watch_toolkits

__all__ = ["watch_toolkits"]
