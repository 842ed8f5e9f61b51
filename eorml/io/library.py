"""A folder of cubes from any simulator, with a table of their parameters."""

import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, PrivateAttr, model_validator

from eorml.cube import Cube
from eorml.io.cubes import examine, reading
from eorml.io.found import Metadata, agreed
from eorml.plumbing import files, seeds
from eorml.plumbing.errors import InputError, SimulationError
from eorml.plumbing.identity import describe, fingerprint
from eorml.plumbing.textfiles import UNDER, Column, Table, read_table
from eorml.prior import Prior
from eorml.protocols import Sky

PIECES, PIECE_BYTES = 16, 4096
CHECKSUMS = "library.json"
FILE = Column("file")
# Columns that say something about their row's cube, and the setting that each stands for.
STATEMENTS = {name: name for name in ("cell_mpc", "redshifts", "lowest_redshift", "unit")}
STATEMENTS["redshift"] = "redshifts"
REDSHIFT_SLACK = 0.01


class Library(Metadata, Sky):
    """Stands in for a simulator: `simulate` takes θ and seeds from the table, shuffled."""

    positional = ("table",)

    table: Path
    """Has a column `file`, relative to itself; one for each parameter; and `seed`."""
    independent: bool = False
    """True says that no two cubes share initial conditions, in place of a `seed` column."""
    held_out: Annotated[float, Field(ge=0, lt=1)] = 0.2
    """The share of seeds kept from training. One is the mock, and each other calibrates once."""

    _text: Table = PrivateAttr()
    _files: list[Path] = PrivateAttr()
    _digest: str = PrivateAttr()
    _seeds: np.ndarray = PrivateAttr()
    _roles: dict[str, np.ndarray] = PrivateAttr()
    _parsed: dict[tuple[str, ...], np.ndarray] = PrivateAttr(default_factory=dict)

    @model_validator(mode="after")
    def _read(self) -> Self:
        text = self._text = read_table(self.table, FILE)
        self._files = []
        for line, name in zip(text.rows, text.cells(self._place("file")), strict=True):
            with reading(self.table):
                self._files.append((self.table.parent / name).resolve())
                if not self._files[-1].is_file():
                    raise InputError(f"line {line}: there is no file {self._files[-1]}")
        if len(set(self._files)) < len(self._files):
            raise InputError(f"{self.table} names a file twice; keep one row for each")
        self._digest = fingerprint([list(text.rows.values()), list(map(_glimpse, self._files))])
        if ("seed" in map(str.lower, self._names)) == self.independent:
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

    @property
    def can_crash(self) -> bool:
        return False

    def size(self, role: str) -> int:
        return len(self._roles.get(role, ()))

    def rows(self, role: str, names: tuple[str, ...], indices: range) -> np.ndarray:
        return self._columns(names)[self._roles[role][indices.start : indices.stop]]

    def seed(self, role: str, index: int) -> int:
        return int(self._seeds[self._roles[role][index]])

    def __call__(self, parameters: Mapping[str, Any] | None = None, *, seed: int) -> Cube:
        """The row's cube. A damaged file raises a `SimulationError`, which campaigns record."""
        parameters = parameters or {}
        rows = np.flatnonzero(self._seeds == seed)
        rows = rows[(self._columns(list(parameters))[rows] == list(parameters.values())).all(1)]
        if len(rows) != 1:
            raise InputError(
                f"{self.table} has {len(rows)} rows with seed {seed} and this θ, not one"
            )
        cube, (path, first) = self._cube(rows[0]), self._first
        redshift_varies = any(name.lower() in ("z", "redshift") for name in parameters)
        if not _are_alike(cube, first, redshift_varies):
            raise InputError(
                f"{self._files[rows[0]]} holds {cube}, but {path} holds {first}; "
                "a library needs one grid, redshift and filtering"
            )
        return cube

    def check(self, prior: Prior) -> None:
        """Refuse a prior that the table was not drawn from, as posteriors would assume it."""
        theta = self._columns(prior.names)
        if outside := int((~prior.contains(theta)).sum()):
            raise InputError(f"{outside} rows of {self.table} lie outside the prior; widen it")
        if mismatch := prior.mismatch(theta):
            raise InputError(f"{self.table}: {mismatch}; give the one that it was drawn from")
        _ = self._first

    def describe(self) -> dict[str, Any]:
        """Another table, or other cubes, count as a change; moving the folder does not."""
        return super().describe() | {"table": self._digest}

    def require_unchanged(self, folder: Path, role: str) -> None:
        """Refuse a library that has changed since the campaign in `folder` began, and note it.

        `describe` sees only pieces of each file. Here a file is read whole at first, and again
        whenever the time of its last change differs.
        """
        record = folder / CHECKSUMS
        now: dict[str, Any] = {"titles": self._text.titles, "cubes": {}}
        stored = files.read_json(record, "library") if record.exists() else dict(now)
        changed = [self.table] if stored["titles"] != now["titles"] else []
        for row in map(str, self._roles.get(role, ())):
            path = self._files[int(row)]
            time, checksum = stored["cubes"].get(row, (None, None))
            with reading(path):
                modified = path.stat().st_ctime_ns
                now["cubes"][row] = [modified, checksum if modified == time else _checksum(path)]
            if checksum not in (None, now["cubes"][row][1]):
                changed.append(path)
        if changed:
            raise InputError(
                f"{changed[0]} has changed since {folder} was made from it; use a new folder"
            )
        if not record.exists() or now["cubes"] != stored["cubes"]:
            files.write_json(record, "library", now)

    @cached_property
    def _first(self) -> tuple[Path, Cube]:
        """The first file that is not damaged, and a cube of its grid that takes no memory."""
        for row, path in enumerate(self._files):
            with suppress(SimulationError):
                cube = self._cube(row)
                return path, Cube.on(
                    cube.geometry, cube.brightness_mk.new_zeros(()).expand(cube.geometry.shape)
                )
        raise InputError(f"every cube of {self.table} is damaged; try one with `eorml summarize`")

    def _cube(self, row: int) -> Cube:
        given: dict[str, Any] = self.model_dump(include=set(Metadata.model_fields))
        with reading(self.table):
            for title, cell in zip(self._names, list(self._text.rows.values())[row], strict=True):
                if (name := STATEMENTS.get(title.lower())) and cell:
                    text: dict[str, Any] = {name: [cell] if name == "redshifts" else cell}
                    given[name] = agreed(name, Metadata(**text).model_dump()[name], given[name])
        return examine(self._files[row], Metadata(**given))[0]

    @property
    def _names(self) -> list[str]:
        """The columns' names. A prior is in the table's own units, whatever those are."""
        return [title.partition(UNDER)[0] for title in self._text.titles]

    def _place(self, name: str) -> int:
        """The column of that name. Case counts only where two titles differ by nothing else."""
        titles = self._names
        places = [i for i, title in enumerate(titles) if title == name]
        places = places or [i for i, title in enumerate(titles) if title.lower() == name.lower()]
        if not places:
            held = f"only {', '.join(titles)}" if titles else "and no header; add one"
            raise InputError(f"{self.table} has no column {name}, {held}")
        if len(places) > 1:
            raise InputError(f"{self.table} has {len(places)} columns {name}; rename or drop one")
        return places[0]

    def _columns(self, names: Sequence[str]) -> np.ndarray:
        if (names := tuple(names)) not in self._parsed:
            places = [self._place(name) for name in names]
            if len(set(places)) < len(places):
                raise InputError(f"{self.table} needs a column for each of {', '.join(names)}")
            self._parsed[names] = self._text.numbers(places)
        return self._parsed[names]


