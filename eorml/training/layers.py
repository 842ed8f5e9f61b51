"""Periodic 3D layers. Features are (batch, x, y, z, channels), the layout that is fastest."""

import math
from functools import lru_cache

import torch
from torch import Tensor, nn
from torch.nn import functional


class Convolution(nn.Module):
    """A convolution that wraps round the box. Its weight is a matrix, as Muon needs."""

    def __init__(
        self, before: int, after: int, kernel: int, stride: int = 1, gain: float = 1
    ) -> None:
        super().__init__()
        self.kernel, self.stride, inputs = kernel, stride, before * kernel**3
        self.weight = nn.Parameter(torch.randn(after, inputs) * gain / math.sqrt(3 * inputs))
        self.bias = nn.Parameter(torch.zeros(after))

    def forward(self, features: Tensor) -> Tensor:
        if self.kernel == 1:
            return functional.linear(features, self.weight, self.bias)
        # One gather pads all three axes, at a tenth of the cost of padding each in turn.
        index, shape = _wrapped(features.shape[1:4], self.kernel, self.stride, features.device)
        padded = features.flatten(1, 3).index_select(1, index).unflatten(1, shape)
        weight = self.weight.view(len(self.weight), *[self.kernel] * 3, -1).movedim(-1, 1)
        return functional.conv3d(padded.movedim(-1, 1), weight, self.bias, self.stride).movedim(
            1, -1
        )


@lru_cache(maxsize=32)
def _wrapped(
    shape: torch.Size, kernel: int, stride: int, device: torch.device
) -> tuple[Tensor, list[int]]:
    x, y, z = (
        (torch.arange((math.ceil(size / stride) - 1) * stride + kernel) - (kernel - 1) // 2) % size
        for size in shape
    )
    index = (x[:, None, None] * shape[1] + y[:, None]) * shape[2] + z
    return index.flatten().to(device), list(index.shape)


class Gated(nn.Module):
    """A residual block whose gate multiplies two features, as finding a local variance needs."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mix = Convolution(width, width, 3)
        self.expand = Convolution(width, 2 * width, 1)
        self.reduce = Convolution(width, width, 1, gain=0.2)

    def forward(self, features: Tensor) -> Tensor:
        mixed = self.mix(features)
        gate, value = self.expand(functional.layer_norm(mixed, mixed.shape[-1:])).chunk(2, -1)
        return features + self.reduce(functional.hardswish(gate) * value)


class UNet(nn.Module):
    """One level of a U-Net, holding those below it. The lowest sees the mean over the box."""

    def __init__(self, width: int, levels: int, blocks: int) -> None:
        super().__init__()
        self.below = None
        if levels > 1:
            wider = min(2 * width, 80)
            self.down, self.up = Convolution(width, wider, 2, 2), Convolution(wider, width, 1)
            self.below = UNet(wider, levels - 1, blocks)
        else:
            self.overall = nn.Linear(width, width)
        self.blocks = nn.Sequential(*(Gated(width) for _ in range(blocks)))

    def forward(self, features: Tensor) -> Tensor:
        active = functional.hardswish(features)
        if self.below is None:
            return self.blocks(features + self.overall(active.mean((1, 2, 3), keepdim=True)))
        coarse = self.up(self.below(self.down(active))).movedim(-1, 1)
        fine = functional.interpolate(coarse, scale_factor=2).movedim(1, -1).to(features.dtype)
        _, x, y, z, _ = features.shape
        return self.blocks(features + fine[:, :x, :y, :z])
