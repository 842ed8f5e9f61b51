"""The stages of a run. Each reuses what is already in the folder."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from eorml.campaign.campaign import Campaign
from eorml.campaign.design import Role
from eorml.campaign.run import simulate
from eorml.campaign.workers import Workers
from eorml.forward import ForwardModel
from eorml.pipeline import folder as names
from eorml.pipeline.folder import RunFolder
from eorml.pipeline.forecast import rank
from eorml.pipeline.learned import with_networks
from eorml.pipeline.plan import require_disk, require_memory
from eorml.pipeline.recipe import Recipe
from eorml.plumbing.errors import SimulationError, StorageError, unknown
from eorml.plumbing.identity import describe

if TYPE_CHECKING:
    from eorml.inference.posterior import Posterior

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
    if not isinstance(workers, Workers):
        with Workers(workers) as started:
            return run(
                recipe, out, overrides=overrides, until=until, workers=started, progress=progress
            )
    if not workers.is_root:
        return None
    if until not in STAGES:
        raise unknown("stage", until, STAGES)
    recipe = (
        recipe.changed(overrides) if isinstance(recipe, Recipe) else Recipe.load(recipe, overrides)
    )
    folder = RunFolder(Path(out), recipe)
    require_memory(recipe, workers.on_this_node)
    require_disk(recipe, folder.path)
    recipe.rehearse()
    say: Callable[[str], None] = (
        partial(print, file=sys.stderr, flush=True) if progress else lambda _: None
    )
    with names.claim(folder.path):
        folder.start()
        if until != "simulate" or not recipe.campaign.keep_skies:
            recipe = with_networks(recipe, folder.path, workers, progress)
            folder = RunFolder(folder.path, recipe)
            folder.start()  # The summaries are filed under their networks' weights.
        stage = partial(_campaign, folder, workers, progress)
        roles = list(recipe.campaigns())
        kept = roles if recipe.campaign.keep_skies else roles[:1]
        skies = {role: stage(role, summarise=False) for role in kept}
        if until == "simulate" and recipe.campaign.keep_skies:
            return None
        data = {role: stage(role, summarise=True, skies=skies.get(role)) for role in roles}
        ranked = rank(recipe, folder.path, workers, progress) if "fisher" in recipe.tables else {}
        if until in STAGES[:2]:
            return None
        workers.release()
        posterior = _train(folder, data, say)
        if until == "train":
            return None
        say("Inferring the mock and calibrating")
        from eorml.pipeline.results import conclude

        return conclude(folder, posterior, skies["mock"], data, ranked)


def _campaign(
    folder: RunFolder,
    workers: Workers,
    progress: bool,
    role: Role,
    *,
    summarise: bool,
    skies: Campaign | None = None,
) -> Campaign:
    recipe = folder.recipe
    sky, steps = (
        (recipe.mock_sky, recipe.mock_steps) if role == "mock" else (recipe.sky, recipe.steps)
    )
    try:
        return simulate(
            folder.summaries(role) if summarise else folder.skies(role),
            ForwardModel(sky, *steps.values()),
            recipe.prior,
            seed=recipe.seed,
            summary=recipe.summary if summarise else None,
            skies=skies,
            role=role,
            workers=workers,
            progress=progress,
            **recipe.campaigns()[role],
        )
    except SimulationError as error:
        raise SimulationError(f"[{role}] {error}") from None


def _train(folder: RunFolder, data: dict[Role, Campaign], say: Callable[[str], None]) -> Posterior:
    # sbi takes seconds to import, which runs that only simulate need not pay.
    from eorml.inference.fit import fit_posterior
    from eorml.inference.posterior import Posterior

    recipe, path = folder.recipe, folder.path / names.POSTERIOR
    training, fiducial, settings = data["training"], data.get("fiducial"), recipe.inference
    derived = recipe.neutral_fraction.of(training) if recipe.neutral_fraction else {}
    trained_for = training.settings | {"size": training.size}
    trained_for["neutral_fraction"] = describe(recipe.neutral_fraction)
    if fiducial is not None:
        trained_for["fiducial"] = {"at": recipe.fiducial_point, "size": fiducial.size}
    with suppress(StorageError):
        stored = Posterior.load(path, recipe.prior)
        same = stored.settings.model_dump(exclude={"device"}) == settings.model_dump(
            exclude={"device"}
        )
        if same and stored.trained_for == trained_for:
            return stored
    say(f"Training on {len(training)} simulations")
    fit_posterior(
        recipe.prior,
        training.parameters,
        training.summaries,
        seed=recipe.seed,
        sky_seeds=training.seeds,
        derived=derived,
        fiducial=None if fiducial is None else fiducial.summaries,
        trained_for=trained_for,
        **settings.model_dump(),
    ).save(path)
    return Posterior.load(path, recipe.prior)
