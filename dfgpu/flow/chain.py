"""A Markov chain given by explicit transition matrices."""

import copy
from typing import Any

import numpy as np

from dfgpu.backend import Array, spans
from dfgpu.errors import DfgpuError, whole_number
from dfgpu.flow.arithmetic import Arithmetic, safe_log
from dfgpu.flow.batching import batch_length, in_member
from dfgpu.flow.draw import draw
from dfgpu.flow.prior import Edges, Mover, Stage
from dfgpu.models.inputs import real_array


def checked_laws(name: str, values: Any) -> np.ndarray:
    """Probabilities that sum to 1 along the last axis."""
    laws = real_array(name, values)
    if laws.ndim == 0 or laws.size == 0:
        raise DfgpuError(f"{name} must be an array of probabilities")
    if laws.min() < 0:
        where = ", ".join(map(str, np.unravel_index(laws.argmin(), laws.shape)))
        raise DfgpuError(f"{name}[{where}] is {laws.min()}; a probability cannot be negative")
    sums = laws.sum(axis=-1, keepdims=True)
    if np.abs(sums - 1).max() > 1e-6:
        worst = np.unravel_index(np.abs(sums - 1).argmax(), sums.shape)
        row = f"row {', '.join(map(str, worst[:-1]))} of " if laws.ndim > 1 else ""
        raise DfgpuError(f"{row}{name} sums to {sums[worst]:.9g}, not 1; divide it by its sum")
    laws /= sums
    return laws


class MarkovChain:
    """A prior with start law `initial` and `transitions[x, x']` = p(x'|x).

    `transitions` is one matrix used for `steps` steps, or one for each step, (steps, S, S).
    A batch adds a leading axis to `initial`, or to the second form.
    """

    def __init__(self, initial: Any, transitions: Any, steps: int | None = None) -> None:
        start, matrices = checked_laws("initial", initial), checked_laws("transitions", transitions)
        if start.ndim > 2 or not 2 <= matrices.ndim <= 4:
            raise DfgpuError("give initial as (S,) and transitions as (S, S) or (steps, S, S)")
        if matrices.shape[-2:] != start.shape[-1:] * 2:
            raise DfgpuError(f"initial has shape {start.shape} but transitions {matrices.shape}")
        if matrices.ndim == 2 and steps is None:
            raise DfgpuError("with one transition matrix, say how many steps: steps=...")
        self.batch = batch_length(
            initial=len(start) if start.ndim == 2 else None,
            transitions=len(matrices) if matrices.ndim == 4 else None,
        )
        self._initial = np.atleast_2d(start)
        self._matrices = matrices.reshape((1,) * (4 - matrices.ndim) + matrices.shape)
        given = self._matrices.shape[1]
        self.steps = whole_number("steps", given if steps is None else steps)
        if given not in (1, self.steps):
            raise DfgpuError(f"steps is {steps} but there are {given} transition matrices")
        self._stages: dict[tuple[int, Arithmetic], Stage] = {}

    def num_states(self, t: int) -> int:
        return int(self._initial.shape[1])

    def log_initial(self) -> np.ndarray:
        return np.asarray(safe_log(np, self._initial))

    def stages(self, start: int, stop: int, arithmetic: Arithmetic) -> list[Stage]:
        keys = [(t % self._matrices.shape[1], arithmetic) for t in range(start, stop)]
        for key in keys:
            if key not in self._stages:
                self._stages[key] = _DenseStep(self._matrices[:, key[0]], arithmetic)
        return [self._stages[key] for key in keys]

    def kernel_bytes(self, *, in_logs: bool) -> int:
        return self._matrices.nbytes

    def edges(self, t: int) -> Edges:
        matrix = self._matrices[:, t % self._matrices.shape[1]]
        sources, targets = np.nonzero(matrix.any(axis=0))
        return Edges(sources, targets, safe_log(np, matrix[:, sources, targets]))

    def member(self, number: int) -> "MarkovChain":
        one = copy.copy(self)
        one._initial = self._initial[None, number % len(self._initial)]
        one._matrices = self._matrices[None, number % len(self._matrices)]
        one.batch, one._stages = None, {}
        return one

    def __repr__(self) -> str:
        return f"MarkovChain({self.num_states(0):,} states, {self.steps:,} steps)"


class _DenseStep:
    steps = 1

    def __init__(self, matrices: np.ndarray, arithmetic: Arithmetic) -> None:
        self._arithmetic, self.choices = arithmetic, matrices.shape[2]
        self._matrices = arithmetic.from_weights(arithmetic.backend.asarray(matrices))

    def _times(self, values: Array, matrices: Array) -> Array:
        backend, matmul = self._arithmetic.backend, self._arithmetic.matmul
        # A matrix that the batch shares meets all members in one product.
        rows = values[None, :, :] if matrices.shape[0] == 1 else values[:, None, :]
        bands = spans(matrices.shape[2], max(16 * backend.piece // matrices.shape[1], 64))
        parts = backend.map(lambda band: matmul(rows, matrices[:, :, band]), bands)
        return backend.xp.reshape(backend.xp.concat(parts, axis=2), (-1, matrices.shape[2]))

    def push(self, law: Array) -> Array:
        return self._times(law, self._matrices)

    def pull(self, desirability: Array) -> Array:
        return self._times(desirability, self._matrices.mT)

    def mover(self, desirability: Array, chains: int) -> Mover:
        arithmetic, matrices = self._arithmetic, self._matrices
        backend, sources = arithmetic.backend, matrices.shape[1]
        rows = backend.xp.reshape(matrices, (-1, self.choices))

        def move(member: Array, state: Array, uniform: Array) -> list[Array]:
            ahead = desirability
            if ahead.shape[0] > 1:
                ahead = backend.take(ahead, member)
            prior = backend.take(rows, in_member(state, member, matrices, sources))
            return [draw(backend, arithmetic.relative(arithmetic.multiply(prior, ahead)), uniform)]

        return move
