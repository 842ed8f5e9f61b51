"""Independent priors on named parameters."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, distributions
from torch.distributions import Distribution, Transform, constraints

from eorml.plumbing import seeds
from eorml.plumbing.arrays import as_tensor, choose_device
from eorml.plumbing.errors import InputError, unknown

FORMS = "[low, high], {log_uniform = [low, high]} or {normal = [mean, sigma]}"
EDGE = 1e-7  # How far inside its bounds, as a fraction of the prior, a value on them is put.
MOST_DRAWS = 2**27


class Prior:
    """A prior for each parameter, in the order of the columns of θ.

    >>> prior = Prior(a=(0, 1), b={"log_uniform": (1, 100)}, c={"normal": (0, 2)},
    ...               d=torch.distributions.Beta(2.0, 5.0))
    >>> prior.sample(10, seed=0).shape
    torch.Size([10, 4])
    """

    def __init__(self, /, **parameters: Any) -> None:
        if not parameters:
            raise InputError(f"the prior is empty; give each varied parameter as {FORMS}")
        self._marginals = {name: _Marginal(name, form) for name, form in parameters.items()}

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._marginals)

    @property
    def bounds(self) -> dict[str, tuple[float, float]]:
        """The support of each parameter; infinite where it is unbounded."""
        return {name: marginal.bounds for name, marginal in self._marginals.items()}

    @property
    def medians(self) -> dict[str, float]:
        """Exact, but for torch distributions, whose medians are those of 10,001 draws."""
        return {name: marginal.median() for name, marginal in self._marginals.items()}

    def __len__(self) -> int:
        return len(self._marginals)

    def __repr__(self) -> str:
        return f"Prior({', '.join(f'{name}={form}' for name, form in self.describe().items())})"

    def sample(self, n: int, *, seed: int) -> Tensor:
        """(n, parameters) draws, in double precision."""
        if not 0 <= n <= MOST_DRAWS:
            raise InputError(f"n must be from 0 to {MOST_DRAWS} draws of the prior, not {n}")
        with seeds.seeded(seed):
            return self._draws((n,))

    def as_distribution(self, device: str = "cpu") -> PriorDistribution:
        """The prior as a single-precision torch distribution, which sbi's trainers accept."""
        return PriorDistribution(self, device)

    def contains(self, theta: ArrayLike) -> Tensor:
        """Whether each row of θ is inside the support."""
        theta = self._checked(theta)
        low, high = theta.new_tensor(list(self.bounds.values())).T
        # Single-precision copies of a value on a bound may round to just outside it.
        slack = 2 * EDGE * theta.abs()
        return ((theta >= low - slack) & (theta <= high + slack)).all(-1)

    def mismatch(self, theta: ArrayLike) -> str | None:
        """How these rows are clearly not draws from the prior, if so. A hypercube passes."""
        from scipy import stats

        columns = zip(
            self.names, self._checked(theta).T.numpy(), self.sample(10_000, seed=0).T, strict=True
        )
        for name, values, draws in columns:
            test = stats.ks_2samp(values, draws.numpy(), method="asymp")
            if test.statistic > 0.15 and test.pvalue < 1e-4:
                span = f"{values.min():g} to {values.max():g}, with median {np.median(values):g}"
                return f"{name} runs from {span}, unlike its prior"
        return None

    def log_prob(self, theta: ArrayLike) -> Tensor:
        """The log density of each row of θ; minus infinity outside the support."""
        each = self._by_column(theta, lambda m, x: m.distribution.log_prob(m.inside(x)))
        return each.sum(-1).where(self.contains(theta), -math.inf)

    def to_unbounded(self, theta: ArrayLike) -> Tensor:
        """Coordinates that fill the real line. Uniform and normal priors become standard normal."""
        return self._by_column(theta, lambda m, x: m.bijection.inv(m.inside(x)))

    def from_unbounded(self, unbounded: ArrayLike) -> Tensor:
        """The inverse of `to_unbounded`; its results are always inside the support."""
        return self._by_column(unbounded, lambda m, u: m.bijection(u).clamp(*m.bounds))

    def log_jacobian(self, unbounded: ArrayLike) -> Tensor:
        """log |dθ/du| for each row of unbounded coordinates u."""
        each = self._by_column(
            unbounded, lambda m, u: m.bijection.log_abs_det_jacobian(u, m.bijection(u))
        )
        return each.sum(-1)

    def named(self, theta: ArrayLike) -> dict[str, Tensor]:
        """θ as the mapping that simulators take."""
        return dict(zip(self.names, self._checked(theta).unbind(-1), strict=True))

    def describe(self) -> dict[str, Any]:
        """The prior as JSON values; `Prior(**prior.describe())` rebuilds it."""
        return {name: marginal.form for name, marginal in self._marginals.items()}

    def _draws(self, shape: Sequence[int]) -> Tensor:
        columns = [m.distribution.sample(torch.Size(shape)) for m in self._marginals.values()]
        return torch.stack([column.double() for column in columns], -1)

    def _checked(self, theta: ArrayLike) -> Tensor:
        theta = as_tensor(theta, "theta").double()
        if theta.shape[-1:] != (len(self),):
            raise InputError(
                f"theta has shape {tuple(theta.shape)}; its last axis must hold the "
                f"{len(self)} parameters {', '.join(self.names)}"
            )
        return theta

    def _by_column(self, theta: ArrayLike, apply: Callable[[_Marginal, Tensor], Tensor]) -> Tensor:
        columns = zip(self._marginals.values(), self._checked(theta).unbind(-1), strict=True)
        return torch.stack([apply(marginal, column) for marginal, column in columns], -1)


