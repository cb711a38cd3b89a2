"""Time dfgpu beside its peers in one run, and print the ratios, worst first.

python -m asv_bench.ratios [--backend cupy] [--quick] [--list] [WORD ...]
"""

import argparse
import importlib
import multiprocessing
import pkgutil
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import dfgpu
from asv_bench import peers

SECONDS_PER_SIDE = 3.0
MOST_ROUNDS = 7


def load_entries():
    for module in pkgutil.iter_modules(peers.__path__):
        importlib.import_module(f"{peers.__name__}.{module.name}")
    return peers.ENTRIES


def best_times(jobs, device):
    """The sides take turns, so that drift in the machine touches all of them alike."""
    times = {name: [] for name in jobs}
    for _ in range(MOST_ROUNDS):
        for name, job in jobs.items():
            # Twice if that is affordable: whoever goes first pays to touch fresh memory.
            if sum(times[name]) < SECONDS_PER_SIDE * (3 if len(times[name]) == 1 else 1):
                # Lets the idle threads of the side before stop spinning.
                time.sleep(0.1)
                start = time.perf_counter()
                job()
                device.synchronize()
                times[name].append(time.perf_counter() - start)
    return {name: min(taken) for name, taken in times.items()}


def measure(name, backend):
    """(ratio or None, a line for the table)"""
    entry = load_entries()[name]
    outcome = entry.measure(backend)
    if isinstance(outcome, str):
        unit = 1 if sys.platform == "darwin" else 1024
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
        return None, f"{name}: {outcome}; peak host memory {peak / 1e9:.2f} GB"
    times = best_times({"dfgpu": outcome.ours, **outcome.theirs}, dfgpu.get_backend(backend))
    ratio = min(times[peer] for peer in outcome.theirs) / times["dfgpu"]
    goal = ""
    if entry.target is not None:
        goal = f" (target {entry.target:.3g}{'' if ratio >= entry.target else ', MISSED'})"
    shown = ", ".join(f"{side} {seconds:.3g} s" for side, seconds in times.items())
    return ratio, f"{ratio:7.2f}x  {name}{goal}: {shown}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run the entries whose names hold any of these")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--quick", action="store_true", help="leave out the slow entries")
    parser.add_argument("--list", action="store_true")
    options = parser.parse_args()
    names = [
        name
        for name, entry in load_entries().items()
        if any(word in name for word in options.words or [""])
        and not (options.quick and entry.slow)
    ]
    if options.list or not names:
        print("\n".join(names) or "no entry has such a name")
        return 0 if names else 1
    print(dfgpu.get_backend(options.backend).describe(), flush=True)
    ratios, failed = [], False
    for name in names:
        # A fresh process each, so that no entry inherits another's caches or peak memory.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            try:
                ratio, line = pool.submit(measure, name, options.backend).result()
            except ModuleNotFoundError as error:
                ratio, line = None, f"{name}: skipped, {error}"
            except Exception as error:
                ratio, line, failed = None, f"{name}: FAILED, {error!r}", True
        print(line, flush=True)
        if ratio is not None:
            ratios.append((ratio, line))
    if len(ratios) > 1:
        print("\nWorst first:", *(line for _, line in sorted(ratios)), sep="\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
