"""What a planned loader takes from Paddle: the ranks, and the randomness that its own sampler follows."""

import numpy as np
import paddle

from anybatch._loader import Ranks


def paddle_job() -> Ranks:
    """The launcher gives a process its rank from the start. The store is there after `init_parallel_env`."""
    environment = paddle.distributed.ParallelEnv()
    if environment.world_size == 1:
        return Ranks()
    # Private in Paddle 3.3, and None until it has been made: test_ranks_that_disagree_are_stopped.
    store = getattr(paddle.distributed.collective, "_default_store", None)
    return Ranks.of_processes(environment.rank, environment.world_size, store)


class NumpyGenerator:
    """NumPy's global generator, from which Paddle's `RandomSampler` draws, as a `RandomSource`."""

    def draw(self) -> int:
        return int(np.random.randint(2**63 - 1, dtype=np.int64))

    def seed(self) -> None:
        """NumPy does not keep its seed."""

    def was_seeded(self) -> bool:
        return False

    def is_among_first(self, draw: int) -> bool:
        return False
