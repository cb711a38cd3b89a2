"""The categorical draw, as a pure function of weights and uniforms in [0, 1).

The rule is always the same: the choice is the number of running totals that do not exceed
uniform * total. So a weight of zero is never chosen.
"""

import functools

import numpy as np

from dfgpu.backend import Array, Backend

# Up to this many choices, running totals come faster from a matmul than from a scan.
_FEW = 64


@functools.lru_cache(maxsize=256)
def _running_sum_matrix(backend: Backend, choices: int) -> Array:
    return backend.asarray(np.tri(choices))


def _running_totals(backend: Backend, weights: Array) -> Array:
    """Along the last axis of (rows, K)."""
    if weights.shape[1] <= _FEW:
        return weights @ _running_sum_matrix(backend, weights.shape[1]).T
    return backend.xp.cumulative_sum(weights, axis=1)


def draw(backend: Backend, weights: Array, uniforms: Array) -> Array:
    """One int64 choice from each row of `weights` (n, K), which need not sum to 1."""
    xp, (count, choices) = backend.xp, weights.shape
    if choices > _FEW:
        return Categorical(backend, weights).draw(uniforms, backend.arange(count))
    # Choices go first, so that the comparison and the count run along long rows.
    totals = _running_sum_matrix(backend, choices) @ weights.T
    passed = totals[:-1, :] <= totals[-1, :] * uniforms
    return xp.astype(xp.sum(xp.astype(passed, xp.int8), axis=0, dtype=xp.int8), xp.int64)


def draw_bit(weight_0: Array, weight_1: Array, uniforms: Array) -> Array:
    """`draw` for two choices: True where the second is chosen."""
    return weight_0 <= (weight_0 + weight_1) * uniforms


class Categorical:
    """Laws (rows, K) that many draws share: totalled once, then searched in log K gathers."""

    def __init__(self, backend: Backend, weights: Array) -> None:
        self._backend, self._choices = backend, weights.shape[1]
        totals = _running_totals(backend, weights)
        self._sums = backend.xp.asarray(totals[:, -1], copy=True)
        self._totals = backend.xp.reshape(totals, (-1,))

    def draw(self, uniforms: Array, rows: Array) -> Array:
        """One int64 choice for each uniform (n,), from the law in that entry of `rows` (n,)."""
        xp = self._backend.xp
        level = uniforms * xp.take(self._sums, rows)
        first = rows * self._choices
        position, width = first, self._choices
        while width > 1:
            half = width // 2
            passed = xp.take(self._totals[half - 1 :], position) <= level
            step = xp.astype(passed, xp.int64)
            if half > 1:
                step *= half
            step += position
            position, width = step, width - half
        return position - first
