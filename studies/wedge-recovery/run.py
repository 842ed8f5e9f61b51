"""How well are ionised regions recovered from wedge-filtered 21cmFAST boxes?

    python studies/wedge-recovery/run.py [boxes] [train] [score] [speed]

Stages keep their work in runs/wedge-recovery, and resume.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
from figures import draw_curves, draw_slices
from scipy import optimize, special

import eorml as eo

HERE = Path(__file__).parent
WORK = HERE.parents[1] / "runs/wedge-recovery"
CELLS, BOX_MPC, SEEDS = 128, 300, range(7001, 7006)
SKY = eo.Simulator(cells=CELLS, box_mpc=BOX_MPC)
# The paper simulated cells of 1.5 Mpc, and resampled them afterwards.
SKIES = {"": SKY, "fine-": SKY.replace(box_mpc=1.5 * CELLS, engine="torch")}
WEDGE = eo.Wedge(angle_deg=75)
# The erratum's Table A2: the label's neutral fraction, then accuracy, precision, recall, mean IoU.
TABLE_A2 = {
    0.270: (0.914, 0.962, 0.918, 0.813),
    0.351: (0.893, 0.948, 0.883, 0.795),
    0.432: (0.871, 0.934, 0.831, 0.770),
    0.510: (0.858, 0.919, 0.778, 0.749),
    0.583: (0.845, 0.902, 0.706, 0.718),
    0.645: (0.839, 0.887, 0.626, 0.686),
    0.698: (0.834, 0.870, 0.531, 0.647),
    0.745: (0.841, 0.830, 0.472, 0.625),
}
MIDDLE = 0.510
OTHER_SOURCES = {
    "faint galaxies": {"log10_m_turn": 8.0, "log10_f_esc10": -1.3},
    "bright galaxies": {"log10_m_turn": 9.5, "log10_f_esc10": -0.3},
}
CASES = {f"{share:.3f}": (share, {}) for share in TABLE_A2}
CASES |= {name: (MIDDLE, theta) for name, theta in OTHER_SOURCES.items()}
CROSS = eo.CrossPower(k_edges=np.geomspace(0.03, 1.3, 13))

# Short runs on one kind of box, for comparisons. The paper's network gets at least as long as ours.
NARROW = eo.Domain(
    cell_mpc=(BOX_MPC / CELLS,) * 2, redshift=(6.5, 8.5), angle_deg=(75, 75), light_cones=False
)
OUR_STEPS, PAPER_STEPS = 500, 70
HERA = eo.Telescope("hera-350", hours=1080)


def random_phases(brightness, ionised, rng):
    """The same amplitudes with new phases, labelled by the darkest voxels of the result."""
    white = torch.fft.rfftn(torch.from_numpy(rng.standard_normal(brightness.shape, np.float32)))
    modes = torch.fft.rfftn(brightness - brightness.mean()).abs() * white.sgn()
    field = torch.fft.irfftn(modes, brightness.shape) + brightness.mean()
    return field, field < np.quantile(field.numpy(), float(ionised.float().mean()))


def gaussian_ranks(brightness, ionised, rng):
    """Gaussian values in the same order, ties broken at random, with the original labels."""
    shuffle = rng.permutation(brightness.numel())
    order = shuffle[brightness.flatten().numpy()[shuffle].argsort()]
    values = np.empty(len(order), np.float32)
    values[order] = special.ndtri((np.arange(len(order)) + 0.5) / len(order))
    return torch.from_numpy(values).view(
        brightness.shape
    ) * brightness.std() + brightness.mean(), ionised


SHORT_RUNS = {
    "ours, short": {"domain": NARROW, "steps": OUR_STEPS},
    "the paper's, short": {"domain": NARROW, "steps": PAPER_STEPS, "network": {"kind": "paper"}},
    "random phases": {"domain": NARROW, "steps": OUR_STEPS * 3 // 4, "transform": random_phases},
    "Gaussian ranks": {"domain": NARROW, "steps": OUR_STEPS * 3 // 4, "transform": gaussian_ranks},
    "hera-350": {
        "domain": NARROW.replace(telescope={"array": "hera-350"}, hours=(1080, 1080)),
        "steps": OUR_STEPS * 3 // 2,
        "network": {"width": 32, "stages": 2, "levels": 3, "blocks": 1},
    },
}


def boxes():
    for prefix, sky in SKIES.items():
        if not (WORK / f"{prefix}{SEEDS[-1]}.npz").exists():
            make_boxes(prefix, sky)


def make_boxes(prefix, sky):
    """Boxes at the redshifts where another seed on the torch engine has each fraction."""
    trial = sky.replace(engine="torch")

    def excess(z, share, theta):
        return (
            float((trial(theta | {"redshift": z}, seed=0).brightness_mk > 0).float().mean()) - share
        )

    redshifts = {
        name: round(optimize.brentq(excess, 6, 10, case, xtol=0.01), 2)
        for name, case in CASES.items()
    }
    for seed in SEEDS:
        if not (path := WORK / f"{prefix}{seed}.npz").exists():
            fields = {
                name: sky(theta | {"redshift": redshifts[name]}, seed=seed).brightness_mk.numpy()
                for name, (_, theta) in CASES.items()
            }
            np.savez(WORK / "partial.npz", redshifts=json.dumps(redshifts), **fields)
            (WORK / "partial.npz").rename(path)


def stored(case, prefix=""):
    cell_mpc = SKIES[prefix].box_mpc / CELLS
    for seed in SEEDS:
        with np.load(WORK / f"{prefix}{seed}.npz") as file:
            yield (
                seed,
                eo.Cube(file[case], cell_mpc, json.loads(str(file["redshifts"]))[case]),
            )


def train():
    for name, settings in SHORT_RUNS.items():
        if not (path := WORK / f"{name}.h5").exists():
            skies = eo.Skies(neutral_share=(0.25, 0.75))
            eo.train_reconstructor(seed=1, skies=skies, validate_every=1000, **settings).save(path)


def best_threshold_iou(darkness, truth):
    """The mean IoU at the best of 39 thresholds, chosen with the truth in hand."""
    values, labels = darkness.flatten()[::7], truth.flatten()[::7]
    cuts = np.quantile(values.numpy(), np.linspace(0.025, 0.975, 39))
    return max(eo.segmentation(values > cut, labels).mean_iou for cut in cuts)


def evaluate(network, case, telescope=None, transform=None, prefix=""):
    """Scores as [mean, standard error] over the seeds, and the last seed's maps."""
    rows, crosses, probabilities, truths = [], [], [], []
    for seed, clean in stored(case, prefix):
        network.require_unseen(seed)
        truth = clean.brightness_mk == 0
        if transform:
            brightness, truth = transform(clean.brightness_mk, truth, np.random.default_rng(seed))
            clean = clean.with_brightness(brightness)
        observed = WEDGE(telescope(clean, seed=seed) if telescope else clean)
        probability = network.ionised_probability(observed)
        rows.append(
            {"neutral_fraction": 1 - float(truth.float().mean())}
            | vars(eo.segmentation(probability > network.network.threshold, truth))
            | {
                "mean_iou_at_blind_threshold": eo.segmentation(
                    probability > eo.best_threshold(probability), truth
                ).mean_iou,
                "brier_over_variance": float(
                    (probability - truth.float()).square().mean() / truth.float().var()
                ),
                "mean_iou_at_best_threshold": best_threshold_iou(probability, truth),
                "filtered_map_at_best_threshold": best_threshold_iou(
                    -observed.brightness_mk, truth
                ),
            }
        )
        crosses.append(CROSS(clean.with_brightness(probability), clean.with_brightness(truth)))
        probabilities.append(probability[::2, ::2, ::2])
        truths.append(truth[::2, ::2, ::2])
    table = np.array([list(row.values()) for row in rows])
    pairs = np.stack([table.mean(0), table.std(0, ddof=1) / len(rows) ** 0.5], 1).round(3)
    scores = {
        key: None if np.isnan(pair).any() else pair.tolist()
        for key, pair in zip(rows[0], pairs, strict=True)
    }
    curve = eo.reliability(torch.stack(probabilities), torch.stack(truths))
    scores["calibration_error"] = round(curve.error, 3)
    cross = torch.stack([one.values for one in crosses]).mean(0)
    return scores, {
        "reliability": curve,
        "k": crosses[0].k,
        "cross": cross,
        "maps": (clean, observed, truth, probability),
    }


