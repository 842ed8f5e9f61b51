"""A plot for every summary."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, LogNorm, Normalize, TwoSlopeNorm
from matplotlib.figure import Figure

from eorml.plumbing.errors import InputError
from eorml.protocols import Measurement
from eorml.summaries.bispectrum import Bispectrum
from eorml.summaries.bubbles import BubbleSizes
from eorml.summaries.maps import Maps
from eorml.summaries.morphology import MinkowskiFunctionals, Moments
from eorml.summaries.power import CrossPower, PowerSpectrum1D, PowerSpectrum2D
from eorml.summaries.wavelets import WaveletScattering

K = "k [Mpc$^{-1}$]"
LONGEST_LEGEND = 10
COLUMNS = 4
SHADES = ListedColormap(colormaps["viridis"](np.linspace(0.15, 0.8, 256)))


@dataclass(frozen=True)
class _Curves:
    """How to draw a summary as one curve for each section."""

    x: str | None
    """The bin along the horizontal axis; None numbers the entries."""
    x_label: str
    y_label: str = ""
    log_x: bool = False
    log_y: bool = False
    may_be_log: tuple[int, ...] = ()
    """Panels that are logarithmic only if their values span decades."""
    panel: str | None = None
    panel_labels: dict[int, str] = field(default_factory=dict)


def _curves(measurement: Measurement) -> _Curves:
    summary = measurement.summary
    match summary:
        case PowerSpectrum1D():
            unit = "Δ² [mK²]" if summary.dimensionless else "P [mK² Mpc³]"
            return _Curves("k", K, unit, log_x=True, log_y=True)
        case CrossPower():
            return _Curves("k", K, "normalised cross-power r", log_x=True)
        case Bispectrum():
            unit = "normalised bispectrum" if summary.normalised else "B [mK³ Mpc$^6$]"
            if summary.triangles in ("equilateral", "squeezed"):
                return _Curves("k3", f"longest side {K}", unit, log_x=True, may_be_log=(0,))
            return _Curves(None, "triangle, ordered by k₁, k₂, k₃", unit, may_be_log=(0,))
        case MinkowskiFunctionals():
            names = ["V₀", "V₁ [Mpc$^{-1}$]", "V₂ [Mpc$^{-2}$]", "V₃ [Mpc$^{-3}$]"]
            unit = "threshold [σ]" if summary.unit == "sigma" else "threshold [mK]"
            return _Curves(
                "threshold", unit, panel="functional", panel_labels=dict(enumerate(names))
            )
        case BubbleSizes():
            return _Curves("radius_mpc", "R [Mpc]", "dP / d ln R", log_x=True)
        case Moments():
            labels = {2: "variance [mK²]", 3: "skewness", 4: "excess kurtosis"}
            along = ("smoothing_mpc", "smoothing σ [Mpc]")
            if len(summary.smoothing_mpc) == 1:
                along = ("redshift", "redshift")
            return _Curves(*along, may_be_log=(2,), panel="order", panel_labels=labels)
        case WaveletScattering():
            unit = "mK" if summary.power == 1 else f"mK$^{{{summary.power:g}}}$"
            labels = {n: f"S, l = {n} [{unit}]" for n in range(summary.max_degree + 1)}
            return _Curves(
                None, "σ₁ or σ₁→σ₂ [Mpc]", log_y=True, panel="degree", panel_labels=labels
            )
        case Maps():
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
    summary = measurement.summary
    if isinstance(summary, PowerSpectrum2D) or (
        isinstance(summary, Maps) and summary.shape[:2] != (1, 1)
    ):
        return _images(summary, values, bins, sections)

    style = _curves(measurement)
    apart = style.x_label in ("entry", "redshift")  # These points are not joined by a line.
    panels = style.panel_labels or {0: style.y_label}
    figure = Figure((max(6.5, 1.2 + 2.9 * len(panels)), 3.6), layout="constrained")
    axes = figure.subplots(1, len(panels), squeeze=False)[0]
    shades = ScalarMappable(Normalize(min(sections), max(sections)), SHADES)
    colours = shades.to_rgba(np.array(list(sections)))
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
        shown = values[bins[style.panel] == panel] if style.panel else values
        if style.log_y or (
            panel in style.may_be_log and abs(shown).max() > 30 * np.median(abs(shown))
        ):
            _log_y(axis, shown)
        if apart:
            axis.margins(x=0.2)
            axis.locator_params("x", integer=not style.x)
        elif len(x) == 1:
            axis.set_xticks(x, [f"{x[0]:.3g}"])
        if "scale_mpc" in bins:
            paths = zip(bins["scale_mpc"][at], bins["second_scale_mpc"][at], strict=True)
            axis.set_xticks(x, [f"{a:g}→{b:g}" if b else f"{a:g}" for a, b in paths], rotation=60)
    if len(sections) > LONGEST_LEGEND and not apart:
        figure.colorbar(shades, ax=axes, label="redshift")
    elif "redshift" in bins and not apart:
        figure.legend(
            *axes[0].get_legend_handles_labels(), loc="outside right upper", frameon=False
        )
    return figure


def _log_y(axis: Axes, values: np.ndarray) -> None:
    """Cosmic dawn's signal is decades above reionisation's. Exact zeros are not shown."""
    if values.min() >= 0 and values.any():
        axis.set_yscale("log", nonpositive="mask")
    elif values.any():
        sizes = np.abs(values[values != 0])
        axis.set_yscale("symlog", linthresh=10 ** np.ceil(np.log10(np.quantile(sizes, 0.1))))
    axis.autoscale_view()


def brightness_scale(values: np.ndarray) -> Normalize:
    """White at zero. Absorption can be far deeper than emission, so each has its own scale."""
    low, high = np.quantile(values, [0.0025, 0.9975])
    largest = max(-low, high) or 1.0
    if min(-low, high) > largest / 2:
        return Normalize(-largest, largest)
    return TwoSlopeNorm(0, min(low, -largest / 20), max(high, largest / 20))


def add_colour_bar(figure: Figure, image: ScalarMappable, **settings: Any) -> None:
    bar = figure.colorbar(image, **settings)
    if isinstance(image.norm, TwoSlopeNorm):  # Evenly spaced ticks would all fall on one side.
        ticks = [float(f"{end:.2g}") for end in np.asarray(image.norm.inverse([0.1, 0.5, 0.9]))]
        bar.set_ticks(ticks, labels=[f"{tick:g}" for tick in ticks])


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
    summary: PowerSpectrum2D | Maps,
    values: np.ndarray,
    bins: dict[str, np.ndarray],
    sections: dict[float, np.ndarray],
) -> Figure:
    rows, columns = math.ceil(len(sections) / COLUMNS), min(len(sections), COLUMNS)
    figure = Figure((2 + 3 * columns, 0.8 + 2.8 * rows), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False, sharey=True)
    for unused in axes.flat[len(sections) :]:
        unused.set_visible(False)
    norm: Normalize
    if isinstance(summary, PowerSpectrum2D):
        # A section that is wholly ionised has no power, and is left blank.
        norm = LogNorm(values[values > 0].min(), values.max()) if values.any() else Normalize(0, 1)
        labels = (r"$k_\perp$ [Mpc$^{-1}$]", r"$k_\parallel$ [Mpc$^{-1}$]", "P [mK² Mpc³]")
    else:
        norm = brightness_scale(values)
        labels = ("line of sight [Mpc]", "y [Mpc]", "δT$_b$ [mK]")
    for axis, (z, at) in zip(axes.flat, sections.items(), strict=False):
        if isinstance(summary, PowerSpectrum2D):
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
    for axis in axes[:, 0]:
        axis.set_ylabel(labels[1])
    add_colour_bar(figure, image, ax=axes, label=labels[2])
    return figure
