"""The forward and backward recursions of Decision Flow, in one arithmetic.

    forward     a_0 = pi_0                a_{t+1}(x') = sum_x a_t(x) exp(-q_t(x)) p_t(x'|x)
    backward    z_T = target / a_T        z_t(x) = exp(-q_t(x)) sum_x' p_t(x'|x) z_{t+1}(x')

Here the target is normalised and each time's least cost is taken out; `Flow` puts both back.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from dfgpu.backend import Array, spans
from dfgpu.flow.arithmetic import Arithmetic
from dfgpu.flow.checkpoints import Checkpoints, Schedule, schedule
from dfgpu.flow.costs import StateCosts
from dfgpu.flow.prior import Prior, Stage

# Plain weights are at most 1 and steps never amplify them, so underflow costs at most 1e-308 for
# each operation. Beside a weight above this floor, that is nothing.
TRUSTED_WEIGHT = 1e-250
_CPU_TABLE_BYTES = 2500 << 20
_CACHE_BYTES = 512 << 20
# The target, both ends' tables, a step's input and a draw's running totals.
_WORKING_TABLES = 6


def stages_between(
    prior: Prior, costs: StateCosts | None, start: int, stop: int, arithmetic: Arithmetic
) -> list[Stage]:
    if costs is None:
        return prior.stages(start, stop, arithmetic)
    return costs.stages(prior, start, stop, arithmetic)


def table_schedule(
    prior: Prior, times: list[int], members: int, arithmetic: Arithmetic
) -> tuple[Schedule, int]:
    """Checkpoints for desirabilities at `times` (descending), and the whole job's bytes."""
    sizes = [8 * members * prior.num_states(t) for t in times]
    fixed = _WORKING_TABLES * max(sizes) + prior.kernel_bytes(in_logs=arithmetic.is_log)
    backend = arithmetic.backend
    chosen = schedule(
        sizes[1:], sizes, lambda: backend.comfortable(_CPU_TABLE_BYTES + fixed) - fixed
    )
    return chosen, chosen.peak + fixed


class Recursions:
    """a_t and z_t at any time, computed on demand from the nearest time that was kept."""

    def __init__(
        self, prior: Prior, costs: StateCosts | None, log_target: Array, arithmetic: Arithmetic
    ) -> None:
        self.prior, self.costs, self.arithmetic = prior, costs, arithmetic
        self.log_target = log_target
        self.initial = self.by_pieces(
            arithmetic.from_log, arithmetic.backend.asarray(prior.log_initial())
        )
        self.final = self.push(self.initial, 0, prior.steps)
        self.terminal = self.by_pieces(self._divide, log_target, self.final)
        self._laws = {0: self.initial, prior.steps: self.final}
        self._desirabilities = {prior.steps: self.terminal}
        everything = 8 * math.prod(self.terminal.shape) * prior.steps
        self._keep_every = max(-(-everything // _CACHE_BYTES), 1)

    def by_pieces(self, function: Callable[..., Array], *tables: Array) -> Array:
        """An elementwise function of (members, states) tables."""
        backend = self.arithmetic.backend
        members, states = max(table.shape[0] for table in tables), tables[0].shape[1]
        out = backend.empty((members, states))

        def fill(part: slice) -> None:
            out[:, part] = function(*(table[:, part] for table in tables))

        backend.map(fill, spans(states, max(backend.piece // members, 256)))
        return out

    def reached(self, law: Array) -> Array:
        """Where a law's value can be relied on and is not zero."""
        return law > (-math.inf if self.arithmetic.is_log else TRUSTED_WEIGHT)

    def _divide(self, log_target: Array, final: Array) -> Array:
        xp, arithmetic = self.arithmetic.backend.xp, self.arithmetic
        divisor = xp.where(self.reached(final), final, math.inf)
        return log_target - divisor if arithmetic.is_log else xp.exp(log_target) / divisor

    def unreached_log_target(self) -> np.ndarray | None:
        """The log target at the states that a_T misses, -inf elsewhere; None if it misses none."""
        backend, reached = self.arithmetic.backend, self.reached(self.final)
        if bool(backend.xp.all(reached)):
            return None
        return backend.to_numpy(backend.xp.where(reached, -math.inf, self.log_target))

    def stages(self, start: int, stop: int) -> list[Stage]:
        return stages_between(self.prior, self.costs, start, stop, self.arithmetic)

    def push(self, law: Array, start: int, stop: int) -> Array:
        for stage in self.stages(start, stop):
            law = stage.push(law)
        return law

    def pull(self, desirability: Array, start: int, stop: int) -> Array:
        for stage in reversed(self.stages(start, stop)):
            desirability = stage.pull(desirability)
        return desirability

    def law(self, t: int) -> Array:
        """a_t"""
        known = next(time for time in range(t, -1, -1) if time in self._laws)
        while known + self._keep_every <= t:
            later = known + self._keep_every
            self._laws[later], known = self.push(self._laws[known], known, later), later
        return self.push(self._laws[known], known, t)

    def desirability(self, t: int) -> Array:
        """z_t"""
        kept = self._desirabilities
        known = next(time for time in range(t, self.prior.steps + 1) if time in kept)
        while known - self._keep_every >= t:
            earlier = known - self._keep_every
            kept[earlier], known = self.pull(kept[known], earlier, known), earlier
        return self.pull(kept[known], t, known)

    def replay(self, start: int) -> tuple[list[Stage], Checkpoints[Array]]:
        """The stages from `start`, last first, and the desirability after each."""
        stages = self.stages(start, self.prior.steps)[::-1]
        times = (self.prior.steps - np.cumsum([0, *(stage.steps for stage in stages)])).tolist()
        chosen, _ = table_schedule(self.prior, times, self.terminal.shape[0], self.arithmetic)
        self.arithmetic.backend.require(
            chosen.peak, "keeping this flow's desirabilities", "use fewer steps or a smaller batch"
        )
        pulls = Checkpoints(
            self.terminal, lambda z, k: stages[k].pull(z), len(stages), chosen.starts
        )
        return stages, pulls

    @functools.cached_property
    def whole_replay(self) -> tuple[list[Stage], Checkpoints[Array]]:
        return self.replay(0)
