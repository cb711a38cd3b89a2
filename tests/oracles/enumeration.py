"""Exact answers by listing every state, or every path."""

import itertools
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp


@dataclass
class Law:
    """All states, with variable 0 changing fastest, and their energies and probabilities."""

    states: np.ndarray
    energies: np.ndarray
    log_probs: np.ndarray
    log_z: float

    @property
    def probs(self):
        return np.exp(self.log_probs)

    def indices(self, samples):
        position = {tuple(state): k for k, state in enumerate(self.states.tolist())}
        distinct, inverse = np.unique(samples, axis=0, return_inverse=True)
        return np.array([position[tuple(row)] for row in distinct.tolist()])[inverse.ravel()]


def all_states(domains):
    states = [state[::-1] for state in itertools.product(*domains[::-1])]
    return np.array(states, dtype=int).reshape(len(states), len(domains))


def states_and_energies(model):
    kind = type(model).__name__
    if kind == "FactorGraph":
        states = all_states([range(size) for size in model.sizes])
        energies = np.full(len(states), model.offset)
        for scope, table in model.factors:
            with np.errstate(divide="ignore"):
                energies -= (table if model.log else np.log(table))[tuple(states.T[list(scope)])]
        return states, energies
    states = all_states([(-1, 1) if kind == "Ising" else (0, 1)] * model.num_variables)
    total = states @ model.linear
    for (i, j), coupling in zip(model.edges, model.couplings, strict=True):
        total = total + coupling * states[:, i] * states[:, j]
    return states, model.offset + (-total if kind == "Ising" else total)


def boltzmann(model, beta=1.0, evidence=None):
    states, energies = states_and_energies(model)
    allowed = np.isfinite(energies)
    for variable, value in (evidence or {}).items():
        allowed &= states[:, model.variables.index(variable)] == value
    logs = np.where(allowed, -beta * np.where(allowed, energies, 0), -np.inf)
    if not allowed.any():
        return Law(states, energies, logs, -np.inf)
    shifted = logs - logs.max()
    return Law(states, energies, shifted - logsumexp(shifted), logsumexp(logs))


def update_matrices(model, beta, steps, scan="sweep", rule="metropolis"):
    """The dense matrix of each single-site update."""
    _, energies = states_and_energies(model)
    count, matrices = model.num_variables, []
    for t in range(steps):
        sites = [t % count] if scan == "sweep" else range(count)
        matrix = np.zeros((len(energies),) * 2)
        for state, site in itertools.product(range(len(energies)), sites):
            cost = beta * (energies[state ^ 1 << site] - energies[state])
            flip = np.exp(min(-cost, 0) if rule == "metropolis" else -np.logaddexp(0, cost))
            matrix[state, state ^ 1 << site] += flip / len(sites)
            matrix[state, state] += (1 - flip) / len(sites)
        matrices.append(matrix)
    return np.array(matrices)


def path_laws(initial, matrices, target, costs=None):
    """The prior's and the flow's probability of every path, with one axis for each time."""
    prior = weight = np.asarray(initial, dtype=float)
    for t, matrix in enumerate(matrices):
        prior = prior[..., None] * matrix
        weight = (weight if costs is None else weight * np.exp(-costs[t]))[..., None] * matrix
    ends = weight.reshape(-1, weight.shape[-1]).sum(axis=0)
    return prior, weight * (target / target.sum() / np.where(ends > 0, ends, 1))
