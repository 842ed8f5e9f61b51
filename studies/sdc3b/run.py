"""The neutral fraction in three bands, from the SKA's Science Data Challenge 3b.

    python studies/sdc3b/run.py --data DIR --case PS2 --out DIR

Simulations and the trained posterior are kept in --work, and serve every case.
"""

import argparse
import hashlib
import json
from dataclasses import asdict
from pathlib import Path

import figure
import numpy as np
import simulations
from scipy.special import expit, logit
from survey import BANDS, Survey, read_tables, with_model_error

import eorml as eo

HERE = Path(__file__).parent
NAMES = [f"x_HI_{band}" for band in BANDS]
TRAINING, UNSEEN, OBSERVATIONS_EACH = 20_000, 600, 2
SAMPLES, REPLICATES = 20_000, 4
HALOES = "fixed-halos"  # This template sets the offset, and the other two test it.


def trained(work, survey, theta, seeds, power, neutral):
    identity = survey.noise.tobytes() + (HERE / "survey.py").read_bytes() + theta.tobytes()
    path = work / f"posterior-{hashlib.sha256(identity).hexdigest()[:12]}.h5"
    if not path.exists():
        rng, rows = np.random.default_rng(0), np.arange(len(theta)).repeat(OBSERVATIONS_EACH)
        eo.fit_posterior(
            simulations.PRIOR,
            theta[rows],
            survey.summary(survey.observe(with_model_error(power[rows], rng), rng)),
            sky_seeds=seeds[rows],
            derived=dict(zip(NAMES, neutral[rows].T, strict=True)),
            estimator="mixture",
            ensemble=3,
            batch_size=512,
            patience=10,
            seed=0,
        ).save(path)
    return eo.Posterior.load(path)


def inferred(posterior, survey, campaigns, *, own=False):
    """The true neutral fractions, and samples of them. Other physics brings its own model error."""
    _, seeds, power, neutral = simulations.arrays(campaigns)
    rng = np.random.default_rng(1)
    x = survey.summary(survey.observe(with_model_error(power, rng) if own else power, rng))
    return neutral, posterior.sample(x, 1000, seed=0, sky_seeds=seeds)[..., -3:].numpy()


def halo_offset(neutral, samples):
    """How much too neutral the posterior finds skies with haloes, in log odds."""
    return float(np.median(logit(np.median(samples, 1)) - logit(neutral)))


def allowing_for(offset, samples):
    """A sky of unknown physics has anything from none of that offset to all of it."""
    shares = np.random.default_rng(3).random((*samples.shape[:-1], 1))
    return expit(logit(samples) - offset * shares)


def intervals(samples):
    low, median, high = np.quantile(samples, [0.16, 0.5, 0.84], axis=0).tolist()
    return [
        {"band_mhz": band, "median": median[i], "low": low[i], "high": high[i]}
        for i, band in enumerate(BANDS.values())
    ]


def check(neutral, samples):
    low95, low, median, high, high95 = np.quantile(samples, [0.025, 0.16, 0.5, 0.84, 0.975], axis=1)
    scores = {
        "coverage_68": (low <= neutral) & (neutral <= high),
        "coverage_95": (low95 <= neutral) & (neutral <= high95),
        "bias": median - neutral,
        "absolute_error": np.abs(median - neutral),
    }
    # A sky's three bands are not independent, so errors are from the scatter between skies.
    results = {
        name: [round(float(v), 3) for v in (one.mean(), one.mean(1).std(ddof=1) / len(one) ** 0.5)]
        for name, one in scores.items()
    }
    return {"skies": len(neutral)} | results, (neutral, low, median, high)


def main(arguments, workers):
    work, out = arguments.work, arguments.out
    data = read_tables(arguments.data, arguments.case)
    survey = Survey(read_tables(arguments.data, "PS_averaged_noise"))
    theta, seeds, power, neutral = simulations.arrays(
        simulations.own(work, "training", TRAINING, workers)
    )
    posterior, observed = trained(work, survey, theta, seeds, power, neutral), survey.summary(data)
    plain = posterior.sample(observed, SAMPLES, seed=0)[:, -3:].numpy()
    offset = halo_offset(*inferred(posterior, survey, simulations.other(work, HALOES, workers)))
    samples = allowing_for(offset, plain)

    rng = np.random.default_rng(2)
    favoured = eo.replicates(posterior, observed, theta, power).numpy().repeat(REPLICATES, 0)
    replicated = survey.observe(with_model_error(favoured, rng), rng)
    fit, familiarity = (
        eo.predictive_check(observed, survey.summary(replicated)),
        posterior.familiarity(observed),
    )
    results = {
        "case": arguments.case,
        "neutral_fraction": intervals(samples),
        "halo_offset": offset,
        "without_that_offset": intervals(plain),
        "predictive": {"status": fit.status, "verdict": fit.verdict},
        "familiarity": {name: value.item() for name, value in asdict(familiarity).items()},
        "checks": {},
    }
    out.mkdir(parents=True, exist_ok=True)
    np.save(out / "samples.npy", samples.astype(np.float32))
    print(json.dumps(results["neutral_fraction"]), fit.verdict, sep="\n", flush=True)

    recovered = {}
    for name in ("simple", *simulations.TEMPLATES):
        if name == "simple":  # Only these truths are drawn from the prior, as SBC needs.
            unseen = simulations.own(work, "calibration", UNSEEN, workers)
            truth, draws = inferred(posterior, survey, unseen, own=True)
            extra = {"sbc": eo.sbc(truth, draws, names=NAMES).verdict}
        else:
            truth, draws = inferred(posterior, survey, simulations.other(work, name, workers))
            extra = {"without_the_offset": check(truth, draws)[0]}
            draws = allowing_for(offset, draws)
        scores, recovered[name] = check(truth, draws)
        results["checks"][name] = scores | extra
        (out / "results.json").write_text(json.dumps(results, indent=1) + "\n")
        drawn = figure.draw(survey, data, replicated, samples, neutral, recovered)
        drawn.savefig(out / "result.png", dpi=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, help="the challenge's tables")
    parser.add_argument("--case", default="PS2", help="reads Pk_CASE_151.0_165.9.txt, and so on")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--work", type=Path, default=HERE.parents[1] / "runs/sdc3b")
    given = parser.parse_args()
    with eo.Workers() as started:
        if started.is_root:
            try:
                main(given, started)
            except eo.EormlError as error:
                raise SystemExit(f"error: {error}") from None
