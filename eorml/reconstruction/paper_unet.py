"""The U-Net of Gagnon-Hartman et al. 2021, with the changes of its erratum."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate
from torch.optim import Optimizer

from eorml.geometry import Geometry
from eorml.reconstruction.examples import Examples
from eorml.reconstruction.modes import field_of
from eorml.training.loop import Network, mixed_precision

DROPOUT = 0.3
L2 = 0.01
STEPS_PER_EPOCH, DECAY_PER_EPOCH = 26, 0.985
SUPERVISED_LEVELS = 3


def _unit(before: int, after: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv3d(before, after, kernel, stride, kernel // 2)
    return nn.Sequential(convolution, nn.InstanceNorm3d(after, affine=True), nn.LeakyReLU(0.01))


class _Context(nn.Module):
    """A pre-activation residual block, with spatial dropout between its two convolutions."""

    def __init__(self, width: int) -> None:
        super().__init__()
        first, second = (
            (
                nn.InstanceNorm3d(width, affine=True),
                nn.LeakyReLU(0.01),
                nn.Conv3d(width, width, 3, 1, 1),
            )
            for _ in range(2)
        )
        self.branch = nn.Sequential(*first, nn.Dropout3d(DROPOUT), *second)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.branch(features)


class PaperUNet(Network):
    """Five levels of 16 to 256 filters, at the full resolution. It predicts no brightness."""

    batch_size = 3
    learning_rate = 5e-4
    threshold = 0.9

    def __init__(self, width: int = 16, levels: int = 5) -> None:
        super().__init__()
        widths = [width * 2**level for level in range(levels)]
        self.down = nn.ModuleList(
            nn.Sequential(nn.Conv3d(before, after, 3, 1 if before == 1 else 2, 1), _Context(after))
            for before, after in pairwise([1, *widths])
        )
        rising = widths[-2::-1]
        self.up = nn.ModuleList(_unit(2 * w, w) for w in rising)
        self.localise = nn.ModuleList(
            nn.Sequential(_unit(2 * w, 2 * w), _unit(2 * w, w, 1)) for w in rising
        )
        self.segment = nn.ModuleList(nn.Conv3d(w, 1, 1) for w in rising[-SUPERVISED_LEVELS:])
        self.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]

    def fields(self, brightness_mk: Tensor, geometry: Geometry, flipped: tuple[int, ...]) -> Tensor:
        """(1, batch, x, y, slices): the logits. It is told nothing of the instrument."""
        return self(brightness_mk)[None]

    def forward(self, observed: Tensor) -> Tensor:
        cube = observed[:, None]
        low, high = cube.amin((2, 3, 4), keepdim=True), cube.amax((2, 3, 4), keepdim=True)
        features, skips = (cube - low) / (high - low).clamp(min=1e-12), []
        with mixed_precision(cube.device):
            for level in self.down:
                skips.append(features := level(features))
            skips.pop()
            logits = features.new_zeros(len(cube), 1, 1, 1, 1)
            for up, localise in zip(self.up, self.localise, strict=True):
                skip = skips.pop()
                features = localise(torch.cat([skip, up(interpolate(features, skip.shape[2:]))], 1))
                if len(skips) < len(self.segment):
                    logits = interpolate(logits, skip.shape[2:]) + self.segment[-1 - len(skips)](
                        features
                    )
        return logits[:, 0].float()

    def loss(self, batch: Examples) -> Tensor:
        predicted = self(field_of(batch.modes, batch.data.shape)).sigmoid()
        truth = batch.ionised.float()
        dice = (2 * (predicted * truth).sum() + 1) / (predicted.sum() + truth.sum() + 1)
        if not self.training:
            return 1 - dice
        return 1 - dice + L2 * sum(p.square().sum() for p in self.parameters() if p.ndim > 1)

    def optimizers(self, learning_rate: float) -> list[Optimizer]:
        return [torch.optim.Adam(self.parameters(), learning_rate)]

    def rate(self, step: int, steps: int) -> float:
        return DECAY_PER_EPOCH ** (step // STEPS_PER_EPOCH)
