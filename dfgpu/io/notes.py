"""Comments that carry what a text format has no place for: offset and labels."""

from collections.abc import Hashable

from dfgpu.errors import DfgpuError
from dfgpu.io.labels import labels_from_json, labels_to_json
from dfgpu.io.table import numbers_of, stated
from dfgpu.models import Model

Notes = dict[str, list[str]]


def stated_offset(notes: Notes) -> float | None:
    text = stated(notes, "offset", r"\S+")
    if text is None:
        return None
    return float(numbers_of([text], lambda _, why: DfgpuError(f"in '# offset:', {why}"))[0])


def stated_labels(notes: Notes) -> tuple[Hashable, ...] | None:
    text = stated(notes, "variables", r"\[.*")
    return None if text is None else labels_from_json(text)


def numbered_from(model: Model, first: int) -> bool:
    """Whether the labels are the integers first, first + 1, ... in order."""
    labels = model.variables
    return labels == tuple(range(first, first + len(labels))) and set(map(type, labels)) <= {int}


def note_lines(model: Model, *, offset: bool, labels: bool) -> str:
    text = f"# offset: {model.offset!r}\n" if offset else ""
    return text + (f"# variables: {labels_to_json(model.variables)}\n" if labels else "")
