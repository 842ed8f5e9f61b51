"""Power spectra: spherical, cylindrical, and the normalised cross-power of two cubes."""

import math
from dataclasses import replace
from typing import ClassVar, Literal

from torch import Tensor

from eorml import fourier
from eorml.cube import Cube
from eorml.geometry import Geometry
from eorml.plumbing.errors import InputError
from eorml.protocols import Bins, Measurement
from eorml.summaries import blocks
from eorml.summaries.base import BinEdges, Statistic, ratio
from eorml.summaries.binning import TAPERS, binning


class _Spectrum(Statistic):
    taper: Literal["hann", "blackman"] | None = None
    """Either "hann" or "blackman", along the line of sight. It keeps the power of white noise."""

    def _modes(self, brightness: Tensor, reach: blocks.Triple) -> Tensor:
        if self.taper:
            window = TAPERS[self.taper](
                brightness.shape[-1], dtype=brightness.dtype, device=brightness.device
            )
            mean = brightness.mean(fourier.SPACE, keepdim=True)
            brightness = (brightness - mean) * (window / window.square().mean().sqrt())
        return blocks.analyse(brightness, reach)

    def _power(
        self, geometry: Geometry, brightness: Tensor, *edges: tuple[float, ...]
    ) -> tuple[Tensor, Bins]:
        plan = binning(geometry, edges, self.taper, brightness.device)
        modes = self._modes(brightness, plan.reach)
        return plan.cross(modes, modes) * (geometry.cell_mpc**3 / geometry.voxels), plan.bins


class PowerSpectrum1D(_Spectrum):
    """Δ²(k) = k³ P(k) / 2π² in mK², where P and k are means over the modes of a bin.

    Bins: `k` in 1/Mpc, and `modes`, which counts k and −k apart. An empty bin is an error.

    >>> import torch
    >>> cube = Cube(torch.randn(16, 16, 16), cell_mpc=2.0, redshifts=8.0)
    >>> PowerSpectrum1D(k_edges=[0.1, 0.3, 1.0])(cube).modes.tolist()
    [18, 496]
    """

    kind: ClassVar[str] = "power-1d"
    k_edges: BinEdges
    """In 1/Mpc."""
    dimensionless: bool = True
    """False gives P(k) in mK² Mpc³."""

    def _measure(self, geometry: Geometry, *fields: Tensor) -> tuple[Tensor, Bins]:
        power, bins = self._power(geometry, fields[0], self.k_edges)
        if self.dimensionless:
            power = power * (bins["k"] ** 3 / (2 * math.pi**2)).to(power.device)
        return power, bins


class PowerSpectrum2D(_Spectrum):
    """P(k⊥, |k∥|) in mK² Mpc³, k∥ varying fastest. Bins without modes are left out.

    Bins: the mean `k_perp` and `k_par`, `modes`, and the indices `k_perp_bin` and `k_par_bin`.
    """

    kind: ClassVar[str] = "power-2d"
    k_perp_edges: BinEdges
    """In 1/Mpc."""
    k_par_edges: BinEdges
    """In 1/Mpc."""

    def _measure(self, geometry: Geometry, *fields: Tensor) -> tuple[Tensor, Bins]:
        return self._power(geometry, fields[0], self.k_perp_edges, self.k_par_edges)


class CrossPower(_Spectrum):
    """r(k) = P_ab / √(P_aa P_bb), over the modes that both cubes keep.

    Given one cube, as in a recipe, it correlates it with its own squared fluctuations, which
    measures skewness by scale.
    """

    kind: ClassVar[str] = "cross-power"
    k_edges: BinEdges
    """In 1/Mpc."""

    def __call__(self, cube: Cube, other: Cube | None = None) -> Measurement:
        if other is None:
            return self._over_sections(cube)
        grids = [(c.brightness_mk.shape, c.cell_mpc) for c in (cube, other)]
        if grids[0] != grids[1] or abs(cube.redshifts - other.redshifts).max() > 1e-3:
            raise InputError(f"{cube} and {other} are on different grids; give them the same one")
        both = replace(cube.geometry, filters=cube.filters + other.filters)
        return self._over_sections(Cube.on(both, cube.brightness_mk), other)

    def _measure(self, geometry: Geometry, *fields: Tensor) -> tuple[Tensor, Bins]:
        first = fields[0]
        if len(fields) == 1:
            fields = (first, (first - first.mean(fourier.SPACE, keepdim=True)).square())
        plan = binning(geometry, (self.k_edges,), self.taper, first.device)
        a, b = (self._modes(field, plan.reach) for field in fields)
        return ratio(plan.cross(a, b), (plan.cross(a, a) * plan.cross(b, b)).sqrt()), plan.bins
