"""An interferometer: which angular modes it measures, and how noisily."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
import torch
from pydantic import BeforeValidator, Field, PrivateAttr, model_validator
from torch import Tensor

from eorml import fourier
from eorml.cosmology import distance_mpc, frequency_mhz, hubble_per_mpc
from eorml.cube import Cube, require_cube
from eorml.geometry import Geometry
from eorml.instrument import layouts
from eorml.instrument.coverage import Tracks
from eorml.plumbing import seeds
from eorml.plumbing.arrays import slabs
from eorml.plumbing.errors import InputError, unknown
from eorml.plumbing.record import NonNegative, Positive, Record
from eorml.protocols import Step

Latitude = Annotated[float, Field(ge=-90, le=90)]
POLARISATIONS = 2
NOISE_STREAM = "thermal noise"
LOWEST_ELEVATION_DEG = 10


class Telescope(Record, Step):
    """Observes a cube: keeps the sampled uv cells, drops each channel's mean, adds thermal noise.

    >>> observed = Telescope("ska-aa4", hours=1000)(Cube(torch.zeros(8, 8, 8), 4.0, 8.0), seed=1)
    """

    positional: ClassVar[tuple[str, ...]] = ("array",)

    array: Annotated[str, BeforeValidator(str)] = Field(kw_only=False)
    """ska-aa4, ska-aastar, ska-2016, hera-350, or the path of an antenna file."""
    hours: Positive
    """The whole observing time. A drift scan spreads it over the fields that pass each night."""
    hours_per_night: Annotated[float, Field(gt=0, le=24)] = 6.0
    """Centred on transit."""
    declination_deg: Latitude | None = None
    """Of a tracked field; by default it passes overhead."""
    weighting: Literal["uniform", "natural"] = "uniform"
    """Uniform leaves every kept mode's signal as it is; natural weights it by its baselines."""
    min_coverage: Annotated[float, Field(ge=1e-9, le=1)] = 5e-4
    """uv cells whose density of baselines is below this share of the highest are dropped."""
    min_baseline_m: NonNegative = 0.0
    """Shorter projected baselines are left out."""
    max_baseline_m: Positive | None = None
    """Longer ones are left out."""
    smoothing_arcmin: NonNegative = 0.0
    """The FWHM of a Gaussian applied to signal and noise."""
    noise: bool = True
    """False applies only the beam."""
    # An antenna file needs the settings below; with a preset they replace its values.
    coordinates: layouts.Coordinates | None = None
    """Of an antenna file whose header does not say: "enu", "ecef" or "lonlat"."""
    latitude_deg: Latitude | None = None
    """Needed with east-north-up positions."""
    aperture_m: Positive | None = None
    """The diameter of a dish or station."""
    sefd: Positive | Path | None = None
    """One polarisation's SEFD in Jy, or a table of it by frequency in MHz."""
    scan: Literal["track", "drift"] | None = None
    """Either "track" or "drift"; an antenna file tracks by default."""

    _tracks: Tracks = PrivateAttr()

    @model_validator(mode="after")
    def _build(self) -> Self:
        array = self._array()
        if array.drifts and self.declination_deg is not None:
            raise InputError("a drift scan looks overhead; leave out declination_deg")
        if (longest := self.max_baseline_m or math.inf) <= self.min_baseline_m:
            raise InputError("max_baseline_m must be above min_baseline_m")
        declination = array.latitude_deg if self.declination_deg is None else self.declination_deg
        hours = min(self.hours, self.hours_per_night)
        if array.drifts:
            hours = min(hours, float(_crossing_hours(array, 150.0)))
        self._tracks = Tracks(array, declination, hours, self.min_baseline_m, longest)
        if (elevation := self._tracks.lowest_elevation_deg()) < LOWEST_ELEVATION_DEG:
            raise InputError(
                f"the field sinks to an elevation of {elevation:.0f}°; shorten hours_per_night, "
                f"or move declination_deg towards the latitude, {array.latitude_deg:.1f}"
            )
        return self

    def _array(self) -> layouts.Array:
        given: dict[str, Any] = {
            "latitude_deg": self.latitude_deg,
            "aperture_m": self.aperture_m,
            "sefd": None if self.sefd is None else layouts.read_sefd(self.sefd),
            "drifts": None if self.scan is None else self.scan == "drift",
        }
        if self.array.lower() in layouts.PRESETS:
            changed = {name: value for name, value in given.items() if value is not None}
            return replace(layouts.preset(self.array.lower()), **changed)
        if not Path(self.array).is_file():
            raise InputError(f"{unknown('array', self.array, layouts.PRESETS)} (nor is it a file)")
        return layouts.read_array(Path(self.array), self.coordinates, **given)

    @property
    def antennas_m(self) -> np.ndarray:
        """(antennas, 3) east, north and up."""
        return self._tracks.array.east_north_up_m.copy()

    def __call__(self, cube: Cube, *, seed: int) -> Cube:
        """The observed cube. Each member of a batch gets its own noise."""
        sky = require_cube(cube, "a step's input").brightness_mk
        x, y, channels = cube.geometry.shape
        shape = (math.prod(cube.batch_shape), channels, x, y)
        source = seeds.generator(seed, NOISE_STREAM)
        white = fourier.white_spectrum(shape, 2, source, sky.device) if self.noise else None
        return self._observe(cube, white)

    def batch(self, cubes: Cube, seeds: Sequence[int]) -> Cube:
        (x, y, channels), device = cubes.geometry.shape, cubes.brightness_mk.device
        if not self.noise:
            return self._observe(cubes, None)
        white = fourier.white_spectra((channels, x, y), 2, seeds, NOISE_STREAM, device)
        return self._observe(cubes, white)

    def _observe(self, cube: Cube, white: Tensor | None) -> Cube:
        """`white` has the modes of unit noise, as (skies, channels, x, y // 2 + 1)."""
        if self.noise and any(isinstance(one, Telescope) and one.noise for one in cube.filters):
            raise InputError(
                "these data already have a telescope's noise, and a second would add its own; "
                "observe the clean sky, or raise `hours` for a deeper observation"
            )
        images, (x, y, channels) = fourier.as_channels(cube.brightness_mk), cube.geometry.shape
        response, amplitude = _on_device(self, _grid(cube.geometry), images.device, images.dtype)
        response, amplitude = (maps.expand(channels, -1, -1, -1) for maps in (response, amplitude))
        skies = images.view(-1, channels, x, y)
        parts = slabs(channels, x * y, images.device)
        for members in slabs(len(skies), channels * x * y, images.device):
            for part in parts:
                sky = skies[members, part]
                # Taking the mean out first keeps a bright monopole's rounding out of other modes.
                modes = torch.fft.rfft2(sky.sub_(sky.mean((2, 3), keepdim=True)))
                pairs = torch.view_as_real(modes).mul_(response[part])
                if white is not None:
                    pairs.addcmul_(torch.view_as_real(white[members, part]), amplitude[part])
                sky.copy_(torch.fft.irfft2(modes, (x, y), norm="forward"))
        return cube.with_brightness(fourier.from_channels(images), filtered_by=self)

    def coverage(self, geometry: Geometry) -> Tensor:
        """(x, y, channels) in FFT order: the baselines in each uv cell, counting both ±u."""
        return _by_slice(_maps(self, _grid(geometry)).baselines, geometry)

    def noise_power(self, geometry: Geometry) -> Tensor:
        """(x, y, channels) in FFT order: P_N in mK² Mpc³ after weighting; 0 in dropped cells."""
        return _by_slice(_maps(self, _grid(geometry)).noise_power, geometry)

    def beam(self, geometry: Geometry) -> Tensor:
        """(x, y, channels): the image of a 1 mK pixel at (x // 2, y // 2)."""
        image = torch.fft.ifft2(_maps(self, _grid(geometry)).response).real
        return _by_slice(torch.fft.fftshift(image, (1, 2)), geometry)

    def kept_modes(self, geometry: Geometry) -> Tensor:
        """The uv cells that are measured in every channel."""
        return (_maps(self, _grid(geometry)).response > 0).all(0)[..., None]

    def describe(self) -> dict[str, Any]:
        """The settings, with a digest of the antennas and SEFD in place of files' paths."""
        array, settings = self._tracks.array, super().describe()
        settings["array"] = Path(self.array).name
        settings["sefd"] = self.sefd.name if isinstance(self.sefd, Path) else self.sefd
        return settings | {"digest": array.digest}


