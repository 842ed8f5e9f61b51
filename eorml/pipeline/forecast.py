"""The Fisher distribution of a recipe's summaries."""

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from eorml.campaign.workers import Workers
from eorml.diagnostics.forecast import fisher_distribution
from eorml.diagnostics.ranking import ranking_results
from eorml.pipeline import folder
from eorml.pipeline.checks import require_fisher, summary_lengths
from eorml.pipeline.recipe import Recipe
from eorml.pipeline.resources import require_memory
from eorml.pipeline.stages import Run, Summaries, train_summaries
from eorml.plumbing import files
from eorml.plumbing.identity import describe, fingerprint
from eorml.summaries.combined import Concatenate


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
        about = {"points": settings.points, "parameters": recipe.prior.names}
        return {
            "results": about | ranking_results(ranked, alone=summaries),
            "figure": picture(plot_fisher_distribution(ranked)),
        }

    identity = [list(summaries), describe(settings), recipe.campaign.limits, files.versions()]
    return folder.kept(place / f"ranking-{fingerprint(identity)}.json", "ranking", make)


def write_ranking(out: Path, recipe: Recipe, ranking: Mapping[str, Any]) -> None:
    files.write_bytes(out / folder.RANKING_FIGURE, base64.b64decode(ranking["figure"]["png"]))
    files.write_json(
        out / folder.RANKING, "fisher", ranking["results"] | {"recipe": recipe.as_json}
    )
