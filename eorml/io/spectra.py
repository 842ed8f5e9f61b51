"""Measured power spectra from text tables, in the user's bins and units."""

import math
import re
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from astropy import units
from pydantic import BeforeValidator

from eorml.cosmology import HUBBLE, REST_FREQUENCY_MHZ
from eorml.io.tabulated import REDSHIFT_SLACK, Spectrum
from eorml.plumbing.errors import InputError
from eorml.plumbing.record import Record
from eorml.plumbing.textfiles import Column, Table, plain, read_table, scales

SILENT = ""  # What a header says about a setting when it says nothing.
# What each spelling of a unit says: whether lengths have h, and the unit of the brightness.
WAVENUMBERS = dict.fromkeys(("1/mpc", "mpc-1", "mpc", "invmpc", "permpc"), False)
WAVENUMBERS |= dict.fromkeys(("h/mpc", "hmpc-1", "hmpc"), True)
VOLUMES = {"": SILENT, "mpc3": False} | dict.fromkeys(
    ("mpc/h3", "mpc3/h3", "mpc3h-3", "h-3mpc3", "h-1mpc3"), True
)
SQUARES = {"": SILENT, "mk2": "mK", "k2": "K", "μk2": "uK", "uk2": "uK"}
POWERS = {
    square + volume: (SQUARES[square], VOLUMES[volume]) for square in SQUARES for volume in VOLUMES
}

AXES = {
    "k": "k",
    "k_perp": "k[ _]?(perp(endicular)?|per|⊥)",
    "k_par": "k[ _]?(par(allel|a)?|∥|los)",
}
CENTRE = r"([ _]?(mean|cent(re|er)?|mid|bin))*"
LOW, HIGH = r"([ _]?bin)?[ _]?(min|low(er)?|lo|left)", r"([ _]?bin)?[ _]?(max|hi(gh)?|upper|right)"
ARGUMENTS = r"([ _]?(21|mean|signal|\(k(, ?z)?\)))*"
QUANTITIES = {
    "delta2": rf"(delta|δ|del|d)[ _^*]*(2|sq(uared)?){ARGUMENTS}",
    "P": rf"(pk|ps|power|p){ARGUMENTS}",
}
ERROR = r"(1[ _-]?)?(err(ors?)?|sig(ma)?|σ|std(dev)?|unc(ertainty)?)"
REDSHIFT = Column(f"(z|redshift){CENTRE}")
FREQUENCY = Column(
    f"(frequency|freq|nu){CENTRE}", scales(units.MHz, units.Hz, units.kHz, units.GHz)
)
NOT_DATA = re.compile(r"err|sig(?!nal)|σ|std|var|noise|unc|^(?!k).*(upper|lower)")
LIMIT = re.compile(r"limit|(?<![a-z])(ul|uplim|lim)(?![a-z])|non.?detect|upper.?bound")
SIDES = {LOW: "minus", HIGH: "plus"}
# How a note above the table may speak of each setting.
HINTS: dict[str, dict[Any, str]] = {
    "quantity": {"delta2": r"(delta|δ)[ _^*]*(2|sq)", "P": r"\bp ?\(k"},
    "unit": {"mK": r"\bmk[ ^*]*2", "K": r"(?<![\w^])k[ ^*]*2"},
    "little_h": {True: r"(?<!\d )(?<!\w)(h[ /]c?mpc|c?mpc/h)", False: r"\b1/c?mpc"},
}
NO = re.compile(r"|-|0(\.0*)?|f(alse)?|no?|none|nan|n/a")

Axis = tuple[Table, dict[int, Any], np.ndarray]
"""The table that holds an axis's wavenumbers, what each column's unit says, and their values."""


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


