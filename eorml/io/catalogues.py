"""Catalogues of galaxies by RA, Dec and redshift: text tables, FITS tables or arrays."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np
from astropy import table as astropy_table
from astropy import units
from numpy.typing import ArrayLike

from eorml.io.cubes import is_cube, reading
from eorml.plumbing.arrays import as_tensor
from eorml.plumbing.errors import InputError
from eorml.plumbing.textfiles import Column, Table, read_table, scales

Source: TypeAlias = str | Path | astropy_table.Table | Mapping[str, ArrayLike]

DEGREES = scales(units.deg, units.rad) | {"°": 1.0}
EPOCH, REDSHIFTS = "([ _]?(j2000|icrs))?", "(redshift|z)([ _]?(spec|phot|best))?"
PLACE = (
    Column(f"_?(ra|alpha|right.ascension){EPOCH}", DEGREES | {"h": 15.0, "hourangle": 15.0}),
    Column(f"_?(declination|dec|de|delta){EPOCH}", DEGREES),
    Column(REDSHIFTS),
)
ERROR = Column(f"{REDSHIFTS}[ _]?(error|err|sigma)|(sigma|e|d)[ _]?{REDSHIFTS}")
WEIGHT = Column("weight")


@dataclass(frozen=True)
class Catalogue:
    ra_deg: np.ndarray
    dec_deg: np.ndarray
    redshifts: np.ndarray
    redshift_errors: np.ndarray
    weights: np.ndarray


def read_catalogue(source: Source) -> Catalogue:
    """Columns `ra`, `dec` and `z`, in ICRS or J2000, and optionally `z_err` and `weight`."""
    if isinstance(source, str | Path) and not is_cube(Path(source)):
        table = read_table(Path(source), *PLACE)
        columns = _columns(table)
        values = table.measured(columns)
    else:
        table, arrays = _binary(source)
        columns = _columns(table)
        values = np.column_stack(
            [as_tensor(arrays[i], table.titles[i]).numpy() * size for i, size in columns.items()]
        )
    ra, dec, redshifts, *others = values.T.astype(float)
    errors = others.pop(0) if table.find(ERROR) else np.zeros_like(ra)
    weights = others.pop(0) if others else np.ones_like(ra)
    if (np.abs(dec) > 90).any() or (weights < 0).any():
        raise InputError(f"{table.path}: give declinations within ±90°, and no negative weights")
    return Catalogue(ra, dec, redshifts, errors, weights)


def _binary(source: Source) -> tuple[Table, list[np.ndarray]]:
    """The titles and arrays of a FITS table, or of one in memory."""
    path = Path(source if isinstance(source, str | Path) else "the catalogue")
    if isinstance(source, str | Path):
        with reading(path):
            held = astropy_table.Table.read(path, format="fits", unit_parse_strict="silent")
    else:
        held = astropy_table.Table(source)
    titles = [f"{column.name} {column.unit or ''}".strip() for column in held.itercols()]
    notes = "\n".join(f"{key} = {held.meta.get(key)}" for key in ("RADESYS", "EQUINOX"))
    return Table(path, titles, notes=notes), [column.data for column in held.itercols()]


def _columns(table: Table) -> dict[int, float]:
    if not (columns := table.find(*PLACE)):
        raise InputError(f"{table.path} needs columns named ra, dec and z")
    if frame := re.search(r"B1950|FK4|EQUINOX ?= ?1950", table.notes, re.I):
        raise InputError(f"{table.path} says '{frame[0]}'; convert its positions to ICRS")
    return columns | (table.find(ERROR) or {}) | (table.find(WEIGHT) or {})
