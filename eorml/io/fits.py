"""FITS cubes: radio images by angle and frequency, boxes of comoving cells, and our own."""

import io
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from astropy import units
from astropy.cosmology import FLRW
from astropy.io import fits
from astropy.io.fits.hdu.base import ExtensionHDU

from eorml.geometry import Geometry
from eorml.io.found import (
    OUR_FIELDS,
    DamagedError,
    Found,
    Metadata,
    agreed,
    brightness_unit,
    chosen,
    require_room,
)
from eorml.io.labels import LINE_OF_SIGHT, Labels, labelled
from eorml.io.ours import ours
from eorml.plumbing import files
from eorml.plumbing.errors import InputError

LONGITUDE = re.compile(r"(RA|[A-Z]LON)(-.*)?")
AXIS_CARDS = re.compile(r"(CTYPE|CUNIT|CRVAL|CRPIX|CDELT|CROTA)\d|(PC|CD|PV)\d+_?\d+")
GRID_CARDS = re.compile(
    rf"{AXIS_CARDS.pattern}|NAXIS\d?|RADEC?SYS|EQUINOX|EPOCH|L(ON|AT)POLE|SPECSYS|RESTFRE?Q"
)
COMOVING = "comoving_"  # Starts the name of a map's exact copy, where the map is on the sky.
WIDEST_BEAM_DEG = 10


@contextmanager
def _opened(path: Path) -> Iterator[tuple[fits.HDUList, dict[str, Any]]]:
    """The file, and its images of three or more axes by name."""
    with warnings.catch_warnings(action="ignore"), path.open("rb") as raw, fits.open(raw) as file:
        try:
            cubes: dict[str, Any] = {}
            for number, part in enumerate(file):
                if not isinstance(part, fits.PrimaryHDU | ExtensionHDU):
                    raise DamagedError(f"its part {number} is damaged; copy or save it again")
                if part.is_image and len(part.shape) >= 3:
                    _require_typed(part.header)
                    cubes[part.name if part.name and part.name not in cubes else str(number)] = part
            yield file, cubes
        except fits.VerifyError as error:
            raise DamagedError(f"its header is damaged ({error})") from None


def _require_typed(header: fits.Header) -> None:
    """The library that reads coordinates would take its default for a card of the wrong type."""
    for key in filter(AXIS_CARDS.fullmatch, header):
        is_text = key.startswith(("CTYPE", "CUNIT"))
        if type(header[key]) not in ((str,) if is_text else (int, float)):
            raise InputError(
                f"its {key} is {header[key]!r}; give {'text' if is_text else 'a number'}"
            )


def _is_on_sky(header: fits.Header) -> bool:
    return any(LONGITUDE.fullmatch(str(kind).upper()) for kind in header["CTYPE?"].values())


def _data(part: Any) -> np.ndarray:
    try:
        return part.data
    except TypeError:
        raise DamagedError("it is cut short of the size that its header gives") from None


def read_fits(path: Path, given: Metadata, cosmology: FLRW) -> Found:
    with _opened(path) as (file, cubes):
        # A lone image on the sky may have had its header copied from one of ours.
        if "EORML" in file[0].header and not (len(file) == 1 and _is_on_sky(file[0].header)):
            return _ours(file, given.key)
        image = cubes[chosen(given.key, cubes)]
        header = image.header.copy()
        header.extend(_inherited(file[0].header), unique=True)
        if _is_on_sky(header):
            return _radio_image(file, _data(image), header, given, cosmology)
        require_room(image.shape)
        return _box(_data(image), header, cosmology)


def _ours(file: fits.HDUList, key: str | None) -> Found:
    parts = {OUR_FIELDS[0]: file[0]} | {part.name.lower(): part for part in file[1:]}
    # Exact copies come later in the file, and so take the place of the maps on the sky.
    parts = {name.removeprefix(COMOVING): part for name, part in parts.items()}
    arrays = {name: _data(part) for name, part in parts.items()}
    arrays |= {name: array.swapaxes(-1, -3) for name, array in arrays.items() if array.ndim > 2}
    found = ours(arrays, key, json.loads(file[0].header["EORML"]))
    unit = brightness_unit(parts[OUR_FIELDS[0]].header.get("BUNIT", "mK"))
    return found if found.filters is None else replace(found, unit=unit)


