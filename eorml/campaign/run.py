"""Starting, resuming and extending a campaign."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Self, get_args

from pydantic import Field, model_validator

from eorml.campaign import store
from eorml.campaign.campaign import Campaign
from eorml.campaign.design import Design, Role
from eorml.campaign.dispatch import Dispatch, Limits
from eorml.campaign.job import Job
from eorml.campaign.workers import Workers
from eorml.cube import Cube
from eorml.forward import ForwardModel
from eorml.io.library import Library
from eorml.plumbing import files, seeds
from eorml.plumbing.errors import InputError, unknown
from eorml.plumbing.identity import describe, differences
from eorml.plumbing.record import Count, Positive, Record
from eorml.prior import Prior, rows_of
from eorml.protocols import Sky


class CampaignSettings(Record):
    size: Annotated[int, Field(ge=1, le=seeds.MAX_INDEX)]
    """The number of simulations."""
    per_seed: Count = 1
    """How many θ share each set of initial conditions, which makes all but the first cheap."""
    time_limit_s: Positive = 6 * 3600
    """A simulation that takes longer has hung, and is recorded as failed."""
    max_failed_fraction: Annotated[float, Field(ge=0, le=1)] = 0.5
    """The run stops if more than this share fail."""

    @model_validator(mode="after")
    def _whole_seeds(self) -> Self:
        if self.size % self.per_seed:
            nearest = (self.size // self.per_seed + 1) * self.per_seed
            raise InputError(
                f"size = {self.size} is not a multiple of per_seed = {self.per_seed}; "
                f"use size = {nearest}, or another per_seed"
            )
        return self


def simulate(
    folder: str | Path,
    model: Callable[..., Cube],
    prior: Prior,
    *,
    seed: int,
    summary: Callable[[Cube], Any] | None = None,
    skies: Campaign | None = None,
    role: Role = "training",
    at: Mapping[str, Any] | None = None,
    one_sky: bool = False,
    workers: int | Workers | None = None,
    progress: bool = True,
    **settings: Any,
) -> Campaign:
    """Simulate θ drawn from `prior` into `folder`. The same call resumes or extends it.

    Under `mpiexec`, call it on every rank. The results do not depend on the number of workers.

    Args:
        model: a simulator, or a `ForwardModel`.
        summary: stores this summary of each observed sky. Without it the clean skies are stored.
        skies: a finished campaign with the same simulator, prior and seed, to observe and
            summarise instead of simulating again.
        role: campaigns with the same `seed` and different roles share no sky or noise.
        at: one θ for all simulations, in place of draws. Arrays of θ take turns, all on each
            sky and with the same noise, `per_seed` at a time.
        one_sky: gives all simulations the initial conditions of the first, as classical
            inference does. `per_seed` then only says how many are made at once.
        settings: `size`, and optionally the other fields of `CampaignSettings`. A `Library`
            gives all its cubes for the role by default.
    """
    model = model if isinstance(model, ForwardModel) else ForwardModel(model)
    library = model.sky if isinstance(model.sky, Library) else None
    available = library.size(role) if library else None
    if available == 0:
        raise InputError(f"the library has no {role} cubes; raise held_out, or use a simulator")
    if library:
        settings = {"size": available} | settings
    options, folder = CampaignSettings(**settings), Path(folder)
    if available and (options.size > available or options.per_seed > 1 or at or one_sky):
        raise InputError(
            f"the library has {available} {role} cubes, at its own θ and seeds; ask for no more, "
            "and leave out per_seed, at and one_sky"
        )
    if role not in get_args(Role):
        raise unknown("role", role, get_args(Role))
    if not isinstance(prior, Prior):
        raise InputError("prior must be a Prior, such as Prior(log10_f_esc10=(-2, 0))")
    if role == "calibration" and (options.per_seed > 1 or one_sky):
        raise InputError("a calibration set needs a fresh seed for each θ; leave out per_seed")
    if at is not None and set(at) != set(prior.names):
        raise InputError(f"`at` must give exactly the prior's parameters, {', '.join(prior.names)}")
    if hasattr(model.sky, "check"):
        model.sky.check(prior)
    design = Design(prior, seeds.check(seed), options.per_seed, role, library=library)
    if at is not None:
        rows, several = rows_of(at)
        table = tuple(tuple(float(row[name]) for name in prior.names) for row in rows)
        if len(table) > 1 and len(table) % options.per_seed:
            raise InputError(f"per_seed must divide the {len(table)} θ of `at`")
        design = replace(design, at=table if several else table[0])
    if one_sky:
        design = replace(design, one_sky=design.sky_seed(0))
    job = Job(folder.resolve(), design, model, summary)
    label = f"{'Summarising' if skies is not None else 'Simulating'} {role}" if progress else None
    with Workers.of(workers) as started:
        if started.is_root:
            _fill(job, options, skies, started, label)
    return Campaign.open(folder)


def sky_settings(sky: Sky, design: Design) -> dict[str, Any]:
    """Everything that a campaign's clean skies depend on."""
    names = {"names": design.prior.names, "sky": sky}
    return describe(names | vars(design) | {"library": None})


def require_same(folder: Path, stored: Any, wanted: Any) -> None:
    if changed := list(differences(stored, wanted)):
        listed = "\n".join([*changed[:12], *["  ..."] * (len(changed) > 12)])
        raise InputError(
            f"{folder} holds simulations made with other settings:\n{listed}\n"
            "Restore them to resume, or choose another folder"
        )


def _fill(
    job: Job, options: CampaignSettings, skies: Campaign | None, workers: Workers, label: str | None
) -> None:
    folder, settings, sources = job.folder, sky_settings(job.model.sky, job.design), []
    if skies is not None:
        require_same(skies.folder, skies.settings, settings)
        sources = store.without_overlaps(store.list_shards(skies.folder.resolve()))
        if job.summary is None or store.gaps(sources, options.size):
            raise InputError(f"`skies` needs a summary, and {options.size} finished simulations")
    if job.summary is not None:
        settings |= describe({"steps": dict(enumerate(job.model.steps)), "summary": job.summary})
    with files.claim(folder, store.MANIFEST):
        found = store.list_shards(folder)
        if witness := next(filter(store.Shard.intact, found), None):
            require_same(folder, witness.settings(), settings)
        intact = workers.map(store.Shard.intact, found)
        shards = store.without_overlaps(shard for shard in found if intact[shard])
        for useless in set(found) - set(shards):
            useless.path.unlink()
        manifest = {"size": options.size, "settings": settings}
        files.write_json(folder / store.MANIFEST, "campaign", manifest)
        causes = Campaign(folder).causes()
        limits = Limits(options.time_limit_s, options.max_failed_fraction)
        job = replace(job, settings=settings)
        Dispatch(job, options.size, shards, sources, causes, limits).run(workers, label)
