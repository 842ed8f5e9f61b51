"""The bispectrum, by the FFT estimator (Scoccimarro 2015; Watkinson et al. 2017).

The sum over closed triangles with a side in each of three shells is the mean, over space, of the
product of the three shell-filtered fields. That holds on any grid too fine for k₁ + k₂ + k₃ to
wrap round it, so small triangles use small grids, and no triangle is ever aliased.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations_with_replacement, groupby
from typing import ClassVar, Literal

import torch
from scipy.fft import next_fast_len
from torch import Tensor

from eorml import fourier
from eorml.geometry import Geometry
from eorml.plumbing.arrays import slabs, zeros
from eorml.plumbing.errors import InputError
from eorml.plumbing.record import Edges
from eorml.protocols import Bins
from eorml.summaries.base import Statistic, ratio
from eorml.summaries.binning import bin_of, empty_bins

Triple = tuple[int, int, int]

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
    k_edges: Edges
    """In 1/Mpc."""
    triangles: Literal["equilateral", "isosceles", "squeezed", "all"] = "equilateral"
    """Or "isosceles", "all", or "squeezed": k₁ in the first bin, k₂ and k₃ in one later bin."""
    normalised: bool = False
    """Gives the dimensionless B √(k₁k₂k₃ / P₁P₂P₃) of Watkinson et al. 2019."""

    def _measure(self, geometry: Geometry, *fields: Tensor) -> tuple[Tensor, Bins]:
        shells, triples, bins = _plan(geometry, self.k_edges, self.triangles, fields[0].device)
        counts, volume = bins["triangles"].to(fields[0].device), geometry.volume_mpc3
        values = []
        for brightness in fields[0]:
            spectrum = torch.fft.rfftn(brightness, norm="forward")
            modes = [shell.crop(spectrum) for shell in shells]
            value = _triangle_sums(modes, triples) * volume**2 / counts
            if self.normalised:
                power = torch.stack(
                    [s.mean_square(m) / s.k for s, m in zip(shells, modes, strict=True)]
                )
                value = ratio(value, (volume * power)[torch.tensor(triples)].prod(-1).sqrt())
            values.append(value)
        return torch.stack(values), bins


@dataclass(frozen=True)
class _Shell:
    """The modes of one bin, within the smallest block of `rfftn` that holds them."""

    mask: Tensor
    count: float
    k: float

    def crop(self, spectrum: Tensor) -> Tensor:
        return _crop(spectrum, _reach(self.mask)) * self.mask

    def mean_square(self, modes: Tensor) -> Tensor:
        return _total(torch.view_as_real(modes).square()) / self.count


def _reach(block: Tensor) -> Triple:
    """The highest mode number along each axis of a block."""
    return block.shape[0] // 2, block.shape[1] // 2, block.shape[2] - 1


def _crop(spectrum: Tensor, reach: Triple) -> Tensor:
    block = spectrum[..., : reach[2] + 1]
    for axis in (0, 1):
        size, n = block.shape[axis], reach[axis]
        block = torch.cat([block.narrow(axis, 0, n + 1), block.narrow(axis, size - n, n)], axis)
    return block


def _spread(block: Tensor, axis: int, size: int) -> Tensor:
    """Transform one axis of a block to `size` points in space."""
    block, n = block.movedim(axis, -1), block.shape[axis] // 2
    padded = zeros((*block.shape[:-1], size), block.device, block.dtype)
    padded[..., : n + 1], padded[..., size - n :] = block[..., : n + 1], block[..., n + 1 :]
    return torch.fft.ifft(padded, norm="forward").movedim(-1, axis)


def _total(block: Tensor) -> Tensor:
    """The sum over a block's modes and their mirror images."""
    return 2 * block.sum().double() - block[:, :, 0].sum().double()


@lru_cache(maxsize=16)
def _plan(
    geometry: Geometry, edges: tuple[float, ...], shape: str, device: torch.device
) -> tuple[list[_Shell], list[Triple], Bins]:
    def reach(k_max: float) -> Triple:
        x, y, z = (
            min(int(k_max * size * geometry.cell_mpc / (2 * math.pi)), (size - 1) // 2)
            for size in geometry.shape
        )
        return x, y, z

    k = _crop(fourier.magnitude(geometry), reach(edges[-1]))
    shell_of = bin_of(k, edges).where(_crop(geometry.kept_modes(), reach(edges[-1])), -1)
    shells = []
    for index, high in enumerate(edges[1:]):
        mask = (_crop(shell_of, reach(high)) == index).float()
        count = _total(mask.double())
        mean_k = _total(_crop(k, reach(high)) * mask) / count
        shells.append(_Shell(mask.to(device), float(count), float(mean_k)))
    if not (filled := torch.tensor([shell.count > 0 for shell in shells])).all():
        raise empty_bins(geometry, edges, filled)

    triples = [
        (a, b, c)
        for a, b, c in combinations_with_replacement(range(len(shells)), 3)
        if SHAPES[shape](a, b, c) and edges[c] < edges[a + 1] + edges[b + 1]
    ]
    # Counted in double precision, so that no triangles can be told from a few.
    ones = [shell.mask.to(torch.complex128) for shell in shells]
    counts = _triangle_sums(ones, triples).round().long().cpu() if triples else torch.zeros(0)
    if not (triples := [t for t, count in zip(triples, counts, strict=True) if count > 0]):
        raise InputError(
            f"no {shape} triangle closes in these k_edges (a wedge allows only flattened ones); "
            "use triangles = 'all', or other bins"
        )
    sides = torch.tensor([shell.k for shell in shells], dtype=torch.float64)[torch.tensor(triples)]
    bins = dict(zip(("k1", "k2", "k3"), sides.unbind(-1), strict=True))
    return shells, triples, bins | {"triangles": counts[counts > 0]}


def _triangle_sums(modes: list[Tensor], triples: list[Triple]) -> Tensor:
    """Σ δ(k₁) δ(k₂) δ(k₃) over the closed triangles of each triple of shells."""
    # Triples that share few shells each get their own, smaller grid; others share one.
    separate = len(triples) <= len(modes)
    groups = [[triple] for triple in triples] if separate else [triples]
    return torch.cat([_sums_on_one_grid(modes, group) for group in groups])


def _sums_on_one_grid(modes: list[Tensor], triples: list[Triple]) -> Tensor:
    used = sorted({shell for triple in triples for shell in triple})
    reaches = torch.tensor([_reach(block) for block in modes])[torch.tensor(triples)]
    needed = torch.maximum(reaches.sum(1), 2 * reaches.amax(1)).amax(0) + 1
    x, y, z = (2 * next_fast_len((size + 1) // 2, real=True) for size in needed.tolist())
    # Only x is transformed whole. The rest goes a slab at a time, which bounds the memory.
    planes = [_spread(modes[shell], 0, x) for shell in used]
    local = [(used.index(a), used.index(b), used.index(c)) for a, b, c in triples]
    by_first = [(a, list(rest)) for a, rest in groupby(local, lambda triple: triple[0])]
    totals = []
    for slab in slabs(x, y * z, planes[0].device):
        fields = [
            torch.fft.irfft(_spread(plane[slab], 1, y), z, norm="forward").flatten()
            for plane in planes
        ]
        sums = []
        for a, rest in by_first:
            for b, thirds in groupby(rest, lambda triple: triple[1]):
                pair = fields[a] * fields[b]
                sums += [pair @ fields[c] for _, _, c in thirds]
        totals.append(torch.stack(sums).double())
    return torch.stack(totals).sum(0) / (x * y * z)
