"""Fourier transforms of only the modes that a summary uses, in slabs that stay in a CPU's cache.

A block is `rfftn` of (batch, x, y, slices) fields without the modes beyond its reach, which is the
highest mode number along each axis. Neither direction is normalised.
"""

import math
from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from eorml import fourier
from eorml.geometry import Geometry
from eorml.plumbing.arrays import slabs, zeros

Triple = tuple[int, int, int]

# For this many modes or fewer, a CPU multiplies by the transform's matrix faster than it runs an
# FFT: several times faster for the prime lengths that sections of a lightcone often have.
FEW_MODES = 48


def reach_below(shape: Triple, cell_mpc: float, k_max: float) -> Triple:
    """The reach of the modes with |k| ≤ `k_max`, leaving out an even grid's Nyquist modes."""
    x, y, z = (int(min(k_max * size * cell_mpc / (2 * math.pi), (size - 1) // 2)) for size in shape)
    return x, y, z


def reach_where(used: Tensor) -> Triple:
    """A reach that holds the modes marked in a mask over a whole spectrum."""
    reach = []
    for axis in range(3):
        along = used.view(torch.uint8).amax([other for other in range(3) if other != axis])
        numbers = torch.arange(len(along)) if axis == 2 else fourier.mode_numbers(len(along))
        reach.append(worth_cropping(int((numbers.abs() * along).max()), int(numbers.max())))
    return reach[0], reach[1], reach[2]


def worth_cropping(reach: int, whole: int) -> int:
    """The whole axis if little of it would go, since cropping and padding cost a copy each."""
    return whole if 2 * whole > FEW_MODES and reach > 0.7 * whole else reach


def reach_of(block: Tensor) -> Triple:
    return block.shape[-3] // 2, block.shape[-2] // 2, block.shape[-1] - 1


def crop(block: Tensor, reach: Triple) -> Tensor:
    """The part of a block, or of a whole spectrum, within a smaller reach."""
    return _cropped(_cropped(block[..., : reach[2] + 1], -3, reach[0]), -2, reach[1])


def analyse(fields: Tensor, reach: Triple) -> Tensor:
    """The block of real fields."""
    whole = fields.shape[1] // 2
    if fields.device.type != "cpu" or (reach[0] == whole and 2 * whole > FEW_MODES):
        return crop(torch.fft.rfftn(fields, dim=fourier.SPACE), reach)
    planes = _in_slabs(
        fields, -3, lambda at: _forward(_forward_real(fields[:, at], reach[2]), -2, reach[1])
    )
    return _in_slabs(planes, -2, lambda at: _forward(planes[:, :, at], -3, reach[0]))


def spread_x(block: Tensor, size: int, weight: Tensor) -> Tensor:
    """`block` × `weight`, transformed along x to `size` planes of modes."""
    weight = weight.expand(block.shape[1:])
    return _in_slabs(block, -2, lambda at: _inverse(block[:, :, at] * weight[:, at], -3, size))


def spread_planes(planes: Tensor, y: int, z: int) -> Tensor:
    """Real fields from a slab of the planes that `spread_x` gives."""
    if planes.shape[-2] == y > FEW_MODES:
        return torch.fft.irfft2(planes, (y, z), norm="forward")
    lines = _inverse(planes, -2, y)
    if not _is_few(lines.shape[-1], lines):
        return torch.fft.irfft(lines, z, norm="forward")
    matrix = _real_matrix(z, lines.shape[-1], lines.dtype, inverse=True)
    return torch.view_as_real(lines).flatten(-2) @ matrix


def smoothed(brightness: Tensor, geometry: Geometry, sigma_mpc: float) -> Tensor:
    """Convolved with a 3D Gaussian of this standard deviation."""
    if not sigma_mpc:
        return brightness
    kernel = _gaussian(geometry, sigma_mpc, brightness.device, brightness.dtype)
    # Without one voxel's value a uniform cube is zero, and so stays uniform through the rounding.
    offset = brightness[:, :1, :1, :1]
    modes = analyse(brightness - offset, reach_of(kernel))
    x, y, z = geometry.shape
    return spread_planes(spread_x(modes, x, kernel), y, z) + offset


@lru_cache(maxsize=32)
def _gaussian(geometry: Geometry, sigma: float, device: torch.device, dtype: torch.dtype) -> Tensor:
    exponent, least = -0.5 * (fourier.magnitude(geometry) * sigma) ** 2, -30
    reach = reach_where(exponent > least)
    kernel = crop(exponent.exp().where(exponent > least, 0), reach)
    return (kernel / geometry.voxels).to(device, dtype)


def _in_slabs(source: Tensor, axis: int, transform: Callable[[slice], Tensor]) -> Tensor:
    """`transform` of each slab of `source` along an axis, joined. The batch decides no cut."""
    count = source.shape[axis]
    cuts = slabs(count, source[0].numel() * source.element_size() // (4 * count), source.device)
    first = transform(cuts[0])
    if len(cuts) == 1:
        return first
    shape = list(first.shape)
    shape[axis] = count
    joined = zeros(shape, first.device, first.dtype, fill=False)
    for cut in cuts:
        part = transform(cut) if cut.start else first
        joined.narrow(axis, cut.start, part.shape[axis]).copy_(part)
    return joined


def _cropped(modes: Tensor, axis: int, reach: int) -> Tensor:
    size = modes.shape[axis]
    if 2 * reach + 1 >= size:
        return modes
    ends = [modes.narrow(axis, 0, reach + 1), modes.narrow(axis, size - reach, reach)]
    return torch.cat(ends, axis)


def _forward_real(fields: Tensor, reach: int) -> Tensor:
    if not _is_few(reach + 1, fields):
        return torch.fft.rfft(fields)[..., : reach + 1]
    matrix = _real_matrix(fields.shape[-1], reach + 1, fields.dtype.to_complex(), inverse=False)
    return torch.view_as_complex((fields @ matrix).unflatten(-1, (-1, 2)))


def _forward(values: Tensor, axis: int, reach: int) -> Tensor:
    size = values.shape[axis]
    if not _is_few(modes := min(2 * reach + 1, size), values):
        return _cropped(torch.fft.fft(values, dim=axis), axis, reach)
    return _multiplied(_matrix(size, modes, values.dtype, inverse=False), values, axis)


def _inverse(block: Tensor, axis: int, size: int) -> Tensor:
    modes = block.shape[axis]
    if _is_few(modes, block):
        return _multiplied(_matrix(size, modes, block.dtype, inverse=True), block, axis)
    if modes < size:
        positive, negative = block.split([modes // 2 + 1, modes // 2], axis)
        gap = list(block.shape)
        gap[axis] = size - modes
        block = torch.cat([positive, block.new_zeros(gap), negative], axis)
    return torch.fft.ifft(block, dim=axis, norm="forward")


def _is_few(modes: int, values: Tensor) -> bool:
    return modes <= FEW_MODES and values.device.type == "cpu"


def _multiplied(matrix: Tensor, values: Tensor, axis: int) -> Tensor:
    before, after = values.shape[:axis], values.shape[axis + 1 :]
    columns = values.reshape(-1, values.shape[axis], math.prod(after))
    return torch.bmm(matrix.expand(len(columns), -1, -1), columns).view(*before, -1, *after)


def _waves(numbers: Tensor, size: int) -> Tensor:
    """(modes, size) exp(−ikx)."""
    turns = (numbers[:, None] * torch.arange(size) % size).double() / size
    return torch.exp(-2j * math.pi * turns)


@lru_cache(maxsize=256)
def _matrix(size: int, modes: int, dtype: torch.dtype, *, inverse: bool) -> Tensor:
    numbers = torch.arange(modes)
    waves = _waves(numbers.where(numbers <= modes // 2, numbers - modes), size).to(dtype)
    return waves.mH.resolve_conj().contiguous() if inverse else waves


@lru_cache(maxsize=256)
def _real_matrix(size: int, modes: int, dtype: torch.dtype, *, inverse: bool) -> Tensor:
    """Between real values and the real and imaginary parts of their modes with k ≥ 0."""
    numbers = torch.arange(modes)
    waves = _waves(numbers, size)
    if inverse:
        waves[(numbers > 0) & (2 * numbers < size)] *= 2  # Each also stands for −k.
    parts = torch.view_as_real(waves.T.contiguous().to(dtype)).flatten(1)
    return parts.T.contiguous() if inverse else parts
