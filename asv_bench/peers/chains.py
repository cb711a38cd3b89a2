"""Explicit chains, bridges, stationary control, GFlowNets and the random growth prior."""

import functools
import time

import numpy as np
import scipy.sparse as sp

import dfgpu
from asv_bench import plain_chains
from asv_bench.benchmarks.chains import dense_kernel, diffusion, graph_kernel
from asv_bench.peers import Sides, register


def beside_plain(kind, states, steps, paths, backend):
    """The whole job, from the user's matrix to the paths."""
    kernel = dense_kernel(states) if kind == "dense" else graph_kernel(kind, states)
    initial, target = np.full(states, 1 / states), np.random.default_rng(1).normal(size=states)

    def ours():
        prior = dfgpu.MarkovChain(initial, kernel, steps)
        return dfgpu.decision_flow(prior, target, backend=backend).sample_paths(paths)

    plain = functools.partial(plain_chains.sample_paths, initial, kernel, steps, target, paths)
    return Sides(ours, {"plain SciPy": plain})


for name, job, slow in [
    ("1e6-state grid, 100 steps, 1e5 paths", ("grid", 10**6, 100, 10**5), False),
    ("1e6-state random graph, 100 steps, 1e5 paths", ("random", 10**6, 100, 10**5), True),
    ("2e5-state graph with hubs, 50 steps, 1e5 paths", ("hubs", 200_000, 50, 10**5), False),
    ("900-state grid, 200 steps, 1e5 paths", ("grid", 900, 200, 10**5), False),
    ("dense 2,000 states, 20 steps, 1e4 paths", ("dense", 2000, 20, 10**4), False),
    ("dense 50 states, 100 steps, 1e5 paths", ("dense", 50, 100, 10**5), False),
]:
    register(f"chain {name}", target=2, slow=slow)(functools.partial(beside_plain, *job))


def many_targets(peer, backend, states=2000, steps=50):
    """Both recursions, for the start law of every flow."""
    kernel, initial = dense_kernel(states), np.full(states, 1 / states)
    prior = dfgpu.MarkovChain(initial, kernel, steps)
    targets = np.random.default_rng(1).normal(size=(64, states))

    def solve(target):
        return dfgpu.decision_flow(prior, target, backend=backend).marginal(0)

    def plain(target):
        return initial * plain_chains.desirabilities(initial, kernel, steps, target)[0]

    one = plain if peer == "NumPy" else solve
    return Sides(lambda: solve(targets), {f"a loop of {peer}": lambda: [*map(one, targets)]})


for peer, target in [("dfgpu", 10), ("NumPy", 2)]:
    name = f"chain 64 targets on 2,000 dense states, 50 steps, against a loop of {peer}"
    register(name, target=target)(functools.partial(many_targets, peer))


def beside_pot(states, width, steps, backend, tolerance=1e-9):
    """POT is handed the end-to-end kernel, and stops on the L2 error, which is the smaller."""
    import ot

    kernel, start, end = diffusion(states, width)
    with np.errstate(divide="ignore"):
        distances = np.minimum(-np.log(np.linalg.matrix_power(kernel, steps)), 1e6)
    laws = [np.exp(logs) / np.exp(logs).sum() for logs in (start, end)]

    def ours():
        prior = dfgpu.MarkovChain(np.full(states, 1 / states), kernel, steps)
        return dfgpu.bridge(prior, start, end, tolerance=tolerance, backend=backend)

    def pot():
        return ot.sinkhorn(*laws, distances, 1, "sinkhorn_log", 10**6, tolerance)

    return Sides(ours, {"POT sinkhorn_log": pot})


for name, job in [
    ("1,000 states, one wide step", (1000, 0.2, 1)),
    ("300 states, one narrow step", (300, 0.02, 1)),
    ("500 states, 20 steps", (500, 0.02, 20)),
    ("30 states, 5 steps", (30, 0.04, 5)),
]:
    register(f"bridge {name}", target=2)(functools.partial(beside_pot, *job))


@register("first exit on a 200x200 grid", target=2)
def beside_z_iteration(backend, states=200**2, cost=1e-3):
    kernel = graph_kernel("grid", states)

    def z_iteration():
        z, weighted = np.zeros(states), sp.csr_array(np.exp(-cost) * kernel)
        while True:
            for _ in range(100):
                z[0] = 1
                before, z = z, weighted @ z
            if np.all(np.abs(z - before)[1:] < 1e-12 * z[1:]):
                return -np.log(z)

    ours = functools.partial(dfgpu.first_exit, kernel, cost, [0], backend=backend)
    return Sides(ours, {"z-iteration in SciPy": z_iteration})


def best_of(rounds, job):
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    return f"{min(times):.3g} s"


@register("gflownet hypergrid 20^4: build, solve and 200,000 trajectories")
def hypergrid(backend):
    def job():
        dfgpu.gflownet(*dfgpu.hypergrid(20, 4, r0=0.001), backend=backend).sample_paths(200_000)

    return best_of(3, job)


def random_growth(shape, backend):
    model = dfgpu.lattice(shape, couplings="gaussian", fields="uniform")

    def job():
        prior = dfgpu.RandomGrowth(model)
        dfgpu.decision_flow(prior, model.log_weights(), backend=backend).sample_paths(100_000)

    return best_of(2, job)


for shape in [(2, 7), (4, 4)]:
    name = f"random growth N={shape[0] * shape[1]}: solve and 100,000 paths"
    register(name)(functools.partial(random_growth, shape))
