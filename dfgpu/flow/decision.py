"""Decision Flow: the chain nearest to a prior that ends exactly on a target."""

import functools
import math
from typing import Any

import numpy as np

from dfgpu.backend import MAX_ELEMENTS, Array, Backend, derive_key, get_backend
from dfgpu.errors import DfgpuError, TooLargeError, whole_number
from dfgpu.flow.arithmetic import Linear, Log, logsumexp
from dfgpu.flow.batching import batch_length
from dfgpu.flow.costs import StateCosts
from dfgpu.flow.paths import run_chains
from dfgpu.flow.prior import Prior
from dfgpu.flow.recursions import Recursions, stages_between, table_schedule
from dfgpu.models.inputs import real_array

# Target mass below this is far under the rounding of the rest.
_NEGLIGIBLE_LOG_MASS = math.log(1e-20)


def decision_flow(
    prior: Prior,
    log_target: Any,
    state_cost: Any = None,
    *,
    backend: str | Backend = "auto",
    memory: float | str | None = None,
) -> "Flow":
    """Reweight `prior` so that it ends on exp(`log_target`), which need not be normalised.

    Of all chains that do, the result has the least KL divergence from the prior plus expected
    `state_cost`. `log_target` is (states,) or (batch, states), and -inf means no mass.
    `state_cost` is (states,), (steps, states), (batch, steps, states) or a function of t.
    """
    if not isinstance(prior, Prior):
        raise DfgpuError(f"prior must be a MarkovChain or Metropolis, not {type(prior).__name__}")
    target = real_array("log_target", log_target, allow=-np.inf)
    states = prior.num_states(prior.steps)
    if target.ndim not in (1, 2) or target.shape[-1] != states:
        raise DfgpuError(
            f"log_target has shape {target.shape}, but the prior ends on {states} states; "
            f"give ({states},) or (batch, {states})"
        )
    costs = None if state_cost is None else StateCosts(prior, state_cost)
    return Flow(prior, target, costs, get_backend(backend, memory=memory))


