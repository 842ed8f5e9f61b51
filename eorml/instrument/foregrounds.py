"""What imperfect foreground removal leaves behind."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from eorml import fourier
from eorml.cosmology import frequency_mhz
from eorml.cube import Cube, require_cube
from eorml.geometry import Geometry
from eorml.instrument.wedge import Wedge
from eorml.plumbing import seeds
from eorml.plumbing.errors import InputError
from eorml.plumbing.record import Positive, Record
from eorml.protocols import Step

STREAM = "foregrounds"


class Foregrounds(Record, Step):
    """Adds Gaussian residuals with smooth spectra, a chosen share of which lie past the wedge.

    Put it before the telescope and the wedge, to see what an imperfect cut does to a result.
    """

    rms_mk: Positive
    """The expected rms of all the residuals, at the cube's central frequency."""
    leakage: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of their variance outside the wedge."""
    leak_k: Positive = 0.1
    """In 1/Mpc: past the wedge, power falls by e for each `leak_k` in k∥."""
    angle_deg: Annotated[float, Field(ge=0, lt=90)] | None = None
    """The wedge that they fill; by default the horizon's at the cube's lowest redshift."""
    angular_index: float = -2.4
    """Power goes as k⊥ to this power."""
    spectral_index: float = -2.55
    """Brightness goes as frequency to this power."""

    def __call__(self, cube: Cube, *, seed: int) -> Cube:
        sky = require_cube(cube, "a step's input").brightness_mk
        source = seeds.generator(seed, STREAM)
        return self._added(cube, fourier.white_spectrum(sky.shape, 3, source, sky.device))

    def batch(self, cubes: Cube, seeds: Sequence[int]) -> Cube:
        shape, device = cubes.geometry.shape, cubes.brightness_mk.device
        return self._added(cubes, fourier.white_spectra(shape, 3, seeds, STREAM, device))

    def _added(self, cube: Cube, white: Tensor) -> Cube:
        sky, grid = cube.brightness_mk, cube.geometry.unfiltered()
        amplitude, spectrum = _shape(self, grid, sky.device, sky.dtype)
        residuals = torch.fft.irfftn(
            white * amplitude, grid.shape, dim=fourier.SPACE, norm="forward"
        )
        return cube.with_brightness(sky + residuals * spectrum)


@lru_cache(maxsize=4)
def _shape(
    step: Foregrounds, grid: Geometry, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Each mode's amplitude, and each channel's brightness relative to the central one."""
    wedge = Wedge(angle_deg=step.angle_deg)
    k_perp, k_par = fourier.cylindrical(grid)
    edge = wedge.edge(k_perp, float(wedge.slope(grid.redshifts[0], grid.cosmology)))
    angular = k_perp.pow(step.angular_index).where(k_perp > 0, 0)
    # Sources far from the zenith, which reach the wedge's edge, are dimmed by the primary beam.
    inside = (-2 * (k_par / edge.clamp(min=1e-30)) ** 2).exp().where(k_par <= edge, 0)
    outside = ((edge - k_par) / step.leak_k).exp().where(k_par > edge, 0)
    variance = torch.zeros_like(inside)
    for share, profile in ((1 - step.leakage, inside), (step.leakage, outside)):
        if share:
            if not (total := (angular * profile * fourier.multiplicity(grid.shape[2])).sum()):
                raise InputError("no mode of this box lies past the wedge; set leakage to 0")
            variance += share * angular * profile / total
    relative = frequency_mhz(grid.redshifts) / frequency_mhz(grid.redshift)
    spectrum = torch.from_numpy(relative**step.spectral_index)
    return (step.rms_mk * (variance / 2).sqrt()).to(device, dtype), spectrum.to(device, dtype)
