"""Reading a cube from any of the forms that people keep them in, and writing one."""

import io
import json
import zipfile
from pathlib import Path
from typing import Any, Literal

import h5py
import numpy as np
from astropy.cosmology import FLRW
from astropy.io import fits

from eorml import cosmology as cosmologies
from eorml.cube import Cube, require_cube
from eorml.instrument.telescope import Telescope
from eorml.instrument.wedge import Wedge
from eorml.io import plain
from eorml.io.fits import read_fits
from eorml.io.found import Found
from eorml.io.hdf5 import read_hdf5
from eorml.plumbing import files
from eorml.plumbing.arrays import as_tensor
from eorml.plumbing.errors import InputError
from eorml.plumbing.identity import describe
from eorml.plumbing.record import Numbers, Positive, Record

HDF5, FITS = (".h5", ".hdf5", ".hdf"), (".fits", ".fit", ".fits.gz")
FILTERS = {"Telescope": Telescope, "Wedge": Wedge}


class Metadata(Record):
    """What a file may leave unsaid. Where it does speak, these must agree with it."""

    cell_mpc: Positive | None = None
    """Comoving, without h. For a FITS image, the size to regrid to."""
    redshifts: Numbers | None = None
    """One for a coeval box, or one for each slice of a light cone."""
    lowest_redshift: Positive | None = None
    """Of a light cone's first slice, in place of `redshifts`."""
    unit: Literal["mK", "K", "Jy/beam"] | None = None
    """Of the brightness: "mK" or "K", or "Jy/beam" for a FITS image."""
    key: str | None = None
    """Which array, in a file with several."""
    beam_arcsec: Positive | None = None
    """The FWHM of a FITS image's beam, in place of BMAJ and BMIN."""


def read(
    path: str | Path, *, cosmology: FLRW | None = None, filters: Any = None, **metadata: Any
) -> Cube:
    """A cube from 21cmFAST (any version), .cbin, .npy, .npz, HDF5 or FITS.

    Args:
        cosmology: for a file that has none; by default Planck 2018.
        filters: the `Telescope` and `Wedge` that the data have been through.
        metadata: the fields of `Metadata`. Any that the file lacks is asked for.
    """
    return examine(Path(path), Metadata(**metadata), cosmology, filters)[0]


def examine(
    path: Path, given: Metadata, cosmology: FLRW | None = None, filters: Any = None
) -> tuple[Cube, bool]:
    """The cube, and whether its file records what filtering it has had."""
    try:
        found = _found(path, given, cosmology)
        return _cube(found, given, cosmology, filters), found.filters is not None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path} is cut short or damaged ({error}); copy or save it again"
        ) from None


def is_cube(path: Path) -> bool:
    name = path.name.lower()
    named = name.endswith((*HDF5, *FITS, ".npy", ".npz", ".cbin"))
    return named or (bool(plain.OLD_BOX.search(path.name)) and not name.endswith((".txt", ".csv")))


def _found(path: Path, given: Metadata, cosmology: FLRW | None) -> Found:
    name = path.name.lower()
    path.stat()
    if not is_cube(path):
        raise InputError(
            "its name tells no form of cube; eorml reads .h5, .fits, .npy, .npz, .cbin, and old "
            "21cmFAST boxes named like delta_T_z008.00_200_300Mpc"
        )
    if name.endswith(FITS):
        return read_fits(path, given.key, given.unit, given.cell_mpc, cosmology, given.beam_arcsec)
    if name.endswith(HDF5):
        return read_hdf5(path, given.key)
    if name.endswith(".npz"):
        return plain.read_npz(path, given.key)
    readers = {".npy": plain.read_npy, ".cbin": plain.read_cbin}
    return readers.get(path.suffix.lower(), plain.read_old_box)(path)