def _are_alike(cube: Cube, other: Cube, redshift_varies: bool) -> bool:
    """Whether one summary means the same for both. The cosmology may be a parameter."""
    (*across, slices), (*other_across, other_slices) = cube.geometry.shape, other.geometry.shape
    same_cosmology = (cube.cosmology.h, cube.cosmology.Om0) == (
        other.cosmology.h,
        other.cosmology.Om0,
    )
    ends = [0, -1] if same_cosmology else [0]
    apart = np.abs(cube.redshifts[ends] - other.redshifts[ends]).max()
    return (
        across == other_across
        and abs(cube.cell_mpc / other.cell_mpc - 1) < 1e-3
        and cube.geometry.is_light_cone == other.geometry.is_light_cone
        and (slices == other_slices or not same_cosmology)
        and (apart < REDSHIFT_SLACK or redshift_varies)
        and describe(cube.filters) == describe(other.filters)
    )


def _glimpse(path: Path) -> tuple[int, int]:
    """A file's size, and a checksum of pieces from all along it, which is quick to take."""
    with reading(path), path.open("rb") as file:
        size, checksum = path.stat().st_size, 0
        for start in range(0, size, max(PIECE_BYTES, size // PIECES)):
            file.seek(start)
            checksum = zlib.crc32(file.read(PIECE_BYTES), checksum)
    return size, checksum


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while piece := file.read(2**20):
            checksum = zlib.crc32(piece, checksum)
    return checksum
