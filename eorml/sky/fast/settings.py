"""The inputs that the torch engine honours for each template, and refusals for the rest."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from astropy.cosmology import FLRW
from torch import Tensor

from eorml.cosmology import planck
from eorml.plumbing.errors import InputError, RangeError, unknown
from eorml.sky.fast.tables import COSMOLOGY, Tables, tables_for, with_atomic_data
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
NARROWER = {
    "M_TURN": Range(6, 12),
    "ION_Tvir_MIN": Range(3, 7),
    "t_STAR": Range(1e-6, 1),
    "L_X": Range(0, 45),
    "NU_X_THRESH": Range(100),
    "X_RAY_SPEC_INDEX": Range(-5, 10),
    "NU_X_BAND_MAX": Range(100, above=True),
    "NU_X_MAX": Range(1000, 1e5),
    "Z_HEAT_MAX": Range(10, 60),
    "N_STEP_TS": Range(3, 200),
    "R_MAX_TS": Range(0, 1500, above=True),
    "CLUMPING_FACTOR": Range(0, above=True),
    "ALPHA_UVB": Range(0, above=True),
    "Y_He": Range(0.01, 0.5),
}
"""Where this engine's tables span less than the `ranges.RANGES` of both engines."""
CHOICES: dict[str, tuple[str | bool, ...]] = {
    "M_MIN_in_Mass": (True, False),
    "USE_CMB_HEATING": (True, False),
    "USE_LYA_HEATING": (True, False),
    "PHOTON_CONS_TYPE": ("no-photoncons", "z-photoncons"),
}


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
    spin_temperature: bool = False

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
        if self.spin_temperature:
            thresholds = sources[:, list(self.sources).index("NU_X_THRESH")]
            _require_x_rays(request, settings.inputs, thresholds.max())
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
PARK19 = Inputs(
    SOURCES | {"t_STAR": 0.5, "L_X": 40.5, "NU_X_THRESH": 500.0, "X_RAY_SPEC_INDEX": 1.0},
    NUMERICS
    | {
        "R_BUBBLE_MAX": 50.0,
        "USE_CMB_HEATING": False,
        "USE_LYA_HEATING": False,
        "Z_HEAT_MAX": 35.0,
        "N_STEP_TS": 40,
        "R_MAX_TS": 500.0,
        "NU_X_BAND_MAX": 2000.0,
        "NU_X_MAX": 10000.0,
        "CLUMPING_FACTOR": 2.0,
        "ALPHA_UVB": 5.0,
        "Y_He": 0.24,
        "PHOTON_CONS_TYPE": "no-photoncons",
    },
    spin_temperature=True,
)
LATEST = replace(PARK19, shared={**PARK19.shared, "USE_CMB_HEATING": True, "USE_LYA_HEATING": True})


def _require_choice(name: str, value: object) -> None:
    if value not in CHOICES[name]:
        allowed = " or ".join(json.dumps(choice) for choice in CHOICES[name])
        raise InputError(f"the torch engine takes {name} = {allowed}, not {value!r}")


def _require_x_rays(request: Request, values: Values, threshold_ev: float) -> None:
    band, hardest = values["NU_X_BAND_MAX"], values["NU_X_MAX"]
    if band > hardest:
        raise RangeError(f"NU_X_BAND_MAX = {band:g} eV must not exceed NU_X_MAX = {hardest:g} eV")
    if threshold_ev >= band:
        raise RangeError(
            f"e0_ev = {threshold_ev:g} must be below NU_X_BAND_MAX = {band:g} eV, the top of the "
            "band in which the X-ray luminosity is given"
        )
    if values["R_MAX_TS"] <= request.cell_mpc:
        raise RangeError(f"R_MAX_TS must exceed a cell, {request.cell_mpc:.3g} Mpc; raise it")
    if values["N_STEP_TS"] % 1:
        raise InputError(f"N_STEP_TS must be a whole number, not {values['N_STEP_TS']:g}")
    if values["PHOTON_CONS_TYPE"] != "no-photoncons" and request.redshift < 3.5:
        raise RangeError("photon conservation is calibrated down to z = 3.5; raise the redshift")


@lru_cache(maxsize=64)
def _settings(
    inputs: Inputs, request: Request, given: tuple[tuple[str, Any], ...], tables: Path | None
) -> Settings:
    values = {**inputs.shared, **COSMOLOGY}
    for name, value in given:
        inputs.require_known(request, name)
        if name in CHOICES:
            _require_choice(name, value)
        else:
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
    cosmological = tables_for(tuple((name, values[name]) for name in COSMOLOGY), tables)
    return Settings(
        with_atomic_data(cosmological) if inputs.spin_temperature else cosmological,
        int(refinement),
        values["R_BUBBLE_MAX"],
        values["R_BUBBLE_MIN"],
        values["DELTA_R_HII_FACTOR"],
        values["ZPRIME_STEP_FACTOR"],
        values["MAX_DVDR"],
        request.physics_version,
        values,
    )
