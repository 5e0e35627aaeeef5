"""Bringing samples together again after they have taken different paths through a submodule.

When the model tests something in which samples differ, the trace goes on with the first sample and those that give
the same answer. The others run again from the start of the innermost submodule whose only effect is its output, and
the results are merged there. So the code after that submodule runs once, on the whole batch.

    _hooks      PyTorch's global module hooks, which show where submodules begin and end
    _listener   keeps the trace's stack of modules, and decides whether a module runs again
    _rerun      runs it for the remaining samples, or as a plain call on each sample if it has fallen back
    _merging    makes one output of those that it gave for each group
"""

from anybatch.torch._exact._submodules._hooks import listening
from anybatch.torch._exact._submodules._listener import ModuleListener

__all__ = ["ModuleListener", "listening"]