class PriorDistribution(Distribution):
    """A `Prior` with torch's interface. Like any torch distribution, it uses the global generator.

    >>> Prior(a=(0, 6), b={"normal": (1, 2)}).as_distribution().variance
    tensor([3., 4.])
    """

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012

    def __init__(self, prior: Prior, device: str | torch.device = "cpu") -> None:
        super().__init__(event_shape=torch.Size([len(prior)]), validate_args=False)
        self.prior = prior
        self.to(device)

    def to(self, device: str | torch.device) -> PriorDistribution:
        """Move it in place, as sbi does with its own priors."""
        self.device = choose_device(str(device))
        return self

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.prior._draws(sample_shape).to(self.device, torch.float32)

    def log_prob(self, value: Tensor) -> Tensor:
        """Minus infinity outside the support."""
        density = self.prior.log_prob(value.cpu().nan_to_num(0, 0, 0)).to(value.device)
        return density.float().where(value.isfinite().all(-1), -math.inf)

    @property
    def support(self) -> constraints.Constraint:
        low, high = self._tensor(list(self.prior.bounds.values())).T
        if (high - low).isfinite().all():
            return constraints.independent(constraints.interval(low, high), 1)
        each = [marginal.support() for marginal in self.prior._marginals.values()]
        return constraints.independent(constraints.cat(each, -1, [1] * len(each)), 1)

    @property
    def mean(self) -> Tensor:
        return self._tensor([one.moments()[0] for one in self.prior._marginals.values()])

    @property
    def variance(self) -> Tensor:
        return self._tensor([one.moments()[1] for one in self.prior._marginals.values()])

    def __repr__(self) -> str:
        return f"{self.prior}.as_distribution()"

    def _tensor(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.device)


def by_name(parameters: Mapping[str, Any] | None) -> Mapping[str, Any]:
    """A simulator's parameters, refusing a bare array of them."""
    if parameters is not None and not isinstance(parameters, Mapping):
        raise InputError("give parameters by name, as a dict; prior.named(theta) makes one")
    return {} if parameters is None else parameters


def rows_of(parameters: Mapping[str, Any] | None) -> tuple[list[dict[str, Any]], bool]:
    """One mapping of plain values for each member of the batch, and whether there is a batch."""
    plain = {
        name: value if isinstance(value, int | str) else as_tensor(value, name).tolist()
        for name, value in by_name(parameters).items()
    }
    shapes = {np.shape(value) for value in plain.values()} - {()}
    if not shapes:
        return [plain], False
    if len(shapes) > 1 or len(shape := shapes.pop()) > 1 or shape == (0,):
        raise InputError("each parameter is a number or a 1D array, and the arrays have one length")
    rows = [
        {name: value[row] if isinstance(value, list) else value for name, value in plain.items()}
        for row in range(shape[0])
    ]
    return rows, True


