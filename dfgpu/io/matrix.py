"""A coupling matrix in a table, and how to tell one from an edge list."""

from collections.abc import Callable, Hashable

import numpy as np

from dfgpu.errors import DfgpuError
from dfgpu.io.edge_labels import whole_label
from dfgpu.io.table import Table, is_number, stated

Matrix = tuple[np.ndarray, list[Hashable] | None]


def matrix_in(table: Table, weight_column: Callable[[list[str]], int | None]) -> Matrix | None:
    """The matrix that the table ends with, and its labels; None if it is an edge list."""
    layout = stated(table.notes, "layout", "edges|matrix")
    if layout == "edges":
        return None
    width = len(table.cells(len(table) - 1))
    matrix = _with_row_names(table, width - 1, certain=layout is not None)
    start = len(table) - width
    if matrix is None and start >= 0 and (layout or width > 1):
        above = table.cells(start - 1) if start else []
        if layout or (weight_column(above) is None and _is_matrix(table, start, above)):
            matrix = _with_column_names(table, start, above)
    if matrix is None and layout:
        raise DfgpuError(f"its matrix has {width} columns but fewer rows; it must be square")
    return matrix


def _labels(names: list[str]) -> list[Hashable]:
    numbers = [whole_label(name) for name in names]
    return [*names] if None in numbers else [*numbers]


def _with_row_names(table: Table, side: int, *, certain: bool) -> Matrix | None:
    """As pandas and spreadsheets have it: the same names across the top and down the left."""
    start = len(table) - side
    if side < 2 or start < 1 or len(names := table.cells(start - 1)) not in (side, side + 1):
        return None
    corner, names = names[:-side], names[-side:]
    if any(map(is_number, corner)):
        return None
    if not certain and all(map(is_number, names)):
        # A symmetric matrix's first row matches its first column too; but labels ascend.
        numbers = [number for name in names if (number := whole_label(name)) is not None]
        if len(numbers) < side or numbers != sorted(numbers):
            return None
        # Two numbers over two rows of three are more likely a header `n m` over two edges.
        if side == 2 and numbers != [0, 1]:
            return None
    lefts = [table.cells(row)[:1] for row in range(start, len(table))]
    if sorted(lefts) != sorted([name] for name in names) or len(set(names)) < side:
        return None
    for row in range(start - 1):
        table.check_title(row, "a square matrix, under at most one row of names")
    cells = table.block(start, side + 1, f"a name and {side} numbers")
    row_of = {name: row for row, (name,) in enumerate(lefts)}
    return table.numbers(cells[:, 1:], start)[[row_of[name] for name in names]], _labels(names)


def _with_column_names(table: Table, start: int, above: list[str]) -> Matrix:
    side = len(table) - start
    numbered = _labels(above) in (list(range(side)), list(range(1, side + 1)))
    named = len(above) == side and (numbered or not any(map(is_number, above)))
    # With blanks between cells, any title of that many words would pass for names.
    named = named and (numbered or table.separator is not None or "\t" in table.lines[start - 1])
    for row in range(start - named):
        if table.lines[row] != str(side):
            table.check_title(row, "a square matrix, under at most one row of names")
    cells = table.block(start, side, f"{side} numbers, a row of a square matrix")
    return table.numbers(cells, start), _labels(above) if named else None


def _is_matrix(table: Table, start: int, above: list[str]) -> bool:
    rows = range(start, len(table))
    if len(rows) > 3:
        return len(table.cells(start)) == len(rows) and is_number(table.cells(start)[0])
    cells = [table.cells(row) for row in rows]
    if not all(len(row) == len(rows) and all(map(is_number, row)) for row in cells):
        return False
    if any(map(is_number, above[:1] + above[2:3])):  # a header, or one more edge
        return False
    return len(rows) == 2 or _is_small_matrix(table, start, np.array(cells, dtype=object))


def _is_small_matrix(table: Table, start: int, cells: np.ndarray) -> bool:
    """Three rows of three numbers may be three edges as well."""
    matrix = np.array([table.numbers(cells[k : k + 1], start + k)[0] for k in range(3)])
    ends = matrix[:, :2]
    labels_fit = np.all((ends >= 0) & (ends % 1 == 0))
    triangular = not (np.triu(matrix, 1).any() and np.tril(matrix, -1).any())
    if triangular or np.array_equal(matrix, matrix.T):
        if not labels_fit or len({frozenset(pair) for pair in ends.tolist()}) < 3:
            return True
        doubt = "may be three edges or a 3 x 3 matrix"
    elif labels_fit and matrix.diagonal().any():
        return False
    else:
        doubt = "are unlike edges, and as a matrix neither symmetric nor triangular"
    way_out = "correct them, or add the line '# layout: edges' or '# layout: matrix'"
    odd = int(np.any((ends < 0) | (ends % 1 != 0), axis=1).argmax())
    raise table.refusal(start + odd, f"these three rows {doubt}; {way_out}")
