"""The reference for the frameworks that trace: a program's steps, run on one sample at a time.

All samples take a step before any takes the next. So a step with batch statistics can see the real elements of all of
them, as the rows of one batch, which is the one way in which `exact` is meant to differ from a plain loop.
"""

import math
import re
from dataclasses import dataclass

import numpy as np

_STEP = 3e-3
_NOISE = 1e-6
_NOISE_COUNT = 1009
# Steps whose last digits depend on the order of a sum, or on how a compiler fuses them. The results of others are
# not disturbed, so that a fault in how `exact` breaks a true tie is not put down to rounding.
_ROUNDS = re.compile(
    r"conv|dense|linear|@|matmul|dot|einsum|sum|mean|prod|av(era)?g|softm|norm|var|std|moments|resize|interpolate"
    r"|sample|fft|attention|lstm|gru|rnn|scan|loss|entropy|sin|cos|tanh|exp|log|sigmoid|elu|silu|/",
    re.IGNORECASE,
)


@dataclass
class Outcome:
    outputs: list
    """For each sample, the list of its outputs."""
    gradients: dict | None
    """By a weight's name, or by (sample, field). None if they were not asked for."""
    state: dict


class Loop:
    def __init__(self, framework, model, program, samples, *, only_weights):
        self._only_weights = only_weights
        self._framework = framework
        self._model = model
        self._program = program
        self._places = {}
        for position, sample in enumerate(samples):
            for field, array in enumerate(sample):
                self._places[position, field] = array[None]
        self._count = len(samples)

    def run(self, route="loop", *, grad):
        return self._outcome(self._prepare(route, grad), list(self._places.values()))

    def disturbed(self, trials, *, grad):
        """Yield outcomes that differ from the plain one by rounding alone."""
        function = self._prepare("loop", grad)
        generator = np.random.default_rng(0)
        for _ in range(trials):
            noise = generator.normal(0, _NOISE, _NOISE_COUNT).astype(np.float32)
            yield self._outcome(function, [*self._places.values(), noise])

    def slope(self, name, direction):
        """The loss's derivative along a direction of one weight or input, by a central difference."""
        function = self._prepare("loop", grad=False)
        before = self._model.state()
        losses = []
        for step in (-_STEP, _STEP):
            places = dict(self._places)
            if name in places:
                places[name] = places[name] + step * direction
            else:
                self._model.set_state(before | {name: before[name] + step * direction})
            outputs = self._outcome(function, list(places.values())).outputs
            self._model.set_state(before)
            floats = [y.astype(np.float64) for row in outputs for y in row if is_float(y)]
            losses.append(sum(np.hypot(1, y[np.isfinite(y)] - 0.3).sum() for y in floats))
        return (losses[1] - losses[0]) / (2 * _STEP)

    def _prepare(self, route, grad):
        floats = [index for index, x in enumerate(self._places.values()) if is_float(x)]
        if self._only_weights:
            floats = []
        return self._model.prepare(self._steps, route, differentiated=floats if grad else None)

    def _outcome(self, function, arrays):
        before = self._model.state()
        try:
            outputs, gradients = function(arrays)
            state = self._model.state()
        finally:
            self._model.set_state(before)
        for index, place in enumerate(self._places):
            if index in (gradients or {}):
                gradients[place] = gradients.pop(index)[0]
        return Outcome(outputs, gradients, state)

    def _steps(self, tensors):
        noise = tensors[-1] if len(tensors) > len(self._places) else None
        scopes = [{**self._framework.namespace(), "self": self._model.layers} for _ in range(self._count)]
        for (position, field), tensor in zip(self._places, tensors):
            scopes[position][f"v{field}"] = self._with_noise(tensor, noise, field)
        for number, step in enumerate(self._program.steps, start=2):
            if step.pooled:
                self._run_pooled(step, scopes)
            for scope in scopes:
                if not step.pooled:
                    exec(step.code, scope)
                if _ROUNDS.search(step.code + repr(step.attributes)):
                    scope[step.defines] = self._with_noise(scope[step.defines], noise, number)
        outputs = []
        loss = 0.0
        for scope in scopes:
            outputs.append([scope[name] for name in self._program.outputs])
            loss += sum(self._framework.loss(y) for y in outputs[-1] if is_float(y))
        return loss, outputs

    def _run_pooled(self, step, scopes):
        arrays = self._framework.arrays
        (name,) = step.reads
        rank = len(scopes[0][name].shape)
        channel = self._framework.channel_axis % rank
        order = [axis for axis in range(rank) if axis != channel] + [channel]
        moved = [arrays.transpose(scope[name], order) for scope in scopes]
        shape = [-1] + [1] * (rank - 1)
        shape[channel] = moved[0].shape[-1]
        rows = [arrays.reshape(x, shape) for x in moved]
        together = {**scopes[0], name: arrays.concat(rows, axis=0)}
        exec(step.code, together)
        start = 0
        for scope, x, own in zip(scopes, moved, rows):
            part = together[step.defines][start : start + own.shape[0]]
            y = arrays.transpose(arrays.reshape(part, x.shape), np.argsort(order).tolist())
            # Paddle 3.3 indexes a transposed view wrongly, and the real layer gives none.
            scope[step.defines] = arrays.reshape(arrays.reshape(y, [-1]), y.shape)
            start += own.shape[0]

    def _with_noise(self, x, noise, number):
        if noise is None or not is_float(x):
            return x
        arrays = self._framework.arrays
        count = math.prod(x.shape)
        start = 37 * number
        repeated = arrays.concat([noise] * (2 + count // _NOISE_COUNT), axis=0)
        return x * (1 + arrays.reshape(repeated[start : start + count], x.shape))


def is_float(x):
    return "float" in str(x.dtype)
