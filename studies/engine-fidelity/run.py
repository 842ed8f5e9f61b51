"""Does the torch engine give 21cmFAST's skies?

python studies/engine-fidelity/run.py         both parts, in about half an hour on one core
python studies/engine-fidelity/run.py same    only on the same initial conditions, in eight minutes
python studies/engine-fidelity/run.py low     only low turnover masses, for each 21cmFAST version
"""

import json
import sys
import warnings
from importlib.metadata import version
from itertools import product
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

import eorml as eo

HERE = Path(__file__).parent
SOURCES = {
    "log10_f_star10": (-3, 0),
    "alpha_star": (-0.5, 1),
    "log10_f_esc10": (-3, 0),
    "alpha_esc": (-1, 0.5),
    "log10_m_turn": (8, 10),
}
CONST_ZETA = eo.Prior(HII_EFF_FACTOR=(5, 200), log10_m_turn=(7, 10.5), redshift=(6, 12))
LOW_TURNOVER = eo.Prior(**SOURCES | {"log10_m_turn": (7, 8.3)}, redshift=(6, 12))
BOXES = [(48, 96), (33, 60), (64, 96), (40, 160), (64, 192), (96, 100)]
CONES = [(32, 64, (6, 12)), (33, 100, (6.2, 9)), (24, 64, (7, 8))]
OWN_SEEDS = {"21cmfast": 300, "torch": 1500}


def spectrum(sky):
    """Eight bins, or as many as hold modes, from the box's longest wave to the Nyquist wave."""
    edges = np.unique(np.geomspace(1, sky.cells / 2, 9).round()) - 0.1
    chunks = 3 if sky.redshift_range else None
    return eo.PowerSpectrum1D(k_edges=edges * 2 * np.pi / sky.box_mpc, chunks=chunks)


