"""Elimination orders, found from the graph's shape alone so that labels do not matter.

Sweeps suit lattices and other geometric graphs; least fill suits trees and irregular ones.
"""

import heapq
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

Graph = Mapping[int, set[int]]

# Tables of more bits than this are out of any machine's reach, however they are cut up.
HOPELESS_BITS = 64
# Trying one more order for a vertex takes as long as eliminating this many table entries.
_SWEEP_EFFORT, _FILL_EFFORT = 8e3, 6e4


class Order(NamedTuple):
    """`entries` sums the tables that the order makes, and `bits` is log2 of the largest."""

    entries: float
    bits: float
    vertices: list[int]


def levels(graph: Graph, root: int) -> dict[int, int]:
    """Distances from `root`, in the order reached."""
    distance, front = {root: 0}, [root]
    while front:
        level = distance[front[0]] + 1
        front = sorted({u for v in front for u in graph[v] if u not in distance})
        distance.update(dict.fromkeys(front, level))
    return distance


def _farthest(graph: Graph, distance: dict[int, int]) -> int:
    return min(distance, key=lambda v: (-distance[v], len(graph[v]), v))


def _sweep(graph: Graph, bits: Sequence[float], level: dict[int, int], by_level: bool) -> Order:
    """Grow one region, always adding the vertex that widens its frontier least.

    `by_level` finishes each level first, which on a square lattice is the diagonal sweep: its
    tables reach full width only near the middle.
    """
    unseen = {v: sum(bits[u] for u in graph[v]) for v in level}
    seen: set[int] = set()
    done: dict[int, None] = {}
    heap: list[tuple[float, float, int, int]] = []
    width = widest = entries = 0.0

    def offer(v: int) -> None:
        growth = round(unseen[v] - bits[v], 6)
        rank = (level[v], growth) if by_level else (growth, level[v])
        heapq.heappush(heap, (*rank, -len(done), v))

    def reveal(v: int) -> float:
        seen.add(v)
        for u in graph[v]:
            unseen[u] -= bits[v]
            if u in seen and u not in done:
                offer(u)
        offer(v)
        return bits[v]

    width += reveal(next(iter(level)))
    while heap:
        v = heapq.heappop(heap)[-1]
        if v not in done:
            done[v] = None
            width += sum(map(reveal, sorted(graph[v] - seen))) - bits[v]
            widest = max(widest, width)
            entries += 2.0 ** min(width, 900)
    return Order(entries, widest, list(done))


def _least_fill(graph: Graph, bits: Sequence[float], part: list[int], beat: Order) -> Order:
    """Always eliminate the vertex that joins the fewest new pairs; gives up on passing `beat`."""
    around = {v: set(graph[v]) for v in part}

    def score(v: int) -> tuple[float, float, int]:
        near = around[v]
        if len(near) > HOPELESS_BITS:
            return math.inf, len(near), v
        missing = len(near) * (len(near) - 1) - sum(len(near & around[u]) for u in near)
        return missing, round(sum(bits[u] for u in near), 6), v

    scores = {v: score(v) for v in part}
    heap = sorted(scores.values())
    order, entries, widest = [], 0.0, 0.0
    while heap:
        _, width, v = best = heapq.heappop(heap)
        if scores.get(v) != best:
            continue
        entries, widest = entries + 2.0 ** min(width, 900), max(widest, width)
        if entries >= beat.entries or width > HOPELESS_BITS:
            return beat
        near = around.pop(v)
        del scores[v]
        order.append(v)
        for u in near:
            around[u] |= near
            around[u] -= {u, v}
        for u in near:
            scores[u] = score(u)
            heapq.heappush(heap, scores[u])
    return Order(entries, widest, order)


def _other_roots(graph: Graph, first: dict[int, int]) -> Iterator[dict[int, int]]:
    """Levels from the far end, and from vertices spread through the graph."""
    yield levels(graph, _farthest(graph, first))
    reached = list(first)
    for share in (0.5, 0.25, 0.75):
        yield levels(graph, reached[int(share * len(reached))])


def _best_for_component(graph: Graph, bits: Sequence[float], reached: dict[int, int]) -> Order:
    level = levels(graph, _farthest(graph, reached))
    best = _sweep(graph, bits, level, by_level=True)
    if best.entries > _SWEEP_EFFORT * len(level):
        best = min(best, _sweep(graph, bits, level, by_level=False))
    sparse = sum(len(graph[v]) for v in level) < 3 * len(level)
    if best.entries > (_FILL_EFFORT if not sparse else 256) * len(level):
        best = _least_fill(graph, bits, list(level), best)
    if best.entries > 30 * _SWEEP_EFFORT * len(level) and best.bits < HOPELESS_BITS:
        for other, by_level in itertools.product(_other_roots(graph, level), (True, False)):
            best = min(best, _sweep(graph, bits, other, by_level))
    return best


def best_order(graph: Graph, bits: Sequence[float]) -> Order:
    """The cheapest order found. More are tried the more there is to gain, never by a clock."""
    entries, widest, vertices, placed = 0.0, 0.0, [], set[int]()
    for v, near in graph.items():
        if not near:
            vertices.append(v)
        elif v not in placed:
            part = _best_for_component(graph, bits, levels(graph, v))
            entries, widest = entries + part.entries, max(widest, part.bits)
            vertices += part.vertices
            placed.update(part.vertices)
    return Order(entries, widest, vertices)
