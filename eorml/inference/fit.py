"""Fitting a posterior to simulations."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from eorml import seeds as seeding
from eorml.arrays import as_tensor, choose_device
from eorml.errors import InputError
from eorml.inference import npe
from eorml.inference.posterior import Posterior
from eorml.inference.scaling import Scaling
from eorml.inference.settings import FEWEST_SIMULATIONS, Training
from eorml.prior import Prior


def fit_posterior(
    prior: Prior,
    theta: Any,
    x: Any,
    *,
    seed: int,
    sky_seeds: Any = None,
    trained_for: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Posterior:
    """Learn p(θ | x) from simulations whose θ were drawn from `prior`.

    Args:
        theta: (simulations, parameters), in the order of `prior.names`.
        x: (simulations, entries) summaries, in any units.
        sky_seeds: each row's initial-conditions seed. Give them whenever rows share a sky:
            validation then holds out whole seeds, and the posterior remembers what it has seen.
        trained_for: JSON values that describe how x was made, to be stored with the posterior.
        settings: `method`, and the other fields of `Training`.
    """
    training = Training(**settings)
    theta, x = as_tensor(theta, "theta").cpu(), as_tensor(x, "x").cpu()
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
    groups = torch.arange(len(x)) if sky_seeds is None else torch.as_tensor(sky_seeds).long().cpu()
    if groups.shape != (len(x),):
        raise InputError(f"sky_seeds has shape {tuple(groups.shape)}; give one for each row")
    with seeding.seeded(seeding.derive(seed, 0, "fit")), warnings.catch_warnings(), _one_thread():
        # sbi advises on its own z-scoring, which `Scaling` replaces.
        warnings.filterwarnings("ignore", module="sbi")
        held_out = _hold_out(groups, training.validation_fraction)
        scaling = Scaling.fit(x[~held_out])
        unbounded = prior.to_unbounded(theta).float()
        network, history = npe.train(
            training, unbounded, scaling(x), held_out, choose_device(training.device)
        )
    history |= {"seed": int(seed), "simulations": len(x), "held_out": int(held_out.sum())}
    seen = groups[:0] if sky_seeds is None else groups.unique()
    return Posterior(prior, training, network, scaling, seen, history, dict(trained_for or {}))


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