def _radio_image(
    file: fits.HDUList, data: np.ndarray, header: fits.Header, given: Metadata, cosmology: FLRW
) -> Found:
    # Imported here, since astropy's coordinates are slow to import.
    from eorml.io.footprint import Footprint
    from eorml.io.regrid import regridded

    footprint = Footprint(header)
    unit = agreed("unit", brightness_unit(header.get("BUNIT", "")), given.unit)
    if unit is None:
        raise InputError("it does not give its `unit`: set that to mK, K or Jy/beam")
    flux = units.Quantity(np.ones(footprint.channels), unit)
    if flux.unit.is_equivalent("Jy/beam"):
        flux = flux * units.beam / _beam_areas(file, header, len(flux), given.beam_arcsec)
    elif flux.unit.is_equivalent("Jy/pix"):
        flux = flux * units.pix / (footprint.pixel_rad.prod() * units.sr)
    law = units.brightness_temperature(footprint.frequencies_mhz * units.MHz)
    brightness, cell_mpc, redshifts = regridded(
        footprint.by_channel(data),
        flux.to_value(units.mK, law),
        footprint,
        cosmology,
        given.cell_mpc,
    )
    return Found(brightness, unit=unit, cell_mpc=cell_mpc, redshifts=redshifts, in_mk=True)


def _inherited(primary: fits.Header) -> list[tuple[str, Any]]:
    """What the first header of a file says about all its images."""
    shared = ("BUNIT", "BMAJ", "BMIN", "CASAMBM", "REDSHIFT")
    return [(key, primary[key]) for key in shared if key in primary]


def _beam_areas(
    file: fits.HDUList, header: fits.Header, channels: int, beam_arcsec: float | None
) -> units.Quantity:
    """Of each channel's Gaussian beam: from CASA's table, from numbered cards, or one for all."""
    if "BEAMS" in file:
        table = file["BEAMS"]
        order = table.data["CHAN"].argsort() if "CHAN" in table.columns.names else slice(None)
        major, minor = (
            units.Unit((table.columns[n].unit or "arcsec").lower()).to("deg", table.data[n][order])
            for n in ("BMAJ", "BMIN")
        )
    elif header.get("CASAMBM"):
        raise InputError(
            "it has a beam for each channel (CASAMBM) but no BEAMS table; restore that"
        )
    elif header["BMAJ?*"]:
        major, minor = (
            np.array([header[f"{axis}{n}"] for n in range(channels + 1) if f"{axis}{n}" in header])
            for axis in ("BMAJ", "BMIN")
        )
    else:
        major, minor = (np.full(channels, header.get(axis) or 0.0) for axis in ("BMAJ", "BMIN"))
    if not len(major) == len(minor) == channels:
        raise InputError(f"it lists {len(major)} beams for {channels} channels; give one for each")
    widths = np.sqrt(np.multiply(major, minor, dtype=float))
    usable = (widths > 0) & (widths < WIDEST_BEAM_DEG)
    if usable.all():
        agreed("beam_arcsec", 3600 * widths, beam_arcsec)
    elif usable.any():
        raise InputError(f"channel {usable.argmin()} has no usable beam; mend it, or cut the band")
    elif beam_arcsec:
        widths = np.full(channels, beam_arcsec / 3600)
    elif widths.any():
        raise InputError(f"its beam is {widths[0]:g}° wide; BMAJ and BMIN must be in degrees")
    else:
        raise InputError("it is in Jy/beam without BMAJ and BMIN; give the FWHM as `beam_arcsec`")
    return np.pi / (4 * np.log(2)) * widths**2 * units.deg**2


