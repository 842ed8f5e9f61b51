"""The result, the fit to the data, and the recovery of known skies."""

import numpy as np
from matplotlib.figure import Figure
from survey import BANDS, REST_MHZ, SHELL, K

BLUE, COLOURS = "#1f5fa8", ("#999999", "#e69f00", "#009e73", "#cc79a7")


def draw(survey, data, replicated, samples, prior, recovered):
    figure = Figure((11, 9.5), layout="constrained")
    axes = figure.subplots(3, 3, sharex="row", sharey="row")
    k = np.array([K[shell == SHELL].mean() for shell in np.unique(SHELL)])
    observed, expected = (survey.shells(p) * k**3 / (2 * np.pi**2) for p in (data, replicated))
    for band, ((low, high), (top, middle, bottom)) in enumerate(
        zip(BANDS.values(), axes.T, strict=True)
    ):
        bins = {"bins": 40, "range": (0, 1), "density": True}
        top.hist(prior[:, band], color="#d5d9de", label="prior", **bins)
        top.hist(samples[:, band], histtype="step", color=BLUE, lw=2, label="posterior", **bins)
        z = 2 * REST_MHZ / (low + high) - 1
        top.set(title=f"{low} to {high} MHz, z = {z:.2f}", xlabel="neutral fraction", ylim=(0, 12))
        for level in (0.68, 0.95):
            span = np.quantile(expected[:, band], [0.5 - level / 2, 0.5 + level / 2], axis=0)
            label = f"{level:.0%} of replicates"
            middle.fill_between(k, *span, color=BLUE, alpha=1.1 - level, lw=0, label=label)
        middle.plot(k, observed[band], "ko", label="data less noise")
        middle.set_yscale("symlog", linthresh=1)
        middle.set_xlabel("k [Mpc$^{-1}$]")
        for colour, (name, values) in zip(COLOURS, recovered.items(), strict=False):
            truth, lower, median, upper = (one[:40, band] for one in values)
            errors = [median - lower, upper - median]
            bottom.errorbar(truth, median, errors, fmt=".", color=colour, lw=0.6, label=name)
        bottom.plot([0, 1], [0, 1], "k", lw=0.8)
        bottom.set_xlabel("true neutral fraction")
    labels = ("density", "Δ² [mK²]", "inferred, with 68% interval")
    for axis, label in zip(axes[:, 0], labels, strict=True):
        axis.set_ylabel(label)
        axis.legend(frameon=False)
    return figure
