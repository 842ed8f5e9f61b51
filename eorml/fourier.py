"""Wavenumbers, mode counting and white noise, in the layout of `torch.fft.rfftn`."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from eorml.geometry import Geometry
from eorml.plumbing import seeds
from eorml.plumbing.arrays import transposed

SPACE = (-3, -2, -1)


def mode_numbers(size: int, *, half: bool = False) -> Tensor:
    """Waves per box of each mode along an axis. The Nyquist mode counts as positive."""
    numbers = torch.arange(size // 2 + 1 if half else size)
    return torch.where(numbers > size // 2, numbers - size, numbers)


def wavenumbers(size: int, cell_mpc: float, *, half: bool = False) -> Tensor:
    """k in 1/Mpc along an axis, in double precision."""
    return mode_numbers(size, half=half).double() * (2 * math.pi / (size * cell_mpc))


def real_waves(size: int) -> tuple[Tensor, Tensor]:
    """The orthonormal rows 1, cos x, sin x, cos 2x, ... over an axis, after their mode numbers."""
    rows = torch.arange(size)
    numbers = (rows + 1) // 2
    phase = 2 * math.pi / size * numbers[:, None] * rows.double()
    waves = torch.where(((rows % 2 == 0) & (rows > 0))[:, None], phase.sin(), phase.cos())
    return numbers, waves / waves.norm(dim=1, keepdim=True)


def cylindrical(geometry: Geometry) -> tuple[Tensor, Tensor]:
    """k⊥ of shape (x, y, 1) and k∥ of shape (slices // 2 + 1,)."""
    x, y, slices = geometry.shape
    kx, ky = wavenumbers(x, geometry.cell_mpc), wavenumbers(y, geometry.cell_mpc)
    return (kx[:, None, None] ** 2 + ky[:, None] ** 2).sqrt(), wavenumbers(
        slices, geometry.cell_mpc, half=True
    )


def magnitude(geometry: Geometry) -> Tensor:
    """|k| of every mode."""
    k_perp, k_par = cylindrical(geometry)
    return (k_perp.square() + k_par.square()).sqrt_()


def multiplicity(size: int) -> Tensor:
    """How many modes of the full transform each mode of a halved axis stands for."""
    numbers = mode_numbers(size, half=True)
    return torch.where((numbers == 0) | (2 * numbers == size), 1.0, 2.0).double()


def as_channels(brightness: Tensor) -> Tensor:
    """(..., x, y, slices) copied to (..., slices, x, y), where sky transforms are fastest."""
    return transposed(brightness.flatten(-3, -2)).unflatten(-1, brightness.shape[-3:-1])


def from_channels(images: Tensor) -> Tensor:
    """The inverse of `as_channels`."""
    return transposed(images.flatten(-2)).unflatten(-2, images.shape[-2:])


def reflected(positions: Tensor, size: int) -> Tensor:
    """Positions beyond either end of an axis, folded back as in a pair of mirrors."""
    return torch.minimum(positions % (2 * size), (-1 - positions) % (2 * size))


def mirrored(modes: Tensor, axes: tuple[int, ...]) -> Tensor:
    """The values at −k."""
    return modes.flip(axes).roll([1] * len(axes), axes)


def white_spectrum(
    shape: Sequence[int], axes: int, source: np.random.Generator, device: torch.device
) -> Tensor:
    """The real transform, over the last `axes` axes, of a white field of this shape.

    Real and imaginary parts have unit variance. Drawing modes directly saves a transform.
    """
    return _hermitian(seeds.normal(_halved(shape), source, device), shape[-1], axes)


def white_spectra(
    shape: Sequence[int], axes: int, each: Sequence[int], stream: str, device: torch.device
) -> Tensor:
    """(seeds, ...): the `white_spectrum` from `seeds.generator(seed, stream)`, for each seed."""
    return _hermitian(seeds.normals(_halved(shape), each, stream, device), shape[-1], axes)


def _halved(shape: Sequence[int]) -> tuple[int, ...]:
    return (*shape[:-1], shape[-1] // 2 + 1, 2)


def _hermitian(parts: Tensor, size: int, axes: int) -> Tensor:
    modes, others = torch.view_as_complex(parts), tuple(range(1 - axes, 0))
    # These planes hold both k and -k, which a real field ties together.
    for plane in {0, 0 if size % 2 else size // 2}:
        drawn = modes[..., plane]
        modes[..., plane] = (drawn + mirrored(drawn, others).conj()) / math.sqrt(2)
    return modes