def _box(data: np.ndarray, header: fits.Header, cosmology: FLRW) -> Found:
    """A cube that is not on the sky. Its header may still place and order its axes."""
    numbers = [n for n in range(1, data.ndim + 1) if data.shape[-n] > 1]
    if len(numbers) != 3:
        raise InputError(f"its array has shape {data.T.shape}; give (x, y, line of sight)")
    matrix = {**header["PC*_*"], **header["CD*_*"], **header["CROTA?"]}
    if any(v for key, v in matrix.items() if len(set(re.findall("[1-9]", key))) > 1 or "RO" in key):
        raise InputError("its axes are rotated, but not RA and Dec; save it on unrotated axes")
    kinds = [str(header.get(f"CTYPE{n}", "")).strip() for n in numbers]
    labels: list[tuple[str, Any]] = [*header.items(), ("axes", kinds)]
    values = data.squeeze().T
    for axis, (n, kind) in enumerate(zip(numbers, kinds, strict=True)):
        unit = str(header.get(f"CUNIT{n}", "")).strip().lower()
        if f"CDELT{n}" not in header and f"CD{n}_{n}" not in header:
            continue
        step = header.get(f"CD{n}_{n}") or header[f"CDELT{n}"] * header.get(f"PC{n}_{n}", 1)
        pixels = np.arange(1, values.shape[axis] + 1) - header.get(f"CRPIX{n}", 0)
        places = header.get(f"CRVAL{n}", 0) + step * pixels
        if re.fullmatch("freq(uency)?|nu", kind.lower()):
            labels.append(("frequencies", places))
        elif re.fullmatch("redshifts?|zopt", kind.lower()) or (
            kind.lower() == "z" and not unit and abs(step) < 0.5
        ):
            labels.append(("redshifts", places))
        elif unit in ("mpc", "cmpc", "", "pix", "pixel", "pixels") and "-" not in kind:
            if step < 0:
                values, places = np.flip(values, axis), places[::-1]
            if "mpc" in unit:
                labels.append(("cell_mpc", abs(step)))
            if "mpc" in unit and LINE_OF_SIGHT.fullmatch(kind):
                labels.append(("distances", places))
        else:
            raise InputError(
                f"its axis {n} is '{kind}' in '{unit}'; give comoving Mpc without h, FREQ or "
                "REDSHIFT, or name the axes of an image RA---SIN and DEC--SIN"
            )
    return labelled({"": np.array(values)}, "", Labels(labels), cosmology)


def sky_header(path: Path) -> fits.Header | None:
    """The cards that give a radio image's grid; None if the file holds no such image."""
    with _opened(path) as (_, cubes):
        grids = [
            fits.Header([c for c in part.header.cards if GRID_CARDS.fullmatch(c[0])])
            for part in cubes.values()
            if _is_on_sky(part.header) and "SAMPLE" not in part.header["CTYPE?"].values()
        ]
    if any(dict(grid) != dict(grids[0]) for grid in grids):
        raise InputError("its images lie on different grids; save the one that you read alone")
    return grids[0] if grids else None


def fits_image(
    arrays: dict[str, np.ndarray],
    description: dict[str, Any],
    geometry: Geometry,
    sky: fits.Header | None,
) -> memoryview:
    """The bytes of a file with an image for each map, on that `sky` grid if there is one."""
    cells = fits.Header()
    for axis, name in enumerate(("X", "Y", "DEPTH"), 1):
        cards = {"CTYPE": name, "CUNIT": "Mpc", "CRPIX": 1.0, "CRVAL": 0.0}
        cells.update({f"{c}{axis}": v for c, v in (cards | {"CDELT": geometry.cell_mpc}).items()})
    parts = [] if sky is None else list(_sky_images(arrays, geometry, sky))
    prefix = COMOVING if parts else ""
    parts += [(prefix + name, array.swapaxes(-1, -3), cells) for name, array in arrays.items()]
    file = fits.HDUList([fits.PrimaryHDU(*parts[0][1:])])
    file.extend(fits.ImageHDU(array, header, name) for name, array, header in parts[1:])
    for (name, array, _), part in zip(parts, file, strict=True):
        if arrays[name.removeprefix(prefix)].ndim > 3:
            part.header[f"CTYPE{array.ndim}"] = "SAMPLE"
        if unit := {"mk": "mK", "k": "K"}.get(name.rpartition("_")[2]):
            part.header["BUNIT"] = unit
    file.append(fits.ImageHDU(np.array(geometry.redshifts), name="redshifts"))
    file[0].header["EORML"] = json.dumps(description | {"versions": files.versions()})
    file.writeto(image := io.BytesIO())
    return image.getbuffer()


def _sky_images(
    arrays: dict[str, np.ndarray], geometry: Geometry, sky: fits.Header
) -> Iterator[tuple[str, np.ndarray, fits.Header]]:
    from eorml.io.footprint import Footprint
    from eorml.io.regrid import on_sky

    footprint = Footprint(sky)
    for name, array in arrays.items():
        maps = array.reshape(-1, *geometry.shape)
        require_room((len(maps), *footprint.lengths))
        planes = np.empty((len(maps), *footprint.lengths[::-1]), np.float32)
        for plane, values in zip(planes, maps, strict=True):
            footprint.by_channel(plane)[...] = on_sky(values, geometry, footprint)
        yield name, planes if array.ndim > 3 else planes[0], sky
