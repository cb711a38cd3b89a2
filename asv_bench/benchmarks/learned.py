import dfgpu

from .common import backend_or_skip


class Importance:
    params = ("numpy", "cupy")
    param_names = ("backend",)

    def setup(self, name):
        self.backend = backend_or_skip(name)
        self.model = dfgpu.lattice((5, 5), couplings=(0.3, 0.5), fields=(-0.1, 0.1))

    def time_sample(self, name):
        dfgpu.sample(self.model, 200_000, method="importance", backend=self.backend)

    def peakmem_sample(self, name):
        self.time_sample(name)


class Neural:
    params = ("numpy", "cupy")
    param_names = ("backend",)

    def setup(self, name):
        self.backend, self.model = backend_or_skip(name), dfgpu.sherrington_kirkpatrick(30)
        try:
            dfgpu.plan(self.model, method="neural", backend=self.backend)
        except dfgpu.DfgpuError as error:
            raise NotImplementedError(str(error)) from None
        self.untrained = self.solved(steps=0)

    def solved(self, steps):
        options = {"steps": steps, "check": False, "backend": self.backend}
        return dfgpu.solve(self.model, method="neural", **options)

    def time_train(self, name):
        self.solved(steps=100)

    def time_sample(self, name):
        self.untrained.sample(100_000)

    def peakmem_train(self, name):
        self.solved(steps=100)
