"""ln Z of square lattices whose sites are numbered row by row."""

import numpy as np
from scipy.sparse import coo_array, eye_array
from scipy.sparse.linalg import splu
from scipy.special import logsumexp


def kac_ward(model, shape, beta):
    """An open lattice without fields: Z = 2^N prod cosh(beta J) sqrt(det(1 - T)).

    T steps from a directed bond to the next, never straight back, with the factor tanh(beta J)
    and half of the angle turned as a phase.
    """
    assert not model.h.any()
    strengths = beta * model.couplings
    tails, heads = np.concatenate([model.edges, model.edges[:, ::-1]]).T
    place = np.dot([1j, 1], np.divmod(np.arange(model.num_variables), shape[1]))
    heading, bonds = place[heads] - place[tails], np.arange(len(tails))
    assert np.all(np.abs(heading) == 1)
    arrives, leaves = (coo_array((bonds * 0 + 1, (bonds, ends))) for ends in (heads, tails))
    first, second = (arrives @ leaves.T).nonzero()
    onward = tails[first] != heads[second]
    first, second = first[onward], second[onward]
    turns = np.exp(0.5j * np.angle(heading[second] / heading[first]))
    entries = np.tanh(np.tile(strengths, 2))[first] * turns
    steps = coo_array((entries, (first, second)), shape=(len(bonds),) * 2)
    pivots = splu((eye_array(len(bonds)) - steps).tocsc()).U.diagonal()
    free = model.num_variables * np.log(2) + np.log(np.cosh(strengths)).sum()
    return free + np.log(np.abs(pivots)).sum() / 2 - beta * model.offset


def kaufman(shape, beta):
    """The torus with every coupling 1 and no fields (Kaufman, 1949); both sides are at least 3."""
    rows, columns = shape
    angles = np.pi * np.arange(2 * columns) / columns
    gammas = np.arccosh(np.cosh(2 * beta) / np.tanh(2 * beta) - np.cos(angles))
    gammas[0] = 2 * beta + np.log(np.tanh(beta))
    halves = rows * gammas / 2
    terms = [2 * f(halves[parity::2]) for parity in (0, 1) for f in (np.cosh, np.sinh)]
    logs = [np.log(np.abs(term)).sum() for term in terms]
    total = logsumexp(logs, b=[np.sign(term).prod() for term in terms])
    return total + rows * columns / 2 * np.log(2 * np.sinh(2 * beta)) - np.log(2)


def transfer(model, shape, beta):
    """An open lattice with any fields, by adding one spin at a time to a table of a row's logs."""
    columns, couplings, spin = shape[1], model.J, np.array([-1.0, 1.0])
    logs = np.full(1 << columns, -columns * np.log(2))
    for site in range(model.num_variables):
        column = site % columns
        old = logs.reshape(1 << column, 2, -1)
        up = beta * couplings.get((site - columns, site), 0.0) * spin[:, None]
        new = np.logaddexp(old[:, :1] - up, old[:, 1:] + up) + beta * model.h[site] * spin[:, None]
        if column:
            left = beta * couplings.get((site - 1, site), 0.0) * np.outer(spin, spin)
            new = new.reshape(1 << column - 1, 2, 2, -1) + left[:, :, None]
        logs = new.ravel()
    return logsumexp(logs) - beta * model.offset
