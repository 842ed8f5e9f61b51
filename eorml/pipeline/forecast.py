"""The Fisher distribution of a recipe's summaries."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from eorml import files
from eorml.campaign.workers import Workers
from eorml.diagnostics.forecast import Information, fisher_distribution
from eorml.errors import InputError, unknown
from eorml.identity import describe, fingerprint
from eorml.pipeline.plan import require_memory
from eorml.pipeline.recipe import Recipe
from eorml.pipeline.toml import within
from eorml.report.fisher_plots import plot_fisher_distribution

RESULTS, FIGURE = "fisher.json", "fisher.png"


def forecast(path: Path, out: Path, overrides: Sequence[str], workers: Workers) -> dict[str, Any]:
    recipe = Recipe.load(path, overrides)
    settings = recipe.fisher
    summaries = {name.removeprefix("summary."): one for name, one in recipe.summaries.items()}
    require_memory(recipe, workers.on_this_node)
    lengths = dict(zip(summaries, recipe.lengths().values(), strict=False))
    with within("fisher"):
        for group in [*([name] for name in summaries), *settings.combinations]:
            for name in set(group) - summaries.keys():
                raise unknown("summary", name, summaries)
            if (entries := sum(lengths.get(name, 0) for name in group)) * 2 > settings.skies:
                raise InputError(
                    f"{' + '.join(group)} has {entries} entries; use skies = {2 * entries} or more"
                )
    identity = describe(
        [recipe.sky, recipe.steps, recipe.summary, recipe.prior, recipe.seed, settings.points]
    )
    ranked = fisher_distribution(
        out / "fisher" / fingerprint(identity),
        recipe.model,
        summaries,
        recipe.prior,
        seed=recipe.seed,
        workers=workers,
        time_limit_s=recipe.campaign.time_limit_s,
        max_failed_fraction=recipe.campaign.max_failed_fraction,
        **settings.model_dump(exclude={"combinations"}),
    ).ranked(settings.combinations)
    content = {
        "ranking": {name: _row(one) for name, one in ranked.items()},
        "recipe": describe(recipe.tables),
    }
    image = io.BytesIO()
    plot_fisher_distribution(ranked).savefig(image, format="png", dpi=130)
    files.write_bytes(out / FIGURE, image.getvalue())
    files.write_json(out / RESULTS, "fisher", content)
    return content


def _row(found: Information) -> dict[str, Any]:
    return {
        "median_gain": found.median_gain[0],
        "error": found.median_gain[1],
        "unconstrained": found.unconstrained,
        "median_errors": found.variances.median(0).values.sqrt().tolist(),
        "log_det": [float(value) if value.isfinite() else None for value in found.log_det],
        "log_det_with_prior": found.log_det_with_prior.tolist(),
    }
