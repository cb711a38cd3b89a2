"""Decision Flow over single-site updates on all 2^N states."""

from dfgpu.methods.metropolis.prior import Metropolis
from dfgpu.methods.metropolis.sampler import plan, solve

__all__ = ["Metropolis", "plan", "solve"]
