"""The stages of a run up to its posterior. Each reuses what is already in the folder."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from eorml.campaign.campaign import Campaign
from eorml.campaign.design import PriorDraws, Role
from eorml.campaign.job import sky_settings
from eorml.campaign.resume import require_same
from eorml.campaign.run import simulate
from eorml.campaign.steps import steps_for
from eorml.campaign.workers import Workers
from eorml.compression.compressor import Compressor
from eorml.compression.imnn import simulate_and_train_imnn
from eorml.pipeline import folder
from eorml.pipeline.parts import Untrained, heading
from eorml.pipeline.recipe import Recipe
from eorml.pipeline.resources import require_disk
from eorml.pipeline.toml import within
from eorml.plumbing import files
from eorml.plumbing.errors import SimulationError
from eorml.plumbing.identity import describe, fingerprint
from eorml.protocols import Summary
from eorml.summaries.combined import Concatenate

Campaigns = dict[Role, Campaign]
Summaries = dict[str, Summary]


@dataclass(frozen=True)
class Run:
    """What every stage is given."""

    recipe: Recipe
    out: Path
    workers: Workers
    progress: bool

    def say(self, text: str) -> None:
        if self.progress:
            print(text, file=sys.stderr, flush=True)

    @property
    def shared(self) -> dict[str, Any]:
        """The arguments that all its simulations have in common."""
        own = {"seed": self.recipe.seed, "workers": self.workers, "progress": self.progress}
        return own | self.recipe.campaign.limits

    def skies_folder(self, role: Role) -> Path:
        recipe, setup = self.recipe, self.recipe.setups[role]
        if setup.at is None:
            return self.out / folder.SKIES / ("realisation" if setup.one_sky else role)
        made_by = [setup.sky, setup.at, recipe.prior, recipe.seed]
        return folder.filed(self.out / folder.SKIES, describe(made_by), prefix=f"{role}-")

    def summaries_folder(self, role: Role, summaries: Summaries) -> Path:
        setup = self.recipe.setups[role]
        made_by = [describe(setup.steps), describe(Concatenate(*summaries.values()))]
        parent = self.out / folder.SUMMARIES
        if self.recipe.campaign.keep_skies:  # What `filed` takes on trust is cheap to make again.
            return parent / fingerprint(made_by) / self.skies_folder(role).name
        return folder.filed(parent, made_by) / self.skies_folder(role).name


def record(run: Run, summaries: Summaries) -> dict[str, str]:
    """Write run.json, and return its list of campaigns. Other skies than before are refused."""
    recipe, path = run.recipe, run.out / folder.RUN
    design = PriorDraws(recipe.prior, seed=recipe.seed, per_seed=recipe.campaign.per_seed)
    skies, earlier = sky_settings(recipe.sky, design), folder.stored(path, "run")
    # Each campaign checks this too, but only after the mock has been simulated.
    if earlier and any(any(run.out.glob(f"**/{n}/*.h5")) for n in ("training", "realisation")):
        require_same(run.out, earlier["skies"], skies)
    places: dict[str, Path] = {}
    for role in [role for role in recipe.setups if role != "mock"]:
        if recipe.campaign.keep_skies:
            places[role] = run.skies_folder(role)
            places[f"{role} summaries"] = run.summaries_folder(role, summaries)
        else:
            places[role] = run.summaries_folder(role, summaries)
    campaigns = {name: place.relative_to(run.out).as_posix() for name, place in places.items()}
    untrained = any(isinstance(summary, Untrained) for summary in summaries.values())
    if untrained and earlier.get("recipe") == recipe.as_json:
        campaigns = earlier["campaigns"]  # Only its trained IMNNs tell where the summaries are.
    content = {"campaigns": campaigns, "skies": skies, "recipe": recipe.as_json}
    where = {"recipe_folder": str(recipe.folder), "folder": str(run.out.resolve())}
    files.write_json(path, "run", content | where)
    return campaigns


def simulate_mock(run: Run) -> Campaign:
    """The mock's clean sky. It comes first, and shows what all the others will be like."""
    mock = _campaign(run, "mock", run.skies_folder("mock"))
    run.recipe.derived.of(mock)
    sky = mock[0]
    fields = (sky.brightness_mk, sky.neutral_fraction, sky.spin_temperature_k)
    require_disk(run.recipe, run.out, sum(4 * one.numel() for one in fields if one is not None))
    return mock


