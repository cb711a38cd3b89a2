import math
from typing import ClassVar

import numpy as np
import scipy.sparse as sp

import dfgpu

from .common import backend_or_skip


def dense_kernel(states):
    weights = np.random.default_rng(0).random((states, states))
    return weights / weights.sum(axis=1, keepdims=True)


def graph_kernel(kind, states):
    """A lazy walk with random weights: on a square grid, a random graph, or one with hubs."""
    rng = np.random.default_rng(0)
    if kind == "grid":
        line = sp.diags_array([1.0] * 3, offsets=[-1, 0, 1], shape=(math.isqrt(states),) * 2)
        graph = sp.kronsum(line, line, format="csr")
    else:
        counts = np.minimum(rng.zipf(2.2, states) + 3, states // 10) if kind == "hubs" else 7
        sources = np.arange(states, dtype=np.int32).repeat(counts)
        targets = rng.integers(states, size=len(sources), dtype=np.int32)
        graph = sp.csr_array((np.ones(len(sources)), (sources, targets)), shape=(states,) * 2)
        graph = (graph + sp.eye_array(states)).tocsr()
    graph.data = 0.5 + rng.random(graph.nnz)
    graph.data /= graph.sum(axis=1).repeat(np.diff(graph.indptr))
    return graph


def diffusion(states, width):
    """A Gaussian kernel on [0, 1], and the logs of a law with one hump and of one with two."""
    x = np.linspace(0, 1, states)
    kernel = np.exp(-(((x[:, None] - x) / width) ** 2) / 2)
    humps = [-(((x - centre) / 0.08) ** 2) / 2 for centre in (0.3, 0.2, 0.7)]
    return kernel / kernel.sum(axis=1, keepdims=True), humps[0], np.logaddexp(*humps[1:])


class Chains:
    params: ClassVar = ["numpy", "cupy"]
    param_names: ClassVar = ["backend"]

    def setup(self, name):
        self.backend = backend_or_skip(name)
        self.grid, self.dense = graph_kernel("grid", 300**2), dense_kernel(500)
        self.diffusion = diffusion(300, 0.02)

    def flow(self, kernel, target):
        states = kernel.shape[0]
        prior = dfgpu.MarkovChain(np.full(states, 1 / states), kernel, 50)
        return dfgpu.decision_flow(prior, target, backend=self.backend)

    def time_sparse_paths(self, name):
        self.flow(self.grid, np.zeros(300**2)).sample_paths(20_000)

    def time_dense_batch(self, name):
        self.flow(self.dense, np.log(self.dense[:32])).sample_paths(200)

    def time_bridge(self, name):
        kernel, start, end = self.diffusion
        prior = dfgpu.MarkovChain(np.full(300, 1 / 300), kernel, 5)
        dfgpu.bridge(prior, start, end, backend=self.backend)

    def time_first_exit(self, name):
        dfgpu.first_exit(self.grid, 0.01, [0], backend=self.backend)

    def time_hypergrid(self, name):
        dfgpu.gflownet(*dfgpu.hypergrid(12, 4), backend=self.backend).sample_paths(50_000)

    def time_random_growth(self, name):
        model = dfgpu.lattice((3, 4), couplings="gaussian")
        flow = dfgpu.decision_flow(dfgpu.RandomGrowth(model), model.log_weights(), backend=name)
        flow.sample_paths(20_000)

    def peakmem_sparse_paths(self, name):
        self.time_sparse_paths(name)

    def peakmem_hypergrid(self, name):
        self.time_hypergrid(name)
