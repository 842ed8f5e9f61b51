"""The bispectrum, by the FFT estimator (Scoccimarro 2015; Watkinson et al. 2017).

The sum over closed triangles with a side in each of three shells is the mean, over space, of the
product of the three shell-filtered fields. That holds on any grid too fine for k₁ + k₂ + k₃ to
wrap round it, so small triangles use small grids, and no triangle is ever aliased.
"""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import combinations_with_replacement, groupby
from typing import Annotated, ClassVar, Literal

import torch
from torch import Tensor

from eorml import fourier
from eorml.geometry import Geometry
from eorml.instrument.wedge import edge_response
from eorml.plumbing.arrays import slabs
from eorml.plumbing.errors import InputError
from eorml.plumbing.record import Edges
from eorml.protocols import Bins
from eorml.summaries import blocks
from eorml.summaries.base import Statistic, at_most, ratio
from eorml.summaries.binning import bin_of, empty_bins
from eorml.summaries.blocks import Triple

MOST_TRIPLES = 20_000

SHAPES = {
    "equilateral": lambda a, b, c: a == c,
    "isosceles": lambda a, b, c: b in (a, c),
    "squeezed": lambda a, b, c: a == 0 < b == c,
    "all": lambda a, b, c: True,
}


class Bispectrum(Statistic):
    """B(k₁, k₂, k₃) in mK³ Mpc⁶, with k₁ ≤ k₂ ≤ k₃ each in a bin of `k_edges`.

    Bins: each side's mean `k1`, `k2`, `k3`, and the number of `triangles`. Combinations of bins
    that close no triangle are left out. An even grid's Nyquist modes are not used.
    """

    kind: ClassVar[str] = "bispectrum"
    k_edges: Annotated[Edges, at_most(129)]
    """In 1/Mpc; at most 128 bins."""
    triangles: Literal["equilateral", "isosceles", "squeezed", "all"] = "equilateral"
    """Or "isosceles", "all", or "squeezed": k₁ in the first bin, k₂ and k₃ in one later bin."""
    normalised: bool = False
    """Gives the dimensionless B √(k₁k₂k₃ / P₁P₂P₃) of Watkinson et al. 2019."""

    def _copies(self) -> int:
        return 1 + len(self.k_edges) // 2

    def _measure(self, geometry: Geometry, *fields: Tensor) -> tuple[Tensor, Bins]:
        shells, triples, bins = _plan(geometry, self.k_edges, self.triangles, fields[0].device)
        spectrum = blocks.analyse(fields[0], blocks.reach_of(shells[-1].mask)) / geometry.voxels
        counts, volume = bins["triangles"].to(spectrum.device), geometry.volume_mpc3
        values = _triangle_sums(spectrum, shells, triples) * volume**2 / counts
        if self.normalised:
            power = torch.stack([volume * one.mean_square(spectrum) / one.k for one in shells], 1)
            values = ratio(values, power[:, torch.tensor(triples)].prod(-1).sqrt())
        return values, bins


@dataclass(frozen=True)
class _Shell:
    """The modes of one bin, within the smallest block that holds them."""

    mask: Tensor
    """Zero outside the bin. Inside it is 1, or more to undo a rolling wedge's losses."""
    count: float
    k: float

    def crop(self, spectrum: Tensor) -> Tensor:
        return blocks.crop(spectrum, blocks.reach_of(self.mask))

    def mean_square(self, spectrum: Tensor) -> Tensor:
        modes = self.crop(spectrum) * self.mask
        return _total(modes.real.square() + modes.imag.square()) / self.count


def _total(block: Tensor) -> Tensor:
    """The sum over a block's modes and their mirror images."""
    return 2 * block.flatten(-3).sum(-1).double() - block[..., 0].flatten(-2).sum(-1).double()


