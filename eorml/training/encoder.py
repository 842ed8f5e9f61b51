"""Networks that turn a summary, or maps, into a vector of features."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from eorml.training.layers import Convolution

DEPTHS = 4  # Stretches of the line of sight whose features are kept apart.
QUIET = 0.2  # Noisier features start this much weaker, or their jitter would hide the rest.


def perceptron(*sizes: int) -> nn.Module:
    """Linear layers between these sizes, each followed by an activation."""
    return nn.Sequential(*(m for a, b in pairwise(sizes) for m in (nn.Linear(a, b), nn.SiLU())))


def embedding(entries: int, width: int, map_shape: tuple[int, ...] | None = None) -> nn.Module:
    """From (batch, entries) to (batch, width). The first entries may be maps of `map_shape`."""
    if map_shape is None:
        return perceptron(entries, width, width)
    return MapEncoder(entries, width, map_shape)


class MapEncoder(nn.Module):
    """Convolutions, whose responses and their squares are averaged over the sky at each level.

    The means of squares hand the network the power in its filters, which it would be slow to find.
    The axes of `shape` are (sections, x, y, line of sight), and sections are optional.
    """

    gains: Tensor

    def __init__(self, entries: int, width: int, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.shape = (math.prod(shape[:-3]), *shape[-3:])
        channels = [1, 8, 16, 16]
        self.levels = nn.ModuleList(
            Convolution(before, after, 3, 1 if before == 1 else 2)
            for before, after in pairwise(channels)
        )
        self.register_buffer("gains", torch.tensor([1.0] + [QUIET] * DEPTHS), persistent=False)
        pooled = 2 * sum(channels[1:]) * (DEPTHS + 1) * self.shape[0]
        self.head = perceptron(pooled + entries - math.prod(shape), width, width)

    def forward(self, x: Tensor) -> Tensor:
        leading, x = x.shape[:-1], x.reshape(-1, x.shape[-1])
        voxels = math.prod(self.shape)
        features, pooled = x[:, :voxels].reshape(-1, *self.shape[1:], 1), [x[:, voxels:]]
        for depth, level in enumerate(self.levels):
            response = level(features)
            features = functional.hardswish(response)
            mean, power = (
                _by_depth(field.mean((1, 2)).mT) for field in (features, response * response)
            )
            power = (power + 1e-3).log() * QUIET**depth
            pooled += [(part * self.gains).reshape(len(x), -1) for part in (QUIET * mean, power)]
        return self.head(torch.cat(pooled, 1)).view(*leading, -1)


def _by_depth(profiles: Tensor) -> Tensor:
    """The mean along the line of sight, and that of each stretch."""
    stretches = functional.adaptive_avg_pool1d(profiles, DEPTHS)
    return torch.cat([profiles.mean(-1, keepdim=True), stretches], -1)


class Recurrent(nn.Module):
    """One embedding for every section of a light cone, read from early times to late by a GRU."""

    def __init__(
        self, entries: int, width: int, sections: int, shape: tuple[int, ...] | None
    ) -> None:
        super().__init__()
        self.sections = sections
        self.each = embedding(entries // sections, width, shape and shape[-3:])
        self.memory = nn.GRU(width, width, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.memory(self.each(x.unflatten(1, (self.sections, -1))).flip(1))[0][:, -1]
