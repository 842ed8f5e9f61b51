"""Fitting a posterior to simulations."""

from collections.abc import Mapping
from typing import Any, Unpack

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from eorml.campaign.campaign import Campaign
from eorml.inference.coordinates import Coordinates
from eorml.inference.derived import Quantities
from eorml.inference.entries import find_piles, independent, set_apart
from eorml.inference.familiarity import Neighbourhood
from eorml.inference.networks import untrained
from eorml.inference.posterior import Posterior
from eorml.inference.settings import FEWEST_SIMULATIONS, LIKELIHOODS, Training, TrainingKeywords
from eorml.inference.simulations import Simulations, require_drawn_from, require_made_like
from eorml.inference.success import fit_success
from eorml.inference.training import train
from eorml.inference.wild import find_wild
from eorml.plumbing import seeds
from eorml.plumbing.arrays import as_tensor, one_thread
from eorml.plumbing.errors import InputError
from eorml.prior import Prior
from eorml.training.scaling import Scaling
from eorml.training.split import hold_out


def fit_posterior(
    source: Campaign | Prior | None = None,
    theta: ArrayLike | None = None,
    x: ArrayLike | None = None,
    *,
    seed: int,
    prior: Prior | None = None,
    sky_seeds: ArrayLike | None = None,
    failed: ArrayLike | None = None,
    derived: Quantities | None = None,
    fiducial: Campaign | ArrayLike | None = None,
    trained_for: Mapping[str, Any] | None = None,
    **settings: Unpack[TrainingKeywords],
) -> Posterior:
    """Learn p(θ | x) from simulations whose θ were drawn from the prior.

    Call it as `fit_posterior(campaign, seed=0)`, or as `fit_posterior(prior, theta, x, seed=0)`.
    Where simulations failed, the posterior's prior is p(θ) P(success | θ).

    Args:
        source: a campaign of summaries, which brings its prior, θ, x, seeds, failures and
            settings; or the prior of the arrays that follow.
        theta: (simulations, parameters), in the order of `prior.names`.
        x: (simulations, entries) summaries in any units, or (simulations, x, y, slices) maps.
        prior: a campaign needs it only if it has a distribution of your own.
        sky_seeds: each row's initial-conditions seed. Give them whenever rows share a sky:
            validation then holds out whole seeds, and the posterior remembers what it has seen.
        failed: the θ of simulations that failed. Without it they are inferred from gaps in theta.
        derived: quantities to infer along with θ. Give the names of a campaign's observables, or
            a dict of arrays or `Observable`s with a row for each simulation.
        fiducial: for method "classical", a campaign or the summaries of many skies at one θ.
            They fix the covariance.
        trained_for: JSON values that describe how x was made, to be stored with the posterior.
        settings: `method`, and the other fields of `Training`.
    """
    made_with: dict[str, Any] = {}
    if isinstance(source, Campaign):
        if theta is not None or failed is not None:
            raise InputError("a campaign holds its own theta and failures; leave them out")
        prior, made_with = prior or source.prior, source.settings | {"size": source.size}
        require_drawn_from(source, prior)
        data = Simulations.of(source, x, sky_seeds, derived)
        failed = [[one.parameters[name] for name in prior.names] for one in source.failures]
    else:
        prior = prior if source is None else source
        if not isinstance(prior, Prior) or theta is None:
            raise InputError("give a Campaign, or a Prior and then the arrays theta and x")
        data = Simulations.of(theta, x, sky_seeds, derived)
    if data.x.ndim in (4, 5):
        settings["map_shape"] = data.x.shape[1:]
    training = Training(**settings)
    _require_fit(prior, data, training)
    seen = [torch.arange(0) if data.seeds is None else data.seeds]
    if isinstance(fiducial, Campaign):
        require_made_like(fiducial, made_with)
        seen.append(fiducial.seeds)
        fiducial = fiducial.summaries
    fiducial = _fiducial(fiducial, training, data.x.shape[1])
    lost = as_tensor([] if failed is None else failed, "failed").double().cpu()
    if not len(lost):
        lost = data.theta[:0]
    elif lost.ndim != 2 or not prior.contains(lost).all():
        raise InputError("failed must hold rows of θ that lie inside the prior")
    # These networks are too small to gain from threads, which would only change the rounding.
    with one_thread(), seeds.seeded(seeds.derive(seed, 0, "fit")):
        parts = _fit(prior, data, lost, fiducial, training, seed)
    return Posterior(
        prior,
        training,
        tuple(data.derived),
        training_seeds=torch.cat(seen).unique(),
        trained_for=made_with | dict(trained_for or {}),
        **parts,
    )


