"""Reading a campaign."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eorml import cosmology
from eorml.campaign import store
from eorml.campaign.observed import GridAndFilters
from eorml.cube import Cube
from eorml.geometry import Geometry
from eorml.plumbing import files
from eorml.plumbing.errors import InputError, StorageError

RUN_FILE = "run.json"
SKY_COLUMNS = ("brightness_mk", "neutral_fraction", "cell_mpc", "redshifts", "cosmology")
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
        """Of the parameters."""
        self.settings: dict[str, Any] = manifest["settings"]
        """Everything that the results depend on."""
        self.size: int = manifest["size"]
        """How many simulations were asked for."""
        listed = store.without_overlaps(store.list_shards(folder))
        self._shards = [shard for shard in listed if shard.start < self.size]
        self._starts = np.array([shard.start for shard in self._shards])

        columns = self._columns(
            "parameters", "seed", "noise_seed", "mean_neutral_fraction", "failure"
        )
        index = np.concatenate([np.arange(0), *(np.arange(s.start, s.stop) for s in self._shards)])
        wanted, failed = index < self.size, columns["failure"] != b""
        good = wanted & ~failed
        theta = columns["parameters"].reshape(-1, len(self.names))
        self.indices = torch.from_numpy(index[good])
        """Each simulation's number, counting failures too."""
        self.parameters = torch.from_numpy(theta[good])
        """(simulations, parameters), in the order of `names`."""
        self.seeds = torch.from_numpy(columns["seed"][good].astype(np.int64))
        """Of the initial conditions. Split training from validation by these."""
        self.noise_seeds = torch.from_numpy(columns["noise_seed"][good].astype(np.int64))
        self.mean_neutral_fraction = torch.from_numpy(columns["mean_neutral_fraction"][good])
        """NaN where the simulator gives no neutral fraction."""
        self.failures = [
            Failure(
                int(index[row]),
                dict(zip(self.names, theta[row].tolist(), strict=True)),
                int(columns["seed"][row]),
                columns["failure"][row].decode(errors="replace"),
            )
            for row in np.flatnonzero(wanted & failed)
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
        while True:
            listing = store.list_shards(folder)
            try:
                campaign = cls(folder)
                break
            except StorageError:
                # A live run may have merged files since they were listed.
                if store.list_shards(folder) == listing:
                    raise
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
        for count, block in self._read(self.indices.numpy(), ("summary",)):
            if not filled:
                table = _table(len(self), block["summary"].shape[1])
            if (length := block["summary"].shape[1]) != table.shape[1]:
                lengths = sorted([length, table.shape[1]])
                raise InputError(f"the summary's length varies, {lengths}; it needs one length")
            table[filled : filled + count] = block["summary"]
            filled += count
        return torch.from_numpy(table)

    @cached_property
    def parts(self) -> list[int]:
        """The length of each summary that a `Concatenate` joined."""
        ((_, block),) = self._read(self.indices[:1].numpy(), ("parts",))
        return block["parts"][0].tolist()

    @cached_property
    def observed(self) -> GridAndFilters:
        """The grid and filters of the cubes that were summarised."""
        grids = np.concatenate([b["grid"] for _, b in self._read(self.indices.numpy(), ("grid",))])
        return GridAndFilters.of(grids, self.settings["steps"].values())

    def neutral_fractions(self, redshift_edges: Sequence[float] = ()) -> dict[str, Tensor]:
        """Each sky's true mean neutral fraction, by name, to pass to `fit_posterior` as `derived`.

        Without `redshift_edges` it is that of the whole sky, and with them of each band between.
        """
        if self.mean_neutral_fraction.isnan().any():
            raise InputError(f"the simulator of {self.folder} gave no neutral fraction")
        if not len(redshift_edges):
            return {"neutral_fraction": self.mean_neutral_fraction}
        bands, means = list(pairwise(redshift_edges)), []
        for _, block in self._read(self.indices.numpy(), ("seed", "neutral_history", "redshifts")):
            if "neutral_history" not in block:
                raise InputError(NOT_A_CONE)
            inside = bands_of(block["redshifts"], redshift_edges)
            means.append((inside * block["neutral_history"].astype(float)).sum(-1) / inside.sum(-1))
        columns = torch.from_numpy(np.concatenate(means, 1))
        return {
            f"neutral_fraction_z{low:g}_{high:g}": column
            for (low, high), column in zip(bands, columns, strict=True)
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
        for count, block in self._read(indices, SKY_COLUMNS):
            for row in range(count):
                yield stored_sky(block, row)

    def _read(
        self, indices: np.ndarray, names: tuple[str, ...]
    ) -> Iterator[tuple[int, dict[str, np.ndarray]]]:
        """Blocks of the rows with these rising indices, a few megabytes at a time."""
        owners = self._starts.searchsorted(indices, side="right") - 1
        for owner in np.unique(owners):
            shard = self._shards[owner]
            rows = indices[owners == owner] - shard.start
            with shard.open() as file:
                columns = {name: file[name] for name in names if name in file}
                widest = max(column.nbytes for column in columns.values())
                step = max(1, store.COPY_BYTES * len(shard) // widest)
                for start in range(0, len(rows), step):
                    some = rows[start : start + step]
                    span, picks = slice(some[0], some[-1] + 1), some - some[0]
                    yield len(some), {name: data[span][picks] for name, data in columns.items()}

    def _columns(self, *names: str) -> dict[str, np.ndarray]:
        pieces: dict[str, list[np.ndarray]] = {name: [] for name in names}
        for shard in self._shards:
            with shard.open() as file:
                for name in names:
                    pieces[name].append(_compact(file[name]))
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


def _compact(column: Any) -> np.ndarray:
    """A whole column, with text no wider than it needs."""
    if column.dtype.kind != "S":
        return column[...]
    return np.array([text for chunk in column.iter_chunks() for text in column[chunk].tolist()])


def sky_row(cube: Cube) -> dict[str, Any]:
    """The columns that store one clean sky."""
    if cube.filters:
        raise InputError("a campaign stores clean skies; give the telescope and wedge as steps")
    row = {
        "brightness_mk": cube.brightness_mk.detach().float().cpu().numpy(),
        "cell_mpc": cube.cell_mpc,
        "redshifts": cube.redshifts,
        "cosmology": cosmology.to_json(cube.cosmology),
    }
    if cube.neutral_fraction is not None:
        row["neutral_fraction"] = cube.neutral_fraction.detach().float().cpu().numpy()
    return row


def stored_sky(columns: Any, row: int) -> Cube:
    """The inverse of `sky_row`."""
    brightness = torch.from_numpy(columns["brightness_mk"][row])
    x, y, slices = brightness.shape
    geometry = Geometry(
        (x, y, slices),
        float(columns["cell_mpc"][row]),
        tuple(columns["redshifts"][row].tolist()),
        cosmology.from_json(columns["cosmology"][row].decode()),
    )
    known = "neutral_fraction" in columns
    return Cube.on(
        geometry, brightness, torch.from_numpy(columns["neutral_fraction"][row]) if known else None
    )