def partly_ionised(prior, sky, count, seed):
    """Half plain draws, and half from those that a cheap trial finds in mid-reionisation."""
    draws = [
        dict(zip(prior.names, row.tolist(), strict=True)) for row in prior.sample(400, seed=seed)
    ]
    trial = sky.replace(engine="torch", cells=16)
    useful = (t for t in draws[count:] if 0.05 < trial(t, seed=0).neutral_fraction.mean() < 0.95)
    return draws[: count // 2] + [next(useful) for _ in range(count // 2)]


def compare(case, sky, thetas, seed):
    ours_sky, power = sky.replace(engine="torch", initial_conditions="21cmfast"), spectrum(sky)
    for theta in thetas:
        theirs, ours = sky(theta, seed=seed), ours_sky(theta, seed=seed)
        same = (theirs.neutral_fraction == 0) == (ours.neutral_fraction == 0)
        # Δ² is judged in each section whose own neutral fraction is in range.
        sections = power.chunks or 1
        length = theirs.geometry.shape[2] // sections
        means = theirs.neutral_fraction.mean((0, 1))[: sections * length].view(sections, -1).mean(1)
        errors = (power(ours).values / power(theirs).values - 1).abs().view(sections, -1)
        errors = errors[(means > 0.05) & (means < 0.95)]
        itself = None
        if len(errors) and errors.max() > 0.01:
            other = sky(theta | {"INTEGRATION_METHOD_ATOMIC": "GSL-QAG"}, seed=seed)
            itself = float((power(other).values / power(theirs).values - 1).abs().max())
        yield {
            "case": case,
            "power_error_between_21cmfasts_integrators": itself,
            "cells": sky.cells,
            "neutral_fraction": float(theirs.neutral_fraction.mean()),
            "label_error": 1 - float(same.double().mean()),
            "mean_error": abs(float((ours.neutral_fraction - theirs.neutral_fraction).mean())),
            "power_error": float(errors.max()) if len(errors) else None,
            "theta": theta,
        }


def same_initial_conditions():
    rows, with_redshift = [], eo.Prior(**SOURCES, redshift=(6, 12))
    for seed, (cells, box) in enumerate(BOXES, 100):
        sky = eo.Simulator(cells=cells, box_mpc=box, dvdr=bool(seed % 2))
        rows += compare("boxes", sky, partly_ionised(with_redshift, sky, 16, seed), seed)
    corners = [
        dict(zip(with_redshift.names, values[::-1], strict=True))
        for values in product((6.0, 9.0, 12.0), *list(SOURCES.values())[::-1])
    ]
    rows += compare("corners", eo.Simulator(cells=40, box_mpc=80), corners, 200)
    for seed, (cells, box, span) in enumerate(CONES, 300):
        sky = eo.Simulator(cells=cells, box_mpc=box, redshift_range=span)
        rows += compare("light cones", sky, partly_ionised(eo.Prior(**SOURCES), sky, 6, seed), seed)
    for seed, (cells, box) in enumerate(BOXES[:4], 400):
        sky = eo.Simulator(template="const-zeta", cells=cells, box_mpc=box, dvdr=bool(seed % 2))
        rows += compare("const-zeta", sky, partly_ionised(CONST_ZETA, sky, 12, seed), seed)
    return rows


def low_turnover():
    """Below the atomic-cooling mass, where 21cmFAST 4.1 and 4.3 differ."""
    sky = eo.Simulator(cells=40, box_mpc=80)
    return worst(list(compare("low", sky, partly_ionised(LOW_TURNOVER, sky, 40, 500), 500)))


def own_initial_conditions():
    """Δ² over seeds, for a box and for a short light cone on the same seeds."""
    spectra = {}
    for engine, seeds in OWN_SEEDS.items():
        box = eo.Simulator(cells=32, box_mpc=64, redshift=8.0, engine=engine)
        skies = {"box": box, "light cone": box.replace(redshift=None, redshift_range=(7.6, 8.0))}
        power = spectrum(box)
        runs = [
            [power(sky(seed=seed)) for sky in skies.values()] for seed in range(1000, 1000 + seeds)
        ]
        for name, measured in zip(skies, zip(*runs, strict=True), strict=True):
            spectra[name, engine] = np.array([one.values.numpy() for one in measured], float)
            spectra[name, "k"] = measured[0].k.tolist()
    results = {}
    for name in skies:
        pair = spectra[name, "torch"], spectra[name, "21cmfast"]
        results[name] = {"k": spectra[name, "k"]}
        for label, statistic in (("mean", np.mean), ("scatter", np.std)):
            results[name][label] = permutation_test(*pair, statistic)
    return results


def permutation_test(ours, theirs, statistic, shuffles=4000):
    """ln(ours / theirs) in each bin, against its spread when the engines' labels are shuffled."""
    pooled, rng = np.vstack([ours, theirs]), np.random.default_rng(0)
    splits = [pooled] + [rng.permutation(pooled) for _ in range(shuffles)]
    ratios = np.log([statistic(s[: len(ours)], 0) / statistic(s[len(ours) :], 0) for s in splits])
    chi2 = (ratios * np.linalg.solve(np.cov(ratios[1:].T), ratios.T).T).sum(1)
    return {
        "log_ratio": ratios[0].round(4).tolist(),
        "error": ratios[1:].std(0).round(4).tolist(),
        "largest_sigma": round(float(np.abs(ratios[0] / ratios[1:].std(0)).max()), 2),
        "p_value": round(float(np.mean(chi2 >= chi2[0])), 3),
    }


def worst(rows):
    judged = [row["power_error"] for row in rows if row["power_error"] is not None]
    return {
        "skies": len(rows),
        "skies_in_mid_reionisation": len(judged),
        "label_error": max(row["label_error"] for row in rows),
        "mean_error": max(row["mean_error"] for row in rows),
        "power_error": max(judged),
        "over_one_percent": [row for row in rows if (row["power_error"] or 0) > 0.01],
    }


def draw(rows, own):
    figure = Figure((11, 6.2), layout="constrained")
    top, bottom = (
        part.subplots(1, n) for part, n in zip(figure.subfigures(2), (3, 2), strict=True)
    )
    targets = [
        ("label_error", 1e-3, "share of voxels labelled otherwise"),
        ("mean_error", 2e-3, "error in mean neutral fraction"),
        ("power_error", 1e-2, "largest relative error in Δ²"),
    ]
    for axis, (key, target, label) in zip(top, targets, strict=True):
        for case in ("boxes", "corners", "light cones", "const-zeta"):
            points = [(r["neutral_fraction"], r[key]) for r in rows if r["case"] == case and r[key]]
            axis.plot(*zip(*points, strict=True), ".", label=case)
        axis.axhline(target, color="black", linestyle="--", label="target")
        axis.set(
            xlabel="mean neutral fraction",
            ylabel=label,
            yscale="log",
            ylim=(target / 1e3, target * 3),
        )
    top[2].legend(fontsize=8, loc="lower left")
    top[1].set_title("Same initial conditions")
    for axis, label in zip(bottom, ("mean", "scatter"), strict=True):
        for shift, (name, result) in zip((0.98, 1.02), own.items(), strict=True):
            values = result[label]
            axis.errorbar(
                shift * np.array(result["k"]),
                values["log_ratio"],
                values["error"],
                fmt="o",
                label=name,
            )
        axis.axhline(0, color="black", linewidth=0.6)
        axis.set(xlabel="k [Mpc$^{-1}$]", ylabel="ln(torch / 21cmFAST)")
        axis.set_title(f"Own initial conditions: {label} of Δ² over seeds")
    bottom[0].legend()
    figure.savefig(HERE / "fidelity.png", dpi=90)


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "Your model|Resolution is likely")
    path, parts = HERE / "results.json", sys.argv[1:] or ["own", "same", "low"]
    results = json.loads(path.read_text()) if path.exists() else {}
    if "own" in parts:
        results["own_initial_conditions"] = own_initial_conditions()
    if "same" in parts:
        rows = same_initial_conditions()
        results["versions"] = {name: version(name) for name in ("eorml", "21cmFAST", "torch")}
        results["same_initial_conditions"] = {
            case: worst([row for row in rows if row["case"] == case])
            for case in dict.fromkeys(row["case"] for row in rows)
        }
        draw(rows, results["own_initial_conditions"])
    if "low" in parts:
        results.setdefault("low_turnover", {})[version("21cmFAST")] = low_turnover()
    path.write_text(json.dumps(results, indent=1) + "\n")
