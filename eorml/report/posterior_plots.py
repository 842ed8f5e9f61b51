"""Corner plots, and the plots of calibration."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from scipy import stats

from eorml.diagnostics.sbc import Calibration
from eorml.diagnostics.uniformity import LEVELS, Bands
from eorml.plumbing.arrays import as_tensor
from eorml.plumbing.errors import InputError
from eorml.report.corner import corner_axes, draw_regions, is_constant
from eorml.report.labels import BLUE, COLOURS, GREY, RED, label

COLUMNS = 4


def plot_posteriors(
    samples: ArrayLike | Mapping[str, ArrayLike],
    names: Sequence[str],
    *,
    truth: ArrayLike | None = None,
    prior: ArrayLike | None = None,
) -> Figure:
    """A corner plot of the densest regions that hold 68% and 95% of the samples.

    Args:
        samples: (samples, names), or a dict of up to seven such arrays to overlay.
        truth: a value for each name.
        prior: (draws, names), shown in grey. The axes then span it, and are logarithmic where it
            spans decades.
    """
    given = samples if isinstance(samples, Mapping) else {"": samples}
    sets = [_columns(values, "samples", names) for values in given.values()]
    if not 1 <= len(sets) <= len(COLOURS):
        raise InputError(f"give from 1 to {len(COLOURS)} arrays of samples, not {len(sets)}")
    marks = (
        [] if truth is None else [_columns([as_tensor(truth, "truth").tolist()], "truth", names)]
    )
    draws = [] if prior is None else [_columns(prior, "prior", names)]
    spans = [np.quantile(one, [0.001, 0.999], axis=0) for one in sets]
    extent = np.vstack([*spans, *marks, *draws])
    low, high = extent.min(0), extent.max(0)
    logarithmic = np.vstack([*sets, extent]).min(0) > 0
    logarithmic &= 8 * np.median(draws[0], 0) < np.quantile(draws[0], 0.99, 0) if draws else False
    margin = np.where(
        [is_constant(one) for one in extent.T], 1e-3, 0 if draws else 0.04 * (high - low)
    )
    figure, axes = corner_axes(names, low - margin, high + margin, list(given))
    for one in (*sets, *draws):
        np.log10(one, out=one, where=logarithmic)
    for row, column in zip(*np.tril_indices(len(names)), strict=True):
        axis, log = axes[row, column], logarithmic[[column, row]]
        if log[0]:
            axis.set_xscale("log")
        for mark in marks:
            axis.axvline(mark[0, column], color=RED, linewidth=1)
        if row == column:
            for one in draws:
                _marginal(axis, one[:, row], 12, log[0], color=GREY, fill=True)
            for colour, one in zip(COLOURS, sets, strict=False):
                bins = int(np.clip(1.5 * len(one) ** (1 / 3), 8, 60))
                _marginal(axis, one[:, row], bins, log[0], color=colour, linewidth=1.5)
            continue
        if log[1]:
            axis.set_yscale("log")
        for mark in marks:
            axis.axhline(mark[0, row], color=RED, linewidth=1)
        for colour, one in zip(COLOURS, sets, strict=False):
            draw_regions(axis, one[:, column], one[:, row], log, colour, fill=len(sets) == 1)
    return figure


def _columns(values: ArrayLike, what: str, names: Sequence[str]) -> np.ndarray:
    table = as_tensor(values, what).detach().cpu().numpy().astype(float)
    if table.shape[1:] != (len(names),) or not len(table):
        raise InputError(f"{what} needs {len(names)} columns, one for each name, not {table.shape}")
    return table


def _marginal(axis: Axes, values: np.ndarray, bins: int, logarithmic: bool, **style: Any) -> None:
    low, high = np.quantile(values, [0.001, 0.999])
    if not is_constant(np.array([low, high])):
        density, edges = np.histogram(values, bins, (low, high), density=True)
        axis.stairs(density, 10**edges if logarithmic else edges, **style)
    else:
        axis.axvline(10**low if logarithmic else low, color=style["color"])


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
