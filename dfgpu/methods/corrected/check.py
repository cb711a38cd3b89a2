"""Cross-check, raise the effort, then refuse.

Even weights do not prove that no mode was lost, since a mode that is never proposed is never
weighed. So a guide is also held against the mirror images of its own particles, and against a
witness: a second guide that was made differently. A rival is a guide that need not be right; it
counts only if it finds weight that the first one lacks.
"""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from dfgpu.backend import Array, Backend, Streams, derive_key
from dfgpu.errors import DfgpuError
from dfgpu.flow.arithmetic import safe_log
from dfgpu.flow.estimates import Estimate
from dfgpu.flow.particles import Guide, Proposal
from dfgpu.methods.corrected.runs import Runner, power_of_two
from dfgpu.methods.corrected.sampler import SOUND_POPULATIONS, Corrected
from dfgpu.methods.corrected.target import Target
from dfgpu.methods.records import Plan
from dfgpu.methods.sampler import Progress

FEWEST_POPULATIONS = 32
# The weights of single particles have heavier tails than the means of populations.
_SOUND_PARTICLES = 64
# No unbiased estimate exceeds e^c times the truth more often than e^-c.
_MOST_EXCESS = 9.0
_SIGMAS = 4.0


@dataclass(frozen=True)
class Attempt:
    """A guide at one level of effort, and what it must pass.

    `details` go into the sampler's plan. The check runs `particles` particles, whose ESS must be
    `least_ess`. `witness` makes the second guide, which needs half that ESS. `doubt` is a further
    test, which returns what is wrong or None. `thinning` is particles a row, a power of two; by
    default it keeps the rows worth about half their number or more. `rival` is asked last.
    """

    guide: Guide
    details: dict[str, Any] = field(default_factory=dict)
    particles: int = 1024
    least_ess: float = 0.0
    witness: Callable[[], Guide] | None = None
    doubt: Callable[[Estimate], str | None] | None = None
    thinning: int | None = None
    rival: Callable[[], Guide] | None = None


class Survey(NamedTuple):
    """Weighted means (members, N) of the spins, plain and averaged with each mirror image."""

    estimate: Estimate
    spins: np.ndarray
    mirrored: np.ndarray
    # The variance of one particle's share of `spins - mirrored`.
    variance: np.ndarray