def score():
    results, middle, key = {}, {}, f"{MIDDLE:.3f}"
    wide = {"noiseless": None, "ska-aa4": eo.Telescope("ska-aa4", hours=1080)}
    for name, telescope in wide.items():
        network = eo.Reconstructor.pretrained(name)
        results[name] = {
            "training_hours": round(sum(run["seconds"] for run in network.training) / 3600, 2)
        }
        for case in CASES:
            results[name][case], curves = evaluate(network, case, telescope)
            middle[name] = curves if case == key else middle.get(name)
    network = eo.Reconstructor.pretrained("noiseless")
    results["noiseless, 1.5 Mpc cells"] = {
        f"{share:.3f}": evaluate(network, f"{share:.3f}", prefix="fine-")[0] for share in TABLE_A2
    }
    for name, settings in SHORT_RUNS.items():
        network = eo.Reconstructor.load(WORK / f"{name}.h5", mirrors=1)
        results[name] = {"training_seconds": round(network.training[0]["seconds"])}
        telescope = HERA if name == "hera-350" else None
        results[name][key], curves = evaluate(network, key, telescope, settings.get("transform"))
        if telescope:
            middle[name] = curves
    results["cross_power_at_middle"] = {
        "k": [round(k, 3) for k in middle["noiseless"]["k"].tolist()]
    }
    for name, curves in middle.items():
        results["cross_power_at_middle"][name] = [round(r, 3) for r in curves["cross"].tolist()]
    draw_curves(results, middle, TABLE_A2, HERE / "scores.png")
    draw_slices({name: middle[name]["maps"] for name in wide}, HERE / "slices.png")
    return results


