"""The Green function: the product of the cost-weighted kernels from a time to the end."""

import numpy as np

from dfgpu.backend import Array
from dfgpu.flow.arithmetic import Arithmetic
from dfgpu.flow.costs import StateCosts
from dfgpu.flow.prior import Prior
from dfgpu.flow.recursions import stages_between


def log_green(
    prior: Prior, costs: StateCosts | None, t: int, ends: np.ndarray, arithmetic: Arithmetic
) -> Array:
    """log G_t(x, y) for y in `ends`, as (members, ends, states), with the least costs taken out.

    The ends are pulled back as one batch, so a dense chain takes one matmul for each step.
    """
    backend, last = arithmetic.backend, prior.steps
    xp, matrices = backend.xp, []
    chosen = backend.asarray(ends)[:, None] == backend.arange(prior.num_states(last))
    for number in range(max(prior.batch or 1, costs.batch or 1 if costs else 1)):
        one = prior.member(number) if prior.batch else prior
        own = StateCosts(one, costs.member(number)) if costs and costs.batch else costs
        columns = arithmetic.from_weights(xp.astype(chosen, xp.float64))
        for stage in reversed(stages_between(one, own, t, last, arithmetic)):
            columns = stage.pull(columns)
        matrices.append(arithmetic.to_log(columns))
    return xp.stack(matrices)