@lru_cache(maxsize=64)
def _plan(
    geometry: Geometry, edges: tuple[float, ...], shape: str, device: torch.device
) -> tuple[list[_Shell], list[Triple], Bins]:
    triples = [
        (a, b, c)
        for a, b, c in combinations_with_replacement(range(len(edges) - 1), 3)
        if SHAPES[shape](a, b, c) and edges[c] < edges[a + 1] + edges[b + 1]
    ]
    if len(triples) > MOST_TRIPLES:
        raise InputError(
            f"these k_edges make {len(triples):,} kinds of triangle, and the limit is "
            f"{MOST_TRIPLES:,}; use fewer bins, or triangles = 'isosceles'"
        )
    widest = blocks.reach_below(geometry.shape, geometry.cell_mpc, edges[-1])
    k = blocks.crop(fourier.magnitude(geometry), widest)
    shell_of = bin_of(k, edges).where(blocks.crop(geometry.kept_modes(), widest), -1)
    shells = []
    for index, high in enumerate(edges[1:]):
        reach = blocks.reach_below(geometry.shape, geometry.cell_mpc, high)
        mask = (blocks.crop(shell_of, reach) == index).float()
        count = _total(mask.double())
        mean_k = _total(blocks.crop(k, reach) * mask) / count
        shells.append(_Shell(mask.to(device), float(count), float(mean_k)))
    if not (filled := torch.tensor([shell.count > 0 for shell in shells])).all():
        raise empty_bins(geometry, edges, filled)

    # Counted in double precision, so that no triangles can be told from a few.
    ones = torch.ones(1, *k.shape, dtype=torch.complex128, device=device)
    counts = _triangle_sums(ones, shells, triples)[0].round().cpu() if triples else torch.zeros(0)
    if not (triples := [t for t, count in zip(triples, counts, strict=True) if count > 0]):
        raise InputError(
            f"no {shape} triangle closes in these k_edges (a wedge allows only flattened ones); "
            "use triangles = 'all', or other bins"
        )
    if (response := edge_response(geometry)) is not None:
        response = response.to(device)
        shares = [_total(one.crop(response) * one.mask) / one.count for one in shells]
        shells = [
            replace(one, mask=one.mask / math.sqrt(left))
            for one, left in zip(shells, shares, strict=True)
        ]
    sides = torch.tensor([shell.k for shell in shells], dtype=torch.float64)[torch.tensor(triples)]
    bins = dict(zip(("k1", "k2", "k3"), sides.unbind(-1), strict=True))
    return shells, triples, bins | {"triangles": counts[counts > 0].long()}


def _triangle_sums(spectrum: Tensor, shells: list[_Shell], triples: list[Triple]) -> Tensor:
    """(batch, triples) Σ δ(k₁) δ(k₂) δ(k₃) over the closed triangles of each triple of shells."""
    # Triples that share few shells each get their own, smaller grid; others share one.
    separate = len(triples) <= len(shells)
    groups = [[triple] for triple in triples] if separate else [triples]
    return torch.cat([_sums_on_one_grid(spectrum, shells, group) for group in groups], 1)


def _sums_on_one_grid(spectrum: Tensor, shells: list[_Shell], triples: list[Triple]) -> Tensor:
    used = {index: shells[index] for triple in triples for index in triple}
    reaches = torch.tensor([blocks.reach_of(shell.mask) for shell in shells])[torch.tensor(triples)]
    needed = torch.maximum(reaches.sum(1), 2 * reaches.amax(1)).amax(0) + 1
    from scipy.fft import next_fast_len  # Late, as it slows the start of every command.

    x, y, z = (2 * next_fast_len((size + 1) // 2, real=True) for size in needed.tolist())
    # Only x is transformed whole. The rest goes a slab at a time, which bounds the memory.
    planes = {i: blocks.spread_x(shell.crop(spectrum), x, shell.mask) for i, shell in used.items()}
    totals = []
    for slab in slabs(x, y * z, spectrum.device):
        fields = {
            index: blocks.spread_planes(plane[:, slab], y, z).flatten(1)
            for index, plane in planes.items()
        }
        sums = []
        for (a, b), thirds in groupby(triples, lambda triple: triple[:2]):
            pair = fields[a] * fields[b]
            sums += [torch.linalg.vecdot(pair, fields[c]) for _, _, c in thirds]
        totals.append(torch.stack(sums, 1).double())
    return torch.stack(totals, 2).sum(2) / (x * y * z)
