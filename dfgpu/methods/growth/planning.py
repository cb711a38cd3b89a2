"""Fitting an elimination to the memory budget, or refusing it.

What does not fit is cut three ways, the cheapest first: the batch is solved a part at a time;
tables are recomputed from checkpoints; and a few variables are *sliced*, so that the rest is
solved once for each of their joint values. Only slicing changes which samples a seed gives.
"""

import collections
import math
from typing import NamedTuple

from dfgpu.backend import MAX_ELEMENTS, Backend, format_bytes
from dfgpu.errors import TooLargeError
from dfgpu.flow.checkpoints import Schedule, schedule
from dfgpu.methods.growth.graphs import Hopeless, ordered
from dfgpu.methods.growth.potentials import Potentials
from dfgpu.methods.growth.pruning import WARM_SPREAD
from dfgpu.methods.growth.steps import Elimination, eliminate_along
from dfgpu.methods.growth.tree import Tree
from dfgpu.methods.problem import Problem
from dfgpu.methods.records import Plan
from dfgpu.models import QuadraticModel
from dfgpu.models.inputs import real_number

# For each member, in the units of `grouping`: about five minutes of one core.
_MOST_COST = 3e11
_CPU_TABLE_BYTES = 4500 << 20
_SPARE_BYTES = 1 << 30
# A cold dense model is sliced until a slice takes about a second in logs, or there are this many.
_FLOPS_IN_LOGS, _PRUNED_SLICES = 2.0**28, 512
_ALWAYS_ROOM = 8 << 20


class Route(NamedTuple):
    potentials: Potentials
    elimination: Elimination
    sliced: list[int]
    members_at_once: int
    checkpoints: Schedule
    # Room for the laws that drawing tabulates.
    spare_entries: int
    pruned: bool


class _Sizes:
    """Entries that each step allocates and keeps waiting, for one member.

    `fat_flops` are those of the largest product of two halves.
    """

    def __init__(self, elimination: Elimination) -> None:
        volume, waiting = elimination.tree.volume, list[int]()
        self.made, self.live, self.largest, self.flops = list[int](), list[int](), 1, 0.0
        self.fat_flops = 0.0
        for step in elimination.steps:
            out = volume(step.scope)
            built = [volume(o.scope) for o in step.operands if o.terms or len(o.tables) != 1]
            sizes = [volume(operand.scope) for operand in step.operands]
            self.live.append(sum(waiting))
            self.made.append(out + sum(built))
            self.largest = max(self.largest, out, *sizes)
            flops = 2.0 * out * volume(set(step.group).intersection(step.operands[-1].scope))
            self.flops += flops
            self.fat_flops = max(self.fat_flops, flops * step.fat)
            waiting[len(waiting) - step.takes :] = [out]

    def fitted(self, members: int, room: int) -> tuple[Schedule, int]:
        """Checkpoints, and the peak bytes with a step's temporaries."""
        working = 2 * 8 * members * self.largest
        made, live = ([8 * members * size for size in sizes] for sizes in (self.made, self.live))
        chosen = schedule(made, live, lambda: room - working)
        return chosen, chosen.peak + working


def _slow_when_cold(potentials: Potentials, sizes: _Sizes) -> bool:
    """Whether most of the work is one large product that may have to be taken entry by entry."""
    large = sizes.fat_flops > max(_FLOPS_IN_LOGS, sizes.flops / 4)
    return large and potentials.total_spread(slice(None)) > WARM_SPREAD


def _too_wide(problem: Problem, backend: Backend, need: str) -> TooLargeError:
    way_out = "clamp some variables with evidence"
    if isinstance(problem.model, QuadraticModel):
        way_out = (
            "use method 'mps' for a square lattice or 'annealed' for any graph, as 'auto' does"
        )
    return TooLargeError(
        f"the model is too wide for exact sampling: {need}; "
        f"the memory budget is {format_bytes(backend.budget())}; {way_out}"
    )


def _most_shared(elimination: Elimination, largest: int) -> int:
    """The variable whose slicing shrinks the most of the large tables."""
    tree, weights = elimination.tree, collections.Counter[int]()
    for step in elimination.steps:
        for scope in (step.scope, *(operand.scope for operand in step.operands)):
            if 8 * (size := tree.volume(scope)) >= largest:
                weights.update(dict.fromkeys(scope, size))
    return tree.variables[max(weights, key=lambda position: (weights[position], position))]


