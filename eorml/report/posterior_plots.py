"""Corner plots, and the plots of calibration."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import corner
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from scipy import stats

from eorml.diagnostics.sbc import Calibration
from eorml.diagnostics.uniformity import LEVELS, Bands
from eorml.plumbing.arrays import as_tensor
from eorml.plumbing.errors import InputError
from eorml.report.labels import BLUE, COLOURS, GREY, RED, label

COLUMNS = 4


def plot_posteriors(
    samples: Any, names: Sequence[str], *, truth: Any = None, prior: Any = None
) -> Figure:
    """A corner plot of 68% and 95% regions.

    Args:
        samples: (samples, names), or a dict of up to seven such arrays to overlay.
        truth: a value for each name.
        prior: (draws, names), shown in grey. The axes then span it.
    """
    given = samples if isinstance(samples, Mapping) else {"": samples}
    sets = {key: as_tensor(values, "samples").cpu().numpy() for key, values in given.items()}
    width = len(names)
    if len(sets) > len(COLOURS) or any(one.shape[1:] != (width,) for one in sets.values()):
        raise InputError(
            f"give up to {len(COLOURS)} arrays of (samples, {width}), one for each name"
        )
    spans = [np.quantile(one, [0.001, 0.999], axis=0) for one in sets.values()]
    extent = np.vstack([*spans, *(np.asarray(one) for one in (truth, prior) if one is not None)])
    low, high = extent.min(0), extent.max(0)
    figure = Figure((1.2 + min(2.3 * max(width, 1.5), 11),) * 2)
    for colour, values in zip(COLOURS, sets.values(), strict=False):
        corner.corner(
            values,
            fig=figure,
            labels=[label(name) for name in names],
            range=list(zip(low, high + 1e-3 * (high == low), strict=True)),
            bins=70 if len(sets) == 1 else 22,
            smooth=1.0,
            levels=(0.68, 0.95),
            color=colour,
            max_n_ticks=4,
            plot_datapoints=False,
            plot_density=False,
            fill_contours=len(sets) == 1,
            no_fill_contours=True,
            quiet=True,
            hist_kwargs={"density": True, "linewidth": 1.5},
            contour_kwargs={"linewidths": (0.7, 1.5)},
        )
    axes = np.array(figure.axes, dtype=object).reshape(width, width)
    for index, axis in enumerate(axes.diagonal()):
        if prior is not None:
            axis.hist(np.asarray(prior)[:, index], bins=12, density=True, color=GREY, zorder=0)
        axis.set_ylim(0, 1.08 * axis.dataLim.ymax)
        if truth is not None:
            for below in axes[index:, index]:
                below.axvline(float(truth[index]), color=RED, linewidth=1)
            for beside in axes[index, :index]:
                beside.axhline(float(truth[index]), color=RED, linewidth=1)
    if len(sets) > 1:
        lines = [Line2D([], [], color=colour) for colour in COLOURS[: len(sets)]]
        figure.legend(lines, list(sets), loc="upper right", frameon=False, fontsize=12)
    return figure


def plot_calibration(calibration: Calibration) -> Figure:
    """Rank histograms, and how far each credible level is from what it claims."""
    panels: list[tuple[str, str | None, np.ndarray]] = [
        (label(one.name), one.fault, values)
        for one, values in zip(calibration.parameters, calibration.quantiles.T, strict=True)
    ]
    joint = calibration.joint
    panels.append(("all together (TARP)", "fails" if joint.failed else None, joint.quantiles))
    rows = math.ceil(len(panels) / (COLUMNS + (len(panels) == COLUMNS + 1)))
    columns = math.ceil(len(panels) / rows)
    figure = Figure((1 + 2.7 * columns, 4.4 * rows), layout="constrained")
    grid = figure.subplots(2 * rows, columns, squeeze=False, sharey="row")
    pairs = list(zip(grid[::2].flat, grid[1::2].flat, strict=True))
    for (top, bottom), (title, fault, values) in zip(pairs, panels, strict=False):
        _histogram(top, values, RED if fault else BLUE)
        _coverage(bottom, values, calibration.bands, RED if fault else BLUE)
        top.set_title(title + (f"\n{fault}" if fault else ""), fontsize=11)
    for pair in pairs[len(panels) :]:
        for axis in pair:
            axis.set_visible(False)
    for axis, text in zip(grid[:, 0], ["skies", "coverage − level"] * rows, strict=True):
        axis.set_ylabel(text)
    figure.legend(
        *grid[1, 0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False
    )
    return figure


def _histogram(axis: Axes, quantiles: np.ndarray, colour: str) -> None:
    bins = int(np.clip(len(quantiles) // 20, 4, 20))
    axis.axhspan(*stats.binom.ppf([0.005, 0.995], len(quantiles), 1 / bins), color=GREY)
    axis.hist(quantiles, bins, range=(0, 1), histtype="step", color=colour, linewidth=1.8)
    axis.set(xlim=(0, 1), xlabel="quantile of the truth")


def _coverage(axis: Axes, quantiles: np.ndarray, bands: Bands, colour: str) -> None:
    axis.fill_between(LEVELS, *(bands.allowed - LEVELS), color="#e9ecef")
    axis.fill_between(LEVELS, *(bands.chance - LEVELS), color="#c9ced6")
    axis.axhline(0, color="black", linewidth=0.5)
    for name, style, values in (
        ("one-sided intervals", "-", quantiles),
        ("central intervals", "--", np.abs(2 * quantiles - 1)),
    ):
        excess = np.sort(values).searchsorted(LEVELS) / len(values) - LEVELS
        axis.plot(LEVELS, excess, style, color=colour, label=name)
    axis.set(xlim=(0, 1), xlabel="credible level")
