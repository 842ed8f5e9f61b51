"""Does the torch engine give 21cmFAST's skies with spin temperature and recombinations?

python studies/engine-fidelity/heating.py            about half an hour on one core
python studies/engine-fidelity/heating.py --cached   compare only what 21cmFAST has already run

Run it once with each version of 21cmFAST. Its runs are kept in --cache, so the study can resume.
"""

import argparse
import json
import warnings
from pathlib import Path

import numpy as np
import py21cmfast
import torch
from astropy import units
from matplotlib.figure import Figure
from scipy.stats import qmc

from eorml.cosmology import planck
from eorml.sky import reference
from eorml.sky.fast.dawn import engine, matter
from eorml.sky.fast.templates import template_for
from eorml.sky.request import Request, count_slices

HERE = Path(__file__).parent
VERSION = reference.PHYSICS_VERSION
BOX_MPC, REDSHIFTS, SEED = 150.0, (6.0, 25.0), 1
PRIOR = {
    "F_STAR10": (-3, 0),
    "ALPHA_STAR": (-0.5, 1),
    "F_ESC10": (-3, 0),
    "ALPHA_ESC": (-1, 0.5),
    "M_TURN": (8, 10),
    "t_STAR": (0.01, 1),
    "L_X": (38, 42),
    "NU_X_THRESH": (100, 1500),
    "X_RAY_SPEC_INDEX": (-1, 3),
}
FIDUCIAL = (-1.3, 0.5, -1, -0.5, 8.7, 0.5, 40.5, 500, 1)
TUNED_ON = (0, 1, 2, 3, 4, 5, 6, 9, 13, 15, 16)
# The template with any photon conservation, the cells along a side, and the rows of `design`.
SETS = [
    ("Park19", 24, range(30)),
    ("Park19", 64, [0]),
    ("latest", 24, [0]),
    ("Park19+z-photoncons", 24, [0, 3]),
]
TARGETS = {"power": 0.02, "global_signal_mk": 1.0, "neutral_fraction": 0.005, "labels": 0.002}


def design():
    """The template's θ, 15 corners of the prior, and then points spread through it."""
    low, high = np.array(list(PRIOR.values())).T
    corners = np.round(qmc.Sobol(9, seed=1).random(16))[:13]
    unit = np.vstack([np.zeros(9), np.ones(9), corners, qmc.Sobol(9, seed=2).random(16)])
    rows = np.vstack([FIDUCIAL, np.round(low + unit * (high - low), 3)])
    return [dict(zip(PRIOR, row.tolist(), strict=True)) for row in rows]


def run_21cmfast(request, values, path):
    """Store the light cone, and the box at every node."""
    inputs, cone = reference.build_inputs(request, values, SEED), request.cone(planck())
    names = ("brightness_temp", "neutral_fraction")
    lightconer = py21cmfast.RectilinearLightconer(
        lc_distances=cone.distances_mpc * units.Mpc, cosmo=cone.cosmology, quantities=names
    )
    boxes = {name: [] for name in names}
    for step in py21cmfast.generate_lightcone(
        lightconer=lightconer, inputs=inputs, write=False, regenerate=True
    ):
        *_, coeval, lightcone = step
        for name in names:
            boxes[name].append(np.array(getattr(coeval, name)))
    brightness, neutral = (lightcone.lightcones[name] for name in names)
    with (partial := path.with_suffix(".part")).open("wb") as file:
        np.savez(
            file, redshifts=inputs.node_redshifts, cone=brightness, cone_neutral=neutral, **boxes
        )
    partial.rename(path)


def run_torch(request, values):
    """The same arrays, from the same initial conditions."""
    cpu = torch.device("cpu")
    settings, theta = template_for(request).inputs.split(request, values, {}, 1, None)
    shared = {"borrowed": True, "cache_bytes": 2 * 10**9}
    cube = engine.simulate(request, settings, theta, [SEED], device=cpu, **shared)
    box = matter.Box(settings, request.cells, request.box_mpc, cpu)
    nodes = engine.snapshots(request, matter.matter_of(box, request, (SEED,), **shared), theta)
    boxes = [(one.brightness_mk, one.neutral_fraction) for _, _, one in nodes]
    brightness, neutral = (
        torch.cat(one).unflatten(1, (box.cells,) * 3) for one in zip(*boxes, strict=True)
    )
    return {
        "brightness_temp": brightness.numpy(),
        "neutral_fraction": neutral.numpy(),
        "cone": cube.brightness_mk[0].numpy(),
        "cone_neutral": cube.neutral_fraction[0].numpy(),
    }