def read_power(
    path: str | Path,
    *,
    k: str | Path | None = None,
    k_perp: str | Path | None = None,
    k_par: str | Path | None = None,
    h: float | None = None,
    quantity: Literal["P", "delta2"] | None = None,
    unit: Literal["mK", "K"] | None = None,
    little_h: bool | None = None,
) -> Spectrum:
    """Read a table with columns such as `z`, `k [h/Mpc]` and `Delta2 [mK^2]`.

    Args:
        k: a file of bin centres, for a table of values alone.
        k_perp, k_par: the same for a matrix, with a column for each k⊥ and a row for each k∥.
        h: of the table's units; by default the one that it notes, or else Planck's.
        quantity, unit, little_h: as in `Units`. Any that the header lacks is asked for.
    """
    given = Units(quantity=quantity, unit=unit, little_h=little_h)
    apart = {"k": k, "k_par": k_par, "k_perp": k_perp}
    sources = {name: Path(file) for name, file in apart.items() if file is not None}
    if list(sources) not in ([], ["k"], ["k_par", "k_perp"]):
        raise InputError("give `k`, or both `k_perp` and `k_par`")
    table = _read(Path(path))
    _require_measurements(table)
    data = replace(table, titles=["" if NOT_DATA.search(plain(t)) else t for t in table.titles])
    named, column, stated = _power_column(data)
    if sources:
        values, axes = _matrix(table, sources)
    elif column is None or not (axes := _axes(data)):
        raise InputError(
            f"{path}: cannot tell its columns; name them in a header, like 'z, k [h/Mpc], Delta2 "
            "[mK^2]' or 'k_perp [1/Mpc], k_par [1/Mpc], P [mK^2 Mpc^3]', or give the bins in files"
        )
    else:
        values = table.numbers([column])[:, 0]
    named = _settled(table, "quantity", named, given.quantity, "P or delta2")

    def scale(own: tuple[Any, Any]) -> float:
        """To our units. A column of errors shares those of the power, unless it has its own."""
        square, has_h = (stated[i] if part == SILENT else part for i, part in enumerate(own))
        size = units.Unit(_settled(table, "unit", square, given.unit, "mK or K")).to("mK") ** 2
        return size / _h(table, has_h, given, h) ** 3 if named == "P" else size

    errors = None
    if not sources and (found := _error_columns(table, named)):
        errors = np.abs(table.numbers(list(found)) * list(map(scale, found.values()))).mean(1)
    bins, quoted = _bins(axes, given, h)
    if (redshifts := _redshifts(data, by_row=not sources)) is not None:
        bins["redshift"] = np.broadcast_to(redshifts, values.shape)
    return Spectrum(values * scale(stated), named == "delta2", bins, errors, quoted)


