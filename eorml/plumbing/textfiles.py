"""Tables in text files, as people and spreadsheets save them, read by declared columns."""

import csv
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from astropy import units

from eorml.plumbing.errors import InputError

MOST_BYTES = 200_000_000
UNDER = " | "  # Joins a title and the entry under it in a row of units.
NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eEdD][-+]?\d+)?")
COMMENT_LINE = re.compile(r"\s*#(?!DIV/0!|N/A|VALUE!|REF!|NUM!|NAME\?|NULL!)")
BEFORE_COMMENT = re.compile(r'((?:"[^"]*"|[^"])*?)(?:(?<=\d)\s+#|#\s|#$)')  # Not Ant#1.
TITLE = re.compile(r'(?:"[^"]*"| ?\[[^]]{0,40}]| ?\((?:[^()]|\([^)]{0,40}\)){0,40}\)|\S)+')
SUMMARY_ROW = re.compile(
    r"(grand |sub)?totals?\b.*|(sum|mean|average|avg|median|std|count):?", re.I
)
WORD_WITHOUT_NUMBER = re.compile(r"(?<![\w.])(?<!\d )[a-z]{2,}")  # The km of "in km", not "5 km".


@dataclass(frozen=True)
class Column:
    """A column that a reader looks for. Its title is a name, and then any unit."""

    names: str
    """A regular expression, in lower case."""
    units: Mapping[str, Any] = field(default_factory=lambda: {"": 1.0})
    """What each `spelling` of a unit means; "" is a title without one, and None is refused.

    Where "" means 1, a default, the table's notes must not speak of another unit.
    """

    def unit_in(self, title: str) -> str | None:
        """What follows the name, or None if the title is another column's."""
        named = re.match(f"(?:{self.names})(?![a-z])", plain(title))
        if named is None:
            return None
        spellings = set(map(spelling, named.string[named.end() :].split(UNDER))) - {""}
        return UNDER.join(spellings)


def plain(text: str) -> str:
    """In lower case, without superscripts or LaTeX."""
    return re.sub(r"[$\\{}]", "", unicodedata.normalize("NFKC", text).lower().replace("−", "-"))


def spelling(unit: str) -> str:
    """Without the punctuation that people differ in."""
    return re.sub(r"[][()^*_\s]", "", plain(unit)).strip("/-.,:")


def scales(default: units.UnitBase, *others: units.UnitBase) -> dict[str, float | None]:
    """The size in `default` of each unit, under every name that astropy has for it."""
    sizes = {name.lower(): unit.to(default) for unit in (default, *others) for name in unit.names}
    return {"": 1.0} | sizes | {f"{name}s": size for name, size in sizes.items()}


