"""Reading a recipe's TOML, with overrides from the command line."""

import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

from eorml.plumbing.errors import InputError

LARGEST_BYTES = 2**20
DEEPEST = 12


def read_tables(path: str | Path, overrides: Sequence[str]) -> dict[str, Any]:
    try:
        with Path(path).open("rb") as file:
            content = file.read(LARGEST_BYTES + 1)
        if len(content) > LARGEST_BYTES:
            raise ValueError("it is over 1 MB long")
        tables = tomllib.loads(content.decode("utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read the recipe {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a recipe in UTF-8 TOML: {error}") from None
    return overridden(tables, overrides)


def overridden(tables: Mapping[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """A copy of the tables, with overrides such as "campaign.size=500" applied in turn."""
    _require_shallow(tables)
    changed = deepcopy(dict(tables))
    for override in [overrides] if isinstance(overrides, str) else overrides:
        _apply(changed, override)
    _require_shallow(changed)
    return changed


@contextmanager
def within(table: str) -> Iterator[None]:
    """Say which table of the recipe an error is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"[{table}] {error}") from None


def _apply(tables: dict[str, Any], override: str) -> None:
    path, _, text = override.partition("=")
    keys = _parsed(f"{path} = 0")
    if not keys or not text.strip() or "\n" in override.strip():
        raise InputError(f"cannot apply {override!r}; write it as table.key=value, on one line")
    ((key, rest),) = keys.items()
    while rest:
        tables = tables.setdefault(key, {})
        if not isinstance(tables, dict):
            raise InputError(f"cannot apply {override!r}, because {key} is not a table")
        ((key, rest),) = rest.items()
    # What is not TOML is a word whose quotes the shell has removed.
    tables[key] = _parsed(f"value = {text}").get("value", text.strip())


def _parsed(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError):
        return {}


def _require_shallow(value: Any, depth: int = 0) -> None:
    if depth > DEEPEST:
        raise InputError(f"a recipe's tables and lists may be nested {DEEPEST} deep, and no more")
    if isinstance(value, Mapping | list):
        for inner in value.values() if isinstance(value, Mapping) else value:
            _require_shallow(inner, depth + 1)
