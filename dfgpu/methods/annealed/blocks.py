"""The order of a sweep: spins that share no edge are updated together."""

import itertools
from typing import NamedTuple

import numpy as np

# From this mean degree over N on, a matmul with all spins beats gathering the neighbours.
_DENSE_SHARE = 0.08
_DENSE_BLOCK = 24


class Block(NamedTuple):
    """Consecutive spins of the sweep, whose fields come from one product.

    `slots` says which coefficient stands at each place of that product's matrix. A sparse block
    multiplies its gathered `neighbours` (spins, degree), and is one colour. A dense block
    multiplies all spins; its `colours` are then updated in turn, and `inner` holds the couplings
    to its own earlier spins, which `slots` leaves out.
    """

    sites: slice
    slots: np.ndarray
    neighbours: np.ndarray | None = None
    colours: tuple[slice, ...] = ()
    inner: np.ndarray | None = None


def is_dense(count: int, num_edges: int) -> bool:
    return 2 * num_edges > _DENSE_SHARE * count * count


def _adjacency(count: int, tails: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The arcs sorted by tail, and where each spin's arcs start."""
    starts = np.concatenate([[0], np.cumsum(np.bincount(tails, minlength=count))])
    return np.argsort(tails, kind="stable"), starts


def _greedy_colours(count: int, edges: np.ndarray) -> np.ndarray:
    arcs, starts = _adjacency(count, edges[:, 1])
    earlier, colours = edges[arcs, 0], np.zeros(count, dtype=np.int64)
    for site, (first, last) in enumerate(itertools.pairwise(starts.tolist())):
        taken = set(colours[earlier[first:last]].tolist())
        colours[site] = next(colour for colour in itertools.count() if colour not in taken)
    return colours


def sweep_blocks(
    count: int, edges: np.ndarray, has_field: np.ndarray, most_sites: int
) -> tuple[np.ndarray, list[Block]]:
    """The spin at each place of the sweep, and the blocks.

    Coefficients are numbered: the couplings, then the fields, then a zero. A field is a coupling
    to one more spin, number `count`, which stays +1.
    """
    colours = _greedy_colours(count, edges)
    degrees = np.bincount(edges.ravel(), minlength=count) + has_field
    order = np.lexsort((-degrees, colours))
    place, fielded = np.argsort(order), np.flatnonzero(has_field)
    ends, numbers, zero = place[edges], np.arange(len(edges)), len(edges) + count
    tails = np.concatenate([ends[:, 0], ends[:, 1], place[fielded]])
    heads = np.concatenate([ends[:, 1], ends[:, 0], np.full(fielded.size, count)])
    slots = np.concatenate([numbers, numbers, len(edges) + fielded])
    bounds = np.concatenate([[0], np.cumsum(np.bincount(colours))]).tolist()
    if is_dense(count, len(edges)):
        matrix = np.full((count, count + 1), zero)
        matrix[tails, heads] = slots
        return order, _dense_blocks(matrix, bounds, zero)
    arcs, starts = _adjacency(count, tails)
    heads, slots = np.append(heads[arcs], count), np.append(slots[arcs], zero)
    blocks, degrees = [], degrees[order]
    for first, end in itertools.pairwise(bounds):
        while first < end:
            degree = max(int(degrees[first]), 1)
            stop = min(first + max(4 * most_sites // max(degree, 4), 1), end)
            # Spins of far lower degree would be mostly padding.
            stop = first + max(int(np.sum(2 * degrees[first:stop] + 4 > degree)), 1)
            at = starts[first:stop, None] + np.arange(degree)
            at = np.where(at < starts[first + 1 : stop + 1, None], at, -1)
            blocks.append(Block(slice(first, stop), slots[at], heads[at]))
            first = stop
    return order, blocks


def _dense_blocks(matrix: np.ndarray, bounds: list[int], zero: int) -> list[Block]:
    blocks, cuts = [], [0]
    for bound in bounds[1:]:
        cuts.append(bound)
        if bound - cuts[0] >= _DENSE_BLOCK or bound == bounds[-1]:
            sites = slice(cuts[0], bound)
            own = matrix[sites, sites]
            earlier = np.tri(len(own), k=-1, dtype=bool)
            inner = np.where(earlier, own, zero)
            own[earlier] = zero
            colours = tuple(slice(a - cuts[0], b - cuts[0]) for a, b in itertools.pairwise(cuts))
            blocks.append(Block(sites, matrix[sites], None, colours, inner))
            cuts = [bound]
    return blocks
