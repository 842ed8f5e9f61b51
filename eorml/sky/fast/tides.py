"""The tidal tensor on the particle grid, which drives the second-order displacement.

This is most of the cost of new initial conditions. It works on a few planes at a time, so that
they stay in a CPU's cache and only three copies of the grid are held.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from eorml import fourier
from eorml.plumbing.arrays import slabs, zeros
from eorml.sky.fast import fused
from eorml.sky.fast.fused import HALF

POWERS_OF_KX = (2, 0, 0, 1, 1, 0)  # In φ_xx, φ_yy, φ_zz, φ_xy, φ_xz and φ_yz.


def density_and_second_order_source(potential: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """The trace of φ_ij, and the transform of Σ_{i<j} (φ_ii φ_jj − φ_ij²).

    `potential` is a batch in the layout of `rfftn`, and is overwritten.
    """
    size, half = len(k), potential.shape[-1]
    ky, kz = torch.meshgrid(k, k[:half], indexing="ij")
    factors = torch.stack([torch.ones_like(ky), ky * ky, kz * kz, ky, kz, ky * kz])
    parts = slabs(size, len(potential) * size * half, k.device)
    # The six components hold only three powers of k_x, so three transforms along x serve all.
    shape, pairs_of_kx = potential.shape, k.repeat_interleave(2)
    powers = [potential] + [zeros(shape, k.device, potential.dtype, fill=False) for _ in range(2)]
    for y in parts:
        rows = potential[:, :, y].movedim(1, -1).clone(memory_format=torch.contiguous_format)
        for power, transform in enumerate(powers):
            if power:
                torch.view_as_real(rows).flatten(-2).mul_(pairs_of_kx)
            transform[:, :, y] = torch.fft.ifft(rows, norm="forward").movedim(-1, 1)
    # Each slab's results take the place of its inputs.
    density = torch.view_as_real(powers[1]).flatten(-2)[..., :size]
    in_planes = _in_planes_by_pairs if k.is_cpu else _in_planes
    for x in parts:
        density[:, x], source = in_planes([powers[n][:, x] for n in POWERS_OF_KX], factors)
        potential[:, x] = torch.fft.rfft2(source, norm="forward")
    for y in parts:
        potential[:, :, y] = torch.fft.fft(potential[:, :, y], dim=1, norm="forward")
    return density, potential


@fused.formula
def _invariants(xx: Any, yy: Any, zz: Any, xy: Any, xz: Any, yz: Any) -> tuple[Any, Any]:
    across = xx + yy
    return across + zz, xx * yy + across * zz - (xy * xy + xz * xz + yz * yz)


def _in_planes(spectra: list[Tensor], factors: Tensor) -> tuple[Tensor, Tensor]:
    """The `_invariants`, from each component's transform in y and z and its factor."""
    size, half = factors.shape[1:]
    fields = []
    for spectrum, factor in zip(spectra, factors, strict=True):
        modes = spectrum * factor
        # Odd factors break the symmetry of the Nyquist modes, and cuFFT requires it.
        edges = modes[..., :: size - half + 1]
        edges.copy_((edges + fourier.mirrored(edges, (-2,)).conj()) / 2)
        fields.append(torch.fft.irfft2(modes, (size, size), norm="forward"))
    return _invariants(*fields)


def _in_planes_by_pairs(spectra: list[Tensor], factors: Tensor) -> tuple[Tensor, Tensor]:
    """The same on a CPU, where one complex transform is much quicker than two real ones."""
    boxes, planes, size = spectra[0].shape[:3]
    pair, fields = torch.empty(boxes * planes, size, size, dtype=torch.complex64), []
    arrays = [spectrum.flatten(0, 1).numpy() for spectrum in spectra]
    for first in (0, 2, 4):
        _pair(pair.numpy(), arrays[first], arrays[first + 1], factors[first : first + 2].numpy())
        fields.append(torch.fft.ifft2(pair, norm="forward").flatten().numpy())
    trace, source = results = torch.empty(2, boxes, planes, size, size)
    _invariants_loop(results.view(2, -1).numpy(), *fields)
    return trace, source


@fused.loop
def _pair(pair: np.ndarray, first: np.ndarray, second: np.ndarray, factors: np.ndarray) -> None:
    """The whole transform of f + i g, from the halved transforms of real f and g."""
    size, half = first.shape[1:]
    for x, y in np.ndindex(len(pair), size):
        f, g, to_f, to_g = first[x, y], second[x, y], factors[0, y], factors[1, y]
        own, mirror = pair[x, y], pair[x, -y]
        for z in range(half):
            a, b = fused.scaled(f[z], to_f[z]), fused.scaled(g[z], to_g[z])
            own[z] = complex(a.real - b.imag, a.imag + b.real)
        for z in range(1, size - half + 1):
            a, b = fused.scaled(f[z], to_f[z]), fused.scaled(g[z], to_g[z])
            mirror[np.uint64(size - z)] = complex(a.real + b.imag, b.real - a.imag)
    # These columns are their own mirror images, and each mode is the mean of the two.
    for z in range(0, half, size - half + 1):
        for x, y in np.ndindex(len(pair), size):
            a = fused.scaled(first[x, -y, z], factors[0, -y, z])
            b = fused.scaled(second[x, -y, z], factors[1, -y, z])
            pair[x, y, z] = (pair[x, y, z] + complex(a.real + b.imag, b.real - a.imag)) * HALF


@fused.loop
def _invariants_loop(results: np.ndarray, a: np.ndarray, b: np.ndarray, c: np.ndarray) -> None:
    trace, source = results[0], results[1]
    for i in range(len(a)):
        trace[i], source[i] = _invariants(
            a[i].real, a[i].imag, b[i].real, b[i].imag, c[i].real, c[i].imag
        )
