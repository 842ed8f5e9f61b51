"""What is the likelihood of the 21-cm power spectrum?

    python studies/likelihood/run.py [simulate] [compare] [grow] [report]

Stages keep their work in runs/likelihood, and resume.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import simulations
from figures import draw_corners, draw_scores
from simulations import FIDUCIAL, PRIOR, SEED, WORK, campaign

import eorml as eo

HERE = Path(__file__).parent
CLASSICAL, DIAGONAL = {"method": "classical"}, {"covariance": "diagonal"}
MODELS = {
    "classical, one sky, diagonal": CLASSICAL | DIAGONAL | {"mean": "realisation"},
    "classical, one sky, full": CLASSICAL | {"mean": "realisation"},
    "classical, diagonal": CLASSICAL | DIAGONAL,
    "classical, full": CLASSICAL,
    "Gaussian, diagonal": {"method": "gaussian"} | DIAGONAL,
    "Gaussian, full": {"method": "gaussian"},
    "Gaussian mixture": {"method": "gaussian-mixture"},
    "flow likelihood": {"method": "flow-likelihood"},
    "ratio": {"method": "nre"},
    "NPE, mixture": {"method": "npe", "estimator": "mixture"},
    "NPE, flow": {"method": "npe"},
}
ENSEMBLE = 3
LARGE_SET = {"batch_size": 512, "patience": 15}
SIZES, GROWTH_SKIES = (512, 2000, 8000), 2500


def simulate():
    simulations.simulate()


def fitted(name, settings, size=None):
    if not (path := WORK / f"{name}.h5").exists():
        data = campaign("realisation" if "mean" in settings else "training")
        eo.fit_posterior(
            PRIOR,
            data.parameters[:size],
            data.summaries[:size],
            sky_seeds=data.seeds[:size],
            fiducial=campaign("fiducial").summaries if settings["method"] == "classical" else None,
            seed=SEED,
            **settings | ({} if size or "mean" in settings else LARGE_SET),
        ).save(path)
    return eo.Posterior.load(path)


def scored(name, settings, size=None, skies=None):
    """A model's scores, with its log posterior at each truth and its samples for the mock."""
    if not (path := WORK / f"{name}.npz").exists():
        posterior, unseen, began = fitted(name, settings, size), campaign("unseen"), time.time()
        theta, x, seeds = (
            one[:skies] for one in (unseen.parameters, unseen.summaries, unseen.seeds)
        )
        found = eo.assess(posterior, theta, x, sky_seeds=seeds, seed=SEED, samples=200)
        parameters = found.calibration.parameters
        scores = {
            "log_posterior": found.log_posterior,
            "information_gain": found.information_gain,
            "log_likelihood": found.log_likelihood,
            "status": found.calibration.status,
            "verdict": found.calibration.verdict,
            "joint_error": found.calibration.joint.error,
            "widths": found.widths.tolist(),
        }
        for key in ("coverage_68", "coverage_95", "bias_sigma"):
            scores[key] = [getattr(one, key) for one in parameters]
        print(f"{name}: {found.log_posterior} in {time.time() - began:.0f} s. {scores['verdict']}")
        eo.plot_calibration(found.calibration).savefig(WORK / f"{name}.png", dpi=80)
        mock = posterior.sample(campaign("mock").summaries[0], 100 if size else 20_000, seed=SEED)
        np.savez(
            WORK / "partial.npz", scores=json.dumps(scores), ratios=found.log_ratios, mock=mock
        )
        (WORK / "partial.npz").rename(path)
    with np.load(path) as file:
        scores = json.loads(str(file["scores"]), parse_float=lambda text: round(float(text), 4))
        return {"scores": scores, "ratios": file["ratios"], "mock": file["mock"]}


def best_of(models):
    return max(models, key=lambda name: models[name]["ratios"].mean())


def compare():
    models = {name: scored(name, settings) for name, settings in MODELS.items()}
    best = best_of(models)
    name = f"{best}, ensemble of {ENSEMBLE}"
    return models | {name: scored(name, MODELS[best] | {"ensemble": ENSEMBLE})}


def grow():
    """The best single model on fewer simulations, scored on the first of the unseen skies."""
    models = {name: scored(name, settings) for name, settings in MODELS.items()}
    best = best_of(models)
    runs = {size: scored(f"{best}, {size}", MODELS[best], size, GROWTH_SKIES) for size in SIZES}
    return best, runs | {len(campaign("training")): models[best]}


def mean(values):
    return [round(float(values.mean()), 4), round(float(values.std() / len(values) ** 0.5), 4)]


def report():
    models, (single, growth) = compare(), grow()
    best = best_of(models)
    ranked = sorted(models, key=lambda name: -models[name]["ratios"].mean())
    results = {
        "parameters": PRIOR.names,
        "models": {
            name: models[name]["scores"]
            | {"below_best": mean(models[best]["ratios"] - models[name]["ratios"])}
            for name in ranked
        },
        "growth": {
            size: {"model": single, "log_posterior": mean(run["ratios"][:GROWTH_SKIES])}
            | {key: run["scores"][key] for key in ("status", "coverage_68", "coverage_95")}
            for size, run in growth.items()
        },
    }
    (HERE / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    (HERE / "calibration.png").write_bytes((WORK / f"{best}.png").read_bytes())
    draw_corners({name: one["mock"] for name, one in models.items()}, best, FIDUCIAL, HERE)
    draw_scores(results, HERE / "scores.png")


if __name__ == "__main__":
    for stage in (simulate, compare, grow, report):
        if stage.__name__ in (sys.argv[1:] or [stage.__name__]):
            stage()
