"""From a cube, its filters and what else the user knows, to what the network is told."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from eorml import fourier
from eorml.cube import Cube
from eorml.geometry import Geometry
from eorml.instrument.telescope import Telescope
from eorml.instrument.wedge import Wedge
from eorml.plumbing.errors import InputError
from eorml.reconstruction import modes
from eorml.reconstruction.modes import NoisyModes
from eorml.reconstruction.tiles import Tile, tiles

NoisePower = ArrayLike | Tensor | Callable[[Tensor, Tensor, float], ArrayLike | Tensor]
WEAKEST_RESPONSE = 1e-4  # Below this, float32's rounding would be amplified along with the sky.
MOST_FLAGGED = 0.3
COLDEST = 10.0  # How many times brighter than typical a sky in absorption can be.
HISTORY_ERRORS = (0.01, 0.25)  # The range that networks are trained on.


@dataclass(frozen=True, eq=False)
class Knowledge:
    """What a cube's filters do not record. See `Reconstructor.given`."""

    noise_power: NoisePower | None = None
    flagged: tuple[int, ...] = ()
    neutral_history: Mapping[float, ArrayLike | Tensor] | None = None


def measure(brightness_mk: Tensor, geometry: Geometry, known: Knowledge) -> list[NoisyModes]:
    """For a batch with one axis, the modes of each of `tiles(geometry)`."""
    flagged, measured = _flagged(brightness_mk, geometry, known), []
    brightness = brightness_mk.float() / modes.SCALE_MK
    if flagged.any():
        brightness = brightness * ~flagged.to(brightness.device)
    brightness = _deconvolved(brightness, geometry)
    for tile, data in zip(tiles(geometry), _instrument(geometry, brightness.device), strict=True):
        field = tile.cut(brightness)
        if geometry.is_light_cone:
            field = modes.faded(field, data.fade)
        if known.noise_power is not None:
            noise = _own_noise(known.noise_power, tile.geometry).to(field)
            data = data._replace(precision=1 / (1 / data.precision + noise))
        _require_known_mask(data.precision > 0)
        data = data._replace(modes=modes.transform(field) * (data.precision > 0))
        if flagged[tile.source].any():
            data = _without_channels(data, flagged[tile.source].nonzero().flatten())
        if known.neutral_history is not None:
            mean, error = _history_at(known.neutral_history, geometry, tile)
            data = data._replace(neutral_fraction=mean.to(field), neutral_error=error.to(field))
        measured.append(data)
    return measured


def noise_over_stated(cube: Cube, known: Knowledge) -> float | None:
    """The data's power over the stated noise's, in the modes where noise should swamp any sky.

    It is None if there are too few such modes to tell.
    """
    members, ratios = cube.brightness_mk.reshape(-1, *cube.geometry.shape), []
    for data in measure(members, cube.geometry, known):
        signal = modes.typical_power(data.shape, members.device) * COLDEST**2
        swamped = ((data.precision > 0) & (data.precision * signal < 1)).expand_as(data.modes)
        ratios.append(
            (modes.squared(data.modes) * data.precision)[swamped] / data.fade.square().mean()
        )
    each = torch.cat(ratios)
    return float(each.median()) / math.log(2) if len(each) >= 1000 else None


def response(telescope: Telescope, geometry: Geometry) -> Tensor:
    """(x, y, channels): what the telescope's weighting and smoothing multiply each uv cell by."""
    beam = torch.fft.ifftshift(telescope.beam(geometry), (0, 1))
    return torch.fft.fft2(beam.double(), dim=(0, 1)).real.float()


def deconvolved_noise(telescope: Telescope, geometry: Geometry) -> Tensor:
    """(x, y, channels): P_N once the response is divided out. It is infinite where unmeasured."""
    gain = response(telescope, geometry)
    return (telescope.noise_power(geometry) / gain.square()).where(
        gain > WEAKEST_RESPONSE, math.inf
    )


