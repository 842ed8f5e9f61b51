"""The inputs that the torch engine honours for each template, and refusals for the rest."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from astropy.cosmology import FLRW
from torch import Tensor

from eorml.cosmology import planck
from eorml.plumbing.errors import InputError, unknown
from eorml.sky.fast.tables import COSMOLOGY, Tables, tables_for
from eorml.sky.haloes import log10_turnover_floor
from eorml.sky.parameters import OURS, canonical
from eorml.sky.ranges import Range, require_consistent
from eorml.sky.request import Columns, Request, Values

# The values of the `simple` template.
SOURCES = {
    "F_STAR10": -1.3,
    "ALPHA_STAR": 0.5,
    "F_ESC10": -1.0,
    "ALPHA_ESC": -0.5,
    "M_TURN": 8.7,
    "POP2_ION": 5000.0,
}
NUMERICS = {
    "HIRES_TO_LOWRES_FACTOR": 3,
    "R_BUBBLE_MAX": 15.0,
    "R_BUBBLE_MIN": 0.620350491,
    "DELTA_R_HII_FACTOR": 1.1,
    "ZPRIME_STEP_FACTOR": 1.02,
    "MAX_DVDR": 0.2,
}
NARROWER = {"M_TURN": Range(6, 12), "ION_Tvir_MIN": Range(3, 7)}
"""Where this engine's tables span less than the `ranges.RANGES` of both engines."""


@dataclass(frozen=True)
class Settings:
    """Everything besides the box and the sources."""

    tables: Tables
    refinement: int
    """Particles along each side of a cell."""
    largest_radius_mpc: float
    smallest_radius_mpc: float
    radius_step: float
    node_step: float
    max_dvdr: float
    physics_version: str = "4.1"
    """The release of 21cmFAST to follow, where 4.1 and 4.3 differ."""
    inputs: Values = field(default_factory=dict, hash=False)
    """Every input that a batch shares, by its canonical name."""

    @property
    def cosmology(self) -> FLRW:
        return planck(*(self.tables.inputs[name] for name in ("hlittle", "OMm", "OMb")))

    def log10_turnover_floor(self, redshift: float) -> float:
        """The least turnover mass at this redshift; −∞ under 21cmFAST 4.1."""
        return log10_turnover_floor(self.tables.inputs, redshift, self.physics_version)


@dataclass(frozen=True, eq=False)
class Inputs:
    """The inputs of one template, with its values for them."""

    sources: Mapping[str, float]
    """Those that can vary within a batch, in the order of its columns."""
    shared: Values
    """Those that can only be fixed. The cosmology and `DIM` always can."""

    def resolved(self, values: Values) -> dict[str, Any]:
        """Every input that the engine reads, with `values` in place of the template's."""
        return {**self.sources, **self.shared, **COSMOLOGY, **values}

    def require_variable(self, request: Request, names: Iterable[str]) -> None:
        """Refuse to vary anything that would need new tables or a new grid for every sky."""
        for name in names:
            if name != "redshift" and canonical(name) not in self.sources:
                self.require_known(request, canonical(name))
                raise InputError(
                    f"the torch engine varies only the sources and the redshift; fix {name}, "
                    "or use engine '21cmfast'"
                )

    def split(
        self, request: Request, values: Values, columns: Columns, rows: int, tables: Path | None
    ) -> tuple[Settings, Tensor]:
        """The settings that a batch shares, and its source parameters as (rows, sources)."""
        others = {name: column for name, column in columns.items() if name not in self.sources}
        self.require_variable(request, [name for name in others if len(set(others[name])) > 1])
        given = {**values, **columns} | {name: others[name][0].item() for name in others}
        sources = np.empty((rows, len(self.sources)))
        for index, (name, default) in enumerate(self.sources.items()):
            column = given.pop(name, default)
            NARROWER.get(name, Range()).require(name, column, "the torch engine's range,")
            sources[:, index] = column
        settings = _settings(self, request, tuple(sorted(given.items())), tables)
        return settings, torch.from_numpy(sources)

    def require_known(self, request: Request, name: str) -> None:
        """Refuse an input that this template does not read."""
        if name in self.resolved({"DIM": None}):
            return
        if name == name.lower():
            raise unknown("parameter", name, [*OURS, "redshift"])
        raise InputError(
            f"the torch engine's template '{request.template}' has no {name}; use engine '21cmfast'"
        )


SIMPLE = Inputs(SOURCES, NUMERICS)
CONST_ZETA = Inputs(
    {"HII_EFF_FACTOR": 30.0, "M_TURN": 8.7, "ION_Tvir_MIN": 4.69897},
    NUMERICS | {"M_MIN_in_Mass": True},
)


@lru_cache(maxsize=64)
def _settings(
    inputs: Inputs, request: Request, given: tuple[tuple[str, Any], ...], tables: Path | None
) -> Settings:
    values = {**inputs.shared, **COSMOLOGY}
    for name, value in given:
        inputs.require_known(request, name)
        if not isinstance(values.get(name), str | bool):
            NARROWER.get(name, Range()).require(name, value, "the torch engine's range,")
        values[name] = value
    refinement = (
        values["DIM"] / request.cells if "DIM" in values else values["HIRES_TO_LOWRES_FACTOR"]
    )
    if refinement != math.floor(refinement) or refinement < 2:
        raise InputError(
            f"the torch engine needs 2, 3, 4, ... particles along a cell, not {refinement:g}; "
            "change DIM or HIRES_TO_LOWRES_FACTOR"
        )
    if values["R_BUBBLE_MAX"] > request.box_mpc / 3:
        raise request.too_small(values["R_BUBBLE_MAX"])
    require_consistent(request, values)
    return Settings(
        tables_for(tuple((name, values[name]) for name in COSMOLOGY), tables),
        int(refinement),
        values["R_BUBBLE_MAX"],
        values["R_BUBBLE_MIN"],
        values["DELTA_R_HII_FACTOR"],
        values["ZPRIME_STEP_FACTOR"],
        values["MAX_DVDR"],
        request.physics_version,
        values,
    )
