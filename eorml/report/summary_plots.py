"""A plot for every summary."""

from dataclasses import dataclass, field

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm, LogNorm, Normalize
from matplotlib.figure import Figure

from eorml.plumbing.errors import InputError
from eorml.protocols import Measurement

K = "k [Mpc$^{-1}$]"


@dataclass(frozen=True)
class _Curves:
    """How to draw a summary as one curve for each section."""

    x: str | None
    """The bin along the horizontal axis; None numbers the entries."""
    x_label: str
    y_label: str = ""
    log_x: bool = False
    log_y: bool = False
    panel: str | None = None
    panel_labels: dict[int, str] = field(default_factory=dict)


def _curves(measurement: Measurement) -> _Curves:
    summary = measurement.summary
    match getattr(summary, "kind", None):
        case "power-1d":
            unit = "Δ² [mK²]" if summary.dimensionless else "P [mK² Mpc³]"
            return _Curves("k", K, unit, log_x=True, log_y=True)
        case "cross-power":
            return _Curves("k", K, "normalised cross-power r", log_x=True)
        case "bispectrum":
            unit = "normalised bispectrum" if summary.normalised else "B [mK³ Mpc$^6$]"
            if summary.triangles in ("equilateral", "squeezed"):
                return _Curves("k3", f"longest side {K}", unit, log_x=True)
            return _Curves(None, "triangle, ordered by k₁, k₂, k₃", unit)
        case "minkowski":
            names = ["V₀", "V₁ [Mpc$^{-1}$]", "V₂ [Mpc$^{-2}$]", "V₃ [Mpc$^{-3}$]"]
            unit = "threshold [σ]" if summary.unit == "sigma" else "threshold [mK]"
            return _Curves(
                "threshold", unit, panel="functional", panel_labels=dict(enumerate(names))
            )
        case "bubble-sizes":
            return _Curves("radius_mpc", "R [Mpc]", "dP / d ln R", log_x=True)
        case "moments":
            labels = {2: "variance [mK²]", 3: "skewness", 4: "excess kurtosis"}
            if len(summary.smoothing_mpc) == 1:
                return _Curves("redshift", "redshift", panel="order", panel_labels=labels)
            return _Curves("smoothing_mpc", "smoothing σ [Mpc]", panel="order", panel_labels=labels)
        case "wavelets":
            unit = "mK" if summary.power == 1 else f"mK$^{{{summary.power:g}}}$"
            labels = {n: f"S, l = {n} [{unit}]" for n in range(summary.max_degree + 1)}
            return _Curves(
                None, "σ₁ or σ₁→σ₂ [Mpc]", log_y=True, panel="degree", panel_labels=labels
            )
        case "maps":
            return _Curves("depth_mpc", "line of sight [Mpc]", "mean δT$_b$ [mK]")
    return _Curves(None, "entry", "value [the summary's own units]")