def _bins(
    axes: dict[str, Axis], given: Units, h: float | None
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """The `bins` and `quoted` of a `Spectrum`, in 1/Mpc."""
    bins, quoted = {}, {}
    for name, (table, columns, numbers) in axes.items():
        factors = [_h(table, stated, given, h) for stated in columns.values()]
        scaled, has_edges, has_centres = numbers * factors, len(factors) > 1, len(factors) != 2
        bins[name] = scaled[:, -2:] if has_edges else scaled[:, 0]
        if has_centres:
            quoted[name] = np.stack([scaled[:, 0], _rounding(numbers[:, 0]) * factors[0]])
    return bins, quoted


def _read(path: Path) -> Table:
    names = [f"{axis}({LOW}|{HIGH}|{CENTRE})" for axis in AXES.values()]
    table = read_table(path, *map(Column, [*names, *QUANTITIES.values()]), REDSHIFT, FREQUENCY)
    return replace(table, titles=[re.sub("(?i)cmpc", "Mpc", title) for title in table.titles])


def _require_measurements(table: Table) -> None:
    """A limit fitted as a detection would give a posterior that is confident and wrong."""
    titles = [plain(title) for title in table.titles]
    marks = [line for line in plain(table.notes).splitlines() if re.search("upper.?limit", line)]
    for column in range(table.width):
        title, cells = "".join(titles[column : column + 1]), set(map(plain, table.cells(column)))
        lone_upper = re.search("^(?!k).*upper", title) and not any("low" in t for t in titles)
        marks += [cell for cell in cells if LIMIT.search(cell) or cell == "<"]
        if LIMIT.search(title) or lone_upper or re.match("flag|mask", title):
            marks += [] if all(map(NO.fullmatch, cells)) else [title]
        elif "detect" in title and any(map(NO.fullmatch, cells)):
            marks.append(title)
    if marks:
        raise InputError(
            f"{table.path} holds limits or flagged values ('{marks[0]}'), which would be fitted as "
            "detections; give a measurement in every bin"
        )


def _power_column(table: Table) -> tuple[str, int | None, tuple[Any, Any]]:
    """Its quantity, its place and what its unit says."""
    for named, pattern in QUANTITIES.items():
        if found := table.find(_column_of(named, pattern)):
            return named, *found.popitem()
    return SILENT, None, POWERS[""]


def _column_of(named: str, pattern: str) -> Column:
    return Column(pattern, {unit: POWERS[unit] for unit in (POWERS if named == "P" else SQUARES)})


def _error_columns(table: Table, named: str) -> dict[int, Any] | None:
    """The standard deviation of the power, or a lower and an upper one."""
    power = QUANTITIES[named]
    error = rf"(({power})[ _]?)?{ERROR}([ _(]*({power})\)?)?"
    sides = (_column_of(named, f"{error}({side}|[ _]?{sign})") for side, sign in SIDES.items())
    single = _column_of(named, error)
    known = [title if single.unit_in(title) in single.units else "" for title in table.titles]
    return table.find(*sides) or replace(table, titles=known).find(single)


def _axes(table: Table) -> dict[str, Axis]:
    """The columns of k⊥ and k∥, or else of k: a centre, two edges, or all three."""
    found = {}
    for name, pattern in AXES.items():
        others = "(?![ _]?(per|par|los|⊥|∥))" if name == "k" else ""
        centre = _wavenumber(f"{pattern}{others}(?!({LOW}|{HIGH})(?![a-z])){CENTRE}")
        edges = table.find(_wavenumber(pattern + LOW), _wavenumber(pattern + HIGH))
        if columns := (table.find(centre) or {}) | (edges or {}):
            found[name] = table, columns, table.numbers(list(columns))
    if "k_perp" in found or "k_par" in found:
        return (
            {name: found[name] for name in ("k_perp", "k_par")}
            if len(found.keys() - {"k"}) == 2
            else {}
        )
    return found


def _wavenumber(pattern: str) -> Column:
    return Column(pattern, {"": SILENT} | WAVENUMBERS)


def _matrix(table: Table, sources: dict[str, Path]) -> tuple[np.ndarray, dict[str, Axis]]:
    """Values whose bins are in files of their own, with k∥ down the rows."""
    files = {name: _read(path) for name, path in sources.items()}
    centres = [file.numbers(range(file.width)).ravel() for file in files.values()]
    values, shape = table.numbers(range(table.width)), tuple(map(len, centres))
    if values.squeeze().shape != tuple(n for n in shape if n > 1):
        raise InputError(
            f"{table.path} has shape {values.shape}, but the bins of {' and '.join(files)} "
            f"number {shape}"
        )
    axes = {}
    for (name, file), grid in zip(files.items(), np.meshgrid(*centres, indexing="ij"), strict=True):
        titled = {n: file.find(_wavenumber(AXES[n] + CENTRE)) for n in AXES if n != "k"}
        if any(columns for other, columns in titled.items() if other != name):
            raise InputError(f"{file.path} holds '{file.titles[0]}', not `{name}`")
        columns = titled.get(name) or file.find(_wavenumber(f"k{CENTRE}")) or {0: SILENT}
        axes[name] = file, columns, grid.reshape(-1, 1)
    return values.ravel(), axes


def _redshifts(table: Table, by_row: bool) -> Any:
    """From columns of redshift or frequency, or from a note such as `# z = 8`."""
    stated = []
    if by_row and (column := table.find(REDSHIFT)):
        stated.append(table.numbers(list(column))[:, 0])
    if by_row and (column := table.find(FREQUENCY)):
        megahertz = table.numbers(list(column))[:, 0] * list(column.values())
        stated.append(REST_FREQUENCY_MHZ / megahertz.clip(min=1e-9) - 1)
    if len(stated) == 2 and np.abs(stated[0] - stated[1]).max() > REDSHIFT_SLACK:
        raise InputError(f"{table.path}: its redshifts and frequencies disagree; keep one column")
    return stated[0] if stated else table.stated_number("z|redshift")


def _rounding(numbers: np.ndarray) -> np.ndarray:
    """Half a unit in the last digit that each was written with."""
    return np.array(
        [10.0 ** int(Decimal(str(number)).as_tuple().exponent) / 2 for number in numbers]
    )


def _h(table: Table, stated: Any, given: Units, h: float | None) -> float:
    """What turns the table's unit of k into 1/Mpc."""
    if not _settled(table, "little_h", stated, given.little_h, "whether lengths are in Mpc/h"):
        return 1.0
    noted = table.stated_number("h")
    if noted and h and not math.isclose(noted, h, rel_tol=0.01):
        raise InputError(
            f"{table.path} has h = {noted:g}, not {h:g}; convert it to 1/Mpc and Mpc^3"
        )
    return h or noted or HUBBLE


def _settled(table: Table, name: str, stated: Any, given: Any, choices: str) -> Any:
    """What the header states, or else what was given, unless a note contradicts that."""
    if stated == SILENT and given is None:
        raise InputError(f"{table.path}: its header does not say; give `{name}` ({choices})")
    if stated == SILENT:
        hints = {
            value for value, hint in HINTS[name].items() if re.search(hint, plain(table.notes))
        }
        stated = given if given in hints or not hints else min(hints)
    if given is not None and stated != given:
        raise InputError(f"{table.path} gives {stated} for `{name}`, not {given}; mend one of them")
    return stated
