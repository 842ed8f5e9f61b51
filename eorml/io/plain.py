"""Files that are little more than an array."""

from __future__ import annotations

import math
import re
import zipfile
from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np

from eorml.io.found import OUR_FIELDS, DamagedError, Found, chosen, require_room
from eorml.io.labels import Labels, labelled
from eorml.plumbing.errors import InputError

if TYPE_CHECKING:
    from astropy.cosmology import FLRW

OLD_BOX = re.compile(r"_(\d+)_(\d+(?:\.\d+)?)Mpc(?![_-]?h(?![a-z]))")


def read_npy(path: Path) -> Found:
    with path.open("rb") as file:
        shape, dtype = _npy_header(file)
    if dtype.hasobject:
        raise InputError("it holds pickled Python objects; save the array alone")
    require_room(shape)
    return Found(np.load(path))


def read_npz(path: Path, key: str | None, cosmology: FLRW | None) -> Found:
    """Pickled members, such as a dict, are passed over: loading them would run their code."""
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if name.endswith(".npy")]
        headers = {name[:-4]: _npy_header(archive.open(name)) for name in names}
    shapes = {name: shape for name, (shape, dtype) in headers.items() if not dtype.hasobject}
    name = chosen(key, {n: shape for n, shape in shapes.items() if len(shape) == 3}, OUR_FIELDS[0])
    wanted = [n for n, shape in shapes.items() if n in (name, *OUR_FIELDS[1:]) or len(shape) < 2]
    for member in wanted:
        require_room(shapes[member])
    with np.load(path) as file:
        arrays = {member: file[member] for member in wanted}
    labels = Labels((member, array) for member, array in arrays.items() if array.ndim < 2)
    return labelled(arrays, name, labels, cosmology)


def _npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    formats = np.lib.format
    first = formats.read_magic(file) == (1, 0)
    shape, _, dtype = (formats.read_array_header_1_0 if first else formats.read_array_header_2_0)(
        file
    )
    return shape, dtype


def cbin_layout(start: bytes, size: int) -> tuple[tuple[int, ...], str] | None:
    """The shape and type of a file of three int32 lengths and then values, as tools21cm writes."""
    shape = tuple(int.from_bytes(start[i : i + 4], "little", signed=True) for i in (0, 4, 8))
    fits = [f"<f{width}" for width in (4, 8) if size == 12 + width * math.prod(shape)]
    return (shape, fits[0]) if fits and min(shape) > 0 else None


def read_cbin(path: Path) -> Found:
    with path.open("rb") as file:
        layout = cbin_layout(file.read(12), path.stat().st_size)
        if layout is None:
            raise DamagedError("it changed while it was being read")
        require_room(layout[0])
        file.readinto((values := np.empty(*layout)).data)
    return Found(values)


def read_old_box(path: Path) -> Found:
    """Raw float32 from 21cmFAST 1 or 2, named like delta_T_z008.00_nf0.5_200_300Mpc."""
    cells, box_mpc = OLD_BOX.findall(path.name)[-1]
    shape = (int(cells),) * 3
    if (size := path.stat().st_size) != (expected := 4 * int(cells) ** 3) or not size:
        state = "is too long" if size > expected else "is cut short"
        raise DamagedError(f"it {state}: it has {size} bytes, and {cells}³ cells need {expected}")
    require_room(shape)
    if "FLIPBOXES1" in path.name:
        raise InputError(
            "FLIPBOXES1 reorders the axes; save it as .npy, with the line of sight last"
        )
    redshift, start = (re.search(rf"_{tag}(\d+(\.\d+)?)", path.name) for tag in ("z", "zstart"))
    is_brightness = "delta_T" in path.name
    return Found(
        np.fromfile(path, "<f4").reshape(shape),
        unit="mK" if is_brightness else None,
        cell_mpc=float(box_mpc) / int(cells),
        redshifts=float(redshift[1]) if redshift and not start else None,
        lowest_redshift=float(start[1]) if start else None,
        filters=[] if is_brightness else None,
    )
