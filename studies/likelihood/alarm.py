"""How often are residual foregrounds caught, and how often are clean skies accused?

python studies/likelihood/alarm.py
"""

import json
from dataclasses import replace
from pathlib import Path

import torch
from simulations import POWER, PRIOR, SEED, SKY, STEPS, WORK

import eorml as eo
from eorml.inference.familiarity import Neighbourhood
from eorml.plumbing import seeds
from eorml.training.split import hold_out

TRAINING, CLEAN, SKIES = 4000, 2000, 400
RESIDUAL_RMS_MK = (0, 1, 2, 3, 5)


def campaign(name, size, **settings):
    model = eo.ForwardModel(SKY, *STEPS)
    return eo.simulate(WORK / name, model, PRIOR, size=size, seed=SEED, workers=1, **settings)


def by_distance_alone(posterior, training):
    """The same posterior, with an alarm that does not ask how well any θ fits."""
    scaled, in_map = posterior.scaling(training.summaries), hold_out(training.seeds, 0.5, seed=SEED)
    with seeds.seeded(SEED):
        return replace(posterior, neighbourhood=Neighbourhood.fit(None, scaled, in_map))


def rates(posteriors, x):
    found = {name: posterior.familiarity(x) for name, posterior in posteriors.items()}
    return {
        name: {
            "unusual": round(float(one.unusual.double().mean()), 4),
            "unfamiliar": round(float(one.unfamiliar.double().mean()), 4),
        }
        for name, one in found.items()
    }


def main():
    training = campaign("alarm-training", TRAINING, per_seed=16, summary=POWER)
    clean = campaign("alarm-clean", CLEAN, per_seed=16, summary=POWER, role="mock")
    skies = campaign("alarm-skies", SKIES, role="calibration")
    posterior = eo.fit_posterior(training, method="nre", seed=SEED)
    alarms = {"alarm": posterior, "distance alone": by_distance_alone(posterior, training)}
    results = {"clean": rates(alarms, clean.summaries)}
    for rms in RESIDUAL_RMS_MK:
        residual = [eo.Foregrounds(rms_mk=rms, leakage=0.1)] if rms else []
        model = eo.ForwardModel(SKY, *residual, *STEPS)
        x = torch.stack([POWER(model.observe(sky, seed=i)).values for i, sky in enumerate(skies)])
        ratios = posterior.log_prob(skies.parameters, x) - posterior.log_prior(skies.parameters)
        median = {"median_log_posterior": round(float(ratios.median()), 2)}
        results[f"{rms} mK"] = rates(alarms, x) | median
    Path(__file__).with_suffix(".json").write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
