"""Starting, resuming and extending a campaign."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypedDict, Unpack, get_args

from eorml.campaign import store
from eorml.campaign.campaign import Campaign
from eorml.campaign.design import Design, LibraryRows, Points, PriorDraws, Role
from eorml.campaign.dispatch import CampaignSettings, Dispatch
from eorml.campaign.job import Job, sky_settings
from eorml.campaign.resume import require_same, usable_shards
from eorml.campaign.workers import Workers
from eorml.cube import Cube
from eorml.forward import ForwardModel
from eorml.io.library import Library
from eorml.plumbing import files, seeds
from eorml.plumbing.errors import InputError, unknown
from eorml.prior import Prior, rows_of


class Settings(TypedDict, total=False):
    """The fields of `CampaignSettings`, as keywords."""

    size: int
    per_seed: int
    time_limit_s: float
    max_failed_fraction: float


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
    **settings: Unpack[Settings],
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
    model = ForwardModel.of(model)
    if role not in get_args(Role):
        raise unknown("role", role, get_args(Role))
    if not isinstance(prior, Prior):
        raise InputError("prior must be a Prior, such as Prior(log10_f_esc10=(-2, 0))")
    library = model.sky if isinstance(model.sky, Library) else None
    if library:
        settings.setdefault("size", max(1, library.size(role)))
    options = CampaignSettings(**settings)
    if role == "calibration" and (options.per_seed > 1 or one_sky):
        raise InputError("a calibration set needs a fresh seed for each θ; leave out per_seed")
    shared: dict[str, Any] = {"role": role, "per_seed": options.per_seed, "one_sky": one_sky}
    design: Design = PriorDraws(prior, seed=seeds.check(seed), **shared)
    if library:
        _require_rows(library.size(role), role, options, at is not None or one_sky)
        design = LibraryRows(prior, library, seed=design.seed, **shared)
    elif at is not None:
        design = Points(prior.names, _table(at, prior), seed=design.seed, **shared)
    model.sky.check(prior)
    with Workers.of(workers) as started:
        if started.is_root:
            fill(folder, model, design, options, started, summary, skies, progress)
    campaign = Campaign.open(folder)
    if design.proposal:
        campaign.prior = design.proposal  # A file cannot hold every torch distribution.
    return campaign


def _require_rows(available: int, role: Role, options: CampaignSettings, chosen: bool) -> None:
    if not available:
        raise InputError(f"the library has no {role} cubes; raise held_out, or use a simulator")
    if options.size > available or options.per_seed > 1 or chosen:
        raise InputError(
            f"the library has {available} {role} cubes, at its own θ and seeds; ask for no more, "
            "and leave out per_seed, at and one_sky"
        )


def _table(at: Mapping[str, Any], prior: Prior) -> tuple[tuple[float, ...], ...]:
    if set(at) != set(prior.names):
        raise InputError(f"`at` must give exactly the prior's parameters, {', '.join(prior.names)}")
    return tuple(tuple(float(row[name]) for name in prior.names) for row in rows_of(at)[0])


def fill(
    folder: str | Path,
    model: ForwardModel,
    design: Design,
    options: CampaignSettings,
    workers: Workers,
    summary: Callable[[Cube], Any] | None = None,
    skies: Campaign | None = None,
    progress: bool = True,
) -> None:
    """Make whatever the campaign in `folder` lacks. Only the root of running workers calls this."""
    if design.turns > 1 and design.turns % design.per_seed:
        raise InputError(f"per_seed must divide the {design.turns} θ of `at`")
    job, sources = Job.of(Path(folder), model, design, summary), []
    if skies is not None:
        require_same(skies.folder, skies.settings, sky_settings(model.sky, design))
        sources = store.without_overlaps(store.list_shards(skies.folder.resolve()))
        if summary is None or store.gaps(sources, options.size):
            raise InputError(f"`skies` needs a summary, and {options.size} finished simulations")
    dispatch = Dispatch(job, options, workers, sources)
    label = f"{'Summarising' if sources else 'Simulating'} {design.role}" if progress else None
    with files.claim(job.folder, store.MANIFEST):
        shards = usable_shards(dispatch)
        manifest = {"size": options.size, "settings": job.settings}
        files.write_json(job.folder / store.MANIFEST, "campaign", manifest)
        design.require_unchanged(job.folder)
        dispatch.run(shards, Campaign(job.folder).causes(), label)