def simulate_skies(run: Run, role: Role) -> Campaign:
    return _campaign(run, role, run.skies_folder(role))


def train_summaries(run: Run) -> Summaries:
    """The recipe's summaries, with each IMNN trained."""
    summaries = dict(run.recipe.summaries)
    for name, untrained in run.recipe.imnns.items():
        with within(heading(name)):
            summaries[name] = _imnn(run, untrained)
    return summaries


def summarise(run: Run, role: Role, summaries: Summaries, mock: Campaign) -> Campaign:
    """Observe one campaign's skies, simulating them if they are not stored."""
    place, skies = run.summaries_folder(role, summaries), None
    if role == "mock":
        skies = mock
    elif run.recipe.campaign.keep_skies and not _needs_no_skies(run, role, place):
        skies = simulate_skies(run, role)
    return _campaign(run, role, place, Concatenate(*summaries.values()), skies)


def _needs_no_skies(run: Run, role: Role, summaries: Path) -> bool:
    """Skies that were deleted to save space are not simulated again for finished summaries."""
    size = folder.stored(summaries / folder.MANIFEST, "campaign").get("size", 0)
    return not run.skies_folder(role).exists() and size >= run.recipe.setups[role].size


def train_posterior(run: Run, data: Campaigns) -> Path:
    """The file of the posterior for these simulations and settings."""
    from eorml.inference.fit import fit_posterior

    recipe, training, fiducial = run.recipe, data["training"], data.get("fiducial")
    settings = recipe.inference.model_dump(exclude={"device"})
    made_by = [describe(recipe.derived), settings, files.REVISION]
    made_by += [contents(campaign) for campaign in (training, fiducial) if campaign]
    path = run.out / folder.POSTERIORS / fingerprint(made_by) / folder.POSTERIOR
    if not folder.intact(path, "posterior"):
        run.say(f"Training on {len(training)} simulations")
        trained_for = {"neutral_fraction": describe(recipe.derived.neutral_fraction)}
        trained_for["derived"] = describe(recipe.derived.named)
        if fiducial:
            trained_for["fiducial"] = {"at": recipe.fiducial_point, "size": fiducial.size}
        fit_posterior(
            training,
            prior=recipe.prior,
            seed=recipe.seed,
            derived=recipe.derived.of(training),
            fiducial=fiducial,
            trained_for=trained_for,
            **recipe.inference.model_dump(),
        ).save(path)
    return path


def contents(campaign: Campaign) -> list[Any]:
    """What decides its rows. A simulation that ran out of time may succeed in a later attempt."""
    return [campaign.settings, campaign.size, describe(campaign.indices)]


def _campaign(
    run: Run, role: Role, place: Path, summary: Summary | None = None, skies: Campaign | None = None
) -> Campaign:
    setup = run.recipe.setups[role]
    settings: dict[str, Any] = run.shared | {"size": setup.size, "per_seed": setup.per_seed}
    if role == "mock":
        settings["max_failed_fraction"] = 0
    try:
        return simulate(
            place,
            setup.model,
            run.recipe.prior,
            summary=summary,
            skies=skies,
            role=role,
            at=setup.at,
            one_sky=setup.one_sky,
            **settings,
        )
    except SimulationError as error:
        raise SimulationError(f"[{role}] {error}") from None


def _imnn(run: Run, untrained: Untrained) -> Compressor:
    recipe, settings, summary = run.recipe, untrained.settings, untrained.summary
    at, given = recipe.fiducial_point, recipe.fisher.steps
    made_by = [recipe.sky, recipe.steps, summary, at, recipe.seed]
    place = folder.filed(run.out / folder.LEARNED, describe(made_by))
    sizes = [steps_for(recipe.prior, given, at), settings.model_dump(exclude={"of"})]
    path = place / f"imnn-{fingerprint(sizes)}.h5"
    if not folder.intact(path, "compressor"):
        for checkpoint in place.glob("*.checkpoint.h5"):
            if not folder.intact(checkpoint, "checkpoint"):
                checkpoint.unlink()
        training = {"steps": settings.training_steps, "width": settings.width}
        network = simulate_and_train_imnn(
            place,
            recipe.model,
            summary,
            recipe.prior,
            at=at,
            steps=given,
            skies=settings.skies,
            pairs=settings.pairs,
            training=training | {"device": recipe.inference.device},
            **run.shared,
        )
        assert network, "only the root runs the stages"
        network.save(path)
    return Compressor.load(path, summary)
