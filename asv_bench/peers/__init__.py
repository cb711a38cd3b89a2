"""Measurements that `python -m asv_bench.ratios` runs. Each module here registers its own."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Sides:
    """One job, done by dfgpu and by each peer or floor. Set-up that neither counts is done."""

    ours: Callable[[], object]
    theirs: dict[str, Callable[[], object]]


@dataclass(frozen=True)
class Entry:
    measure: Callable[[str], Sides | str]
    target: float | None
    slow: bool


ENTRIES: dict[str, Entry] = {}


def register(name: str, *, target: float | None = None, slow: bool = False):
    """Register a function of the backend's name.

    It returns `Sides`, whose ratio is the fastest peer's time over ours and should reach `target`;
    or a line of text with figures that are not ratios. `slow` ones take over about 15 seconds.
    """

    def add(measure):
        ENTRIES[name] = Entry(measure, target, slow)
        return measure

    return add
