"""Solving once in each process, always by the plan that a store was begun with."""

import contextlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dfgpu.backend import Backend, format_bytes
from dfgpu.errors import DfgpuError, TooLargeError
from dfgpu.jobs.writer import differences, plain
from dfgpu.methods.planner import choose, solve_planned
from dfgpu.methods.problem import Problem
from dfgpu.methods.records import Plan
from dfgpu.methods.sampler import Progress, Sampler

# Checkpointing trades memory for time, and changes no sample.
_HARMLESS = {"segments"}


def _essence(method: str, details: dict[str, Any]) -> dict[str, Any]:
    return {"method": method} | {k: v for k, v in plain(details).items() if k not in _HARMLESS}


@dataclass
class Solver:
    """A `record` is the `plan` entry of a store's header, or None for a new store."""

    problem: Problem
    method: str
    options: dict[str, Any]
    backend: Backend
    progress: Progress
    _solved: tuple[Sampler, dict[str, Any]] | None = None

    def solve(self, record: dict[str, Any] | None) -> tuple[Sampler, dict[str, Any]]:
        """The sampler, and its own record."""
        if self._solved is None or (record and self._mismatch(record, self._solved[1])):
            self._solved = None
            plan, backend = self._plan(record)
            sampler = solve_planned(self.problem, plan, self.backend, self.progress)
            sampler.by_variable = True
            if sampler.method != plan.method:
                # `auto` fell back from a method that refused; later runs go straight to this one.
                plan = choose(self.problem, sampler.method, backend, {})
            own = self._record(plan, sampler, backend)
            if record and (found := self._mismatch(record, own)):
                raise self._refusal(record, found)
            self._solved = sampler, own
        return self._solved

    def _plan(self, record: dict[str, Any] | None) -> tuple[Plan, Backend]:
        fixed = replace(self.backend, memory=max(self.backend.budget(), 1))
        if record is None:
            return choose(self.problem, self.method, self.backend, self.options), fixed
        # What `auto` chose once stays chosen, whatever memory is free now.
        method = record["method"] if self.method == record["asked"] else self.method
        wanted, found = _essence(record["method"], record["planned"]), "it does not fit in memory"
        for backend in (fixed, replace(fixed, memory=record["memory_budget"])):
            with contextlib.suppress(TooLargeError):
                plan = choose(self.problem, method, backend, self.options)
                if differing := differences(wanted, _essence(plan.method, plan.details)):
                    found = differing
                elif self.backend.fits(plan.memory):
                    return plan, backend
        raise self._refusal(record, found)

    def _record(self, plan: Plan, sampler: Sampler, backend: Backend) -> dict[str, Any]:
        settled = sampler.plan
        entries = {
            "asked": self.method,
            "method": settled.method,
            "exact": settled.exact,
            "reason": settled.reason,
            "backend": settled.backend,
            "memory": int(settled.memory),
            "memory_budget": backend.memory,
            "planned": plan.details,
            "details": settled.details,
            "block": sampler.block,
            "log_z": np.ravel(sampler.log_z).tolist(),
            "log_z_error": np.ravel(sampler.log_z_error).tolist(),
        }
        return dict(plain(entries))

    @staticmethod
    def _mismatch(record: dict[str, Any], own: dict[str, Any]) -> str:
        stored, here = (
            _essence(side["method"], side["details"]) | {"block": side["block"]}
            for side in (record, own)
        )
        # An inexact solve's ln Z is a fingerprint of its guide, such as a trained network.
        same = np.allclose(record["log_z"], own["log_z"], rtol=1e-9, atol=1e-6)
        return differences(stored, here) or ("" if same else "another guide")

    @staticmethod
    def _refusal(record: dict[str, Any], found: str) -> DfgpuError:
        return DfgpuError(
            f"the store's plan cannot be followed here ({found}), and another plan would give "
            f"other samples; it was made by method {record['asked']!r} on {record['backend']} "
            f"with a memory budget of {format_bytes(record['memory_budget'])}, so use those, or "
            "write to another name"
        )
