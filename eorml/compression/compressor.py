"""A learned summary: another summary, or maps, compressed to a few numbers."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

import torch
from numpy.typing import ArrayLike
from pydantic import Field
from torch import Tensor, nn

from eorml.campaign.differences import Differences, require_differences
from eorml.campaign.migration import SPECTRA
from eorml.campaign.observed import GridAndFilters
from eorml.cube import Cube
from eorml.instrument.wedge import uncorrected
from eorml.plumbing import files, seeds
from eorml.plumbing.arrays import as_tensor, slabs
from eorml.plumbing.errors import InputError
from eorml.plumbing.identity import describe, differences, fingerprint
from eorml.plumbing.record import Count, Record
from eorml.protocols import Measurement, Summary, as_summary
from eorml.summaries.combined import Concatenate
from eorml.summaries.kinds import is_described_by, rebuilt
from eorml.summaries.maps import Maps
from eorml.training.encoder import Recurrent, embedding
from eorml.training.scaling import Scaling


class Architecture(Record):
    entries: Count
    outputs: Count
    width: Annotated[int, Field(ge=1, le=2048)] | None = None
    """None makes it linear."""
    map_shape: tuple[Count, ...] | None = None
    sections: Count | None = None
    """Of a light cone, for a recurrent network."""

    def build(self) -> nn.Module:
        if self.width is None:
            return nn.Linear(self.entries, self.outputs)
        if self.sections:
            body: nn.Module = Recurrent(self.entries, self.width, self.sections, self.map_shape)
        else:
            body = embedding(self.entries, self.width, self.map_shape)
        return nn.Sequential(body, nn.Linear(self.width, self.outputs))


def map_shape(summary: Any, row_shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """That of the maps at the start of a row, if it has any."""
    first = summary.summaries[0] if isinstance(summary, Concatenate) else summary
    if isinstance(first, Maps):
        return (first.sections, *first.shape)
    return tuple(row_shape) if len(row_shape) > 2 else None


@dataclass(frozen=True, eq=False)
class Compressor(Summary):
    """Works wherever a summary does. `train_imnn`, `train_compressor` and `moped` make one."""

    network: nn.Module = field(repr=False)
    architecture: Architecture
    scaling: Scaling = field(repr=False)
    summary: Callable[[Cube], Any] | None
    """What it compresses; None if it was trained on bare arrays."""
    observed: GridAndFilters | None = field(repr=False)
    training_seeds: Tensor = field(repr=False)
    history: dict[str, Any] = field(repr=False)

    def __call__(self, cube: Cube) -> Measurement:
        if self.summary is None:
            raise InputError("this compressor knows no summary of cubes; use compress(x)")
        if not self.history.get("correct_edge", True):
            cube = uncorrected(cube)
        if self.observed:
            self.observed.require(cube.geometry)
        values = self.compress(as_summary(self.summary)(cube).values).to(cube.brightness_mk)
        return Measurement(values, {"entry": torch.arange(values.shape[-1])}, self)

    @torch.no_grad()
    def compress(self, x: ArrayLike) -> Tensor:
        """(..., outputs) from (..., entries), or from maps in their own shape."""
        x, entries, maps = as_tensor(x, "x"), self.architecture.entries, self.architecture.map_shape
        if maps and x.shape[-len(maps) :] == maps:
            x = x.flatten(-len(maps))
        if x.shape[-1:] != (entries,):
            raise InputError(
                f"x has shape {tuple(x.shape)}, but the compressor takes {entries} entries"
            )
        rows, network = x.reshape(-1, entries), self.network.to(x.device)
        parts = slabs(len(rows), entries, x.device)
        outputs = [network(self.scaling(rows[part]).to(x.device)) for part in parts]
        return torch.cat(outputs).view(*x.shape[:-1], -1)

    def applied_to(self, data: Differences) -> Differences:
        """The compressed simulations, for `fisher`. Those that it was trained on are refused."""
        require_differences(data, "data")
        self.require_unseen(data.sky_seeds)
        stored, given = (
            {"summary": describe(one.summary), "observed": one.observed and asdict(one.observed)}
            for one in (self, data)
        )
        known = {key: value for key, value in given.items() if value and stored[key]}
        changed = list(differences(stored, stored | known))
        if not SPECTRA.search(json.dumps(stored["summary"])):
            changed = [line for line in changed if ".correct_edge:" not in line]
        if changed:
            raise InputError("the compressor was trained on other data:\n" + "\n".join(changed[:6]))
        if fingerprint(describe(data.skies(slice(1)).double())) == self.history.get("first_sky"):
            raise InputError("the compressor was trained on these simulations; score it on others")
        step = math.ceil(2**22 / self.architecture.entries)
        skies, pairs = (
            [self.compress(read(slice(start, start + step))) for start in range(0, count, step)]
            for read, count in (
                (data.skies, data.fiducial.shape[0]),
                (data.pairs, data.plus.shape[1]),
            )
        )
        plus, minus = torch.cat(pairs, 2)
        return replace(data, fiducial=torch.cat(skies), plus=plus, minus=minus, summary=self)

    def require_unseen(self, sky_seeds: Any) -> None:
        seeds.require_unseen(sky_seeds, self.training_seeds, "the compressor's training")
        if self.summary is not None:
            as_summary(self.summary).require_unseen(sky_seeds)

    def describe(self) -> dict[str, Any]:
        weights = fingerprint(describe([self.network.state_dict(), vars(self.scaling)]))
        return {"type": "Compressor", "weights": weights, "summary": describe(self.summary)}

    def save(self, path: str | Path) -> None:
        """Write one HDF5 file of weights, with a JSON description."""
        description = {
            "architecture": self.architecture.model_dump(),
            "summary": describe(self.summary),
            "observed": self.observed and asdict(self.observed),
            "history": self.history,
        }
        groups = {
            "weights": self.network.state_dict(),
            "scaling": vars(self.scaling),
            "seeds": {"training": self.training_seeds},
        }
        files.save_tensors(path, "compressor", description, groups)

    @classmethod
    def load(cls, path: str | Path, summary: Callable[[Cube], Any] | None = None) -> Compressor:
        """`summary` is needed only if it includes your own function, or another network."""
        description, groups = files.load_tensors(path, "compressor")
        summary = summary or rebuilt(description["summary"])
        if not is_described_by(summary, description["summary"]):
            raise InputError(f"{path} compresses {description['summary']}; pass that as summary=")
        architecture = Architecture(**description["architecture"])
        with seeds.seeded(0):
            network = architecture.build()
        network.load_state_dict(groups["weights"])
        history, observed = description["history"], description["observed"]
        if description["revision"] == 1:  # It learned from spectra with the wedge's losses in them.
            history["correct_edge"] = False
            for step in observed["filters"] if observed else ():
                if step["type"] == "Wedge":
                    step["correct_edge"] = False
        return cls(
            network.eval(),
            architecture,
            Scaling(**groups["scaling"]),
            summary,
            observed and GridAndFilters(**observed),
            groups["seeds"]["training"],
            history,
        )
