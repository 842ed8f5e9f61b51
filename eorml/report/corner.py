"""The axes of a corner plot, and contours that hold the share of the samples that they claim."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from scipy import ndimage

from eorml.report.labels import COLOURS, label

SHARES = (0.95, 0.68)
LINE_WIDTHS = (0.7, 1.5)
CELLS = 160


def corner_axes(
    names: Sequence[str], low: np.ndarray, high: np.ndarray, legend: Sequence[str]
) -> tuple[Figure, np.ndarray]:
    """A panel for each parameter and each pair, within these limits. `legend` names the colours."""
    figure = Figure((1.2 + min(2.3 * max(len(names), 1.5), 11),) * 2, layout="constrained")
    axes = figure.subplots(len(names), len(names), squeeze=False, sharex="col")
    for (row, column), axis in np.ndenumerate(axes):
        axis.set(visible=column <= row, xlim=(low[column], high[column]))
        axis.locator_params(nbins=4)
        if row == column:
            axis.set_yticks([])
        else:
            axis.set(ylim=(low[row], high[row]), ylabel="" if column else label(names[row]))
            axis.tick_params(labelleft=column == 0)
    for axis, name in zip(axes[-1], names, strict=True):
        axis.set_xlabel(label(name))
        axis.tick_params("x", labelrotation=45)
    if len(legend) > 1:
        lines = [Line2D([], [], color=colour_of(index)) for index in range(len(legend))]
        texts = figure.legend(lines, legend, loc="upper right", frameon=False).get_texts()
        for text in texts:
            text.set_parse_math(False)
    return figure, axes


def colour_of(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def is_constant(values: np.ndarray) -> bool:
    """Whether the values differ by no more than rounding, as when all are pinned at a bound."""
    return bool(np.ptp(values) <= 1e-12 * np.abs(values).max() + 1e-100)


def draw_regions(
    axis: Axes, x: np.ndarray, y: np.ndarray, logarithmic: Sequence[bool], colour: str, fill: bool
) -> None:
    """The densest regions that hold 68% and 95% of the samples, which may be log₁₀ of the axes'.

    The smoothed density only gives their shape. Their levels come from counting the samples, as
    the smoothed density's own levels would enclose too many.
    """
    if is_constant(x) or is_constant(y):
        return
    *grids, density, at_samples = _density(*((one - one.min()) / np.ptp(one) for one in (x, y)))
    grids = [one.min() + grid * np.ptp(one) for grid, one in zip(grids, (x, y), strict=True)]
    grids = [10**grid if log else grid for grid, log in zip(grids, logarithmic, strict=True)]
    outer, inner = np.quantile(at_samples, 1 - np.array(SHARES))
    levels = [outer * (1 - 1e-9), inner]
    axis.contour(*grids, density, levels, colors=colour, linewidths=LINE_WIDTHS)
    if fill:
        shades = [(colour, 0.25), (colour, 0.55)]
        axis.contourf(*grids, density, [*levels, np.inf], colors=shades)


def _density(x: np.ndarray, y: np.ndarray) -> list[np.ndarray]:
    """For samples from 0 to 1: a grid's x and y, the density on it, and that at each sample."""
    # The grid is sheared to follow a degeneracy, which smoothing would otherwise widen.
    core = [values.clip(*np.quantile(values, [0.01, 0.99])) for values in (x, y)]
    covariance = np.cov(core)
    slope = covariance[0, 1] / (covariance[0, 0] + 1e-6)
    across = y - slope * (x - x.mean())
    edges = [_edges(x), _edges(across)]
    nodes = [np.r_[one[0], (one[1:] + one[:-1]) / 2, one[-1]] for one in edges]
    grid_x, grid_y = np.meshgrid(*nodes, indexing="ij")
    grid_y += slope * (grid_x - x.mean())

    # Weighting cells by the root of their area favours neither the dense side nor the sparse one.
    weights = np.sqrt(np.outer(np.diff(edges[0]), np.diff(edges[1])))
    within = ((grid_y >= 0) & (grid_y <= 1))[1:-1, 1:-1]
    counts, whole, allowed = (
        ndimage.gaussian_filter(cells, 0.19 * CELLS * len(x) ** (-1 / 6), mode="constant")
        for cells in (np.histogram2d(x, across, edges)[0] / weights, weights, weights * within)
    )
    # Dividing by the area that samples can reach keeps the density up at a prior's bound.
    density = np.pad(counts / np.maximum(allowed, whole / 3), 1, "edge")
    steps = np.arange(CELLS + 2)
    positions = [np.interp(x, nodes[0], steps), np.interp(across, nodes[1], steps)]
    at_samples = ndimage.map_coordinates(density, positions, order=1)
    # A second ring of nodes on the grid's edge, without density, closes every contour.
    grids = [np.pad(grid, 1, "edge") for grid in (grid_x, grid_y.clip(0, 1))]
    return [*grids, np.pad(density, 1), at_samples]


def _edges(values: np.ndarray) -> np.ndarray:
    """Half of the cells are spread evenly, and half go where the samples are dense."""
    low, high = values.min() - 1e-6, values.max() + 1e-6
    knots = np.r_[low, np.quantile(values, np.linspace(0, 1, 4 * CELLS)), high]
    knots += np.linspace(0, 1e-9, len(knots))  # Equal samples must not give empty cells.
    blend = np.linspace(0, 1, len(knots)) + (knots - low) / (high - low)
    return np.interp(np.linspace(0, blend[-1], CELLS + 1), blend, knots)
