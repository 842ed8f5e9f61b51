"""Fisher ellipses, and distributions of the Fisher information."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

from eorml.diagnostics.fisher import Fisher
from eorml.diagnostics.forecast import FisherDistribution
from eorml.diagnostics.ranking import Information
from eorml.plumbing.errors import InputError
from eorml.report.corner import LINE_WIDTHS, SHARES, colour_of, corner_axes
from eorml.report.labels import BLUE


def plot_ellipses(
    forecasts: Fisher | Mapping[str, Fisher], at: Mapping[str, float] | None = None
) -> Figure:
    """The 68% and 95% regions of one forecast, or of several by name, around the point `at`."""
    named = forecasts if isinstance(forecasts, Mapping) else {"": forecasts}
    if not all(isinstance(one, Fisher) for one in named.values()):
        raise InputError("give one Fisher matrix, or a dict of several by name")
    names = next(iter(named.values())).names
    if any(one.names != names or one.unconstrained for one in named.values()):
        raise InputError("the forecasts must all constrain the same parameters, in the same order")
    if at is not None and not (isinstance(at, Mapping) and at.keys() >= set(names)):
        raise InputError(f"`at` must be a dict with {', '.join(names)}")
    centre = np.array([float(at[name]) if at else 0.0 for name in names])
    reach = 3 * np.max([one.errors.numpy() for one in named.values()], axis=0)
    figure, axes = corner_axes(names, centre - reach, centre + reach, list(named))
    angle = np.linspace(0, 2 * np.pi, 200)
    for index, one in enumerate(named.values()):
        for row, axis in enumerate(axes.diagonal()):
            x = centre[row] + float(one.errors[row]) * np.linspace(-4, 4, 200)
            axis.plot(x, stats.norm.pdf(x, centre[row], float(one.errors[row])), colour_of(index))
        for row, column in zip(*np.tril_indices(len(names), -1), strict=True):
            pair = [column, row]
            factor = np.linalg.cholesky(one.covariance.numpy()[np.ix_(pair, pair)])
            for share, width in zip(SHARES, LINE_WIDTHS, strict=True):
                circle = stats.chi2.ppf(share, 2) ** 0.5 * np.array([np.cos(angle), np.sin(angle)])
                ellipse = centre[pair, None] + factor @ circle
                axes[row, column].plot(*ellipse, color=colour_of(index), linewidth=width)
    for axis in axes.diagonal():
        axis.set_ylim(0, None)
    return figure


def plot_fisher_distribution(found: FisherDistribution | Mapping[str, Information]) -> Figure:
    """Each summary's information at every point, with its median and quartiles."""
    summaries = found if isinstance(found, Mapping) else found.ranked()
    figure = Figure((11, 1.3 + 0.45 * len(summaries)), layout="constrained")
    plain, with_prior = figure.subplots(1, 2, sharey=True)
    shown: dict[Any, list[float]] = {plain: [], with_prior: []}
    for row, one in enumerate(summaries.values()):
        spread = np.random.default_rng(0).uniform(-0.25, 0.25, len(one.gain))
        for axis, values in (
            (plain, one.log_det.numpy()),
            (with_prior, one.gain.numpy()),
        ):
            axis.plot(values, row + spread, ".", color=BLUE, alpha=0.35, markersize=4)
            # Unconstrained points count in the quartiles, which then run off the left edge.
            low, middle, high = np.quantile(values.clip(min=-1e3), [0.25, 0.5, 0.75])
            axis.plot([low, high], [row, row], color="black", scalex=False)
            axis.plot(middle, row, "|", color="black", markersize=14, mew=2, scalex=False)
            shown[axis].extend(values[np.isfinite(values)])
        if one.unconstrained:
            where = plain.get_yaxis_transform()
            plain.text(
                0.01, row, f"← {one.unconstrained}", transform=where, va="bottom", fontsize=9
            )
    names = [
        f"{name}\n(lower bound)" if one.is_lower_bound else name for name, one in summaries.items()
    ]
    plain.set_yticks(range(len(summaries)), names, parse_math=False)
    plain.set_ylim(len(summaries) - 0.5, -0.5)
    for axis, finite in shown.items():
        low, high = min(finite, default=0), max(finite, default=0)
        margin = 0.04 * (high - low) or 1
        axis.set_xlim(low - margin * (4 if axis is plain else 1), high + margin)
    plain.set_xlabel("ln det F (← points with an unconstrained direction)")
    with_prior.set_xlabel("½ ln det (1 + F × prior covariance) [nats]")
    return figure
