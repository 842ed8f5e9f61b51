"""The Fisher distribution of a recipe's summaries."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from eorml.campaign.differences import WIDEST_STEP
from eorml.campaign.workers import Workers
from eorml.diagnostics.forecast import Information, fisher_distribution
from eorml.pipeline import folder as names
from eorml.pipeline.learned import with_networks
from eorml.pipeline.plan import require_memory
from eorml.pipeline.recipe import Recipe
from eorml.plumbing import files
from eorml.plumbing.identity import describe, fingerprint

CLEAR_LEAD = 2  # Standard errors.
ROUGH_NATS = 0.5


def forecast(path: Path, out: Path, overrides: Sequence[str], workers: Workers) -> dict[str, Any]:
    """The comparison alone, with no posterior."""
    recipe = Recipe.load(path, overrides)
    require_memory(recipe, workers.on_this_node)
    recipe.require_fisher(recipe.lengths())
    with names.claim(out):
        recipe = with_networks(recipe, out, workers, progress=True)
        return fisher_results(recipe, rank(recipe, out, workers, progress=True))


def rank(recipe: Recipe, out: Path, workers: Workers, progress: bool) -> dict[str, Information]:
    """Also writes fisher.json and its figure."""
    from eorml.report.fisher_plots import plot_fisher_distribution

    settings = recipe.fisher
    identity = describe(
        [recipe.sky, recipe.steps, recipe.summary, recipe.prior, recipe.seed, settings.points]
    )
    ranked = fisher_distribution(
        out / names.FISHER / fingerprint(identity),
        recipe.model,
        dict(zip(recipe.summary_names, recipe.summaries.values(), strict=True)),
        recipe.prior,
        seed=recipe.seed,
        workers=workers,
        progress=progress,
        **recipe.campaign.limits,
        **settings.model_dump(exclude={"combinations"}),
    ).ranked(settings.combinations)
    plot_fisher_distribution(ranked).savefig(image := io.BytesIO(), format="png", dpi=130)
    files.write_bytes(out / f"{names.FISHER}.png", image.getvalue())
    content = fisher_results(recipe, ranked) | {"recipe": describe(recipe.tables)}
    files.write_json(out / f"{names.FISHER}.json", "fisher", content)
    return ranked


def fisher_results(recipe: Recipe, ranked: Mapping[str, Information]) -> dict[str, Any]:
    alone = {name: one for name, one in ranked.items() if name in recipe.summary_names}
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
