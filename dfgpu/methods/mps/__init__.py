"""Square lattices, with each row's desirability held as a matrix product state."""

from dfgpu.methods.mps.recognition import recognise
from dfgpu.methods.problem import Problem


def applies(problem: Problem) -> bool:
    """Whether the model is a square lattice."""
    return recognise(problem.model) is not None
