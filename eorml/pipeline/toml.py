"""Reading a recipe's TOML, with overrides from the command line."""

import tomllib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

from eorml.plumbing.errors import InputError


def read_tables(path: str | Path, overrides: Sequence[str]) -> dict[str, Any]:
    try:
        tables = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read the recipe {path}: {error.strerror}") from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not valid UTF-8 TOML: {error}") from None
    return overridden(tables, overrides)


def overridden(tables: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    tables = deepcopy(tables)
    for override in [overrides] if isinstance(overrides, str) else overrides:
        _apply(tables, override)
    return tables


@contextmanager
def within(table: str) -> Iterator[None]:
    """Say which table of the recipe an error is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"[{table}] {error}") from None


def _apply(tables: dict[str, Any], override: str) -> None:
    path, equals, text = override.partition("=")
    *parents, key = (part.strip() for part in path.split("."))
    for parent in parents:
        if isinstance(tables, dict):
            tables = tables.setdefault(parent, {})
    if not equals or not key or not isinstance(tables, dict):
        raise InputError(f"cannot apply '{override}'; write it as table.key=value")
    try:
        tables[key] = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        tables[key] = text.strip()  # A shell has eaten the quotes round a word.
