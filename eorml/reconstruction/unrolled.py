"""Our network, for any telescope and any wedge.

Small U-Nets refine a Wiener estimate of the brightness in turn. Each sees what the estimate so far
leaves unexplained in the measured modes, weighted by how well those are measured.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer

from eorml.fourier import SPACE
from eorml.reconstruction.examples import Examples
from eorml.reconstruction.modes import (
    MEAN_VARIANCE,
    UNKNOWN,
    NoisyModes,
    amplitude_of,
    faded,
    field_of,
    squared,
    total,
    transform,
    typical_power,
    wavenumbers,
)
from eorml.reconstruction.patches import TOLD, Block, Level, Linear, from_patches, to_patches
from eorml.training.loop import Network, has_bfloat16
from eorml.training.muon import Muon

PATCH = 4
MOST_SIGNAL_TO_NOISE = 1e4  # In power. Noiseless modes count as this good.
VIEWS, BANDS, SCALARS, BY_SLICE = 3, 8, 13, 3


class Wiener(NamedTuple):
    """What linear theory makes of the data."""

    amplitude: Tensor
    modes: Tensor
    """Over the amplitude, so that gas in absorption looks to the network like any other."""
    power: Tensor
    signal_to_noise: Tensor
    trust: Tensor
    """The share of each mode's power that is signal."""
    error: Tensor
    """(batch, 1, 1, 1): the rms error of the Wiener estimate."""

    @classmethod
    def of(cls, data: NoisyModes) -> "Wiener":
        power, amplitude = typical_power(data.shape, data.modes.device), amplitude_of(data)
        power[0, 0, 0].fill_(MEAN_VARIANCE * math.prod(data.shape))
        signal_to_noise = (data.precision * power * amplitude**2).clamp(max=MOST_SIGNAL_TO_NOISE)
        doubt = 1 / (1 + signal_to_noise)
        left = power * doubt
        variance = (2 * total(left) - total(left[..., :1])) / math.prod(data.shape)
        modes, trust = data.modes / amplitude, signal_to_noise * doubt
        return cls(amplitude, modes, power, signal_to_noise, trust, variance.sqrt())


class Prediction(NamedTuple):
    logits: Tensor
    """ln of the odds that each voxel is ionised."""
    brightness: Tensor
    """Its expectation, in units of `SCALE_MK`."""


class _Stage(nn.Module):
    def __init__(self, widths: list[int], blocks: int) -> None:
        super().__init__()
        self.fit = Linear(VIEWS + 1, TOLD, 0.3)
        self.read = Linear((VIEWS + 1) * PATCH**3, widths[0])
        self.unet = Level(widths, blocks)
        self.write = Linear(widths[0], 2 * PATCH**3, 0.02)


