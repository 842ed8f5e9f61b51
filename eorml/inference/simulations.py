"""The simulations that a posterior is fitted to or scored on, from a campaign or from arrays."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from eorml.campaign.campaign import Campaign
from eorml.inference.derived import Quantities, columns_of
from eorml.observables import Observable
from eorml.plumbing.arrays import as_tensor
from eorml.plumbing.errors import InputError
from eorml.plumbing.identity import differences
from eorml.prior import Prior

MODEL = ("names", "sky", "steps", "summary")
"""The settings of a campaign that decide what x means."""


@dataclass(frozen=True)
class Simulations:
    """Each field has a row for each simulation, on the CPU."""

    theta: Tensor
    x: Tensor
    seeds: Tensor | None
    derived: dict[str, Tensor]

    @classmethod
    def of(
        cls,
        theta: Campaign | ArrayLike,
        x: ArrayLike | None,
        sky_seeds: ArrayLike | None,
        derived: Quantities | None,
    ) -> Simulations:
        observables: Mapping[str, Observable] = {}
        if isinstance(theta, Campaign):
            if x is not None or sky_seeds is not None:
                raise InputError("a campaign holds its own x and sky_seeds; leave them out")
            campaign = theta
            observables = campaign.observables if derived else {}
            theta, x, sky_seeds = campaign.parameters, campaign.summaries, campaign.seeds
        elif x is None:
            raise InputError("give a Campaign, or the arrays theta and x")
        theta, x = as_tensor(theta, "theta").detach().cpu(), as_tensor(x, "x").detach().cpu()
        if theta.ndim != 2 or x.ndim < 2 or len(theta) != len(x):
            raise InputError(
                f"theta has shape {tuple(theta.shape)} and x {tuple(x.shape)}; "
                "give (simulations, parameters) and (simulations, entries)"
            )
        seeds = None if sky_seeds is None else torch.as_tensor(sky_seeds).long().cpu()
        if seeds is not None and seeds.shape != (len(x),):
            raise InputError(f"sky_seeds has shape {tuple(seeds.shape)}; give one for each row")
        columns = columns_of({} if derived is None else derived, len(x), observables)
        return cls(theta.double(), x, seeds, columns)

    def without(self, rows: Tensor) -> Simulations:
        """All but the rows that are marked."""
        if not rows.any():
            return self
        seeds = None if self.seeds is None else self.seeds[~rows]
        derived = {name: column[~rows] for name, column in self.derived.items()}
        return Simulations(self.theta[~rows], self.x[~rows], seeds, derived)


def require_made_like(campaign: Campaign, trained_for: Mapping[str, Any]) -> None:
    """Refuse a campaign of another simulator, telescope or summary, if the first is known."""
    if set(MODEL) <= trained_for.keys():
        _require(campaign, {key: trained_for[key] for key in MODEL}, "the training simulations")


def require_drawn_from(campaign: Campaign, prior: Prior) -> None:
    """Refuse a campaign whose θ are fixed, or are from another prior."""
    drawn = {"names": list(prior.names), "prior": prior.describe(), "at": None}
    _require(campaign, drawn, "draws from the posterior's prior")


def _require(campaign: Campaign, wanted: dict[str, Any], what: str) -> None:
    found = {key: campaign.settings.get(key) for key in wanted}
    if changed := [line[:200] for line in differences(wanted, found)][:6]:
        raise InputError(
            f"{campaign.folder} was made with other settings than {what}:\n"
            + "\n".join(changed)
            + "\nUse the same settings, or pass its arrays if the difference is on purpose"
        )
