"""Fitting a posterior to simulations."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from eorml.inference.coordinates import Coordinates
from eorml.inference.familiarity import Neighbourhood
from eorml.inference.posterior import Posterior, untrained
from eorml.inference.settings import FEWEST_SIMULATIONS, LIKELIHOODS, Training
from eorml.inference.training import train
from eorml.plumbing import seeds as seeding
from eorml.plumbing.arrays import as_tensor
from eorml.plumbing.errors import InputError
from eorml.prior import Prior
from eorml.training.scaling import Scaling

PILED = 0.05
JITTER = 1e-4  # Of the scaled entries. Exact repeats, such as zeros, would have infinite density.


def fit_posterior(
    prior: Prior,
    theta: Any,
    x: Any,
    *,
    seed: int,
    sky_seeds: Any = None,
    derived: Mapping[str, Any] | None = None,
    fiducial: Any = None,
    trained_for: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Posterior:
    """Learn p(θ | x) from simulations whose θ were drawn from `prior`.

    Args:
        theta: (simulations, parameters), in the order of `prior.names`.
        x: (simulations, entries) summaries in any units, or (simulations, x, y, slices) maps.
        sky_seeds: each row's initial-conditions seed. Give them whenever rows share a sky:
            validation then holds out whole seeds, and the posterior remembers what it has seen.
        derived: a value for each simulation, by name, of quantities to infer along with θ.
        fiducial: for method "classical", (simulations, entries) summaries at one θ, each of its
            own sky. They fix the covariance.
        trained_for: JSON values that describe how x was made, to be stored with the posterior.
        settings: `method`, and the other fields of `Training`.
    """
    theta, x = as_tensor(theta, "theta").cpu(), as_tensor(x, "x").cpu()
    if x.ndim in (4, 5):
        settings, x = settings | {"map_shape": x.shape[1:]}, x.flatten(1)
    training = Training(**settings)
    _require_simulations(prior, theta, x)
    _warn_of_pitfalls(prior, theta, x, training)
    seen = torch.arange(0) if sky_seeds is None else _column(sky_seeds, "sky_seeds", len(x)).long()
    groups = _groups(seen, len(x), training)
    quantities = _quantities(derived or {}, prior, len(x))
    fiducial = _fiducial(fiducial, training, x.shape[1])
    with seeding.seeded(seeding.derive(seed, 0, "fit")), warnings.catch_warnings(), _one_thread():
        # sbi advises on its own z-scoring, which `Scaling` replaces.
        warnings.filterwarnings("ignore", module="sbi")
        held_out = _hold_out(groups, training.validation_fraction)
        scaling, coordinates = Scaling.fit(x[~held_out], training.map_shape), Coordinates(prior)
        if not scaling.varies.any():
            raise InputError("every simulation has the same summary, so there is nothing to learn")
        scaled, points = scaling(x), coordinates.of(theta).float()
        unbounded = prior.to_unbounded(theta).float()
        used = _used(scaled, training)
        networks: Any = untrained(training, scaling, used, unbounded[~held_out], len(quantities))
        data = scaled[:, used]
        if training.method in LIKELIHOODS:
            data = data + JITTER * torch.randn_like(data)
        pair = (unbounded, data) if training.method == "npe" else (data, points)
        runs = []
        for network in networks[: training.ensemble]:
            if fiducial is not None:
                network.fix_covariance(fiducial, scaling, used, training)
            runs.append(train(network, *pair, held_out, training))
        if quantities:
            scores = networks[-1].targets(torch.stack(quantities, 1))
            train(networks[-1], scores, torch.cat([scaled, points], 1), held_out, training)
        neighbourhood = Neighbourhood.fit(scaled, _hold_out(groups, 0.5))
    history = {
        "epochs": max(run["epochs"] for run in runs),
        "validation_loss": sum(run["validation_loss"] for run in runs) / len(runs),
        "converged": all(run["converged"] for run in runs),
        "seed": int(seed),
        "simulations": len(x),
        "held_out": int(held_out.sum()),
    }
    parts = (networks, scaling, used, coordinates, neighbourhood, seen.unique())
    return Posterior(
        prior, training, tuple(derived or ()), *parts, history, dict(trained_for or {})
    )


def _require_simulations(prior: Prior, theta: Tensor, x: Tensor) -> None:
    if theta.ndim != 2 or x.ndim != 2 or len(theta) != len(x):
        raise InputError(
            f"theta has shape {tuple(theta.shape)} and x {tuple(x.shape)}; "
            "give (simulations, parameters) and (simulations, entries)"
        )
    if len(x) < FEWEST_SIMULATIONS:
        raise InputError(f"{len(x)} simulations are too few; give {FEWEST_SIMULATIONS} or more")
    if outside := int((~prior.contains(theta)).sum()):
        raise InputError(
            f"{outside} rows of theta lie outside the prior; its columns must be "
            f"{', '.join(prior.names)}, in that order"
        )


def _warn_of_pitfalls(prior: Prior, theta: Tensor, x: Tensor, training: Training) -> None:
    if mismatch := prior.mismatch(theta):
        warnings.warn(f"{mismatch}, so the posterior is not that of this prior", stacklevel=3)
    if training.method in LIKELIHOODS:
        shares = (x == x.mode(0).values).double().mean(0)
        if len(piled := ((shares > max(PILED, 5 / len(x))) & (shares < 1)).nonzero()):
            warnings.warn(
                f"entry {int(piled[0])} has one exact value in {float(shares[piled[0]]):.0%} of "
                "the simulations, which a likelihood's density fits badly; use 'npe' or 'nre'",
                stacklevel=3,
            )


def _used(scaled: Tensor, training: Training) -> Tensor:
    """An entry that is constant, or that repeats earlier ones, has no density of its own."""
    used = torch.ones(scaled.shape[1], dtype=torch.bool)
    if training.method not in LIKELIHOODS:
        return used
    used = scaled.any(0)
    training.require_entries(int(used.sum()))
    if len(scaled) > 2 * used.sum():
        centred = (scaled - scaled.mean(0))[:, used].double()
        new = torch.linalg.qr(centred, mode="r").R.diagonal().abs() / centred.norm(dim=0)
        used[used.clone()] = new > JITTER / 10
    return used


def _column(values: Any, name: str, rows: int) -> Tensor:
    column = torch.as_tensor(values).cpu()
    if column.shape != (rows,):
        raise InputError(f"{name} has shape {tuple(column.shape)}; give one value for each row")
    return column


def _groups(seen: Tensor, rows: int, training: Training) -> Tensor:
    """Rows of one group are never split between training and validation."""
    if training.mean != "realisation":
        return seen if len(seen) else torch.arange(rows)
    if len(seen.unique()) != 1:
        raise InputError(
            "mean = 'realisation' needs simulations of one sky, and their sky_seeds; make them "
            "with simulate(..., one_sky=True)"
        )
    return torch.arange(rows)


def _quantities(derived: Mapping[str, Any], prior: Prior, rows: int) -> list[Tensor]:
    if not isinstance(derived, Mapping):
        raise InputError("give derived quantities by name, as a dict of arrays")
    for name in derived.keys() & set(prior.names):
        raise InputError(f"'{name}' is both a parameter and a derived quantity; rename one")
    return [_column(as_tensor(one, name).double(), name, rows) for name, one in derived.items()]


def _fiducial(fiducial: Any, training: Training, entries: int) -> Tensor | None:
    if (fiducial is None) == (training.method == "classical"):
        raise InputError(
            "method 'classical', and no other, needs `fiducial`: the summaries of many skies at "
            "one θ, such as those of simulate(..., role='fiducial', at=θ)"
        )
    if fiducial is None:
        return None
    fiducial = as_tensor(fiducial, "fiducial").cpu()
    if fiducial.shape[1:] != (entries,):
        raise InputError(f"fiducial has shape {tuple(fiducial.shape)}; give (skies, {entries})")
    return fiducial


@contextmanager
def _one_thread() -> Iterator[None]:
    """These networks are too small to gain from threads, which would only change the rounding."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _hold_out(groups: Tensor, fraction: float) -> Tensor:
    distinct, group_of_row = groups.unique(return_inverse=True)
    if len(distinct) < 2:
        raise InputError("every simulation has one seed, so none can be held out; use more seeds")
    count = min(max(1, round(fraction * len(distinct))), len(distinct) - 1)
    return (torch.randperm(len(distinct)) < count)[group_of_row]