@dataclass(frozen=True)
class _Maps:
    """(channels, x, y), with a single channel for a coeval box."""

    baselines: Tensor
    response: Tensor
    noise_power: Tensor


def _grid(geometry: Geometry) -> Geometry:
    """The part of a geometry that the maps depend on."""
    channels = slice(None) if geometry.is_light_cone else slice(1)
    return geometry.unfiltered().section(channels)


def _by_slice(maps: Tensor, geometry: Geometry) -> Tensor:
    return maps.movedim(0, -1).expand(geometry.shape).clone()


def _crossing_hours(array: layouts.Array, frequencies_mhz: Any) -> np.ndarray:
    """How long a point on the sky takes to drift across the primary beam."""
    fwhm = layouts.BEAM_FWHM * layouts.wavelength_m(frequencies_mhz) / array.aperture_m
    return fwhm * 12 / np.pi / math.cos(math.radians(array.latitude_deg))


@lru_cache(maxsize=2)
def _maps(telescope: Telescope, grid: Geometry) -> _Maps:
    array, z = telescope._tracks.array, np.array(grid.redshifts)
    frequencies, distance = frequency_mhz(z), distance_mpc(grid.cosmology, z)
    wavelength = layouts.wavelength_m(frequencies)
    cell_u = distance[:, None] / (np.array(grid.shape[:2]) * grid.cell_mpc)
    cell_m = cell_u * wavelength[:, None]
    seconds = np.full_like(z, 3600 * telescope.hours)
    if array.drifts:
        night = min(telescope.hours, telescope.hours_per_night)
        seconds *= np.minimum(1, _crossing_hours(array, frequencies) / night)
    mk_sr = 1e3 * wavelength**2 * array.sefd_jy(frequencies) / (2 * layouts.BOLTZMANN_JY_M2_PER_K)
    mpc_per_hz = (1 + z) / hubble_per_mpc(grid.cosmology, z) / (frequencies * 1e6)
    one_baseline = distance**2 * mpc_per_hz * mk_sr**2 * cell_u.prod(1) / (POLARISATIONS * seconds)

    def by_channel(values: np.ndarray) -> Tensor:
        return torch.from_numpy(values)[:, None, None]

    baselines, peak = telescope._tracks.baselines_per_cell(grid.shape[:2], cell_m)
    kept = baselines > by_channel(telescope.min_coverage * peak * cell_m.prod(1))
    kept[:, 0, 0] = False
    if not kept.flatten(1).any(1).all():
        raise InputError(
            f"'{telescope.array}' measures no mode of this box, whose uv cells are "
            f"{cell_m.min():.0f} m wide; use a larger box, or loosen the baseline and coverage cuts"
        )
    response = kept.double()
    if telescope.weighting == "natural":
        response *= baselines
        response /= response.amax((1, 2), keepdim=True)
    if telescope.smoothing_arcmin:
        sigma_mpc = (
            math.radians(telescope.smoothing_arcmin / 60) * distance / math.sqrt(8 * math.log(2))
        )
        response *= (
            -0.5 * (fourier.cylindrical(grid)[0][..., 0] * by_channel(sigma_mpc)) ** 2
        ).exp()
    noise_power = (by_channel(one_baseline) * response**2 / baselines).where(kept, 0)
    return _Maps(baselines.float(), response.float(), noise_power.float())


@lru_cache(maxsize=4)
def _on_device(
    telescope: Telescope, grid: Geometry, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The response and the noise's amplitude, for the parts of unnormalised `rfft2` modes."""
    maps, (x, y, _) = _maps(telescope, grid), grid.shape
    amplitude = (maps.noise_power / (2 * x * y * grid.cell_mpc**3)).sqrt()
    first, second = (
        values[..., : y // 2 + 1, None].to(device, dtype).repeat(1, 1, 1, 2)
        for values in (maps.response / (x * y), amplitude)
    )
    return first, second
