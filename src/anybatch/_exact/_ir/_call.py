"""What a rule is told about the operation that it lowers, and the registry of rules."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from anybatch._exact._ir._spec import ElementType
from anybatch._exact._ir._steps import Slot, map_arguments
from anybatch._exact._ir._tape import Tape

RuleBody = TypeVar("RuleBody", bound=Callable[..., Any])


class ResultInfo(NamedTuple):
    """The shape and the element type of one result, as the framework's own function gives it for the example."""

    shape: tuple[int, ...]
    """A reader of a symbolic trace has no example's result. It gives what its rule reads of this, if anything."""
    elements: ElementType


@dataclass(frozen=True)
class OpCall:
    """One operation of the model. It is the first argument of every rule."""

    tape: Tape
    function: Callable[..., Any]
    """The framework's function. A rule may emit it, but knows nothing else of it."""
    name: str
    results: tuple[ResultInfo, ...]
    """Its tensors, in order. For an operation in place, the tensor that it overwrites."""
    writes: bool = False
    """Whether it overwrites its first operand."""
    pools: bool = False
    """Whether it takes statistics over all the samples of the batch."""
    has_fillers: bool = False
    """Whether some rows may be fillers, which such statistics leave out. The `FRAME` says which."""

    @property
    def result(self) -> ResultInfo:
        return self.results[0]

    def cast_to_result(self, slot: Slot) -> Slot:
        """A step that casts a result to the dtype that the framework's function gives."""
        return self.tape.emit("cast", slot, self.result.elements.dtype)

    def on_batch(self, x: Slot, offset: int, *args: Any, **kwargs: Any) -> Slot:
        """Call the framework's function on all samples at once. The other arguments must be shared.

        The function takes one batch axis. With offset 1 there are two, so they are merged for the call.
        """
        args, kwargs = map_arguments(self.tape.weight, (args, kwargs))
        if offset:
            return self.tape.emit("folded", self.function, x, *args, **kwargs)
        return self.tape.emit(self.function, x, *args, **kwargs)


LOWERING_RULES: dict[str, Callable[..., Any]] = {}
"""Every rule, by name. The tests check that their generated programs reach each."""


def lowering_rule(rule: RuleBody) -> RuleBody:
    """List a rule. It takes the `OpCall` and the operands, and returns one `Value` or a list of them."""
    assert rule.__name__ not in LOWERING_RULES
    LOWERING_RULES[rule.__name__] = rule
    return rule
