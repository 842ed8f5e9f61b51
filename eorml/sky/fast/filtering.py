"""Sharp-k smoothing of periodic boxes at many radii."""

import math
from collections.abc import Iterable, Iterator
from functools import lru_cache

import torch
from torch import Tensor

from eorml import fourier

SHARP_K = (9 * math.pi / 2) ** (1 / 3)  # k R of the sharp-k filter with a top hat's volume.
MOST_WAVES = 56  # Along an axis. Beyond this an FFT beats summing them.


def sharp_k(boxes: Tensor, box_mpc: float, radii_mpc: Iterable[float]) -> Iterator[Tensor]:
    """Cubic boxes, of shape (batch, x, y, z), smoothed at each radius in turn.

    A wide filter leaves only a few long waves. Summing just those, as three small matrix
    products, is many times cheaper than an inverse FFT of the whole grid.
    """
    cells = boxes.shape[-1]
    waves, of_waves, of_modes = _waves(cells, boxes.device)
    amplitudes, spectrum = _along_each_axis(waves, boxes), None
    for radius in radii_mpc:
        cut = SHARP_K / radius * box_mpc / (2 * math.pi)
        count = min(2 * int(cut) + 1, cells)
        if count <= len(waves):
            low = (..., slice(count), slice(count), slice(count))
            yield _along_each_axis(waves[:count].T, amplitudes[low] * _within(cut, of_waves[low]))
        else:
            if spectrum is None:
                spectrum = torch.fft.rfftn(boxes, dim=fourier.SPACE, norm="forward")
            kept = spectrum * _within(cut, of_modes)
            yield torch.fft.irfftn(kept, boxes.shape[1:], fourier.SPACE, "forward")


def _within(cut: float, squared: Tensor) -> Tensor:
    return (math.floor(cut**2) + 1 - squared).clamp_(0, 1)


@lru_cache(maxsize=4)
def _waves(cells: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The longest of the orthonormal rows 1, cos x, sin x, cos 2x, ...

    Then the squared mode number of each of their 3D products, and of each `rfftn` mode.
    """
    row = torch.arange(min(cells, MOST_WAVES))
    number = (row + 1) // 2
    phase = 2 * math.pi / cells * number[:, None] * torch.arange(cells).double()
    waves = torch.where((row[:, None] % 2 == 0) & (row[:, None] > 0), phase.sin(), phase.cos())
    waves /= waves.norm(dim=1, keepdim=True)
    of_waves = number[:, None, None] ** 2 + number[:, None] ** 2 + number**2
    mode = fourier.mode_numbers(cells)
    of_modes = mode[:, None, None] ** 2 + mode[:, None] ** 2 + mode[: cells // 2 + 1] ** 2
    return waves.float().to(device), of_waves.float().to(device), of_modes.float().to(device)


def _along_each_axis(matrix: Tensor, boxes: Tensor) -> Tensor:
    """Apply one (out, in) matrix along the three axes of each cubic box."""
    batch, (out, size) = len(boxes), matrix.shape
    boxes = torch.bmm(matrix.expand(batch, out, size), boxes.reshape(batch, size, -1))
    boxes = torch.bmm(matrix.expand(batch * out, out, size), boxes.view(-1, size, size))
    return (boxes @ matrix.T).view(batch, out, out, out)
