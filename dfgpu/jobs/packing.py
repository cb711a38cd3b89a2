"""States as bits. With w bits a digit, bit j of variable i is bit i w + j of a row's bytes."""

from typing import NamedTuple

import numpy as np

from dfgpu.backend import Array, Backend, Namespace, spans
from dfgpu.flow.batching import chain_pieces
from dfgpu.models import Model

# Shorter runs of rows would leave NumPy's time in loop overhead.
_FEWEST_ROWS = 512


class Packed(NamedTuple):
    """`bits` (members, bytes, rows), and the values summed for each row and for each variable."""

    bits: Array
    row_sums: Array
    variable_sums: Array


def bits_per_digit(model: Model) -> int:
    return (int(model.sizes.max(initial=2)) - 1).bit_length() or 1


def bytes_per_state(model: Model) -> int:
    # Zarr has no chunks of width zero, so a model of no variables takes one byte.
    return max(-(-model.num_variables * bits_per_digit(model) // 8), 1)


def _sum_over_rows(xp: Namespace, digits: Array, safe: int) -> Array:
    """Widening costs more than adding, so runs of `safe` terms are first added as they are."""
    members, variables, rows = digits.shape
    runs = rows // safe
    total = xp.sum(digits[:, :, runs * safe :], axis=2, dtype=xp.int64) if rows % safe else 0
    if not runs:
        return total
    folded = xp.reshape(digits[:, :, : runs * safe], (members, variables, safe, runs))
    return total + xp.sum(xp.sum(folded, axis=2, dtype=digits.dtype), axis=2, dtype=xp.int64)


def pack(model: Model, states: Array, backend: Backend, *, keep_bits: bool = True) -> Packed:
    """Pack `states` (members, rows, N) on their device; fastest where they lie by variable."""
    xp, width = backend.xp, bits_per_digit(model)
    members, count, variables = states.shape
    largest = (1 << width) - 1
    safe = 1 << (int(np.iinfo(model.dtype).max) // largest).bit_length() - 1
    safe = min(safe, 64)
    bits = backend.full((members, bytes_per_state(model) * keep_bits, count), 0, xp.uint8)
    row_sums = backend.full((members, count), 0, xp.int64)
    shifts = backend.arange(width, dtype=states.dtype)[:, None]

    def pack_piece(piece: tuple[slice, slice]) -> Array:
        some, rows = piece
        digits = states[some, rows, :].mT
        if model.spacing > 1:
            digits = xp.astype(digits > model.lowest, states.dtype)
        planes = digits
        if width > 1:
            shape = (digits.shape[0], variables * width, digits.shape[2])
            planes = xp.reshape(digits[:, :, None, :] >> shifts & 1, shape)
        for place in range(min(8, variables * width) * keep_bits):
            plane = xp.astype(planes[:, place::8, :], xp.uint8)
            plane *= 1 << place
            bits[some, : plane.shape[1], rows] |= plane
        for run in spans(variables, safe):
            partial = xp.sum(digits[:, run, :], axis=1, dtype=digits.dtype)
            row_sums[some, rows] += xp.astype(partial, xp.int64)
        return _sum_over_rows(xp, digits, safe)

    chains = max(16 * backend.piece // (variables * width + 8), _FEWEST_ROWS)
    pieces = chain_pieces(backend, members, count, chains)
    variable_sums = backend.full((members, variables), 0, xp.int64)
    for (some, _), sums in zip(pieces, backend.map(pack_piece, pieces), strict=True):
        variable_sums[some, :] += sums
    row_sums *= model.spacing
    row_sums += model.lowest * variables
    return Packed(bits, row_sums, variable_sums * model.spacing + model.lowest * count)


def unpack(model: Model, bits: np.ndarray) -> np.ndarray:
    """The states (..., N) that `bits` (..., bytes) hold."""
    width, variables = bits_per_digit(model), model.num_variables
    planes = np.unpackbits(np.ascontiguousarray(bits), bitorder="little")
    planes = planes.reshape(*bits.shape[:-1], 8 * bits.shape[-1])[..., : variables * width]
    digits = planes[..., ::width].astype(model.dtype)
    for place in range(1, width):
        digits |= planes[..., place::width].astype(model.dtype) << place
    return np.asarray(model.values(digits))
