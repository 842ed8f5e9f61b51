"""Campaigns at and around chosen points, with one bank of seeds for all of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict, Unpack

import torch
from torch import Tensor

from eorml.campaign.campaign import Campaign
from eorml.campaign.design import Points, Role
from eorml.campaign.differences import Differences, Picked
from eorml.campaign.dispatch import CampaignSettings
from eorml.campaign.run import fill
from eorml.campaign.steps import Layout, lay_out
from eorml.campaign.workers import Workers
from eorml.cube import Cube
from eorml.forward import ForwardModel
from eorml.plumbing import seeds
from eorml.plumbing.errors import InputError, unknown
from eorml.plumbing.identity import fingerprint
from eorml.prior import Prior
from eorml.summaries.combined import Concatenate

Summaries = Callable[[Cube], Any] | Mapping[str, Callable[[Cube], Any]]
BATCH = 16
MOST_POINTS = 10_000


class Running(TypedDict, total=False):
    """As for `simulate`."""

    progress: bool
    time_limit_s: float
    max_failed_fraction: float


@dataclass(frozen=True)
class Stencil:
    points: Tensor
    """(points, parameters)"""
    steps: Tensor
    """(points, parameters), in the units of θ."""
    summaries: dict[str, Any]
    fiducial: Campaign
    derivative: Campaign
    pairs: int
    """How many seeds of `derivative` are used."""

    def varied(self, fixed: Sequence[str] = ()) -> list[int]:
        """The columns of the parameters that are not `fixed`."""
        names, fixed = self.fiducial.names, [fixed] if isinstance(fixed, str) else fixed
        if strangers := set(fixed) - set(names):
            raise unknown("parameter", strangers.pop(), names)
        if set(fixed) == set(names):
            raise InputError("every parameter is fixed; leave one to vary")
        return [column for column, name in enumerate(names) if name not in fixed]

    def of(self, *names: str, point: int = 0, fixed: Sequence[str] = ()) -> Differences:
        """The named summaries end to end, or all of them, at one of the points.

        Parameters in `fixed` count as known. A seed with a failed simulation at this point is left
        out of this point alone.
        """
        names = names or tuple(self.summaries)
        if strangers := set(map(str, names)) - self.summaries.keys():
            raise unknown("summary", strangers.pop(), self.summaries)
        columns = torch.arange(sum(self.fiducial.parts)).split(self.fiducial.parts)
        by_name = dict(zip(self.summaries, columns, strict=True))
        wanted, (count, size) = torch.cat([by_name[name] for name in names]), self.points.shape
        skies = _rows(self.fiducial).view(-1, count)[:, point]
        skies = skies[skies >= 0]
        pairs = _rows(self.derivative).view(-1, count, 2, size)[: self.pairs, point]
        varied = self.varied(fixed)
        plus, minus = pairs[(pairs >= 0).all(2).all(1)].permute(1, 2, 0)[:, varied]
        chosen = [self.summaries[name] for name in names]
        return Differences(
            Picked(self.fiducial.summaries, skies, wanted),
            Picked(self.derivative.summaries, plus, wanted),
            Picked(self.derivative.summaries, minus, wanted),
            self.steps[point, varied],
            tuple(self.fiducial.names[column] for column in varied),
            Concatenate(*chosen) if len(chosen) > 1 else chosen[0],
            torch.cat([self.fiducial.seeds[skies], self.derivative.seeds[plus[0]]]).unique(),
            self.fiducial.observed,
        )


def _rows(campaign: Campaign) -> Tensor:
    """Each simulation's row among the successes, or −1."""
    return torch.full((campaign.size,), -1).index_copy_(
        0, campaign.indices, torch.arange(len(campaign))
    )


def simulate_differences(
    folder: str | Path,
    model: Callable[..., Cube],
    summary: Summaries,
    *,
    at: Mapping[str, Any],
    steps: Mapping[str, float] | None = None,
    prior: Prior | None = None,
    skies: int,
    pairs: int,
    seed: int,
    for_training: bool = False,
    workers: int | Workers | None = None,
    **settings: Unpack[Running],
) -> Stencil:
    """Simulate what a Fisher matrix needs. The same call resumes or extends it, also under MPI.

    Args:
        summary: one, or a dict of several; each sky serves them all.
        at: θ, by name. Arrays give several points, which all use the same seeds.
        steps: half of each parameter's central difference.
        prior: keeps the steps inside its support, and sets those that `steps` leaves out.
        skies: at each point, for the covariance.
        pairs: at θ ± step, for each parameter. They share sky and noise, but not with `skies`.
        for_training: takes skies that no other campaign of this `seed` has, for a compressor.
        settings: `progress`, `time_limit_s` and `max_failed_fraction`, as for `simulate`.
    """
    layout = lay_out(at, steps or {}, prior)
    if prior:
        ForwardModel.of(model).sky.check(prior)
    with Workers.of(workers) as started:
        bank = Bank(Path(folder), model, summary, skies, seed, started, settings, for_training)
        return bank.simulate(layout, pairs)


@dataclass(frozen=True)
class Bank:
    """One bank of seeds, which may be simulated with several layouts about the same points."""

    folder: Path
    model: Callable[..., Cube]
    summary: Summaries
    skies: int
    seed: int
    workers: Workers
    settings: Running
    for_training: bool = False

    @property
    def summaries(self) -> dict[str, Any]:
        return (
            dict(self.summary) if isinstance(self.summary, Mapping) else {"summary": self.summary}
        )

    def simulate(self, layout: Layout, pairs: int) -> Stencil:
        """MPI ranks other than the root get here after it has finished, and only read."""
        if len(layout.points) > MOST_POINTS:
            raise InputError(
                f"`at` has {len(layout.points):,} points; give {MOST_POINTS:,} at most"
            )
        # The folder is named after the steps, so that other steps reuse the fiducial skies.
        steps = layout.steps[0]
        plain = torch.equal(layout.plus, layout.points + steps)
        name = f"derivative-{fingerprint((steps if plain else layout.around).tolist())}"
        roles: tuple[Role, Role] = ("derivative", "fiducial")
        if self.for_training:
            roles = ("training derivative", "training fiducial")
        derivative = self._campaign(name, roles[0], layout.names, layout.around, pairs)
        fiducial = self._campaign("fiducial", roles[1], layout.names, layout.points, self.skies)
        return Stencil(layout.points, layout.steps, self.summaries, fiducial, derivative, pairs)

    def _campaign(
        self, name: str, role: Role, columns: tuple[str, ...], table: Tensor, count: int
    ) -> Campaign:
        per_seed = max(n for n in range(1, BATCH + 1) if len(table) % n == 0)
        limits: dict[str, Any] = dict(self.settings)
        progress = limits.pop("progress", True)
        options = CampaignSettings(size=count * len(table), per_seed=per_seed, **limits)
        rows, model = tuple(map(tuple, table.tolist())), ForwardModel.of(self.model)
        design = Points(columns, rows, seed=seeds.check(self.seed), role=role, per_seed=per_seed)
        if model.sky.size(role) is not None:
            raise InputError("a Fisher matrix needs skies at chosen θ; a library has only its own")
        if self.workers.is_root:
            summary = Concatenate(*self.summaries.values())
            fill(
                self.folder / name, model, design, options, self.workers, summary, progress=progress
            )
        return Campaign.open(self.folder / name)
