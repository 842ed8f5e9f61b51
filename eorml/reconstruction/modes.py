"""What a network is told: Fourier modes, and how precisely each is known.

Any array, depth, wedge or mask comes down to that precision, 1 / noise variance, which is 0 for an
unmeasured mode. Brightness is in units of `SCALE_MK`, and wavenumbers in radians per cell.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from eorml import fourier

SCALE_MK = 20.0
NOISELESS = 1e9  # The precision that stands for no noise.
MEAN_VARIANCE = 0.25  # Of a sky's mean brightness, before any data.
BEST_IN_A_TILE = 1e3  # Signal-to-noise in power. The rolling wedge is no more exact than this.
UNKNOWN = 1.0  # The error of a neutral fraction that nobody has measured.
Shape = tuple[int, int, int]


class NoisyModes(NamedTuple):
    """A batch of periodic boxes, or of tiles of light cones. A leading axis of 1 serves all."""

    modes: Tensor
    """The `transform` of the faded brightness, freed of any beam."""
    precision: Tensor
    cell_mpc: Tensor
    redshifts: Tensor
    """(batch, slices)"""
    fade: Tensor
    """(batch, slices): 1 in a box. It falls to 0 at a tile's ends, to make the tile periodic."""
    neutral_fraction: Tensor
    """(batch, slices): the Universe's mean, as known from elsewhere."""
    neutral_error: Tensor

    @property
    def shape(self) -> Shape:
        return self.modes.shape[1], self.modes.shape[2], self.fade.shape[1]

    def with_measurement(self, modes: Tensor, precision: Tensor) -> NoisyModes:
        """These data combined with an independent measurement of the same sky."""
        both = self.precision + precision
        combined = self.modes + (modes - self.modes) * (precision / both.clamp(min=1e-30))
        return self._replace(modes=combined, precision=both)


def transform(field: Tensor) -> Tensor:
    return torch.fft.rfftn(field, dim=fourier.SPACE, norm="ortho")


def field_of(modes: Tensor, shape: Shape) -> Tensor:
    return torch.fft.irfftn(modes, shape, fourier.SPACE, "ortho")


def faded(field: Tensor, fade: Tensor) -> Tensor:
    """A batch of fields, drawn towards their means where `fade` is below 1."""
    return field.mean(fourier.SPACE, keepdim=True).lerp(field, fade[:, None, None])


def wavenumbers(shape: Shape, device: torch.device) -> tuple[Tensor, Tensor]:
    """k⊥ of shape (x, y, 1), and k∥."""
    x, y = (2 * math.pi * torch.fft.fftfreq(size, device=device) for size in shape[:2])
    along = 2 * math.pi * torch.fft.rfftfreq(shape[2], device=device)
    return x[:, None, None].hypot(y[:, None]), along


def typical_power(shape: Shape, device: torch.device) -> Tensor:
    """The variance of each mode for a flat Δ² of 15 mK², as in mid-reionisation."""
    across, along = wavenumbers(shape, device)
    return 0.74 / (across.square() + along.square() + 0.05**2) ** 1.5


def amplitude_of(data: NoisyModes) -> Tensor:
    """(batch, 1, 1, 1): how many times brighter than typical the sky is, and at least 1."""
    power = typical_power(data.shape, data.modes.device)
    power[0, 0, 0].zero_()
    signal_to_noise = data.precision * power
    trust = signal_to_noise / (1 + signal_to_noise)
    weight = total(power * trust.square()).clamp(min=1e-20)
    ratio = total(squared(data.modes) * trust.square() - power * trust * (1 - trust)) / weight
    # Noise alone must not raise it, least of all in data too shallow to show any sky.
    error = total((power * trust).square()).sqrt() / weight
    return ((ratio - 3 * error) / (1 + (error / 100).square())).clamp(min=1).sqrt()


def squared(modes: Tensor) -> Tensor:
    return modes.real.square() + modes.imag.square()


def total(values: Tensor) -> Tensor:
    return values.sum(fourier.SPACE, keepdim=True)


def sampler_precision(shape: Shape, device: torch.device) -> Tensor:
    """The shape in k of the precision of the fictitious measurement that draws samples.

    White noise would reveal the scales one after another, which takes twice the steps.
    """
    return typical_power(shape, device).rsqrt()


def tile_margin(slices: int) -> int:
    """The slices at each end of a tile that only give context. The outer half of them fade."""
    return slices * 5 // 32


def tile_fade(slices: int, device: torch.device) -> Tensor:
    position = torch.arange(slices, device=device) + 0.5
    inwards = torch.minimum(position, slices - position) / (tile_margin(slices) / 2)
    return (inwards.clamp(max=1) * (math.pi / 2)).sin().square()


def in_a_tile(precision: Tensor, shape: Shape, window_cells: Tensor) -> Tensor:
    """The precision that is left once a light cone is cut into tiles.

    A wedge that rolls along the cone in windows of this length has a soft edge, and so has the
    tile's own transform. What they take from the modes near the edge counts as noise.
    """
    _, along = wavenumbers(shape, precision.device)
    width = (2 * math.pi * 0.75 / window_cells).clamp(min=math.pi / shape[2])[:, None, None]
    positive, negative = ((along - k) / width for k in (along[:, None], -along[:, None]))
    blur = (-0.5 * positive**2).exp() + (-0.5 * negative**2).exp()
    blur = blur / blur.sum(1, keepdim=True)
    lost = ((precision == 0).float().flatten(1, 2) @ blur).view(-1, *precision.shape[1:])
    noise = typical_power(shape, precision.device) * (lost.square() + 1 / BEST_IN_A_TILE)
    return precision / (1 + precision * noise)
