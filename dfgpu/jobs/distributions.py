"""Moments and histograms that are gathered a part at a time, and merge without loss."""

import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from dfgpu.backend import spans

BINS = 512
_PIECE = 1 << 16


class Distribution(NamedTuple):
    """Of one number over all samples. A batch adds a leading axis.

    `third` and `fourth` are central moments. `counts[k]` samples lie in [edges[k], edges[k + 1]).
    """

    mean: Any
    variance: Any
    third: Any
    fourth: Any
    minimum: Any
    maximum: Any
    counts: np.ndarray
    edges: np.ndarray


def _grid(lowest: np.ndarray, highest: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The width of a bin, a power of two, and the first bin's left edge in units of that width.

    A wider range never gets narrower bins, so each part's bins nest in those of the whole.
    """
    size = np.maximum(np.abs(lowest), np.abs(highest))
    needed = np.maximum((highest - lowest) / (BINS - 2), np.maximum(size * 2.0**-40, 2.0**-1000))
    width = np.ldexp(1.0, np.frexp(needed)[1])
    return width, np.floor(lowest / width)


def _count(bins: np.ndarray, weights: np.ndarray | None = None, size: int = BINS) -> np.ndarray:
    """(members, size) from each member's bin numbers."""
    members = len(bins)
    if members > 1:
        bins = bins + size * np.arange(members)[:, None]
    flat = None if weights is None else weights.ravel()
    return np.bincount(bins.ravel(), flat, members * size).reshape(members, size)


def _levels(values: np.ndarray, lowest: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each member's whole numbers as `count` levels from `lowest`, and how often each occurs."""
    members, rows = values.shape
    times = np.zeros((members, count))
    for some, part in itertools.product(spans(members, _PIECE // rows), spans(rows, _PIECE)):
        times[some] += _count(np.subtract(values[some, part], lowest, dtype=np.intp), size=count)
    return np.broadcast_to(lowest + np.arange(count), times.shape), times


@dataclass(frozen=True)
class Running:
    """A `Distribution` in the making. `table` has a row for each member: the minimum, maximum
    and mean; the sums of the powers 0 to 4 of the distance from that mean; then the counts."""

    table: np.ndarray
    WIDTH = 8 + BINS

    @classmethod
    def of(cls, values: np.ndarray) -> Self:
        """From `values` (members, rows), with at least one row."""
        members, rows = values.shape
        table, times = np.zeros((members, cls.WIDTH)), None
        table[:, 0], table[:, 1], table[:, 3] = values.min(axis=1), values.max(axis=1), rows
        levels = table[:, 1].max() - table[:, 0].min() + 1
        if values.dtype.kind == "i" and levels < rows:
            values, times = _levels(values, int(table[:, 0].min()), int(levels))
        table[:, 2] = np.average(values, axis=1, weights=times)
        (width, first), length = _grid(table[:, :1], table[:, 1:2]), values.shape[1]
        for some, part in itertools.product(
            spans(members, _PIECE // length), spans(length, _PIECE)
        ):
            piece, weights = values[some, part], None if times is None else times[some, part]
            bins = piece * (1 / width[some])
            np.floor(bins, out=bins)
            bins -= first[some]
            # A level that a member never takes may lie outside its bins.
            inside = bins if times is None else np.clip(bins, 0, BINS - 1)
            table[some, 8:] += _count(inside.astype(np.intp), weights)
            with np.errstate(over="ignore", invalid="ignore"):
                distance = piece - table[some, 2:3]
                squares = np.multiply(distance, distance, out=bins)
                weighted = squares if weights is None else squares * weights
                table[some, 5] += weighted.sum(axis=1)
                table[some, 6] += np.einsum("ij,ij->i", weighted, distance)
                table[some, 7] += np.einsum("ij,ij->i", weighted, squares)
        return cls(table)

    @property
    def count(self) -> np.ndarray:
        return self.table[:, 3]

    def __add__(self, other: "Running") -> "Running":
        mine, theirs = self.table, other.table
        table = np.zeros_like(mine)
        table[:, 0] = np.minimum(mine[:, 0], theirs[:, 0])
        table[:, 1] = np.maximum(mine[:, 1], theirs[:, 1])
        share = theirs[:, 3] / (mine[:, 3] + theirs[:, 3])
        table[:, 2] = mine[:, 2] + share * (theirs[:, 2] - mine[:, 2])
        width, first = _grid(table[:, :1], table[:, 1:2])
        for part in (mine, theirs):
            shift = part[:, 2] - table[:, 2]
            with np.errstate(over="ignore", invalid="ignore"):
                for power in (0, 2, 3, 4):
                    for k in range(power + 1):
                        term = part[:, 3 + k] * shift ** (power - k)
                        table[:, 3 + power] += math.comb(power, k) * term
            fine, start = _grid(part[:, :1], part[:, 1:2])
            bins = np.floor((start + np.arange(BINS)) * fine / width) - first
            # Only empty bins can lie past the last one.
            table[:, 8:] += _count(np.minimum(bins, BINS - 1).astype(np.intp), part[:, 8:])
        return Running(table)

    def distribution(self) -> Distribution:
        table = self.table
        width, first = _grid(table[:, :1], table[:, 1:2])
        variance, third, fourth = table[:, 5:8].T / table[:, 3]
        lowest, highest, mean = table[:, :3].T
        counts = np.nan_to_num(table[:, 8:]).astype(np.int64)
        edges = (first + np.arange(BINS + 1)) * width
        return Distribution(mean, variance, third, fourth, lowest, highest, counts, edges)
