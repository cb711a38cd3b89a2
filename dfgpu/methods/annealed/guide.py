"""Population annealing: the Metropolis prior with the cost (beta_{t+1} - beta_t) E."""

import math
from dataclasses import dataclass

import numpy as np

from dfgpu.backend import Array, Streams, spans
from dfgpu.flow.draw import draw_bit
from dfgpu.flow.particles import Guide
from dfgpu.methods.annealed.noise import WORD
from dfgpu.methods.annealed.sweeps import Sweeps
from dfgpu.methods.corrected import Target
from dfgpu.models import Ising

POPULATION = WORD
# Ordered Metropolis sweeps flip a spin that feels no field like clockwork; these ones do not.
_HEAT_BATH_EVERY = 4


class Landscape:
    """What every schedule of one target shares."""

    def __init__(self, target: Target) -> None:
        self.target, self.backend = target, target.backend
        self.sweeps = Sweeps(target.backend, target.fields, target.edges, target.couplings)
        self.has_fields = bool(target.fields.any())
        self._fields = target.backend.asarray(target.fields[:, None, self.sweeps.order])
        edges, nothing = np.argsort(self.sweeps.order)[target.edges], np.zeros(target.num_spins)
        bonds = [Ising.from_edges(nothing, edges, -row) for row in target.couplings]
        self._bond_sum = Ising.energy_kernel(bonds, target.backend)

    def terms(self, members: slice, spins: Array) -> Array:
        """The couplings' and the fields' parts of the log weight: (members, 2, particles)."""
        xp, (count, rows, chains) = self.backend.xp, spins.shape
        bonds = self._bond_sum((spins[:, :-1, :] + 1) >> 1, members)[:, None, :]
        fields = xp.zeros_like(bonds)
        for part in spans((rows - 1) * self.has_fields, 2 * self.backend.piece // (count * chains)):
            fields += self._fields[members, :, part] @ xp.astype(spins[:, part, :], xp.float64)
        return xp.concat([bonds, fields], axis=1)


@dataclass(frozen=True)
class Schedule:
    """Stage t sweeps at `scales[member, t]`, the factors on the couplings and on the fields.

    The last stage is at (1, 1). Populations may be resampled before every `stride`-th stage.
    """

    scales: np.ndarray
    sweeps_per_stage: int
    stride: int = 1

    @property
    def sweeps(self) -> int:
        return int(self.scales.shape[1] * self.sweeps_per_stage)


class Annealing(Guide):
    """A state is the spins and their `Landscape.terms`.

    A step sweeps at its stage and then moves the weights on to the next, so that resampling comes
    just before the sweeps that part the copies again.
    """

    together = True

    def __init__(
        self, landscape: Landscape, schedule: Schedule, population: int = POPULATION
    ) -> None:
        self.landscape, self.schedule, self.population = landscape, schedule, population
        self.backend, self.chains = landscape.backend, landscape.sweeps.chains
        self.steps = schedule.scales.shape[1]
        self.sweeps = schedule.sweeps * landscape.sweeps.cost / landscape.sweeps.count
        # The caller multiplies by the whole target, so the last step takes it out again.
        self._scales = self.backend.asarray(np.pad(schedule.scales, ((0, 0), (0, 1), (0, 0))))
        self._most = schedule.scales.max(axis=(0, 2))
        self._rules = [
            "metropolis" if (number + 1) % _HEAT_BATH_EVERY else "heat-bath"
            for number in range(schedule.sweeps_per_stage)
        ]

    def resample_below(self, t: int) -> float:
        if t == self.steps - 1:
            return 0.9
        return 0.0 if (t + 1) % self.schedule.stride else 0.6

    def start(self, members: slice, streams: Streams) -> tuple[tuple[Array, ...], Array]:
        sweeps = self.landscape.sweeps
        spins = sweeps.random_spins(streams, members.stop - members.start)
        terms = self.landscape.terms(members, spins)
        log_weights = (self._scales[members, :1, :] @ terms)[:, 0, :]
        return (spins, terms), log_weights + sweeps.count * math.log(2)

    def step(
        self, t: int, members: slice, state: tuple[Array, ...], streams: Streams
    ) -> tuple[tuple[Array, ...], Array]:
        landscape, scales = self.landscape, self._scales[members, t, :]
        count = landscape.sweeps.count
        counter = count + t * (len(self._rules) * count + 1)
        shared = Streams(self.backend, streams.keys[::WORD])
        spins = landscape.sweeps.run(
            state[0], members, scales, float(self._most[t]), self._rules, shared, counter + 1
        )
        terms = landscape.terms(members, spins)
        if landscape.has_fields or t == self.steps - 1:
            self._mirror(spins, terms, scales[:, 1:], streams.uniform(counter))
        change = self._scales[members, t + 1, :] - scales
        return (spins, terms), (change[:, None, :] @ terms)[:, 0, :]

    def _mirror(self, spins: Array, terms: Array, scale: Array, uniforms: Array) -> None:
        """Draw between each state and its negative, which single flips cannot reach when cold."""
        xp = self.backend.xp
        lean = xp.tanh(scale * terms[:, 1, :])
        flipped = draw_bit(1 + lean, 1 - lean, xp.reshape(uniforms, lean.shape))
        signs = 1 - 2 * xp.astype(flipped, xp.int8)
        spins[:, :-1, :] *= signs[:, None, :]
        terms[:, 1, :] *= xp.astype(signs, xp.float64)

    def digits(self, state: tuple[Array, ...]) -> Array:
        return self.landscape.sweeps.digits(state[0])
