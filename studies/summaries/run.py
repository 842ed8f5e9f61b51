"""Which summary is most informative, and does reconstructing the wedge help?

    python studies/summaries/run.py [--quick] [fisher] [posteriors] [idealised]

It keeps its work in runs/summaries, and resumes. --quick only shows that every stage runs.
"""

import json
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np

import eorml as eo
from eorml.summaries.base import Statistic

QUICK = "--quick" in sys.argv
PARTS = set(sys.argv[1:]) - {"--quick"} or {"fisher", "posteriors", "idealised"}
HERE = Path(__file__).parent
WORK = HERE.parents[1] / ("runs/summaries-quick" if QUICK else "runs/summaries")
OUT = WORK if QUICK else HERE


def sized(full, quick):
    return quick if QUICK else full


PRIOR = eo.Prior(log10_f_esc10=(-1.6, -0.6), alpha_esc=(-1.0, 0.2), log10_m_turn=(8.0, 9.6))
SIGMAS = PRIOR.sample(10_000, seed=0).std(0)
FIDUCIAL = {"log10_f_esc10": -1.0, "alpha_esc": -0.5, "log10_m_turn": 8.7}
# Each moves the data by under one standard deviation. Larger ones flatter the networks.
STEPS = {"log10_f_esc10": 0.014, "alpha_esc": 0.026, "log10_m_turn": 0.033}
CELLS = sized(32, 16)
SKY = eo.Simulator(
    engine="torch", cells=CELLS, box_mpc=5 * CELLS, redshift_range=sized((6.0, 8.905), (7.0, 8.4))
)
MODEL = eo.ForwardModel(SKY, eo.Telescope("ska-aa4", hours=1000), eo.Wedge())
CUT = {"chunks": sized(4, 2)}
MAPS = eo.Maps(shape=sized((8, 8, 48), (4, 4, 16)), **CUT)
K_EDGES = sized([0.1, 0.22, 0.32, 0.45, 0.66], [0.2, 0.45, 0.66])
POINTS, SKIES, PAIRS = sized((150, 240, 60), (3, 80, 6))
# Each view of the same simulations: one box, and the 25 that fill SKA-Low's field of view.
VIEWS = {
    "one box": {},
    "whole field": {"fields": 25},
    "whole field, alpha_esc known": {"fields": 25, "fixed": ["alpha_esc"]},
}
# Each stage has a run seed of its own, so that no choice is scored on the skies that made it.
FIDUCIAL_SEED, PRIOR_SEED, CHOICE_SEED, SCORE_SEED, CHECK_SEED, IDEAL_SEED = range(1, 7)


def cylindrical(bins):
    return eo.PowerSpectrum2D(
        k_perp_edges=np.linspace(0, 0.2, bins + 1),
        k_par_edges=np.linspace(0.1, 0.63, 2 * bins + 1),
        **CUT,
    )


def stored(name, train):
    if not (path := WORK / f"{name}.h5").exists():
        train().save(path)
    return eo.Compressor.load(path)


