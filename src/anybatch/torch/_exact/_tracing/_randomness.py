"""Keeping random numbers right, though dropout waits with the other operations and the model may set seeds.

Noise such as `torch.randn` is drawn when the model asks for it. Dropout needs its operand, so it draws later, and
by then the model may have left a `fork_rng` block. So a dropout that waits notes the generator's state and moves
it on a little. If the generator is still there when dropout runs, it is put back, and dropout draws just what a
plain call would have. If not, dropout draws from a seed that the noted state decides, and the generator stays as
the model left it.

A model that sets a seed, or goes back to an earlier state, means every sample to get the same numbers as it would
alone. Only plain calls give those. It shows by a generator that is at the start of its seed, or where it was before.
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from anybatch.torch._exact._internals import is_transforming


class RandomStates:
    def __init__(self) -> None:
        self._noted: dict[torch.device, tuple[Tensor, Tensor]] = {}
        """For each device, the generator's state before it was first moved on, and its state since."""
        self._seen: set[int] = set()

    def watch(self, device: torch.device) -> None:
        """If the caller has just set a seed, move on from it, so that a seed which the model sets will show."""
        if device.type != "meta" and not is_transforming() and is_at_its_seed(_generator(device)):
            self.will_draw(device)

    def is_undisturbed(self) -> bool:
        return all(torch.equal(_state(device), moved) for device, (_, moved) in self._noted.items())

    def was_set(self, device: torch.device) -> bool:
        """Whether the model has set the generator's seed or state."""
        if device.type == "meta":
            return False
        if is_at_its_seed(_generator(device)):
            return True
        state = _state(device)
        is_as_left = device in self._noted and torch.equal(state, self._noted[device][1])
        return not is_as_left and _digest(state) in self._seen

    def will_draw(self, device: torch.device) -> None:
        if device.type == "meta":
            return
        state = _state(device)
        before = self._noted[device][0] if device in self._noted else state
        self._seen.add(_digest(state))
        torch.rand((), device=device)
        self._noted[device] = before, _state(device)

    @contextmanager
    def drawing_now(self) -> Iterator[None]:
        """For noise that is drawn ahead of the dropout that waits. The generator must be undisturbed."""
        devices = list(self._noted)
        self.release()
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
                # Another thread may have drawn on from `before`, and its numbers must not come twice.
                before = torch.Generator(device).manual_seed(_digest(before)).get_state()
            else:
                self._seen.clear()
            _set_state(device, before)
        try:
            yield
        finally:
            for device in noted:
                if device in restore:
                    _set_state(device, restore[device])
                else:
                    self.watch(device)

    def release(self) -> None:
        """Take back the moving on, where nothing else has touched the generator since."""
        for device, (before, moved) in self._noted.items():
            if torch.equal(_state(device), moved):
                _set_state(device, before)
                self._seen.clear()
        self._noted.clear()


def is_at_its_seed(generator: torch.Generator) -> bool:
    return torch.equal(generator.get_state(), _first_state(generator.device, generator.initial_seed()))


@lru_cache(maxsize=16)
def _first_state(device: torch.device, seed: int) -> Tensor:
    return torch.Generator(device).manual_seed(seed).get_state()


@contextmanager
def random_state_restored(device: torch.device) -> Iterator[list[bool]]:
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


def _digest(state: Tensor) -> int:
    return zlib.crc32(state.numpy().tobytes())


def _generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    module: Any = torch.get_device_module(device)
    generator = torch.Generator(device)
    generator.set_state(module.get_rng_state(device))
    return generator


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
