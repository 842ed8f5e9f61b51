"""Measured power spectra from text tables, in the user's bins and units."""

from __future__ import annotations

import math
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import BeforeValidator
from torch import Tensor

from eorml.cosmology import HUBBLE, REST_FREQUENCY_MHZ
from eorml.plumbing.errors import InputError
from eorml.plumbing.record import Record
from eorml.plumbing.textfiles import TextTable, read_table
from eorml.protocols import Measurement

END = r"(?![a-z])"
COLUMNS = {
    "k_perp": r"k[ _]?(perp(endicular)?|per|⊥)",
    "k_par": r"k[ _]?(par(allel|a)?|∥|los)",
    "k": rf"k{END}(?![ _]?(per|par|los|⊥|∥))|k(?=mean|cent|mid|bin|min|max|lo|hi)",
    "redshift": rf"(z|redshift){END}",
    "frequency": rf"(freq|frequency|nu){END}",
    "delta2": r"(delta|δ|del|d)[ _^*]*(2|²|sq(uared)?)",
    "P": rf"(p|pk|ps|power){END}",
}
NOT_DATA = re.compile(r"err|sig|σ|std|var|noise|upper|lower|unc")
EDGES = {"low": re.compile(r"min|lo(?!s)|left"), "high": re.compile(r"max|hi|right")}
NAME_PARTS = re.compile(
    r"\(k(, ?z)?\)|(?<![a-z])(21|min|max|low?|hi(gh)?|left|right|mean|cent(re|er)|mid|bin)(?![a-z])"
)
WAVENUMBERS = dict.fromkeys(("1/mpc", "/mpc", "mpc-1", "mpc", "invmpc", "permpc"), False)
WAVENUMBERS |= dict.fromkeys(("h/mpc", "hmpc-1", "hmpc"), True)
VOLUMES = {"mpc3": False} | dict.fromkeys(
    ("mpc/h3", "mpc3/h3", "mpc3h-3", "h-3mpc3", "h-1mpc3"), True
)
BIN_SLACK, REDSHIFT_SLACK = 0.1, 0.05


def _spelt(quantity: Any) -> str:
    return "P" if str(quantity).lower() == "p" else str(quantity).lower()


class Units(Record):
    """What a table's header may leave unsaid."""

    quantity: Annotated[Literal["P", "delta2"], BeforeValidator(_spelt)] | None = None
    """Either "P", or "delta2" for k³ P / 2π²."""
    unit: Literal["mK", "K"] | None = None
    """Of the brightness whose square the power holds."""
    little_h: bool | None = None
    """Whether k is in h/Mpc, and P in (Mpc/h)³."""


@dataclass(frozen=True)
class Spectrum:
    values: np.ndarray
    """P in mK² Mpc³, or Δ² in mK²."""
    dimensionless: bool
    bins: dict[str, np.ndarray]
    """`k`, or `k_perp` and `k_par`, in 1/Mpc: centres, or (entries, 2) edges. Maybe `redshift`."""

    def like(self, measurement: Measurement) -> Tensor:
        """The values in the order and units of a power spectrum of ours; other bins are refused."""
        summary, (kind, axes) = measurement.summary, _kind(self.bins)
        if (theirs := getattr(summary, "kind", type(summary).__name__)) != kind:
            raise InputError(f"the table is of kind '{kind}', but the summary is '{theirs}'")
        sections, ours = measurement.redshift.unique(return_inverse=True)
        table, wanted = [self._sections(sections.numpy())], [ours.numpy()]
        for axis in axes:
            edges, means = (
                np.array(getattr(summary, f"{axis}_edges")),
                measurement.bins[axis].numpy(),
            )
            wanted.append(edges.searchsorted(means * (1 + 1e-9), "right") - 1)
            table.append(_bin_numbers(axis, self.bins[axis], edges, means, wanted[-1]))
        rows = {key: row for row, key in enumerate(zip(*table, strict=True))}
        keys = list(zip(*wanted, strict=True))
        if len(rows) < len(self.values) or not rows.keys() >= set(keys):
            raise InputError(
                f"the table's {len(self.values)} rows fill {len(rows.keys() & set(keys))} of the "
                f"summary's {len(keys)} bins; give one row for each. Its edges are "
                + " and ".join(_listed(getattr(summary, f"{axis}_edges")) for axis in axes)
                + f" /Mpc, at z = {_listed(sections)}"
            )
        order = [rows[key] for key in keys]
        values = self.values[order]
        if self.dimensionless != getattr(summary, "dimensionless", False):
            k = np.sqrt(sum(measurement.bins[axis].numpy() ** 2 for axis in axes))
            if self.dimensionless and all(self.bins[axis].ndim == 1 for axis in axes):
                k = np.sqrt(sum(self.bins[axis][order] ** 2 for axis in axes))
            values = values * (k**3 / (2 * math.pi**2)) ** (-1 if self.dimensionless else 1)
        return torch.from_numpy(values)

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


