"""The experiment: each sampler at one number of samples, and in one length of time."""

import functools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dfgpu.analysis.scores import ExactLaw
from dfgpu.backend import derive_key

Row: TypeAlias = dict[str, Any]
# From a count and a seed to that many spins, and the number of chains that take turns in them.
Draw: TypeAlias = Callable[[int, int], tuple[np.ndarray, int]]

_RUNG = 4
_FEWEST = 32
_NEAR_ENOUGH = 0.1
_MOST_FITS = 4


class Outcome(NamedTuple):
    """`equal_time` is None for a sampler that has nothing in time. `curve` ascends in samples."""

    equal_samples: Row
    equal_time: Row | None
    curve: list[Row]


def averaged(rows: list[dict[str, float]]) -> Row:
    return {name: float(np.mean([row[name] for row in rows])) for name in rows[0]}


def _timed(job: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return job(), time.perf_counter() - start


@dataclass(frozen=True)
class Race:
    """Every row is the mean of `repeats` runs, and its seconds include the sampler's solve."""

    law: ExactLaw
    n: int
    seconds: float
    repeats: int
    seed: int

    def run(self, name: str, prepare: Callable[[], Draw]) -> Outcome:
        draw, setup = _timed(prepare)
        if setup < 10 * self.seconds:
            # The first call also pays for imports and compilation.
            draw, again = _timed(prepare)
            setup = min(setup, again)
        draw(_FEWEST, self.seed)
        point = functools.partial(self._point, name, draw, setup)
        counts = [self.n // _RUNG**down for down in (3, 2, 1)]
        curve = [point(count, scored=False) for count in counts if count >= _FEWEST]
        curve.append(equal_samples := point(self.n, scored=True))
        left = self.seconds - setup
        while (curve[-1]["seconds"] - setup) * 2 * _RUNG < left:
            curve.append(point(curve[-1]["samples"] * _RUNG, scored=False))
        count = self._count_in(left, draw, curve[-1]["samples"]) if left > 0 else 0
        equal_time = point(count, scored=True) if count else None
        curve += [equal_time] if equal_time else []
        return Outcome(equal_samples, equal_time, sorted(curve, key=lambda row: row["samples"]))

    def _point(self, name: str, draw: Draw, setup: float, count: int, *, scored: bool) -> Row:
        rows, fastest = [], math.inf
        for repeat in range(self.repeats):
            seed = derive_key(self.seed, name, count, repeat)
            (spins, chains), seconds = _timed(functools.partial(draw, count, seed))
            rows.append(self.law.score(spins, chains) if scored else self.law.moment_errors(spins))
            fastest = min(fastest, seconds)
        return {"sampler": name, "samples": count, "seconds": setup + fastest} | averaged(rows)

    def _count_in(self, seconds: float, draw: Draw, count: int) -> int:
        """How many samples a call gives in this time; 0 if even a few take longer."""

        def taken(count: int) -> float:
            return _timed(functools.partial(draw, count, self.seed))[1]

        for _ in range(_MOST_FITS):
            ratio = seconds / taken(count)
            count = max(int(count * min(ratio, 4 * _RUNG)), 1)
            if abs(ratio - 1) < _NEAR_ENOUGH:
                return count
        # Time is not in proportion to the count, so a fixed cost may be all of it.
        return count if ratio > 1 or taken(count) < seconds * (1 + _NEAR_ENOUGH) else 0
