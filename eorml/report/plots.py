"""The figures of a run."""

from collections.abc import Mapping, Sequence

import corner
import numpy as np
from matplotlib.figure import Figure
from scipy import stats
from torch import Tensor

from eorml.campaign.campaign import Campaign
from eorml.cube import Cube
from eorml.diagnostics.sbc import Calibration
from eorml.report.labels import label

BLUE, RED, GREY = "#1f5fa8", "#c8402f", "#d5d9de"


def slices(stages: Mapping[str, Cube]) -> Figure:
    """A slice across the line of sight and one along it, for the cube at each stage."""
    first = next(iter(stages.values()))
    (x, y, depth), cell = first.geometry.shape, first.cell_mpc
    aspect = min(depth / y, 5.0)
    height = min(2.6, 8.2 / (1 + aspect))
    figure = Figure(
        (height * (1 + aspect) + 2.2, (height + 0.35) * len(stages) + 0.5), layout="constrained"
    )
    rows = figure.subplots(
        len(stages), 2, width_ratios=[1, aspect], squeeze=False, sharex="col", sharey=True
    )
    for (across, along), (name, cube) in zip(rows, stages.items(), strict=True):
        values = cube.brightness_mk.cpu().numpy()
        top = float(np.quantile(np.abs(values[::4, ::4]), 0.995)) or 1.0
        signed = values.min() < 0
        style = {
            "cmap": "RdBu_r" if signed else "magma",
            "vmin": -top * signed,
            "vmax": top,
            "origin": "lower",
            "aspect": "auto",
        }
        across.imshow(values[:, :, depth // 2].T, extent=(0, x * cell, 0, y * cell), **style)
        image = along.imshow(values[x // 2], extent=(0, depth * cell, 0, y * cell), **style)
        across.set_ylabel("y [Mpc]")
        across.set_title(f"z = {cube.redshifts[depth // 2]:.2f}", fontsize=9)
        along.set_title(name, loc="left", fontsize=11, fontweight="bold")
        figure.colorbar(image, ax=along, label="δT$_b$ [mK]", pad=0.015, aspect=12)
    low, high = first.redshifts[[0, -1]]
    span = f", from z = {low:.2f} to {high:.2f}" if high > low else ""
    rows[-1, 0].set_xlabel("x [Mpc]")
    rows[-1, 1].set_xlabel(f"line of sight [Mpc]{span}")
    return figure


def posterior(samples: Tensor, truth: Sequence[float], training: Campaign) -> Figure:
    """68% and 95% contours with the truth, over the range of the prior."""
    width, prior = samples.shape[1], training.parameters.numpy()
    figure = Figure((1.2 + 2.3 * max(width, 1.5),) * 2)
    both = np.vstack([prior, np.quantile(samples.numpy(), [0.005, 0.995], axis=0), truth])
    corner.corner(
        samples.numpy(),
        fig=figure,
        labels=[label(name) for name in training.names],
        truths=truth if width > 1 else None,
        truth_color=RED,
        range=list(zip(both.min(0), both.max(0), strict=True)),
        bins=70,
        smooth=1.0,
        levels=(0.68, 0.95),
        color=BLUE,
        plot_datapoints=False,
        plot_density=False,
        fill_contours=True,
        quiet=True,
        hist_kwargs={"density": True, "linewidth": 1.5},
    )
    for axis, column, true in zip(figure.axes[:: width + 1], prior.T, truth, strict=True):
        axis.hist(column, bins=12, density=True, color=GREY, zorder=0)
        axis.axvline(true, color=RED)
    return figure


def ranks(calibration: Calibration) -> Figure:
    """Rank histograms, and how far each credible level is from what it claims."""
    count, width = calibration.quantiles.shape
    figure = Figure((1 + 3.2 * width, 5.2), layout="constrained")
    columns = figure.subplots(2, width, squeeze=False, sharex=True, sharey="row").T
    bins = int(np.clip(count // 20, 4, 20))
    band = stats.binom.ppf([0.005, 0.995], count, 1 / bins)
    level, limit = np.linspace(0, 1, 201), max(calibration.resolution, calibration.tolerance)
    for (top, bottom), values, result in zip(
        columns, calibration.quantiles.T, calibration.parameters, strict=True
    ):
        colour = RED if result.fault else BLUE
        top.axhspan(*band, color=GREY)
        top.hist(values, bins, range=(0, 1), histtype="step", color=colour, linewidth=1.8)
        top.set_title(label(result.name) + (f": {result.fault}" if result.fault else ""))
        bottom.axhspan(-limit, limit, color=GREY)
        bottom.axhline(0, color="black", linewidth=0.5)
        for name, style, sample in (
            ("one-sided", "-", values),
            ("central", "--", np.abs(2 * values - 1)),
        ):
            excess = np.searchsorted(np.sort(sample), level) / count - level
            bottom.plot(level, excess, style, color=colour, label=name)
        bottom.set(xlim=(0, 1), xlabel="quantile of the truth, or credible level")
        bottom.margins(y=0.3)
    columns[0, 0].set_ylabel("skies")
    columns[0, 1].set_ylabel("coverage − level")
    columns[0, 1].legend(frameon=False, fontsize=8, ncols=2, loc="upper center")
    return figure


def failures(campaign: Campaign) -> Figure:
    """The share of simulations that failed, against each parameter."""
    failed = np.array([list(failure.parameters.values()) for failure in campaign.failures])
    everything = np.vstack([campaign.parameters.numpy(), failed])
    figure = Figure((1 + 3.2 * len(campaign.names), 2.8), layout="constrained")
    axes = figure.subplots(1, len(campaign.names), squeeze=False, sharey=True)[0]
    for axis, name, bad, drawn in zip(axes, campaign.names, failed.T, everything.T, strict=True):
        totals, edges = np.histogram(drawn, int(np.clip(len(drawn) // 10, 4, 20)))
        axis.stairs(
            np.histogram(bad, edges)[0] / totals.clip(1), edges, color=RED, fill=True, alpha=0.35
        )
        axis.plot(bad[:2000], np.zeros(len(bad[:2000])), "|", color=RED, markersize=14)
        axis.set_xlabel(label(name))
    axes[0].set_ylabel("share that failed")
    return figure
