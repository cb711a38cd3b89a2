"""`method="annealed"`: population annealing, for an Ising or QUBO model on any graph."""

from dfgpu.methods.annealed.effort import plan, solve

__all__ = ["plan", "solve"]
