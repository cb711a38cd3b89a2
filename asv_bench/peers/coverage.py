"""Whether an inexact sampler's error bars are true."""

import numpy as np


def coverage(sampler, exact_log_z, *, n=1000, runs=200):
    """How often, over seeded runs of `n` rows, the exact ln Z is within two error bars."""
    results = (sampler.sample(n, seed=seed) for seed in range(runs))
    log_z, errors = np.transpose([(result.log_z, result.log_z_error) for result in results])
    scores = (log_z - exact_log_z) / errors
    return (
        f"{np.mean(np.abs(scores) <= 2):.1%} of {runs} runs within two errors "
        f"(median error {np.median(errors):.2g}, worst miss {np.abs(scores).max():.1f} errors)"
    )