@dataclass(frozen=True)
class Table:
    path: Path
    titles: list[str]
    """One for each column, with any unit from a row of units; none if there is no header."""
    rows: dict[int, list[str]] = field(default_factory=dict)
    """Cells by line number."""
    notes: str = ""
    """The comments, any text above the header, and the entries of a column of units."""

    @property
    def width(self) -> int:
        return len(next(iter(self.rows.values())))

    def cells(self, column: int) -> list[str]:
        return [cells[column] for cells in self.rows.values()]

    def stated(self, name: str) -> str | None:
        """The value of a note such as `# coordsys=LOC`."""
        found = re.search(rf"(?:^|[#,;])\s?(?:{name}) ?[=:] ?(.+)", self.notes, re.I | re.M)
        return found and found[1].strip()

    def stated_number(self, name: str) -> float | None:
        value = re.split(r"[,;°]| deg", self.stated(name) or "")[0].strip()
        return _number(value) if NUMBER.fullmatch(value) else None

    def find(self, *columns: Column) -> dict[int, Any] | None:
        """Where each column is and what its unit means, if the header has them all."""
        matches = [
            {
                i: unit
                for i, title in enumerate(self.titles)
                if (unit := c.unit_in(title)) is not None
            }
            for c in columns
        ]
        if not all(matches):
            return None
        return dict(map(self._one_of, columns, matches))

    def _one_of(self, column: Column, matches: dict[int, str]) -> tuple[int, Any]:
        usable = [i for i, unit in matches.items() if column.units.get(unit) is not None]
        titles = " and ".join(f"'{self.titles[i]}'" for i in usable or matches)
        if len(usable) > 1:
            raise InputError(f"{self.path}: {titles} could be one column; rename one")
        if not usable:
            known = ", ".join(
                [name for name, size in column.units.items() if name and size is not None][:8]
            )
            raise InputError(f"{self.path}: {titles} has an unknown unit; eorml knows {known}")
        if not matches[usable[0]] and column.units[""] == 1:
            self._require_default_unit(column)
        return usable[0], column.units[matches[usable[0]]]

    def unnamed(self, *columns: Column) -> dict[int, Any]:
        """Like `find`, for a table without a header, whose columns must be these, in this order."""
        for line in plain(self.notes).splitlines():
            named = (re.search(rf"\b(?=\w\w)(?:{column.names})\b", line) for column in columns)
            if (places := [name.start() for name in named if name]) != sorted(places):
                raise InputError(f"{self.path}: '{line}' is not a header; give one name a column")
        for column in columns:
            self._require_default_unit(column)
        return {i: column.units[""] for i, column in enumerate(columns)}

    def _require_default_unit(self, column: Column) -> None:
        for word in WORD_WITHOUT_NUMBER.findall(plain(self.notes)):
            if column.units.get(word, column.units[""]) != column.units[""]:
                raise InputError(
                    f"{self.path} mentions the unit '{word}' outside its header; "
                    "write each column's unit after its name, in brackets"
                )

    def numbers(self, columns: Sequence[int]) -> np.ndarray:
        """(rows, columns) finite values."""
        values = np.array([[_number(cells[c]) for c in columns] for cells in self.rows.values()])
        if len(bad := np.argwhere(~(np.abs(values) < 1e100))):
            line = list(self.rows)[bad[0, 0]]
            raise InputError(
                f"{self.path}, line {line}: '{self.rows[line][columns[bad[0, 1]]]}' is not a "
                "number; write numbers such as -1234.5"
            )
        return values

    def measured(self, columns: Mapping[int, float]) -> np.ndarray:
        """The values of the columns that `find` gave, in their default units."""
        values = self.numbers(list(columns))
        last, total = values[-1], values[:-1].sum(0)
        if len(values) > 3 and last[:2].all() and np.allclose(last, total, rtol=1e-5):
            raise InputError(f"{self.path}, line {max(self.rows)} is a row of totals; delete it")
        return values * list(columns.values())


def read_table(path: Path, *columns: Column) -> Table:
    """Read cells parted by commas, semicolons, tabs or spaces.

    The header is the line that names the declared columns. Every line below it is a row, apart
    from comments and a row of units.
    """
    try:
        if path.stat().st_size > MOST_BYTES:
            raise InputError(f"{path} is over {MOST_BYTES / 1e6:.0f} MB, too large for a table")
        lines = path.read_text(encoding="utf-8-sig").replace("−", "-").split("\n")
        return _table(path, lines, columns)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except csv.Error as error:
        raise InputError(f"{path} is not a table: {error}") from None


def _table(path: Path, lines: list[str], columns: Sequence[Column]) -> Table:
    texts = list(map(_without_comment, lines))
    delimiter = next(filter(None, map(_delimiter, reversed(texts))), "")
    if not delimiter or not (records := dict(_records(texts, delimiter))):
        raise InputError(f"{path} has no rows of numbers; save it as a table of text")
    last = next((cells for cells in reversed(records.values()) if _numeric(cells)), [])
    start = next(line for line, cells in records.items() if _is_data(cells, last))
    above = {n: texts[n - 1] or lines[n - 1].replace("#", "") for n in range(1, start)}
    head = _head(above, set(records), last, columns, delimiter)
    top = min(head, default=start)
    rows = {line: cells for line, cells in records.items() if line >= top and line not in head}

    aligned = _aligned(path, head | rows, delimiter)
    filled = [i for i in range(len(aligned[start])) if any(aligned[line][i] for line in rows)]
    rows = {line: [aligned[line][i] for i in filled] for line in rows}
    titles = [UNDER.join(_filled([aligned[line][i] for line in head])) for i in filled if head]
    totals = [line for line, cells in rows.items() if any(map(SUMMARY_ROW.fullmatch, cells))]
    if 0 < len(totals) < len(rows):
        raise InputError(f"{path}, line {totals[0]} sums up other rows; start it with #")

    notes = []
    for line, (whole, text) in enumerate(zip(lines, texts, strict=True), 1):
        if text or line not in head:  # A commented header is no note.
            notes.append(whole if line < top else whole.removeprefix(text))
    for i, title in enumerate(titles):
        if re.search("(?<![a-z])units?$", title.lower()):
            notes += sorted({cells[i] for cells in rows.values()})
    return Table(path, titles, rows, "\n".join(" ".join(note.split()) for note in notes if note))


def _without_comment(line: str) -> str:
    if "#" not in line:
        return line
    if COMMENT_LINE.match(line):
        return ""
    return before[1] if (before := BEFORE_COMMENT.match(line)) else line


