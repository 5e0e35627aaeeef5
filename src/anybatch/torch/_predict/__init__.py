"""Running a model over a dataset, with the results of batch size 1.

_run         reading, and giving results in order _runner      planning and running one window
_report      what ran in batches, and why not     _plain       any model, alone or through `exact`
_items       a sample that is ready to run        _detection   torchvision's detectors, which pad inside
_arguments   which fields the model gets, and how _axes        where a result's batch axis is
_tokenized   what tokenizers and processors give  _subclasses  tensors that carry more than values
_forecast    whether a batch beats the loop       _fixes       errors and their advice
"""

from anybatch.torch._predict._arguments import ArgumentReader
from anybatch.torch._predict._detection import as_image, is_detector
from anybatch.torch._predict._plain import device_of
from anybatch.torch._predict._run import predict

__all__ = ["ArgumentReader", "as_image", "device_of", "is_detector", "predict"]
