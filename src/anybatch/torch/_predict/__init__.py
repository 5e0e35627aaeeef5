"""Running a model over a dataset, with the results of batch size 1. `anybatch._exact._predict` drives it.

_run         the public function                  _runner      running one window of samples
_items       the tensors of a sample              _plain       any model, alone or through `exact`
_arguments   which fields the model gets, and how _detection   torchvision's detectors, which pad inside
_tokenized   what tokenizers and processors give  _axes        taking the batch axis out of a result
_forecast    whether a batch beats the loop       _subclasses  tensors that carry more than values
_fixes       errors and their advice
"""

from anybatch.torch._predict._adapter import device_of
from anybatch.torch._predict._arguments import ArgumentReader
from anybatch.torch._predict._detection import as_image, is_detector
from anybatch.torch._predict._run import predict

__all__ = ["ArgumentReader", "as_image", "device_of", "is_detector", "predict"]
