"""Which 21cmFAST inputs the torch engine honours, and refusals for the rest."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from astropy.cosmology import FLRW
from torch import Tensor

from eorml.cosmology import planck
from eorml.plumbing.errors import InputError, unknown
from eorml.sky.fast.tables import COSMOLOGY, Tables, tables_for
from eorml.sky.parameters import OURS, canonical
from eorml.sky.request import Request

# The values of the `simple` template. Sources are in the order of the columns of a batch.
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
LOG10_M_TURN_RANGE = (6.0, 12.0)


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

    @property
    def cosmology(self) -> FLRW:
        return planck(*(self.tables.inputs[name] for name in ("hlittle", "OMm", "OMb")))


def resolved(values: Mapping[str, Any]) -> dict[str, Any]:
    """Every input that the engine reads, with `values` in place of the template's."""
    return SOURCES | NUMERICS | COSMOLOGY | dict(values)


def require_variable(names: Iterable[str]) -> None:
    """Refuse to vary anything that would need new tables or a new grid for every sky."""
    for name in names:
        if name != "redshift" and canonical(name) not in SOURCES:
            _require_known(canonical(name))
            raise InputError(
                f"the torch engine varies only the sources and the redshift; fix {name}, "
                "or use engine '21cmfast'"
            )


def _require_known(name: str) -> None:
    if name in resolved({"DIM": None}):
        return
    if name == name.lower():
        raise unknown("parameter", name, [*OURS, "redshift"])
    raise InputError(
        f"the torch engine has only the physics of the 'simple' template and no {name}; "
        "use engine '21cmfast'"
    )


def split_inputs(
    request: Request, rows: Sequence[Mapping[str, Any]], tables: Path | None
) -> tuple[Settings, Tensor]:
    """The settings that a batch shares, and its source parameters as (batch, len(SOURCES))."""
    if request.template.lower() != "simple":
        raise InputError(
            f"the torch engine has only the physics of the 'simple' template, not "
            f"'{request.template}'; use engine '21cmfast'"
        )
    for name, value in rows[0].items():
        _require_known(name)
        if isinstance(value, str):
            raise InputError(f"{name} must be a number, not {value!r}")
    require_variable(name for name in rows[0] if any(row[name] != rows[0][name] for row in rows))
    sources = torch.tensor(
        [[row.get(name, value) for name, value in SOURCES.items()] for row in rows],
        dtype=torch.float64,
    )
    low, high = LOG10_M_TURN_RANGE
    for turnover, photons in sources[:, 4:].tolist():
        if not low <= turnover <= high:
            raise InputError(
                f"log10_m_turn = {turnover:g} is outside the torch engine's {low:g} to {high:g}"
            )
        if photons <= 0:
            raise InputError(f"POP2_ION must be positive, not {photons:g}")
    return _settings(request, resolved(rows[0]), tables), sources


def _settings(request: Request, values: Mapping[str, Any], tables: Path | None) -> Settings:
    for name in (*NUMERICS, *COSMOLOGY):
        if values[name] <= (floor := int(name.endswith("FACTOR"))):
            raise InputError(f"{name} must be above {floor}, not {values[name]:g}")
    refinement = (
        values["DIM"] / request.cells if "DIM" in values else values["HIRES_TO_LOWRES_FACTOR"]
    )
    if refinement != int(refinement) or refinement < 2:
        raise InputError(
            f"the torch engine needs 2, 3, 4, ... particles along a cell, not {refinement:g}; "
            "change DIM or HIRES_TO_LOWRES_FACTOR"
        )
    radius = values["R_BUBBLE_MAX"]
    if radius > request.box_mpc / 3:
        raise request.too_small(radius)
    if radius < max(values["R_BUBBLE_MIN"], NUMERICS["R_BUBBLE_MIN"] * request.cell_mpc):
        raise InputError(f"R_BUBBLE_MAX = {radius:g} Mpc is below the scale of a cell; raise it")
    return Settings(
        tables_for(tuple((name, values[name]) for name in COSMOLOGY), tables),
        int(refinement),
        radius,
        values["R_BUBBLE_MIN"],
        values["DELTA_R_HII_FACTOR"],
        values["ZPRIME_STEP_FACTOR"],
        values["MAX_DVDR"],
    )
