"""A periodic U-Net on patches of voxels. Features are (batch, x, y, z, channels)."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

TOLD = 64  # The length of the vector that describes the data and their instrument.


def to_patches(fields: Tensor, side: int) -> Tensor:
    """Fold cubes of `side`³ voxels into the channels. Other sizes wrap round to fill the last."""
    for axis in (1, 2, 3):
        if missing := -fields.shape[axis] % side:
            fields = torch.cat([fields, fields.narrow(axis, 0, missing)], axis)
    batch, x, y, z, channels = fields.shape
    split = fields.reshape(batch, x // side, side, y // side, side, z // side, side, channels)
    return split.permute(0, 1, 3, 5, 7, 2, 4, 6).flatten(4)


def from_patches(patches: Tensor, side: int, shape: tuple[int, ...]) -> Tensor:
    batch, x, y, z, _ = patches.shape
    split = patches.unflatten(-1, (-1, side, side, side)).permute(0, 1, 5, 2, 6, 3, 7, 4)
    fields = split.reshape(batch, x * side, y * side, z * side, -1)
    return fields[:, : shape[0], : shape[1], : shape[2]]


class Linear(nn.Module):
    """Computes in its input's precision. Autocast would make every normalisation float32."""

    def __init__(self, before: int, after: int, gain: float = 1) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(after, before) * gain / math.sqrt(before))
        self.bias = nn.Parameter(torch.zeros(after))

    def forward(self, features: Tensor) -> Tensor:
        return functional.linear(features, self.weight.to(features), self.bias.to(features))


class Block(nn.Module):
    """A periodic convolution, a scale and shift set by what the network is told, and a gate."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mix = nn.Parameter(torch.randn(width, 27 * width) / math.sqrt(27 * width))
        self.told = Linear(TOLD, 2 * width, 0.1)
        self.expand = Linear(width, 2 * (3 * width // 2))
        self.reduce = Linear(3 * width // 2, width, 0.2)
        self._in_training = Block._apply_to

    def fuse(self) -> None:
        """Compile its training steps, which memory traffic limits. All blocks share the code."""
        self._in_training = torch.compile(Block._apply_to, dynamic=True)

    def forward(self, features: Tensor, told: Tensor) -> Tensor:
        return (self._in_training if self.training else Block._apply_to)(self, features, told)

    def _apply_to(self, features: Tensor, told: Tensor) -> Tensor:
        padded = features
        for axis in (1, 2, 3):
            last, first = padded.narrow(axis, -1, 1), padded.narrow(axis, 0, 1)
            padded = torch.cat([last, padded, first], axis)
        weight = self.mix.to(features).view(len(self.mix), 3, 3, 3, -1).movedim(-1, 1)
        mixed = functional.conv3d(padded.movedim(-1, 1), weight).movedim(1, -1)
        scale, shift = self.told(told)[:, None, None, None].chunk(2, -1)
        normal = torch.addcmul(shift, functional.layer_norm(mixed, mixed.shape[-1:]), 1 + scale)
        gate, value = self.expand(normal).chunk(2, -1)
        return features + self.reduce(functional.silu(gate) * value)


class Level(nn.Module):
    """One level of the U-Net, holding those below it.

    The lowest sees the mean over the box, and over each slice, for a light cone's history.
    """

    def __init__(self, widths: list[int], blocks: int) -> None:
        super().__init__()
        width, *rest = widths
        self.below = Level(rest, blocks) if rest else None
        self.before = nn.ModuleList(Block(width) for _ in range(blocks // 2 if rest else 0))
        self.after = nn.ModuleList(Block(width) for _ in range((blocks + 1) // 2))
        if rest:
            self.down, self.up = Linear(8 * width, rest[0]), Linear(rest[0], 8 * width, 0.2)
        else:
            self.overall = Linear(2 * width, width, 0.5)

    def forward(self, features: Tensor, told: Tensor) -> Tensor:
        for block in self.before:
            features = block(features, told)
        if self.below is None:
            slices = functional.silu(features).mean((1, 2), keepdim=True)
            box = slices.mean(3, keepdim=True).expand_as(slices)
            features = features + self.overall(torch.cat([slices, box], -1))
        else:
            coarse = self.below(self.down(to_patches(features, 2)), told)
            features = features + from_patches(self.up(coarse), 2, features.shape[1:4])
        for block in self.after:
            features = block(features, told)
        return features
