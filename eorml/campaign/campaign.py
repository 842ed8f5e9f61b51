"""Reading a campaign."""

from __future__ import annotations

import operator
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eorml.campaign import columns, store
from eorml.campaign.columns import Columns
from eorml.campaign.migration import migrated
from eorml.campaign.observed import GridAndFilters
from eorml.cube import Cube
from eorml.observables import Observable
from eorml.plumbing import files
from eorml.plumbing.errors import InputError, StorageError
from eorml.plumbing.identity import differences
from eorml.prior import Prior

RUN_FILE = "run.json"
HISTORY = ("neutral_history", "redshifts")
IN_MEMORY_BYTES = 2**30
NOT_A_CONE = "bands of redshift need light cones; leave out the edges"


@dataclass(frozen=True)
class Failure:
    """A simulation that gave no sky. It is kept as data, and never redrawn."""

    index: int
    parameters: dict[str, float]
    seed: int
    cause: str


class Campaign:
    """The simulations that succeeded, in order; `failures` holds the others.

    Row i of `parameters`, `seeds` and `summaries` belongs to the sky `campaign[i]`. Skies stay on
    the disk until they are asked for.
    """

    def __init__(self, folder: Path) -> None:
        manifest = files.read_json(folder / store.MANIFEST, "campaign")
        self.folder = folder
        self.names: tuple[str, ...] = tuple(manifest["settings"]["names"])
        """The names of the parameters."""
        self.size: int = manifest["size"]
        """How many simulations were asked for."""
        listed = store.without_overlaps(store.list_shards(folder))
        self._shards = [shard for shard in listed if shard.start < self.size]
        self.settings: dict[str, Any] = migrated(manifest, self._shards)
        """Everything that the results depend on."""

        spans = (np.arange(shard.start, min(shard.stop, self.size)) for shard in self._shards)
        index = np.concatenate([np.arange(0), *spans])
        stored = self._whole(
            index, "parameters", "seed", "noise_seed", "mean_neutral_fraction", "failure"
        )
        good = stored["failure"] == b""
        theta = stored["parameters"].reshape(-1, len(self.names))
        self.indices = torch.from_numpy(index[good])
        """Each simulation's number, counting failures too."""
        self.parameters = torch.from_numpy(theta[good])
        """(simulations, parameters), in the order of `names`."""
        self.seeds = torch.from_numpy(stored["seed"][good].astype(np.int64))
        """Of the initial conditions. Split training from validation by these."""
        self.noise_seeds = torch.from_numpy(stored["noise_seed"][good].astype(np.int64))
        self.mean_neutral_fraction = torch.from_numpy(stored["mean_neutral_fraction"][good])
        """NaN where the simulator gives no neutral fraction."""
        self.failures = [
            Failure(
                int(index[row]),
                dict(zip(self.names, theta[row].tolist(), strict=True)),
                int(stored["seed"][row]),
                stored["failure"][row].decode(errors="replace"),
            )
            for row in np.flatnonzero(~good)
        ]
        """Each has an `index`, `parameters`, a `seed` and a `cause`."""

    @classmethod
    def open(cls, path: str | Path, *, partial: bool = False) -> Campaign:
        """Open a campaign's folder, or a run's folder for its training campaign.

        An unfinished campaign over-represents quick simulations, so it opens only if `partial`.
        """
        folder = Path(path)
        if (folder / RUN_FILE).exists():
            folder /= files.read_json(folder / RUN_FILE, "run")["campaigns"]["training"]
        if not (folder / store.MANIFEST).exists():
            raise InputError(f"{folder} holds no campaign; give the folder of a run or a campaign")
        campaign = cls(folder)
        if campaign.missing and not partial:
            raise InputError(
                f"{folder} lacks {campaign.missing} of its {campaign.size} simulations; run it "
                "again to finish it, or open it with partial=True"
            )
        return campaign

    @property
    def missing(self) -> int:
        return self.size - len(self) - len(self.failures)

    def causes(self) -> Counter[str]:
        """How many simulations failed for each cause."""
        return Counter(failure.cause for failure in self.failures)

    @cached_property
    def summaries(self) -> Tensor:
        """(simulations, entries), for a campaign that stores summaries."""
        if "summary" not in self.settings:
            raise InputError(f"{self.folder} holds skies; apply a summary to campaign[i]")
        table, filled = np.empty((0, 0), np.float32), 0
        for block in self._read(self.indices.numpy(), lambda name: name == "summary"):
            count, length = block["summary"].shape
            if not filled:
                table = _table(len(self), length)
            if length != table.shape[1]:
                lengths = sorted([length, table.shape[1]])
                raise InputError(f"the summary's length varies, {lengths}; it needs one length")
            table[filled : filled + count] = block["summary"]
            filled += count
        return torch.from_numpy(table)

    @cached_property
    def prior(self) -> Prior:
        """The prior that θ was drawn from."""
        if self.settings["at"] is not None:
            raise InputError(
                f"the θ of {self.folder} were chosen, not drawn from a prior; simulate without `at`"
            )
        return Prior(**self.settings["prior"])

    @cached_property
    def parts(self) -> list[int]:
        """The length of each summary that a `Concatenate` joined."""
        return self._whole(self.indices[:1].numpy(), "parts")["parts"][0].tolist()

    @cached_property
    def observed(self) -> GridAndFilters:
        """The grid and filters of the cubes that were summarised."""
        grids = self._whole(self.indices.numpy(), "grid")["grid"]
        return GridAndFilters.of(grids, self.settings["steps"].values())

    @cached_property
    def observables(self) -> dict[str, Observable]:
        """Those that every simulation has on the same axes, by name, with a row for each."""
        blocks = list(self._read(self.indices.numpy(), lambda name: columns.OBSERVABLE in name))
        shared = [name for name in (blocks or [{}])[0] if all(name in one for one in blocks)]
        return columns.to_observables(
            {name: np.concatenate([block[name] for block in blocks]) for name in shared}
        )

    def neutral_fractions(self, redshift_edges: Sequence[float] = ()) -> dict[str, Tensor]:
        """Each sky's true mean neutral fraction, by name, to pass to `fit_posterior` as `derived`.

        Without `redshift_edges` it is that of the whole sky, and with them of each band between.
        """
        if self.mean_neutral_fraction.isnan().any():
            raise InputError(f"the simulator of {self.folder} gave no neutral fraction")
        if not len(redshift_edges):
            return {"neutral_fraction": self.mean_neutral_fraction}
        bands, means = list(pairwise(redshift_edges)), []
        for block in self._read(self.indices.numpy(), lambda name: name in HISTORY):
            if "neutral_history" not in block:
                raise InputError(NOT_A_CONE)
            inside = bands_of(block["redshifts"], redshift_edges)
            means.append((inside * block["neutral_history"].astype(float)).sum(-1) / inside.sum(-1))
        by_band = torch.from_numpy(np.concatenate(means, 1))
        return {
            f"neutral_fraction_z{low:g}_{high:g}": column
            for (low, high), column in zip(bands, by_band, strict=True)
        }

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, position: int) -> Cube:
        """A clean sky."""
        (cube,) = self._skies(np.array([self.indices[operator.index(position)]]))
        return cube

    def __iter__(self) -> Iterator[Cube]:
        return self._skies(self.indices.numpy())

    def batches(self, size: int) -> Iterator[tuple[Tensor, Cube]]:
        """Stream (θ, skies) in batches, so that a campaign larger than memory can be used."""
        for start in range(0, len(self), size):
            cubes = list(self._skies(self.indices[start : start + size].numpy()))
            yield self.parameters[start : start + size], Cube.stack(cubes)

    def __repr__(self) -> str:
        return f"Campaign('{self.folder}', {len(self)} simulations, {len(self.failures)} failed)"

    def _skies(self, indices: np.ndarray) -> Iterator[Cube]:
        if "summary" in self.settings:
            raise InputError(f"{self.folder} keeps only summaries; read campaign.summaries")
        for block in self._read(indices, columns.is_of_sky):
            for row in range(len(block["seed"])):
                yield columns.to_sky(block, row)

    def _read(self, indices: np.ndarray, wanted: Callable[[str], bool]) -> Iterator[Columns]:
        """The wanted columns and `seed`, for these rising indices, a few megabytes at a time."""
        while len(indices):
            shard = self._shards[bisect_right(self._shards, indices[0], key=lambda s: s.start) - 1]
            rows = indices[: indices.searchsorted(shard.stop)] - shard.start
            try:
                with shard.open() as file:
                    found = {name: file[name] for name in file if wanted(name) or name == "seed"}
                    widest = max(column.nbytes for column in found.values())
                    step = max(1, store.COPY_BYTES * len(shard) // widest)
                    for start in range(0, len(rows), step):
                        some = rows[start : start + step]
                        span, picks = slice(some[0], some[-1] + 1), some - some[0]
                        yield {name: column[span][picks] for name, column in found.items()}
                        indices = indices[len(some) :]
            except StorageError:
                if not self._follow_merges(indices[0]):
                    raise

    def _follow_merges(self, index: int) -> bool:
        """A live run replaces files by larger ones. Returns whether a new file has this index."""
        shards = store.without_overlaps(store.list_shards(self.folder))
        holder = next((shard for shard in shards if shard.start <= index < shard.stop), None)
        if holder is None or holder in self._shards:
            return False
        manifest = files.read_json(self.folder / store.MANIFEST, "campaign")
        if any(differences(self.settings, manifest["settings"])):
            raise InputError(f"{self.folder} has been made again since it was opened; reopen it")
        kept = [one for one in self._shards if not holder.start <= one.start < holder.stop]
        self._shards = sorted([*kept, holder])
        return True

    def _whole(self, indices: np.ndarray, *names: str) -> Columns:
        """Columns that every file has, with text no wider than it needs."""
        pieces: dict[str, list[np.ndarray]] = {name: [] for name in names}
        for block in self._read(indices, lambda name: name in names):
            for name in names:
                text = block[name].dtype.kind == "S"
                pieces[name].append(np.array(block[name].tolist()) if text else block[name])
        return {name: np.concatenate(parts or [np.zeros(0)]) for name, parts in pieces.items()}


def bands_of(z: np.ndarray, edges: Sequence[float]) -> np.ndarray:
    """(bands, skies, slices): which of the (skies, slices) redshifts lie between which edges."""
    if z[0, 0] == z[0, -1]:
        raise InputError(NOT_A_CONE)
    above = z >= np.array(edges)[:, None, None] - 1e-9
    inside = above[:-1] & ~above[1:]
    beyond = (2 * z[:, 0] - z[:, 1] > edges[0]) | (2 * z[:, -1] - z[:, -2] < edges[-1])
    if beyond.any() or not len(inside) or not inside.any(-1).all():
        raise InputError(
            f"the edges {list(edges)} must rise, a slice or more apart, within the light cones' "
            f"z = {z[0, 0]:.3f} to {z[0, -1]:.3f}"
        )
    return inside


def _table(rows: int, entries: int) -> np.ndarray:
    """Space for summaries; in a temporary file if they are as large as maps can be."""
    if 4 * rows * entries < IN_MEMORY_BYTES:
        return np.empty((rows, entries), np.float32)
    with TemporaryFile() as file:
        return np.memmap(file, np.float32, "w+", shape=(rows, entries))
