"""Keeping random numbers right, although dropout is deferred and the model may set seeds.

Noise such as `torch.randn` is drawn when the model asks for it. Dropout needs its operand, so it draws later, and
by then the model may have left a `fork_rng` block. So deferring a dropout saves the generator's state, and advances
the generator by one number as a marker. When the dropout runs, there are two cases:

- The generator is still at the marker. The saved state is restored, and dropout draws what a plain call would have.
- Something else has used or set the generator. Dropout draws from a seed that the saved state decides, and the
  generator stays as the model left it.

A model that sets a seed, or restores an earlier state, means every sample to get the numbers that it would get alone.
Only plain calls give those. We detect it by a generator that is at the start of its seed, or in a state seen before.
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from anybatch.torch._exact._internals import is_transforming


class RandomStates:
    """The generator states that deferred dropout will draw from."""

    def __init__(self) -> None:
        self._saved: dict[torch.device, tuple[Tensor, Tensor]] = {}
        """For each device, the generator's saved state, and its state at the marker."""
        self._seen_states: set[int] = set()

    def watch(self, device: torch.device) -> None:
        """If the caller has just set a seed, advance from it, so that a seed which the model sets will show."""
        if device.type != "meta" and not is_transforming() and is_at_its_seed(_generator(device)):
            self.will_draw(device)

    def is_undisturbed(self) -> bool:
        """Whether every generator is still at its marker."""
        return all(torch.equal(_rng_state(device), marker) for device, (_, marker) in self._saved.items())

    def was_set(self, device: torch.device) -> bool:
        """Whether the model has set the generator's seed or state."""
        if device.type == "meta":
            return False
        if is_at_its_seed(_generator(device)):
            return True
        state = _rng_state(device)
        is_as_left = device in self._saved and torch.equal(state, self._saved[device][1])
        return not is_as_left and _digest(state) in self._seen_states

    def will_draw(self, device: torch.device) -> None:
        """Save the generator's state unless one is saved already, and advance to a new marker."""
        if device.type == "meta":
            return
        state = _rng_state(device)
        before = self._saved[device][0] if device in self._saved else state
        self._seen_states.add(_digest(state))
        torch.rand((), device=device)
        self._saved[device] = before, _rng_state(device)

    @contextmanager
    def drawing_now(self) -> Iterator[None]:
        """For noise that is drawn ahead of the deferred dropout. The generators must be undisturbed."""
        devices = list(self._saved)
        self.release()
        try:
            yield
        finally:
            for device in devices:
                self.will_draw(device)

    @contextmanager
    def as_issued(self) -> Iterator[None]:
        """Set each generator to the state that the deferred operations should draw from."""
        saved, self._saved = self._saved, {}
        restore = {}
        for device, (before, marker) in saved.items():
            now = _rng_state(device)
            if not torch.equal(now, marker):
                restore[device] = now
                # Another thread may have drawn on from `before`, and its numbers must not come twice.
                before = torch.Generator(device).manual_seed(_digest(before)).get_state()
            else:
                self._seen_states.clear()
            _set_rng_state(device, before)
        try:
            yield
        finally:
            for device in saved:
                if device in restore:
                    _set_rng_state(device, restore[device])
                else:
                    self.watch(device)

    def release(self) -> None:
        """Restore the saved state of each generator that is still at its marker."""
        for device, (before, marker) in self._saved.items():
            if torch.equal(_rng_state(device), marker):
                _set_rng_state(device, before)
                self._seen_states.clear()
        self._saved.clear()


def is_at_its_seed(generator: torch.Generator) -> bool:
    return torch.equal(generator.get_state(), _initial_state(generator.device, generator.initial_seed()))


@lru_cache(maxsize=16)
def _initial_state(device: torch.device, seed: int) -> Tensor:
    return torch.Generator(device).manual_seed(seed).get_state()


@dataclass
class DrawReport:
    has_drawn: bool = False


@contextmanager
def random_state_restored(device: torch.device) -> Iterator[DrawReport]:
    """Undo what a trial run draws. After the block, the report says whether it drew anything."""
    devices = {torch.device("cpu"), device} - {torch.device("meta")}
    states = {each: _rng_state(each) for each in devices}
    report = DrawReport()
    try:
        yield report
    finally:
        for each, state in states.items():
            if not torch.equal(_rng_state(each), state):
                report.has_drawn = True
                _set_rng_state(each, state)


def _digest(state: Tensor) -> int:
    return zlib.crc32(state.numpy().tobytes())


def _generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    module: Any = torch.get_device_module(device)
    generator = torch.Generator(device)
    generator.set_state(module.get_rng_state(device))
    return generator


def _rng_state(device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    module: Any = torch.get_device_module(device)
    state: Tensor = module.get_rng_state(device)
    return state


def _set_rng_state(device: torch.device, state: Tensor) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)
