"""."""

from anybatch._exact._scheduling._backend import Effort, Portion, Rates
from anybatch._exact._scheduling._graph import Graph, Job, Jobs, Scope, Task, TensorCell, Variable, finish
from anybatch._exact._scheduling._groups import Candidates, candidate, tight_groups
from anybatch._exact._scheduling._routes import ROUTES, Estimate, RouteName
from anybatch._exact._scheduling._sizes import HostFrame, Rows, SampleSizes, SizeTable

__all__ = [
    "ROUTES",
    "Candidates",
    "Effort",
    "Estimate",
    "Graph",
    "HostFrame",
    "Job",
    "Jobs",
    "Portion",
    "Rates",
    "RouteName",
    "Rows",
    "SampleSizes",
    "Scope",
    "SizeTable",
    "Task",
    "TensorCell",
    "Variable",
    "candidate",
    "finish",
    "tight_groups",
]
