"""The prior protocol: all that Decision Flow needs to know about a Markov chain."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from dfgpu.backend import Array
from dfgpu.flow.arithmetic import Arithmetic

# (member, state, uniform), each of shape (n,), to the states after each step of a stage.
Mover = Callable[[Array, Array, Array], list[Array]]


class Stage(Protocol):
    """One or more steps of a prior, on a device, in one arithmetic.

    Values have shape (members, states), and a single member stands for the whole batch. Between
    the stages of one `Prior.stages` list, states may be held in any order.
    """

    @property
    def steps(self) -> int: ...

    @property
    def choices(self) -> int:
        """How many weights a chain reads to move once; it sets the size of a piece."""

    def push(self, law: Array) -> Array:
        """sum_x law(x) p(x'|x)"""

    def pull(self, desirability: Array) -> Array:
        """sum_x' p(x'|x) z(x')"""

    def mover(self, desirability: Array, chains: int) -> Mover:
        """Moves `chains` chains in all, in proportion to p(x'|x) z(x')."""


class Edges(NamedTuple):
    """One step's possible moves, with sources ascending; `log_probs` is (members, moves)."""

    sources: np.ndarray
    targets: np.ndarray
    log_probs: np.ndarray


@runtime_checkable
class Prior(Protocol):
    @property
    def steps(self) -> int: ...

    @property
    def batch(self) -> int | None:
        """The length of the leading axis, or None without one."""

    def num_states(self, t: int) -> int: ...

    def log_initial(self) -> np.ndarray:
        """The log of the start law, (members, states)."""

    def stages(self, start: int, stop: int, arithmetic: Arithmetic) -> list[Stage]:
        """The steps from time `start` to `stop`. Values are in index order at both ends."""

    def kernel_bytes(self, *, in_logs: bool) -> int:
        """Memory that the stages take."""

    def edges(self, t: int) -> Edges: ...

    def member(self, number: int) -> "Prior":
        """One prior of the batch."""
