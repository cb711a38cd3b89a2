"""ln Z of fully connected ferromagnets, by summing over magnetisations."""

import numpy as np
from scipy.special import gammaln, logsumexp


def magnetisations(size, coupling, field):
    """Each magnetisation of one complete graph, and the log of its total weight."""
    up = np.arange(size + 1)
    total = 2 * up - size
    ways = gammaln(size + 1) - gammaln(up + 1) - gammaln(size - up + 1)
    return total, ways + coupling * (total**2 - size) / 2 + field * total


def complete_graph_log_z(size, coupling, field=0.0):
    return logsumexp(magnetisations(size, coupling, field)[1])


def two_clusters_log_z(first, second, between):
    """Each cluster is (size, coupling, field), and every pair across them has `between`."""
    (one, one_logs), (other, other_logs) = magnetisations(*first), magnetisations(*second)
    return logsumexp(one_logs[:, None] + other_logs + between * np.outer(one, other))
