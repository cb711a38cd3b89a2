"""Choosing chi, and what else to change when a proposal fails.

Three things go wrong, and each has its remedy. Cuts drop too much: raise chi. The weights are
even but a phase is lost: balance the cuts, and draw in float64. The weights of a row span more
than float64 can tell apart: propose at a warmer temperature, which the weights correct.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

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

# The largest beta |J| of a proposal. Colder ones are tried first, for as long as they gain.
_COLDER = (5.0, 7.0, 10.0, 14.0, 20.0, 28.0, 40.0, 80.0, 320.0, math.inf)
_WARMER = (3.5, 2.5, 1.8)
# A model that is colder by less than this factor is proposed as it is.
_NEAR = 1.2
# Up to this sum of a spin's beta |J| and beta |h|, float32 draws as well as float64.
_MILD = 6.5
_GOOD_ESS, _WARMED_ESS, _LEAST_ESS = 0.96, 0.9, 0.02
_MOST_MISSED = 1e-5
# Where cuts drop less than this, rounding may be the larger error: in float64, and in float32.
_ROUNDED, _SINGLE_ROUNDED = 1e-10, 1e-4
# Flops of a sweep, past which a good ESS is not worth bettering.
_COSTLY = 1e11
_FALLBACKS = 3


@dataclass(frozen=True)
class Effort:
    """With a `pattern` (members, N), cuts are balanced between it and its flip."""

    chi: int
    coldness: float
    balanced: bool = False
    pattern: np.ndarray | None = field(default=None, compare=False)


class Trial:
    """The proposal at one effort, a first look at it, and its cross-check."""

    def __init__(self, target: Target, grid: Grid, effort: Effort, progress: Progress) -> None:
        self.effort, self._target, self._grid, self._progress = effort, target, grid, progress
        bonds = Bonds(target.fields, target.edges, target.couplings)
        excess = np.maximum(bonds.strongest() / effort.coldness, 1.0)
        self.warmth = np.where(excess > _NEAR, 1 / excess, 1.0)
        self._bonds = bonds.scaled(self.warmth)
        self._reach = float((self._bonds.pull() + np.abs(self._bonds.fields)).max())
        self._single = (
            self._reach <= _MILD and not effort.balanced and effort.chi < costs.widest_bond(grid)
        )
        self._guide, self.dropped = self._swept(grid, "solving")
        self.pilot = Pilot.drawn(target, self._guide, costs.PILOT, derive_key(0, "pilot"))
        # Against the target, and against the law that the proposal was made for.
        self.ess, self.faithful = self.pilot.ess(), self.pilot.ess(self.warmth)

    def _swept(self, grid: Grid, task: str) -> tuple[Chains, float]:
        chi, pattern = self.effort.chi, self.effort.pattern
        dtype = np.float32 if self._single else np.float64
        advance = functools.partial(self._progress, f"{task} at chi = {chi}")
        with self._target.backend.working():
            found = sweep(grid, self._bonds, chi, pattern, dtype, advance)
        fall = grid.spins.shape[2] * (self._reach + math.log(2))
        return Chains(self._target.backend, found, fall), found.dropped

    def balanced(self) -> Effort | None:
        """The same with more care, if there is any to take."""
        # Without fields the two phases are equal already, and a lone spin belongs to neither.
        counts = (self._bonds.pull() > 0) & self._target.fields.any(axis=1, keepdims=True)
        if not (counts.any() or (self._single and self.dropped < _SINGLE_ROUNDED)):
            return None
        return replace(self.effort, balanced=True, pattern=self.pilot.pattern() * counts)

    def _details(self) -> dict[str, Any]:
        problem, details = self._target.problem, dict[str, Any](chi=self.effort.chi)
        if self.effort.balanced:
            details["balanced"] = True
        if self.warmth.min() < 1:
            details["proposal_beta"] = np.asarray(
                problem.shown(self.warmth * problem.betas)
            ).tolist()
        return details

    def attempt(self, least_ess: float, check: bool) -> Attempt:
        target, guide = self._target, self._guide
        particles = costs.CHECKED * (1 if self.ess > 0.5 else 8)
        if self.warmth.min() < 1 or (self._reach > _MILD and self.dropped):
            # Cold weights are even but for rare states, and a run may meet none of those.
            guide.unseen = 0.6
        if not check or self.ess < least_ess / 2:
            return Attempt(guide, self._details(), costs.CHECKED, least_ess)
        witness, _ = self._swept(self._grid.turned(), "cross-checking")
        other = Pilot.drawn(target, witness, costs.CHALLENGERS, derive_key(0, "challenge"))
        # States that a proposal never draws leave no scatter, however long the run. A gap between
        # the two directions, beyond their noise, measures their share.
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


class Search:
    """Proposals whose pilots look right, by rising effort; then the best of the others."""

    def __init__(
        self, target: Target, grid: Grid, sizes: Sequence[int], check: bool, progress: Progress
    ) -> None:
        self._make = functools.partial(Trial, target, grid, progress=progress)
        self._grid, self._sizes, self._check = grid, sizes, check
        self._strongest = np.abs(target.couplings).max(initial=0)
        # By temperature, the ESS and effort of the last proposal that fell short.
        self._others: dict[float, tuple[float, Effort]] = {}

    def __iter__(self) -> Iterator[Attempt]:
        self._trial = self._make(Effort(self._sizes[0], _COLDER[0]))
        for coldness in _COLDER:
            yield from self._raising_chi(coldness)
            if self._trial.warmth.min() == 1 or self._trial.faithful < _LEAST_ESS:
                break
        for coldness in _WARMER:
            # These help only where it was rounding, and not the cuts, that spoilt the last one.
            if self._strongest > _NEAR * coldness and self._trial.dropped < _ROUNDED:
                yield from self._raising_chi(coldness)
        ranked = sorted(self._others.values(), key=lambda pair: -pair[0])[:_FALLBACKS]
        for rank, (ess, effort) in enumerate(ranked):
            if ess >= _LEAST_ESS or not rank:
                yield from self._plain_then_balanced(effort, _LEAST_ESS)

    def _try(self, effort: Effort) -> None:
        if self._trial.effort != effort:
            self._trial = self._make(effort)

    def _plain_then_balanced(self, effort: Effort, least_ess: float) -> Iterator[Attempt]:
        self._try(effort)
        yield self._trial.attempt(least_ess, self._check)
        if self._trial.ess >= least_ess and (careful := self._trial.balanced()):
            self._try(careful)
            if self._trial.ess >= least_ess:
                yield self._trial.attempt(least_ess, self._check)

    def _raising_chi(self, coldness: float) -> Iterator[Attempt]:
        """Starts from the chi that the last temperature ended on."""
        while True:
            chi, *larger = self._sizes
            self._try(effort := Effort(chi, coldness))
            trial, aim = self._trial, _aim(self._grid, chi)
            scatter = trial.pilot.log_weights(trial.warmth).var(axis=1).max()
            # A step up in chi seldom cuts the scatter of the log weights to under a quarter.
            hopeless = scatter > 4.0 ** len(self._sizes)
            costly = costs.sweep_work(self._grid, 2 * chi) > _COSTLY
            spent = not larger or trial.dropped < 1e-15 or (hopeless and costly)
            least = _WARMED_ESS if trial.warmth.min() < 1 else aim
            if trial.faithful >= aim and trial.ess >= least:
                yield from self._plain_then_balanced(effort, 1 - 2 * (1 - least))
            else:
                self._others[coldness] = trial.ess, effort
                spent = spent or trial.faithful >= aim
            if spent:
                return
            self._sizes = larger