def _fit(sizes: _Sizes, members: int, backend: Backend) -> tuple[int, Schedule, int] | None:
    """(members at once, checkpoints, bytes), unless even one member is too large."""
    checkpoints, needed = sizes.fitted(members, _ALWAYS_ROOM)
    if len(checkpoints.starts) == 1 and needed <= _ALWAYS_ROOM and backend.fits(needed):
        return members, checkpoints, needed
    budget = backend.budget()
    # Recomputing a thin product costs little more than storing it; a large GEMM is worth keeping.
    room = budget if 2 * sizes.fat_flops > sizes.flops else backend.comfortable(_CPU_TABLE_BYTES)
    whole = 8 * (sum(sizes.made) + 2 * sizes.largest)
    at_once = max(min(members, room // whole, MAX_ELEMENTS // sizes.largest), 1)
    checkpoints, needed = sizes.fitted(at_once, room)
    # Free memory wavers from run to run; rounding it keeps that from changing the slices.
    steady = budget if backend.memory else 1 << max(budget.bit_length() - 1, 0)
    fits = sizes.largest <= MAX_ELEMENTS and sizes.fitted(1, min(room, steady))[1] <= steady
    return (at_once, checkpoints, needed) if fits else None


def plan(problem: Problem, backend: Backend, *, effort: float = 1.0) -> Plan:
    """`effort` multiplies the work that is accepted, by default some minutes for each member."""
    potentials, members = Potentials(problem), problem.members
    most_cost = _MOST_COST * backend.speed * real_number("effort", effort)
    try:
        graph, tree = ordered(potentials, problem.model.sizes, 100 * most_cost)
    except Hopeless as error:
        size = format_bytes(8 << math.ceil(error.bits))
        need = f"it needs tables of 2^{error.bits:.0f} entries ({size}) or more"
        raise _too_wide(problem, backend, need) from None
    sliced, variable_sizes, uncut = list[int](), problem.model.sizes.tolist(), None
    pruned = False
    while True:
        elimination = eliminate_along(potentials, tree, 1 if sliced else members)
        sizes, slices = _Sizes(elimination), math.prod(variable_sizes[v] for v in sliced)
        uncut = uncut or sizes
        cost = slices * elimination.cost / (1 if sliced else members)
        fitted = _fit(sizes, 1 if sliced else members, backend)
        # Only width is a reason to refuse: not length, nor slicing an accepted model for speed.
        affordable = pruned or cost <= most_cost or slices * sizes.largest <= 1 << 22
        cold = elimination.in_logs and _slow_when_cold(potentials, sizes)
        unwieldy = cold and slices < _PRUNED_SLICES and cost <= 4 * most_cost
        if fitted and affordable and not unwieldy:
            break
        if not affordable or len(tree.sizes) <= 1:
            needed = uncut.fitted(1, 0)[1]
            exactly = f" ({needed:,} bytes)" if needed < 1e21 else ""
            need = f"it needs {format_bytes(needed)}{exactly} and {uncut.flops:.2g} flops"
            more = f", at least effort={cost / most_cost * effort:.2g}" if not affordable else ""
            raise _too_wide(problem, backend, need + more)
        pruned = pruned or (cold and fitted is not None)
        sliced.append(_most_shared(elimination, sizes.largest))
        tree = Tree(graph, [v for v in tree.variables if v != sliced[-1]], variable_sizes)
    at_once, checkpoints, needed = fitted
    details = {
        "steps": len(elimination.steps),
        "largest_table": sizes.largest,
        "arithmetic": "logs" if elimination.in_logs else "plain",
        "slices": slices,
        **({"sliced": sorted(sliced)} if sliced else {}),
        "segments": len(checkpoints.starts) * -(-members // at_once),
    }
    spare = max(at_once * sizes.largest, min(backend.memory or _SPARE_BYTES, _SPARE_BYTES) // 32)
    route = Route(
        potentials, elimination, sliced, at_once, checkpoints, spare, pruned and elimination.in_logs
    )
    work = members * slices * sizes.flops
    return Plan("growth", True, needed, work, backend.name, details, route=route)
