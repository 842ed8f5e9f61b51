"""Campaigns at and around chosen points, with one bank of seeds for all of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from eorml.campaign.campaign import Campaign
from eorml.campaign.design import Role
from eorml.campaign.differences import Differences, Picked
from eorml.campaign.run import simulate
from eorml.campaign.workers import Workers
from eorml.cube import Cube
from eorml.plumbing.errors import InputError, unknown
from eorml.plumbing.identity import fingerprint
from eorml.prior import Prior, rows_of
from eorml.summaries.combined import Concatenate

Summaries = Callable[[Cube], Any] | Mapping[str, Callable[[Cube], Any]]
BATCH = 16


@dataclass(frozen=True)
class Stencil:
    points: Tensor
    """(points, parameters)"""
    steps: Tensor
    summaries: dict[str, Any]
    fiducial: Campaign
    derivative: Campaign

    def varied(self, fixed: Sequence[str] = ()) -> list[int]:
        """The columns of the parameters that are not `fixed`."""
        names, fixed = self.fiducial.names, [fixed] if isinstance(fixed, str) else fixed
        for name in set(fixed) - set(names):
            raise unknown("parameter", name, names)
        if set(fixed) == set(names):
            raise InputError("every parameter is fixed; leave one to vary")
        return [column for column, name in enumerate(names) if name not in fixed]

    def of(self, *names: str, point: int = 0, fixed: Sequence[str] = ()) -> Differences:
        """The named summaries end to end, or all of them, at one of the points.

        Parameters in `fixed` count as known. A seed with a failed simulation at this point is left
        out of this point alone.
        """
        columns = torch.arange(sum(self.fiducial.parts)).split(self.fiducial.parts)
        by_name, names = (
            dict(zip(self.summaries, columns, strict=True)),
            names or (*self.summaries,),
        )
        for name in set(map(str, names)) - by_name.keys():
            raise unknown("summary", name, by_name)
        wanted, (count, size) = torch.cat([by_name[name] for name in names]), self.points.shape
        skies = _rows(self.fiducial).view(-1, count)[:, point]
        pairs = _rows(self.derivative).view(-1, count, 2, size)[:, point]
        varied = self.varied(fixed)
        plus, minus = pairs[(pairs >= 0).all(2).all(1)].permute(1, 2, 0)[:, varied]
        chosen = [self.summaries[name] for name in names]
        return Differences(
            Picked(self.fiducial.summaries, skies[skies >= 0], wanted),
            Picked(self.derivative.summaries, plus, wanted),
            Picked(self.derivative.summaries, minus, wanted),
            self.steps[varied],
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
    steps: Mapping[str, float],
    skies: int,
    pairs: int,
    seed: int,
    for_training: bool = False,
    workers: int | Workers | None = None,
    **settings: Any,
) -> Stencil:
    """Simulate what a Fisher matrix needs. The same call resumes or extends it, also under MPI.

    Args:
        summary: one, or a dict of several; each sky serves them all.
        at: θ, by name. Arrays give several points, which all use the same seeds.
        steps: half of each parameter's central difference.
        skies: at each point, for the covariance.
        pairs: at θ ± step, for each parameter. They share sky and noise, but not with `skies`.
        for_training: takes skies that no other campaign of this `seed` has, for a compressor.
        settings: `progress`, `time_limit_s` and `max_failed_fraction`, as for `simulate`.
    """
    if set(steps) != set(at) or not all(step > 0 for step in steps.values()):
        raise InputError(f"steps must give a positive step for each of {', '.join(at)}")
    named = dict(summary) if isinstance(summary, Mapping) else {"summary": summary}
    points = torch.tensor([list(row.values()) for row in rows_of(at)[0]], dtype=torch.float64)
    sizes = torch.tensor([steps[name] for name in at], dtype=torch.float64)
    around = (points[:, None] + torch.cat([sizes.diag(), -sizes.diag()])).flatten(0, 1)
    # Other steps reuse the fiducial skies.
    derivative = f"derivative-{fingerprint(sizes.tolist())}"
    plans = {
        "derivative": (Path(folder, derivative), around, pairs),
        "fiducial": (Path(folder, "fiducial"), points, skies),
    }
    with Workers.of(workers) as started:
        for role, (path, table, count) in plans.items() if started.is_root else ():
            margin = 1e-9 * (1 + table.abs().amax(0))
            spans = zip(
                (table.amin(0) - margin).tolist(), (table.amax(0) + margin).tolist(), strict=True
            )
            simulate(
                path,
                model,
                Prior(**dict(zip(at, spans, strict=True))),
                seed=seed,
                summary=Concatenate(*named.values()),
                role=cast(Role, "training " * for_training + role),
                at=dict(zip(at, table.T, strict=True)),
                size=count * len(table),
                per_seed=max(n for n in range(1, BATCH + 1) if len(table) % n == 0),
                workers=started,
                **settings,
            )
    opened = {role: Campaign.open(path) for role, (path, *_) in plans.items()}
    return Stencil(points, sizes, named, opened["fiducial"], opened["derivative"])
