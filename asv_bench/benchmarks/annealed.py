import dfgpu

from .common import backend_or_skip

MODELS = {
    "packed": lambda: dfgpu.lattice((32, 32), couplings="pm"),
    "gathered": lambda: dfgpu.lattice((4, 4, 4, 4), periodic=True, couplings="pm", fields=0.1),
    "dense": lambda: dfgpu.sherrington_kirkpatrick(200),
}


class Sweeps:
    params = (["numpy", "cupy"], list(MODELS))
    param_names = ("backend", "sweep")

    def setup(self, name, kind):
        options = {"sweeps": 32, "check": False, "backend": backend_or_skip(name)}
        self.sampler = dfgpu.solve(MODELS[kind](), method="annealed", **options)

    def time_block(self, name, kind):
        self.sampler.sample(self.sampler.block)

    def peakmem_block(self, name, kind):
        self.sampler.sample(self.sampler.block)


class CheckedSolve:
    params = ("numpy", "cupy")
    param_names = ("backend",)

    def setup(self, name):
        self.backend = backend_or_skip(name)
        self.model = dfgpu.lattice((4, 4, 4), periodic=True, couplings="pm", fields="uniform")

    def time_solve(self, name):
        dfgpu.solve(self.model, beta=0.5, method="annealed", backend=self.backend)
