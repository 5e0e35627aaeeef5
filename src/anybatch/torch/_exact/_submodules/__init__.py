"""x"""

from anybatch.torch._exact._submodules._hooks import listening
from anybatch.torch._exact._submodules._listener import ModuleListener

__all__ = ["ModuleListener", "listening"]