def plot_summary(measurement: Measurement, band: np.ndarray | None = None) -> Figure:
    """Draw one cube's measurement. `band` is (2, entries): a range to shade behind the curves."""
    if measurement.values.ndim != 1 or measurement.parts:
        raise InputError("plot one summary of one cube: pick from the batch, or from .parts")
    values = measurement.values.detach().cpu().numpy()
    bins = {name: column.numpy() for name, column in measurement.bins.items()}
    redshifts = bins.get("redshift", np.zeros(len(values)))
    sections = {z: redshifts == z for z in np.unique(redshifts)}
    kind = getattr(measurement.summary, "kind", None)
    if kind == "power-2d" or (kind == "maps" and measurement.summary.shape[:2] != (1, 1)):
        return _images(measurement, values, bins, sections)

    style = _curves(measurement)
    apart = style.x_label in ("entry", "redshift")  # These points are not joined by a line.
    panels = style.panel_labels or {0: style.y_label}
    figure = Figure((max(6.5, 1.2 + 2.9 * len(panels)), 3.6), layout="constrained")
    axes = figure.subplots(1, len(panels), squeeze=False)[0]
    colours = colormaps["viridis"](np.linspace(0.15, 0.8, len(sections)))
    for axis, (panel, y_label) in zip(axes, panels.items(), strict=True):
        for colour, (z, inside) in zip(colours, sections.items(), strict=True):
            at = inside & (bins[style.panel] == panel) if style.panel else inside
            x = bins[style.x][at] if style.x else np.arange(at.sum())
            marks = "o" if apart else "o-"
            axis.plot(x, values[at], marks, color=colour, markersize=3.5, label=f"z = {z:.2f}")
            if band is not None and (apart or len(x) == 1):
                axis.vlines(x, *band[:, at], color=colour, alpha=0.15, linewidth=12)
            elif band is not None:
                axis.fill_between(x, *band[:, at], color=colour, alpha=0.1, linewidth=0)
        axis.set(xlabel=style.x_label, ylabel=y_label)
        if style.log_x:
            _plain_log_x(axis)
        if style.log_y and values.min() > 0:
            axis.set_yscale("log")
        if apart:
            axis.margins(x=0.2)
            axis.locator_params("x", integer=not style.x)
        elif len(x) == 1:
            axis.set_xticks(x, [f"{x[0]:.3g}"])
        if "scale_mpc" in bins:
            paths = zip(bins["scale_mpc"][at], bins["second_scale_mpc"][at], strict=True)
            axis.set_xticks(x, [f"{a:g}→{b:g}" if b else f"{a:g}" for a, b in paths], rotation=60)
    if "redshift" in bins and not apart:
        figure.legend(
            *axes[0].get_legend_handles_labels(), loc="outside right upper", frameon=False
        )
    return figure


def _plain_log_x(axis: Axes) -> None:
    axis.set_xscale("log")
    low, high = axis.get_xlim()
    steps = range(1, 10) if high / low < 4 else (1, 2, 3, 5, 7) if high / low < 15 else (1, 3)
    ticks = [
        t for power in range(-3, 4) for step in steps if low <= (t := step * 10.0**power) <= high
    ]
    axis.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axis.tick_params(axis="x", which="minor", labelbottom=False)


def _images(
    measurement: Measurement,
    values: np.ndarray,
    bins: dict[str, np.ndarray],
    sections: dict[float, np.ndarray],
) -> Figure:
    summary = measurement.summary
    figure = Figure((2 + 3 * len(sections), 3.6), layout="constrained")
    axes = figure.subplots(1, len(sections), squeeze=False, sharey=True)[0]
    norm: Normalize
    if summary.kind == "power-2d":
        norm = (LogNorm if values.min() > 0 else Normalize)(values.min(), values.max())
        labels = (r"$k_\perp$ [Mpc$^{-1}$]", r"$k_\parallel$ [Mpc$^{-1}$]", "P [mK² Mpc³]")
    else:
        norm = CenteredNorm(halfrange=np.abs(values).max() or 1)
        labels = ("line of sight [Mpc]", "y [Mpc]", "δT$_b$ [mK]")
    for axis, (z, at) in zip(axes, sections.items(), strict=True):
        if summary.kind == "power-2d":
            grid = np.full((len(summary.k_par_edges) - 1, len(summary.k_perp_edges) - 1), np.nan)
            grid[bins["k_par_bin"][at], bins["k_perp_bin"][at]] = values[at]
            image = axis.pcolormesh(summary.k_perp_edges, summary.k_par_edges, grid, norm=norm)
        else:
            # The first and last centres add up to the map's size.
            depth, y = (bins[name][at][[0, -1]].sum() for name in ("depth_mpc", "y_mpc"))
            middle = values[at].reshape(summary.shape)[summary.shape[0] // 2]
            image = axis.imshow(
                middle,
                norm=norm,
                cmap="RdBu_r",
                origin="lower",
                aspect="auto",
                extent=(0, depth, 0, y),
            )
        axis.set(xlabel=labels[0], title=f"z = {z:.2f}")
    axes[0].set_ylabel(labels[1])
    figure.colorbar(image, ax=axes, label=labels[2])
    return figure