def make_summaries(workers):
    """Every summary to compare, and how the 2D spectrum's information grows with its bins."""
    grids = {f"{bins} × {2 * bins}": cylindrical(bins) for bins in sized((1, 2, 3, 4, 6), (1, 2))}
    around = eo.simulate_differences(
        WORK / "fiducial",
        MODEL,
        {"maps": MAPS} | grids,
        at=FIDUCIAL,
        steps=STEPS,
        skies=sized(1500, 100),
        pairs=sized(500, 20),
        seed=FIDUCIAL_SEED,
        workers=workers,
    )
    refined = {name: eo.FisherDistribution(around, SIGMAS).of(name) for name in grids}
    gains = {name: one.median_gain for name, one in refined.items()}
    settled = (
        coarse for coarse, fine in pairwise(gains) if gains[fine][0] - gains[coarse][0] < 0.05
    )
    grid = next(settled, list(grids)[-1])
    wide = eo.simulate(
        WORK / "prior",
        MODEL,
        PRIOR,
        summary=MAPS,
        size=sized(12_800, 160),
        per_seed=sized(32, 16),
        seed=PRIOR_SEED,
        workers=workers,
    )
    maps, short = (
        around.of("maps"),
        {"seed": 0, "batch_size": sized(160, 64), "steps": sized(500, 20)},
    )
    rebuilt = eo.Concatenate(
        eo.Maps(shape=(1, 1, 1), **CUT),
        eo.Moments(**CUT),
        eo.PowerSpectrum1D(k_edges=[0.02, 0.15, 0.4], **CUT),
    )
    return {
        "1D power": eo.PowerSpectrum1D(k_edges=K_EDGES, **CUT),
        "2D power": grids[grid],
        "bispectrum": eo.Bispectrum(
            k_edges=sized([0.1, 0.28, 0.45, 0.66], [0.2, 0.45, 0.66]), triangles="all", **CUT
        ),
        "morphology": eo.MinkowskiFunctionals(thresholds=[-1, 1], **CUT),
        "moments": eo.Moments(smoothing_mpc=[0, 4], **CUT),
        "wavelets": eo.WaveletScattering(scales_mpc=[3, 6], max_degree=1, **CUT),
        "U-Net maps": eo.After(eo.Reconstructor.pretrained("ska-aa4-coarse", mirrors=1), rebuilt),
        "prior-wide compressor": stored(
            "compressor",
            lambda: eo.train_compressor(
                wide, objective="information", recurrent=True, seed=0, steps=sized(1000, 20)
            ),
        ),
        "IMNN": stored("imnn", lambda: eo.train_imnn(maps, **short)),
        "hybrid IMNN": stored(
            "hybrid", lambda: eo.train_imnn(maps, adds_to=around.of(grid), **short)
        ),
    }, {"gain_by_bins": gains, "chosen": grid}


def distribution(name, summaries, points, seed, workers):
    return eo.fisher_distribution(
        WORK / name,
        MODEL,
        summaries,
        PRIOR,
        points=points,
        steps=STEPS,
        skies=SKIES,
        pairs=PAIRS,
        max_pairs=PAIRS,
        seed=seed,
        workers=workers,
    )


def best_combination(found):
    """Add the summary that gains most, while one gains and there are two skies for each entry."""
    stencil, chosen, gain = found.stencil, [], 0.0

    def fits(names):
        skies, entries = stencil.of(*names).fiducial.shape
        return skies >= 2 * entries

    while options := [
        name for name in stencil.summaries if name not in chosen and fits([*chosen, name])
    ]:
        gains = {name: found.of(*chosen, name).median_gain[0] for name in options}
        if gains[best := max(gains, key=gains.get)] < gain + 0.02 and chosen:
            break
        chosen, gain = [*chosen, best], gains[best]
    return chosen


def check(summaries, groups, workers):
    """The ranking by another route: a posterior for each group, scored on unseen skies."""
    shared = {
        "summary": eo.Concatenate(*summaries.values()),
        "seed": CHECK_SEED,
        "workers": workers,
    }
    training = eo.simulate(
        WORK / "training", MODEL, PRIOR, size=sized(8000, 160), per_seed=8, **shared
    )
    unseen = eo.simulate(
        WORK / "unseen", MODEL, PRIOR, size=sized(1000, 20), role="calibration", **shared
    )
    scores, variances = {}, {}
    for name, group in groups.items():
        x, x_unseen = (
            np.hstack([one.summaries.split(one.parts, 1)[[*summaries].index(n)] for n in group])
            for one in (training, unseen)
        )
        settings = {"method": "nre", "ensemble": sized(3, 1), "hidden_features": 32, "seed": 0}
        fitted = eo.fit_posterior(
            PRIOR, training.parameters, x, sky_seeds=training.seeds, **settings
        )
        scores[name] = eo.assess(
            fitted, unseen.parameters, x_unseen, sky_seeds=unseen.seeds, seed=0
        )
        variances[name] = fitted.sample(x_unseen, 100, seed=0).var(1).log().mean(1).numpy()

    def row(name, found):
        lead = (found.log_ratios - scores["2D power"].log_ratios).numpy()
        ratios = np.exp(variances["2D power"] - variances[name])
        resampled = np.random.default_rng(0).choice(ratios, (1000, len(ratios)))
        return {
            "log_posterior": found.log_posterior,
            "lead_over_2d_power": [lead.mean(), lead.std() / len(lead) ** 0.5],
            "variance_ratio_to_2d_power": [np.median(ratios), np.median(resampled, axis=1).std()],
            "widths": found.widths.tolist(),
            "calibration": found.calibration.status,
            "verdict": found.calibration.verdict,
        }

    return {name: row(name, found) for name, found in scores.items()}