def _kind(bins: dict[str, Any]) -> tuple[str, tuple[str, ...]]:
    return ("power-2d", ("k_perp", "k_par")) if "k_perp" in bins else ("power-1d", ("k",))


def _listed(values: Any) -> str:
    return ", ".join(f"{float(value):.4g}" for value in values)


def _bin_numbers(
    axis: str, given: np.ndarray, edges: np.ndarray, means: np.ndarray, owners: np.ndarray
) -> np.ndarray:
    """A centre may be a bin's middle, its geometric middle, or the mean k of its modes."""
    number = (
        edges.searchsorted(given.reshape(len(given), -1).mean(1) * (1 + 1e-9), "right") - 1
    ).clip(0, len(edges) - 2)
    low, high = edges[number], edges[number + 1]
    if given.ndim == 2:
        fits = (np.abs(given - np.column_stack([low, high])) <= 0.02 * (high - low)[:, None]).all(1)
    else:
        gaps = np.abs(given[:, None] - means)
        nearest = np.where(number[:, None] == owners, gaps, np.inf).min(1)
        middles = np.abs(given - np.stack([(low + high) / 2, np.sqrt(low * high)])).min(0)
        fits = np.minimum(nearest, middles) <= BIN_SLACK * (high - low)
    if not fits.all():
        raise InputError(
            f"the table has {axis} = {_listed(np.unique(given))} /Mpc, but the summary's edges are "
            f"{_listed(edges)}; check `little_h`, or simulate the table's bins"
        )
    return number


def read_power(
    path: str | Path,
    *,
    k: str | Path | None = None,
    k_perp: str | Path | None = None,
    k_par: str | Path | None = None,
    h: float = HUBBLE,
    **units: Any,
) -> Spectrum:
    """Read a table with columns such as `z`, `k [h/Mpc]` and `Delta2 [mK^2]`.

    Args:
        k: a file of bin centres, for a table of values alone.
        k_perp, k_par: the same for a matrix, with a column for each k⊥ and a row for each k∥.
        h: of the table's units.
        units: the fields of `Units`. Any that the header lacks is asked for.
    """
    given, apart = Units(**units), {"k": k, "k_par": k_par, "k_perp": k_perp}
    sources = {name: Path(file) for name, file in apart.items() if file is not None}
    table = read_table(Path(path), narrow=bool(sources))
    try:
        written, bins, values = _matrix(table, sources) if sources else _columns(table)
        named = next((name for name in ("delta2", "P") if name in written), None)
        dimensionless = _settled("quantity", named, given.quantity, "P or delta2") == "delta2"
        power = written.get(named or "", "")
        square = next((start for start in ("mk2", "k2") if power.startswith(start)), "")
        volume = _known(power.removeprefix(square), {} if dimensionless else VOLUMES, power)
        if _settled("unit", {"mk2": "mK", "k2": "K"}.get(square), given.unit, "mK or K") == "K":
            values = values * 1e6
        for axis in _kind(bins)[1]:
            if _has_h(_known(unit := written.get(axis, ""), WAVENUMBERS, unit), given):
                bins[axis] = bins[axis] * h
        if not dimensionless and _has_h(volume, given):
            values = values / h**3
        _known(unit := written.get("frequency", ""), {"mhz": True}, unit)
    except InputError as error:
        raise InputError(f"{path}: {str(error).removeprefix(f'{path}, ')}") from None
    return Spectrum(values, dimensionless, bins)


