"""The sampling methods. Each is a module with two functions, loaded when it is asked for:

plan(problem, backend, *, its own options) -> Plan
solve(problem, plan, backend, progress) -> Sampler
"""
