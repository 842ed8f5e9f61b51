"""Averaging over bins of Fourier modes, leaving out those that a filter has removed."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from eorml import fourier
from eorml.geometry import Geometry
from eorml.instrument.wedge import edge_response
from eorml.plumbing.errors import InputError
from eorml.protocols import Bins
from eorml.summaries import blocks

TAPERS = {"hann": torch.hann_window, "blackman": torch.blackman_window}


@dataclass(frozen=True)
class Binning:
    """Sums modes first over rings of equal k⊥, a row at a time, and then rings into bins."""

    reach: blocks.Triple
    """That of the smallest block that holds every bin's modes."""
    kept: Tensor | None
    """(x × y, 2 k∥) over real and imaginary parts; None where no filter has acted."""
    rows: Tensor
    """The x × y rows, ring by ring..."""
    starts: Tensor
    """... and where each ring starts among them."""
    bin: Tensor
    """(rings, k∥) the bin of each ring's modes; one past the last for those in none."""
    weight: Tensor
    """(rings, k∥) weights that make each bin's sum a mean, and undo a rolling wedge's losses."""
    bins: Bins

    def cross(self, first: Tensor, second: Tensor) -> Tensor:
        """(batch, bins) the mean of Re(first × second*) for two batches of blocks."""
        products = torch.view_as_real(first) * torch.view_as_real(second)
        products = products.reshape(len(first), len(self.rows), -1)
        if self.kept is not None:
            products = products * self.kept
        rings = _by_ring(products, self.rows, self.starts).double()
        weighted = (rings[..., ::2] + rings[..., 1::2]) * self.weight
        sums = weighted.new_zeros(len(first), len(self.bins["modes"]) + 1)
        return sums.scatter_add_(
            1, self.bin.view(1, -1).expand(len(first), -1), weighted.flatten(1)
        )[:, :-1]


def _by_ring(tables: Tensor, rows: Tensor, starts: Tensor) -> Tensor:
    """(batch, rings, columns) sums of (batch, rows, columns) tables."""
    offsets = torch.arange(len(tables), device=rows.device)[:, None] * len(rows)
    rows, starts = (offsets + rows).flatten(), (offsets + starts).flatten()
    sums = embedding_bag(rows, tables.flatten(0, 1), starts, mode="sum")
    return sums.unflatten(0, (len(tables), -1))


def bin_of(k: Tensor, edges: tuple[float, ...]) -> Tensor:
    """The bin [low, high) of each k; −1 below them all and len(edges) − 1 above."""
    # A mode that lies on an edge goes above it, whichever way it rounds.
    return torch.bucketize(k * (1 + 1e-12), k.new_tensor(edges), right=True) - 1


def _rings(geometry: Geometry, k_max: tuple[float, float]) -> tuple[blocks.Triple, list[Tensor]]:
    """The block of the kept modes up to this k⊥ and k∥, and its rings.

    They are `kept`, `rows` and `starts`, and then the (rings, k∥) number of modes, k⊥ and k∥.
    """
    kept, (k_perp, k_par) = geometry.kept_modes(), fourier.cylindrical(geometry)
    reach = blocks.reach_where(kept & (k_perp <= k_max[0]) & (k_par <= k_max[1]))
    rising, rows = blocks.crop(k_perp, reach).flatten().sort(stable=True)
    radii, sizes = rising.unique_consecutive(return_counts=True)
    starts = sizes.cumsum(0) - sizes
    kept = blocks.crop(kept, reach).flatten(0, 1).float()
    multiplicity = fourier.multiplicity(geometry.shape[2])[: reach[2] + 1]
    modes = _by_ring(kept[None], rows, starts)[0] * multiplicity
    k_perp, k_par = torch.broadcast_tensors(radii[:, None], k_par[: reach[2] + 1])
    return reach, [kept, rows, starts, modes, k_perp, k_par]


