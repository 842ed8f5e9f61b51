"""Which summary is most informative, and does reconstructing the wedge help?

    python studies/summaries/run.py [--quick]

It keeps its work in runs/summaries, and resumes. --quick only shows that every stage runs.
"""

import json
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np

import eorml as eo

QUICK = "--quick" in sys.argv
HERE = Path(__file__).parent
WORK = HERE.parents[1] / ("runs/summaries-quick" if QUICK else "runs/summaries")
OUT = WORK if QUICK else HERE


def sized(full, quick):
    return quick if QUICK else full


PRIOR = eo.Prior(log10_f_esc10=(-1.6, -0.6), alpha_esc=(-1.0, 0.2), log10_m_turn=(8.0, 9.6))
FIDUCIAL = {"log10_f_esc10": -1.0, "alpha_esc": -0.5, "log10_m_turn": 8.7}
STEPS = {"log10_f_esc10": 0.05, "alpha_esc": 0.08, "log10_m_turn": 0.1}
# The U-Net needs cells of 2.5 Mpc or less.
CELLS = sized(64, 24)
SKY = eo.Simulator(
    engine="torch", cells=CELLS, box_mpc=2.5 * CELLS, redshift_range=sized((6.6, 8.4), (7.0, 7.7))
)
MODEL = eo.ForwardModel(SKY, eo.Telescope("ska-aa4", hours=1000), eo.Wedge())
CUT = {"chunks": sized(3, 2)}
MAPS = eo.Maps(shape=sized((8, 8, 48), (4, 4, 16)), **CUT)
K_EDGES = sized([0.1, 0.22, 0.3, 0.4, 0.55, 0.75], [0.2, 0.55, 0.8])
# Each stage has a run seed of its own, so that no choice is scored on the skies that made it.
FIDUCIAL_SEED, PRIOR_SEED, CHOICE_SEED, SCORE_SEED, CHECK_SEED = range(1, 6)


def cylindrical(bins):
    return eo.PowerSpectrum2D(
        k_perp_edges=np.linspace(0, 0.24, bins + 1),
        k_par_edges=np.linspace(0.1, 0.9, 2 * bins + 1),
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
        skies=sized(2000, 100),
        pairs=sized(600, 20),
        seed=FIDUCIAL_SEED,
        workers=workers,
    )
    sigmas = PRIOR.sample(10_000, seed=0).std(0)
    refined = {name: eo.FisherDistribution(around, sigmas).of(name) for name in grids}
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
        size=sized(16_000, 160),
        per_seed=16,
        seed=PRIOR_SEED,
        workers=workers,
    )
    maps, short = around.of("maps"), {"seed": 0} | sized({}, {"steps": 20, "batch_size": 64})
    rebuilt = eo.Concatenate(
        eo.Moments(smoothing_mpc=[0, 10], **CUT),
        eo.PowerSpectrum1D(k_edges=[0.02, 0.15, 0.4], **CUT),
    )
    return {
        "1D power": eo.PowerSpectrum1D(k_edges=K_EDGES, **CUT),
        "2D power": grids[grid],
        "bispectrum": eo.Bispectrum(
            k_edges=sized([0.1, 0.3, 0.5, 0.75], [0.2, 0.6, 1.2]), triangles="all", **CUT
        ),
        "morphology": eo.MinkowskiFunctionals(thresholds=[-1, 1], smoothing_mpc=4, **CUT),
        "wavelets": eo.WaveletScattering(scales_mpc=[3, 6], max_degree=1, **CUT),
        "U-Net maps": eo.After(eo.Reconstructor.pretrained("ska-aa4", mirrors=1), rebuilt),
        "prior-wide compressor": stored(
            "compressor",
            lambda: eo.train_compressor(wide, objective="information", recurrent=True, **short),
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
        skies=sized(300, 80),
        pairs=sized(30, 6),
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
    needed = [name for name in summaries if any(name in group for group in groups)]
    shared = {
        "summary": eo.Concatenate(*map(summaries.get, needed)),
        "seed": CHECK_SEED,
        "workers": workers,
    }
    training = eo.simulate(
        WORK / "training", MODEL, PRIOR, size=sized(8000, 160), per_seed=8, **shared
    )
    unseen = eo.simulate(
        WORK / "unseen", MODEL, PRIOR, size=sized(1500, 20), role="calibration", **shared
    )
    results = {}
    for group in groups:
        x, x_unseen = (
            np.hstack([one.summaries.split(one.parts, 1)[needed.index(name)] for name in group])
            for one in (training, unseen)
        )
        posterior = eo.fit_posterior(
            PRIOR,
            training.parameters,
            x,
            sky_seeds=training.seeds,
            method="nre",
            ensemble=sized(3, 1),
            seed=0,
        )
        scores = eo.assess(posterior, unseen.parameters, x_unseen, sky_seeds=unseen.seeds, seed=0)
        results[" + ".join(group)] = {
            "log_posterior": scores.log_posterior,
            "widths": scores.widths.tolist(),
            "verdict": scores.calibration.verdict,
        }
    return results


def main(workers):
    summaries, bins = make_summaries(workers)
    best = best_combination(distribution("choice", summaries, sized(16, 1), CHOICE_SEED, workers))
    found = distribution("score", summaries, sized(150, 3), SCORE_SEED, workers)
    ranked = found.ranked([["2D power", "IMNN"], ["2D power", "hybrid IMNN"], best])
    leading = dict.fromkeys([*list(ranked)[:4], "2D power", "1D power"])
    results = {
        "bins": bins,
        "best_combination": best,
        "ranking": {
            name: {
                "median_gain": one.median_gain,
                "unconstrained": one.unconstrained,
                "variance_ratio_to_2d_power": one.variance_ratio(ranked["2D power"]),
                "median_gain_from_half_the_pairs": found.of(
                    *name.split(" + "), pairs=sized(15, 3)
                ).median_gain,
            }
            for name, one in ranked.items()
        },
        "posteriors": check(summaries, [name.split(" + ") for name in leading], workers),
    }
    eo.plot_fisher_distribution(ranked).savefig(OUT / "distribution.png", dpi=90)
    (OUT / "results.json").write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    with eo.Workers() as started:
        if started.is_root:
            main(started)
