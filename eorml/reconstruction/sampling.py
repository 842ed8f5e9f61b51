"""Drawing whole skies that agree with the data.

A fictitious measurement of the sky starts as pure noise and is made ever sharper, as in a diffusion
model (Song et al. 2021). At each step the network estimates the sky from that measurement and the
data together. The measurement covers a whole light cone, so tiles leave no seams.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.polynomial import legendre
from scipy.interpolate import BarycentricInterpolator
from torch import Tensor

from eorml.geometry import Geometry
from eorml.plumbing import seeds
from eorml.reconstruction import modes
from eorml.reconstruction.modes import NoisyModes
from eorml.reconstruction.tiles import blended, tiles
from eorml.reconstruction.unrolled import Unrolled


@dataclass(frozen=True)
class Solver:
    """The defaults gave the truest skies from "general", on seeds that its study does not use."""

    steps: int = 16
    first_level: float = 1e-4
    last_level: float = 400.0
    """The measurement's precision, in units of `sampler_precision`."""
    crowding: float = 1.4
    """Above 1, the steps shorten towards the end."""
    order: int = 3
    """How many of the latest estimates a step extrapolates from."""
    churn: float = 1.0
    """At 1 every step draws fresh noise, as in a diffusion. At 0 only the first does."""
    exact_above: float = 1e3
    """Modes with this signal-to-noise are taken from the measurements rather than the network."""


def draw(
    network: Unrolled,
    data: Sequence[NoisyModes],
    geometry: Geometry,
    each: Sequence[int],
    solver: Solver,
) -> Tensor:
    """A sky in mK for each seed, given each tile's data, with exactly 0 in ionised voxels."""
    device, parts, shape = data[0].modes.device, tiles(geometry), geometry.shape
    colour = modes.sampler_precision(shape, device).rsqrt()
    precision = modes.sampler_precision(data[0].shape, device)
    power = modes.typical_power(data[0].shape, device)

    def noise(step: int) -> Tensor:
        white = seeds.normals(shape, each, f"sample step {step}", device)
        return modes.field_of(modes.transform(white) * colour, shape)

    def in_tile(one: NoisyModes, measured: Tensor, time: float, stages: int | None) -> Tensor:
        fictitious = modes.transform(modes.faded(measured, one.fade))
        both = one.with_measurement(fictitious, precision * math.exp(2 * time))
        logits, brightness = network(both, stages)
        exact = 1 - 1 / (1 + (both.precision * power / solver.exact_above).square())
        missed = both.modes - modes.transform(modes.faded(brightness, one.fade))
        return torch.stack([logits, brightness + modes.field_of(missed * exact, one.shape)])

    def estimate(measured: Tensor, time: float, stages: int | None) -> Tensor:
        pairs = zip(parts, data, strict=True)
        fields = (in_tile(one, tile.cut(measured), time, stages) for tile, one in pairs)
        return blended(parts, fields, shape[2])

    # Time is −ln of the measurement's noise, which must at first swamp even the brightest sky.
    brightest = max(float(modes.amplitude_of(one).max()) for one in data)
    first, last = math.log(solver.first_level / brightest**2) / 2, math.log(solver.last_level) / 2
    times = last - (last - first) * np.linspace(1, 0, solver.steps) ** solver.crowding
    start = blended(
        parts, (network(one, network.quick_stages).brightness for one in data), shape[2]
    )
    measured = start + math.exp(-first) * noise(0)
    estimates: list[Tensor] = []
    for step, time in enumerate(times[:-1]):
        estimates = [*estimates, estimate(measured, time, network.quick_stages)[1]][-solver.order :]
        earlier, length = times[step + 1 - len(estimates) : step + 1], times[step + 1] - time
        measured = measured * math.exp(-(1 + solver.churn) * length)
        for weight, one in zip(_weights(earlier, length, solver.churn), estimates, strict=True):
            measured.add_(one, alpha=weight)
        if solver.churn:
            fresh = math.exp(-times[step + 1]) * math.sqrt(-math.expm1(-2 * solver.churn * length))
            measured.add_(noise(step + 1), alpha=fresh)
    logits, brightness = estimate(measured, last, None)
    return brightness.masked_fill(logits > 0, 0) * modes.SCALE_MK


def _weights(earlier: np.ndarray, length: float, churn: float) -> list[float]:
    """What each earlier estimate adds over a step, by the exponential Adams–Bashforth rule."""
    nodes, widths = legendre.leggauss(8)
    ahead = length * (nodes + 1) / 2
    kernel = (1 + churn) * np.exp((1 + churn) * (ahead - length)) * widths * length / 2
    if len(earlier) == 1:
        return [float(kernel.sum())]
    basis = BarycentricInterpolator(earlier - earlier[-1], np.eye(len(earlier)))
    return (kernel @ basis(ahead)).tolist()
