"""What a recipe infers along with θ: neutral fractions, and a sky's named observables."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from pydantic import ConfigDict, StrictFloat
from torch import Tensor

from eorml.campaign.campaign import Campaign
from eorml.pipeline.sections import NeutralFraction
from eorml.pipeline.toml import within
from eorml.plumbing.errors import InputError
from eorml.plumbing.record import Record

NEUTRAL = r"neutral_fraction(_z[\d.]+_[\d.]+)?"


class DerivedQuantity(Record):
    """Any other key is a coordinate on one of the observable's axes, such as `redshift = 7.9`."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, StrictFloat]

    observable: str
    """Its name among the sky's observables; by default that of this table."""
    log10: bool = False
    """True infers its logarithm, whose name then starts with `log10_`."""

    def of(self, campaign: Campaign) -> Tensor:
        """Its value in each of the campaign's simulations."""
        if self.observable not in campaign.observables:
            raise InputError(
                f"these skies have no observable '{self.observable}' (they have "
                f"{', '.join(campaign.observables) or 'none'}); list it in [sky] observables"
            )
        observable, where = campaign.observables[self.observable], self.model_extra or {}
        values = observable.at(**where).double()
        if missing := [axis for axis in observable.axes if axis not in where]:
            grid = observable.axes[missing[0]]
            raise InputError(
                f"{self.observable} depends on {missing[0]}; add that key, with a value from "
                f"{grid[0]:g} to {grid[-1]:g}"
            )
        if self.log10 and (values <= 0).any():
            raise InputError(f"{self.observable} is not always positive; leave out log10")
        return values.log10() if self.log10 else values


@dataclass(frozen=True)
class DerivedSet:
    """A recipe's [neutral_fraction] and [derived] tables."""

    neutral_fraction: NeutralFraction | None
    named: dict[str, DerivedQuantity]

    @classmethod
    def read(cls, tables: Mapping[str, Any], parameters: Sequence[str]) -> Self:
        neutral: NeutralFraction | None = None
        named: dict[str, DerivedQuantity] = {}
        if "neutral_fraction" in tables:
            with within("neutral_fraction"):
                neutral = NeutralFraction(**tables["neutral_fraction"])
        for name, table in tables.get("derived", {}).items():
            with within(f"derived.{name}"):
                if not isinstance(table, dict):
                    raise InputError('write it as { observable = "...", redshift = ... }')
                quantity = DerivedQuantity(**{"observable": name, **table})
                shown = f"log10_{name.removeprefix('log10_')}" if quantity.log10 else name
                if shown in (*parameters, *named) or (neutral and re.fullmatch(NEUTRAL, shown)):
                    raise InputError(f"the name {shown} is already taken; choose another")
                named[shown] = quantity
        return cls(neutral, named)

    def of(self, campaign: Campaign) -> dict[str, Tensor]:
        """Each quantity in each of the campaign's simulations."""
        values = {}
        if self.neutral_fraction:
            with within("neutral_fraction"):
                values = campaign.neutral_fractions(self.neutral_fraction.redshift_edges or ())
        for name, quantity in self.named.items():
            with within(f"derived.{name}"):
                values[name] = quantity.of(campaign)
        return values

    def with_parameters(self, campaign: Campaign) -> Tensor:
        """(simulations, names) in the order of a posterior's samples."""
        return torch.column_stack([campaign.parameters, *self.of(campaign).values()])
