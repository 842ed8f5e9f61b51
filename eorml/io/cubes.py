"""Reading a cube from any of the forms that people keep them in, and writing one.

HDF5 and FITS are imported when a file needs them, so that commands on small files start quickly.
"""

from __future__ import annotations

import errno
import re
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack

import numpy as np
from astropy import units
from numpy.typing import ArrayLike

from eorml import cosmology as cosmologies
from eorml.cube import Cube, require_cube
from eorml.geometry import Filter
from eorml.io import plain
from eorml.io.found import DamagedError, Found, Metadata, agreed
from eorml.io.ours import contents, filters_of
from eorml.plumbing.errors import InputError

if TYPE_CHECKING:
    from astropy.cosmology import FLRW

if TYPE_CHECKING:
    from astropy.io.fits import Header

HDF5, FITS = (".h5", ".hdf5", ".hdf"), (".fits", ".fit")
SIGNATURES = {
    b"\x93NUMPY": "npy",
    b"PK\x03\x04": "npz",
    b"\x89HDF\r\n\x1a\n": "hdf5",
    b"SIMPLE  =": "fits",
    b"\x1f\x8b\x08": "fits",  # Compressed by gzip.
}
NOT_TEXT = re.compile(rb"[\x00-\x08\x0e-\x19]")
# What NumPy, h5py and astropy raise when the bytes of a file make no sense.
DAMAGE = (OSError, EOFError, ValueError, TypeError, LookupError, ArithmeticError, RuntimeError)
BROKEN = (*DAMAGE, SyntaxError, tokenize.TokenError, zipfile.BadZipFile, zlib.error)


class Options(TypedDict, total=False):
    """The fields of `Metadata`, as keywords."""

    cell_mpc: float | None
    redshifts: ArrayLike | None
    lowest_redshift: float | None
    unit: Literal["mK", "K", "Jy/beam"] | None
    key: str | None
    beam_arcsec: float | None


def read(
    path: str | Path,
    *,
    cosmology: FLRW | None = None,
    filters: Sequence[Filter] | None = None,
    **metadata: Unpack[Options],
) -> Cube:
    """A cube from 21cmFAST (any version), .cbin, .npy, .npz, HDF5 or FITS.

    Args:
        cosmology: for a file that has none; by default Planck 2018.
        filters: the `Telescope` and `Wedge` that the data have been through.
        metadata: the fields of `Metadata`. Any that the file lacks is asked for.
    """
    settings: dict[str, Any] = dict(metadata)
    return examine(Path(path), Metadata(**settings), cosmology, filters)[0]


def examine(
    path: Path,
    given: Metadata,
    cosmology: FLRW | None = None,
    filters: Sequence[Filter] | None = None,
) -> tuple[Cube, bool]:
    """The cube, and whether its file records what filtering it has had."""
    with reading(path):
        found = _found(path, given, cosmology)
        return _cube(found, given, cosmology, filters), found.filters is not None


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name the file in our errors, and explain those of the libraries that decode it."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{path}: {error}") from None
    except BROKEN as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        raise DamagedError(
            f"{path} is cut short or damaged ({error}); copy or save it again"
        ) from error


def is_cube(path: Path) -> bool:
    """Whether a file holds a cube rather than a table."""
    with reading(path):
        return _form(path) is not None


def is_radio_image(path: Path) -> bool:
    """Whether a file is a FITS image by RA, Dec and frequency."""
    return sky_grid(path) is not None


def sky_grid(path: Path) -> Header | None:
    """The cards that give a radio image's grid, or None for any other file."""
    with reading(path):
        if _form(path) != "fits":
            return None
        from eorml.io.fits import sky_header

        return sky_header(path)


def _form(path: Path) -> str | None:
    """By its first bytes. The name counts only for binary files that have no signature."""
    with path.open("rb", buffering=0) as file:
        start, size = file.read(2048), file.seek(0, 2)
    if plain.cbin_layout(start, size):
        return "cbin"
    for signature, form in SIGNATURES.items():
        if start.startswith(signature):
            return form
    box = plain.OLD_BOX.findall(path.name)
    if box and size == 4 * int(box[-1][0]) ** 3:
        return "box"
    if start and not NOT_TEXT.search(start):
        return None
    if path.suffix.lower() in HDF5:  # Its signature may follow a block of the user's own.
        return "hdf5"
    if path.suffix.lower() in (*FITS, ".npy", ".npz", ".cbin"):
        raise DamagedError(f"it is cut short, or is no {path.suffix} file; copy or save it again")
    return "box" if box else None


