"""Our network: small U-Nets on the coarse grid that holds all of a wedge-filtered cube.

A 75° wedge leaves no k⊥ above 0.27 of Nyquist, so the sky axes shrink fourfold at almost no loss,
and four slices of the line of sight fold into channels. Each stage estimates the brightness, and
the next is shown how that estimate's own filtered modes differ from the data.
"""

import math
from functools import lru_cache

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer

from eorml import fourier
from eorml.reconstruction.examples import Examples, Observations, Prediction
from eorml.training.layers import Convolution, UNet
from eorml.training.loop import Network, mixed_precision

SHRINK = 4
FINER = 2  # The output has this many points along each sky axis for each coarse cell.
SCALE_MK, TYPICAL_MK = 20.0, 8.0
VIEWS = 3
CONDITIONS = 5


class BandedUNet(Network):
    """Takes periodic cubes of any shape."""

    batch_size = 4
    learning_rate = 4e-3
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

    def forward(self, observed: Observations) -> Prediction:
        return self._predict(observed)[0]

    def _predict(self, observed: Observations) -> tuple[Prediction, list[Tensor]]:
        shape = observed.brightness_mk.shape[1:]
        grid = _coarse(shape)
        trust = _cropped(observed.trust, shape, grid)
        data = _low_modes(observed.brightness_mk / SCALE_MK, grid) * trust
        side = (self.sides.new_tensor(shape[0] * shape[1]).sqrt()).clamp(*self.sides)
        size = (side / self.sides.prod().sqrt()).log()
        biases = (self.told(observed.conditions) + 2 * size * self.sized).chunk(
            len(self.stages), -1
        )
        views = _views(grid[2], data.device)
        features, unexplained = data.real.new_zeros(()), data
        estimates: list[Tensor] = []
        for stage, (read, unet, bias) in enumerate(
            zip(self.reads, self.stages, biases, strict=True)
        ):
            fields = torch.fft.irfftn(unexplained[:, None] * views, grid, fourier.SPACE, "forward")
            fields = torch.cat([fields, *(estimate[:, None] for estimate in estimates[-1:])], 1)
            folded = fields.unflatten(-1, (-1, SHRINK)).movedim(1, -2).flatten(-2)
            with mixed_precision(data.device):
                update = read(folded)
                features = unet(
                    features.to(update.dtype) + update + bias[:, None, None, None].to(update.dtype)
                )
            if stage < len(self.estimates):
                estimates.append(
                    self.estimates[stage](features.float()).flatten(-2) + sum(estimates[-1:])
                )
                modes = torch.fft.rfftn(estimates[-1], dim=fourier.SPACE, norm="forward")
                unexplained = data - modes * trust
        fine = self.head(functional.hardswish(features.float())).unflatten(
            -1, (2, FINER, FINER, SHRINK)
        )
        fine = fine.permute(4, 0, 1, 5, 2, 6, 3, 7).reshape(
            2, len(data), FINER * grid[0], FINER * grid[1], -1
        )
        logits, brightness = _resampled(fine, shape)
        return Prediction(logits, functional.softplus(brightness) * TYPICAL_MK), estimates

    def loss(self, batch: Examples) -> Tensor:
        prediction, estimates = self._predict(batch.observed)
        entropy = functional.binary_cross_entropy_with_logits(prediction.logits, batch.ionised)
        if not self.training:
            return entropy
        assert prediction.brightness_mk is not None
        grid = _coarse(batch.ionised.shape[1:])
        clean = _low_modes((batch.brightness_mk - TYPICAL_MK) / SCALE_MK, grid)
        smooth = torch.fft.irfftn(clean, grid, fourier.SPACE, "forward")
        errors = [functional.mse_loss(estimate, smooth) for estimate in estimates]
        errors.append(
            functional.mse_loss(prediction.brightness_mk, batch.brightness_mk) / SCALE_MK**2
        )
        return entropy + 2 * sum(errors) / len(errors)

    def optimizers(self, learning_rate: float) -> list[Optimizer]:
        """Muon for the convolutions, and AdamW for the rest."""
        matrices = [module.weight for module in self.modules() if isinstance(module, Convolution)]
        others = [p for p in self.parameters() if all(p is not matrix for matrix in matrices)]
        return [
            torch.optim.Muon(
                matrices, learning_rate, 0.02, momentum=0.9, adjust_lr_fn="match_rms_adamw"
            ),
            torch.optim.AdamW(others, learning_rate, (0.9, 0.98), weight_decay=0, foreach=True),
        ]

    def rate(self, step: int, steps: int) -> float:
        return min((step + 1) / 60, 1, 1.25 * (1 - step / steps))


def _coarse(shape: torch.Size) -> tuple[int, int, int]:
    x, y, slices = shape
    return round(x / SHRINK), round(y / SHRINK), math.ceil(slices / SHRINK) * SHRINK


def _cropped(modes: Tensor, shape: torch.Size, grid: tuple[int, int, int]) -> Tensor:
    """The `rfftn` modes of a batch that the coarse grid holds, without its Nyquist modes."""
    x, y = (fourier.mode_numbers(size).to(modes.device) for size in grid[:2])
    below = (2 * x[:, None, None] < grid[0]) & (2 * y[:, None] < grid[1])
    modes = modes[:, x[:, None], y, : (shape[2] + 1) // 2] * below
    return functional.pad(modes, (0, grid[2] // 2 + 1 - modes.shape[-1]))


def _low_modes(cubes: Tensor, grid: tuple[int, int, int]) -> Tensor:
    modes = torch.fft.rfftn(cubes, dim=fourier.SPACE, norm="forward")
    return _cropped(modes, cubes.shape[1:], grid)


@lru_cache(maxsize=8)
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
