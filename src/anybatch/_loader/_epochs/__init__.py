"""Which epoch a loader runs next, in which order, and how far the training loop has got.

_progress     counts the batches that the loop has received, and saves that position
_schedule     holds the epoch and the position, and begins each pass
_seeds        chooses the seed of a loader that was given none
_pass         one pass of one rank, with its checks that the ranks agree
_accelerate   follows the epochs of Accelerate's loader
"""

from anybatch._loader._epochs._accelerate import AccelerateEpochs
from anybatch._loader._epochs._pass import Pass, Share
from anybatch._loader._epochs._progress import BatchCounter, Progress
from anybatch._loader._epochs._schedule import PlannedSchedule, Schedule, require_length
from anybatch._loader._epochs._seeds import RandomSource

__all__ = [
    "AccelerateEpochs",
    "BatchCounter",
    "Pass",
    "PlannedSchedule",
    "Progress",
    "RandomSource",
    "Schedule",
    "Share",
    "require_length",
]
