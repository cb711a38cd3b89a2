"""Noise for spin updates, at the price of one random number for a whole population.

The particles of a population take one uniform from each of as many equal strata, in a random
order and with a common random offset: a Latin hypercube. Each particle by itself gets exactly
uniform, independent numbers, which is all that unbiased weights need; populations share nothing.
"""

import functools

import numpy as np

from dfgpu.backend import Array, Backend, Streams, derive_key

_SQUARES = 8


@functools.lru_cache(maxsize=16)
def _strata(backend: Backend, width: int) -> Array:
    """Rows of the strata's lower ends; every row and every column has each equally often."""
    streams = Streams.for_rows(Backend(), derive_key(0, "strata"), range(1), range(width))
    shifts, symbols = np.argsort(streams.bits(range(2 * _SQUARES))).reshape(2, _SQUARES, width)
    cyclic = (np.arange(width)[:, None] + shifts[:, None, :]) % width
    squares = symbols[np.arange(_SQUARES)[:, None, None], cyclic]
    return backend.asarray((squares.reshape(-1, width) / width).astype(np.float32))


class Noise:
    """For one sweep: `streams` has a stream for each `width` chains, and spends `counters`."""

    def __init__(self, streams: Streams, counters: range, members: int, width: int) -> None:
        self._backend = backend = streams.backend
        xp, self._strata = backend.xp, _strata(backend, width)
        uniforms = xp.reshape(streams.uniform(counters), (len(counters), members, -1))
        scaled = xp.permute_dims(uniforms, (1, 0, 2)) * self._strata.shape[0]
        whole = xp.floor(scaled)
        self._rows = xp.astype(whole, xp.int64)
        self._offsets = xp.astype((scaled - whole) / width, xp.float32)[..., None]

    def margins(self, sites: slice, rule: str) -> Array:
        """float32 (members, sites, chains). A spin flips if margin plus cost is negative."""
        xp = self._backend.xp
        uniforms = self._backend.take(self._strata, self._rows[:, sites, :])
        uniforms += self._offsets[:, sites, :, :]
        uniforms = xp.reshape(uniforms, (*uniforms.shape[:2], -1))
        if rule == "heat-bath":
            uniforms /= 1 - uniforms
        return xp.log(uniforms)
