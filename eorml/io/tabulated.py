"""A tabulated power spectrum, matched to the bins of one of ours."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eorml.plumbing.errors import InputError
from eorml.protocols import Measurement
from eorml.summaries.power import PowerSpectrum1D, PowerSpectrum2D

BIN_SLACK, REDSHIFT_SLACK = 0.1, 0.05


@dataclass(frozen=True)
class Spectrum:
    """A power spectrum from a table, in our units."""

    values: np.ndarray
    """P in mK² Mpc³, or Δ² in mK²."""
    dimensionless: bool
    bins: dict[str, np.ndarray]
    """`k`, or `k_perp` and `k_par`, in 1/Mpc: centres, or (entries, 2) edges. Maybe `redshift`."""
    errors: np.ndarray | None = None
    """The standard deviations of the values, if the table has them."""
    quoted: dict[str, np.ndarray] = field(default_factory=dict, repr=False)
    """(2, entries) for each axis with centres: the table's k, and how far it may be rounded."""

    def like(self, measurement: Measurement) -> Tensor:
        """The values in the order and units of a power spectrum of ours; other bins are refused.

        A table's Δ² is k³ P / 2π² at the table's own k, and ours at the mean k of a bin's modes.
        """
        summary, axes = measurement.summary, [axis for axis in self.bins if axis != "redshift"]
        kind = PowerSpectrum1D if axes == ["k"] else PowerSpectrum2D
        if not isinstance(summary, kind):
            raise InputError(
                f"the table is of kind '{kind.kind}', but the summary is a {type(summary).__name__}"
            )
        edges = {axis: np.array(dict(summary)[f"{axis}_edges"]) for axis in axes}
        means = {axis: measurement.bins[axis].numpy() for axis in axes}
        order = self._order(measurement.redshift, edges, means)
        values = self.values[order]
        if self.dimensionless:
            k = np.linalg.norm([self._k(a, order, edges[a], means[a]) for a in axes], axis=0)
            values = values * 2 * math.pi**2 / k**3
        if isinstance(summary, PowerSpectrum1D) and summary.dimensionless:
            values = values * means["k"] ** 3 / (2 * math.pi**2)
        return torch.from_numpy(values)

    def errors_like(self, measurement: Measurement) -> Tensor | None:
        """The errors, as `like` gives the values."""
        return None if self.errors is None else replace(self, values=self.errors).like(measurement)

    def _order(
        self, redshifts: Tensor, edges: dict[str, np.ndarray], means: dict[str, np.ndarray]
    ) -> list[int]:
        """The table's row for each entry of the measurement."""
        sections, ours = redshifts.unique(return_inverse=True)
        table, wanted = [self._sections(sections.numpy())], [ours.numpy()]
        for axis in edges:
            wanted.append(_bin_of(means[axis], edges[axis]))
            table.append(_bin_numbers(axis, self.bins[axis], edges[axis], means[axis]))
        rows = {key: row for row, key in enumerate(zip(*table, strict=True))}
        keys = list(zip(*wanted, strict=True))
        if len(rows) < len(self.values) or not rows.keys() >= set(keys):
            raise InputError(
                f"the table's {len(self.values)} rows fill {len(rows.keys() & set(keys))} of the "
                f"summary's {len(keys)} bins; give one row for each. Its edges are "
                f"{' and '.join(map(_listed, edges.values()))} /Mpc, at z = {_listed(sections)}"
            )
        return [rows[key] for key in keys]

    def _k(self, axis: str, order: list[int], edges: np.ndarray, means: np.ndarray) -> np.ndarray:
        """Where the table quotes Δ². Edges, or our own mean k rounded, stand for that mean."""
        if axis not in self.quoted:
            return means
        k, rounding = self.quoted[axis][:, order]
        number = _bin_of(means, edges)
        are_middles = np.allclose(k, (edges[number] + edges[number + 1]) / 2, rtol=1e-4)
        return means if (np.abs(k - means) <= 1.01 * rounding).all() and not are_middles else k

    def _sections(self, wanted: np.ndarray) -> np.ndarray:
        if "redshift" not in self.bins:
            if len(wanted) > 1:
                raise InputError(f"the summary is at z = {_listed(wanted)}; add a column z")
            return np.zeros(len(self.values), int)
        gaps = np.abs(self.bins["redshift"][:, None] - wanted)
        if gaps.min(1).max() > REDSHIFT_SLACK:
            raise InputError(
                f"the table is at z = {_listed(np.unique(self.bins['redshift']))}, but the summary "
                f"at z = {_listed(wanted)}; simulate the table's redshifts"
            )
        return gaps.argmin(1)


def _bin_of(k: np.ndarray, edges: np.ndarray) -> np.ndarray:
    return (edges.searchsorted(k * (1 + 1e-9), "right") - 1).clip(0, len(edges) - 2)


def _listed(values: Any) -> str:
    return ", ".join(f"{float(value):.4g}" for value in values)


def _bin_numbers(axis: str, given: np.ndarray, edges: np.ndarray, means: np.ndarray) -> np.ndarray:
    """A centre may be a bin's middle, its geometric middle, or the mean k of its modes."""
    number = _bin_of(given.reshape(len(given), -1).mean(1), edges)
    low, high = edges[number], edges[number + 1]
    if given.ndim == 2:
        fits = (np.abs(given - np.column_stack([low, high])) <= 0.02 * (high - low)[:, None]).all(1)
    else:
        gaps = np.abs(given[:, None] - means)
        nearest = np.where(number[:, None] == _bin_of(means, edges), gaps, np.inf).min(1)
        middles = np.abs(given - np.stack([(low + high) / 2, np.sqrt(low * high)])).min(0)
        fits = np.minimum(nearest, middles) <= BIN_SLACK * (high - low)
    if not fits.all():
        raise InputError(
            f"the table has {axis} = {_listed(np.unique(given))} /Mpc, but the summary's edges are "
            f"{_listed(edges)}; check `little_h`, or simulate the table's bins"
        )
    return number
