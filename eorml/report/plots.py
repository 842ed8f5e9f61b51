"""The figures of a run's simulations."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from eorml.campaign.campaign import Campaign
from eorml.cube import Cube
from eorml.report.labels import RED, label
from eorml.report.summary_plots import add_colour_bar, brightness_scale

WIDEST_RANGE = 8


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
        values, unit = cube.brightness_mk.cpu().numpy(), "δT$_b$ [mK]"
        rms = values.std((0, 1))
        # Noise rises so steeply with redshift that one scale would leave the near end blank.
        if cube.filters and np.quantile(rms, 0.9) > WIDEST_RANGE * np.quantile(rms, 0.1) > 0:
            values, unit = values / np.where(rms > 0, rms, 1), "δT$_b$ / its rms at each z"
        sample = values[::4, ::4]
        style: dict[str, Any] = {"origin": "lower", "aspect": "auto"}
        if values.min() < 0:
            style |= {"cmap": "RdBu_r", "norm": brightness_scale(sample)}
        else:
            style |= {"cmap": "magma", "vmin": 0, "vmax": np.quantile(sample, 0.995) or 1.0}
        across.imshow(values[:, :, depth // 2].T, extent=(0, x * cell, 0, y * cell), **style)
        image = along.imshow(values[x // 2], extent=(0, depth * cell, 0, y * cell), **style)
        across.set_ylabel("y [Mpc]")
        across.set_title(f"z = {cube.redshifts[depth // 2]:.2f}", fontsize=9)
        along.set_title(name, loc="left", fontsize=11, fontweight="bold")
        add_colour_bar(figure, image, ax=along, label=unit, pad=0.015, aspect=12)
    low, high = first.redshifts[[0, -1]]
    span = f", from z = {low:.2f} to {high:.2f}" if high > low else ""
    rows[-1, 0].set_xlabel("x [Mpc]")
    rows[-1, 1].set_xlabel(f"line of sight [Mpc]{span}")
    if high > low + 3 and low < 20:  # Redshift is then far from proportional to distance.
        ticks = [z for z in (*range(1, 11), 12, 15, 20, 25, 30, 40) if low <= z <= high]
        at = (np.interp(ticks, first.redshifts, np.arange(depth)) + 0.5) * cell
        rows[0, 1].secondary_xaxis("top").set_xticks(at, [f"z = {ticks[0]}", *map(str, ticks[1:])])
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
