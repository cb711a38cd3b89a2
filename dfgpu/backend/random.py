"""Counter-based random numbers: a pure function of (seed, member, row, counter).

No state is carried, so the numbers are the same on every backend and however rows are batched.
Each row runs its own SplitMix64 sequence (Steele, Lea and Flood, 2014) from a hashed start.
"""

import functools
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from dfgpu.backend.device import Array, Backend, Namespace
from dfgpu.errors import whole_number

_GOLDEN = 0x9E3779B97F4A7C15
_WORD = (1 << 64) - 1


def derive_key(seed: int, *purpose: int | str) -> int:
    """A 64-bit key for one use of `seed`; keys for different purposes are unrelated."""
    text = "/".join(map(str, (whole_number("seed", seed), *purpose)))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def _scramble(word: Array) -> Array:
    """SplitMix64's output function, short of the last shift, which only stirs the low bits."""
    word = word ^ (word >> 30)
    word *= 0xBF58476D1CE4E5B9
    word ^= word >> 27
    word *= 0x94D049BB133111EB
    return word


def _mix(word: Array) -> Array:
    word = _scramble(word)
    word ^= word >> 31
    return word


@functools.cache
def _to_uniform(xp: Namespace) -> Callable[[Array], Array]:
    def uniform(word: Array) -> Array:
        return xp.astype(_scramble(word) >> 11, xp.float64) * 2.0**-53

    return uniform


@dataclass(frozen=True)
class Streams:
    """One independent sequence for each element of `keys` (uint64), addressed by a counter."""

    backend: Backend
    keys: Array

    @classmethod
    def for_rows(cls, backend: Backend, key: int, members: range, rows: range) -> Self:
        """Streams of shape (members * rows,), member by member, under a `derive_key` key."""
        xp = backend.xp
        numbers = np.arange(members.start, members.stop, dtype=np.uint64)
        starts = backend.asarray(_mix(numbers * _GOLDEN + key))
        words = starts[:, None] + backend.arange(rows.start, rows.stop, xp.uint64) * _GOLDEN
        return cls(backend, _mix(xp.reshape(words, (-1,))))

    def _words(self, counter: int | range) -> Array:
        if isinstance(counter, int):
            return self.keys + ((counter + 1) * _GOLDEN & _WORD)
        counters = self.backend.arange(counter.start + 1, counter.stop + 1, self.backend.xp.uint64)
        return self.keys + counters[:, None] * _GOLDEN

    def bits(self, counter: int | range) -> Array:
        """64 random bits for each stream. A range of counters adds a leading axis."""
        return self.backend.fuse(_mix)(self._words(counter))

    def uniform(self, counter: int | range) -> Array:
        """A float64 in [0, 1) for each stream. A range of counters adds a leading axis."""
        return self.backend.fuse(_to_uniform(self.backend.xp))(self._words(counter))
