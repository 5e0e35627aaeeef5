"""Loops. Most count their steps, as those of recurrent layers, `tf.map_fn`, `tf.scan` and `for i in tf.range(n)` do.

A `While` has one list of variables for everything. They are told apart by what the body does to each:

    returns it as it came                       a constant
    adds a constant to it                       a counter. A loop that only compares these with constants counts
    writes to it at a counter's place           a list of outputs
    anything else                               a carry
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from anybatch._exact import BATCH, Declined, Dim, Expr, rules, traced
from anybatch.tensorflow._exact._internals import function_graph
from anybatch.tensorflow._exact._walk import (
    STRUCTURAL,
    Computed,
    Known,
    Operand,
    Operation,
    Tensor,
    TensorList,
    needed_operations,
    reads,
)


@reads("TensorListReserve", STRUCTURAL)
def empty_list(operation: Operation) -> TensorList:
    return TensorList(operation.lengths(1)[0], None)


@reads("TensorListFromTensor", STRUCTURAL)
def unstack(operation: Operation) -> TensorList:
    return TensorList(operation.inputs[0].shape[0], operation.inputs[0])


def _elements(operation: Operation) -> Operand:
    elements: Operand | None = operation.inputs[0].elements
    if elements is None:
        raise Declined
    return elements


@reads("TensorListStack", STRUCTURAL)
def stack(operation: Operation) -> Operand:
    x = _elements(operation)
    return operation.builder.conform(x, [operation.inputs[0].length, *x.shape[1:]])


@reads("TensorListSetItem", STRUCTURAL)
def write_item(operation: Operation) -> TensorList:
    item = operation.builder.apply(rules.unsqueeze, operation.inputs[2], 0)
    return _appended(operation, operation.inputs[0], operation.lengths(1)[0], item)


def _appended(operation: Operation, before: TensorList, start: Dim, items: Computed) -> TensorList:
    """A list is written in order, so its elements are always its first ones."""
    if before.elements is None:
        operation.require(start == 0)
        return TensorList(before.length, items)
    operation.require(start == before.elements.shape[0])
    return TensorList(before.length, operation.builder.apply(rules.concatenate, [before.elements, items], 0))


@reads("TensorListLength", STRUCTURAL)
def length(operation: Operation) -> Known:
    count = operation.inputs[0].length
    return Known(traced.SAMPLES if count is BATCH else count, tf.int32)


@reads("TensorListGetItem", STRUCTURAL)
def read_item(operation: Operation) -> Computed:
    return operation.builder.apply(
        rules.lookup, _elements(operation), [0], [operation.inputs[1]], wraps=False
    )


def _source(tensor: Tensor) -> Tensor:
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor


def _place_among(tensor: Tensor, tensors: list[Tensor]) -> int | None:
    source = _source(tensor)
    return next((place for place, other in enumerate(tensors) if _source(other) is source), None)


def _age(count: Dim) -> int:
    """Of equal formulas, the one that was made first is the simplest."""
    return count.serial if isinstance(count, Expr) else -1


@dataclass(frozen=True)
class _Counter:
    start: Dim
    step: int


class _Loop:
    def __init__(self, operation: Operation) -> None:
        self.operation = operation
        self.body = body = function_graph(operation.op, "body")
        self.constants = []
        self.counters: dict[int, _Counter] = {}
        self.lists: dict[int, tf.Operation] = {}
        self.carries = []
        for place, output in enumerate(body.outputs):
            if _source(output) is body.inputs[place]:
                self.constants.append(place)
        for place, (output, first) in enumerate(zip(body.outputs, operation.inputs)):
            if place in self.constants:
                continue
            if isinstance(first, TensorList):
                self.lists[place] = _source(output).op
            elif (step := self._step_of(place)) is not None:
                self.counters[place] = _Counter(first.lengths()[0], step)
            else:
                operation.require(isinstance(first, (Computed, Known)))
                self.carries.append(place)
        count = self._count_steps()
        self.is_counted = count is not None
        self.length: Dim = 0 if count is None else count

    def _number(self, tensor: Tensor) -> "Dim | None":
        """The value of a tensor of the body or the condition, if it is an integer that no step changes."""
        graph = tensor.graph
        given = {graph.inputs[place].name: self.operation.inputs[place] for place in self.constants}
        needed = needed_operations(graph, [tensor], given, effects=False)
        if any(op.type == "Placeholder" for op in needed) or not tensor.dtype.is_integer:
            return None
        place = self.operation.builder.place
        (item,) = self.operation.walk.inside().read(graph, given, [tensor], effects=False)
        self.operation.builder.place = place
        return item.lengths()[0] if isinstance(item, Known) and not item.rank else None

    def _step_of(self, place: int) -> int | None:
        first, addition = self.operation.inputs[place], _source(self.body.outputs[place]).op
        if not isinstance(first, Known) or first.rank or addition.type != "AddV2":
            return None
        for counter, amount in (addition.inputs, addition.inputs[::-1]):
            if _source(counter) is self.body.inputs[place]:
                step = self._number(amount)
                return step if isinstance(step, int) and step > 0 else None
        return None

    def _count_steps(self) -> "Dim | None":
        """None unless counters alone decide when the loop ends."""
        graph = function_graph(self.operation.op, "cond")
        counts: list[Dim] = []
        waiting = [graph.outputs[0]]
        while waiting:
            test = _source(waiting.pop()).op
            if test.type == "LogicalAnd":
                waiting += test.inputs
                continue
            place = _place_among(test.inputs[0], graph.inputs) if test.type in ("Less", "LessEqual") else None
            limit = self._number(test.inputs[1]) if place in self.counters else None
            if place is None or limit is None:
                return None
            counter = self.counters[place]
            if limit is BATCH and (counter.start, counter.step, test.type) == (0, 1, "Less"):
                counts.append(BATCH)
            else:
                counts.append((limit - counter.start - (test.type == "Less")) // counter.step + 1)
        # Autograph bounds a loop over a range by another formula for the same number.
        count = min(counts, key=lambda count: (self._example(count), count is not BATCH, _age(count)))
        self.operation.require(all(self.operation.at_least(other, count) for other in counts))
        self.operation.require(self.operation.at_least(count, 1))
        return count

    def _example(self, count: Dim) -> int:
        example: int = self.operation.builder.guards.example(count)
        return example

    def _first_index(self, tensor: Tensor) -> "Dim | None":
        """Where an index starts, if it goes up by one in each step."""
        place = _place_among(tensor, self.body.inputs)
        if place is None or place not in self.counters or self.counters[place].step != 1:
            return None
        return self.counters[place].start

    def sequences(self) -> dict[str, Operand]:
        """What the body gets an item of in each step, by the name of that item."""
        builder = self.operation.builder
        sequences: dict[str, Operand] = {}
        for op in self.body.get_operations():
            start = self._first_index(op.inputs[1]) if op.type == "TensorListGetItem" else None
            if start is not None:
                place = _place_among(op.inputs[0], self.body.inputs)
                if place in self.constants and self.operation.inputs[place].elements is not None:
                    elements = self.operation.inputs[place].elements
                    if (start, self.length) != (0, elements.shape[0]):
                        elements = builder.apply(rules.narrow, elements, 0, start, self.length)
                    sequences[op.outputs[0].name] = elements
        needed = needed_operations(self.body, self.results(), sequences, effects=True)
        for place, counter in self.counters.items():
            tensor = self.body.inputs[place]
            if tensor.op in needed:
                sequences[tensor.name] = self._counted(counter, tensor.dtype)
        return sequences

    def _counted(self, counter: _Counter, dtype: tf.DType) -> Operand:
        builder = self.operation.builder
        if type(self.length) is int and isinstance(counter.start, int):
            return builder.constant(np.arange(self.length) * counter.step + counter.start, dtype)
        steps = builder.apply(rules.arange, 0, self.length, 1, exact_up_to=None, dtype=tf.int32)
        operands: list[Operand] = [steps, Known(counter.start, dtype)]
        return builder.pointwise(
            "add", lambda n, start: tf.cast(n, dtype) * counter.step + start, operands, dtype
        )

    def results(self) -> list[Tensor]:
        """The carries, and then what is written to each list."""
        written = []
        for place, write in self.lists.items():
            self.operation.require(write.type == "TensorListSetItem")
            self.operation.require(_source(write.inputs[0]) is self.body.inputs[place])
            written.append(write.inputs[2])
        return [self.body.outputs[place] for place in self.carries] + written

    def written_list(self, place: int, steps: Computed, carries: list[Computed]) -> TensorList:
        operation, write, size = self.operation, self.lists[place], self.operation.inputs[place].length
        start = self._first_index(write.inputs[1])
        if start is not None:
            return _appended(operation, operation.inputs[place], start, steps)
        # A recurrent layer that returns only its last output writes each one over the last.
        operation.require(size == 1 and self._number(write.inputs[1]) == 0)
        same = _place_among(write.inputs[2], [self.body.outputs[place] for place in self.carries])
        if same is not None:
            return TensorList(1, operation.builder.apply(rules.unsqueeze, carries[same], 0))
        return TensorList(1, operation.builder.apply(rules.narrow, steps, 0, -1, 1))

    def tensors(self) -> dict[int, Operand]:
        """The constants that are tensors or lists of them, by their places."""
        tensors = {}
        for place in self.constants:
            item = self.operation.inputs[place]
            item = item.elements if isinstance(item, TensorList) else item
            if isinstance(item, Operand):
                tensors[place] = item
        return tensors

    def given(self, graph: Any, tensors: list[Operand], carries: dict[int, Computed]) -> dict[str, Any]:
        """The inputs of the body or the condition, from what stands for `tensors()` and the carries inside it."""
        inputs = self.operation.inputs
        items = {place: inputs[place] for place in self.constants}
        for place, x in zip(self.tensors(), tensors):
            items[place] = TensorList(inputs[place].length, x) if isinstance(inputs[place], TensorList) else x
        return {graph.inputs[place].name: item for place, item in (items | carries).items()}


@reads("While StatelessWhile", STRUCTURAL)
def loop(operation: Operation) -> list[Any]:
    plan = _Loop(operation)
    return _counted_loop(operation, plan) if plan.is_counted else _open_loop(operation, plan)


def _counted_loop(operation: Operation, plan: _Loop) -> list[Any]:
    inputs, sequences = operation.inputs, plan.sequences()

    def read_body(
        builder: traced.Builder, tensors: list[Operand], carries: list[Computed], items: list[Computed]
    ) -> tuple[list[Operand], list[Operand]]:
        given = plan.given(plan.body, tensors, dict(zip(plan.carries, carries))) | dict(zip(sequences, items))
        results = operation.walk.inside(builder).read(plan.body, given, plan.results())
        return results[: len(carries)], results[len(carries) :]

    tensors, first = list(plan.tensors().values()), [inputs[place] for place in plan.carries]
    carries, stacked = traced.scan(
        operation.builder, read_body, tensors, first, list(sequences.values()), plan.length
    )
    results = list(inputs)
    for place, carry in zip(plan.carries, carries):
        results[place] = carry
    for place, steps in zip(plan.lists, stacked):
        results[place] = plan.written_list(place, steps, carries)
    for place, counter in plan.counters.items():
        results[place] = Known(counter.start + counter.step * plan.length, inputs[place].dtype)
    return results


def _open_loop(operation: Operation, plan: _Loop) -> list[Any]:
    """Values decide when it ends. Its counters are carries like any others."""
    if plan.lists:
        raise traced.NoRule(f"values decide how many outputs the loop {operation.builder.place} collects")
    places, condition = [*plan.carries, *plan.counters], function_graph(operation.op, "cond")

    def test(builder: traced.Builder, tensors: list[Operand], carries: list[Computed]) -> Operand:
        given = plan.given(condition, tensors, dict(zip(places, carries)))
        answer: Operand = operation.walk.inside(builder).read(condition, given, condition.outputs)[0]
        return answer

    def read_body(builder: traced.Builder, tensors: list[Operand], carries: list[Computed]) -> list[Operand]:
        given = plan.given(plan.body, tensors, dict(zip(places, carries)))
        return operation.walk.inside(builder).read(plan.body, given, [plan.body.outputs[at] for at in places])

    results = list(operation.inputs)
    first = [results[place] for place in places]
    carries = traced.while_loop(operation.builder, test, read_body, list(plan.tensors().values()), first)
    for place, carry in zip(places, carries):
        results[place] = carry
    return results