def power(boxes):
    """(boxes, 6): Δ² in equal steps of ln k, from the box's longest wave to the Nyquist wave."""
    cells = boxes.shape[-1]
    waves = np.fft.fftfreq(cells) * cells
    k = np.sqrt(waves[:, None, None] ** 2 + waves[:, None] ** 2 + waves**2)
    bins = np.digitize(k, 0.999 * np.geomspace(1, cells / 2, 7))
    modes = 4 * np.pi * k**3 * np.abs(np.fft.fftn(boxes, axes=(1, 2, 3), norm="forward")) ** 2
    return np.column_stack([modes[:, bins == index].mean(1) for index in range(1, 7)])


def power_errors(ours, theirs, neutral):
    """Fractional errors in Δ², or NaN where the box is under 2% neutral or Δ² under 1 mK²."""
    expected = power(theirs)
    judged = (means(neutral) > 0.02)[:, None] & (expected > 1)
    return np.abs(power(ours) / np.where(judged, expected, np.nan) - 1)


def means(boxes):
    return boxes.mean((1, 2, 3), dtype=float)


def sections(cone):
    cells = len(cone)
    return np.stack(
        np.split(cone[..., : cone.shape[-1] // cells * cells], cone.shape[-1] // cells, -1)
    )


def compare(ours, theirs):
    """The worst error over all the nodes, and over the light cone cut into cubes."""
    brightness, neutral, cone, cone_neutral = (
        [one[name] for one in (ours, theirs)] for name in ours
    )
    errors = power_errors(*brightness, neutral[1])
    in_cone = power_errors(*map(sections, cone), sections(cone_neutral[1]))
    row = {
        "power": np.nanmax(errors, initial=0),
        "median_power": np.nanmedian(errors),
        "worst_redshift": theirs["redshifts"][np.nan_to_num(errors).max(1).argmax()],
        "global_signal_mk": np.abs(means(brightness[0] - brightness[1])).max(),
        "neutral_fraction": np.abs(means(neutral[0] - neutral[1])).max(),
        "labels": means((neutral[0] < 0.5) != (neutral[1] < 0.5)).max(),
        "cone_power": np.nanmax(in_cone, initial=0),
        "cone_labels": np.mean((cone_neutral[0] < 0.5) != (cone_neutral[1] < 0.5)),
    }
    return {name: float(f"{value:.3g}") for name, value in row.items()}


def study(name, cells, indices, cache, only_cached):
    template, _, conservation = name.partition("+")
    slices = count_slices(REDSHIFTS, BOX_MPC / cells, planck())
    request = Request(template, cells, BOX_MPC, REDSHIFTS[0], slices, True, physics_version=VERSION)
    rows = []
    for index in indices:
        values = design()[index] | {"PHOTON_CONS_TYPE": conservation or "no-photoncons"}
        path = cache / f"{VERSION}-{name}-{index}-{cells}.npz"
        if not path.exists():
            if only_cached:
                continue
            run_21cmfast(request, values, path)
        errors = compare(run_torch(request, values), dict(np.load(path)))
        rows.append({"index": index, "tuned_on": index in TUNED_ON} | errors)
        print(name, cells, rows[-1], flush=True)
    return rows


def draw(results):
    figure = Figure(figsize=(11, 3), layout="constrained")
    titles = (
        "Δ² (fraction)",
        "Global signal (mK)",
        "Mean neutral fraction",
        "Share of cells mislabelled",
    )
    for axes, (name, target), title in zip(
        figure.subplots(1, 4), TARGETS.items(), titles, strict=True
    ):
        for (version, sets), marker in zip(sorted(results.items()), "ox", strict=False):
            rows = sets["Park19, 24³"]["skies"]
            errors = [max(row[name], target / 1000) for row in rows]
            axes.semilogy(
                [row["index"] for row in rows], errors, marker, ms=4, label=f"21cmFAST {version}"
            )
        axes.axhline(target, color="black", linestyle="--", linewidth=1, label="Target")
        axes.axvspan(0.5, 15.5, color="0.93", zorder=0)
        axes.set(title=title, xlabel="θ (corners are shaded)", ylim=(target / 1500, target * 3))
    figure.axes[0].set_ylabel("Worst error at any node")
    figure.axes[0].legend(loc="lower right")
    figure.savefig(HERE / "heating.png", dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, default=Path("runs/engine-fidelity"))
    parser.add_argument("--cached", action="store_true")
    arguments = parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    sets = {}
    for name, cells, indices in SETS:
        if rows := study(name, cells, indices, arguments.cache, arguments.cached):
            worst = {
                key: max(row[key] for row in rows)
                for key in (*TARGETS, "cone_power", "cone_labels")
            }
            sets[f"{name}, {cells}³"] = {"count": len(rows), "worst": worst, "skies": rows}
    path = HERE / "heating.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    results[py21cmfast.__version__] = sets
    path.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n")
    draw(results)
    for name, one in sets.items():
        print(name, one["count"], one["worst"])
