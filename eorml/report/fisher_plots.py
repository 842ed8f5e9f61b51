"""Fisher ellipses, and distributions of the Fisher information."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from scipy import stats

from eorml.diagnostics.fisher import Fisher
from eorml.diagnostics.forecast import FisherDistribution
from eorml.diagnostics.ranking import Information
from eorml.plumbing.errors import InputError
from eorml.report.labels import BLUE, COLOURS, label


def plot_ellipses(
    forecasts: Fisher | Mapping[str, Fisher], at: Mapping[str, Any] | None = None
) -> Figure:
    """The 68% and 95% regions of one forecast, or of several by name, around the point `at`."""
    named = forecasts if isinstance(forecasts, Mapping) else {"": forecasts}
    if not all(isinstance(one, Fisher) for one in named.values()):
        raise InputError("give one Fisher matrix, or a dict of several by name")
    names = next(iter(named.values())).names
    if at is not None and not (isinstance(at, Mapping) and at.keys() >= set(names)):
        raise InputError(f"`at` must be a dict with {', '.join(names)}")
    centre = np.array([float(at[name]) if at else 0.0 for name in names])
    reach = 3 * np.max([one.errors.numpy() for one in named.values()], axis=0)
    figure = Figure((1.5 + 2.2 * len(names),) * 2, layout="constrained")
    axes = figure.subplots(len(names), len(names), squeeze=False, sharex="col")
    angle = np.linspace(0, 2 * np.pi, 200)
    for (row, column), axis in np.ndenumerate(axes):
        axis.set_visible(column <= row)
        for index, one in enumerate(named.values()):
            colour, pair = COLOURS[index % len(COLOURS)], [column, row]
            if row == column:
                x = centre[row] + reach[row] * np.linspace(-1, 1, 400)
                axis.plot(x, stats.norm.pdf(x, centre[row], float(one.errors[row])), color=colour)
            elif column < row:
                factor = np.linalg.cholesky(one.covariance.numpy()[np.ix_(pair, pair)])
                for level, thickness in ((0.68, 1.6), (0.95, 0.7)):
                    circle = stats.chi2.ppf(level, 2) ** 0.5 * np.array(
                        [np.cos(angle), np.sin(angle)]
                    )
                    axis.plot(*(centre[pair, None] + factor @ circle), color=colour, lw=thickness)
        if row == column:
            axis.set(yticks=[], ylim=(0, None))
        else:
            axis.set_ylim(centre[row] - reach[row], centre[row] + reach[row])
            axis.set_ylabel(label(names[row]) if column == 0 else "")
    for axis, name in zip(axes[-1], names, strict=True):
        axis.set_xlabel(label(name))
    if len(named) > 1:
        lines = [Line2D([], [], color=COLOURS[i % len(COLOURS)]) for i in range(len(named))]
        figure.legend(lines, list(named), loc="upper right", frameon=False)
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
    plain.set_yticks(range(len(summaries)), list(summaries), parse_math=False)
    plain.set_ylim(len(summaries) - 0.5, -0.5)
    for axis, finite in shown.items():
        low, high = min(finite, default=0), max(finite, default=0)
        margin = 0.04 * (high - low) or 1
        axis.set_xlim(low - margin * (4 if axis is plain else 1), high + margin)
    plain.set_xlabel("ln det F (← points with an unconstrained direction)")
    with_prior.set_xlabel("½ ln det (1 + F × prior covariance) [nats]")
    return figure
