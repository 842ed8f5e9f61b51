"""Scores of the network's maps."""

import math

import boxes
import numpy as np
import torch
from boxes import COARSE, FINE, HALF, SEEDS, TABLE_A2

import eorml as eo
from eorml import fourier

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SKA, HERA = eo.Telescope("ska-aa4", hours=1000), eo.Telescope("hera-350", hours=1000)
INSTRUMENTS = {
    "noiseless, 75°": (eo.Wedge(angle_deg=75),),
    "AA4, primary beam": (SKA, eo.Wedge(fov_deg=2.25)),
    "AA4, 30°": (SKA, eo.Wedge(angle_deg=30)),
    "AA4, 45°": (SKA, eo.Wedge(angle_deg=45)),
    "AA4, horizon": (SKA, eo.Wedge()),
    "AA4, 200 h, 45° and 0.05/Mpc": (SKA.replace(hours=200), eo.Wedge(angle_deg=45, buffer_k=0.05)),
    "AA4, natural, 3′, 30°": (
        SKA.replace(weighting="natural", smoothing_arcmin=3),
        eo.Wedge(angle_deg=30),
    ),
    "AA*, 30°": (eo.Telescope("ska-aastar", hours=1000), eo.Wedge(angle_deg=30)),
    "HERA, 30°": (HERA, eo.Wedge(angle_deg=30)),
}
MILD = "AA4, 30°"
SHARES = (0.08, 0.27, HALF, 0.745, 0.95)
ANGLES, HOURS = (5, 15, 30, 45, 60, 75), (100, 300, 1000, 3000, 10000)


def observed(clean, steps, seed):
    for step in steps:
        clean = step.apply(clean, seed)
    return clean.observed()


def stored(cell_mpc, shares):
    """(seed, clean cube, ionised voxels, history) for 21cmFAST boxes."""
    return [
        (seed, *boxes.load(boxes.box_name(cell_mpc, share, seed), DEVICE))
        for share in shares
        for seed in SEEDS[cell_mpc]
    ]


def stored_cones(kind):
    return [
        (seed, *boxes.load(boxes.cone_name(kind, seed), DEVICE)) for seed in boxes.CONE_SEEDS[kind]
    ]


def simulated(sky, count, first_seed, **ranges):
    """The same for torch-engine skies, with parameters drawn evenly from these ranges."""
    rng, each = np.random.default_rng(first_seed), list(range(first_seed, first_seed + count))
    cubes = sky.batch({name: rng.uniform(*span, count) for name, span in ranges.items()}, each)
    cubes = cubes.to(DEVICE)
    return [(seed, cubes[i], cubes.neutral_fraction[i] == 0, None) for i, seed in enumerate(each)]


def summary(values):
    """[mean, standard error]"""
    values = np.array(values, dtype=float)
    values = values[np.isfinite(values)]
    if len(values) < 2:
        return None
    return np.round([values.mean(), values.std(ddof=1) / len(values) ** 0.5], 4).tolist()


def iou_at_true_share(score, truth):
    """The mean IoU if the highest scores are called ionised, as many as truly are."""
    cut = score.flatten()[::7].quantile(1 - truth.float().mean())
    return eo.segmentation(score > cut, truth).mean_iou


def wiener(cube, clean):
    """The best linear estimate, given this very sky's spherical power spectrum."""
    geometry, sky = cube.geometry, clean.brightness_mk
    k = fourier.magnitude(geometry).to(DEVICE)
    shell = (k * geometry.shape[0] * geometry.cell_mpc / (2 * math.pi)).round().long()
    power = torch.fft.rfftn(sky, norm="ortho").abs().square() * geometry.cell_mpc**3
    signal = (shell.flatten().bincount(power.flatten()) / shell.flatten().bincount())[shell]
    noise = sum(
        step.noise_power(geometry).mean(-1, keepdim=True).to(DEVICE)
        for step in cube.filters
        if isinstance(step, eo.Telescope)
    )
    modes = torch.fft.rfftn(cube.brightness_mk) * (signal / (signal + noise)).nan_to_num()
    return torch.fft.irfftn(modes, geometry.shape)


