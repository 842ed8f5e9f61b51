"""The Fisher distribution of a recipe's summaries."""

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from eorml.campaign.differences import WIDEST_STEP
from eorml.campaign.workers import Workers
from eorml.diagnostics.forecast import Information, fisher_distribution
from eorml.pipeline import folder
from eorml.pipeline.checks import require_fisher, summary_lengths
from eorml.pipeline.recipe import Recipe
from eorml.pipeline.resources import require_memory
from eorml.pipeline.stages import Run, Summaries, train_summaries
from eorml.plumbing import files
from eorml.plumbing.identity import describe, fingerprint
from eorml.summaries.combined import Concatenate

CLEAR_LEAD = 2  # Standard errors.
ROUGH_NATS = 0.5


def forecast(recipe: Recipe, out: Path, workers: Workers) -> dict[str, Any]:
    """The comparison alone, with no posterior."""
    require_memory(recipe, workers.on_this_node)
    require_fisher(recipe, summary_lengths(recipe))
    with folder.claim(out):
        run = Run(recipe, out, workers, progress=True)
        ranking = rank(run, train_summaries(run))
        with folder.replacing(out, run.say, folder.RANKINGS) as staging:
            write_ranking(staging, recipe, ranking)
    return ranking["results"]


def rank(run: Run, summaries: Summaries) -> dict[str, Any]:
    """The `results` of ranking the summaries, and their `figure`."""
    recipe, settings = run.recipe, run.recipe.fisher
    summary = Concatenate(*summaries.values())
    made_by = [recipe.sky, recipe.steps, summary, recipe.prior, recipe.seed, settings.points]
    place = folder.filed(run.out / folder.FISHER, describe(made_by))

    def make() -> dict[str, Any]:
        from eorml.report.fisher_plots import plot_fisher_distribution
        from eorml.report.page import picture

        sizes = settings.model_dump(exclude={"combinations"})
        found = fisher_distribution(
            place, recipe.model, summaries, recipe.prior, **sizes, **run.shared
        )
        ranked = found.ranked(settings.combinations)
        figure = picture(plot_fisher_distribution(ranked))
        return {"results": fisher_results(recipe, ranked), "figure": figure}

    identity = [list(summaries), describe(settings), recipe.campaign.limits, files.versions()]
    return folder.kept(place / f"ranking-{fingerprint(identity)}.json", "ranking", make)


def write_ranking(out: Path, recipe: Recipe, ranking: Mapping[str, Any]) -> None:
    files.write_bytes(out / folder.RANKING_FIGURE, base64.b64decode(ranking["figure"]["png"]))
    files.write_json(
        out / folder.RANKING, "fisher", ranking["results"] | {"recipe": recipe.as_json}
    )


def fisher_results(recipe: Recipe, ranked: Mapping[str, Information]) -> dict[str, Any]:
    alone = {name: one for name, one in ranked.items() if name in recipe.summaries}
    leader = next(iter(alone.values()))
    return {
        "verdict": verdict(alone) + caveats(ranked),
        "points": recipe.fisher.points,
        "parameters": recipe.prior.names,
        "ranking": {name: _row(one, leader) for name, one in ranked.items()},
    }


def verdict(ranked: Mapping[str, Information]) -> str:
    """Which summary wins, or which cannot be told from the first."""
    (first, best), *others = ranked.items()
    if best.median_gain[0] <= 0:
        return "At most points no summary has significant information; raise fisher.pairs."
    start = "gains {:.2f} ± {:.2f} nats over the prior".format(*best.median_gain)
    leads = {name: best.lead_over(one) for name, one in others}
    if tied := [name for name, (lead, error) in leads.items() if lead <= CLEAR_LEAD * error]:
        return f"'{first}' {start}, and is tied within errors with {', '.join(map(repr, tied))}."
    if not leads:
        return f"'{first}' {start}."
    second = min(leads, key=leads.__getitem__)
    lead, error = leads[second]
    return f"'{first}' wins: it {start}, and {lead:.2f} ± {error:.2f} more than '{second}'."


def caveats(ranked: Mapping[str, Information]) -> str:
    text = ""
    if (widest := max(float(one.step_sigmas.median()) for one in ranked.values())) > WIDEST_STEP:
        text += (
            f" A step moves the data by {widest:.2g} standard deviations, which flatters curved "
            "summaries such as networks; check with smaller fisher.steps."
        )
    if noisy := [name for name, one in ranked.items() if one.median_gain[1] > ROUGH_NATS]:
        text += (
            f" The gain of {', '.join(map(repr, noisy))} is rough, and may be too low; raise "
            "fisher.pairs and fisher.points."
        )
    return text


def _row(found: Information, leader: Information) -> dict[str, Any]:
    return {
        "median_gain": found.median_gain[0],
        "error": found.median_gain[1],
        "lead_over_best_alone": found.lead_over(leader),
        "unconstrained": found.unconstrained,
        "step_sigmas": float(found.step_sigmas.median()),
        "median_errors": found.variances.median(0).values.sqrt().tolist(),
        "log_det": [float(value) if value.isfinite() else None for value in found.log_det],
        "log_det_with_prior": found.log_det_with_prior.tolist(),
    }
