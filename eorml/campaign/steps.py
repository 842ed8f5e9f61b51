"""Where to simulate on either side of each point, for the derivatives of a Fisher matrix."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from eorml.plumbing.errors import InputError, unknown
from eorml.prior import Prior, rows_of

STEP_SIGMAS = 1 / 6
SHORTEST = 1 / 8  # Of a step that is cut short by a bound. Shorter ones are mostly noise.
CLEARANCE = 0.9  # The share of the way to a bound that such a step goes.


@dataclass(frozen=True)
class Scale:
    """A parameter's prior in its natural coordinate: θ itself, or log₁₀ θ."""

    logarithmic: bool
    sigma: float
    bounds: tuple[float, float]
    """Of θ."""

    def coordinate(self, theta: Tensor) -> Tensor:
        return theta.log10() if self.logarithmic else theta

    def theta(self, coordinate: Tensor) -> Tensor:
        return 10**coordinate if self.logarithmic else coordinate

    def slope(self, theta: Tensor) -> Tensor:
        """dθ / d coordinate."""
        return theta * math.log(10) if self.logarithmic else torch.ones_like(theta)


def scales_of(prior: Prior) -> dict[str, Scale]:
    """A log-uniform prior is logarithmic, and so is any other that is far less skewed that way."""
    scales, forms = {}, prior.describe()
    for name, draws in prior.named(prior.sample(100_000, seed=0)).items():
        logarithmic, bounds = "log_uniform" in forms[name], prior.bounds[name]
        if "torch" in forms[name] and bounds[0] >= 0 and draws.min() > 0:
            logarithmic = _skewness(draws) > max(2 * abs(_skewness(draws.log())), 0.1)
        if forms[name].get("torch") == "custom":  # Its declared support may be too wide.
            bounds = (float(draws.min()), float(draws.max()))
        values = draws.log10() if logarithmic else draws
        low, high = values.quantile(values.new_tensor([0.16, 0.84])).tolist()
        # Tails as long as Cauchy's make the standard deviation meaningless.
        sigma = float(values.std()) if values.std() < high - low else (high - low) / 2
        scales[name] = Scale(logarithmic, sigma, bounds)
    return scales


def _skewness(values: Tensor) -> float:
    return float(((values - values.mean()) / values.std()).pow(3).mean())


@dataclass(frozen=True)
class Layout:
    """Each tensor is (points, parameters), in the units of θ."""

    names: tuple[str, ...]
    points: Tensor
    plus: Tensor
    minus: Tensor
    steps: Tensor
    """A derivative is the difference between `plus` and `minus`, over twice this."""

    @property
    def around(self) -> Tensor:
        """(points × 2 × parameters, parameters): θ with one parameter moved to either side."""
        moved = torch.eye(len(self.names), dtype=torch.bool)
        sides = torch.stack([self.plus, self.minus], 1)[:, :, None]
        return sides.where(moved, self.points[:, None, None]).flatten(0, 2)


def lay_out(
    at: Mapping[str, Any],
    given: Mapping[str, float],
    prior: Prior | None = None,
    narrowing: Tensor | float = 1.0,
) -> Layout:
    """Steps about each point. With a prior they stay in its support, and need not be `given`.

    Args:
        narrowing: (points, parameters) factors by which to shorten the steps.
    """
    for name in given.keys() - at.keys():
        raise unknown("parameter", name, at)
    if not all(0 < step < math.inf for step in given.values()) or not (
        prior or given.keys() == at.keys()
    ):
        raise InputError(f"steps must give a positive step for each of {', '.join(at)}")
    if prior and set(prior.names) != set(at):
        raise InputError(f"`at` must give exactly the prior's parameters, {', '.join(prior.names)}")
    points = torch.tensor([list(row.values()) for row in rows_of(at)[0]], dtype=torch.float64)
    scales = (
        scales_of(prior) if prior else dict.fromkeys(at, Scale(False, 1, (-math.inf, math.inf)))
    )
    factors = torch.as_tensor(narrowing).expand_as(points)
    columns = []
    for name, theta, factor in zip(at, points.T, factors.T, strict=True):
        low, high = prior.bounds[name] if prior else scales[name].bounds
        if ((theta < low) | (theta > high)).any():
            raise InputError(f"{name} lies outside its prior, {low:g} to {high:g}; move it inside")
        columns.append(_sides(theta, scales[name], given.get(name), factor))
    plus, minus, steps = torch.stack(columns, -1)
    return Layout(tuple(at), points, plus, minus, steps)


def _sides(theta: Tensor, scale: Scale, given: float | None, narrowing: Tensor) -> Tensor:
    """(3, points): plus, minus and the step, for one parameter."""
    usual = float(f"{STEP_SIGMAS * scale.sigma:.2g}")
    if given is None:
        return _inside(theta, torch.full_like(theta, usual), scale, narrowing)
    linear = Scale(False, scale.sigma, scale.bounds)
    sides = _inside(theta, torch.full_like(theta, given), linear, narrowing)
    if not scale.logarithmic:
        return sides
    # One step cannot suit every decade, so at small θ the usual one takes over.
    return sides.where(given <= usual * scale.slope(theta), _sides(theta, scale, None, narrowing))


def _inside(theta: Tensor, step: Tensor, scale: Scale, narrowing: Tensor) -> Tensor:
    """Steps shrink near a bound. Only for a point almost on it does the pair move off centre."""
    centre, (low, high) = scale.coordinate(theta), scale.coordinate(theta.new_tensor(scale.bounds))
    room = torch.minimum(centre - low, high - centre)
    shortest = SHORTEST * step.clamp(max=high - low)
    step = step.where(step < room, (CLEARANCE * room).maximum(shortest)) / narrowing
    centre = centre.where(
        step < room, centre.clamp(low + step / CLEARANCE, high - step / CLEARANCE)
    )
    plus, minus = scale.theta(centre + step), scale.theta(centre - step)
    return torch.stack([plus, minus, step * scale.slope(theta)])


def steps_for(
    prior: Prior, given: Mapping[str, float], at: Mapping[str, float] | None = None
) -> dict[str, float]:
    """Each parameter's step at one point, by default the prior's medians, in the units of θ."""
    layout = lay_out(at or prior.medians, given, prior)
    return dict(zip(layout.names, layout.steps[0].tolist(), strict=True))
