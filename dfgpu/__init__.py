"""Decision Flow: exact, batched sampling of Ising and related models on a GPU or CPU."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Names load on first use, so that importing dfgpu, and the command's help, cost almost nothing.
_EXPORTS = {
    "errors": ["DfgpuError", "TooLargeError"],
    "backend": ["get_backend"],
    "models": ["FactorGraph", "Ising", "Model", "Qubo"],
    "models.generators": ["chain", "lattice", "potts", "sherrington_kirkpatrick"],
    "models.conversion": ["convert"],
    "flow.bridges": ["Bridge", "bridge"],
    "flow.stationary": ["Control", "average_cost", "first_exit"],
    "flow.dag": ["Dag", "Policy"],
    "flow.gflownets": ["GFlowNet", "gflownet"],
    "flow.scoring": [
        "detailed_balance",
        "final_law",
        "flow_matching",
        "l1_distance",
        "trajectory_balance",
    ],
    "flow.hypergrids": ["hypergrid"],
    "methods.random_growth": ["RandomGrowth"],
    "flow.chain": ["MarkovChain"],
    "flow.decision": ["Flow", "decision_flow"],
    "methods.metropolis": ["Metropolis"],
    "methods.guided": ["guided"],
    "methods.planner": ["plan", "sample", "solve"],
    "methods.records": ["Plan", "Result"],
    "methods.sampler": ["Sampler"],
    "io": ["load", "save"],
    "io.networks": ["save_network"],
    "jobs": ["open_samples", "stream", "sweep"],
    "analysis": ["compare", "report"],
}
_HOME = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_HOME)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("dimod", "io"):
            return importlib.import_module(f"dfgpu.{name}")
        if name not in _HOME:
            raise AttributeError(f"module 'dfgpu' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"dfgpu.{_HOME[name]}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
