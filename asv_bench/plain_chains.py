"""The baseline for explicit chains: Decision Flow written plainly with SciPy and NumPy."""

import numpy as np


def desirabilities(initial, kernel, steps, log_target):
    law = initial
    for _ in range(steps):
        law = kernel.T @ law
    z = [np.exp(log_target - log_target.max()) / law]
    for _ in range(steps):
        z.append(kernel @ z[-1])
    return z[::-1]


def _padded_step(kernel):
    """For rows of about one length: each chain reads its own row."""
    counts = np.diff(kernel.indptr)
    used = np.arange(counts.max()) < counts[:, None]
    columns, chances = np.zeros(used.shape, kernel.indices.dtype), np.zeros(used.shape)
    columns[used], chances[used] = kernel.indices, kernel.data

    def step(states, ahead, uniforms):
        targets = columns[states]
        mass = (chances[states] * ahead[targets]).cumsum(axis=1)
        choice = (mass[:, :-1] <= uniforms[:, None] * mass[:, -1:]).sum(axis=1)
        return targets[np.arange(len(states)), choice]

    return step


def _searched_step(kernel):
    """For rows of any lengths: one running total over all entries."""

    def step(states, ahead, uniforms):
        totals = np.append(0, np.cumsum(kernel.data * ahead[kernel.indices]))
        first, last = kernel.indptr[states], kernel.indptr[states + 1]
        levels = totals[first] + uniforms * (totals[last] - totals[first])
        return kernel.indices[np.clip(np.searchsorted(totals, levels) - 1, first, last - 1)]

    return step


def _dense_step(kernel):
    def step(states, ahead, uniforms):
        mass = (kernel[states] * ahead).cumsum(axis=1)
        return (mass[:, :-1] <= uniforms[:, None] * mass[:, -1:]).sum(axis=1)

    return step


def sample_paths(initial, kernel, steps, log_target, num_chains, seed=0):
    z, rng = desirabilities(initial, kernel, steps, log_target), np.random.default_rng(seed)
    if isinstance(kernel, np.ndarray):
        step = _dense_step(kernel)
    else:
        even = np.diff(kernel.indptr).max() * num_chains < kernel.nnz * 2
        step = _padded_step(kernel) if even else _searched_step(kernel)
    start = initial * z[0]
    paths = [rng.choice(len(start), size=num_chains, p=start / start.sum())]
    for ahead in z[1:]:
        paths.append(step(paths[-1], ahead, rng.random(num_chains)))
    return np.stack(paths, axis=1)
