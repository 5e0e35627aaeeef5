"""Loops. Most count their steps, as those of recurrent layers, `tf.map_fn`, `tf.scan` and `for i in tf.range(n)` do.

A `While` has one list of variables for everything. They are told apart by what the body does to each:

    returns it as it came                       a constant
    adds a constant to it                       a counter. A loop that only compares these with constants counts
    writes to it at a counter's value          a list of outputs
    anything else                               a carry
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from anybatch._exact import BATCH, Dim, Expr, Unsupported, rules, traced
from anybatch.tensorflow._exact._internals import function_graph
from anybatch.tensorflow._exact._walk import (
    STRUCTURAL,
    Computed,
    GraphOp,
    Item,
    Known,
    Operand,
    Tensor,
    TensorList,
    needed_operations,
    reads,
    skip_identities,
)


@reads("TensorListReserve", STRUCTURAL)
def empty_list(operation: GraphOp) -> TensorList:
    return TensorList(operation.lengths(1)[0], None)


@reads("TensorListFromTensor", STRUCTURAL)
def unstack(operation: GraphOp) -> TensorList:
    return TensorList(operation.inputs[0].shape[0], operation.inputs[0])


def _elements(operation: GraphOp) -> Operand:
    elements: Operand | None = operation.inputs[0].elements
    if elements is None:
        raise Unsupported
    return elements


@reads("TensorListStack", STRUCTURAL)
def stack(operation: GraphOp) -> Operand:
    x = _elements(operation)
    return operation.builder.conform(x, [operation.inputs[0].length, *x.shape[1:]])


@reads("TensorListSetItem", STRUCTURAL)
def write_item(operation: GraphOp) -> TensorList:
    item = operation.builder.apply(rules.unsqueeze, operation.inputs[2], 0)
    return _appended(operation, operation.inputs[0], operation.lengths(1)[0], item)


def _appended(operation: GraphOp, before: TensorList, start: Dim, items: Computed) -> TensorList:
    """A list is written in order, so its elements are always its first ones."""
    if before.elements is None:
        operation.require(start == 0)
        return TensorList(before.length, items)
    operation.require(start == before.elements.shape[0])
    return TensorList(before.length, operation.builder.apply(rules.concatenate, [before.elements, items], 0))


@reads("TensorListLength", STRUCTURAL)
def length(operation: GraphOp) -> Known:
    count = operation.inputs[0].length
    return Known(traced.SAMPLES if count is BATCH else count, tf.int32)


@reads("TensorListGetItem", STRUCTURAL)
def read_item(operation: GraphOp) -> Computed:
    return operation.builder.apply(
        rules.lookup, _elements(operation), [0], [operation.inputs[1]], wraps=False
    )


def _slot_among(tensor: Tensor, tensors: list[Tensor]) -> int | None:
    source = skip_identities(tensor)
    for slot, other in enumerate(tensors):
        if skip_identities(other) is source:
            return slot
    return None


def _creation_order(count: Dim) -> int:
    """Of equal formulas, the one that was made first is the simplest."""
    return count.serial if isinstance(count, Expr) else -1


@dataclass(frozen=True)
class _Counter:
    start: Dim
    step: int


class _LoopVariables:
    """The variables of one `While`, sorted into the four kinds. A slot is a position in its list of variables."""

    def __init__(self, operation: GraphOp) -> None:
        self.operation = operation
        self.body = body = function_graph(operation.op, "body")
        self.constants = []
        self.counters: dict[int, _Counter] = {}
        self.lists: dict[int, tf.Operation] = {}
        self.carries = []
        for slot, output in enumerate(body.outputs):
            if skip_identities(output) is body.inputs[slot]:
                self.constants.append(slot)
        for slot, (output, initial) in enumerate(zip(body.outputs, operation.inputs)):
            if slot in self.constants:
                continue
            if isinstance(initial, TensorList):
                self.lists[slot] = skip_identities(output).op
                continue
            step = self._step_of(slot)
            if step is not None:
                self.counters[slot] = _Counter(initial.lengths()[0], step)
            else:
                operation.require(isinstance(initial, (Computed, Known)))
                self.carries.append(slot)
        count = self._count_steps()
        self.is_counted = count is not None
        self.length: Dim = 0 if count is None else count

    def _loop_invariant(self, tensor: Tensor) -> Dim | None:
        """The value of a tensor of the body or the condition, if it is an integer that no step changes."""
        graph = tensor.graph
        given = {graph.inputs[slot].name: self.operation.inputs[slot] for slot in self.constants}
        needed = needed_operations(graph, [tensor], given, effects=False)
        if any(op.type == "Placeholder" for op in needed) or not tensor.dtype.is_integer:
            return None
        label = self.operation.builder.place
        (item,) = self.operation.walk.nested().read(graph, given, [tensor], effects=False)
        self.operation.builder.place = label
        if not isinstance(item, Known) or item.rank:
            return None
        return item.lengths()[0]

    def _step_of(self, slot: int) -> int | None:
        """What the body adds to a variable, if that is a counter."""
        initial = self.operation.inputs[slot]
        addition = skip_identities(self.body.outputs[slot]).op
        if not isinstance(initial, Known) or initial.rank or addition.type != "AddV2":
            return None
        for counter, amount in (addition.inputs, addition.inputs[::-1]):
            if skip_identities(counter) is self.body.inputs[slot]:
                step = self._loop_invariant(amount)
                return step if isinstance(step, int) and step > 0 else None
        return None

    def _count_steps(self) -> Dim | None:
        """None unless counters alone decide when the loop ends."""
        graph = function_graph(self.operation.op, "cond")
        counts: list[Dim] = []
        remaining = [graph.outputs[0]]
        while remaining:
            test = skip_identities(remaining.pop()).op
            if test.type == "LogicalAnd":
                remaining += test.inputs
                continue
            if test.type not in ("Less", "LessEqual"):
                return None
            slot = _slot_among(test.inputs[0], graph.inputs)
            if slot is None or slot not in self.counters:
                return None
            limit = self._loop_invariant(test.inputs[1])
            if limit is None:
                return None
            counter = self.counters[slot]
            if limit is BATCH and (counter.start, counter.step, test.type) == (0, 1, "Less"):
                counts.append(BATCH)
            else:
                excluded = 1 if test.type == "Less" else 0
                counts.append((limit - counter.start - excluded) // counter.step + 1)
        # Autograph bounds a loop over a range by another formula for the same number.
        count = min(
            counts, key=lambda count: (self._example(count), count is not BATCH, _creation_order(count))
        )
        self.operation.require(all(self.operation.at_least(other, count) for other in counts))
        self.operation.require(self.operation.at_least(count, 1))
        return count

    def _example(self, count: Dim) -> int:
        example: int = self.operation.builder.guards.example(count)
        return example

    def _first_index(self, tensor: Tensor) -> Dim | None:
        """Where an index starts, if it goes up by one in each step."""
        slot = _slot_among(tensor, self.body.inputs)
        if slot is None or slot not in self.counters or self.counters[slot].step != 1:
            return None
        return self.counters[slot].start

    def sequences(self) -> dict[str, Operand]:
        """What the body gets an item of in each step, by the name of that item."""
        builder = self.operation.builder
        sequences: dict[str, Operand] = {}
        for op in self.body.get_operations():
            if op.type != "TensorListGetItem":
                continue
            start = self._first_index(op.inputs[1])
            slot = _slot_among(op.inputs[0], self.body.inputs)
            if start is None or slot is None or slot not in self.constants:
                continue
            elements = self.operation.inputs[slot].elements
            if elements is None:
                continue
            if (start, self.length) != (0, elements.shape[0]):
                elements = builder.apply(rules.narrow, elements, 0, start, self.length)
            sequences[op.outputs[0].name] = elements
        needed = needed_operations(self.body, self.results(), sequences, effects=True)
        for slot, counter in self.counters.items():
            tensor = self.body.inputs[slot]
            if tensor.op in needed:
                sequences[tensor.name] = self._counter_values(counter, tensor.dtype)
        return sequences

    def _counter_values(self, counter: _Counter, dtype: tf.DType) -> Operand:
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
        for slot, write in self.lists.items():
            self.operation.require(write.type == "TensorListSetItem")
            self.operation.require(skip_identities(write.inputs[0]) is self.body.inputs[slot])
            written.append(write.inputs[2])
        return [self.body.outputs[slot] for slot in self.carries] + written

    def written_list(self, slot: int, steps: Computed, carries: list[Computed]) -> TensorList:
        operation = self.operation
        write = self.lists[slot]
        size = self.operation.inputs[slot].length
        start = self._first_index(write.inputs[1])
        if start is not None:
            return _appended(operation, operation.inputs[slot], start, steps)
        # A recurrent layer that returns only its last output writes each one over the last.
        operation.require(size == 1 and self._loop_invariant(write.inputs[1]) == 0)
        same = _slot_among(write.inputs[2], [self.body.outputs[slot] for slot in self.carries])
        if same is not None:
            return TensorList(1, operation.builder.apply(rules.unsqueeze, carries[same], 0))
        return TensorList(1, operation.builder.apply(rules.narrow, steps, 0, -1, 1))

    def tensors(self) -> dict[int, Operand]:
        """The constants that are tensors or lists of them, by their slots."""
        tensors = {}
        for slot in self.constants:
            item = self.operation.inputs[slot]
            if isinstance(item, TensorList):
                item = item.elements
            if isinstance(item, Operand):
                tensors[slot] = item
        return tensors

    def graph_inputs(
        self, graph: tf.Graph, tensors: list[Operand], carries: dict[int, Computed]
    ) -> dict[str, Item]:
        """The inputs of the body or the condition, from what stands for `tensors()` and the carries inside it."""
        inputs = self.operation.inputs
        items = {slot: inputs[slot] for slot in self.constants}
        for slot, x in zip(self.tensors(), tensors):
            items[slot] = TensorList(inputs[slot].length, x) if isinstance(inputs[slot], TensorList) else x
        return {graph.inputs[slot].name: item for slot, item in (items | carries).items()}


@reads("While StatelessWhile", STRUCTURAL)
def loop(operation: GraphOp) -> list[Any]:
    variables = _LoopVariables(operation)
    if variables.is_counted:
        return _counted_loop(operation, variables)
    return _data_dependent_loop(operation, variables)


def _counted_loop(operation: GraphOp, variables: _LoopVariables) -> list[Any]:
    inputs = operation.inputs
    sequences = variables.sequences()

    def read_body(
        builder: traced.Builder, tensors: list[Operand], carries: list[Computed], items: list[Computed]
    ) -> tuple[list[Operand], list[Operand]]:
        given = variables.graph_inputs(variables.body, tensors, dict(zip(variables.carries, carries)))
        given.update(zip(sequences, items))
        results = operation.walk.nested(builder).read(variables.body, given, variables.results())
        return results[: len(carries)], results[len(carries) :]

    tensors = list(variables.tensors().values())
    initial = [inputs[slot] for slot in variables.carries]
    carries, stacked = traced.scan(
        operation.builder, read_body, tensors, initial, list(sequences.values()), variables.length
    )
    results = list(inputs)
    for slot, carry in zip(variables.carries, carries):
        results[slot] = carry
    for slot, steps in zip(variables.lists, stacked):
        results[slot] = variables.written_list(slot, steps, carries)
    for slot, counter in variables.counters.items():
        results[slot] = Known(counter.start + counter.step * variables.length, inputs[slot].dtype)
    return results


def _data_dependent_loop(operation: GraphOp, variables: _LoopVariables) -> list[Any]:
    """Values decide when it ends. Its counters are carries like any others."""
    if variables.lists:
        raise traced.NoRule(f"values decide how many outputs the loop {operation.builder.place} collects")
    slots = [*variables.carries, *variables.counters]
    condition = function_graph(operation.op, "cond")

    def test(builder: traced.Builder, tensors: list[Operand], carries: list[Computed]) -> Operand:
        given = variables.graph_inputs(condition, tensors, dict(zip(slots, carries)))
        answer: Operand = operation.walk.nested(builder).read(condition, given, condition.outputs)[0]
        return answer

    def read_body(builder: traced.Builder, tensors: list[Operand], carries: list[Computed]) -> list[Operand]:
        given = variables.graph_inputs(variables.body, tensors, dict(zip(slots, carries)))
        return operation.walk.nested(builder).read(
            variables.body, given, [variables.body.outputs[slot] for slot in slots]
        )

    results = list(operation.inputs)
    initial = [results[slot] for slot in slots]
    carries = traced.while_loop(
        operation.builder, test, read_body, list(variables.tensors().values()), initial
    )
    for slot, carry in zip(slots, carries):
        results[slot] = carry
    return results
