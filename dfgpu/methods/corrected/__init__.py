"""What the inexact methods share: exact weights, the cross-check, and corrected rows."""

from dfgpu.methods.corrected.check import Attempt, settle
from dfgpu.methods.corrected.sampler import Corrected
from dfgpu.methods.corrected.target import Target

__all__ = ["Attempt", "Corrected", "Target", "settle"]
