"""What a bond size chi costs on a grid, and which sizes are worth trying."""

import math

from dfgpu.backend import Backend
from dfgpu.methods.mps.cells import Grid

# Flops of one sweep, past which chi is raised only on request.
_MOST_WORK = 1.5e12
_SMALL_WORK = 2.5e10
PILOT, CHALLENGERS, CHECKED = 256, 128, 1024


def widest_bond(grid: Grid) -> int:
    """The chi at which nothing is dropped."""
    return int(grid.states ** min(grid.spins.shape[1] // 2, 20))


def sweep_work(grid: Grid, chi: int) -> float:
    """Flops for one member, with those of the small factorisations counted for their slowness."""
    rows, columns, _ = grid.spins.shape
    return float(rows * columns * (16 * (grid.states << grid.crossing) + 400) * chi**3)


def bond_sizes(grid: Grid, most: int | None) -> list[int]:
    """8, 12, 16, 24 and so on, up to `most` or else to the limit on work."""
    top = min(widest_bond(grid), most or math.inf)
    # Folding multiplies the bond that is needed. Only a large torus gains by starting lower.
    sizes = [
        8 * grid.crossing if sweep_work(grid, 32) < _SMALL_WORK else min(8 * grid.crossing, 16)
    ]
    while sizes[-1] < top:
        larger = sizes[-1] + (1 << sizes[-1].bit_length() - 2)
        if most is None and len(sizes) > 2 and sweep_work(grid, larger) > _MOST_WORK:
            break
        sizes.append(larger)
    return [int(min(size, top)) for size in sizes]


def chains_per_piece(backend: Backend, grid: Grid, chi: int) -> int:
    """Enough that threads seldom wait on Python, and few enough to keep a row's sums at hand."""
    by_step = 8 * backend.piece // (chi * grid.states)
    by_row = 128 * backend.piece // (chi * grid.spins.shape[1])
    by_state = min(10_000 * backend.piece, 1 << 30) // grid.spins.size
    most = max(min(by_step, by_row, by_state, backend.piece // 8), PILOT)
    return 1 << most.bit_length() - 1


def peak_memory(backend: Backend, grid: Grid, chi: int, members: int) -> int:
    """Of a guide and its witness, one row of a sweep, and the particles of the cross-check."""
    (rows, columns, _), states = grid.spins.shape, grid.states
    tables = 2 * rows * columns * (states * (chi**2 + 2 * states) + 64)
    row = chi**2 * (5 * (states << grid.crossing) + 4 * columns * states)
    pilots = grid.spins.size * (PILOT + 6 * CHALLENGERS)
    chains = min(chains_per_piece(backend, grid, chi) * backend.threads, CHECKED * members)
    pieces = chains * (4 * grid.spins.size + 8 * chi * (2 * columns + 4 * states))
    return int(members * (8 * (tables + row) + pilots) + pieces)
