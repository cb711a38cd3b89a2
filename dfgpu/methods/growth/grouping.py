"""Grouping consecutive eliminations into steps, each one matrix product, at the least cost.

Costs are rough nanoseconds on one core. They are constants, never measured at run time, so that
a plan is the same on every machine.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from dfgpu.methods.growth.tree import Tree

NOMINAL_CHAINS = 50_000
_STEP, _SMALL_PRODUCT = 8e4, 200.0
_BUILT_ENTRY, _MOVED_ENTRY, _MULTIPLY_ADD, _EXPONENTIAL = 3.0, 1.3, 0.046, 7.0
_USUAL_CHOICES, _MOST_CHOICES = 128, 1 << 20
# From this many choices on, a product in logs is tried as a rescaled matmul.
RESCALED_CHOICES = 32
_TABULATED_ENTRIES = 1 << 19
_ALWAYS_JOINT = 1 << 13


class Form(Enum):
    """How a step's inputs are arranged for the product."""

    JOINT = "all in one table, summed over the group"
    MATRIX = "the largest table as it is, and all else in a small matrix"
    SPLIT = "the remaining variables in two halves, one for each operand"


class Grouped(NamedTuple):
    group: range
    form: Form
    cost: float


def worth_tabulating(contexts: float, choices: int, chains: int) -> bool:
    """Whether chains so outnumber a step's contexts that their laws are best totalled first."""
    return 2 * contexts <= chains and (choices > 64 or contexts * choices <= _TABULATED_ENTRIES)


@dataclass(frozen=True)
class Costs:
    tree: Tree
    members: int
    in_logs: bool
    # For each position, the other positions of its terms on three or more variables.
    bound: dict[int, set[int]]

    def _draw(self, out: float, choices: int) -> float:
        if worth_tabulating(self.members * out, choices, NOMINAL_CHAINS):
            search = NOMINAL_CHAINS * (12 + 2.5 * math.log2(choices))
            return search + self.members * out * choices * (4 if choices <= 32 else 6)
        return NOMINAL_CHAINS * (20 + choices * (2.5 if choices <= 32 else 6))

    def _product(self, first: float, second: float, out: float, inner: float, fat: bool) -> float:
        stack = first * second / (out * inner**2)
        moved = _MOVED_ENTRY * (second + 2 * out) + _SMALL_PRODUCT * stack
        if not self.in_logs:
            return moved + _MULTIPLY_ADD * out * inner
        if fat:
            return moved + _MULTIPLY_ADD * out * inner + _EXPONENTIAL * (first + second + out)
        return moved + _EXPONENTIAL * out * (inner + 1)

    def windows(self, last: int) -> Iterator[Grouped]:
        """Each group that ends at `last`, in its cheapest form."""
        tree, volume, scope = self.tree, self.tree.volume, self.tree.scopes[last]
        out, choices, nested = float(volume(scope)), 1, True
        dense = 2 * len(scope) >= len(tree.sizes) - last > 8
        touched, bound, incoming = set[int](), set[int](), set[int]()
        for first in range(last, -1, -1):
            choices *= tree.sizes[first]
            if first < last:
                nested = nested and len(tree.scopes[first]) == len(scope) + last - first
                if choices > (_MOST_CHOICES if nested or dense else _USUAL_CHOICES):
                    return
                if first not in incoming and not tree.scopes[first] <= scope:
                    return
            touched |= tree.later[first] & scope
            bound.update(self.bound.get(first, ()))
            incoming.discard(first)
            incoming.update(tree.children[first])
            tables = sorted((tree.scopes[child] for child in incoming), key=volume)
            cost, form = self._cheapest(scope, out, choices, touched, bound, tables)
            total = _STEP + self.members * cost + self._draw(out, choices)
            yield Grouped(range(first, last + 1), form, total)

    def _cheapest(
        self,
        scope: set[int],
        out: float,
        choices: int,
        touched: set[int],
        bound: set[int],
        tables: list[set[int]],
    ) -> tuple[float, Form]:
        volume, joint = self.tree.volume, out * choices
        best = joint * (_BUILT_ENTRY + (_EXPONENTIAL if self.in_logs else 0.7)), Form.JOINT
        if joint * self.members <= _ALWAYS_JOINT:
            return best
        if tables:
            small = touched.union(*tables[:-1]) & scope if len(tables) > 1 else touched
            matrix, inner = volume(small) * choices, volume(tables[-1] - scope)
            size = volume(tables[-1])
            product = self._product(matrix / choices * inner, size, out, inner, fat=False)
            if (cost := _BUILT_ENTRY * matrix + product) < best[0]:
                best = cost, Form.MATRIX
        half = max(volume(bound.union(*tables) & scope), math.sqrt(out))
        if half < out:
            sides = choices * out / half, choices * half
            product = self._product(*sides, out, choices, fat=choices >= RESCALED_CHOICES)
            if (cost := _BUILT_ENTRY * sum(sides) + product) < best[0]:
                best = cost, Form.SPLIT
        return best


def cheapest_groups(costs: Costs) -> list[Grouped]:
    """The best cut of the order into groups, by dynamic programming over its positions."""
    totals, lasts = [0.0], []
    for last in range(len(costs.tree.sizes)):
        best = min(costs.windows(last), key=lambda window: totals[window.group.start] + window.cost)
        totals.append(totals[best.group.start] + best.cost)
        lasts.append(best)
    groups, end = [], len(lasts)
    while end:
        groups.append(lasts[end - 1])
        end = groups[-1].group.start
    return groups[::-1]
