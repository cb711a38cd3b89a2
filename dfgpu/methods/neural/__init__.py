"""A desirability learned by trajectory balance, and corrected by exact weights."""

from dfgpu.methods.neural.sampler import NeuralSampler, plan, solve

__all__ = ["NeuralSampler", "plan", "solve"]
