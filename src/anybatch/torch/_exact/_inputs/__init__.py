"""From the arguments of a call to the stand-ins that the model gets.

_batch_inputs   checks the arguments against their sizes, and separates per-sample values from shared ones
_lists          decides whether a list has an entry for each sample
_conventions    tells `anybatch._exact.arguments` how to read PyTorch's tensors and containers
_symbolic       gives each ragged axis a symbol, and makes the stand-ins
"""

from anybatch.torch._exact._inputs._batch_inputs import BatchInputs
from anybatch.torch._exact._inputs._symbolic import RaggedAxes, stand_in_arguments, symbolic_shapes

__all__ = ["BatchInputs", "RaggedAxes", "stand_in_arguments", "symbolic_shapes"]
