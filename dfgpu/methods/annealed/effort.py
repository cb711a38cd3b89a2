"""How long to anneal: start from what the trial run suggests, and go on until the checks pass."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dfgpu.backend import Backend
from dfgpu.errors import TooLargeError, whole_number
from dfgpu.methods.annealed.blocks import Layout
from dfgpu.methods.annealed.guide import POPULATION, Annealing, Landscape
from dfgpu.methods.annealed.schedule import SWEEPS_PER_STAGE, Profile, rough_length
from dfgpu.methods.corrected import Attempt, Target, settle
from dfgpu.methods.corrected.check import FEWEST_POPULATIONS
from dfgpu.methods.corrected.runs import power_of_two
from dfgpu.methods.problem import Problem
from dfgpu.methods.records import Plan
from dfgpu.methods.sampler import Progress, Sampler

PARTICLES = FEWEST_POPULATIONS * POPULATION
_GROWTH = 3
# In units of `Layout.cost`, for one member: a run that is over in a moment; the longest run that
# a CPU goes on to unasked; and the longest that it starts with.
_BRIEF, _LONG, _LONGEST = 2.0**27, 2.0**36, 2.0**42


@dataclass(frozen=True)
class Route:
    target: Target
    sweeps: int | None
    particles: int
    check: bool
    sweep_cost: float


def _patience(backend: Backend) -> float:
    """How many times more work than a CPU this device is given."""
    return max(math.sqrt(backend.piece / Backend.piece), 1)


def _first_sweeps(length: float, sweep_cost: float) -> int:
    """Log weights get a variance of 6, which resampling can bear, or less if that is cheap."""
    stages = np.clip(_BRIEF / sweep_cost / SWEEPS_PER_STAGE, length**2 / 6, 2 * length**2)
    return SWEEPS_PER_STAGE * math.ceil(max(stages, 4 * length, 8))


def plan(
    problem: Problem,
    backend: Backend,
    *,
    sweeps: int | None = None,
    particles: int = PARTICLES,
    check: bool = True,
) -> Plan:
    """`sweeps` fixes the length of the anneal, and `particles` is the least number in a run."""
    target = Target(problem, backend, "annealed")
    count, num_edges = target.num_spins, len(target.edges)
    least = PARTICLES if check else 1
    particles = whole_number("particles", particles, least=least, most=1 << 30)
    particles = max(power_of_two(particles), PARTICLES)
    layout = Layout.of(backend, target.edges, target.fields.any(axis=0))
    cost = layout.cost * particles
    if sweeps is None:
        expected = _first_sweeps(rough_length(target), cost)
        if expected * cost > _LONGEST * _patience(backend):
            raise TooLargeError(
                f"annealing {count:,} spins to a sound error bar takes about {expected:,} sweeps "
                f"of {particles:,} particles, which is hours of work; pass method='annealed' and "
                "sweeps= to run it anyway, with check=False for a short run that claims no accuracy"
            )
    else:
        expected = sweeps = whole_number("sweeps", sweeps, least=1, most=1 << 30)
    dense, chains = layout.kind == "dense", min(layout.chains, particles)
    entries = count * count if dense else 3 * num_edges + count
    memory = 3 * particles * (count + 64) + 32 * entries * (1 + target.members)
    memory += backend.threads * (chains * count * (12 if dense else 5) + 24 * entries)
    job = f"annealing {particles:,} particles of {count:,} spins"
    backend.require(memory, job, "use fewer particles or a smaller batch")
    work = 10.0 * expected * cost * target.members
    details = {"sweeps": expected, "particles": particles}
    route = Route(target, sweeps, particles, check, cost)
    return Plan("annealed", False, memory, work, backend.name, details, route=route)


def _attempts(route: Route) -> Iterator[Attempt]:
    landscape = Landscape(route.target)
    profile, cost = Profile.of(landscape), route.sweep_cost
    sweeps = route.sweeps or _first_sweeps(profile.length, cost)
    most = route.sweeps or max(_GROWTH * sweeps, _LONG * _patience(landscape.backend) / cost)
    while sweeps <= most:
        guide = Annealing(landscape, profile.schedule(sweeps))
        # An anneal that is too short to be right gives another answer at another speed.
        witness = Annealing(landscape, profile.schedule(max(sweeps // 2, 1)))
        details = {"sweeps": guide.schedule.sweeps, "stages": guide.steps}
        yield Attempt(guide, details, route.particles, witness=lambda w=witness: w, thinning=1)
        sweeps *= _GROWTH


def solve(problem: Problem, plan: Plan, backend: Backend, progress: Progress) -> Sampler:
    way_out = (
        "with method='annealed', pass more sweeps= or particles=, or a beta nearer 0; "
        "to search for low energies with no claim to the law, pass check=False"
    )
    route = plan.route
    attempts = _attempts(route)
    return settle(route.target, plan, attempts, progress, way_out=way_out, check=route.check)
