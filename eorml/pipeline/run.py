"""The stages of a run. Each reuses what is already in the folder."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from eorml import files
from eorml.campaign.campaign import RUN_FILE, Campaign
from eorml.campaign.design import Role
from eorml.campaign.run import simulate
from eorml.campaign.workers import Workers
from eorml.errors import SimulationError, StorageError, unknown
from eorml.forward import ForwardModel
from eorml.identity import describe
from eorml.pipeline import folder as names
from eorml.pipeline.folder import RunFolder
from eorml.pipeline.plan import require_disk, require_memory
from eorml.pipeline.recipe import Recipe

if TYPE_CHECKING:
    from eorml.inference.posterior import Posterior

STAGES = ("simulate", "summarize", "train", "report")
ROLES: tuple[Role, ...] = ("mock", "training", "calibration")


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
    with files.claim(folder.path, RUN_FILE):
        folder.start()
        stage = partial(_campaign, folder, workers, progress)
        kept = ROLES if recipe.campaign.keep_skies else ROLES[:1]
        skies = {role: stage(role, summarise=False) for role in kept}
        if until == "simulate" and recipe.campaign.keep_skies:
            return None
        data = {role: stage(role, summarise=True, skies=skies.get(role)) for role in ROLES}
        if until in STAGES[:2]:
            return None
        workers.release()
        posterior = _train(folder, data["training"], say)
        if until == "train":
            return None
        say("Inferring the mock and calibrating")
        return _report(folder, posterior, skies["mock"], data)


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
    settings = recipe.campaign.model_dump(exclude={"keep_skies"})
    if role == "calibration":
        settings |= {"size": recipe.calibration.size, "per_seed": 1}
    if role == "mock":
        settings |= {"size": 1, "per_seed": 1, "max_failed_fraction": 0, "at": recipe.truth}
    sky = recipe.mock_sky if role == "mock" else recipe.sky
    try:
        return simulate(
            folder.summaries(role) if summarise else folder.skies(role),
            ForwardModel(sky, *recipe.steps.values()),
            recipe.prior,
            seed=recipe.seed,
            summary=recipe.summary if summarise else None,
            skies=skies,
            role=role,
            workers=workers,
            progress=progress,
            **settings,
        )
    except SimulationError as error:
        raise SimulationError(f"[{role}] {error}") from None


def _train(folder: RunFolder, training: Campaign, say: Callable[[str], None]) -> Posterior:
    # sbi takes seconds to import, which runs that only simulate need not pay.
    from eorml.inference.fit import fit_posterior
    from eorml.inference.posterior import Posterior

    recipe, path = folder.recipe, folder.path / names.POSTERIOR
    settings = recipe.inference.model_dump()
    trained_for = training.settings | {"size": training.size}
    with suppress(StorageError):
        stored = Posterior.load(path, recipe.prior)
        if (
            stored.trained_for,
            stored.settings.model_dump() | {"device": recipe.inference.device},
        ) == (trained_for, settings):
            return stored
    say(f"Training on {len(training)} simulations")
    fit_posterior(
        recipe.prior,
        training.parameters,
        training.summaries,
        seed=recipe.seed,
        sky_seeds=training.seeds,
        trained_for=trained_for,
        **settings,
    ).save(path)
    return Posterior.load(path, recipe.prior)


def _report(
    folder: RunFolder, posterior: Posterior, mock_skies: Campaign, data: dict[Role, Campaign]
) -> dict[str, Any]:
    from eorml.diagnostics.sbc import sbc
    from eorml.pipeline import results
    from eorml.report import page

    recipe, (mock, training, unseen) = folder.recipe, (data[role] for role in ROLES)
    sample = partial(posterior.sample, seed=recipe.seed)
    samples = sample(mock.summaries[0], recipe.mock.samples, sky_seeds=mock.seeds)
    trials = sample(unseen.summaries, recipe.calibration.samples, sky_seeds=unseen.seeds)
    calibration = sbc(unseen.parameters, trials, names=recipe.prior.names, seed=recipe.seed)
    content = {
        "parameters": results.constraints(training, samples, recipe.truth, trials),
        "calibration": results.calibration_results(calibration),
        "mock": {"seed": int(mock.seeds[0]), "engine": getattr(recipe.mock_sky, "engine", None)},
        "training": posterior.history,
        "simulations": {role: results.campaign_results(data[role]) for role in ROLES[1:]},
        "recipe": describe(recipe.tables),
        "settings": posterior.trained_for,
    }
    density = posterior.log_prob(samples, mock.summaries[0])
    results.write_getdist(folder.path / names.SAMPLES / "posterior", recipe.prior, samples, density)
    cubes = recipe.model.stages(mock_skies[0], seed=int(mock.noise_seeds[0]))
    html = page.render(
        content,
        stages=dict(
            zip(("clean sky", *(f"+ {name}" for name in recipe.steps)), cubes, strict=True)
        ),
        measurement=recipe.summary(cubes[-1]),
        training=training,
        samples=samples,
        calibration=calibration,
    )
    files.write_text(folder.path / names.REPORT, html)
    files.write_json(folder.path / names.RESULTS, "results", content)
    return files.read_json(folder.path / names.RESULTS, "results")
