"""FITS cubes: radio images by angle and frequency, and our own."""

import json
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from astropy import units
from astropy.cosmology import FLRW
from astropy.io import fits
from astropy.wcs import WCS
from astropy.wcs.utils import proj_plane_pixel_scales

from eorml.cosmology import REST_FREQUENCY_MHZ, planck
from eorml.io.found import Found, chosen, require_room
from eorml.io.hdf5 import ours
from eorml.io.regrid import regridded
from eorml.plumbing.errors import InputError

UNITS = {"k": "K", "kelvin": "K", "mk": "mK", "jy/beam": "Jy/beam", "jybeam-1": "Jy/beam"}


def read_fits(
    path: Path,
    key: str | None,
    unit: str | None,
    cell_mpc: float | None,
    cosmology: FLRW | None,
    beam_arcsec: float | None,
) -> Found:
    with warnings.catch_warnings(action="ignore"), fits.open(path) as file:
        cubes = [one.name for one in file if one.is_image and len(one.shape) >= 3]
        image = file[chosen(key, cubes[:1] if "EORML" in file[0].header else cubes)]
        try:
            data = image.data
        except TypeError:
            raise InputError("it is cut short of the size that its header gives") from None
        if "EORML" in image.header:
            neutral = file["NEUTRAL_FRACTION"].data.T if "NEUTRAL_FRACTION" in file else None
            redshifts = np.array(file["REDSHIFTS"].data)
            return ours(np.array(data.T), neutral, redshifts, json.loads(image.header["EORML"]))
        stated = image.header.get("BUNIT", "").replace(" ", "").lower()
        if stated and stated not in UNITS:
            raise InputError(f"its BUNIT is '{image.header['BUNIT']}'; convert it to K or Jy/beam")
        unit, world = UNITS.get(stated, unit), WCS(image.header)
        if not world.has_celestial:
            require_room(data.shape)
            return Found(np.array(data.squeeze().T), UNITS.get(stated))
        images, frequencies = _channels(data, world)
        to_mk = _millikelvin(unit, frequencies, image.header, beam_arcsec)
        pixel_rad, cosmology = (
            np.radians(proj_plane_pixel_scales(_sky(world))),
            cosmology or planck(),
        )
        brightness, cell_mpc, z = regridded(
            images, to_mk, pixel_rad, frequencies, cosmology, cell_mpc
        )
        return Found(brightness, unit, cell_mpc, z, cosmology=cosmology, in_mk=True)


def _channels(data: np.ndarray, world: WCS) -> tuple[np.ndarray, np.ndarray]:
    """(channels, x, y) by falling frequency, with x towards the east; and MHz."""
    if not world.has_spectral or not world.spectral.wcs.ctype[0].startswith("FREQ"):
        raise InputError("it has no axis of frequency; set that axis's CTYPE to FREQ")
    axes = [world.wcs.spec, world.wcs.lng, world.wcs.lat]
    images = np.moveaxis(data.T, axes, [0, 1, 2])
    if images[0, 0, 0].size > 1:
        raise InputError(f"it has {images[0, 0, 0].size} polarisations; save Stokes I alone")
    for kind, value in zip(
        world.wcs.ctype, world.wcs_pix2world([[0] * world.naxis], 0)[0], strict=True
    ):
        if kind == "STOKES" and value in (2, 3, 4, -3, -4, -7, -8):
            raise InputError(f"its STOKES axis is at {value:g}, a polarised part; give Stokes I")
    images = images.squeeze(tuple(range(3, images.ndim)))
    frequencies = world.spectral.pixel_to_world_values(np.arange(len(images))) / 1e6
    if len(images) < 2 or not 10 < frequencies.min() < frequencies.max() < REST_FREQUENCY_MHZ:
        raise InputError(
            f"its {len(images)} channels span {frequencies.min():g} to {frequencies.max():g} MHz; "
            "give two or more below 1420 MHz, and set CUNIT if they are not in Hz"
        )
    falling = -1 if frequencies[1] > frequencies[0] else 1
    east, north = (-1 if step < 0 else 1 for step in _sky(world).pixel_scale_matrix.diagonal())
    return images[::falling, ::east, ::north], frequencies[::falling]


def _sky(world: WCS) -> WCS:
    return world.sub(["longitude", "latitude"])


def _millikelvin(
    unit: str | None, frequencies_mhz: np.ndarray, header: Any, beam_arcsec: float | None
) -> np.ndarray:
    """What brings each channel to mK."""
    if unit is None:
        raise InputError("it does not give its `unit`: set that to mK, K or Jy/beam")
    if unit != "Jy/beam":
        return np.full(len(frequencies_mhz), 1e3 if unit == "K" else 1.0)
    if beam_arcsec is None and not header.get("BMAJ", 0) * header.get("BMIN", 0):
        raise InputError("it is in Jy/beam without BMAJ and BMIN; give the FWHM as `beam_arcsec`")
    squared = (beam_arcsec / 3600) ** 2 if beam_arcsec else header["BMAJ"] * header["BMIN"]
    if squared > 10**2:
        raise InputError(f"its beam is {squared**0.5:g}° wide; BMAJ and BMIN must be in degrees")
    beam = np.pi / (4 * np.log(2)) * squared * units.deg**2
    equivalence = units.brightness_temperature(frequencies_mhz * units.MHz, beam)
    return (1 * units.Jy / units.beam).to_value(units.mK, equivalence)
