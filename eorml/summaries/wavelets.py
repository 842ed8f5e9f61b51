"""Solid harmonic wavelet scattering in three dimensions (Eickenberg et al. 2018)."""

import math
from functools import lru_cache
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from eorml import fourier
from eorml.geometry import Geometry
from eorml.plumbing.errors import InputError
from eorml.plumbing.record import Positive, Sizes
from eorml.protocols import Bins
from eorml.summaries.base import Statistic


class WaveletScattering(Statistic):
    """Means of U[σ₁, l] T and of U[σ₂, l] U[σ₁, l] T with σ₂ > σ₁, each raised to `power`.

    U[σ, l] T = √(Σ_m |T ∗ ψ|²), where ψ(k) = (−i k σ)^l exp(−k²σ²/2) C_lm(k̂) and Σ_m C_lm² = 1.
    Each U first removes the mean. Values are in mK to the `power`.
    Bins: `degree` l, `scale_mpc` σ₁, and `second_scale_mpc` σ₂, which is 0 at first order.
    """

    kind: ClassVar[str] = "wavelets"
    scales_mpc: Sizes
    """The widths σ of the wavelets."""
    max_degree: Annotated[int, Field(ge=0, le=6)] = 2
    """The highest l."""
    power: Positive = 1.0
    """The exponent q."""
    second_order: bool = True
    """False leaves out the pairs of scales."""

    def _measure(self, geometry: Geometry, *fields: Tensor) -> tuple[Tensor, Bins]:
        brightness, scales = fields[0], sorted(set(self.scales_mpc))
        side = min(geometry.shape) * geometry.cell_mpc
        if scales[0] < geometry.cell_mpc / 2 or scales[-1] > side / 2:
            raise InputError(
                f"scales_mpc must lie between half a cell and half the section, "
                f"{geometry.cell_mpc / 2:g} to {side / 2:g} Mpc"
            )
        grid = (geometry.shape, geometry.cell_mpc, brightness.device, brightness.dtype)
        spectrum = _fluctuations(brightness)

        def modulus(modes: Tensor, sigma: float, degree: int) -> Tensor:
            smooth = modes * _envelope(sigma, *grid) * (-1j * sigma) ** degree
            total = torch.zeros_like(brightness)
            for harmonic in _solid_harmonics(degree, *grid):
                part = torch.fft.irfftn(smooth * harmonic, geometry.shape, dim=fourier.SPACE)
                total.addcmul_(part, part)
            return total.sqrt_()

        values, paths = [], []
        for degree in range(self.max_degree + 1):
            for index, sigma in enumerate(scales):
                first = modulus(spectrum, sigma, degree)
                values.append(first.pow(self.power).mean(fourier.SPACE))
                paths.append((degree, sigma, 0.0))
                if self.second_order and (wider := scales[index + 1 :]):
                    modes = _fluctuations(first)
                    values += [
                        modulus(modes, s, degree).pow_(self.power).mean(fourier.SPACE)
                        for s in wider
                    ]
                    paths += [(degree, sigma, second) for second in wider]
        degrees, firsts, seconds = torch.tensor(paths, dtype=torch.float64).T
        bins = {"degree": degrees.long(), "scale_mpc": firsts, "second_scale_mpc": seconds}
        return torch.stack(values, -1), bins


def _fluctuations(fields: Tensor) -> Tensor:
    """Modes without the mean. With it, the second order of l = 0 would repeat the first."""
    modes = torch.fft.rfftn(fields, dim=fourier.SPACE)
    modes[:, 0, 0, 0] = 0
    return modes


def _axes(shape: tuple[int, ...], cell_mpc: float) -> tuple[Tensor, Tensor, Tensor]:
    x, y, z = (fourier.wavenumbers(n, cell_mpc, half=axis == 2) for axis, n in enumerate(shape))
    return x[:, None, None], y[:, None], z


@lru_cache(maxsize=16)
def _envelope(
    sigma: float, shape: tuple[int, ...], cell_mpc: float, device: torch.device, dtype: torch.dtype
) -> Tensor:
    """exp(−k²σ²/2), without the Nyquist modes, which have no direction."""
    x, y, z = (
        (-0.5 * (k * sigma) ** 2).exp() * (k.abs() * cell_mpc < math.pi * (1 - 1e-9))
        for k in _axes(shape, cell_mpc)
    )
    envelope = x * y * z
    return envelope.where(envelope > 1e-14, 0).to(device, dtype)


@lru_cache(maxsize=16)
def _solid_harmonics(
    degree: int, shape: tuple[int, ...], cell_mpc: float, device: torch.device, dtype: torch.dtype
) -> list[Tensor]:
    """The 2l + 1 real polynomials k^l C_lm(k̂). Being real, they need only real transforms."""
    x, y, z = (k.to(device, dtype) for k in _axes(shape, cell_mpc))
    squared, harmonics = x**2 + y**2 + z**2, []
    for m in range(degree + 1):
        # k^(l − m) times the m-th derivative of the Legendre polynomial at k_z / k.
        polar = sum(
            (-1) ** j
            * math.comb(degree, j)
            * math.comb(2 * degree - 2 * j, degree)
            * math.perm(degree - 2 * j, m)
            * squared**j
            * z ** (degree - 2 * j - m)
            for j in range((degree - m) // 2 + 1)
        )
        norm = math.sqrt((2 if m else 1) / math.perm(degree + m, 2 * m)) / 2**degree
        around = math.prod([x + 1j * y] * m, start=torch.ones_like(x + 1j * y)) * norm
        harmonics += [polar * around.real, polar * around.imag][: 2 if m else 1]
    return harmonics
