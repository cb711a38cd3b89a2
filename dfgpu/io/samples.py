"""Anyone's samples, lined up with a model's variables."""

import contextlib
import re
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dfgpu.errors import DfgpuError, import_extra
from dfgpu.io.edge_labels import whole_label
from dfgpu.io.labels import columns_by_text, spreadsheet_text
from dfgpu.io.results import stored_labels
from dfgpu.io.source import (
    PathLike,
    decoding,
    parse_json,
    read_arrays,
    read_text,
    reading,
    require_room,
    suffix_of,
)
from dfgpu.io.table import Table, is_number, plain_name
from dfgpu.models import Model

_COUNTS = ("num_occurrences", "numoccurrences", "occurrences", "count", "counts")
_WEIGHTS = ("log_weights", "logweight", "weights", "weight", "probability")


def read_samples(path: PathLike, model: Model) -> np.ndarray:
    """States (n, N) in the model's column order, each value checked; (batch, n, N) for a batch.

    The file is `.npz`, `.npy`, the JSON of a dimod SampleSet, or a table such as `.csv`. Labels,
    where it has them, decide the order, and a row with a count comes that many times.
    """
    with reading(path) as file:
        if file.suffix.lower() in (".npz", ".npy"):
            states = _from_arrays(file, model)
        elif suffix_of(file) == ".json":
            document = parse_json(read_text(file))
            with decoding("the JSON of a dimod SampleSet"):
                sampleset = import_extra("dimod", "dimod").SampleSet.from_serializable(document)
            states = sampleset_states(sampleset, model)
        else:
            states = _from_table(Table.of(read_text(file)), model)
        if states.ndim not in (2, 3):
            raise DfgpuError(f"samples must have one row each, not the shape {states.shape}")
        if model.lowest < 0 and states.dtype.kind in "biuf" and np.any(states == 0):
            raise DfgpuError("a spin is -1 or +1, not 0; if the samples are bits, save 2 * x - 1")
        return np.asarray(model.values(model.digits(states)))


def sampleset_states(sampleset: Any, model: Model) -> np.ndarray:
    """The rows of a dimod SampleSet, each as often as it occurred, in the model's own values."""
    states = in_model_order(sampleset.record.sample, list(sampleset.variables), model)
    if sampleset.vartype.name in ("SPIN", "BINARY"):
        states = model.values((states > 0).astype(np.int8))
    return _repeated(states, sampleset.record.num_occurrences)


def in_model_order(states: np.ndarray, labels: Sequence[Hashable], model: Model) -> np.ndarray:
    if states.shape[-1:] != (len(labels),) or len(labels) != model.num_variables:
        raise DfgpuError(
            f"its samples have shape {states.shape} and {len(labels)} labels, but the model has "
            f"{model.num_variables} variables; give the model that was sampled"
        )
    if tuple(labels) == model.variables:
        return states
    column = {label: k for k, label in enumerate(labels)}
    for variable in model.variables:
        if variable not in column:
            raise DfgpuError(f"it has no samples of variable {variable!r}; relabel its columns")
    return states[..., [column[variable] for variable in model.variables]]


def _repeated(states: np.ndarray, counts: np.ndarray) -> np.ndarray:
    numeric = counts.shape == states.shape[:1] and counts.dtype.kind in "iuf"
    if not numeric or not np.all((counts >= 0) & (counts < 2**53) & (counts == np.floor(counts))):
        raise DfgpuError("the counts must be whole numbers from 0, one for each row")
    require_room(2 * counts.sum(dtype=np.float64) * (states[:1].nbytes + 1))
    return np.repeat(states, counts.astype(np.int64), axis=0)


def _refuse_weights(names: Sequence[str]) -> None:
    for name in _WEIGHTS:
        if name in names:
            raise DfgpuError(f"its rows are weighted ({name!r}); resample them by weight first")


def _from_arrays(file: Path, model: Model) -> np.ndarray:
    arrays = read_arrays(file)
    names = [name for name in arrays if name in ("states", "samples", "sample")] or list(arrays)
    if len(names) != 1:
        raise DfgpuError(f"it holds the arrays {names}; name the samples 'states'")
    _refuse_weights(list(arrays))
    states = arrays[names[0]]
    if "variables" in arrays:
        states = in_model_order(states, stored_labels(arrays), model)
    counts = [arrays[name] for name in _COUNTS if name in arrays]
    return _repeated(states, counts[0]) if counts else states


def _header(table: Table, model: Model, known: dict[str, int]) -> tuple[int, list[str] | None]:
    """The first row of samples, and the column names above it if there are any."""
    own = _own_names(model)
    for row in range(len(table)):
        cells = table.cells(row)
        if cells[: len(own)] == own or len({known[c] for c in cells if c in known}) == len(own):
            if not _could_be_a_state(cells, model):
                return row + 1, cells
            if cells == own and len(own) > 1:
                problem = "it may be a sample or the labels; add a column 'energy', or use .npy"
                raise table.refusal(row, problem)
        if cells and all(map(is_number, cells)):
            above = table.cells(row - 1) if row else []
            alike = set(map(str.lower, above)) & set(map(str.lower, known))
            if len(above) >= len(own) and (alike or len(above) == len(cells) != len(own)):
                missing = next((name for name in own if name not in above), own[0])
                raise table.refusal(row - 1, f"no column is named {missing!r}; name every variable")
            return row, None
        table.check_title(row, "a sample, or a name for each of the model's variables")
    raise DfgpuError("it holds no samples; write one on each line")


def _own_names(model: Model) -> list[str]:
    return [plain_name(spreadsheet_text(label)) for label in model.variables]


def _from_table(table: Table, model: Model) -> np.ndarray:
    count, known = model.num_variables, columns_by_text(model.variables)
    start, names = _header(table, model, known)
    if names is None:
        return _numbers(table, start, count, list(range(count)))
    # pandas leaves its column of row numbers unnamed.
    names = [""] * (start < len(table) and len(table.cells(start)) > len(names)) + names
    columns = list(range(count))
    if names[:count] != _own_names(model):
        matches = [(known[name], k) for k, name in enumerate(names) if name in known]
        if len(matches) != count:
            raise table.refusal(start - 1, "expected one column for each variable; correct it")
        columns = [k for _, k in sorted(matches)]
    rest = sorted(set(range(len(names))) - set(columns))
    others = {re.sub(r"[\W_]", "", names[k].lower()): k for k in rest}
    _refuse_weights(list(others))
    extra = next((name for name in ("member", *_COUNTS) if name in others), None)
    values = _numbers(table, start, len(names), columns + ([others[extra]] if extra else []))
    states = values[:, :count]
    if extra is None or not len(values):
        return states
    if extra != "member":
        return _repeated(states, values[:, -1])
    rows = np.unique(values[:, -1], return_counts=True)[1]
    if rows.min() != rows.max():
        raise DfgpuError("its members have unequal numbers of rows; save each on its own")
    return states[np.argsort(values[:, -1], kind="stable")].reshape(len(rows), rows[0], count)


def _could_be_a_state(cells: list[str], model: Model) -> bool:
    values = [whole_label(cell) for cell in cells]
    try:
        return None not in values and model.digits(values) is not None
    except DfgpuError:
        return False


def _numbers(table: Table, start: int, width: int, columns: list[int]) -> np.ndarray:
    require_room(16 * (len(table) - start) * width)
    with contextlib.suppress(ValueError):
        values = table.parsed(slice(start, None), np.float64)
        if values.shape[1] == width:
            return values.take(columns, axis=1)
    return table.numbers(table.block(start, width, f"{width} cells")[:, columns], start)