def idealised(summaries, best, workers):
    """What the best combination would add at the fiducial, were the wedge or the noise gone."""
    edges = np.linspace(0, 0.63, sized(5, 3))
    whole = eo.PowerSpectrum2D(k_perp_edges=edges, k_par_edges=edges, **CUT)
    # Networks refuse data unlike those that trained them.
    measured = {one: summaries[one] for one in best if isinstance(summaries[one], Statistic)}
    (telescope, wedge), results = MODEL.steps, {}
    for name, steps, power, finer in (
        ("no wedge", [telescope], whole, 6),
        ("no noise", [telescope.replace(noise=False), wedge], summaries["2D power"], 2),
        ("neither", [telescope.replace(noise=False)], whole, 12),
    ):
        around = eo.simulate_differences(
            WORK / name.replace(" ", "-"),
            eo.ForwardModel(SKY, *steps),
            measured | {"2D power": power},
            at=FIDUCIAL,
            steps={parameter: step / finer for parameter, step in STEPS.items()},
            skies=sized(400, 100),
            pairs=sized(100, 6),
            seed=IDEAL_SEED,
            workers=workers,
        )
        found = eo.FisherDistribution(around, SIGMAS)
        together, alone = found.of(), found.of("2D power")
        results[name] = {
            "gain_of_2d_power": alone.median_gain,
            "lead": together.lead_over(alone),
            "variance_ratio": together.variance_ratio(alone),
            "step_sigmas": float(together.step_sigmas),
        }
    return results


def table(found, ranked, view):
    return {
        name: {
            "entries": found.stencil.of(*name.split(" + ")).fiducial.shape[1],
            "median_gain": one.median_gain,
            "median_log_det": float(middle)
            if (middle := one.log_det.median()).isfinite()
            else None,
            "unconstrained": one.unconstrained,
            "step_sigmas": float(one.step_sigmas.median()),
            "lead_over_2d_power": one.lead_over(ranked["2D power"]),
            "variance_ratio_to_2d_power": one.variance_ratio(ranked["2D power"]),
            "median_gain_from_half_the_pairs": found.of(
                *name.split(" + "), pairs=PAIRS // 2, **view
            ).median_gain,
        }
        for name, one in ranked.items()
    }


def write(name, results):
    (OUT / f"{name}.json").write_text(json.dumps(results, indent=1) + "\n")


def main(workers):
    summaries, bins = make_summaries(workers)
    best = best_combination(distribution("choice", summaries, sized(10, 1), CHOICE_SEED, workers))
    groups = [["2D power", "IMNN"], ["2D power", "hybrid IMNN"], ["2D power", "U-Net maps"], best]
    if "posteriors" in PARTS:
        named = {" + ".join(group): group for group in [*([name] for name in summaries), *groups]}
        write("posteriors", check(summaries, named | {"all ten": list(summaries)}, workers))
    if "idealised" in PARTS:
        write("idealised", idealised(summaries, best, workers))
    if "fisher" not in PARTS:
        return
    found = distribution("score", summaries, POINTS, SCORE_SEED, workers)
    rankings = {name: found.ranked(groups, **view) for name, view in VIEWS.items()}
    tables = {name: table(found, rankings[name], view) for name, view in VIEWS.items()}
    write("fisher", {"bins": bins, "best_combination": best, "rankings": tables})
    for name, file in (("one box", "distribution"), (list(VIEWS)[-1], "two-parameters")):
        eo.plot_fisher_distribution(rankings[name]).savefig(OUT / f"{file}.png", dpi=90)


if __name__ == "__main__":
    with eo.Workers() as started:
        if started.is_root:
            main(started)
