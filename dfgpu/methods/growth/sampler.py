"""`method="growth"`: a solved elimination, and everything that can be asked of it."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from dfgpu.backend import MAX_ELEMENTS, Array, Backend, Streams, derive_key, spans
from dfgpu.flow.arithmetic import logsumexp
from dfgpu.flow.batching import chain_pieces, member_of_chains
from dfgpu.flow.draw import Categorical
from dfgpu.methods.growth.backward import Part
from dfgpu.methods.growth.drawing import Chains, Indexing, run_chains
from dfgpu.methods.growth.planning import Route
from dfgpu.methods.growth.posterior import Posterior, posterior
from dfgpu.methods.growth.pruning import log_weights_that_count
from dfgpu.methods.growth.thermodynamics import energy_moments
from dfgpu.methods.problem import Problem
from dfgpu.methods.records import Plan, Result
from dfgpu.methods.sampler import Advance, Progress, Rows, Sampler


def solve(problem: Problem, plan: Plan, backend: Backend, progress: Progress) -> Sampler:
    with backend.working():
        return GrowthSampler(problem, plan, backend, functools.partial(progress, "solving"))


class GrowthSampler(Sampler):
    """A problem in one part keeps its tables. One in several solves each again when asked."""

    def __init__(self, problem: Problem, plan: Plan, backend: Backend, advance: Advance) -> None:
        self._route: Route = plan.route
        self.backend, sliced = backend, self._route.sliced
        self._batches = spans(problem.members, self._route.members_at_once)
        values = itertools.product(*(range(problem.model.sizes[v]) for v in sliced))
        self._slices = [dict(zip(sliced, digits, strict=True)) for digits in values]
        self._kept: Part | None = None
        parts = len(self._batches) * len(self._slices)
        weigh = functools.partial(self._log_weights, advance=lambda share: advance(share / parts))
        logs = np.concat([weigh(members) for members in self._batches])
        log_z = logsumexp(np, logs) if sliced else logs[:, 0]
        if (log_z == -np.inf).any():
            raise problem.impossible(int(log_z.argmin()))
        self._shares = np.exp(logs - log_z[:, None])
        self._shares /= self._shares.sum(axis=1, keepdims=True)
        super().__init__(problem, plan, backend, log_z)

    def _log_weights(self, members: slice, advance: Advance) -> np.ndarray:
        """(members, slices)"""
        if self._route.pruned:
            bounds = []
            for sliced in self._slices:
                bounds.append(Part(self._route, self.backend, members, sliced).log_z_bound())
                advance(1.0)
            return log_weights_that_count(bounds, lambda k: self._solved(members, k).log_z[0])[None]
        logs = np.empty((members.stop - members.start, len(self._slices)))
        for number in range(len(self._slices)):
            part = self._solved(members, number, advance)
            logs[:, number] = part.log_z
            self._kept = part if len(self._batches) * len(self._slices) == 1 else None
            del part
        return logs

    def _solved(self, members: slice, number: int, advance: Advance = lambda _: None) -> Part:
        if self._kept:
            return self._kept
        part = Part(self._route, self.backend, members, self._slices[number])
        part.solve(advance)
        return part

    @functools.cached_property
    def _indexing(self) -> Indexing:
        return Indexing(self._route.elimination, self.backend, self.problem.model.dtype)

    @property
    def batch_size(self) -> int:
        repeats_work = not self._kept or self._kept.states.recomputes
        return super().batch_size * (16 if repeats_work else 1)

    @property
    def _piece(self) -> int:
        """Chains in a piece: enough that threads do not queue for the interpreter."""
        variables = self.problem.model.num_variables + 1
        most = min(1024 * self.backend.piece, MAX_ELEMENTS // 2) // variables
        return max(min(self.backend.piece, most), 1)

    def _arranger(self, part: Part) -> Callable[[list[Array], slice, int], Array]:
        """From the digits as drawn, and which of the part's members, to (members, N, rows)."""
        backend, xp, (held, digits) = self.backend, self.backend.xp, part.held()
        drawn = np.array(self._route.elimination.tree.variables[::-1], dtype=np.int64)
        order = backend.asarray(np.argsort(np.concat([drawn, held])))
        given = backend.asarray(digits.T.astype(self.problem.model.dtype))[:, :, None]

        def arrange(blocks: list[Array], members: slice, rows: int) -> Array:
            shape = (members.stop - members.start, rows)
            blocks = [xp.reshape(block, (-1, *shape)) for block in blocks]
            blocks.append(xp.broadcast_to(given[:, members, :], (len(held), *shape)))
            return xp.permute_dims(xp.take(xp.concat(blocks), order, axis=0), (1, 0, 2))

        return arrange

    def _draw(self, rows: range, seed: int, on_device: bool, advance: Advance) -> Result:
        out, key = Rows(self, len(rows), on_device), derive_key(seed, "growth")
        draw = self._draw_by_slices if self._route.sliced else self._draw_whole
        for members in self._batches if rows else ():
            draw(members, rows, key, out, lambda share: advance(share / len(self._batches)))
        return self._result(out, seed)

    def _draw_whole(self, batch: slice, rows: range, key: int, out: Rows, advance: Advance) -> None:
        backend, part = self.backend, self._solved(batch, 0)
        members, arrange = range(self.problem.members)[batch], self._arranger(part)
        pieces = chain_pieces(backend, len(members), len(rows), self._piece)

        def start(some: slice, span: slice) -> Chains:
            streams = Streams.for_rows(backend, key, members[some], rows[span])
            return Chains(streams, member_of_chains(backend, some, span))

        def finish(number: int, blocks: list[Array]) -> None:
            some, span = pieces[number]
            digits = arrange(blocks, some, span.stop - span.start)
            out.store(slice(members[some].start, members[some].stop), span, digits)
            advance(1 / len(pieces))

        starters = [functools.partial(start, *piece) for piece in pieces]
        run_chains(part, self._indexing, starters, len(members) * len(rows), finish)

    def _draw_by_slices(
        self, member: slice, rows: range, key: int, out: Rows, advance: Advance
    ) -> None:
        """Each chain draws its slice first; then each slice is solved for its own chains."""
        backend, xp = self.backend, self.backend.xp
        streams = Streams.for_rows(backend, key, range(member.start, member.stop), rows)
        zeros = backend.full(len(rows), 0, xp.int64)
        laws = Categorical(backend, backend.asarray(self._shares[member]))
        chosen = laws.draw(streams.uniform(0), zeros)
        by_slice = xp.argsort(chosen, stable=True)
        keys, numbers = xp.take(streams.keys, by_slice), backend.arange(len(self._slices) + 1)
        ends = backend.to_numpy(xp.searchsorted(xp.take(chosen, by_slice), numbers)).tolist()
        blocks: list[Array] = []
        for number, (first, last) in enumerate(itertools.pairwise(ends)):
            if first < last:
                blocks += self._draw_slice(self._solved(member, number), keys[first:last])
            advance(1 / len(self._slices))
        digits, places = xp.concat(blocks, axis=2), xp.argsort(by_slice)
        for span in spans(len(rows), self._piece):
            out.store(member, span, xp.take(digits, places[span], axis=2))

    def _draw_slice(self, part: Part, keys: Array) -> list[Array]:
        backend, arrange, done = self.backend, self._arranger(part), dict[int, Array]()
        pieces = [keys[span] for span in spans(keys.shape[0], self._piece)]

        def start(piece: Array) -> Chains:
            return Chains(Streams(backend, piece), backend.full(piece.shape, 0, backend.xp.int64))

        def finish(number: int, blocks: list[Array]) -> None:
            done[number] = arrange(blocks, slice(0, 1), pieces[number].shape[0])

        starters = [functools.partial(start, piece) for piece in pieces]
        run_chains(part, self._indexing, starters, keys.shape[0], finish)
        return [done[number] for number in range(len(pieces))]

    def _require_tables(self, count: int, job: str) -> None:
        """The plan counts the solve alone; `job` takes this many more of its largest tables."""
        needed = 8 * count * self._route.members_at_once * self.plan.details["largest_table"]
        way_out = "estimate them from samples, which need no more memory"
        self.backend.require(needed, f"computing {job} exactly", way_out)

    def _parts(self) -> Iterator[tuple[slice, int]]:
        """Members, and a slice that has weight for them."""
        for members in self._batches:
            for number in np.flatnonzero(self._shares[members].any(axis=0)).tolist():
                yield members, number

    @functools.cached_property
    def _posterior(self) -> Posterior:
        model, count = self.problem.model, self.problem.members
        self._require_tables(5, "the marginals")
        marginals = np.zeros((count, model.num_variables, model.sizes.max(initial=2)))
        correlations = np.zeros((count, len(model.edges)))
        with self.backend.working():
            for members, number in self._parts():
                found = posterior(self._solved(members, number), model)
                share = self._shares[members, number, None]
                marginals[members] += share[:, None] * found.marginals
                correlations[members] += share * found.correlations
        return Posterior(marginals, correlations)

    def marginals(self) -> np.ndarray:
        return np.array(self.problem.shown(self._posterior.marginals))

    def correlations(self) -> np.ndarray:
        return np.array(self.problem.shown(self._posterior.correlations))

    @functools.cached_property
    def _energy(self) -> tuple[np.ndarray, np.ndarray]:
        self._require_tables(16, "the energy's moments")
        means, variances = np.zeros((2, *self._shares.shape))
        with self.backend.working():
            for members, number in self._parts():
                part = Part(self._route, self.backend, members, self._slices[number])
                means[members, number], variances[members, number] = energy_moments(part)
        mean = (self._shares * means).sum(axis=1)
        return mean, (self._shares * (variances + (means - mean[:, None]) ** 2)).sum(axis=1)

    def mean_energy(self) -> Any:
        return self.problem.shown(self._energy[0])

    def entropy(self) -> Any:
        """ln Z + beta <E>, in nats."""
        return self.problem.shown(self._log_z + self.problem.betas * self._energy[0])

    def specific_heat(self) -> Any:
        """beta^2 Var(E), of the whole model rather than for each variable."""
        return self.problem.shown(self.problem.betas**2 * self._energy[1])
