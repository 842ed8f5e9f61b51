"""The network of eorml 0.1, for one wedge and telescope. It is kept so that stored weights open.

A 75° wedge leaves no k⊥ above 0.27 of Nyquist, so the sky axes shrink fourfold at almost no loss,
and four slices of the line of sight fold into channels. Each stage estimates the brightness, and
the next is shown how that estimate's own filtered modes differ from the data.
"""

import math
from functools import lru_cache

import torch
from torch import Tensor, nn
from torch.nn import functional

from eorml import fourier
from eorml.geometry import Geometry
from eorml.instrument.telescope import Telescope
from eorml.instrument.wedge import Wedge
from eorml.reconstruction.tiles import mirrored_mask
from eorml.training.layers import Convolution, UNet

SHRINK = 4
FINER = 2  # The output has this many points along each sky axis for each coarse cell.
SCALE_MK, TYPICAL_MK = 20.0, 8.0
TYPICAL_POWER_MK2 = 15.0  # Δ² in mid-reionisation, which varies little with k.
VIEWS = 3
CONDITIONS = 5


class BandedUNet(nn.Module):
    """Takes periodic cubes of any shape."""

    threshold = 0.5
    sides: Tensor
    """The fewest and most cells across a training box."""

    def __init__(self, width: int = 48, stages: int = 3, levels: int = 2, blocks: int = 2) -> None:
        super().__init__()
        self.told = nn.Linear(CONDITIONS, width * stages)
        self.reads = nn.ModuleList(
            Convolution((VIEWS + bool(stage)) * SHRINK, width, 3) for stage in range(stages)
        )
        self.stages = nn.ModuleList(UNet(width, levels, blocks) for _ in range(stages))
        self.estimates = nn.ModuleList(nn.Linear(width, SHRINK) for _ in range(stages - 1))
        self.head = nn.Linear(width, 2 * FINER**2 * SHRINK)
        # A telescope drops the modes with k⊥ = 0, which hold more of a smaller box's signal.
        self.sized = nn.Parameter(torch.zeros(width * stages))
        self.register_buffer("sides", torch.ones(2))

    def fields(self, brightness_mk: Tensor, geometry: Geometry, flipped: tuple[int, ...]) -> Tensor:
        """(logits and mK, batch, x, y, slices), for data that were flipped along these axes."""
        shape = brightness_mk.shape[1:]
        grid = _coarse(shape)
        trust = mirrored_mask(_trust(geometry), flipped)[None].to(brightness_mk)
        trust = _cropped(trust, shape, grid)
        spectrum = torch.fft.rfftn(brightness_mk / SCALE_MK, dim=fourier.SPACE, norm="forward")
        data = _cropped(spectrum, shape, grid) * trust
        side = (self.sides.new_tensor(shape[0] * shape[1]).sqrt()).clamp(*self.sides)
        size = (side / self.sides.prod().sqrt()).log()
        told = self.told(brightness_mk.new_tensor([_conditions(geometry)]))
        biases = (told + 2 * size * self.sized).chunk(len(self.stages), -1)
        views = _views(grid[2], data.device)
        features, unexplained = data.real.new_zeros(()), data
        estimates: list[Tensor] = []
        for stage, (read, unet, bias) in enumerate(
            zip(self.reads, self.stages, biases, strict=True)
        ):
            fields = torch.fft.irfftn(unexplained[:, None] * views, grid, fourier.SPACE, "forward")
            fields = torch.cat([fields, *(estimate[:, None] for estimate in estimates[-1:])], 1)
            folded = fields.unflatten(-1, (-1, SHRINK)).movedim(1, -2).flatten(-2)
            features = unet(features + read(folded) + bias[:, None, None, None])
            if stage < len(self.estimates):
                estimates.append(self.estimates[stage](features).flatten(-2) + sum(estimates[-1:]))
                modes = torch.fft.rfftn(estimates[-1], dim=fourier.SPACE, norm="forward")
                unexplained = data - modes * trust
        fine = self.head(functional.hardswish(features)).unflatten(-1, (2, FINER, FINER, SHRINK))
        fine = fine.permute(4, 0, 1, 5, 2, 6, 3, 7).reshape(
            2, len(data), FINER * grid[0], FINER * grid[1], -1
        )
        logits, brightness = _resampled(fine, shape)
        return torch.stack([logits, functional.softplus(brightness) * TYPICAL_MK])


@lru_cache(maxsize=16)  # The tiles of a light cone each have their own.
def _trust(geometry: Geometry) -> Tensor:
    """A Wiener weight. Without it, noise at high k drowns the few modes that hold signal."""
    trust = geometry.kept_modes().float()
    power = 2 * math.pi**2 * TYPICAL_POWER_MK2 / fourier.magnitude(geometry).float() ** 3
    for step in geometry.filters:
        if isinstance(step, Telescope):
            trust /= 1 + step.noise_power(geometry).mean(-1, keepdim=True) / power
    return trust


def _conditions(geometry: Geometry) -> list[float]:
    """What the network is told about its input, each scaled to about ±1."""
    (wedge,) = (step for step in geometry.filters if isinstance(step, Wedge))
    hours = [step.hours for step in geometry.filters if isinstance(step, Telescope)]
    return [
        (geometry.cell_mpc - 2) * 2,
        (geometry.redshift - 8) / 2,
        (math.degrees(math.atan(wedge.slope(geometry.redshift, geometry.cosmology))) - 73) / 3,
        float(geometry.is_light_cone),
        math.log(hours[0] / 1000) if hours else 0.0,
    ]


def _coarse(shape: torch.Size) -> tuple[int, int, int]:
    x, y, slices = shape
    return round(x / SHRINK), round(y / SHRINK), math.ceil(slices / SHRINK) * SHRINK


def _cropped(modes: Tensor, shape: torch.Size, grid: tuple[int, int, int]) -> Tensor:
    """The `rfftn` modes of a batch that the coarse grid holds, without its Nyquist modes."""
    x, y = (fourier.mode_numbers(size).to(modes.device) for size in grid[:2])
    below = (2 * x[:, None, None] < grid[0]) & (2 * y[:, None] < grid[1])
    modes = modes[:, x[:, None], y, : (shape[2] + 1) // 2] * below
    return functional.pad(modes, (0, grid[2] // 2 + 1 - modes.shape[-1]))


def _views(slices: int, device: torch.device) -> Tensor:
    """Filters for the data itself, its integral along the line of sight, and its sharp edges.

    The gains bring each to an rms of about one.
    """
    k = fourier.wavenumbers(slices, 1.0, half=True).float()
    views = torch.stack([24 + 0j * k, 12j * k / (k * k + 0.02), 12 * (k * k + 0.1) + 0j])
    return views[:, None, None].to(device)


def _resampled(fine: Tensor, shape: torch.Size) -> Tensor:
    """Interpolate the last three axes, which are periodic, to `shape`."""
    x, y, z = (
        _interpolation(old, new, fine.device)
        for old, new in zip(fine.shape[-3:], shape, strict=True)
    )
    if fine.shape[-1] != shape[2]:
        fine = fine @ z.T
    return (x @ (y @ fine).flatten(-2)).unflatten(-1, shape[1:])


@lru_cache(maxsize=16)
def _interpolation(old: int, new: int, device: torch.device) -> Tensor:
    """(new, old) weights of linear interpolation round a circle, on which both start at 0."""
    apart = (torch.arange(new)[:, None] * old / new - torch.arange(old)).abs()
    return (1 - torch.minimum(apart, old - apart)).clamp(min=0).to(device)