def evaluate(network, skies, steps, *, with_wiener=False, told=None):
    """Scores as [mean, standard error] over the skies. `told` makes the keywords of `given`."""
    rows, probabilities, truths = [], [], []
    for seed, clean, truth, history in skies:
        network.require_unseen(seed)
        cube = observed(clean, steps, seed)
        informed = network.given(**told(cube, history)) if told else network
        rebuilt, probability = informed.reconstruct(cube)
        pair = torch.stack([rebuilt.brightness_mk, clean.brightness_mk])
        row = vars(eo.segmentation(probability > 0.5, truth)) | {
            "neutral_share": 1 - truth.float().mean(),
            "expected_iou": rebuilt.observables["expected_iou"].values,
            "iou_at_true_share": iou_at_true_share(probability, truth),
            "share_error": probability.mean() - truth.float().mean(),
            "true_mean_mk": pair[1].mean(),
            "mean_error_mk": pair[0].mean() - pair[1].mean(),
            "correlation": (pair - pair.mean((1, 2), keepdim=True)).flatten(1).corrcoef()[0, 1],
        }
        if with_wiener:
            row["wiener_iou"] = iou_at_true_share(-wiener(cube, clean), truth)
        rows.append({name: float(value) for name, value in row.items()})
        probabilities.append(probability.flatten()[::3])
        truths.append(truth.flatten()[::3])
    scores = {name: summary([row[name] for row in rows]) for name in rows[0]}
    curve = eo.reliability(torch.cat(probabilities), torch.cat(truths))
    return scores | {"calibration_error": round(curve.error, 4), "skies": len(rows)}


def table(cell_mpc):
    networks = {name: eo.Reconstructor.pretrained(name) for name in ("general", "noiseless")}
    results = {name: {} for name in networks}
    for share in TABLE_A2:
        skies = stored(cell_mpc, [share])
        for name, network in networks.items():
            results[name][f"{share:.3f}"] = evaluate(network, skies, INSTRUMENTS["noiseless, 75°"])
    return results


def table_fine():
    return table(FINE)


def table_coarse():
    return table(COARSE)


def instruments():
    """Each instrument from an ionised sky to a neutral one, and pooled over those skies."""
    network, results = eo.Reconstructor.pretrained(), {}
    skies = {f"{share:.3f}": stored(FINE, [share]) for share in SHARES}
    skies["all"] = [sky for some in skies.values() for sky in some]

    def true_history(cube, history):
        return {
            "neutral_history": {cube.geometry.redshift: history.mean() + np.array([-0.03, 0.03])}
        }

    def tenth_flagged(cube, history):
        return {"flagged": [*range(20, 24), 41, 57, 58, 75, 90, 91, 92, 110, 121]}

    settings = {name: (steps, None) for name, steps in INSTRUMENTS.items()}
    for name in (MILD, "AA4, horizon"):
        settings[f"{name}, history known to 0.03"] = (INSTRUMENTS[name], true_history)
    for name in (MILD, "noiseless, 75°"):
        settings[f"{name}, a tenth flagged"] = (INSTRUMENTS[name], tenth_flagged)
    for name, (steps, told) in settings.items():
        plain = told is None and "natural" not in name
        results[name] = {
            key: evaluate(
                network, some, steps, with_wiener=plain and key == f"{HALF:.3f}", told=told
            )
            for key, some in skies.items()
        }
    return results


def skill():
    network, skies = eo.Reconstructor.pretrained(), stored(FINE, [HALF])
    kept = ("mean_iou", "iou_at_true_share", "wiener_iou", "expected_iou", "calibration_error")
    results = {"angles_deg": ANGLES, "hours": HOURS}
    for telescope in (SKA, HERA):
        cells = [
            [
                evaluate(network, skies, (deep, eo.Wedge(angle_deg=angle)), with_wiener=True)
                for angle in ANGLES
            ]
            for deep in (telescope.replace(hours=hours) for hours in HOURS)
        ]
        results[telescope.array] = {
            key: [[one[key] for one in row] for row in cells] for key in kept
        }
    return results


def shapes():
    """Light cones from 21cmFAST, and boxes of other sizes and physics from the torch engine."""
    general, small = (eo.Reconstructor.pretrained(name) for name in ("general", "small"))
    cases = {kind: stored_cones(kind) for kind in boxes.CONE_SEEDS}
    wide = {"log10_f_esc10": (-1.5, -0.6)}
    sizes = [(18, 5, 48), (32, 5, 24), (50, 2, 12)]
    for cells, cell_mpc, count in sizes:
        sky = eo.Simulator(engine="torch", cells=cells, box_mpc=cells * cell_mpc, redshift=7.5)
        cases[f"{cells}³ of {cell_mpc} Mpc"] = simulated(sky, count, 8000 + 100 * cells, **wide)
    tables = path if (path := boxes.WORK / "tables.h5").exists() else None
    cold = eo.Simulator(
        template="Park19",
        engine="torch",
        cells=64,
        box_mpc=160,
        redshift=8,
        rsd=True,
        tables=tables,
    )
    cases["64³ of 2.5 Mpc in absorption"] = simulated(cold, 6, 9000, log10_l_x=(38, 39))
    results = {}
    for case, skies in cases.items():
        networks = {"general": general} | ({"small": small} if skies[0][1].cell_mpc >= 3 else {})
        results[case] = {
            f"{name}: {instrument}": evaluate(network, skies, INSTRUMENTS[instrument])
            for name, network in networks.items()
            for instrument in (MILD, "AA4, horizon")
        }
    return results
