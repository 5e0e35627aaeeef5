"""The epochs of a loader that Accelerate has prepared.

Accelerate calls `set_epoch` with its count of the passes that ran to their end. Obeying that would repeat an
epoch that was left with `break`, so the call is taken only as the sign that a pass is about to begin.
"""

from anybatch._loader._epochs._schedule import Schedule
from anybatch._loader._foreign import AccelerateCall


class AccelerateEpochs:
    def __init__(self) -> None:
        self.steps_drawn = 0
        """How many steps the last pass has drawn."""
        self._last_epoch: int | None = None
        self._pass_expected = False

    def expect_pass(self) -> None:
        """Accelerate has announced a pass, which it may do several times. It may then start it twice, too."""
        self._pass_expected = True

    def choose_epoch(self, schedule: Schedule, call: AccelerateCall) -> None:
        """Move the schedule to the epoch of the pass that Accelerate is beginning."""
        # The announcement does not get past a wrapper of the user's, but Accelerate's count still moves.
        finished = call.epoch != self._last_epoch
        if call.epoch is not None and call.skips_batches:
            # After skip_first_batches, the user's set_epoch may reach no further than Accelerate's loader.
            schedule.set_epoch(call.epoch)
        elif call.epoch is not None and (self._pass_expected or finished):
            peeked = not finished and self.steps_drawn <= 1 + call.read_ahead
            schedule.advance(peeked=peeked, at_least=call.epoch)
        self._last_epoch = call.epoch
        self._pass_expected = False
