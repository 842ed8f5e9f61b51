"""A run: the stages that turn a recipe into a posterior, in order."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from eorml.campaign.workers import Workers
from eorml.pipeline import folder, resources, stages
from eorml.pipeline.checks import rehearse
from eorml.pipeline.forecast import rank, write_ranking
from eorml.pipeline.recipe import Recipe
from eorml.pipeline.stages import Run
from eorml.plumbing import files
from eorml.plumbing.errors import unknown
from eorml.plumbing.identity import fingerprint

STAGES = ("simulate", "summarize", "train", "report")


def run(
    recipe: Recipe | str | Path,
    out: str | Path,
    *,
    overrides: Sequence[str] = (),
    until: str = "report",
    workers: int | Workers | None = None,
    progress: bool = True,
) -> dict[str, Any] | None:
    """Run a recipe in the folder `out`, or resume it there. Under MPI, call it on every rank.

    Returns the content of results.json; None before the last stage and on ranks but the first.
    """
    if until not in STAGES:
        raise unknown("stage", until, STAGES)
    with Workers.of(workers) as started:
        if not started.is_root:
            return None
        recipe, out = Recipe.of(recipe, overrides), Path(out)
        resources.require_memory(recipe, started.on_this_node)
        resources.require_disk(recipe, out, resources.sky_bytes(recipe))
        rehearse(recipe)
        with folder.claim(out):
            results = _stages(Run(recipe, out, started, progress), until)
    return results if until == "report" else None


def _stages(run: Run, until: str) -> dict[str, Any] | None:
    recipe = run.recipe
    stages.record(run, recipe.summaries)
    mock = stages.simulate_mock(run)
    if until == "simulate" and recipe.campaign.keep_skies:
        for role in recipe.setups:
            stages.simulate_skies(run, role)
        return None

    summaries = stages.train_summaries(run)
    campaigns = stages.record(run, summaries)  # Summaries are filed under their IMNNs' weights.
    data = {role: stages.summarise(run, role, summaries, mock) for role in recipe.setups}
    ranking = rank(run, summaries) if "fisher" in recipe.tables else None
    rows = [stages.contents(campaign) for campaign in data.values()]
    identity = fingerprint([recipe.as_json, campaigns, rows, ranking, files.versions()])
    if results := folder.finished(run.out, identity):
        return results
    if until in ("simulate", "summarize"):
        _show(run, ranking)
        return None

    run.workers.release()
    posterior = stages.train_posterior(run, data)
    _show(run, ranking, posterior)
    if until == "train":
        return None

    from eorml.pipeline.results import conclude  # Plotting is slow to import.

    provenance = {"identity": identity, "campaigns": campaigns}
    return conclude(run, posterior, summaries, mock[0], data, ranking, provenance)


def _show(run: Run, ranking: dict[str, Any] | None, posterior: Path | None = None) -> None:
    """Put what is ready at the top of the folder, in place of any earlier answers."""
    with folder.replacing(run.out, run.say) as staging:
        if ranking:
            write_ranking(staging, run.recipe, ranking)
        if posterior:
            files.write_bytes(staging / folder.POSTERIOR, posterior.read_bytes())
