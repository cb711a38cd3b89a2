"""Writing a store so that no crash can spoil it.

One process holds the lock, and only it changes the store. Every file is first written and synced
in that run's scratch folder, then renamed into place, a chunk's done-mark last. Workers write only
in the scratch folder, so those left over from a killed run can do no harm.
"""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import dfgpu
from dfgpu.errors import DfgpuError
from dfgpu.io.source import PathLike, as_path
from dfgpu.jobs.zarr_files import DONE, FORMAT_VERSION, METADATA, Chunked, read_header

# Zarr does not look inside an array's folder, so other files can live there.
_LOCK, _SCRATCH = f"{DONE}/dfgpu.lock", f"{DONE}/scratch"
_FOLDERS = ("problem", "bits", "energies", "progress")


def digest(arrays: Iterable[np.ndarray]) -> str:
    state = hashlib.sha256()
    for array in arrays:
        state.update(f"{array.dtype.str}{array.shape}".encode())
        state.update(array.tobytes())
    return state.hexdigest()


def plain(value: Any) -> Any:
    """`value` as JSON would give it back. A long array becomes a digest, an object its type."""

    def stand_in(thing: Any) -> Any:
        if isinstance(thing, np.ndarray | np.generic):
            return thing.tolist() if thing.size <= 64 else digest([np.asarray(thing)])
        return os.fspath(thing) if isinstance(thing, os.PathLike) else type(thing).__name__

    return json.loads(json.dumps(value, default=stand_in), parse_constant=str)