class Flow:
    """The controlled chain. Times run from 0 to `steps`; a batch adds a leading axis to results.

    `log_z` is the log of the target's total weight.
    """

    def __init__(
        self, prior: Prior, log_target: np.ndarray, costs: StateCosts | None, backend: Backend
    ) -> None:
        self.prior, self.steps, self.backend, self._costs = prior, prior.steps, backend, costs
        self.batch = batch_length(
            prior=prior.batch,
            log_target=len(log_target) if log_target.ndim == 2 else None,
            state_cost=costs.batch if costs else None,
        )
        self._members = self.batch or 1
        self._require_memory()
        with backend.working():
            target = backend.asarray(np.atleast_2d(log_target))
            log_z = logsumexp(backend.xp, target)
            self._log_z = backend.to_numpy(log_z)
            if np.isneginf(self._log_z).any():
                raise DfgpuError("log_target is -inf everywhere, so it is no law")
            self._log_target = target - log_z[:, None]
            # Plain weights serve if the target has no mass where they may have underflowed.
            self._fast = Recursions(prior, costs, self._log_target, Linear(backend))
            unreached = self._fast.unreached_log_target()
            self._nothing_underflowed = unreached is None
            if unreached is not None and logsumexp(np, unreached).max() > _NEGLIGIBLE_LOG_MASS:
                del self._fast
                self._fast = self._in_logs
        self.log_z = self._shown(self._log_z)

    def _require_memory(self) -> None:
        largest = self._members * max(map(self.prior.num_states, range(self.steps + 1)))
        _, needed = table_schedule(self.prior, [self.steps, 0], self._members, Linear(self.backend))
        self._require(largest, needed, "this flow", "use fewer states or a smaller batch")

    def _require(self, elements: int, needed: int, job: str, way_out: str) -> None:
        self.backend.require(needed, job, way_out)
        if elements > MAX_ELEMENTS:
            raise TooLargeError(f"{job} needs an array of over 2^31 entries; {way_out}")

    @functools.cached_property
    def _in_logs(self) -> Recursions:
        self.backend.require(
            self.prior.kernel_bytes(in_logs=True), "this flow in logs", "use fewer states"
        )
        recursions = Recursions(self.prior, self._costs, self._log_target, Log(self.backend))
        unreached = recursions.unreached_log_target()
        if (
            unreached is not None
            and (lost := logsumexp(np, unreached)).max() > _NEGLIGIBLE_LOG_MASS
        ):
            member = int(lost.argmax())
            whose = f" (member {member} of the batch)" if self.batch else ""
            raise DfgpuError(
                f"the target{whose} is unreachable: {math.exp(lost[member]):.6g} of its mass lies "
                f"on states that the prior cannot reach in {self.steps} steps, such as state "
                f"{unreached[member].argmax()}; use more steps, a wider start law or finite costs"
            )
        return recursions

    def _shown(self, values: np.ndarray) -> Any:
        if self.batch is None:
            return values[0] if values.ndim > 1 else float(values[0])
        return values if len(values) == self.batch else np.repeat(values, self.batch, axis=0)

    def _time(self, t: int, last: int) -> int:
        return whole_number("t", t, most=last)

    def _marginal(self, t: int) -> np.ndarray:
        fast, arithmetic = self._fast, self._fast.arithmetic
        with self.backend.working():
            joint = arithmetic.multiply(fast.law(t), fast.desirability(t))
        return self.backend.to_numpy(self.backend.xp.exp(joint) if arithmetic.is_log else joint)

    def marginal(self, t: int) -> np.ndarray:
        """The law of the state at time t: a_t z_t / Z."""
        return np.asarray(self._shown(self._marginal(self._time(t, self.steps))))

    def _log_desirability(self, t: int) -> np.ndarray:
        """Right for every state, however unlikely, unlike the plain weights that paths use."""
        fast = self._fast
        with self.backend.working():
            if self._nothing_underflowed:
                values = fast.desirability(t)
                if bool(self.backend.xp.all(fast.reached(values))):
                    return self.backend.to_numpy(fast.arithmetic.to_log(values))
            return self.backend.to_numpy(self._in_logs.desirability(t))

    def _least_cost(self, start: int, stop: int) -> np.ndarray:
        return sum(self._costs.least[start:stop] if self._costs else [], np.zeros(1))

    def log_desirability(self, t: int) -> np.ndarray:
        """log z_t, where z_T = target / a_T."""
        t = self._time(t, self.steps)
        shift = self._log_z + self._least_cost(0, t)
        return np.asarray(self._shown(self._log_desirability(t) + shift[:, None]))

    def transition(self, t: int, *, sparse: bool = False) -> Any:
        """p*_t(x'|x), with x by row. A state that cannot reach the target keeps the prior's row.

        With `sparse=True` it is a SciPy CSR array, or a list of them for a batch.
        """
        t = self._time(t, self.steps - 1)
        shape = (self.prior.num_states(t), self.prior.num_states(t + 1))
        if not sparse:
            self._require_matrix(shape, "a dense transition matrix", "pass sparse=True")
        sources, targets, log_probs = self.prior.edges(t)
        logs = log_probs + self._log_desirability(t + 1)[:, targets]
        firsts = np.flatnonzero(np.diff(sources, prepend=-1))
        counts = np.diff(firsts, append=len(sources))
        peaks = np.maximum.reduceat(logs, firsts, axis=1).repeat(counts, axis=1)
        alive = peaks > -np.inf
        weights = np.exp(np.where(alive, logs, log_probs) - np.where(alive, peaks, 0.0))
        weights /= np.add.reduceat(weights, firsts, axis=1).repeat(counts, axis=1)
        if sparse:
            from scipy.sparse import csr_array

            matrices = [csr_array((row, (sources, targets)), shape=shape) for row in weights]
            return matrices if self.batch else matrices[0]
        dense = np.zeros((len(weights), *shape))
        dense[:, sources, targets] = weights
        return self._shown(dense)

    def _require_matrix(self, shape: tuple[int, int], job: str, way_out: str) -> None:
        entries = self._members * shape[0] * shape[1]
        self._require(entries, 32 * entries, job, way_out)

    def green(self, t: int, *, reverse: bool = False) -> np.ndarray:
        """G_t[x, y], the product of the cost-weighted prior kernels from t to the end.

        With `reverse=True`, R_t[x, y] = a_t(x) G_t(x, y) / a_T(y): the law of x given the end y.
        Its columns sum to 1, or are 0 where y cannot be reached.
        """
        t, backend = self._time(t, self.steps), self.backend
        xp, ends = backend.xp, self.prior.num_states(self.steps)
        widest = max(map(self.prior.num_states, range(t, self.steps + 1)))
        self._require_matrix((widest, ends), "the Green function", "use marginal or transition")
        recursions = self._fast if self._nothing_underflowed else self._in_logs
        arithmetic, matrices = recursions.arithmetic, []
        for number in range(recursions.final.shape[0]):
            prior = self.prior.member(number)
            costs = StateCosts(prior, self._costs.member(number)) if self._costs else None
            columns = arithmetic.from_weights(xp.eye(ends, dtype=xp.float64, device=backend.device))
            with backend.working():
                for stage in reversed(stages_between(prior, costs, t, self.steps, arithmetic)):
                    columns = stage.pull(columns)
            matrices.append(arithmetic.to_log(columns.T))
        logs = xp.stack(matrices)
        if reverse:
            final = arithmetic.to_log(recursions.final)
            final = xp.where(final > -math.inf, final, math.inf)
            logs = logs + arithmetic.to_log(recursions.law(t))[:, :, None] - final[:, None, :]
        else:
            logs = logs - backend.asarray(self._least_cost(t, self.steps))[:, None, None]
        return np.asarray(self._shown(backend.to_numpy(xp.exp(logs))))

    @functools.cached_property
    def _expected_cost(self) -> np.ndarray:
        total = np.zeros(1)
        for t, cost in enumerate(self._costs.at if self._costs else []):
            total = total + (self._marginal(t) * np.where(cost < np.inf, cost, 0.0)).sum(axis=1)
        return total

    @property
    def expected_cost(self) -> Any:
        """The mean of the state costs summed along a path."""
        return self._shown(self._expected_cost)

    @functools.cached_property
    def kl(self) -> Any:
        """KL(flow || prior) over whole paths, in nats."""
        xp, log_z_end = self.backend.xp, self._fast.arithmetic.to_log(self._fast.terminal)
        log_z_end = xp.where(log_z_end > -math.inf, log_z_end, 0.0)
        gain = self.backend.to_numpy(xp.sum(xp.exp(self._log_target) * log_z_end, axis=1))
        return self._shown(gain + self._least_cost(0, self.steps) - self._expected_cost)

    def run(self, seed: int, rows: range, **options: Any) -> Array:
        """`run_chains` for these rows of the seed's endless sequence, left on the device."""
        with self.backend.working():
            return run_chains(self._fast, derive_key(seed, "paths"), rows, **options)

    def prepare(self) -> None:
        """Run the backward pass now, rather than when paths are first asked for."""
        with self.backend.working():
            _ = self._fast.whole_replay

    def sample_paths(self, n: int, *, seed: int = 0, on_device: bool = False) -> Array:
        """State indices (n, steps + 1) of n independent chains, as int64."""
        n = whole_number("n", n)
        entries = self._members * n * (self.steps + 1)
        self._require(entries, 8 * entries, f"holding {n:,} paths", "draw fewer at a time")
        paths = self.run(seed, range(n), whole_paths=True)
        paths = paths if self.batch else paths[0, ...]
        return paths if on_device else self.backend.to_numpy(paths)

    def __repr__(self) -> str:
        batch = f", batch of {self.batch}" if self.batch else ""
        return f"Flow({self.prior!r}{batch}, on {self.backend.name})"
