"""Sweeps of single-spin updates over many chains at once."""

import math
from collections.abc import Sequence

import numpy as np

from dfgpu.backend import Array, Backend, Streams
from dfgpu.methods.annealed.blocks import Block, is_dense, sweep_blocks
from dfgpu.methods.annealed.noise import Noise

# While no flip costs more than this, float32 holds every coefficient to within 1e-5.
_FLOAT32_COST = 256.0


def chains_for(backend: Backend, count: int, num_edges: int) -> int:
    """Chains in a piece of work. A dense sweep makes many small calls, so it needs long rows."""
    least = 1024 if is_dense(count, num_edges) else 256
    chains = min(max(8 * backend.piece // (count + 1), least), max(backend.piece // 8, 64))
    return 1 << chains.bit_length() - 1


class Sweeps:
    """For laws exp(b fields . s + a couplings . s_i s_j), one for each row of the coefficients.

    Spins are int8 +-1 of shape (members, N + 1, chains), with spin `order[k]` in row k and +1 in
    the last row.
    """

    def __init__(
        self, backend: Backend, fields: np.ndarray, edges: np.ndarray, couplings: np.ndarray
    ) -> None:
        self.backend, self.count = backend, fields.shape[1]
        self.chains = chains_for(backend, self.count, len(edges))
        self._dense = is_dense(self.count, len(edges))
        most_sites = max(backend.piece // self.chains, 1)
        self.order, blocks = sweep_blocks(self.count, edges, fields.any(axis=0), most_sites)
        self._blocks = [
            Block(*(backend.asarray(part) if isinstance(part, np.ndarray) else part for part in b))
            for b in blocks
        ]
        self._couplings = backend.asarray(couplings)
        self._fields = backend.asarray(np.pad(fields, ((0, 0), (0, 1))))
        pulls = [np.bincount(edges.ravel(), np.abs(c).repeat(2), self.count) for c in couplings]
        self._costliest = 2 * (np.abs(fields) + pulls).max(axis=1, initial=0)
        self._place = backend.asarray(np.argsort(self.order))

    def random_spins(self, streams: Streams, members: int) -> Array:
        """Uniform states, one for each stream. They spend counters below N."""
        xp, backend = self.backend.xp, self.backend
        spins = backend.full(
            (members, self.count + 1, streams.keys.shape[0] // members), 1, xp.int8
        )
        for block in self._blocks:
            coins = streams.uniform(range(block.sites.start, block.sites.stop)) < 0.5
            coins = xp.reshape(xp.astype(coins, xp.int8), (coins.shape[0], members, -1))
            spins[:, block.sites, :] = xp.permute_dims(coins, (1, 0, 2)) * 2 - 1
        return spins

    def digits(self, spins: Array) -> Array:
        """(members, N, chains), in the model's order."""
        return (self.backend.xp.take(spins, self._place, axis=1) + 1) >> 1

    def _coefficients(self, members: slice, scales: Array, most: float) -> Array:
        """Twice the scaled coefficients, on a grid so coarse that every sum of them is exact.

        The spins then depend on neither the order of the sums nor the shapes of the arrays.
        """
        xp = self.backend.xp
        small = most * self._costliest.max() <= _FLOAT32_COST
        dtype, digits = (xp.float32, 24) if small else (xp.float64, 53)
        cost = max(1.01 * most * self._costliest.max(), 1.0)
        grid = 2.0 ** (math.ceil(math.log2(cost)) - digits)
        couplings = self._couplings[members, :] * (scales[:, :1] * (2 / grid))
        fields = self._fields[members, :] * (scales[:, 1:] * (2 / grid))
        return xp.astype(xp.round(xp.concat([couplings, fields], axis=1)) * grid, dtype)

    def run(
        self,
        spins: Array,
        members: slice,
        scales: Array,
        most: float,
        rules: Sequence[str],
        streams: Streams,
        counter: int,
    ) -> Array:
        """One sweep for each of `rules`, "metropolis" or "heat-bath"; `spins` may be overwritten.

        `scales` (members, 2) holds a and b, and none exceeds `most` in size. The chains share
        `streams` in equal runs (see `Noise`), and each sweep spends N counters from `counter` on.
        """
        xp, count = self.backend.xp, spins.shape[0]
        coefficients = self._coefficients(members, scales, most)

        def matrix(slots: Array) -> Array:
            flat = xp.take(coefficients, xp.reshape(slots, (-1,)), axis=1)
            return xp.reshape(flat, (count, *slots.shape))

        outer = [matrix(block.slots) for block in self._blocks]
        inner = [matrix(block.inner) for block in self._blocks] if self._dense else []
        width = count * spins.shape[2] // streams.keys.shape[0]
        spins = xp.astype(spins, coefficients.dtype) if self._dense else spins
        with np.errstate(divide="ignore"):
            for rule in rules:
                noise = Noise(streams, range(counter, counter + self.count), count, width)
                counter += self.count
                for number, block in enumerate(self._blocks):
                    margins = noise.margins(block.sites, rule)
                    if self._dense:
                        self._update_dense(spins, block, outer[number], inner[number], margins)
                    else:
                        self._update_sparse(spins, block, outer[number], margins)
        return xp.astype(spins, xp.int8, copy=False)

    # In both updates the new spin has the sign of its field plus its old value times its margin.

    def _update_sparse(self, spins: Array, block: Block, matrix: Array, margins: Array) -> None:
        xp = self.backend.xp
        around = xp.take(spins, xp.reshape(block.neighbours, (-1,)), axis=1)
        around = xp.reshape(xp.astype(around, matrix.dtype), (*matrix.shape, -1))
        pulls = (matrix[:, :, None, :] @ around)[:, :, 0, :]
        margins *= xp.astype(-spins[:, block.sites, :], xp.float32)
        up = xp.astype(pulls > margins, xp.int8)
        up += up
        up -= 1
        spins[:, block.sites, :] = up

    def _update_dense(
        self, spins: Array, block: Block, matrix: Array, inner: Array, margins: Array
    ) -> None:
        xp, first = self.backend.xp, block.sites.start
        pulls = matrix @ spins
        pulls += spins[:, block.sites, :] * margins
        for colour in block.colours:
            done = slice(first, first + colour.start)
            pull = pulls[:, colour, :]
            if colour.start:
                pull = pull + inner[:, colour, : colour.start] @ spins[:, done, :]
            spins[:, done.stop : first + colour.stop, :] = xp.copysign(1.0, pull)