def speed():
    """Boxes a second on two threads, without mirrors: training on 64³ and predicting 128³."""
    torch.set_num_threads(2)
    observed, results = WEDGE(next(stored(f"{MIDDLE:.3f}"))[1]), {}

    def seconds(network):
        began = time.perf_counter()
        network.ionised_probability(observed)
        return time.perf_counter() - began

    for name, steps in (("ours, short", 20), ("the paper's, short", 2)):
        network = eo.Reconstructor.load(WORK / f"{name}.h5", mirrors=1)
        stream = {
            "seed": 2,
            "skies": eo.Skies(per_seed=1, examples_per_seed=10**6),
            "progress": False,
        }
        # The difference of two runs leaves out making the skies and warming up.
        short, long = (
            eo.train_reconstructor(NARROW, start=network, steps=n, **stream).training[-1]["seconds"]
            for n in (steps, 2 * steps)
        )
        results[name] = {
            "training": round(steps * network.network.batch_size / (long - short), 2),
            "prediction": round(1 / min(seconds(network) for _ in range(3)), 2),
        }
    shipped = eo.Reconstructor.pretrained("noiseless")
    return {
        "boxes_per_second": results,
        "default_128_s": round(min(seconds(shipped) for _ in range(3)), 2),
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    WORK.mkdir(parents=True, exist_ok=True)
    for stage in (boxes, train, score, speed):
        if stage.__name__ in (sys.argv[1:] or [stage.__name__]) and (found := stage()):
            path = HERE / "results.json"
            before = json.loads(path.read_text()) if path.exists() else {}
            path.write_text(json.dumps(before | found, indent=1) + "\n")