class Unrolled(Network):
    """Takes boxes and tiles of any shape."""

    batch_size = 4
    learning_rate = 3e-3
    threshold = 0.5
    replayable = True
    sides: Tensor
    """The fewest and most cells across a training box."""

    def __init__(self, width: int = 48, stages: int = 3, levels: int = 3, blocks: int = 2) -> None:
        super().__init__()
        widths = [width] + [width + 16] * (levels - 1)
        inputs, hidden = 2 * BANDS**2 + BANDS + SCALARS, 4 * width
        self.conditions = nn.Sequential(Linear(inputs, 192), nn.SiLU(), Linear(192, TOLD))
        self.by_slice = Linear(BY_SLICE * PATCH, width, 0.5)
        self.stages = nn.ModuleList(_Stage(widths, blocks) for _ in range(stages))
        self.head = nn.Sequential(
            Linear(width + PATCH**3, hidden), nn.SiLU(), Linear(hidden, PATCH**3 + 1, 0.2)
        )
        self.register_buffer("sides", torch.ones(2))

    @property
    def quick_stages(self) -> int:
        """The first stages, which alone serve the many steps of a sample."""
        return (len(self.stages) + 1) // 2

    def fuse(self) -> None:
        """Compile the blocks of the finest level, which do most of the work of training."""
        for block in self.stages.modules():
            if isinstance(block, Block) and len(block.mix) == len(self.by_slice.weight):
                block.fuse()

    def forward(self, data: NoisyModes, stages: int | None = None) -> Prediction:
        wiener = Wiener.of(data)
        logits, estimates = self._refine(data, wiener, stages)
        logits, last = (from_patches(one, PATCH, data.shape) for one in (logits, estimates[-1]))
        return Prediction(logits[..., 0], last[..., 0] * wiener.amplitude)

    def _refine(
        self, data: NoisyModes, wiener: Wiener, stages: int | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """The logits and each stage's estimate, as patches."""
        halved = self.training and has_bfloat16(data.modes.device)
        dtype = torch.bfloat16 if halved else torch.float32
        told = self.conditions(self._described(data, wiener))
        features = self.by_slice(_by_slice(data).to(dtype))
        error, views = wiener.error[..., None], _views(data)

        unexplained = wiener.modes * wiener.trust
        estimate = to_patches(field_of(unexplained, data.shape)[..., None], PATCH)
        # Fine near 0, where ionised gas lies, and coarse elsewhere.
        compressed = (estimate / error).asinh()
        estimates: list[Tensor] = []
        for stage in self.stages[:stages]:
            assert isinstance(stage, _Stage)
            if estimates:
                current = from_patches(estimate.detach(), PATCH, data.shape)[..., 0]
                unexplained = (wiener.modes - transform(faded(current, data.fade))) * wiener.trust
            fields = field_of(unexplained[:, None] * views, data.shape)
            spread = torch.linalg.vector_norm(fields, dim=SPACE) / math.prod(data.shape) ** 0.5
            spread = spread + 1e-5
            fields = (fields / spread[..., None, None, None]).to(dtype).movedim(1, -1)
            seen = torch.cat([to_patches(fields, PATCH), compressed.to(dtype)], -1)
            mean = unexplained[:, 0, 0, :1].real / math.prod(data.shape) ** 0.5
            fit = torch.cat([spread.log() / 2 + 1.5, (100 * mean).asinh() / 2], 1)
            stage_told = functional.silu(told + stage.fit(fit)).to(dtype)

            features = stage.unet(features + stage.read(seen), stage_told)
            shift, gain = stage.write(features).chunk(2, -1)
            estimate = torch.addcmul(estimate, error, torch.addcmul(shift, gain, compressed))
            compressed = (estimate / error).asinh()
            estimates.append(estimate)
        distance = compressed.abs()
        head = self.head(torch.cat([features, distance.to(dtype)], -1))
        return head[..., 1:] - 2 * (1 + head[..., :1]) * distance, estimates

    def _described(self, data: NoisyModes, wiener: Wiener) -> Tensor:
        """(batch, inputs): the instrument in bands of k⊥ and k∥, the sky's power, and the grid."""
        across, along = wavenumbers(data.shape, data.modes.device)
        trust, logged = wiener.trust, wiener.signal_to_noise.log1p()
        across_bands, along_bands = _bands(across).softmax(-1), _bands(along).softmax(-1)
        described = [
            (across_bands @ (part.flatten(1, 2) @ along_bands.T)).flatten(1)
            for part in (2 * trust - 0.5, logged / 4 - 0.5)
        ]
        # The signal's power in each shell over the typical, which tells how ionised the sky is.
        shells = _bands(across.hypot(along)).clamp(min=-30).exp()
        shells[:, 0].zero_()
        excess = squared(wiener.modes) * trust.square() / wiener.power - trust * (1 - trust)
        excess, weight = (part.flatten(1) @ shells.T + 1 for part in (excess, trust.square()))
        described.append((3 * excess / weight).asinh() - 1.5)

        side = torch.full_like(data.cell_mpc, math.sqrt(data.shape[0] * data.shape[1]))
        mean = (wiener.modes.real * trust)[:, 0, 0, 0] / math.prod(data.shape) ** 0.5
        scalars = [
            2 * (data.cell_mpc / 2.5).log(),
            _epoch(data.redshifts).mean(1),
            8 * (1 - data.fade.mean(1)),
            (side.clamp(self.sides[0], self.sides[1]) / 64).log(),
            wiener.amplitude.flatten().log(),
            wiener.error.flatten().log() / 2 + 0.5,
            (2 * mean).asinh(),
            logged[:, 0, 0, 0] / 4,
            2 * trust[:, 0, 0, 1:].mean(-1) - 1,
            (data.neutral_error < UNKNOWN).float(),
            data.neutral_error.log() / 2,
            _told_neutral(data).mean(1),
            (trust.mean(SPACE) + 1e-5).log() / 3 + 1,
        ]
        return torch.cat([*described, torch.stack(torch.broadcast_tensors(*scalars), 1)], 1)

    def loss(self, batch: Examples) -> Tensor:
        """Cross-entropy, and the squared error of each stage in units of the Wiener filter's."""
        data = batch.data
        wiener = Wiener.of(data)
        logits, estimates = self._refine(data, wiener)
        clean = to_patches((batch.brightness / wiener.amplitude)[..., None], PATCH)
        ionised = to_patches(batch.ionised[..., None], PATCH).float()
        counted = data.fade[:, None, None, :, None].expand(-1, PATCH, PATCH, -1, -1)
        counted, each = to_patches(counted, PATCH).square(), (1, 2, 3, 4)
        entropy = functional.binary_cross_entropy_with_logits(logits, ionised, counted)

        weights = [0.15] * len(estimates)
        weights[self.quick_stages - 1], weights[-1] = 0.6, 1.2
        pattern, level = clean.new_zeros(2, len(clean))
        for weight, estimate in zip(weights, estimates, strict=True):
            miss = estimate - clean
            offset = miss.mean(each, keepdim=True)
            pattern = pattern + weight * ((miss - offset).square() * counted).mean(each)
            level = level + weight * offset.flatten().square()
        # The errors of cold gas, which can be ten times brighter, would outweigh all other skies'.
        variance, mean = torch.var_mean(clean, each)
        pattern = pattern / (variance / 0.5).clamp(min=1)
        level = level / (1 + 5 * mean.clamp(max=0).square())
        scale = 0.5 / (wiener.error.flatten().square() + 0.002)
        return entropy + (scale * pattern + (scale + 0.5) * level).mean()

    def optimizers(self, learning_rate: float) -> list[Optimizer]:
        """Muon for the U-Nets' matrices, and AdamW for the rest."""
        matrices: list[Tensor] = []
        others: list[Tensor] = []
        for name, parameter in self.named_parameters():
            inner = ".unet." in name and ".told." not in name
            is_matrix = parameter.ndim == 2 and (inner or ".read." in name)
            (matrices if is_matrix else others).append(parameter)
        rate, on_gpu = self.sides.new_tensor(learning_rate), has_bfloat16(self.sides.device)
        return [
            Muon(matrices, rate, weight_decay=0.04),
            torch.optim.AdamW(others, rate.clone(), (0.9, 0.98), capturable=on_gpu, fused=on_gpu),
        ]

    def rate(self, step: int, steps: int) -> float:
        return min((step + 1) / min(200, 1 + steps / 10), 1, (1 - step / steps) / 0.8)


def _bands(k: Tensor) -> Tensor:
    """(bands, modes): ln of each mode's weight in bands that are even in ln k."""
    centres = torch.linspace(math.log(0.05), math.log(3.2), BANDS, device=k.device)
    return -5 * ((k.flatten() + 0.04).log() - centres[:, None]).square()


def _views(data: NoisyModes) -> Tensor:
    """Filters for a field itself, its integral along the line of sight, and its sharp edges."""
    across, along = wavenumbers(data.shape, data.modes.device)
    k2 = across.square() + along.square()
    integral = along / (k2 + 0.02)
    integral[..., (data.shape[2] + 1) // 2 :].zero_()  # The Nyquist wave has none at the cells.
    views = torch.stack([torch.ones_like(k2) + 0j, 1j * integral, k2 + 0.1 + 0j])
    views[:, 0, 0, 0].zero_()
    return views


def _epoch(redshifts: Tensor) -> Tensor:
    return 3 * ((1 + redshifts) / 9).log()


def _told_neutral(data: NoisyModes) -> Tensor:
    return (4 * data.neutral_fraction - 2) * (data.neutral_error < UNKNOWN)[:, None]


def _by_slice(data: NoisyModes) -> Tensor:
    """(batch, 1, 1, patches, inputs): what varies along a tile."""
    epoch = _epoch(data.redshifts)
    profiles = [2 * (1 - data.fade), 4 * (epoch - epoch.mean(1, keepdim=True)), _told_neutral(data)]
    stacked = torch.stack(torch.broadcast_tensors(*profiles), -1)
    wrapped = torch.cat([stacked, stacked[:, : -data.shape[2] % PATCH]], 1)
    return wrapped.reshape(len(wrapped), 1, 1, -1, BY_SLICE * PATCH)
