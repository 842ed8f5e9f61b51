"""Solid harmonic wavelet scattering in three dimensions (Eickenberg et al. 2018).

A wide wavelet is zero, to rounding, beyond a few k σ, so only the modes within that are
transformed. Every mean is still taken over the full grid.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from eorml import fourier
from eorml.geometry import Geometry
from eorml.plumbing.arrays import slabs, zeros
from eorml.plumbing.errors import InputError
from eorml.plumbing.record import Sizes
from eorml.protocols import Bins
from eorml.summaries import blocks
from eorml.summaries.base import Statistic, at_most


class WaveletScattering(Statistic):
    """Means of U[σ₁, l] T and of U[σ₂, l] U[σ₁, l] T with σ₂ > σ₁, each raised to `power`.

    U[σ, l] T = √(Σ_m |T ∗ ψ|²), where ψ(k) = (−i k σ)^l exp(−k²σ²/2) C_lm(k̂) and Σ_m C_lm² = 1.
    Each U first removes the mean. Values are in mK to the `power`.
    Bins: `degree` l, `scale_mpc` σ₁, and `second_scale_mpc` σ₂, which is 0 at first order.
    """

    kind: ClassVar[str] = "wavelets"
    scales_mpc: Annotated[Sizes, at_most(32)]
    """The widths σ of the wavelets; at most 32."""
    max_degree: Annotated[int, Field(ge=0, le=6)] = 2
    """The highest l."""
    power: Annotated[float, Field(gt=0, le=8)] = 1.0
    """The exponent q; at most 8."""
    second_order: bool = True
    """False leaves out the pairs of scales."""

    def _copies(self) -> int:
        return 4

    def _measure(self, geometry: Geometry, *fields: Tensor) -> tuple[Tensor, Bins]:
        brightness, scales = fields[0], sorted(set(self.scales_mpc))
        side = min(geometry.shape) * geometry.cell_mpc
        if scales[0] < geometry.cell_mpc / 2 or scales[-1] > side / 2:
            raise InputError(
                f"scales_mpc must lie between half a cell and half the section, "
                f"{geometry.cell_mpc / 2:g} to {side / 2:g} Mpc"
            )
        grid = (geometry.shape, geometry.cell_mpc, brightness.device, brightness.dtype)
        spectrum = _fluctuations(brightness, _wavelet(scales[0], self.max_degree, *grid).reach)
        first = zeros(brightness.shape, brightness.device, brightness.dtype, fill=False)
        values, paths = [], []
        for degree in range(self.max_degree + 1):
            for index, sigma in enumerate(scales):
                wider = scales[index + 1 :] if self.second_order else []
                wavelet, *seconds = (_wavelet(scale, degree, *grid) for scale in (sigma, *wider))
                values.append(wavelet.mean(spectrum, self.power, into=first if wider else None))
                if wider:
                    modes = _fluctuations(first, seconds[0].reach)
                    values += [second.mean(modes, self.power) for second in seconds]
                paths += [(degree, sigma, second) for second in (0.0, *wider)]
        degrees, firsts, seconds_mpc = torch.tensor(paths, dtype=torch.float64).T
        bins = {"degree": degrees.long(), "scale_mpc": firsts, "second_scale_mpc": seconds_mpc}
        return torch.stack(values, -1), bins


def _fluctuations(fields: Tensor, reach: blocks.Triple) -> Tensor:
    """Modes without the mean. With it, the second order of l = 0 would repeat the first."""
    modes = blocks.analyse(fields, reach)
    modes[:, 0, 0, 0] = 0
    return modes


@dataclass(frozen=True)
class _Wavelet:
    """The 2l + 1 real harmonics of one σ and l, with x as their polar axis.

    Those of m and −m differ only by a factor in ky and kz, so they share a transform along x.
    """

    shape: blocks.Triple
    reach: blocks.Triple
    polar: list[Tensor]
    """A factor for each m ≥ 0."""
    around: list[list[Tensor]]
    """One (ky, kz) factor for m = 0, and two for each other m."""

    def mean(self, modes: Tensor, power: float, into: Tensor | None = None) -> Tensor:
        """(batch,) the mean of U to this power. U itself is written `into` a tensor, if given."""
        (x, y, z), block = self.shape, blocks.crop(modes, self.reach)
        planes = [blocks.spread_x(block, x, factor) for factor in self.polar]
        sums = []
        for slab in slabs(x, y * z, modes.device):
            parts = (
                blocks.spread_planes(plane[:, slab] * factor, y, z)
                for plane, factors in zip(planes, self.around, strict=True)
                for factor in factors
            )
            modulus = next(parts).square_()
            for part in parts:
                modulus.addcmul_(part, part)
            modulus.sqrt_()
            if into is not None:
                into[:, slab] = modulus
            sums.append((modulus if power == 1 else modulus**power).flatten(1).sum(1))
        return torch.stack(sums, 1).double().sum(1) / (x * y * z)


@lru_cache(maxsize=64)
def _wavelet(
    sigma: float,
    degree: int,
    shape: blocks.Triple,
    cell_mpc: float,
    device: torch.device,
    dtype: torch.dtype,
) -> _Wavelet:
    # The k σ at which (k σ)^l exp(−k²σ²/2) has fallen to ten rounding errors.
    edge = math.sqrt(-2 * math.log(10 * torch.finfo(dtype).eps) + degree * math.log(50))
    reach, axes = [], []
    for size, needed in zip(shape, blocks.reach_below(shape, cell_mpc, edge / sigma), strict=True):
        reach.append(blocks.worth_cropping(needed, size // 2))
        numbers = fourier.mode_numbers(min(2 * reach[-1] + 1, size)).double()
        k_sigma = numbers * (2 * math.pi * sigma / (size * cell_mpc))
        # This also leaves out the Nyquist modes, which have no direction.
        axes.append(torch.stack([k_sigma, (-0.5 * k_sigma**2).exp() * (numbers.abs() <= needed)]))
    (x, along_x), (y, along_y) = axes[0][..., None, None], axes[1][..., None]
    z, along_z = axes[2][:, : reach[2] + 1]
    across = y**2 + z**2
    envelope = along_y * along_z * (across < edge**2) * (-1j) ** degree / math.prod(shape)
    polar, around = [], []
    for m in range(degree + 1):
        # k^(l − m) times the m-th derivative of the Legendre polynomial at kx / k.
        legendre = sum(
            (-1) ** j
            * math.comb(degree, j)
            * math.comb(2 * degree - 2 * j, degree)
            * math.perm(degree - 2 * j, m)
            * x ** (degree - 2 * j - m)
            * ((x**2 + across) ** j if j else 1)
            for j in range((degree - m) // 2 + 1)
        )
        norm = math.sqrt((2 if m else 1) / math.perm(degree + m, 2 * m)) / 2**degree
        polar.append((norm * along_x * legendre).to(device, dtype))
        turn = math.prod([y + 1j * z] * m, start=torch.ones_like(envelope))
        parts = (turn.real, turn.imag) if m else (turn.real,)
        around.append([(envelope * part).to(device, dtype.to_complex()) for part in parts])
    return _Wavelet(shape, (reach[0], reach[1], reach[2]), polar, around)