def _fit(
    prior: Prior,
    given: Simulations,
    failed: Tensor,
    fiducial: Tensor | None,
    training: Training,
    seed: int,
) -> dict[str, Any]:
    """The fields of a `Posterior` that are learned."""
    coordinates, one_sky = Coordinates(prior), training.mean == "realisation"
    wild = find_wild(coordinates.of(given.theta), given.x, training.map_shape)
    data = given.without(wild)
    x, points = data.x.flatten(1), coordinates.of(data.theta).float()
    # This comes first, so that one seed gives every method the same prior.
    success = fit_success(coordinates, data.theta, torch.cat([failed, given.theta[wild]]))

    groups = torch.arange(len(x)) if data.seeds is None or one_sky else data.seeds
    held_out = hold_out(groups, training.validation_fraction, seed=seed)
    scaling = Scaling.fit(x[~held_out], training.map_shape)
    if not scaling.varies.any():
        raise InputError("every simulation has the same summary, so there is nothing to learn")
    scaled, unbounded = scaling(x), prior.to_unbounded(data.theta).float()
    used = _used(scaled, training)
    networks: Any = untrained(training, scaling, used, unbounded[~held_out], len(data.derived))
    entries, piles = scaled[:, used], None
    if training.method in LIKELIHOODS and training.method != "classical":
        piles = find_piles(entries)
        entries = set_apart(entries, piles, spread=True)
    pair = (unbounded, entries) if training.method == "npe" else (entries, points)
    runs = []
    for network in networks[: training.ensemble]:
        if fiducial is not None:
            network.fix_covariance(fiducial, scaling, used, training)
        runs.append(train(network, *pair, groups, held_out, training))
    if data.derived:
        scores = networks[-1].targets(torch.stack(list(data.derived.values()), 1))
        train(networks[-1], scores, torch.cat([scaled, points], 1), groups, held_out, training)

    in_map = hold_out(groups, 0.5, seed=seed)
    return {
        "networks": networks.to(next(networks.parameters()).device),
        "scaling": scaling,
        "used": used,
        "piles": piles,
        "coordinates": coordinates,
        "success": success,
        # One sky lacks the scatter between skies, so no other could fit its trend.
        "neighbourhood": Neighbourhood.fit(None if one_sky else points, scaled, in_map),
        "history": {
            "epochs": max(run["epochs"] for run in runs),
            "validation_loss": sum(run["validation_loss"] for run in runs) / len(runs),
            "converged": all(run["converged"] for run in runs),
            "seed": int(seed),
            "simulations": len(x),
            "held_out": int(held_out.sum()),
            "failed": len(failed),
            "wild": wild.nonzero()[:, 0].tolist(),
        },
    }


def _require_fit(prior: Prior, data: Simulations, training: Training) -> None:
    if data.x.ndim not in (2, 4, 5):
        raise InputError(f"x has shape {tuple(data.x.shape)}; give (simulations, entries), or maps")
    if (count := len(data.x)) < FEWEST_SIMULATIONS:
        raise InputError(f"{count} simulations are too few; give {FEWEST_SIMULATIONS} or more")
    if outside := int((~prior.contains(data.theta)).sum()):
        raise InputError(
            f"{outside} rows of theta lie outside the prior; its columns must be "
            f"{', '.join(prior.names)}, in that order"
        )
    if fixed := [name for name, values in prior.named(data.theta).items() if not values.std()]:
        raise InputError(f"{fixed[0]} has one value in every simulation; draw θ from the prior")
    if shared := sorted(data.derived.keys() & set(prior.names)):
        raise InputError(f"'{shared[0]}' is both a parameter and a derived quantity; rename one")
    if training.mean == "realisation" and (data.seeds is None or len(data.seeds.unique()) > 1):
        raise InputError(
            "mean = 'realisation' needs simulations of one sky, and their sky_seeds; make them "
            "with simulate(..., one_sky=True)"
        )


def _used(scaled: Tensor, training: Training) -> Tensor:
    """An entry that is constant, or that repeats earlier ones, has no density of its own."""
    if training.method not in LIKELIHOODS:
        training.require_entries(scaled.shape[1])
        return torch.ones(scaled.shape[1], dtype=torch.bool)
    used = scaled.any(0)
    training.require_entries(int(used.sum()))
    return used.masked_scatter(used, independent(scaled[:, used]))


def _fiducial(fiducial: ArrayLike | None, training: Training, entries: int) -> Tensor | None:
    if (fiducial is None) == (training.method == "classical"):
        raise InputError(
            "method 'classical', and no other, needs `fiducial`: the summaries of many skies at "
            "one θ, such as those of simulate(..., role='fiducial', at=θ)"
        )
    if fiducial is None:
        return None
    table = as_tensor(fiducial, "fiducial").cpu()
    if table.shape[1:] != (entries,):
        raise InputError(f"fiducial has shape {tuple(table.shape)}; give (skies, {entries})")
    return table[~find_wild(None, table)]
