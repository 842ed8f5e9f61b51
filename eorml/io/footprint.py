"""Where the pixels and channels of a radio image lie on the sky."""

from functools import cached_property

import numpy as np
from astropy.coordinates import SkyCoord, angular_separation, position_angle
from astropy.io import fits
from astropy.wcs import WCS, utils
from scipy import ndimage

from eorml.cosmology import REST_FREQUENCY_MHZ
from eorml.io.found import require_room
from eorml.plumbing.errors import InputError

# An image within these limits of an east-north grid is used without being resampled onto one.
MOST_TURN_RAD, MOST_STRETCH = np.radians(2), 0.005
POLARISED = (2, 3, 4, -3, -4, -7, -8)  # Q, U, V, and the cross-hand products.


class Footprint:
    """An image's grid, and an upright one at its centre, with x towards the east and y the north.

    Offsets are angles from the image's centre, in radians.
    """

    def __init__(self, header: fits.Header) -> None:
        world = WCS(header, naxis=header["NAXIS"])
        if not world.has_spectral or not world.wcs.ctype[world.wcs.spec].startswith("FREQ"):
            raise InputError("it has no axis of frequency; set that axis's CTYPE to FREQ")
        self.axes = [world.wcs.spec, world.wcs.lng, world.wcs.lat]
        for n in (axis + 1 for axis in self.axes):
            if f"CDELT{n}" not in header and not header[f"CD{n}_*"] and not header[f"PC{n}_*"]:
                raise InputError(f"it does not give the step along axis {n}; set CDELT{n}")
        self.lengths = [header[f"NAXIS{axis + 1}"] for axis in range(header["NAXIS"])]
        self.channels, *self.shape = (self.lengths[axis] for axis in self.axes)
        self.frequencies_mhz = self._frequencies_mhz(world)
        self.sky = world.sub(["longitude", "latitude"])
        self.centre = (np.array(self.shape) - 1) / 2
        self.pixel_rad = np.radians(utils.proj_plane_pixel_scales(self.sky))
        self._steps = self._aligned_steps()

    def _frequencies_mhz(self, world: WCS) -> np.ndarray:
        """In the file's order. The image must have no axis but these and a Stokes I."""
        pixels = np.zeros((self.channels, world.naxis))
        pixels[:, self.axes[0]] = np.arange(self.channels)
        values = world.wcs_pix2world(pixels, 0)
        for axis in set(range(world.naxis)) - set(self.axes):
            kind = world.wcs.ctype[axis] or f"axis {axis + 1}"
            if self.lengths[axis] > 1:
                raise InputError(
                    f"it has {self.lengths[axis]} planes of {kind}; save Stokes I alone"
                )
            if kind == "STOKES" and values[0, axis] in POLARISED:
                raise InputError(
                    f"its STOKES is {values[0, axis]:g}, a polarised part; give Stokes I"
                )
        megahertz = values[:, self.axes[0]] / 1e6
        if not 10 < megahertz.min() < megahertz.max() < REST_FREQUENCY_MHZ:
            raise InputError(
                f"its channels span {megahertz.min():g} to {megahertz.max():g} MHz; "
                "give two or more below 1420 MHz, and set CUNIT if they are not in Hz"
            )
        return megahertz

    def _aligned_steps(self) -> np.ndarray | None:
        """(east and north, x and y) of a pixel's sides, if they lie along the upright grid."""
        sides = self.centre + np.array([[0.5, 0], [0, 0.5]]) * self.shape
        measured = self._bearings(*sides.T) / (np.array(self.shape) / 2)
        if not np.isfinite(measured).all() or not np.linalg.det(measured):
            raise InputError("its edges lie off the sky; check CDELT, CRPIX and CRVAL")
        directions = measured / (sizes := np.linalg.norm(measured, axis=0))
        straight = np.abs(directions - directions.round()).max() < MOST_TURN_RAD
        if straight and np.abs(sizes / self.pixel_rad - 1).max() < MOST_STRETCH:
            return directions.round() * self.pixel_rad
        if "-" not in self.sky.wcs.ctype[0]:
            raise InputError(
                "it names no projection, so the size of its pixels is unclear; "
                "set its CTYPEs to, say, RA---SIN and DEC--SIN"
            )
        self.pixel_rad = sizes
        return None

    def _bearings(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """The exact offsets of pixels, which keep the distance and direction from the centre."""
        x, y = np.append(self.centre[0], x), np.append(self.centre[1], y)
        if self.sky.wcs.lngtyp == "RA":
            ra, dec = np.radians(self.sky.wcs_pix2world(x, y, 0))
        else:
            places = utils.pixel_to_skycoord(x, y, self.sky).icrs
            ra, dec = places.ra.rad, places.dec.rad
        apart = angular_separation(ra[0], dec[0], ra[1:], dec[1:])
        angle = position_angle(ra[0], dec[0], ra[1:], dec[1:]).rad
        return apart * np.stack([np.sin(angle), np.cos(angle)])

    def by_channel(self, data: np.ndarray) -> np.ndarray:
        """A view of the image's array as (channels, x, y)."""
        return np.moveaxis(data.T, self.axes, [0, 1, 2]).squeeze(tuple(range(3, data.ndim)))

    def offsets(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """(east and north, points) of these pixel coordinates."""
        if self._steps is None:
            return self._bearings(x, y)
        return self._steps @ (np.stack([x, y]) - self.centre[:, None])

    def locate(self, ra_deg: np.ndarray, dec_deg: np.ndarray) -> np.ndarray:
        """The offsets of places in ICRS; NaN for those that the projection cannot show."""
        places = SkyCoord(ra_deg, dec_deg, unit="deg")
        return self.offsets(*utils.skycoord_to_pixel(places, self.sky))

    @cached_property
    def pixel_offsets(self) -> np.ndarray:
        """(east and north, x, y)"""
        return self.offsets(*np.indices(self.shape).reshape(2, -1)).reshape(2, *self.shape)

    @cached_property
    def upright(self) -> tuple[np.ndarray, np.ndarray]:
        """The shape and pixel sizes of the largest upright grid that the image covers."""
        if self._steps is not None:
            return (self._steps != 0) @ np.array(self.shape), np.abs(self._steps).sum(1)
        border = np.pad(
            np.zeros(np.maximum(np.array(self.shape) - 2, 0), bool), 1, constant_values=1
        )
        east, north = np.abs(self._bearings(*border.nonzero()))
        if not np.isfinite(east).all():
            raise InputError("its corners lie off the sky; cut out a smaller field")
        order = east.argsort()
        rectangles = np.stack([east[order], np.minimum.accumulate(north[order])])
        pixel = self.pixel_rad.min() / 2**0.5  # Fine enough for the image's diagonal modes.
        shape = (2 * rectangles[:, rectangles.prod(0).argmax()] / pixel + 1).astype(int)
        require_room((*shape, 8))
        return shape, np.full(2, pixel)

    @cached_property
    def _upright_pixels(self) -> np.ndarray:
        """(x and y, east, north): where the upright grid's points lie in the image."""
        shape, pixel = self.upright
        east, north = (np.indices(shape.tolist()) - (shape[:, None, None] - 1) / 2) * pixel[0]
        centre = utils.pixel_to_skycoord(*self.centre, self.sky)
        centre = centre if self.sky.wcs.lngtyp == "RA" else centre.icrs
        places = centre.directional_offset_by(np.arctan2(east, north), np.hypot(east, north))
        return np.stack(utils.skycoord_to_pixel(places, self.sky))

    def to_upright(self, images: np.ndarray) -> np.ndarray:
        """(channels, x, y) on the image's grid, as (channels, east, north)."""
        if self._steps is None:
            return _resampled(images, self._upright_pixels)
        images = images if self._steps[0, 0] else images.swapaxes(1, 2)
        east, north = np.sign(self._steps.sum(1)).astype(int)
        return images[:, ::east, ::north]

    def from_upright(self, images: np.ndarray) -> np.ndarray:
        """The inverse of `to_upright`. Pixels beyond the upright grid hold nothing of use."""
        if self._steps is None:
            shape, pixel = self.upright
            return _resampled(
                images, self.pixel_offsets / pixel[0] + (shape[:, None, None] - 1) / 2
            )
        east, north = np.sign(self._steps.sum(1)).astype(int)
        images = images[:, ::east, ::north]
        return images if self._steps[0, 0] else images.swapaxes(1, 2)


def _resampled(images: np.ndarray, positions: np.ndarray) -> np.ndarray:
    return np.stack(
        [ndimage.map_coordinates(image, positions, order=5, mode="reflect") for image in images]
    )
