"""How eorml writes its own files: by atomic rename, with a format version and provenance."""

import io
import json
import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import h5py
from filelock import FileLock, Timeout

from eorml import __version__
from eorml.plumbing.errors import InputError, StorageError

FORMAT_VERSION = 1
REVISION = 2
"""Rises when stored numbers change their meaning but not their layout. Files without it have 1."""
TEMPORARY = ".unfinished-"
LOCK = ".lock"
LIBRARIES = ("21cmFAST", "torch", "sbi", "numpy", "astropy", "tools21cm", "21cmSense", "powerbox")


@cache
def versions() -> dict[str, str]:
    """The versions of eorml and of the installed libraries that shape its numbers."""
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in LIBRARIES}
    return {"eorml": __version__} | {name: dist.version for name, dist in found.items() if dist}


@contextmanager
def writing_in(folder: Path) -> Iterator[None]:
    """Make `folder`, and explain a failure to write there."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise StorageError(
            f"cannot write in {folder}: {error.strerror}. Finished work is safe; "
            "mend this and run again"
        ) from error


def require_new(path: Path) -> None:
    if path.exists():
        raise InputError(f"{path} exists; move it, or choose another name")


def write_bytes(path: str | Path, content: bytes | memoryview) -> None:
    """Write a file that takes its name only once all of it is on the disk."""
    temporary = Path(path).with_name(f"{TEMPORARY}{uuid.uuid4().hex}")
    with writing_in(temporary.parent):
        try:
            with temporary.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


def write_text(path: str | Path, text: str) -> None:
    write_bytes(path, text.encode())


def _stamped(kind: str, content: Mapping[str, Any]) -> dict[str, Any]:
    header = {"format": f"eorml {kind}", "format_version": FORMAT_VERSION, "revision": REVISION}
    return {**header, "versions": versions(), **content}


def _checked(path: str | Path, kind: str, content: Any) -> dict[str, Any]:
    if not isinstance(content, dict) or content.get("format") != f"eorml {kind}":
        raise InputError(f"{path} is not an eorml {kind} file")
    if content["format_version"] > FORMAT_VERSION:
        raise InputError(f"{path} has format version {content['format_version']}; upgrade eorml")
    return {"revision": 1} | content


def write_json(path: str | Path, kind: str, content: Mapping[str, Any]) -> None:
    write_text(path, json.dumps(_stamped(kind, content), indent=2, allow_nan=False) + "\n")


def read_json(path: str | Path, kind: str) -> dict[str, Any]:
    try:
        return _checked(path, kind, json.loads(Path(path).read_bytes()))
    except (OSError, json.JSONDecodeError, UnicodeDecodeError) as error:
        raise StorageError(f"cannot read {path} as an eorml {kind} file: {error}") from error


def hdf5_image(
    kind: str, description: Mapping[str, Any], fill: Callable[[h5py.File], None]
) -> memoryview:
    """The bytes of an HDF5 file (version 1.10) whose `description` attribute is JSON.

    It is built in memory, because HDF5 can crash the process when it meets a full disk.
    """
    image = io.BytesIO()
    with h5py.File(image, "w", libver=("v110", "v110")) as file:
        file.attrs["description"] = json.dumps(_stamped(kind, description))
        fill(file)
    return image.getbuffer()


@contextmanager
def open_hdf5(path: str | Path, kind: str) -> Iterator[tuple[h5py.File, dict[str, Any]]]:
    """Open one of our HDF5 files, and its description."""
    try:
        # Finished files never change, and many cluster file systems refuse HDF5's locks.
        with Path(path).open("rb") as raw, h5py.File(raw, "r") as file:
            yield file, _checked(path, kind, json.loads(file.attrs.get("description", "null")))
    except StorageError:
        raise
    except FileNotFoundError:
        raise StorageError(f"{path} does not exist") from None
    except (OSError, KeyError) as error:
        raise StorageError(f"{path} is damaged or is not an eorml {kind} file: {error}") from error


def save_tensors(
    path: str | Path,
    kind: str,
    description: Mapping[str, Any],
    groups: Mapping[str, Mapping[str, Any]],
) -> None:
    """Write groups of named tensors, each with a checksum, and their description."""

    def fill(file: h5py.File) -> None:
        for group, tensors in groups.items():
            for name, tensor in tensors.items():
                values = tensor.detach().cpu().numpy()
                checked = values.ndim > 0 and values.size > 0
                file.create_dataset(f"{group}/{name}", data=values, fletcher32=checked)

    write_bytes(path, hdf5_image(kind, description, fill))


def load_tensors(path: str | Path, kind: str) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """The description and groups that `save_tensors` wrote."""
    import torch  # Late, so that MPI ranks can check and merge files without it.

    with open_hdf5(path, kind) as (file, description):
        return description, {
            group: {name: torch.from_numpy(dataset[...]) for name, dataset in members.items()}
            for group, members in file.items()
        }


@contextmanager
def claim(folder: Path, *markers: str) -> Iterator[None]:
    """Be the only writer in `folder`, which must be new, empty or hold one of the `markers`.

    The system drops the lock when its process dies, so none is ever left stale.
    """
    if folder.exists() and not any(any(folder.glob(marker)) for marker in markers):
        held = [folder.name] if folder.is_file() else sorted(p.name for p in folder.iterdir())
        if foreign := [name for name in held if not name.startswith(".")]:
            raise InputError(
                f"{folder} holds something else ('{foreign[0]}', and no {markers[0]}); "
                "choose a new or empty folder"
            )
    lock = FileLock(folder / LOCK, timeout=1)  # Long enough for `eorml status` to let go.
    with writing_in(folder), suppress(Timeout):
        lock.acquire()
    if not lock.is_locked:
        raise InputError(f"another run is writing to {folder}; wait, or choose another folder")
    try:
        for leftover in folder.glob(f"{TEMPORARY}*"):
            leftover.unlink(missing_ok=True)
        yield
    finally:
        lock.release()
