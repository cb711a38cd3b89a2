"""Anyone's samples, lined up with a model's variables."""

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
from dfgpu.io.table import Table, is_number
from dfgpu.models import Model

_COUNTS = ("num_occurrences", "count", "counts")
_WEIGHTS = ("log_weights", "log_weight", "weights", "weight", "probability")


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
    states = _in_model_order(sampleset.record.sample, list(sampleset.variables), model)
    if sampleset.vartype.name in ("SPIN", "BINARY"):
        states = model.values((states > 0).astype(np.int8))
    return _repeated(states, sampleset.record.num_occurrences)


def _in_model_order(states: np.ndarray, labels: Sequence[Hashable], model: Model) -> np.ndarray:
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
    names = [name for name in ("states", "samples", "sample") if name in arrays] or list(arrays)
    if len(names) != 1:
        raise DfgpuError(f"it holds the arrays {names}; name the samples 'states'")
    _refuse_weights(list(arrays))
    states = arrays[names[0]]
    if "variables" in arrays:
        states = _in_model_order(states, stored_labels(arrays), model)
    counts = [arrays[name] for name in _COUNTS if name in arrays]
    return _repeated(states, counts[0]) if counts else states


def _from_table(table: Table, model: Model) -> np.ndarray:
    if not len(table):
        raise DfgpuError("it holds no samples")
    count, known = model.num_variables, columns_by_text(model.variables)
    own_names = [spreadsheet_text(label).strip() for label in model.variables]
    names, start = None, 0
    for start in range(len(table)):
        cells = table.cells(start)
        if cells[:count] == own_names or len({known[c] for c in cells if c in known}) == count:
            if not _could_be_a_state(cells, model):
                names, start = cells, start + 1
            elif cells == own_names and count > 1:
                problem = "it may be a sample or the labels; add a column 'energy', or use .npy"
                raise table.refusal(start, problem)
            break
        if cells and all(map(is_number, cells)):
            break
        table.check_title(start)
    else:
        raise DfgpuError("it holds no samples, only text")
    if names is None:
        if start and any(c in known and not is_number(c) for c in table.cells(start - 1)):
            raise table.refusal(start - 1, "it names only some of the variables; name them all")
        return _numbers(table, start, count)
    # pandas leaves its column of row numbers unnamed.
    width = max(len(table.cells(start)), len(names)) if start < len(table) else len(names)
    names = [""] * (width > len(names)) + names
    columns = list(range(count))
    if names[:count] != own_names:
        matches = [(known[name], k) for k, name in enumerate(names) if name in known]
        if len(matches) > count:
            raise table.refusal(start - 1, "it names a variable twice; keep one column for each")
        columns = [k for _, k in sorted(matches)]
    others = {names[k].lower(): k for k in sorted(set(range(len(names))) - set(columns))}
    _refuse_weights(list(others))
    values = _numbers(table, start, len(names))
    states = values[:, columns]
    if "member" in others and len(values):
        members = np.unique(values[:, others["member"]], return_counts=True)[1]
        if members.min() != members.max():
            raise DfgpuError("its members have unequal numbers of rows; save each on its own")
        order = np.argsort(values[:, others["member"]], kind="stable")
        return states[order].reshape(len(members), members[0], count)
    counts = [values[:, others[name]] for name in _COUNTS if name in others]
    return _repeated(states, counts[0]) if counts else states


def _could_be_a_state(cells: list[str], model: Model) -> bool:
    values = [whole_label(cell) for cell in cells]
    try:
        return None not in values and model.digits(values) is not None
    except DfgpuError:
        return False


def _numbers(table: Table, start: int, width: int) -> np.ndarray:
    try:
        values = table.parsed(slice(start, None), np.float64)
        if values.shape[1] == width:
            return values
    except ValueError:
        pass
    return table.numbers(table.block(start, width, f"{width} numbers"), start)
