"""Marginals and pair moments of a joint law that is held as one table."""

import functools
from collections.abc import Sequence

import numpy as np

from dfgpu.backend import Array, Backend
from dfgpu.flow.tables import Table
from dfgpu.models import Model


@functools.lru_cache(maxsize=64)
def _digits(sizes: tuple[int, ...]) -> np.ndarray:
    """(joint values, variables)"""
    return np.indices(sizes).reshape(len(sizes), int(np.prod(sizes))).T


def _halves(backend: Backend, law: Table, sizes: Sequence[int]) -> tuple[Array, list[np.ndarray]]:
    """The law as a matrix (members, slow half, fast half), and each half's digits."""
    shape, cut = tuple(sizes[v] for v in law.scope), len(law.scope) // 2
    digits = [_digits(shape[:cut]), _digits(shape[cut:])]
    return backend.xp.reshape(law.values, (-1, len(digits[0]), len(digits[1]))), digits


def marginals_of(backend: Backend, law: Table, sizes: Sequence[int], width: int) -> Array:
    """(members, variables of the scope, width), padded with zeros."""
    xp, (matrix, digits) = backend.xp, _halves(backend, law, sizes)
    parts = []
    for axis, half in zip((2, 1), digits, strict=True):
        sums = xp.sum(matrix, axis=axis)
        if half.shape[1] == 1:
            padding = backend.full((sums.shape[0], width - len(half)), 0.0)
            parts += [sums, padding]
        else:
            chosen = (half[:, :, None] == np.arange(width)).reshape(len(half), -1)
            parts.append(sums @ backend.asarray(chosen.astype(float)))
    return xp.reshape(xp.concat(parts, axis=1), (matrix.shape[0], len(law.scope), width))


def pair_moments(backend: Backend, law: Table, sizes: Sequence[int], model: Model) -> Array:
    """The mean of v_i v_j for all i and j of the scope, (members, variables, variables)."""
    xp, (matrix, digits) = backend.xp, _halves(backend, law, sizes)
    slow, fast = (backend.asarray(model.values(half).astype(float)) for half in digits)
    across = slow.T @ (matrix @ fast)
    upper = [(slow.T * xp.sum(matrix, axis=2)[:, None, :]) @ slow, across]
    lower = [across.mT, (fast.T * xp.sum(matrix, axis=1)[:, None, :]) @ fast]
    return xp.concat([xp.concat(upper, axis=2), xp.concat(lower, axis=2)], axis=1)
