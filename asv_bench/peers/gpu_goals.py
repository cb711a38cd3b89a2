"""Four goals for an H100, estimated from its bandwidth and GEMM rate. Skipped without a GPU."""

import functools
import time

import dfgpu
from asv_bench.peers import register


def seconds(job, backend):
    start = time.perf_counter()
    job()
    backend.synchronize()
    return time.perf_counter() - start


def glass(shape, couplings="gaussian"):
    return dfgpu.lattice(shape, couplings=couplings, fields="uniform")


def dense_solve(backend, size):
    def solve(spins):
        return dfgpu.solve(dfgpu.sherrington_kirkpatrick(spins), method="growth", backend=backend)

    # A smaller job first, so that compiling kernels is not counted.
    solve(size * 3 // 4)
    return seconds(lambda: solve(size), backend)


def spins_a_second(backend, side, rows, **options):
    sampler = dfgpu.solve(glass((side, side), "pm"), backend=backend, **options)
    draw = functools.partial(sampler.sample, rows, on_device=True)
    return side * side * rows / min(seconds(draw, backend) for _ in range(2))


def metropolis_job(backend, shape, chains):
    run = functools.partial(dfgpu.sample, method="metropolis", backend=backend)
    run(glass((3, 4)), 1000)
    return seconds(lambda: run(glass(shape), chains), backend)


def on_gpu(measure, settings, goal, unit, name):
    backend = dfgpu.get_backend(name)
    if backend.name != "cupy":
        return "skipped, no GPU"
    figure = measure(backend, **settings)
    met = figure <= goal if unit == "s" else figure >= goal
    return f"{figure:.3g} {unit} (goal on an H100 {goal:.3g} {unit}{'' if met else ', MISSED'})"


GOALS = {
    "dense N=48 solve": (dense_solve, {"size": 48}, 20, "s"),
    "exact 20x20 draws": (
        spins_a_second,
        {"side": 20, "rows": 4_000_000, "method": "growth"},
        2e10,
        "spins/s",
    ),
    "mps chi=8 64x64 draws": (
        spins_a_second,
        {"side": 64, "rows": 400_000, "method": "mps", "chi": 8},
        1e9,
        "spins/s",
    ),
    "metropolis N=28, 10 sweeps, a million chains": (
        metropolis_job,
        {"shape": (4, 7), "chains": 1_000_000},
        5,
        "s",
    ),
}
for name, goal in GOALS.items():
    register(f"GPU goal: {name}")(functools.partial(on_gpu, *goal))
