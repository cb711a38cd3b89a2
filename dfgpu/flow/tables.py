"""Tables over named variables, and their product as batched matmuls in cache-sized tiles."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dfgpu.backend import Array, Backend, spans
from dfgpu.flow.arithmetic import Arithmetic

Scope = tuple[int, ...]
# The batch's axis goes by this name among the variables, which are numbered from 0.
BATCH = -1


class Table(NamedTuple):
    """`values` (members, entries) over `scope`, whose last variable is the fastest.

    A table of one member stands for the whole batch.
    """

    values: Array
    scope: Scope


def digit_offsets(
    scope: Sequence[int], sizes: Sequence[int], strides: Mapping[int, int]
) -> np.ndarray:
    """For each joint value of `scope`, the sum of its digits times their strides (0 if none)."""
    offsets = np.zeros(1, dtype=np.int64)
    for variable in reversed(scope):
        steps = np.arange(sizes[variable]) * strides.get(variable, 0)
        offsets = (steps[:, None] + offsets).ravel()
    return offsets


def strides_of(scope: Sequence[int], sizes: Sequence[int]) -> dict[int, int]:
    strides, stride = {}, 1
    for variable in reversed(scope):
        strides[variable] = stride
        stride *= sizes[variable]
    return strides


def merge_runs(
    scopes: Sequence[Scope], size: Mapping[int, int]
) -> tuple[list[list[int]], dict[int, int]]:
    """Merge variables that stand side by side wherever they occur: few long axes copy faster.

    Returns each scope as a list of runs, named by their first variable, and the runs' sizes.
    """
    scopes = [tuple(v for v in scope if size[v] > 1) for scope in scopes]
    places = [{v: k for k, v in enumerate(scope)} for scope in scopes]
    lengths: dict[int, int] = {}
    seen: set[int] = set()
    for scope in scopes:
        head = previous = None
        for v in scope:
            if v not in seen:
                seen.add(v)
                joined = previous is not None and all(
                    place.get(v, -2) == place.get(previous, -3) + 1 for place in places
                )
                if head is None or not joined:
                    head, lengths[v] = v, 1
                lengths[head] *= size[v]
            previous = v
    return [[v for v in scope if v in lengths] for scope in scopes], lengths


def _sizes(sizes: Sequence[int], *scopes: Scope) -> dict[int, int]:
    return {v: sizes[v] for scope in scopes for v in scope}


def reordered(backend: Backend, table: Table, scope: Scope, sizes: Sequence[int]) -> Table:
    """The same table with its variables in another order."""
    if scope == table.scope:
        return table
    xp, members = backend.xp, table.values.shape[0]
    (old, new), lengths = merge_runs([table.scope, scope], _sizes(sizes, scope))
    shaped = xp.reshape(table.values, (members, *(lengths[run] for run in old)))
    moved = xp.permute_dims(shaped, (0, *(old.index(run) + 1 for run in new)))
    return Table(xp.reshape(moved, (members, -1)), scope)


def _summed_middle(arithmetic: Arithmetic, values: Array) -> Array:
    backend, (outer, middle, inner) = arithmetic.backend, values.shape

    def total(rows: slice) -> Array:
        if arithmetic.is_log:
            part = values[rows, ...]
            if inner < 16 and middle <= 32:
                # Reductions are slow unless the axes that remain are the long, fast ones.
                flat = backend.xp.reshape(backend.xp.permute_dims(part, (1, 0, 2)), (-1,))
                sums = arithmetic.sum(backend.xp.reshape(flat, (middle, -1)), 0)
                return backend.xp.reshape(sums, (-1, inner))
            return arithmetic.sum(part, 1)
        ones = backend.full(middle, 1.0)
        return (values[rows, :, 0] @ ones)[:, None] if inner == 1 else ones @ values[rows, ...]

    parts = backend.map(total, spans(outer, 2 * backend.piece // (middle * inner)))
    return parts[0] if len(parts) == 1 else backend.xp.concat(parts)


def summed_to(arithmetic: Arithmetic, table: Table, scope: Scope, sizes: Sequence[int]) -> Table:
    """The table summed over every variable that is not in `scope`."""
    if scope == table.scope:
        return table
    backend, members = arithmetic.backend, table.values.shape[0]
    kept = tuple(v for v in table.scope if v in scope)
    (runs, staying), lengths = merge_runs([table.scope, kept], _sizes(sizes, table.scope))
    values, before = table.values, 1
    for run in runs:
        if run in staying:
            before *= lengths[run]
        else:
            shaped = backend.xp.reshape(values, (members * before, lengths[run], -1))
            values = backend.xp.reshape(_summed_middle(arithmetic, shaped), (members, -1))
    return reordered(backend, Table(values, kept), scope, sizes)


def product(
    arithmetic: Arithmetic, tables: Sequence[Table], scope: Scope, sizes: Sequence[int]
) -> Table:
    """The product over `scope` of tables whose variables are in the same order as there.

    It grows from the fastest variable up, so that many small tables cost only a few passes.
    """
    backend, xp = arithmetic.backend, arithmetic.backend.xp
    axis = {v: k for k, v in enumerate(scope, start=1)}
    by_slowest: dict[Scope, Array] = {}
    for table in sorted(tables, key=lambda t: [-axis[v] for v in t.scope]):
        shape = [table.values.shape[0]] + [1] * len(scope)
        for v in table.scope:
            shape[axis[v]] = sizes[v]
        values, slowest = xp.reshape(table.values, tuple(shape)), table.scope[:1]
        if slowest in by_slowest:
            values = arithmetic.multiply(by_slowest[slowest], values)
        by_slowest[slowest] = values
    factors = list(by_slowest.values()) or [backend.full((1,) * (len(scope) + 1), arithmetic.one)]
    total = functools.reduce(arithmetic.multiply, factors)
    whole = (total.shape[0], *(sizes[v] for v in scope))
    if total.shape != whole:
        total = xp.broadcast_to(total, whole)
    return Table(xp.reshape(total, (whole[0], -1)), scope)


class _Operand(NamedTuple):
    shape: tuple[int, ...]
    axes: tuple[int, ...]
    inner: int


class _Tile(NamedTuple):
    left: tuple[slice, ...]
    right: tuple[slice, ...]
    out: tuple[slice, ...]
    stack: int
    shape: tuple[int, ...]


class _Layout(NamedTuple):
    swap: bool
    left: _Operand
    right: _Operand
    out: _Operand
    tiles: list[_Tile]


def _tile_lengths(
    operands: list[list[int]], lengths: dict[int, int], sides: list[list[int]], piece: int
) -> dict[int, int]:
    """Shorten the slowest axes until a tile fits a piece, but keep each matmul efficient."""
    tile = dict(lengths)
    out = operands[2]
    inner = math.prod(length for run, length in lengths.items() if run not in out)
    narrowest = min(max(4 * inner, 128), 2048)

    def extent(runs: list[int]) -> int:
        return math.prod(tile[run] for run in runs)

    for runs in sorted(operands, key=extent, reverse=True):
        for run in runs:
            excess = -(-max(map(extent, operands)) // piece)
            if run in out and excess > 1:
                spare = min((extent(s) // narrowest for s in sides if run in s), default=excess)
                tile[run] = -(-tile[run] // max(min(excess, spare), 1))
    return tile


@functools.lru_cache(maxsize=1024)
def _layout(scopes: tuple[Scope, ...], sizes: tuple[tuple[int, int], ...], piece: int) -> _Layout:
    (left, right, out), lengths = merge_runs(scopes, dict(sizes))
    # The operand that owns the result's fastest axis goes right, so the product needs no turning.
    swap = next((run in left for run in reversed(out) if (run in left) != (run in right)), False)
    if swap:
        left, right = right, left
    shared = [run for run in out if run in left and run in right]
    rows, columns = ([r for r in side if r in out and r not in shared] for side in (left, right))
    inner = [run for run in right if run not in out]
    tile = _tile_lengths([left, right, out], lengths, [rows, columns], piece)
    result = shared + rows + columns

    def operand(runs: list[int], source: list[int], order: list[int]) -> _Operand:
        shape = tuple(lengths[run] for run in runs)
        size = math.prod(lengths[run] for run in inner)
        return _Operand(shape, tuple(source.index(run) for run in order), size)

    tiles = []
    for cuts in itertools.product(*(spans(lengths[run], tile[run]) for run in out)):
        cut = dict(zip(out, cuts, strict=True))
        width = {run: part.stop - part.start for run, part in cut.items()}
        first, second = (tuple(cut.get(r, slice(None)) for r in side) for side in (left, right))
        stack = math.prod(width[run] for run in shared)
        tiles.append(_Tile(first, second, cuts, stack, tuple(width[run] for run in result)))
    return _Layout(
        swap,
        operand(left, left, shared + rows + inner),
        operand(right, right, shared + columns + inner),
        operand(out, result, out),
        tiles,
    )


def contract(
    arithmetic: Arithmetic, left: Table, right: Table, scope: Scope, sizes: Sequence[int]
) -> Table:
    """The product of two tables, summed over the variables they share that are not in `scope`."""
    backend = arithmetic.backend
    xp, members = backend.xp, max(left.values.shape[0], right.values.shape[0])
    named = [(BATCH, *t.scope) if t.values.shape[0] > 1 else t.scope for t in (left, right)]
    size = {BATCH: members, **_sizes(sizes, left.scope, right.scope)}
    plan = _layout((*named, (BATCH, *scope)), tuple(size.items()), backend.piece)
    if plan.swap:
        left, right = right, left
    first = xp.reshape(left.values, plan.left.shape)
    second = xp.reshape(right.values, plan.right.shape)

    def multiplied(tile: _Tile) -> Array:
        shape = (tile.stack, -1, plan.left.inner)
        rows = xp.reshape(xp.permute_dims(first[(*tile.left, ...)], plan.left.axes), shape)
        columns = xp.reshape(xp.permute_dims(second[(*tile.right, ...)], plan.right.axes), shape)
        result = arithmetic.matmul(rows, columns.mT)
        return xp.permute_dims(xp.reshape(result, tile.shape), plan.out.axes)

    if len(plan.tiles) == 1 and math.prod(plan.out.shape) <= 1024:
        return Table(xp.reshape(multiplied(plan.tiles[0]), (members, -1)), scope)
    out = backend.empty(plan.out.shape)
    # NumPy copies along the last axis, which is slow when that is very short.
    short = plan.out.shape[-1] <= 4 and plan.out.axes[-1] != len(plan.out.axes) - 1

    def fill(tile: _Tile) -> None:
        target, result = out[tile.out], multiplied(tile)
        if short:
            for k in range(result.shape[-1]):
                target[..., k] = result[..., k]
        else:
            target[...] = result

    backend.map(fill, plan.tiles)
    return Table(xp.reshape(out, (members, -1)), scope)
