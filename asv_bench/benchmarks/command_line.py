import dfgpu
from dfgpu.analysis.hastings import Hastings

from .common import backend_or_skip


def timeraw_help():
    return "from dfgpu.cli.parser import build; build().format_help()"


class Compare:
    params = ("numpy", "cupy")
    param_names = ("backend",)

    def setup(self, name):
        self.backend = backend_or_skip(name)
        self.model = dfgpu.lattice((8, 8), couplings="pm", fields=0.1)
        self.states = dfgpu.sample(self.model, 5000, backend=self.backend).states

    def time_metropolis_hastings(self, name):
        Hastings(None, None, 4).prepare(self.model, 1.0, self.backend)(50_000, 0)

    def time_score_samples(self, name):
        dfgpu.compare(self.model, samples=self.states, backend=self.backend)

    peakmem_score_samples = time_score_samples
