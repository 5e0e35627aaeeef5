"""Making dropout, which waits with the other operations, follow the seeds that the model sets.

Noise such as `torch.randn` is drawn when the model asks for it. Dropout needs its operand, so it draws later, and
by then the model may have left its `fork_rng` block or called `manual_seed`. So the first dropout to wait notes
the generator's state and moves it on a little. If the generator is still there when dropout runs, it is put
back, and dropout draws just what a plain call would have. If not, dropout draws from a seed that the noted state
decides, and the generator stays as the model left it.
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


class Randomness:
    def __init__(self) -> None:
        self._noted: dict[torch.device, tuple[Tensor, Tensor]] = {}
        """For each device with dropout that waits, the generator's state before and after it was moved on."""

    def is_undisturbed(self) -> bool:
        return all(torch.equal(_state(device), moved) for device, (_, moved) in self._noted.items())

    def will_draw(self, device: torch.device) -> None:
        if device not in self._noted and device.type != "meta":
            before = _state(device)
            torch.rand((), device=device)
            self._noted[device] = before, _state(device)

    @contextmanager
    def drawing_now(self) -> Iterator[None]:
        """For noise that is drawn ahead of the dropout that waits. The generator must be undisturbed."""
        devices = list(self._noted)
        for device in devices:
            _set_state(device, self._noted.pop(device)[0])
        try:
            yield
        finally:
            for device in devices:
                self.will_draw(device)

    @contextmanager
    def as_issued(self) -> Iterator[None]:
        """For running the operations that wait."""
        noted, self._noted = self._noted, {}
        restore = {}
        for device, (before, moved) in noted.items():
            now = _state(device)
            if not torch.equal(now, moved):
                restore[device] = now
                if not torch.equal(now, before):
                    # Another thread may have drawn on from `before`, and its numbers must not come twice.
                    before = (
                        torch.Generator(device).manual_seed(zlib.crc32(before.numpy().tobytes())).get_state()
                    )
            _set_state(device, before)
        try:
            yield
        finally:
            for device, state in restore.items():
                _set_state(device, state)


@contextmanager
def taken_back(device: torch.device) -> Iterator[list[bool]]:
    """Undo what a trial run draws. Afterwards the list holds whether it drew anything."""
    devices = {torch.device("cpu"), device} - {torch.device("meta")}
    states, drew = {place: _state(place) for place in devices}, [False]
    try:
        yield drew
    finally:
        for place, state in states.items():
            if not torch.equal(_state(place), state):
                drew[0] = True
                _set_state(place, state)


def _state(device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    module: Any = torch.get_device_module(device)
    state: Tensor = module.get_rng_state(device)
    return state


def _set_state(device: torch.device, state: Tensor) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)
