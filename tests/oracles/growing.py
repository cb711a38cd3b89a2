"""Algorithm 1 of the Decision Flow paper, step by step, and its local-Boltzmann prior."""

import numpy as np


def local_boltzmann(model, beta, states):
    """The probability of each state when spins are drawn in turn, given the earlier ones."""
    probs = np.ones(len(states))
    for i in range(model.num_variables):
        field = model.h[i] + sum(J * states[:, a] for (a, b), J in model.J.items() if b == i)
        probs *= np.exp(beta * field * states[:, i]) / (2 * np.cosh(beta * field))
    return probs


def algorithm_1(paths, weights, states):
    """The probability of each state when each spin is chosen by the weight of agreeing paths."""
    probs = np.ones(len(states))
    for row, state in enumerate(states):
        agreeing = weights
        for t, spin in enumerate(state):
            total, agreeing = agreeing.sum(), agreeing * (paths[:, t] == spin)
            probs[row] *= agreeing.sum() / total if total else 0
    return probs
