"""The study's figures."""

import numpy as np
from matplotlib.figure import Figure

import eorml as eo

BLUE, RED = "#1f5fa8", "#c8402f"


def draw_corners(mocks, best, truth, folder):
    gaussians = [name for name in mocks if name.startswith(("classical", "Gaussian,"))]
    others = [name for name in mocks if name not in gaussians]
    for file, names in (("gaussians.png", gaussians), ("flexible.png", others)):
        samples = {name: mocks[name] for name in (best, *names)}
        figure = eo.plot_posteriors(samples, list(truth), truth=list(truth.values()))
        figure.savefig(folder / file, dpi=75, bbox_inches="tight")


def draw_scores(results, path):
    figure, models = Figure((13, 4.2), layout="constrained"), results["models"]
    density, inner, outer, growth = figure.subplots(1, 4, width_ratios=[1.2, 1, 1, 1.2])
    for row, scores in enumerate(models.values()):
        colour = BLUE if scores["status"] == "passed" else RED
        value, error = scores["log_posterior"]
        density.errorbar(value, row, xerr=error, fmt="o", color=colour)
        for axis, level in ((inner, 68), (outer, 95)):
            coverage = 100 * np.array(scores[f"coverage_{level}"])
            axis.plot(coverage, [row] * len(coverage), "|", color=colour, markersize=11, mew=1.6)
    for axis, level in ((inner, 68), (outer, 95)):
        axis.axvspan(level - 2, level + 2, color="#d5d9de", zorder=0)
        axis.set(xlabel=f"truth in the {level}% interval [%]", yticks=[])
    density.set_yticks(range(len(models)), list(models))
    density.set(xlabel="ln posterior − ln prior at the truth", title="blue passes SBC, red fails")
    for axis in (density, inner, outer):
        axis.set_ylim(len(models) - 0.5, -0.5)
    sizes, runs = list(map(int, results["growth"])), list(results["growth"].values())
    growth.errorbar(
        sizes, *np.array([run["log_posterior"] for run in runs]).T, fmt="o-", color=BLUE
    )
    growth.set(xscale="log", xlabel="simulations", title=runs[0]["model"])
    growth.set_ylabel("ln posterior − ln prior at the truth")
    figure.savefig(path, dpi=90)
