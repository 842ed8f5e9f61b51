"""Sharp-k smoothing of periodic boxes at many radii."""

import math
from collections.abc import Iterable, Iterator
from functools import lru_cache

import torch
from torch import Tensor

from eorml import fourier

SHARP_K = (9 * math.pi / 2) ** (1 / 3)  # k R of the sharp-k filter with a top hat's volume.
MOST_WAVES = 104  # Along an axis. Beyond this an FFT beats summing them.


def sharp_k(boxes: Tensor, box_mpc: float, radii_mpc: Iterable[float]) -> Iterator[Tensor]:
    """Cubic boxes, of shape (batch, x, y, z), smoothed at each radius in turn.

    A wide filter leaves only a few long waves. Summing just those, as three small matrix
    products, is many times cheaper than an inverse FFT of the whole grid.
    """
    cells = boxes.shape[-1]
    waves = _waves(cells, boxes.device)
    amplitudes, spectrum = _along_each_axis(waves, boxes), None
    for radius in radii_mpc:
        cut = SHARP_K / radius * box_mpc / (2 * math.pi)
        count = min(2 * int(cut) + 1, cells)
        if count <= len(waves):
            kept = amplitudes[:, :count, :count, :count] * _waves_within(cut, count, boxes.device)
            yield _along_each_axis(waves[:count].T, kept)
        else:
            if spectrum is None:
                spectrum = torch.fft.rfftn(boxes, dim=fourier.SPACE, norm="forward")
            kept = spectrum.where(_squared_modes(cells, boxes.device) <= int(cut**2), 0)
            yield torch.fft.irfftn(kept, boxes.shape[1:], fourier.SPACE, "forward")


@lru_cache(maxsize=4)
def _waves(cells: int, device: torch.device) -> Tensor:
    """The longest of the orthonormal rows 1, cos x, sin x, cos 2x, ..."""
    _, waves = fourier.real_waves(cells)
    return waves[:MOST_WAVES].to(device, torch.float32)


@lru_cache(maxsize=64)
def _waves_within(cut: float, count: int, device: torch.device) -> Tensor:
    """1 for each product of three `_waves` that has at most `cut` periods in the box, else 0."""
    squared = ((torch.arange(count, device=device) + 1) // 2).square()
    return (squared[:, None, None] + squared[:, None] + squared <= int(cut**2)).float()


@lru_cache(maxsize=1)
def _squared_modes(cells: int, device: torch.device) -> Tensor:
    """The squared number of periods in the box of each `rfftn` mode."""
    squared = fourier.mode_numbers(cells).square().to(device, torch.int32)
    return squared[:, None, None] + squared[:, None] + squared[: cells // 2 + 1]


def _along_each_axis(matrix: Tensor, boxes: Tensor) -> Tensor:
    """Apply one (out, in) matrix along the three axes of each cubic box."""
    batch, (out, size) = len(boxes), matrix.shape
    boxes = boxes.reshape(-1, size) @ matrix.T
    boxes = torch.bmm(matrix.expand(batch * size, out, size), boxes.view(-1, size, out))
    boxes = torch.bmm(matrix.expand(batch, out, size), boxes.view(batch, size, -1))
    return boxes.view(batch, out, out, out)