def survey(target: Target, guide: Guide, particles: int, key: int, progress: Progress) -> Survey:
    backend, xp = target.backend, target.backend.xp
    fields = backend.asarray(target.fields[:, None, :])
    free = backend.asarray(1.0 - target.clamped[:, :, None])

    def sums(members: slice, digits: Array, weights: Array) -> Array:
        spins = xp.astype(digits * 2 - 1, xp.float64)
        # Given that the state is s or -s, the mean of the spins is s tanh(h.s).
        lean = xp.tanh(fields[members, ...] @ spins).mT
        means = free[members, ...] * (spins @ xp.concat([weights, weights * lean], axis=2))
        variance = xp.sum(weights * (1 - lean * lean), axis=1)
        return xp.concat([means[:, :, 0], means[:, :, 1], variance], axis=1)

    count = power_of_two(max(particles, FEWEST_POPULATIONS * guide.population))
    block = max(min(count, power_of_two(guide.chains)), guide.population)
    runner = Runner(target, guide, key, block)
    estimate, means = runner.averages(count // block, sums, lambda s: progress("checking", s))
    plain, mirrored = np.hsplit(means[:, :-1], 2)
    return Survey(estimate, plain, mirrored, np.maximum(means[:, -1], 0))


def first_fault(failed: np.ndarray, message: Callable[[int], str]) -> str | None:
    if not failed.any():
        return None
    member = int(failed.argmax())
    return message(member) + (f" (member {member} of the batch)" if len(failed) > 1 else "")


def _sigmas(comparisons: int) -> float:
    """A bound that so many normal deviates all keep about as often as one keeps `_SIGMAS`."""
    return math.sqrt(_SIGMAS**2 + 2 * math.log(max(comparisons, 1)))


def fault_in(seen: Survey, least_ess: float) -> str | None:
    """What is wrong with one guide's particles, taken alone."""
    found, sigmas = seen.estimate, _sigmas(seen.spins.size)
    worth, carriers = np.maximum(found.worth, 1), found.effective_populations
    gap = np.abs(seen.spins - seen.mirrored).max(axis=1, initial=0)
    return (
        first_fault(
            ~(found.ess >= least_ess),
            lambda m: f"its ESS is {found.ess[m]:.3g}, below {least_ess:.3g}",
        )
        or first_fault(
            worth < (_SOUND_PARTICLES if found.particles == found.populations else 0),
            lambda m: f"{found.particles:,} particles are worth only {worth[m]:.3g}",
        )
        or first_fault(
            carriers < SOUND_POPULATIONS,
            lambda m: f"{carriers[m]:.3g} of {found.populations} populations carry the weight",
        )
        or first_fault(
            gap > sigmas * np.sqrt(seen.variance / worth) + sigmas**2 / worth,
            lambda m: "it misses states that are its own samples with every spin flipped",
        )
    )


def disagreement(one: Survey, other: Survey) -> str | None:
    first, second = one.estimate, other.estimate
    error = np.hypot(first.log_z_error, second.log_z_error)
    noise = np.sqrt(1 / first.worth + 1 / second.worth)
    gap = np.abs(one.spins - other.spins).max(axis=1, initial=0)
    # Nearly even weights hide rare ones, whose share of Z is about one particle's.
    unseen = 1 / first.particles + 1 / second.particles
    return first_fault(
        np.abs(first.log_z - second.log_z) > _sigmas(len(error)) * error + unseen,
        lambda m: (
            f"two independent runs give ln Z = {first.log_z[m]:.8g} and {second.log_z[m]:.8g}, "
            f"with an error of {error[m]:.2g}"
        ),
    ) or first_fault(
        gap > _sigmas(one.spins.size) * noise,
        lambda m: f"two independent runs differ by {gap[m]:.2g} in the mean of a spin",
    )


def _log_mass(seen: Survey, side: int) -> np.ndarray:
    """A bound on ln Z, and on the log weight of each value of each spin; `side` 1 is above."""
    found, sigmas = seen.estimate, side * _sigmas(2 * seen.spins.size)
    shares = (1 + np.clip(np.hstack([seen.spins, -seen.spins]), -1, 1)) / 2
    # The square root of a count has a standard deviation of 1/2.
    roots = np.maximum(np.sqrt(shares) + sigmas / 2 / np.sqrt(found.worth[:, None]), 0)
    logs = np.pad(2 * safe_log(np, np.minimum(roots, 1)), ((0, 0), (1, 0)))
    margin = np.minimum(_sigmas(len(logs)) * found.log_z_error, _MOST_EXCESS)
    return np.asarray(logs + (found.log_z + side * margin)[:, None])


def outweighed(seen: Survey, rival: Survey) -> str | None:
    return first_fault(
        np.asarray((_log_mass(rival, -1) > _log_mass(seen, 1)).any(axis=1)),
        lambda m: "a run by another route finds weight in states that it misses",
    )


class _NoSpins(Proposal):
    together = True

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def draw(self, members: slice, streams: Streams) -> tuple[Array, Array]:
        backend, count = self.backend, members.stop - members.start
        rows = streams.keys.shape[0] // count
        return backend.empty((count, 0, rows), backend.xp.int8), backend.full((count, rows), 0.0)


def _examine(
    target: Target, attempt: Attempt, number: int, check: bool, progress: Progress
) -> tuple[Survey, str | None]:
    """The survey of the attempt's own guide, and the first fault that the tests find."""
    task = f"checking, try {number + 1}" if number else "checking"
    runs = left = 1 + check * (bool(attempt.witness) + bool(attempt.rival))

    def run(guide: Guide, role: str) -> Survey:
        nonlocal left
        left, key = left - 1, derive_key(0, role, number)
        return survey(target, guide, attempt.particles, key, lambda _, s: progress(task, s / runs))

    seen = run(attempt.guide, "check")
    if not check:
        return seen, None
    fault = fault_in(seen, attempt.least_ess)
    if not fault and attempt.doubt:
        fault = attempt.doubt(seen.estimate)
    if not fault and attempt.witness:
        second = run(attempt.witness(), "witness")
        if fault := fault_in(second, attempt.least_ess / 2):
            fault = f"in the second run that it is held against, {fault}"
        fault = fault or disagreement(seen, second)
    if not fault and attempt.rival:
        fault = outweighed(seen, run(attempt.rival(), "rival"))
    progress(task, left / runs)
    return seen, fault


def settle(
    target: Target,
    plan: Plan,
    attempts: Iterable[Attempt],
    progress: Progress,
    *,
    way_out: str,
    check: bool = True,
    kind: type[Corrected] = Corrected,
) -> Corrected:
    """The sampler of the first attempt that passes; without `check`, of the first attempt."""
    fault: str | None = None
    tried: dict[str, Any] = {}
    if not target.num_spins:
        attempts = [Attempt(_NoSpins(target.backend))]
    # Not enumerate, whose tuple would keep the last guide alive while the next is made.
    numbers = itertools.count()
    for attempt in attempts:
        seen, fault = _examine(target, attempt, next(numbers), check, progress)
        tried = attempt.details
        if not fault:
            reason = plan.reason if check else f"{plan.reason}; not cross-checked"
            settled = replace(plan, details=plan.details | tried, reason=reason)
            return kind(target, settled, attempt.guide, seen.estimate, attempt.thinning, check)
        del attempt
    effort = ", ".join(f"{name}={value}" for name, value in tried.items())
    raise DfgpuError(
        f"method {plan.method!r} cannot vouch for its answer"
        f"{f' at {effort}' if effort else ''}: {fault}; {way_out}"
    )