def occupied(geometry: Geometry) -> np.ndarray:
    """The distinct |k| of the modes that are kept, rising."""
    _, (*_, modes, k_perp, k_par) = _rings(geometry, (np.inf, np.inf))
    return np.unique(k_perp.hypot(k_par).numpy()[modes.numpy() > 0])


@lru_cache(maxsize=64)
def binning(
    geometry: Geometry,
    edges: tuple[tuple[float, ...], ...],
    taper: str | None,
    device: torch.device,
) -> Binning:
    """Spherical bins for one set of edges, or cylindrical ones for edges in k⊥ and k∥."""
    reach, rings = _rings(geometry, (edges[0][-1], edges[-1][-1]))
    kept, rows, starts, modes, k_perp, k_par = rings
    k = (k_perp**2 + k_par**2).sqrt()
    axes = {"k": k} if len(edges) == 1 else {"k_perp": k_perp, "k_par": k_par}

    index, inside, count = torch.zeros_like(k).long(), modes > 0, 1
    for values, axis_edges in zip(axes.values(), edges, strict=True):
        along, size = bin_of(values, axis_edges), len(axis_edges) - 1
        inside &= (along >= 0) & (along < size)
        index, count = index * size + along, count * size
    index = index.where(inside, count)

    def total(values: Tensor) -> Tensor:
        return index.flatten().bincount(values.flatten(), minlength=count + 1)[:count]

    in_bin = total(modes)
    filled = in_bin > 0
    if len(edges) == 1 and not filled.all():
        raise empty_bins(geometry, edges[0], filled)
    if not filled.any():
        raise InputError(
            f"no bin of k_perp_edges and k_par_edges holds a mode; {_where_modes_lie(geometry)}"
        )
    bins = {name: (total(values * modes) / in_bin)[filled] for name, values in axes.items()}
    bins["modes"] = in_bin[filled].round().long()
    if len(edges) == 2:
        cell, size = filled.nonzero().flatten(), len(edges[1]) - 1
        bins |= {"k_perp_bin": cell // size, "k_par_bin": cell % size}
    renumbered = torch.cat([filled.cumsum(0) - 1, filled.sum()[None]])[index]
    multiplicity = fourier.multiplicity(geometry.shape[2])[: reach[2] + 1]
    window = TAPERS[taper](geometry.shape[2]) if taper else None
    if (response := edge_response(geometry, window)) is not None:
        # Whole bins are corrected, as single modes near the edge may keep almost nothing.
        left = kept * blocks.crop(response, reach).flatten(0, 1)
        in_bin = total(_by_ring(left[None], rows, starts)[0] * multiplicity)
    weight = (multiplicity / in_bin[index.clamp(max=count - 1)]).where(inside, 0)
    mask = kept.repeat_interleave(2, -1).to(device) if geometry.filters else None
    rows, starts, index, weight = (one.to(device) for one in (rows, starts, renumbered, weight))
    return Binning(reach, mask, rows, starts, index, weight, bins)


def empty_bins(geometry: Geometry, edges: tuple[float, ...], filled: Tensor) -> InputError:
    """The refusal of spherical bins that hold no mode."""
    empty = [
        f"[{edges[i]:.3g}, {edges[i + 1]:.3g})" for i in (~filled).nonzero().flatten().tolist()
    ]
    listed = ", ".join(empty[:5]) + (f" and {len(empty) - 5} more" if len(empty) > 5 else "")
    return InputError(
        f"k_edges: no mode lies in {listed}; {_where_modes_lie(geometry)}. Merge or drop those bins"
    )


def _where_modes_lie(geometry: Geometry) -> str:
    k = occupied(geometry)
    steps = " and ".join(type(step).__name__.lower() for step in geometry.filters)
    where = f"at z = {geometry.redshift:.2f}{f', after the {steps},' if steps else ''}"
    if not len(k):
        return f"{where} no mode is left"
    lowest = ", ".join(f"{value:.3g}" for value in k[:3].tolist())
    return f"{where} modes lie at k = {lowest}, ... up to {k[-1]:.3g}/Mpc"
