"""Choosing chi, and what else to change when a proposal fails.

Three things go wrong, and each has its remedy. Cuts drop too much: raise chi. The weights are
even but a phase is lost: balance the cuts, and draw in float64. The weights of a row span more
than float64 can tell apart: propose at a warmer temperature, which the weights correct.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dfgpu.backend import derive_key
from dfgpu.flow.estimates import Estimate
from dfgpu.methods.corrected import Attempt, Target
from dfgpu.methods.mps import costs
from dfgpu.methods.mps.boundary import sweep
from dfgpu.methods.mps.cells import Bonds, Grid
from dfgpu.methods.mps.chains import Chains
from dfgpu.methods.mps.challenge import Pilot, missed_mass
from dfgpu.methods.sampler import Progress

# The largest beta |J| of a proposal, in the order tried. Rounding is harmless at the first.
_COLDNESS = (5.0, 7.0, 10.0, 14.0, 20.0, 28.0, 40.0, 80.0, 320.0, math.inf)
# Up to this sum of a spin's beta |J| and beta |h|, float32 draws as well as float64.
_MILD = 6.5
_GOOD_ESS, _LEAST_ESS, _MOST_MISSED = 0.96, 0.02, 1e-5
# Flops of a sweep, past which a good ESS is not worth bettering.
_COSTLY = 1e11
_FALLBACKS = 2


class Effort(NamedTuple):
    """With a `pattern` (members, N), cuts are balanced between it and its flip."""

    chi: int
    coldness: float
    pattern: np.ndarray | None = None


class Trial:
    """The proposal at one effort, a first look at it, and its cross-check."""

    def __init__(self, target: Target, grid: Grid, effort: Effort, progress: Progress) -> None:
        self.effort, self._target, self._grid, self._progress = effort, target, grid, progress
        bonds = Bonds(target.fields, target.edges, target.couplings)
        self.warmth = np.minimum(effort.coldness / np.maximum(bonds.strongest(), 1.0), 1.0)
        self._bonds = bonds.scaled(self.warmth)
        self._guide, self.dropped = self._swept(grid, "solving")
        self.pilot = Pilot.drawn(target, self._guide, costs.PILOT, derive_key(0, "pilot"))
        self.ess = self.pilot.ess()

    def _swept(self, grid: Grid, task: str) -> tuple[Chains, float]:
        chi, _, pattern = self.effort
        reach = float((self._bonds.pull() + np.abs(self._bonds.fields)).max())
        single = reach <= _MILD and pattern is None and chi < costs.widest_bond(grid)
        dtype = np.float32 if single else np.float64
        advance = functools.partial(self._progress, f"{task} at chi = {chi}")
        with self._target.backend.working():
            found = sweep(grid, self._bonds, chi, pattern, dtype, advance)
        fall = grid.spins.shape[2] * (reach + math.log(2))
        return Chains(self._target.backend, found, fall), found.dropped

    def balanced(self) -> Effort:
        # Without fields the two phases are equal already, and a lone spin belongs to neither.
        counts = (self._bonds.pull() > 0) & self._target.fields.any(axis=1, keepdims=True)
        return self.effort._replace(pattern=self.pilot.pattern() * counts)

    def _details(self) -> dict[str, Any]:
        problem, details = self._target.problem, dict[str, Any](chi=self.effort.chi)
        if self.effort.pattern is not None:
            details["balanced"] = True
        if self.warmth.min() < 1:
            details["proposal_beta"] = np.asarray(
                problem.shown(self.warmth * problem.betas)
            ).tolist()
        return details

    def attempt(self, least_ess: float, check: bool) -> Attempt:
        target, guide = self._target, self._guide
        particles = costs.CHECKED * (1 if self.ess > 0.5 else 8)
        if not check or self.ess < least_ess / 2:
            return Attempt(guide, self._details(), costs.CHECKED, least_ess)
        witness, _ = self._swept(self._grid.turned(), "cross-checking")
        other = Pilot.drawn(target, witness, costs.CHALLENGERS, derive_key(0, "challenge"))
        # Weights that are even but for rare ones show next to no scatter, and yet are off by the
        # share of those. A gap between the two directions, beyond their noise, measures it.
        first, second = self.pilot.estimate(), other.estimate()
        gaps = np.abs(first.log_z - second.log_z)
        gap = float((gaps * (gaps > 4 * np.hypot(first.log_z_error, second.log_z_error))).max())
        # A wider gap must fail the cross-check, and not be excused by it.
        guide.rounding = min(gap, 1 / costs.CHECKED)

        def doubt(found: Estimate) -> str | None:
            missed = missed_mass(target, guide, other, found.log_z, found.ess).max()
            if missed > _MOST_MISSED:
                return f"it misses states that hold at least {missed:.2g} of the probability"
            return None

        return Attempt(guide, self._details(), particles, least_ess, lambda: witness, doubt)


def _aim(grid: Grid, chi: int) -> float:
    """The ESS at which to stop raising chi. The loss that is allowed grows with the lattice."""
    if costs.sweep_work(grid, chi) > _COSTLY:
        return _GOOD_ESS
    return max(1 - 0.005 * max(grid.spins.size / 4096, 1), _GOOD_ESS)


def attempts(
    target: Target, grid: Grid, sizes: Sequence[int], check: bool, progress: Progress
) -> Iterator[Attempt]:
    """Proposals whose pilots look right, by rising effort; then the best of the others."""
    others: list[tuple[float, Effort]] = []
    made: list[Trial] = []

    def tried(effort: Effort) -> Trial:
        if not made or made[0].effort is not effort:
            made.clear()
            made.append(Trial(target, grid, effort, progress))
        return made[0]

    def plain_then_balanced(effort: Effort, least_ess: float) -> Iterator[Attempt]:
        yield tried(effort).attempt(least_ess, check)
        if made[0].ess >= least_ess and tried(made[0].balanced()).ess >= least_ess:
            yield made[0].attempt(least_ess, check)

    for coldness in _COLDNESS:
        for level, chi in enumerate(sizes):
            trial = tried(effort := Effort(chi, coldness))
            warmed, dropped = trial.warmth.min() < 1, trial.dropped
            ess, faithful = trial.ess, trial.pilot.ess(trial.warmth)
            scatter = trial.pilot.log_weights(trial.warmth).var(axis=1).max()
            del trial
            if ess >= (0.9 if warmed else _aim(grid, chi)):
                yield from plain_then_balanced(effort, 0.8)
            else:
                others.append((ess, effort))
                if warmed and faithful >= _GOOD_ESS:
                    break
            # A step up in chi seldom cuts the scatter of the log weights to under a quarter.
            hopeless = scatter > 4.0 ** (len(sizes) - level)
            if dropped < 1e-15 or (hopeless and costs.sweep_work(grid, 2 * chi) > _COSTLY):
                break
        sizes = sizes[level:]
        if not warmed or faithful < _LEAST_ESS:
            break
    others.sort(key=lambda pair: pair[0])
    for rank, (ess, effort) in enumerate(others[::-1][:_FALLBACKS]):
        if ess >= _LEAST_ESS or not rank:
            yield from plain_then_balanced(effort, _LEAST_ESS)
