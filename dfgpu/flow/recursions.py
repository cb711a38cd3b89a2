"""The forward and backward recursions of Decision Flow, in one arithmetic.

    forward     a_0 = pi_0                a_{t+1}(x') = sum_x a_t(x) exp(-q_t(x)) p_t(x'|x)
    backward    z_T = target / a_T        z_t(x) = exp(-q_t(x)) sum_x' p_t(x'|x) z_{t+1}(x')

Here the target is normalised and each time's least cost is taken out; `Flow` puts both back.
Against underflow, a_t is held multiplied by exp(log_gain[t]), and z_t divided by it.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from dfgpu.backend import Array, spans
from dfgpu.flow.arithmetic import Arithmetic
from dfgpu.flow.checkpoints import Checkpoints, Schedule, schedule
from dfgpu.flow.costs import StateCosts, Weighted
from dfgpu.flow.prior import Prior, Stage

# Plain weights are at most 1 and only rescaling amplifies them, so underflow costs at most 1e-308
# for each operation. Beside a weight above this floor, times that amplification, it is nothing.
TRUSTED_WEIGHT = 1e-250
_RESCALE_EVERY = 8
_MOST_RESCALING = 1e50
_CPU_TABLE_BYTES = 1800 << 20
_CACHE_BYTES = 512 << 20
# The target, both ends' tables, a step's input and a draw's running totals.
_WORKING_TABLES = 6


def stages_between(
    prior: Prior, costs: StateCosts | None, start: int, stop: int, arithmetic: Arithmetic
) -> list[Stage]:
    if costs is None:
        return prior.stages(start, stop, arithmetic)
    return [*costs.stages(prior, start, stop, arithmetic)]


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
        self,
        prior: Prior,
        costs: StateCosts | None,
        log_start: np.ndarray,
        log_target: Array,
        arithmetic: Arithmetic,
    ) -> None:
        self.prior, self.costs, self.arithmetic = prior, costs, arithmetic
        self.log_target, backend = log_target, arithmetic.backend
        self.initial = self.by_pieces(arithmetic.from_log, backend.asarray(log_start))
        self._rescalings: dict[int, Array] = {}
        self.final = self._first_push()
        self.log_gain = self._log_gains()
        self._reached = self.final > self._final_floor()
        self.terminal = self.by_pieces(self._divide, log_target, self.final, self._reached)
        self._laws = {0: self.initial, prior.steps: self.final}
        self._desirabilities = {prior.steps: self.terminal}

    @functools.cached_property
    def _keep_every(self) -> int:
        states = sum(map(self.prior.num_states, range(self.prior.steps)))
        everything, backend = 8 * self.terminal.shape[0] * states, self.arithmetic.backend
        room = _CACHE_BYTES if backend.fits(4 * everything) else backend.budget() // 4
        return max(-(-everything // min(room, _CACHE_BYTES)), 1)

    def _first_push(self) -> Array:
        """a_T. Costs drain plain weights, so every few steps their sum is brought back to 1."""
        if self.costs is None or self.arithmetic.is_log:
            return self.push(self.initial, 0, self.prior.steps)
        xp, law = self.arithmetic.backend.xp, self.initial
        for t in range(0, self.prior.steps, _RESCALE_EVERY):
            if t:
                mass = xp.sum(law, axis=1, keepdims=True)
                self._rescalings[t] = 1 / xp.maximum(mass, 1 / _MOST_RESCALING)
            law = self.push(law, t, min(t + _RESCALE_EVERY, self.prior.steps))
        return law

    def _log_gains(self) -> np.ndarray:
        """The log of all rescaling before each time, (steps + 1, members)."""
        if not self._rescalings:
            return np.zeros((self.prior.steps + 1, 1))
        backend, members = self.arithmetic.backend, self.final.shape[0]
        xp, gains = backend.xp, np.zeros((self.prior.steps + 1, members))
        factors = [xp.broadcast_to(one[:, 0], (members,)) for one in self._rescalings.values()]
        gains[[t + 1 for t in self._rescalings]] = np.log(backend.to_numpy(xp.stack(factors)))
        return np.cumsum(gains, axis=0)

    def floor(self, t: int) -> float:
        """Above this, a weight carried between time t and the end has lost nothing that counts."""
        if self.arithmetic.is_log:
            return -math.inf
        gain = float(np.max(self.log_gain[-1] - self.log_gain[t]))
        return TRUSTED_WEIGHT * math.exp(gain) if gain < 700 else math.inf

    def _final_floor(self) -> Array:
        """`floor` for a_T, tightened where rescaling was great.

        A weight that underflowed early may grow to dominate. So the most that each step can lose
        is pushed along with the law, in units of the floor.
        """
        if self.floor(0) < TRUSTED_WEIGHT * _MOST_RESCALING or self.costs is None:
            return self.floor(0)
        backend = self.arithmetic.backend
        xp, lost = backend.xp, backend.full(self.initial.shape, 1.0)
        most, ceiling = backend.full((), 1.0), 1 / TRUSTED_WEIGHT
        for t, stage in enumerate(
            self.costs.stages(self.prior, 0, self.prior.steps, self.arithmetic)
        ):
            lost = stage.step.push(lost * (stage.factor + 1e-300) + 1) * self._rescalings.get(t, 1)
            most = xp.maximum(most, xp.max(lost))
            lost = xp.minimum(lost, ceiling) + 1
        return xp.where(most < ceiling, lost * TRUSTED_WEIGHT, math.inf)

    def by_pieces(self, function: Callable[..., Array], *tables: Array) -> Array:
        """An elementwise function of (members, states) tables."""
        backend = self.arithmetic.backend
        members, states = max(table.shape[0] for table in tables), tables[0].shape[1]
        out = backend.empty((members, states))

        def fill(part: slice) -> None:
            out[:, part] = function(*(table[:, part] for table in tables))

        backend.map(fill, spans(states, max(backend.piece // members, 256)))
        return out

    def _divide(self, log_target: Array, final: Array, reached: Array) -> Array:
        xp, arithmetic = self.arithmetic.backend.xp, self.arithmetic
        divisor = xp.where(reached, arithmetic.to_log(final), math.inf)
        return arithmetic.from_log(log_target - divisor)

    def unreached_log_target(self) -> np.ndarray | None:
        """The log target where a_T is zero or in doubt, else -inf; None if it is nowhere so."""
        backend = self.arithmetic.backend
        if bool(backend.xp.all(self._reached)):
            return None
        return backend.to_numpy(backend.xp.where(self._reached, -math.inf, self.log_target))

    def stages(self, start: int, stop: int) -> list[Stage]:
        stages = stages_between(self.prior, self.costs, start, stop, self.arithmetic)
        for t in range(start, stop) if self._rescalings else ():
            if t in self._rescalings:
                stages[t - start] = Weighted(
                    stages[t - start], self._rescalings[t], self.arithmetic
                )
        return stages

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
        while known < t and known + self._keep_every <= t:
            later = known + self._keep_every
            self._laws[later], known = self.push(self._laws[known], known, later), later
        return self.push(self._laws[known], known, t)

    def desirability(self, t: int) -> Array:
        """z_t"""
        kept = self._desirabilities
        known = next(time for time in range(t, self.prior.steps + 1) if time in kept)
        while known > t and known - self._keep_every >= t:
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
