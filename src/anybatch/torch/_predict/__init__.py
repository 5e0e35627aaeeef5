"""Running a model over a dataset, with the results of batch size 1.

_run         reading, planning and ordering    _plain       any model, alone or through `exact`
_race        which batch size is fastest       _detection   torchvision's detectors, which pad inside
_fixes       advice that errors share          _subclasses  tensors that carry more than values
"""

from anybatch.torch._predict._run import predict

__all__ = ["predict"]
