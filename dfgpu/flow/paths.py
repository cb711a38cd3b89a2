"""Running many chains forward under the controlled kernel."""

import functools
from collections.abc import Callable

from dfgpu.backend import Array, Streams
from dfgpu.flow.batching import chain_pieces, in_member, member_of_chains
from dfgpu.flow.draw import Categorical
from dfgpu.flow.prior import Mover
from dfgpu.flow.recursions import Recursions


def run_chains(
    recursions: Recursions,
    key: int,
    rows: range,
    *,
    whole_paths: bool,
    advance: Callable[[float], None] = lambda _: None,
) -> Array:
    """State indices (members, rows, times): at every time, or at the last alone.

    `advance` is told each share of the work as it is done.
    """
    arithmetic, prior = recursions.arithmetic, recursions.prior
    backend, members = arithmetic.backend, recursions.terminal.shape[0]
    xp, (stages, pulls) = backend.xp, recursions.whole_replay
    out = backend.empty((members, len(rows), prior.steps + 1 if whole_paths else 1), xp.int64)
    weights = recursions.by_pieces(arithmetic.multiply, recursions.initial, pulls.last)
    starts = Categorical(backend, arithmetic.relative(weights))
    choices = max((stage.choices for stage in stages), default=1)
    pieces = chain_pieces(backend, members, len(rows), max(2 * backend.piece // (choices + 4), 16))

    def run(piece: tuple[slice, slice], movers: list[Mover], first: int, share: float) -> None:
        some, part = piece
        streams = Streams.for_rows(backend, key, range(members)[some], rows[part])
        member = member_of_chains(backend, some, part)
        column = first if whole_paths else 0
        shape = (some.stop - some.start, part.stop - part.start, -1)
        if first == 0:
            law = in_member(xp.zeros_like(member), member, weights, 1)
            trail = [starts.draw(streams.uniform(0), law)]
        else:
            trail = [xp.reshape(out[some, part, column], (-1,))]
        t = first
        for move in movers:
            moved = move(member, trail[-1], streams.uniform(t + 1))
            t += len(moved)
            trail = [*trail, *moved] if whole_paths else moved[-1:]
        # A few rows at a time, so that turning the paths sideways stays within the cache.
        for offset in range(0, len(trail), 16):
            block = xp.stack(trail[offset : offset + 16])
            at = column + offset
            out[some, part, at : at + block.shape[0]] = xp.reshape(block.T, shape)
        advance(share / len(pieces))

    t = 0
    for steps, desirabilities in pulls.backwards():
        chains = members * len(rows)
        movers = [stages[k].mover(desirabilities[k - steps.start], chains) for k in steps[::-1]]
        share = len(steps) / len(stages) if stages else 1.0
        backend.map(functools.partial(run, movers=movers, first=t, share=share), pieces)
        t += sum(stages[k].steps for k in steps)
        movers.clear()
    return out
