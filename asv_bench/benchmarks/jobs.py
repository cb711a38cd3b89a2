import functools
import tempfile
from pathlib import Path

import dfgpu

from .common import backend_or_skip


class Streaming:
    params = ("numpy", "cupy")
    param_names = ("backend",)

    def setup(self, name):
        self.backend = backend_or_skip(name)
        self.model = dfgpu.lattice((5, 5), couplings="gaussian")
        self.folder = tempfile.TemporaryDirectory()
        self.store = dfgpu.stream(self.model, 1 << 21, Path(self.folder.name) / "read.zarr")

    def teardown(self, name):
        self.folder.cleanup()

    def stream(self, **options):
        with tempfile.TemporaryDirectory() as folder:
            dfgpu.stream(self.model, 1 << 22, folder, backend=self.backend, **options)

    def time_stream(self, name):
        self.stream()

    def peakmem_stream(self, name):
        self.stream()

    def time_statistics_only(self, name):
        self.stream(statistics_only=True)

    def time_read_states(self, name):
        self.store.states[:]

    def time_sweep(self, name):
        glass = functools.partial(dfgpu.lattice, (6, 6), couplings="pm")
        dfgpu.sweep(glass, [0.5, 1.0, 2.0], realisations=100, backend=self.backend)
