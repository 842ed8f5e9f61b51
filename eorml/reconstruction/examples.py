"""Training examples: clean skies, each observed by an instrument of its own."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from eorml import fourier
from eorml.reconstruction import modes
from eorml.reconstruction.domain import Domain
from eorml.reconstruction.modes import NoisyModes, Shape

SAMPLER_SHARE = 0.3  # Of examples that also have the fictitious measurement which draws samples.
HISTORY_SHARE = 0.2  # Of examples that are told the mean neutral fraction.


class CleanSkies(NamedTuple):
    """A batch of boxes, or of stretches of light cones, of one shape."""

    brightness_mk: Tensor
    ionised: Tensor
    """True where the neutral fraction is 0, whatever the brightness."""
    cell_mpc: Tensor
    redshifts: Tensor
    """(batch, slices)"""
    neutral_fraction: Tensor
    """(batch, slices): its smooth history."""
    precision: Tensor
    """(batch, x, y): that of the domain's telescope in an hour, or of no telescope."""


class Examples(NamedTuple):
    """The fields of `NoisyModes`, and then the truth."""

    modes: Tensor
    precision: Tensor
    cell_mpc: Tensor
    redshifts: Tensor
    fade: Tensor
    neutral_fraction: Tensor
    neutral_error: Tensor
    brightness: Tensor
    ionised: Tensor

    @property
    def data(self) -> NoisyModes:
        return NoisyModes(*self[:-2])

    def to(self, device: torch.device) -> Examples:
        return Examples(*(tensor.to(device) for tensor in self))


class _Draws:
    """A random number for each sky of a batch, as (batch, 1, 1, 1)."""

    def __init__(self, count: int, device: torch.device) -> None:
        self.shape, self.device = (count, 1, 1, 1), device

    def uniform(self, low: float = 0.0, high: float = 1.0) -> Tensor:
        return torch.empty(self.shape, device=self.device).uniform_(low, high)

    def log_uniform(self, low: float, high: float) -> Tensor:
        return self.uniform(math.log(low), math.log(high)).exp()

    def normal(self) -> Tensor:
        return torch.randn(self.shape, device=self.device)

    def chance(self, probability: float) -> Tensor:
        return self.uniform() < probability


def observe(skies: CleanSkies, domain: Domain, *, light_cones: bool) -> Examples:
    """Draw an instrument from the domain for each sky, with torch's global random numbers."""
    clean = skies.brightness_mk.float() / modes.SCALE_MK
    (count, x, y, slices), device = clean.shape, clean.device
    shape, draw = (x, y, slices), _Draws(count, device)
    across, along = modes.wavenumbers(shape, device)
    if domain.any_instrument:
        precision, edge = _any_instrument(skies, shape, draw)
    else:
        precision = skies.precision[..., None] * draw.uniform(*domain.hours)
        edge = across * draw.uniform(*domain.angle_deg).deg2rad().tan()
    precision = precision.clamp(max=modes.NOISELESS) * (along > edge)

    seen, fade = clean, clean.new_ones(count, slices)
    white = torch.randn_like(clean)
    if light_cones:
        window_mpc = torch.where(draw.chance(0.6), 256, draw.log_uniform(60, 500))
        window = window_mpc / skies.cell_mpc.view(draw.shape)
        seen, fade = _rolled(clean, edge, window, draw), fade * modes.tile_fade(slices, device)
        rising = torch.linspace(-0.5, 0.5, slices, device=device) * draw.uniform(0, 0.7)
        white = white * rising.exp() * fade[:, None, None]
    noise = modes.transform(white) * precision.clamp(min=1e-12).rsqrt()
    measured = (modes.transform(modes.faded(seen, fade)) + noise) * (precision > 0)
    if light_cones:
        precision = modes.in_a_tile(precision, shape, window.flatten())

    error = draw.log_uniform(0.01, 0.25).where(draw.chance(HISTORY_SHARE), modes.UNKNOWN)
    told = (skies.neutral_fraction + (error * draw.normal()).view(-1, 1)).clamp(0, 1)
    data = NoisyModes(
        measured, precision, skies.cell_mpc, skies.redshifts, fade, told, error.flatten()
    )
    if domain.samples:
        level = draw.log_uniform(1e-2, 500).where(draw.chance(0.65), draw.log_uniform(1e-5, 2000))
        colour = modes.sampler_precision(shape, device)
        noise = modes.transform(torch.randn_like(clean) * fade[:, None, None])
        fictitious = modes.transform(modes.faded(clean, fade)) + noise * (level * colour).rsqrt()
        data = data.with_measurement(fictitious, level * draw.chance(SAMPLER_SHARE) * colour)
    return Examples(*data, clean, skies.ionised)