def _require_known_mask(kept: Tensor) -> None:
    if not kept.any():
        raise InputError("these data's filters and noise leave no mode; loosen the cuts")
    # Given such a comb, which no training example has, a network can mistake the signal's sign.
    if ((kept[..., :-1] & ~kept[..., 1:]).sum(-1) > 1).any():
        raise InputError(
            "these data's mask keeps several bands of k∥, and the network was trained for one in "
            "each uv cell; keep only the widest"
        )


def _telescopes(geometry: Geometry) -> list[Telescope]:
    return [step for step in geometry.filters if isinstance(step, Telescope)]


@lru_cache(maxsize=4)
def _inverse_response(geometry: Geometry, device: torch.device) -> Tensor | None:
    weighted = [t for t in _telescopes(geometry) if t.weighting != "uniform" or t.smoothing_arcmin]
    if not weighted:
        return None
    gain = torch.stack([response(telescope, geometry) for telescope in weighted]).prod(0)
    return (1 / gain).where(gain > WEAKEST_RESPONSE, 0)[:, : geometry.shape[1] // 2 + 1].to(device)


def _deconvolved(brightness: Tensor, geometry: Geometry) -> Tensor:
    if (inverse := _inverse_response(geometry, brightness.device)) is None:
        return brightness
    spectrum = torch.fft.rfft2(brightness, dim=(1, 2)) * inverse
    return torch.fft.irfft2(spectrum, geometry.shape[:2], dim=(1, 2))


@lru_cache(maxsize=4)
def _instrument(geometry: Geometry, device: torch.device) -> list[NoisyModes]:
    """For each tile, all but the modes themselves."""
    noise = torch.zeros(geometry.shape)
    for telescope in _telescopes(geometry):
        noise += deconvolved_noise(telescope, geometry)
    windows = [step.window_mpc for step in geometry.filters if isinstance(step, Wedge)]
    window = min([geometry.shape[2], *(length / geometry.cell_mpc for length in windows)])
    others = tuple(step for step in geometry.filters if not isinstance(step, Telescope))
    cpu, described = torch.device("cpu"), []
    for tile in tiles(geometry):
        shape = tile.geometry.shape
        variance = tile.cut(noise).mean(-1, keepdim=True) / modes.SCALE_MK**2 / geometry.cell_mpc**3
        precision = (1 / variance).clamp(max=modes.NOISELESS).repeat(1, 1, 1, shape[2] // 2 + 1)
        for step in others:
            precision *= step.kept_modes(tile.geometry)
        precision[0, 0, 0, 0] = 0
        fade = torch.ones(1, shape[2])
        if geometry.is_light_cone:
            precision = modes.in_a_tile(precision, shape, torch.tensor([float(window)]))
            fade = modes.tile_fade(shape[2], cpu)[None]
        redshifts = torch.tensor(geometry.redshifts)[tile.source][None]
        cell_mpc, unknown = torch.tensor([geometry.cell_mpc]), torch.tensor([modes.UNKNOWN])
        fields = (torch.zeros(0), precision, cell_mpc, redshifts, fade, 0 * fade, unknown)
        described.append(NoisyModes(*(field.to(device) for field in fields)))
    return described


def _own_noise(noise_power: NoisePower, geometry: Geometry) -> Tensor:
    """The variance that the user's P_N adds to each mode."""
    x, y, slices = geometry.shape
    if callable(noise_power):
        noise_power = noise_power(*fourier.cylindrical(geometry), geometry.redshift)
    power, shape = torch.as_tensor(noise_power).cpu().float(), (x, y, slices // 2 + 1)
    fits = power.ndim == 3 and all(
        size in (1, n) for size, n in zip(power.shape, shape, strict=True)
    )
    if power.ndim and not fits:
        raise InputError(
            f"noise_power has shape {tuple(power.shape)}; give one number, or P_N for each uv cell "
            f"as {(x, y, 1)}, or for each mode of a box's rfftn, or a function of k"
        )
    if not (power >= 0).all():
        raise InputError("noise_power must be 0 or more, in mK² Mpc³; use inf for unmeasured modes")
    return power / (modes.SCALE_MK**2 * geometry.cell_mpc**3)


def _flagged(brightness_mk: Tensor, geometry: Geometry, known: Knowledge) -> Tensor:
    """The slices that the user names, and those with only zeros where there should be noise."""
    slices = geometry.shape[2]
    flagged = torch.zeros(slices, dtype=torch.bool)
    if known.noise_power is not None or any(one.noise for one in _telescopes(geometry)):
        flagged = (brightness_mk.abs().amax((0, 1, 2)) == 0).cpu()
    for index in known.flagged:
        if not 0 <= index < slices:
            raise InputError(f"flagged names slice {index}, but the slices are 0 to {slices - 1}")
        flagged[index] = True
    if flagged.float().mean() > MOST_FLAGGED:
        raise InputError(
            f"{int(flagged.sum())} of the {slices} slices are flagged or empty, and the limit is "
            f"{MOST_FLAGGED:.0%}; cut out a section that has fewer"
        )
    return flagged


def _without_channels(data: NoisyModes, channels: Tensor) -> NoisyModes:
    """Replace flagged channels by their Wiener estimates, and count the error as noise.

    In each uv cell, the values in those channels are chosen to minimise χ². A mode with leverage ρ
    on them then keeps 1 − ρ of its signal, and gains ρ (1 − ρ) of its variance as noise.
    """
    device, slices = data.modes.device, data.shape[2]
    channels, power = channels.to(device), modes.typical_power(data.shape, device)
    weight = (data.precision / (1 + data.precision * power))[0].double()
    by_lag = torch.fft.irfft(weight, slices)
    ridge = (1e-4 * by_lag[..., :1] + 1e-9 * by_lag.max()).expand(-1, -1, len(channels))
    inverse = (by_lag[..., (channels[:, None] - channels) % slices] + ridge.diag_embed()).inverse()

    pull = modes.field_of(data.modes * weight, data.shape)[..., channels]
    pull = torch.view_as_real(torch.fft.fft2(pull, dim=(1, 2)))
    correction = weight.new_zeros(len(data.modes), *data.shape)
    wrong = torch.view_as_complex((inverse @ pull).contiguous())
    correction[..., channels] = torch.fft.ifft2(wrong, dim=(1, 2)).real

    _, along = modes.wavenumbers(data.shape, device)
    waves = ((channels[:, None] - channels).view(-1, 1) * along.double()).cos()
    leverage = (weight * (inverse.flatten(2) @ waves) / slices).float().clamp(0, 0.999)
    filled = (
        (data.modes - modes.transform(correction).to(data.modes)) * (weight > 0) / (1 - leverage)
    )

    def with_signal(signal: Tensor) -> NoisyModes:
        precision = (1 - leverage) * data.precision / (1 + leverage * data.precision * signal)
        return data._replace(modes=filled, precision=precision)

    return with_signal(power * modes.amplitude_of(with_signal(power)).square())


def _history_at(
    history: Mapping[float, ArrayLike | Tensor], geometry: Geometry, tile: Tile
) -> tuple[Tensor, Tensor]:
    """The mean neutral fraction in each of the tile's slices, and its error."""
    grid, first, last = sorted(history), geometry.redshifts[0], geometry.redshifts[-1]
    if not grid or first < grid[0] - 0.05 or last > grid[-1] + 0.05:
        raise InputError(
            f"neutral_history has the redshifts {grid}; it must span the data's, "
            f"{first:.3g} to {last:.3g}"
        )
    draws = [torch.as_tensor(history[redshift]).double().cpu().numpy() for redshift in grid]
    if not all(-0.001 <= one.mean() <= 1.001 for one in draws):
        raise InputError("neutral_history holds neutral fractions, which lie between 0 and 1")
    redshifts = np.array(geometry.redshifts)[tile.source.numpy()]
    mean = np.interp(redshifts, grid, [one.mean() for one in draws])
    error = np.interp(redshifts, grid, [one.std() for one in draws]).mean()
    error = modes.UNKNOWN if error > HISTORY_ERRORS[1] else max(error, HISTORY_ERRORS[0])
    return torch.from_numpy(mean)[None], torch.tensor([error])
