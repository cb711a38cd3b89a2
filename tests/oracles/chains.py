"""Plain, slow answers for chains, bridges, stationary control and DAGs."""

import itertools

import numpy as np
from scipy.special import logsumexp


def log(values):
    with np.errstate(divide="ignore"):
        return np.log(values)


def random_kernel(rng, rows, columns=None, density=1.0):
    """Below full density, rows have unequal lengths, and every row and column has an entry."""
    columns = columns or rows
    weights = rng.random((rows, columns)) * (rng.random((rows, columns)) < density)
    diagonal = np.arange(max(rows, columns))
    weights[diagonal % rows, (diagonal + 1) % columns] += 0.3
    return weights / weights.sum(axis=1, keepdims=True)


def lazy_walk(states, up=0.25, down=0.25):
    kernel = np.diag(np.full(states - 1, up), 1) + np.diag(np.full(states - 1, down), -1)
    return kernel + np.diag(1 - kernel.sum(axis=1))


def log_recursions(initial, kernels, log_target, costs=None):
    """log a_t and log z_t at every time, each term summed in logs."""
    logs = [log(k) - (0 if costs is None else costs[t][:, None]) for t, k in enumerate(kernels)]
    laws = [log(initial)]
    for kernel in logs:
        laws.append(logsumexp(laws[-1][:, None] + kernel, axis=0))
    desirabilities = [log_target - np.where(laws[-1] > -np.inf, laws[-1], np.inf)]
    for kernel in logs[::-1]:
        desirabilities.append(logsumexp(kernel + desirabilities[-1], axis=1))
    return laws, desirabilities[::-1]


def value_iteration(kernel, costs, exits, rounds=3000):
    values = np.zeros(len(kernel))
    for _ in range(rounds):
        values = costs - np.logaddexp.reduce(log(kernel) - values, axis=1)
        values[list(exits)] = list(exits.values())
    return values


def relative_value_iteration(kernel, costs, rounds=3000):
    """The average cost and the cost-to-go. Half steps keep a periodic chain from cycling."""
    values = np.zeros(len(kernel))
    for _ in range(rounds):
        backed = costs - np.logaddexp.reduce(log(kernel) - values, axis=1)
        rate = backed[values.argmin()]
        values = (values + backed) / 2
        values -= values.min()
    return rate, values


def trajectories(edges, root=0):
    """Every path from the root, as its states and the numbers of its edges."""
    found = [([root], [])]
    for states, taken in found:
        found += [([*states, b], [*taken, k]) for k, (a, b) in enumerate(edges) if a == states[-1]]
    return found


def growth_paths(h, J, beta):
    """The prior probability of each order and choice of spins, keyed by its partial states."""
    count, laws = len(h), {}
    for order in itertools.permutations(range(count)):
        for values in itertools.product((-1, 1), repeat=count):
            spins, chance, path = np.zeros(count, int), 1.0, [(0,) * count]
            for site, value in zip(order, values, strict=True):
                fields = beta * (h + J @ spins)
                chance *= np.exp(value * fields[site]) / np.sum(2 * np.cosh(fields[spins == 0]))
                spins[site] = value
                path.append(tuple(spins.tolist()))
            laws[tuple(path)] = chance
    return laws