def _found(path: Path, given: Metadata, cosmology: FLRW | None) -> Found:
    match _form(path):
        case "fits":
            from eorml.io.fits import read_fits

            return read_fits(path, given, cosmology or cosmologies.planck())
        case "hdf5":
            from eorml.io.hdf5 import read_hdf5

            return read_hdf5(path, given.key, cosmology or cosmologies.planck())
        case "npz":
            return plain.read_npz(path, given.key, cosmology)
        case None:
            raise InputError(
                "it is not a cube; eorml reads HDF5, FITS, .npy, .npz, .cbin, and old 21cmFAST "
                "boxes named like delta_T_z008.00_200_300Mpc"
            )
        case _ if given.key is not None:
            raise InputError("it holds a single array; leave out `key`")
        case "npy":
            return plain.read_npy(path)
        case "cbin":
            return plain.read_cbin(path)
        case _:
            return plain.read_old_box(path)


def _cube(
    found: Found, given: Metadata, cosmology: FLRW | None, filters: Sequence[Filter] | None
) -> Cube:
    fields: list[Any] = [found.brightness, found.neutral_fraction, found.spin_temperature_k]
    shape = found.brightness.shape
    if len(shape) != 3 and not found.is_batch:
        raise InputError(f"its array has shape {shape}; give (x, y, line of sight)")
    unit = agreed("unit", found.unit, given.unit)
    cell_mpc = agreed("cell_mpc", found.cell_mpc, given.cell_mpc)
    world = found.cosmology or cosmology
    if world is not None and cosmology is not None:
        agreed("cosmology", [world.h, world.Om0], [cosmology.h, cosmology.Om0])
    redshifts = _redshifts(found, given, shape[-1], cell_mpc or 1, world)
    needed = {
        "`cell_mpc`": cell_mpc,
        "`redshifts` (or a light cone's `lowest_redshift`)": redshifts,
        "`unit` (mK or K)": unit,
    }
    if missing := [name for name, value in needed.items() if value is None]:
        raise InputError(f"it does not say; give {' and '.join(missing)}")
    if redshifts[0] > redshifts[-1]:
        redshifts = redshifts[::-1]
        fields = [None if field is None else field[..., ::-1] for field in fields]
    brightness, neutral, spin = fields
    if unit != "mK" and not found.in_mk:
        if not units.Unit(unit).is_equivalent("K"):
            raise InputError(f"{unit} needs a FITS image with angles and frequencies; give mK or K")
        if found.brightness.dtype.itemsize < 4:  # Half precision ends at 65 K.
            brightness = np.asarray(brightness, np.float32)
        brightness = np.multiply(brightness, units.Unit(unit).to("mK"))
    steps = None if filters is None else tuple(filters)
    return Cube(
        brightness,
        cell_mpc,
        redshifts,
        neutral_fraction=neutral,
        spin_temperature_k=spin,
        cosmology=world,
        filters=filters_of(found.filters, steps) if found.filters else steps or (),
    )


def _redshifts(
    found: Found, given: Metadata, slices: int, cell_mpc: float, world: FLRW | None
) -> Any:
    """One, or one for each slice in the file's order; None if nobody gives them."""
    if given.redshifts is not None and given.lowest_redshift is not None:
        raise InputError("give `redshifts` or `lowest_redshift`, not both")
    lowest = agreed("lowest_redshift", found.lowest_redshift, given.lowest_redshift)
    redshifts = found.redshifts
    if redshifts is None and lowest is not None:
        redshifts = cosmologies.slice_redshifts(lowest, slices, cell_mpc, world)
    if redshifts is None:
        return given.redshifts
    redshifts = np.atleast_1d(redshifts)
    if lowest is not None and redshifts.min() == redshifts.max() and slices > 1:
        raise InputError(f"it is a box at z = {redshifts[0]:g}; leave out `lowest_redshift`")
    agreed("lowest_redshift", redshifts.min(), lowest)
    agreed("redshifts", np.sort(redshifts), given.redshifts and np.sort(given.redshifts))
    return redshifts


def write(
    path: str | Path, cube: Cube, *, like: str | Path | None = None, **maps: ArrayLike
) -> None:
    """Save a cube as HDF5 or FITS, by the path's suffix. `read` gives it back exactly.

    Args:
        like: the file that the cube was read from. If that is a FITS image, and so is `path`, each
            map is written on its RA, Dec and frequency as well as on comoving cells.
        maps: others of the cube's shape. One may be a stack of several, such as samples.
    """
    from eorml.plumbing import files

    path, (arrays, description) = Path(path), contents(require_cube(cube, "what is written"), maps)
    require_writable(path)
    if path.suffix.lower() in FITS:
        from eorml.io.fits import fits_image

        sky = None if like is None else sky_grid(Path(like))
        files.write_bytes(path, fits_image(arrays, description, cube.geometry, sky))
        return

    def fill(file: Any) -> None:
        for name, array in (arrays | {"redshifts": cube.redshifts}).items():
            file.create_dataset(name, data=array, fletcher32=True)

    files.write_bytes(path, files.hdf5_image("cube", description, fill))


def require_writable(path: Path) -> None:
    if path.suffix.lower() not in (*HDF5, *FITS):
        raise InputError(f"cannot write {path}; end its name with .h5 or .fits")
