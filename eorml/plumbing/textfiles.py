"""Tables of numbers in text files, as people and spreadsheets save them."""

import csv
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from eorml.plumbing.errors import InputError

NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eEdD][-+]?\d+)?")
COMMENT = re.compile(r"#(?!DIV/0!|N/A|VALUE!|REF!|NUM!|NAME\?|NULL!)")  # Not a spreadsheet's error.


@dataclass(frozen=True)
class TextTable:
    path: Path
    header: list[str]
    """The last line of words above the data, in lower case; empty unless it has a word a column."""
    rows: dict[int, list[str]]
    """Cells by line number."""

    @property
    def width(self) -> int:
        return len(next(iter(self.rows.values())))

    def find(self, *wanted: tuple[str, Mapping[str, float]]) -> dict[int, float] | None:
        """The column and scale for each (names, units), if the header has them all.

        A column is called by one of the `|`-parted names, alone or followed by one of the units.
        """
        words = [re.findall("[a-z]+", title) or [""] for title in self.header]
        named = [
            [i for i, w in enumerate(words) if w[0] in names.split("|")] for names, _ in wanted
        ]
        if not all(named):
            return None
        scales: dict[int, float] = {}
        for columns, (_, units) in zip(named, wanted, strict=True):
            known = {i: {"": 1.0, **units}.get(" ".join(words[i][1:])) for i in columns}
            usable = {i: scale for i, scale in known.items() if scale}
            if len(usable) != 1:
                titles = " and ".join(f"'{self.header[i]}'" for i in usable or columns)
                problem = "could be one column; rename one" if usable else "has an unknown unit"
                raise InputError(f"{self.path}: {titles} {problem}. Units: {', '.join(units)}")
            scales |= usable
        return scales

    def numbers(self, columns: list[int], rows: Iterable[int] | None = None) -> np.ndarray:
        """(rows, columns) values, of all rows or of those at these positions."""
        picked = self._items if rows is None else [self._items[row] for row in rows]
        for line, cells in picked:
            for column in columns:
                if not NUMBER.fullmatch(cells[column]):
                    raise InputError(
                        f"{self.path}, line {line}: '{cells[column]}' is not a number; "
                        "write numbers such as -1234.5"
                    )
        return np.array(
            [[float(cells[c].lower().replace("d", "e")) for c in columns] for _, cells in picked]
        ).reshape(-1, len(columns))

    @cached_property
    def _items(self) -> list[tuple[int, list[str]]]:
        return list(self.rows.items())


def read_table(path: Path, *, narrow: bool = False, below: str | None = None) -> TextTable:
    """Read cells parted by commas, semicolons, tabs or spaces, below any titles and a header.

    Args:
        narrow: a row may be a single number.
        below: a word of the header, for a table whose rows are not mostly numbers.
    """
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    above: list[list[str]] = []
    rows: dict[int, list[str]] = {}
    for line, content in enumerate(text.replace("−", "-").splitlines(), 1):
        data, comment, *_ = *COMMENT.split(content, 1), ""
        cells = _cells(data)
        filled = sum(map(bool, cells))
        # Numbers with a decimal comma count as data here, so that they are refused by name.
        numeric = sum(bool(NUMBER.fullmatch(cell.replace(",", "."))) for cell in cells)
        starts = numeric >= (1 if narrow and filled == 1 else 2) and 2 * numeric >= filled
        if below:
            starts = any(below in words and len(words) > 1 for words in above[-1:]) and numeric > 0
        if cells and (rows or starts):
            rows[line] = cells
        elif not rows and (words := cells or _cells(comment.replace("#", ""))):
            above.append([word.lower() for word in words])
    if not rows and below:
        raise InputError(f"{path} has no rows below a header with a column `{below}`; add one")
    if not rows:
        raise InputError(f"{path} has no rows of numbers; save it as a table of text")
    # Spreadsheets pad a table with empty columns.
    widest = max(map(len, rows.values()))
    empty = {i for i in range(widest) if not any(any(cells[i : i + 1]) for cells in rows.values())}
    rows = {line: _without(cells, empty) for line, cells in rows.items()}
    above = [_without(words, empty) for words in above]
    first, width = next((line, len(cells)) for line, cells in rows.items())
    for line, cells in rows.items():
        if len(cells) != width:
            raise InputError(
                f"{path}: line {line} has {len(cells)} values but line {first} has {width}; "
                "mend it, or start it with # to leave it out"
            )
    titled = (words for words in above[::-1] if len(words) >= width and not any(words[width:]))
    header = next(
        (words[:width] for words in titled if sum(map(bool, words)) >= max(1, width - 1)), []
    )
    if below and below not in header:
        raise InputError(f"{path}: its header must name each of its {width} columns")
    return TextTable(path, header, rows)


def _cells(line: str) -> list[str]:
    separator = next((mark for mark in ";\t," if mark in line.strip()), None)
    # A unit in brackets belongs to the name before it.
    words = re.findall(r'(?:"[^"]*"|\s*\[[^]]*]|\s*\((?:[^()]|\([^)]*\))*\)|\S)+', line)
    parts = (
        next(csv.reader([line], delimiter=separator, skipinitialspace=True)) if separator else words
    )
    cells = [part.strip().strip('"').strip() for part in parts]
    # Several tabs may only line columns up.
    return cells if any(cells) and separator != "\t" else list(filter(None, cells))


def _without(cells: list[str], columns: set[int]) -> list[str]:
    return [cell for index, cell in enumerate(cells) if index not in columns]
