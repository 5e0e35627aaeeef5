"""x"""

from anybatch.torch._exact._inputs._batch_inputs import BatchInputs
from anybatch.torch._exact._inputs._symbolic import RaggedAxes, stand_in_arguments, symbolic_shapes

__all__ = ["BatchInputs", "RaggedAxes", "stand_in_arguments", "symbolic_shapes"]
