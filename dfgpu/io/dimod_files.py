"""dimod's JSON and binary files."""

import json
import shutil
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from dfgpu.errors import DfgpuError, import_extra
from dfgpu.io.edge_labels import check_variable_count
from dfgpu.io.labels import as_label, labels_to_json
from dfgpu.io.source import decoding, parse_json
from dfgpu.models import QuadraticModel, conversion
from dfgpu.models.inputs import MAX_EDGES, within_limit


def read_json(text: str, convention: str | None) -> QuadraticModel:
    """Read directly, since dimod trusts the file's indices and flattens only one level of label."""
    document = parse_json(text)
    if not isinstance(document, dict) or "linear_biases" not in document:
        raise DfgpuError("it is not a dimod model; write one with json.dump(bqm.to_serializable())")
    with decoding("a dimod model"):
        own = conversion.VARTYPE_CONVENTIONS[document["variable_type"]]
        quadratic = [document[f"quadratic_{part}"] for part in ("head", "tail", "biases")]
        labels = [as_label(label) for label in document["variable_labels"]]
        convention = conversion.settled_convention(convention, own)
        linear, offset = document["linear_biases"], document["offset"]
        return conversion.from_vectors(convention, linear, quadratic, offset, labels)


def json_bytes(model: QuadraticModel) -> bytes:
    # dimod sorts the labels as it writes, so it is given positions, which are in order.
    unlabelled = type(model).from_edges(model.linear, model.edges, model.couplings, model.offset)
    document = conversion.convert(unlabelled, to="dimod").to_serializable()
    document["variable_labels"] = json.loads(_dimod_labels(model))
    return json.dumps(document).encode()


def _dimod_labels(model: QuadraticModel) -> str:
    text = labels_to_json(model.variables)
    if '{"frozenset"' in text:
        raise DfgpuError("dimod's files turn a frozenset label into a tuple; save it as .npz")
    return text


def read_bqm(path: Path, convention: str | None) -> QuadraticModel:
    dimod = import_extra("dimod", "dimod")
    with decoding("a dimod .bqm file"), open(path, "rb") as stream:
        header = dimod.serialization.fileview.read_header(stream, b"DIMODBQM").data
        _check_neighbours(stream, header)
        stream.seek(0)
        bqm = dimod.BinaryQuadraticModel.from_file(stream)
    model: QuadraticModel = conversion.convert(bqm, convention=convention)
    return model


def _check_neighbours(stream: BinaryIO, header: dict[str, Any]) -> None:
    """dimod's reader crashes the process on an index out of range, so they are checked first."""
    count, pairs = header["shape"]
    check_variable_count(count)
    within_limit("edges", pairs, MAX_EDGES)
    bias, start, neighbour = (np.dtype(header[key]) for key in ("dtype", "ntype", "itype"))
    if bias.kind != "f" or {start.kind, neighbour.kind} - {"i", "u"} or min(count, pairs) < 0:
        raise ValueError("its header is wrong")
    body = stream.read()
    linear = np.frombuffer(body, [("start", start), ("", bias)], count, bias.itemsize)
    entry = [("end", neighbour), ("", bias)]
    ends = np.frombuffer(body, entry, 2 * pairs, bias.itemsize + linear.nbytes)["end"]
    bounds = np.append(linear["start"].astype(np.int64), 2 * pairs)
    if bounds[0] != 0 or np.any(bounds[1:] < bounds[:-1]) or np.any((ends < 0) | (ends >= count)):
        raise ValueError("an index is out of range")
    rows, ends = np.repeat(np.arange(count), np.diff(bounds)), ends.astype(np.int64)
    if np.any(rows == ends) or np.any(np.sort(ends * count + rows) != rows * count + ends):
        raise ValueError("its lists of neighbours disagree")


def write_bqm(model: QuadraticModel, path: Path) -> None:
    _dimod_labels(model)
    with conversion.convert(model, to="dimod").to_file() as source, open(path, "wb") as stream:
        shutil.copyfileobj(source, stream)
