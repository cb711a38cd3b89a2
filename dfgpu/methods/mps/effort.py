"""Choosing chi, and what else to change when a proposal fails.

Three things go wrong, and each has its remedy. Cuts drop too much: raise chi. The weights are
even but a phase is lost: balance the cuts, and draw in float64. The weights of a row span more
than float64 can tell apart: propose at a warmer temperature, which the weights correct.
"""

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from dfgpu.methods.corrected import Attempt, Target
from dfgpu.methods.mps import costs
from dfgpu.methods.mps.cells import Bonds, Grid
from dfgpu.methods.mps.trial import Effort, Trial
from dfgpu.methods.sampler import Progress

# Typical beta |J| of a proposal. The first is nearly always safe; colder ones follow if it is.
_COLDER = (3.5, 5.0, 7.0, 10.0, 14.0, 20.0, 40.0, 80.0, 320.0, math.inf)
_WARMER = (2.5, 1.8)
_GOOD_ESS, _WARMED_ESS, _FAITHFUL_ESS, _FAIR_ESS, _LEAST_ESS = 0.96, 0.9, 0.8, 0.1, 0.02
# Where cuts drop less than the first, rounding may be the larger error; below the second, it is.
_ROUNDED, _NOTHING = 1e-10, 1e-15
# Flops of a sweep, past which a good ESS is not worth bettering.
_COSTLY = 1e11
_FALLBACKS = 3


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
        self._coldness = Bonds(target.fields, target.edges, target.couplings).coldness().max()
        # By temperature, the ESS and effort of the last proposal that fell short.
        self._others: dict[float, tuple[float, Effort]] = {}

    def __iter__(self) -> Iterator[Attempt]:
        self._trial = self._make(Effort(self._sizes[0], _COLDER[0]))
        self._least_log_z = self._trial.least_log_z()
        for coldness in _COLDER:
            yield from self._raising_chi(coldness, self._trial.effort.chi)
            if self._trial.warmth.min() == 1 or self._trial.faithful < _FAITHFUL_ESS:
                break
        # A warmer one helps only where rounding, and not the cuts, spoilt the warmest so far.
        if coldness == _COLDER[0] and self._trial.dropped < _ROUNDED:
            for coldness in _WARMER:
                if self._coldness > coldness:
                    yield from self._raising_chi(coldness, self._sizes[0])
        ranked = sorted(self._others.values(), key=lambda pair: -pair[0])[:_FALLBACKS]
        for rank, (ess, effort) in enumerate(ranked):
            if ess >= _LEAST_ESS or not rank:
                yield from self._plain_then_balanced(effort, _LEAST_ESS)

    def _try(self, effort: Effort) -> Trial:
        if self._trial.effort != effort:
            self._trial = self._make(effort)
            self._least_log_z = np.maximum(self._least_log_z, self._trial.least_log_z())
        return self._trial

    def _plain_then_balanced(self, effort: Effort, least_ess: float) -> Iterator[Attempt]:
        yield self._try(effort).attempt(least_ess, self._least_log_z, self._check)
        careful = self._trial.balanced() if self._trial.ess >= least_ess else None
        if careful and self._try(careful).ess >= least_ess:
            yield self._trial.attempt(least_ess, self._least_log_z, self._check)

    def _raising_chi(self, coldness: float, first: int) -> Iterator[Attempt]:
        # With a fair proposal in hand, a colder one is worth only a little more effort.
        fair = [2 * effort.chi for ess, effort in self._others.values() if ess >= _FAIR_ESS]
        last = max(first, max(fair, default=self._sizes[-1]))
        sizes = [chi for chi in self._sizes if first <= chi <= last]
        for level, chi in enumerate(sizes):
            trial, aim = self._try(Effort(chi, coldness)), _aim(self._grid, chi)
            least = _WARMED_ESS if trial.warmth.min() < 1 else aim
            if trial.faithful >= aim and trial.ess >= least:
                yield from self._plain_then_balanced(trial.effort, 1 - 2 * (1 - least))
            else:
                self._others[coldness] = trial.ess, trial.effort
                if trial.faithful >= aim:
                    return
            # A step up in chi seldom cuts the scatter of the log weights to under a quarter.
            scatter = trial.pilot.log_weights(trial.warmth).var(axis=1).max()
            hopeless = scatter > 4.0 ** (len(sizes) - level)
            costly = costs.sweep_work(self._grid, 2 * chi) > _COSTLY
            if trial.dropped < _NOTHING or (hopeless and costly):
                return
