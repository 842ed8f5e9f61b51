"""A campaign's files. Each holds a run of consecutive simulations and never changes.

A file is named `<first>-<one past last>-<CRC-32>.h5`, so a listing tells what is done, and any
damaged byte can be found. Workers write a small file for each task and later merge them.
"""

import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from eorml.plumbing import files
from eorml.plumbing.errors import InputError, StorageError

MANIFEST = "campaign.json"
NAME = re.compile(r"(\d{9})-(\d{9})-([0-9a-f]{8})\.h5")
TEXT = "S512"
CHUNK_BYTES = 2**18
COPY_BYTES = 2**23


@dataclass(frozen=True, order=True)
class Shard:
    start: int
    stop: int
    path: Path

    def __len__(self) -> int:
        return self.stop - self.start

    def intact(self) -> bool:
        return self.path.stem.endswith(_checksum(self.path))

    def description(self) -> dict[str, Any]:
        """With the `settings` of its campaign, which each file repeats."""
        with files.open_hdf5(self.path, "simulations") as (_, description):
            return description

    def read(self, indices: range, wanted: Callable[[str], bool]) -> dict[str, np.ndarray]:
        """These simulations' rows of the wanted columns."""
        rows = slice(indices.start - self.start, indices.stop - self.start)
        with self.open() as file:
            return {name: file[name][rows] for name in filter(wanted, file)}

    @contextmanager
    def open(self) -> Iterator[h5py.File]:
        try:
            with files.open_hdf5(self.path, "simulations") as (file, _):
                yield file
        except StorageError as error:
            raise StorageError(f"{error}. Running the campaign again redoes it") from error


def list_shards(folder: Path) -> list[Shard]:
    names = ((NAME.fullmatch(path.name), path) for path in folder.iterdir())
    return sorted(Shard(int(name[1]), int(name[2]), path) for name, path in names if name)


def without_overlaps(shards: Iterable[Shard]) -> list[Shard]:
    """The shards to read. A merge that was interrupted leaves its parts beside its result."""
    kept: list[Shard] = []
    for shard in sorted(shards, key=lambda shard: (shard.start, -shard.stop)):
        if not kept or shard.start >= kept[-1].stop:
            kept.append(shard)
    return kept


def gaps(shards: Sequence[Shard], size: int) -> list[range]:
    """The simulations below `size` that are still to do."""
    starts, stops = [0, *(s.stop for s in shards)], [*(s.start for s in shards), size]
    return [gap for a, b in zip(starts, stops, strict=True) if (gap := range(a, min(b, size)))]


class Table:
    """A task's rows of named values. Where a row lacks a column, it reads as NaN or empty."""

    def __init__(self, indices: range) -> None:
        self.indices = indices
        self.columns: dict[str, np.ndarray] = {}

    def put(self, rows: slice, columns: Mapping[str, Any]) -> None:
        """Each value has one entry for each of the rows, or is one number or text for them all."""
        for name, given in columns.items():
            values = np.asarray(given)
            if values.dtype.kind == "U":
                values = np.strings.encode(values).astype(TEXT)
            if name not in self.columns:
                shape = (len(self.indices), *values.shape[1:])
                self.columns[name] = np.full(shape, _blank(values.dtype), values.dtype)
            _require_one_shape(name, self.columns[name].shape[1:], values.shape[1:])
            self.columns[name][rows] = values


def write(folder: Path, table: Table, settings: Any) -> Shard:
    def fill(file: h5py.File) -> None:
        for name, column in sorted(table.columns.items()):
            _create(file, name, column.shape, column.dtype)[...] = column

    return _save(folder, table.indices.start, table.indices.stop, settings, fill)


def merge(parts: Sequence[Shard], settings: Any) -> Shard:
    """Replace consecutive shards by one."""
    merged = _copy(parts, range(parts[0].start, parts[-1].stop), settings)
    for part in parts:
        part.path.unlink()
    return merged


def cut(shard: Shard, kept: Iterable[range], settings: Any) -> list[Shard]:
    """Replace a shard by some runs of its rows, so that the others are simulated again."""
    pieces = [_copy([shard], indices, settings) for indices in kept]
    shard.path.unlink()
    return pieces


def _copy(sources: Sequence[Shard], indices: range, settings: Any) -> Shard:
    def fill(file: h5py.File) -> None:
        for shard in sources:
            start, stop = max(shard.start, indices.start), min(shard.stop, indices.stop)
            with shard.open() as source:
                for name, piece in source.items():
                    if name not in file:
                        _create(file, name, (len(indices), *piece.shape[1:]), piece.dtype)
                    _require_one_shape(name, file[name].shape[1:], piece.shape[1:])
                    step = max(1, COPY_BYTES * len(piece) // piece.nbytes)
                    for first in range(start, stop, step):
                        block = piece[first - shard.start : min(first + step, stop) - shard.start]
                        at = first - indices.start
                        file[name][at : at + len(block)] = block

    return _save(sources[0].path.parent, indices.start, indices.stop, settings, fill)


def _save(
    folder: Path, start: int, stop: int, settings: Any, fill: Callable[[h5py.File], None]
) -> Shard:
    image = files.hdf5_image("simulations", {"settings": settings}, fill)
    path = folder / f"{start:09d}-{stop:09d}-{zlib.crc32(image):08x}.h5"
    files.write_bytes(path, image)
    return Shard(start, stop, path)


def _create(file: h5py.File, name: str, shape: tuple[int, ...], dtype: np.dtype) -> h5py.Dataset:
    row_bytes = dtype.itemsize * int(np.prod(shape[1:]))
    chunks = [min(shape[0], max(1, CHUNK_BYTES // row_bytes)), *shape[1:]]
    if row_bytes > 2**30:
        chunks[1] = 1  # HDF5 chunks must stay under 4 GB.
    repetitive = dtype.kind == "S" or name == "redshifts" or name.count(":") > 1
    return file.create_dataset(
        name,
        shape,
        dtype,
        chunks=tuple(chunks),
        fletcher32=True,
        compression="gzip" if repetitive else None,
        fillvalue=None if dtype.kind == "S" else _blank(dtype),
    )


def _blank(dtype: np.dtype) -> Any:
    return {"f": np.nan, "S": b""}.get(dtype.kind, 0)


def _require_one_shape(name: str, first: tuple[int, ...], second: tuple[int, ...]) -> None:
    if first != second:
        raise InputError(
            f"{name} has shape {first} in one simulation and {second} in another; "
            "a campaign needs one shape for all"
        )


def _checksum(path: Path) -> str:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            crc = zlib.crc32(block, crc)
    return f"{crc:08x}"
