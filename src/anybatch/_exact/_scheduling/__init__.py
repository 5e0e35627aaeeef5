"""Deferred execution, for a framework that runs operations as the model issues them. PyTorch is the one that does.

The reader lowers each operation and adds it to a `Graph`, where it waits. When a value is needed, usually when the
model returns, the waiting operations run together. Since all of them are known by then, a cost model can choose a
*route*: whether to split the samples into groups of similar size, and whether each group runs padded, unpadded or
packed. All routes give the same results, and none runs the model's Python again.

    _graph      the waiting operations, and when they run
    _sizes      the values of the symbols in this call
    _packing    which operations are worth running packed
    _costs      the seconds that each form would take
    _groups     the search for groups of similar size
    _routes     the choice among them
    _running    the programs of a run of operations, and calling them group by group
    _backend    what all this needs from the framework
"""

from anybatch._exact._scheduling._backend import BatchSlice, DeviceRates, KernelCost
from anybatch._exact._scheduling._graph import (
    Graph,
    JoinTask,
    PendingCall,
    PendingCalls,
    Scope,
    Variable,
    run_pending,
)
from anybatch._exact._scheduling._groups import CandidateGroups, as_one_group, tight_groups
from anybatch._exact._scheduling._routes import ROUTES, CostEstimate, RouteName
from anybatch._exact._scheduling._sizes import HostFrame, Rows, SizeTable

__all__ = [
    "ROUTES",
    "BatchSlice",
    "CandidateGroups",
    "CostEstimate",
    "DeviceRates",
    "Graph",
    "HostFrame",
    "JoinTask",
    "KernelCost",
    "PendingCall",
    "PendingCalls",
    "RouteName",
    "Rows",
    "Scope",
    "SizeTable",
    "Variable",
    "as_one_group",
    "run_pending",
    "tight_groups",
]
