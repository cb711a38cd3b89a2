"""The importance and neural methods: ESS, time, error bars, and hard cases against `growth`."""

import functools
import time

import numpy as np

import dfgpu
from asv_bench.peers import register
from asv_bench.peers.coverage import coverage


def ferromagnet(side, seed=0):
    return dfgpu.lattice((side, side), couplings=(0.3, 0.5), fields=(-0.1, 0.1), seed=seed)


def exact_log_z(model, beta=1.0):
    return dfgpu.solve(model, beta=beta, method="growth").log_z


@register("importance ESS")
def importance_ess(backend):
    lines = []
    for side, published in [(3, 0.88), (4, 0.77), (5, 0.59)]:
        models = [ferromagnet(side, seed) for seed in range(20)]
        ess = dfgpu.solve(models, method="importance", backend=backend, check=False).ess
        lines.append(f"{side}x{side} {ess.mean():.3f} +- {ess.std():.3f} (authors {published})")
    return f"over 20 models, {', '.join(lines)}"


@register("importance a million samples")
def importance_million(backend):
    times = []
    for _ in range(3):
        start = time.perf_counter()
        result = dfgpu.sample(ferromagnet(5), 10**6, method="importance", backend=backend)
        times.append(time.perf_counter() - start)
    return (
        f"5x5, cross-check included: {min(times):.2f} s ({times[0]:.2f} s with first imports), "
        f"worth {result.effective_samples:,.0f}"
    )


def covered(model, method, backend, **options):
    sampler = dfgpu.solve(model, method=method, backend=backend, **options)
    return coverage(sampler, exact_log_z(model), runs=400)


def dense(size, backend, **options):
    model, start = dfgpu.sherrington_kirkpatrick(size), time.perf_counter()
    sampler = dfgpu.solve(model, method="neural", backend=backend, **options)
    solved = time.perf_counter()
    result = sampler.sample(100_000)
    rate = len(result) / (time.perf_counter() - solved)
    truth = dfgpu.sample(model, 100_000, backend=backend)
    return (
        f"ESS {result.ess:.3f} after {sampler.plan.details['steps']} steps in "
        f"{solved - start:.1f} s, then {rate:,.0f} rows/s; ln Z {result.log_z:.4f} +- "
        f"{result.log_z_error:.4f}, {truth.method} {truth.log_z:.4f} +- {truth.log_z_error:.4f}"
    )


def hard_cases(side, seeds):
    """Cold spin glasses, and ferromagnets in weak random fields."""
    for seed in range(seeds):
        square = functools.partial(dfgpu.lattice, (side, side), seed=seed)
        yield square(couplings="pm", fields=(-0.05, 0.05)), 3.0
        yield square(couplings="gaussian", periodic=True), 4.0
        yield dfgpu.sherrington_kirkpatrick(side * side * 2 // 3, seed=seed), 5.0
        yield square(fields=(-0.1, 0.1)), 0.7
        yield square(fields=(-0.1, 0.1), periodic=True), 3.0


def tried_hard(method, sides, seeds, variants, backend):
    """Errors are in units of the claimed error, of ln Z and of the worst spin's mean."""
    refused, scores = 0, []
    for model, beta in (case for side in sides for case in hard_cases(side, seeds)):
        exact = dfgpu.solve(model, beta=beta, method="growth")
        means = exact.marginals() @ [-1, 1]
        for options in variants:
            try:
                result = dfgpu.sample(
                    model, 10_000, beta=beta, method=method, backend=backend, **options
                )
            except dfgpu.DfgpuError:
                refused += 1
                continue
            gap = np.abs(result.states.mean(axis=0) - means).max() * result.effective_samples**0.5
            scores.append([abs(result.log_z - exact.log_z) / result.log_z_error, gap])
    log_z, spins = np.reshape(scores, (-1, 2)).T
    return (
        f"{len(scores)} answered and {refused} refused; ln Z within two errors in "
        f"{np.sum(log_z <= 2)}, worst {log_z.max(initial=0):.1f}; "
        f"worst mean spin {spins.max(initial=0):.1f} errors"
    )


PRIORS = [{"prior": prior} for prior in ("local-boltzmann", "mean-field", "belief-propagation")]
for name, slow, job in [
    ("importance coverage", False, functools.partial(covered, ferromagnet(5), "importance")),
    ("importance hard cases", True, functools.partial(tried_hard, "importance", (3, 5), 2, PRIORS)),
    ("neural dense N=30", False, functools.partial(dense, 30)),
    ("neural dense N=100", True, functools.partial(dense, 100)),
    (
        "neural coverage",
        True,
        functools.partial(covered, dfgpu.sherrington_kirkpatrick(30), "neural"),
    ),
    ("neural hard cases", True, functools.partial(tried_hard, "neural", (6,), 2, [{}])),
]:
    register(name, slow=slow)(job)
