"""Statistical checks whose tolerance comes from the sample size."""

import numpy as np
from scipy.stats import chi2

FALSE_ALARM = 1e-5


def fits_law(indices, probs):
    """Pearson's test, with rare outcomes pooled. An impossible outcome fails outright."""
    probs = np.ravel(probs)
    seen = np.bincount(np.ravel(indices), minlength=probs.size)
    if seen[probs == 0].any():
        return False
    expected = probs * seen.sum()
    order = np.argsort(expected)
    rare = max(np.sum(expected < 10), np.searchsorted(np.cumsum(expected[order]), 10) + 1)
    seen, expected = (np.r_[x[order[:rare]].sum(), x[order[rare:]]] for x in (seen, expected))
    if len(seen) == 1:
        return True
    return chi2.sf(((seen - expected) ** 2 / expected).sum(), len(seen) - 1) > FALSE_ALARM