def _any_instrument(skies: CleanSkies, shape: Shape, draw: _Draws) -> tuple[Tensor, Tensor]:
    """The precision of every mode without a wedge, and the highest k∥ that the wedge removes."""
    across, along = modes.wavenumbers(shape, draw.device)
    cell_mpc = skies.cell_mpc.view(draw.shape)
    noisy = draw.chance(0.65)
    noise_power = _noise_power(across / cell_mpc, skies.redshifts.mean(1).view(draw.shape), draw)
    precision = modes.SCALE_MK**2 * cell_mpc**3 / noise_power
    # A user's own noise may vary with k∥, and flagged channels limit the signal-to-noise.
    precision = precision * (along + 0.05) ** (draw.uniform(-1, 1) * draw.chance(0.1))
    precision = precision.where(noisy, modes.NOISELESS)
    floor = draw.log_uniform(0.01, 0.5) * draw.chance(0.07)
    precision = precision / (1 + precision * floor * modes.typical_power(shape, draw.device))

    horizon = draw.uniform() < torch.where(noisy, 0.22, 0.7)
    steep = draw.uniform(70, 77).where(draw.chance(0.85), draw.uniform(77, 85))
    angle = steep.where(horizon, draw.uniform(0, 72))
    buffer_k = draw.uniform(0, 0.2) * (draw.uniform() < torch.where(horizon, 0.12, 0.3))
    floor_k = draw.uniform(0, 0.2) * draw.chance(0.1)
    edge = torch.maximum(across * angle.deg2rad().tan() + buffer_k * cell_mpc, floor_k * cell_mpc)
    precision[:, 0, 0, 0].zero_()
    return precision, edge.masked_fill(noisy & ~horizon & draw.chance(0.12), -1)


def _noise_power(k_perp: Tensor, redshift: Tensor, draw: _Draws) -> Tensor:
    """P_N in mK² Mpc³, from a family that surrounds SKA-Low's and HERA's at any depth.

    It is flat over the baselines of a core, and then rises as a power law, with bumps and holes.
    """
    depth = draw.uniform(-0.5, 0.8).where(draw.chance(0.65), draw.uniform(-3, 1.5))
    log_power = 3.8 + depth + 4.3 * ((1 + redshift) / 9).log10()
    knee = 0.14 * (0.5 * draw.normal()).exp()
    slope = draw.uniform(1.5, 2.8).where(draw.chance(0.65), draw.uniform(0, 7))
    log_power = log_power + slope / 2 * (1 + (k_perp / knee).square()).log10()
    log_k = k_perp.clamp(min=0.01).log()
    for frequency in (1, 2, 4):
        bump = (frequency * log_k + draw.uniform(0, 2 * math.pi)).sin()
        log_power = log_power + 0.12 * draw.normal() * bump
    speckle = torch.randn_like(log_power)
    speckle = (speckle + fourier.mirrored(speckle, (1, 2))) / math.sqrt(2)
    log_power = log_power + speckle * draw.uniform(0, 0.15)

    longest = (knee * draw.log_uniform(1.5, 15)).where(draw.chance(0.35), math.inf)
    shortest = (draw.uniform(0, 0.06) * draw.chance(0.2)).where(draw.chance(0.9), -1)
    holes = speckle > draw.uniform(0, 2).where(draw.chance(0.08), math.inf)
    return (10**log_power).masked_fill((k_perp > longest) | (k_perp <= shortest) | holes, math.inf)


def _rolled(clean: Tensor, edge: Tensor, window: Tensor, draw: _Draws) -> Tensor:
    """What a wedge leaves of a stretch of light cone, if it rolls in windows of so many cells.

    The stretch is mirrored, so that the filter does not treat it as periodic.
    """
    _, x, y, slices = clean.shape
    _, along = modes.wavenumbers((x, y, 2 * slices), clean.device)
    step = 2 * math.pi / window
    # The slope falls towards the near end. Some users filter the whole cone, with a hard edge.
    lower = edge * draw.uniform(0.94, 1)
    offset = along - ((lower / step).floor() + 0.5) * step
    soft = torch.special.ndtr(offset / (0.67 * step)) * (1 - (-((along / step) ** 2)).exp())
    response = soft.where(draw.chance(0.85), along > lower).masked_fill(edge < 0, 1)
    spectrum = modes.transform(torch.cat([clean, clean.flip(-1)], -1))
    return modes.field_of(spectrum * response, (x, y, 2 * slices))[..., :slices]
