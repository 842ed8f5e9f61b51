"""A folder of cubes from any simulator, with a table of their parameters."""

import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, PrivateAttr, model_validator

from eorml.cube import Cube
from eorml.io.cubes import Metadata, examine
from eorml.plumbing import seeds
from eorml.plumbing.errors import InputError
from eorml.plumbing.identity import fingerprint
from eorml.plumbing.textfiles import TextTable, read_table
from eorml.prior import Prior
from eorml.protocols import Sky

PIECES, PIECE_BYTES = 16, 4096


class Library(Metadata, Sky):
    """Stands in for a simulator: `simulate` takes θ and seeds from the table, shuffled."""

    positional = ("table",)

    table: Path
    """Has a column `file`, relative to itself; one for each parameter; and `seed`."""
    independent: bool = False
    """True says that no two cubes share initial conditions, in place of a `seed` column."""
    held_out: Annotated[float, Field(ge=0, lt=1)] = 0.2
    """The share of seeds kept from training. One is the mock, and each other calibrates once."""

    _text: TextTable = PrivateAttr()
    _files: list[Path] = PrivateAttr()
    _digest: str = PrivateAttr()
    _seeds: np.ndarray = PrivateAttr()
    _roles: dict[str, np.ndarray] = PrivateAttr()

    @model_validator(mode="after")
    def _read(self) -> Self:
        text = self._text = read_table(self.table, below="file")
        column = text.header.index("file")
        self._files = [
            (self.table.parent / cells[column]).resolve() for cells in text.rows.values()
        ]
        for line, path in zip(text.rows, self._files, strict=True):
            if not path.is_file():
                raise InputError(f"{self.table}, line {line}: there is no file {path}")
        if len(set(self._files)) < len(self._files):
            raise InputError(f"{self.table} names a file twice; keep one row for each")
        self._digest = fingerprint([list(text.rows.values()), list(map(_glimpse, self._files))])
        if ("seed" in text.header) == self.independent:
            raise InputError(
                f"give {self.table} a column `seed`, so that cubes of the same initial conditions "
                "stay together; or, without one, set `independent`"
            )
        labels = np.arange(len(self._files)) if self.independent else self._columns(["seed"])[:, 0]
        if (labels % 1).any() or not 0 <= labels.min() <= labels.max() < seeds.LIMIT:
            raise InputError(f"{self.table}: seeds must be whole numbers below {seeds.LIMIT}")
        self._seeds, rng = labels.astype(np.int64), seeds.generator(0, "library")
        order = rng.permutation(len(labels))
        first = rng.permutation(order[np.unique(labels[order], return_index=True)[1]])
        held = first[: round(self.held_out * len(first))]
        training = order[~np.isin(labels[order], labels[held])]
        self._roles = {"training": training, "mock": held[:1], "calibration": held[1:]}
        return self

    def size(self, role: str) -> int:
        return len(self._roles.get(role, ()))

    def rows(self, role: str, names: tuple[str, ...], indices: range) -> np.ndarray:
        return self._columns(names, self._roles[role][indices.start : indices.stop])

    def seed(self, role: str, index: int) -> int:
        return int(self._seeds[self._roles[role][index]])

    def __call__(self, parameters: Mapping[str, Any] | None = None, *, seed: int) -> Cube:
        parameters = parameters or {}
        rows = np.flatnonzero(self._seeds == seed)
        rows = rows[(self._columns(list(parameters), rows) == list(parameters.values())).all(1)]
        if len(rows) != 1:
            raise InputError(
                f"{self.table} has {len(rows)} rows with seed {seed} and this θ, not one"
            )
        return examine(self._files[rows[0]], self)[0]

    def check(self, prior: Prior) -> None:
        """Refuse a prior that the table was not drawn from, as posteriors would assume it."""
        theta = self._columns(prior.names)
        if outside := int((~prior.contains(theta)).sum()):
            raise InputError(f"{outside} rows of {self.table} lie outside the prior; widen it")
        if mismatch := prior.mismatch(theta):
            raise InputError(f"{self.table}: {mismatch}; give the one that it was drawn from")
        examine(self._files[0], self)

    def describe(self) -> dict[str, Any]:
        """Another table, or other cubes, count as a change; moving the folder does not."""
        return super().describe() | {"table": self._digest}

    def _columns(self, names: Any, rows: Any = None) -> np.ndarray:
        for name in names:
            if name.lower() not in self._text.header:
                raise InputError(
                    f"{self.table} has no column {name}, only {', '.join(self._text.header)}"
                )
        return self._text.numbers([self._text.header.index(name.lower()) for name in names], rows)


def _glimpse(path: Path) -> tuple[int, int]:
    """A file's size, and a checksum of pieces from all along it. Whole libraries are too large."""
    size, checksum = path.stat().st_size, 0
    with path.open("rb") as file:
        for start in range(0, size, max(PIECE_BYTES, size // PIECES)):
            file.seek(start)
            checksum = zlib.crc32(file.read(PIECE_BYTES), checksum)
    return size, checksum
