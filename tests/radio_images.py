"""FITS images of a known sky, on any grid."""

import numpy as np
from astropy.io import fits
from astropy.wcs import WCS

from eorml.cosmology import distance_mpc, planck

PIXEL = 1 / 60
HZ = 150e6 + 1e5 * np.arange(60)
DISTANCES = distance_mpc(planck(), 1420.405751768e6 / HZ - 1)[:, None, None]


def waves(x, y, depth):
    return np.cos(0.31 * x + 0.4) * np.cos(0.17 * y + 1) + np.sin(0.23 * depth + 0.1 * x)


def header(pixels=(48, 48), **changes):
    """By rising frequency, with RA falling along its axis."""
    axes = [
        ("RA---SIN", -PIXEL, 0.1, (pixels[0] + 1) / 2),
        ("DEC--SIN", PIXEL, -30, (pixels[1] + 1) / 2),
        ("FREQ", 1e5, HZ[0], 1),
        ("STOKES", 1, 1, 1),
    ]
    cards = {"BUNIT": "mK"}
    for number, axis in enumerate(axes, 1):
        for card, value in zip(("CTYPE", "CDELT", "CRVAL", "CRPIX"), axis, strict=True):
            cards[f"{card}{number}"] = value
    return fits.Header(
        {key: value for key, value in (cards | changes).items() if value is not None}
    )


def sky(cards, pixels=(48, 48)):
    """The waves in mK, with x to the east and y to the north of the image's centre."""
    world = WCS(cards).celestial
    centre = world.pixel_to_world((pixels[0] - 1) / 2, (pixels[1] - 1) / 2).icrs
    places = world.pixel_to_world(*np.meshgrid(*map(np.arange, pixels))).icrs
    east, north = (angle.rad for angle in centre.spherical_offsets_to(places))
    return waves(east * DISTANCES, north * DISTANCES, DISTANCES - DISTANCES.min())[None]


def save(path, pixels=(48, 48), scale=1, extensions=(), **changes):
    cards = header(pixels, **changes)
    image = fits.PrimaryHDU((sky(cards, pixels) * scale).astype("f4"), cards)
    fits.HDUList([image, *extensions]).writeto(path, overwrite=True)
    return path