def _cube(found: Found, given: Metadata, cosmology: FLRW | None, filters: Any) -> Cube:
    brightness, neutral = found.brightness, found.neutral_fraction
    if brightness.ndim != 3:
        raise InputError(f"its array has shape {brightness.shape}; give (x, y, line of sight)")
    unit, cell_mpc = (
        _agreed(name, getattr(found, name), getattr(given, name)) for name in ("unit", "cell_mpc")
    )
    world = found.cosmology or cosmology or cosmologies.planck()
    _agreed("cosmology", [world.h, world.Om0], cosmology and [cosmology.h, cosmology.Om0])
    stated, told = (
        _redshifts(source, brightness.shape[2], cell_mpc, world) for source in (found, given)
    )
    missing = {
        "`cell_mpc`": cell_mpc is None,
        "`redshifts` (or a light cone's `lowest_redshift`)": stated is None and told is None,
        "`unit` (mK or K)": unit is None,
    }
    if any(missing.values()):
        raise InputError(f"it does not say; give {' and '.join(n for n in missing if missing[n])}")
    if unit == "Jy/beam" and not found.in_mk:
        raise InputError("Jy/beam needs a FITS image with angles and frequencies; give mK or K")
    redshifts = np.atleast_1d(_agreed("redshifts", stated, told))
    if redshifts[0] > redshifts[-1]:
        redshifts, brightness = redshifts[::-1], brightness[..., ::-1]
    if unit == "K" and not found.in_mk:
        brightness = brightness * 1e3
    if filters is not None and found.filters:
        _agreed("filters", json.dumps(found.filters), json.dumps(describe(tuple(filters))))
    steps = tuple(map(_rebuilt, found.filters or ()) if filters is None else filters)
    return Cube(
        brightness, cell_mpc, redshifts, neutral_fraction=neutral, cosmology=world, filters=steps
    )


def _redshifts(source: Found | Metadata, slices: int, cell_mpc: float | None, world: FLRW) -> Any:
    if source.lowest_redshift is None:
        return source.redshifts
    if source.redshifts is not None:
        raise InputError("give `redshifts` or `lowest_redshift`, not both")
    return cosmologies.slice_redshifts(source.lowest_redshift, slices, cell_mpc or 1, world)


def _agreed(name: str, stated: Any, given: Any) -> Any:
    if stated is None or given is None:
        return given if stated is None else stated
    if isinstance(stated, str):
        same = stated == given
    else:
        same = np.size(given) in (1, np.size(stated)) and np.allclose(stated, given, rtol=1e-3)
    if not same:
        ours, theirs = (
            v if isinstance(v, str) else np.array2string(np.squeeze(v), threshold=3, edgeitems=1)
            for v in (stated, given)
        )
        raise InputError(f"it gives {ours} for `{name}`, not {theirs}; leave that out")
    return stated


def _rebuilt(description: dict[str, Any]) -> Any:
    settings = {key: value for key, value in description.items() if key not in ("type", "digest")}
    try:
        step = FILTERS[description["type"]](**settings)
    except (KeyError, InputError):
        step = None
    if describe(step) != description:
        raise InputError(f"it went through a {description['type']} of your own; pass `filters`")
    return step


def write(path: str | Path, cube: Cube, **maps: Any) -> None:
    """Save a cube as HDF5 or FITS, by the path's suffix, with any other maps of its shape.

    `read` gives it back exactly. FITS keeps comoving cells, with the line of sight as axis 3.
    """
    path, geometry = Path(path), require_cube(cube, "what is written").geometry
    fields = {"brightness_mk": cube.brightness_mk, "neutral_fraction": cube.neutral_fraction} | maps
    arrays = {n: as_tensor(v, n).detach().cpu().numpy() for n, v in fields.items() if v is not None}
    if any(array.shape != geometry.shape for array in arrays.values()):
        raise InputError(f"write one cube at a time, with maps of its shape, {geometry.shape}")
    description = {
        "cell_mpc": cube.cell_mpc,
        "cosmology": cosmologies.to_json(cube.cosmology),
        "filters": describe(cube.filters),
    }
    arrays["redshifts"] = cube.redshifts
    require_writable(path)
    image = _hdf5_image if path.suffix.lower() in HDF5 else _fits_image
    files.write_bytes(path, image(arrays, description))


def require_writable(path: Path) -> None:
    if path.suffix.lower() not in (*HDF5, *FITS):
        raise InputError(f"cannot write {path}; end its name with .h5 or .fits")


def _hdf5_image(arrays: dict[str, np.ndarray], description: dict[str, Any]) -> memoryview:
    def fill(file: h5py.File) -> None:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, fletcher32=True)

    return files.hdf5_image("cube", description, fill)


def _fits_image(arrays: dict[str, np.ndarray], description: dict[str, Any]) -> memoryview:
    first, *others = arrays.items()
    parts = fits.HDUList(
        [fits.PrimaryHDU(first[1].T), *(fits.ImageHDU(a.T, name=n) for n, a in others)]
    )
    for part in parts[:-1]:
        for axis, name in enumerate(("X", "Y", "DEPTH"), 1):
            cards = {"CTYPE": name, "CUNIT": "Mpc", "CRPIX": 1.0, "CRVAL": 0.0}
            cards["CDELT"] = description["cell_mpc"]
            part.header.update({f"{card}{axis}": value for card, value in cards.items()})
    parts[0].header.update(
        BUNIT="mK", EORML=json.dumps(description | {"versions": files.versions()})
    )
    parts.writeto(image := io.BytesIO())
    return image.getbuffer()
