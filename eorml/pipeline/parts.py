"""A recipe's sky, steps and summaries, built from their tables."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from eorml.compression.compressor import Compressor
from eorml.cube import Cube
from eorml.instrument.foregrounds import Foregrounds
from eorml.instrument.telescope import Telescope
from eorml.instrument.wedge import Wedge
from eorml.io.library import Library
from eorml.pipeline.network import Compression, Reconstruction
from eorml.pipeline.sections import Imnn, Reconstructed
from eorml.pipeline.toml import within
from eorml.pipeline.user_code import UserFunction
from eorml.plumbing.errors import InputError, unknown
from eorml.plumbing.record import Record
from eorml.protocols import Measurement, Step, Summary, as_summary
from eorml.sky.gaussian import GaussianSky
from eorml.sky.simulator import Simulator
from eorml.summaries.combined import After, Concatenate
from eorml.summaries.kinds import KINDS

Kinds = Mapping[str, type[Any]]
Built = TypeVar("Built", bound=Record)

SKIES: Kinds = {
    "simulator": Simulator,
    "gaussian": GaussianSky,
    "library": Library,
    "custom": UserFunction,
}
STEPS: Kinds = {
    "foregrounds": Foregrounds,
    "telescope": Telescope,
    "wedge": Wedge,
    "reconstructor": Reconstruction,
}
PLAIN: Kinds = {**KINDS, "compressor": Compression, "custom": UserFunction}
SUMMARIES: Kinds = {**PLAIN, "reconstructed": Reconstructed, "imnn": Imnn}
FILE_KEYS = ("template", "tables", "array", "sefd", "function", "weights", "table")


@dataclass(frozen=True)
class Untrained(Summary):
    """Holds an IMNN's place among the summaries until a run has trained it."""

    settings: Imnn
    summary: Summary

    def __call__(self, cube: Cube) -> Measurement:
        raise InputError("this IMNN is not trained; run the recipe, and load it from `learned/`")


def build(record: type[Built], table: Mapping[str, Any], folder: Path) -> Built:
    """The record with the table's keys. Files that they name are looked for in `folder` first."""
    beside = {key: str(folder / table[key]) for key, file in _files(table) if _has(folder, file)}
    return record(**{**table, **beside})


def files_found(tables: Any, folder: Path) -> int:
    """How many of the files that a recipe names are in `folder`."""
    if isinstance(tables, list):
        return sum(files_found(table, folder) for table in tables)
    if not isinstance(tables, dict):
        return 0
    here = sum(_has(folder, file) for _, file in _files(tables))
    return here + files_found(list(tables.values()), folder)


def simulator_of(table: Mapping[str, Any], folder: Path) -> Any:
    with within("sky"):
        return _of_kind(table, SKIES, folder, default="simulator")


def steps_of(tables: Mapping[str, Any], folder: Path) -> dict[str, Step]:
    """By their tables' names, in the order in which they act."""
    steps = {}
    for name, record in STEPS.items():
        if name in tables:
            with within(name):
                step = build(record, tables[name], folder)
                steps[name] = step.load() if name == "reconstructor" else step
    return steps


def summaries_of(table: Mapping[str, Any], folder: Path) -> dict[str, Summary]:
    """By name. That of a lone [summary] table is "summary"."""
    several = all(isinstance(value, dict) for value in table.values())
    named = table if several else {"summary": table}
    return {name: _summary(heading(name), part, SUMMARIES, folder) for name, part in named.items()}


def heading(name: str) -> str:
    """That of a summary's table."""
    return name if name == "summary" else f"summary.{name}"


def _summary(title: str, table: Mapping[str, Any], kinds: Kinds, folder: Path) -> Summary:
    with within(title):
        settings = _of_kind(table, kinds, folder)
        if table.get("kind") == "compressor":
            return Compressor.load(settings.weights)
    if "of" not in table:
        return as_summary(settings)
    parts = [_summary(f"{title}.of", part, PLAIN, folder) for part in settings.of]
    inner = Concatenate(*parts) if len(parts) > 1 else parts[0]
    with within(title):
        return (
            Untrained(settings, inner) if table["kind"] == "imnn" else After(settings.load(), inner)
        )


def _of_kind(table: Mapping[str, Any], kinds: Kinds, folder: Path, default: str = "") -> Any:
    settings = dict(table)
    kind = str(settings.pop("kind", "custom" if "function" in table else default))
    if not kind:
        raise InputError(f"kind is missing; choose from {', '.join(kinds)}")
    if kind not in kinds:
        raise unknown("kind", kind, kinds)
    return build(kinds[kind], settings, folder)


def _files(table: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """The keys that may name a file, each with that file."""
    for key in FILE_KEYS:
        if isinstance(value := table.get(key), str):
            yield key, value.rpartition(":")[0] if key == "function" else value


def _has(folder: Path, file: str) -> bool:
    return os.path.isfile(folder / file)  # noqa: PTH113 (Path's raises in an unreadable folder.)
