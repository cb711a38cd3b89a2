"""Sparse work, which each device does in its own way: matrix products, and patching an array."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from dfgpu.backend.device import Array, Backend

# From vectors (members, columns) to products (members, rows).
Product = Callable[[Array], Array]


def sparse_product(backend: Backend, matrix: Any) -> Product | None:
    """The product with a SciPy CSR `matrix`, or None on a device that has no sparse library."""
    if backend.name == "cupy":
        from cupyx.scipy.sparse import csr_matrix

        held = csr_matrix(matrix)
        return lambda vectors: (held @ vectors.T).T
    return _in_bands(backend, matrix) if backend.xp is np else None


def patched(
    backend: Backend, values: Array, mask: Array, function: Callable[..., Array], *inputs: Array
) -> Array:
    """Flat `values`, free to be overwritten, with an elementwise `function` where `mask` holds.

    The host picks out those entries. A device would have to wait to count them, so it does all.
    """
    if backend.xp is not np:
        return backend.xp.where(mask, function(*inputs), values)
    places = np.flatnonzero(mask)
    values[places] = function(*(one.take(places) for one in inputs))
    return values


def _in_bands(backend: Backend, matrix: Any) -> Product:
    """SciPy multiplies on one thread, so each thread takes bands of rows with equal entries."""
    rows, count = matrix.shape[0], 1
    if matrix.nnz > 2 * backend.piece:
        count = -(-matrix.nnz // (8 * backend.piece * backend.threads)) * backend.threads
    firsts = np.searchsorted(matrix.indptr, np.arange(count) * matrix.nnz // count)
    cuts = np.unique([*firsts, rows])
    bands = [(slice(*ends), _band(matrix, *ends)) for ends in itertools.pairwise(cuts.tolist())]

    def product(vectors: Array) -> Array:
        columns = np.ascontiguousarray(vectors.T)
        if len(bands) == 1:
            return (matrix @ columns).T
        out = np.empty((rows, len(vectors)))

        def fill(band: tuple[slice, Any]) -> None:
            out[band[0]] = band[1] @ columns

        backend.map(fill, bands)
        return out.T

    return product


def _band(matrix: Any, start: int, stop: int) -> Any:
    """Rows that share the matrix's memory, where slicing or the constructor would copy it."""
    entries = slice(matrix.indptr[start], matrix.indptr[stop])
    band = type(matrix)((stop - start, matrix.shape[1]))
    band.data, band.indices = matrix.data[entries], matrix.indices[entries]
    band.indptr = matrix.indptr[start : stop + 1] - matrix.indptr[start]
    return band