def differences(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> str:
    def told(name: str) -> str:
        there, here = (repr(side.get(name)) for side in (stored, wanted))
        return f"another {name}" if len(there + here) > 80 else f"{name} {there}, not {here}"

    names = dict.fromkeys([*stored, *wanted])
    return "; ".join(told(name) for name in names if stored.get(name) != wanted.get(name))


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Staged(NamedTuple):
    """Files in the scratch folder, each with its name in the store. The last is the done-mark."""

    folder: Path
    files: list[tuple[Path, str]]


def stage(scratch: Path, number: int, parts: Mapping[Chunked, np.ndarray]) -> Staged:
    """Write chunk `number` of each array, in any process that sees `scratch`."""
    from zarr.storage import LocalStore

    folder, files = scratch / uuid.uuid4().hex, []
    try:
        folder.mkdir()
    except FileNotFoundError:
        raise DfgpuError(
            f"a worker cannot see {scratch.parents[3]}; put the store on a file system that every "
            "worker mounts at the same path"
        ) from None
    for array, values in parts.items():
        array.open(LocalStore(folder), values.shape[array.axis])[...] = values
        _sync(folder / array.file(0))
        files.append((folder / array.file(0), array.file(number)))
    return Staged(folder, files)


class Writer:
    """A locked store. `header` is None while it is new; `saved` says how far the job has come."""

    def __init__(self, folder: Path, kind: str, settings: dict[str, Any]) -> None:
        self.folder, self.header, self.saved = folder, read_header(folder, kind), ""
        self.scratch = folder / _SCRATCH / uuid.uuid4().hex
        self._identity = {
            "format": kind,
            "format_version": FORMAT_VERSION,
            "dfgpu_version": dfgpu.__version__,
            "settings": settings,
        }
        if self.header is None and self.has_marks():
            raise DfgpuError(f"{folder} has lost its {METADATA}; restore it, or use another name")
        if self.header is not None:
            self.require_same(self.header["settings"], settings)

    def has_marks(self) -> bool:
        return any((self.folder / DONE).glob("c.*"))

    def require_same(self, stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
        if found := differences(stored, wanted):
            raise DfgpuError(
                f"{self.folder} holds another job ({found}) and was left as it is; "
                "use its settings to resume it, or write to another name"
            )

    def require_same_version(self) -> None:
        """Another version may draw other samples from the same seed."""
        if self.header is not None:
            wrote = {"dfgpu version": self.header["dfgpu_version"]}
            self.require_same(wrote, {"dfgpu version": dfgpu.__version__})

    def new_header(self, **entries: Any) -> dict[str, Any]:
        return self._identity | (self.header or {}) | entries

    def _move(self, files: Iterable[tuple[Path, str]]) -> None:
        """Rename files into the store; the last only when the others are safely there."""
        *first, last = files
        for group in (first, [last]):
            for source, name in group:
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                os.replace(source, self.folder / name)
            for home in {(self.folder / name).parent for _, name in group}:
                _sync(home)

    def commit(self, staged: Staged) -> None:
        self._move(staged.files)
        shutil.rmtree(staged.folder)

    def publish(self, files: Mapping[str, bytes]) -> None:
        """Write those of `files` that have changed, and the store's header after the others."""
        if not self.scratch.exists():
            shutil.rmtree(self.scratch.parent, ignore_errors=True)
            self.scratch.mkdir(parents=True)
        drafts: list[tuple[Path, str]] = []
        for name in sorted(files, key=lambda name: name == METADATA):
            there = self.folder / name
            if name == METADATA or not there.is_file() or there.read_bytes() != files[name]:
                draft = self.scratch / f"draft{len(drafts)}"
                draft.write_bytes(files[name])
                _sync(draft)
                drafts.append((draft, name))
        self._move(drafts)
        self.header = json.loads(files[METADATA])["attributes"]


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The system drops this lock when its holder dies, so none is ever stale."""
    try:
        import fcntl
    except ImportError:
        raise DfgpuError("writing a store needs Linux or macOS; on Windows, use WSL") from None
    (folder / DONE).mkdir(parents=True, exist_ok=True)
    with open(folder / _LOCK, "ab") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Its last holder may have removed an empty store, this file included.
            os.stat(folder / _LOCK)
        except (BlockingIOError, FileNotFoundError):
            raise DfgpuError(
                f"another run is writing {folder}; wait for it, or write to another name"
            ) from None
        yield


def _tidy(writer: Writer, new: bool, existed: bool) -> None:
    if writer.scratch.exists():
        shutil.rmtree(writer.scratch.parent, ignore_errors=True)
    if new and not writer.has_marks() and not (writer.header or {}).get("finished"):
        # It holds nothing, and would only stand in the way of a corrected command.
        (writer.folder / METADATA).unlink(missing_ok=True)
        for name in _FOLDERS:
            shutil.rmtree(writer.folder / name, ignore_errors=True)
        if not existed and not any(writer.folder.iterdir()):
            writer.folder.rmdir()


@contextmanager
def writing(path: PathLike, kind: str, settings: dict[str, Any]) -> Iterator[Writer]:
    """Lock the store, new or begun with these settings. Errors inside say what has been saved."""
    if "://" in str(path):
        raise DfgpuError(f"{path} is not a folder's name; write the store locally, then copy it")
    folder, writer = as_path(path).resolve(), None

    def what_now() -> str:
        saved = f"{writer.saved} saved in {path}" if writer and writer.saved else None
        return f"; {saved}, so run the same command to resume" if saved else ""

    try:
        with ExitStack() as stack:
            existed = folder.exists()
            if not folder.parent.is_dir():
                raise DfgpuError(f"cannot write {path}: create the folder {folder.parent} first")
            ours = read_header(folder, kind) or (folder / _LOCK).exists()
            if existed and not ours and (not folder.is_dir() or any(folder.iterdir())):
                raise DfgpuError(f"{path} exists and is not a dfgpu store; write to another name")
            stack.enter_context(_locked(folder))
            writer = Writer(folder, kind, settings)
            stack.callback(_tidy, writer, writer.header is None, existed)
            yield writer
    except KeyboardInterrupt:
        raise KeyboardInterrupt(f"interrupted{what_now()}") from None
    except OSError as error:
        raise DfgpuError(
            f"cannot write {path} ({error.strerror or error}): free some space, or move it to "
            f"another place{what_now()}"
        ) from error
    except DfgpuError as error:
        raise type(error)(f"{error}{what_now()}") from error.__cause__