def _records(texts: Sequence[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not empty, by the line that they start on."""
    if delimiter == " ":
        texts = [" ".join(text.split()) for text in texts]
    reader = csv.reader((f"{text}\n" for text in texts), delimiter=delimiter, skipinitialspace=True)
    line = 1
    for record in reader:
        cells = [cell.strip() for cell in record]
        if reader.line_num > line and any(re.search(r"\d", c.partition("\n")[2]) for c in cells):
            raise csv.Error(f"a quote on line {line} is not closed there")
        if any(cells):
            yield line, cells
        line = reader.line_num + 1


def _split(text: str, delimiter: str) -> list[str]:
    return next(_records([text], delimiter), (0, []))[1]


def _delimiter(text: str) -> str | None:
    """What parts the numbers of this line, if it has any."""
    counts = {mark: _numeric(_split(text, mark)) for mark in ";\t," if mark in text.strip()}
    spaced = _numeric(_split(text, " "))
    if max(counts.values(), default=0) >= min(max(spaced, 1), 2):
        return max(counts, key=counts.__getitem__)
    return " " if spaced else None


def _number(cell: str) -> float:
    return float(cell.lower().replace("d", "e")) if NUMBER.fullmatch(cell) else np.nan


def _numeric(cells: list[str]) -> int:
    """Numbers with a decimal comma count here, so that their rows are refused by name."""
    return sum(bool(NUMBER.fullmatch(cell.replace(",", "."))) for cell in cells)


def _filled(cells: list[str]) -> list[str]:
    return list(filter(None, cells))


def _is_data(cells: list[str], last: list[str]) -> bool:
    """Whether a row is mostly numbers, or is like the last row."""
    numeric, filled = _numeric(cells), len(_filled(cells))
    return numeric >= min(filled, max(2, filled / 2)) or (
        numeric >= _numeric(last) and filled >= len(_filled(last))
    )


def _head(
    above: dict[int, str],
    uncommented: set[int],
    last: list[str],
    columns: Sequence[Column],
    delimiter: str,
) -> dict[int, list[str]]:
    """The header and any row of units, by line, among the lines `above` the data.

    The header is the line that best names the columns, or else the last with a word for each.
    """
    candidates: list[tuple[tuple[int, ...], int, list[str]]] = []
    for line, text in above.items():
        words = [word.strip('"') for word in TITLE.findall(" ".join(text.split()))]
        for titles in (*(_split(text, mark) for mark in ";\t," if mark in text), words):
            fits = len(titles) == len(last) or len(_filled(titles)) == len(_filled(last))
            named = sum(any(c.unit_in(title) is not None for c in columns) for title in titles)
            declared = named >= min(2, len(columns)) and not _numeric(titles)
            if declared and (fits or line in uncommented):
                candidates.append(((1, fits, line in uncommented, named), line, titles))
            elif fits and len(_filled(titles)) > max(len(last) - 2, _numeric(titles)):
                candidates.append(((0, named), line, titles))
    if not candidates:
        return {}
    _, top, titles = max(candidates, key=lambda candidate: candidate[:2])
    known = {unit for column in columns for unit in column.units if unit}
    for line in range(top + 1, max(above) + 1):
        cells = _split(above[line], delimiter)
        said = {
            spelling(cell) for cell, value in zip(cells, last, strict=False) if _numeric([value])
        }
        if line in uncommented:  # Words above the numbers, or only dashes.
            are_units = any(said) or not any(map(spelling, cells))
        else:
            are_units = len(cells) == len(last) and bool(said & known)
        if cells and are_units and not _numeric(cells):
            return {top: titles, line: cells}
    return {top: titles}


def _aligned(path: Path, rows: dict[int, list[str]], delimiter: str) -> dict[int, list[str]]:
    """Rows of one length. Tabs may only line columns up, and spreadsheets pad rows."""
    if len(set(map(len, rows.values()))) > 1 and delimiter == "\t":
        rows = {line: _filled(cells) for line, cells in rows.items()}
    if len(set(map(len, rows.values()))) > 1:
        ends = {line: max(i for i, c in enumerate(cells) if c) for line, cells in rows.items()}
        rows = {line: cells[: ends[line] + 1] for line, cells in rows.items()}
    first = min(rows)
    for line, cells in rows.items():
        if len(cells) != len(rows[first]):
            raise InputError(
                f"{path}: line {line} has {len(cells)} values but line {first} has "
                f"{len(rows[first])}; mend it, or start it with # to leave it out"
            )
    return rows
