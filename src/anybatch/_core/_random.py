"""Reading samples without moving the global random generators."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np


@contextmanager
def preserved_random_state() -> Iterator[None]:
    """Put back the global generators of Python, NumPy and, where loaded, PyTorch and Paddle."""
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        torch = sys.modules.get("torch")
        if torch is not None:
            restore.callback(torch.set_rng_state, torch.get_rng_state())
            if torch.cuda.is_initialized():
                restore.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        paddle = sys.modules.get("paddle")
        if paddle is not None:
            # Paddle 2.6's `set_rng_state` fails if given a device: test_probing_leaves_paddles_generator_alone.
            generator = paddle.base.core.default_cpu_generator()
            restore.callback(generator.set_state, generator.get_state())
        yield