class _Marginal:
    """One parameter's distribution, and a bijection from the real line onto its support."""

    distribution: Distribution
    bijection: Transform
    bounds: tuple[float, float]
    form: dict[str, Any]

    def __init__(self, name: str, form: Any) -> None:
        if isinstance(form, Mapping) and set(form) == {"torch", "arguments"}:
            form = _rebuilt(name, form)
        if isinstance(form, Distribution):
            self._from_torch(name, form)
            return
        if not isinstance(form, Mapping):
            form = {"uniform": form}
        try:
            ((kind, pair),) = form.items()
            first, second = np.asarray(pair, dtype=float).tolist()
            finite = math.isfinite(first + second)
        except (TypeError, ValueError):
            finite = False
        if not finite:
            raise InputError(f"{name}: write its prior as {FORMS}; a fixed value is not a prior")
        self._from_pair(name, kind, first, second)

    def _from_pair(self, name: str, kind: str, first: float, second: float) -> None:
        self.form = {kind: [first, second]}
        if kind == "normal":
            if second <= 0:
                raise InputError(f"{name}: sigma must be positive, not {second:g}")
            self.distribution = distributions.Normal(_double(first), _double(second))
            self.bijection = distributions.AffineTransform(first, second)
            self.bounds = (-math.inf, math.inf)
            return
        if kind not in ("uniform", "log_uniform"):
            raise unknown(f"prior for {name}", kind, ["uniform", "log_uniform", "normal"])
        if first >= second:
            raise InputError(
                f"{name}: the bounds [{first:g}, {second:g}] are reversed or equal; "
                "write [low, high]"
            )
        self.bounds = (first, second)
        outer: list[Transform] = []
        if kind == "log_uniform":
            if first <= 0:
                raise InputError(f"{name}: log_uniform takes positive bounds, not their logarithms")
            first, second, outer = math.log(first), math.log(second), [distributions.ExpTransform()]
        flat = distributions.Uniform(_double(first), _double(second))
        self.distribution = distributions.TransformedDistribution(flat, outer) if outer else flat
        standard = distributions.Normal(_double(0), _double(1))
        self.bijection = distributions.ComposeTransform(
            [
                distributions.CumulativeDistributionTransform(standard),
                distributions.AffineTransform(first, second - first),
                *outer,
            ]
        )

    def _from_torch(self, name: str, distribution: Distribution) -> None:
        support = distribution.support
        if (
            distribution.batch_shape
            or distribution.event_shape
            or getattr(support, "is_discrete", True)
        ):
            raise InputError(f"{name}: give a continuous torch distribution of one number")
        self.distribution = distribution
        self.bijection = distributions.biject_to(support)
        self.bounds = (
            float(getattr(support, "lower_bound", -math.inf)),
            float(getattr(support, "upper_bound", math.inf)),
        )
        kind = type(distribution)
        if getattr(distributions, kind.__name__, None) is kind and distribution.arg_constraints:
            values = {
                key: float(getattr(distribution, key)) for key in distribution.arg_constraints
            }
            self.form = {"torch": kind.__name__, "arguments": values}
        else:
            # It cannot be rebuilt without its code, but a few draws tell it from another.
            with seeds.seeded(0):
                draws = [float(f"{draw:.5g}") for draw in distribution.sample((4,)).tolist()]
            self.form = {"torch": "custom", "arguments": {"name": kind.__name__, "draws": draws}}

    def median(self) -> float:
        if "torch" in self.form:
            with seeds.seeded(0):
                return float(self.distribution.sample((10_001,)).median())
        return float(f"{float(self.bijection(_double(0))):.12g}")

    def moments(self) -> tuple[float, float]:
        """The mean and the variance."""
        if "log_uniform" not in self.form:
            return float(self.distribution.mean), float(self.distribution.variance)
        low, high = self.bounds
        mean = (high - low) / math.log(high / low)
        return mean, mean * (high + low) / 2 - mean**2

    def support(self) -> constraints.Constraint:
        if "log_uniform" in self.form:
            return constraints.interval(*self.bounds)
        assert self.distribution.support is not None
        return self.distribution.support

    def inside(self, values: Tensor) -> Tensor:
        """`values` moved off the bounds, where the bijection and some densities diverge."""
        low, high = self.bounds
        margin = EDGE * (high - low) if math.isfinite(high - low) else 1e-30
        if "log_uniform" in self.form:
            return values.clamp(low * (1 + EDGE), high * (1 - EDGE))
        return values.clamp(low + margin, high - margin)


def _double(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float64)


def _rebuilt(name: str, form: Mapping[str, Any]) -> Distribution:
    if form["torch"] not in distributions.__all__:
        raise InputError(
            f"{name} has a torch distribution that a file cannot hold; pass your Prior as prior="
        )
    return getattr(distributions, form["torch"])(**form["arguments"])
