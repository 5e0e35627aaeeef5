"""Which share of the data a process takes, and how the processes of a job make sure that they agree.

    _job           finds this process's rank, from the options and the framework
    _store         exchanges counters and JSON values through the job's key-value store
    _shared_seed   lets the first rank choose the seed for all
    _agreement     checks that all ranks run the same plan

Nothing here is a collective, so one rank may use a loader that the others do not.
"""

from anybatch._loader._ranks._agreement import PlanCheck, StepCheck, uneven_steps
from anybatch._loader._ranks._job import FindJob, Ranks, RankSource, torch_job
from anybatch._loader._ranks._shared_seed import SeedChoice, SharedSeed

__all__ = [
    "FindJob",
    "PlanCheck",
    "RankSource",
    "Ranks",
    "SeedChoice",
    "SharedSeed",
    "StepCheck",
    "torch_job",
    "uneven_steps",
]