def _unit_of(title: str, name: str) -> str:
    """What follows a column's name, without the punctuation that people differ in."""
    rest = NAME_PARTS.sub("", re.sub(f"^(?:{COLUMNS[name]})", "", title))
    plain = unicodedata.normalize("NFKC", rest).replace("−", "-").replace("cmpc", "mpc")
    return re.sub(r"[][(){}$^*_\s]", "", plain)


def _known(unit: str, units: dict[str, bool], whole: str) -> bool | None:
    if unit and unit not in units:
        raise InputError(
            f"its unit '{whole}' is unknown; convert to 1/Mpc or h/Mpc, mK^2 or K^2, Mpc^3 or "
            "(Mpc/h)^3, and MHz"
        )
    return units.get(unit)


def _has_h(stated: bool | None, given: Units) -> bool:
    return _settled("little_h", stated, given.little_h, "whether lengths are in Mpc/h")


def _settled(name: str, stated: Any, given: Any, choices: str) -> Any:
    if stated is None and given is None:
        raise InputError(f"its header does not say; give `{name}` ({choices})")
    if None not in (stated, given) and stated != given:
        raise InputError(f"its header gives {stated} for `{name}`, not {given}; leave that out")
    return given if stated is None else stated


def _all(table: TextTable) -> np.ndarray:
    return table.numbers(list(range(table.width)))


def _matrix(
    table: TextTable, sources: dict[str, Path]
) -> tuple[dict[str, str], dict[str, Any], np.ndarray]:
    if list(sources) not in (["k"], ["k_par", "k_perp"]):
        raise InputError("give `k`, or both `k_perp` and `k_par`")
    centres = {name: _all(read_table(file, narrow=True)).ravel() for name, file in sources.items()}
    values, shape = _all(table), tuple(map(len, centres.values()))
    if values.squeeze().shape != tuple(n for n in shape if n > 1):
        raise InputError(
            f"it has shape {values.shape}, but the bins of {' and '.join(centres)} number {shape}"
        )
    grids = np.meshgrid(*centres.values(), indexing="ij")
    return (
        {},
        {name: grid.ravel() for name, grid in zip(centres, grids, strict=True)},
        values.ravel(),
    )


def _columns(table: TextTable) -> tuple[dict[str, str], dict[str, Any], np.ndarray]:
    usable = {
        i: title
        for i, title in enumerate(table.header)
        if not NOT_DATA.search(title.replace("signal", ""))
    }
    titles, columns = {}, {}
    for name, pattern in COLUMNS.items():
        matches = [i for i, title in usable.items() if re.match(pattern, title)]
        edges = [i for side in EDGES.values() for i in matches if side.search(usable[i])]
        matches = edges if name.startswith("k") and len(edges) == 2 else matches
        if len(matches) > 1 and matches != edges:
            raise InputError(
                f"{' and '.join(repr(usable[i]) for i in matches)} could be one column; keep one"
            )
        if matches:
            titles[name] = _unit_of(usable[matches[0]], name)
            columns[name] = (
                table.numbers(matches) if len(matches) > 1 else table.numbers(matches)[:, 0]
            )
    power = next((columns.pop(name) for name in ("delta2", "P") if name in columns), None)
    if power is None or not (
        {"k_perp", "k_par"} <= columns.keys() or ("k" in columns and "k_perp" not in columns)
    ):
        raise InputError(
            "cannot tell its columns; name them in a header, like 'z, k [h/Mpc], Delta2 [mK^2]' or "
            "'k_perp [1/Mpc], k_par [1/Mpc], P [mK^2 Mpc^3]', or give the bins in files"
        )
    if (frequency := columns.pop("frequency", None)) is not None:
        columns.setdefault("redshift", REST_FREQUENCY_MHZ / frequency - 1)
    return titles, columns, power
