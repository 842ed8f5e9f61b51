"""The values that inputs may take. Both engines refuse the same ones.

Outside them 21cmFAST crashes, loops for ever, or returns a sky that means nothing.
"""

import math
from dataclasses import dataclass

import numpy as np

from eorml.plumbing.errors import InputError, RangeError
from eorml.sky.haloes import log10_turnover_floor
from eorml.sky.parameters import Physics, spoken
from eorml.sky.request import UV_REDSHIFTS, Request, Values

CELL_RADIUS = 0.620350491  # Of the sphere with a cell's volume, in cells.


@dataclass(frozen=True)
class Range:
    """The finite values from `low` to `high`, both included unless `above` is set."""

    low: float = -math.inf
    high: float = math.inf
    above: bool = False
    """Whether `low` itself is left out."""

    def require(self, name: str, values: float | np.ndarray, whose: str = "its range,") -> None:
        """Refuse one value, or a column of them, that is outside."""
        array = np.asarray(values)
        if array.dtype.kind not in "iuf":
            raise InputError(f"{spoken(name)} must be a number, not {array.ravel().tolist()[0]!r}")
        inside = (array > self.low) if self.above else (array >= self.low)
        inside &= (array <= self.high) & np.isfinite(array)
        if not inside.all():
            raise RangeError(f"{spoken(name)} = {array[~inside][0]:g} is outside {whose} {self}")

    def __str__(self) -> str:
        if self.low == self.high:
            return f"which is only {self.low:g}"
        if self.high == math.inf:
            return f"above {self.low:g}"
        return f"{self.low:g}{' (excluded)' if self.above else ''} to {self.high:g}"


POSITIVE = Range(0, above=True)
SLOPE, RADIUS_STEP = Range(-5, 5), Range(1.001, 10)
RANGES = {
    # Sources. Fractions, masses, temperatures and luminosities are logarithms.
    "F_STAR10": Range(-3, 0),
    "ALPHA_STAR": SLOPE,
    "F_ESC10": Range(-20, 3),
    "ALPHA_ESC": SLOPE,
    "M_TURN": Range(4.5, 15),
    "t_STAR": Range(0, 1, above=True),
    "POP2_ION": POSITIVE,
    "POP3_ION": POSITIVE,
    "HII_EFF_FACTOR": POSITIVE,
    "ALPHA_STAR_MINI": SLOPE,
    "F_ESC7_MINI": Range(-20, 3),
    "ION_Tvir_MIN": Range(2, 7),
    "X_RAY_Tvir_MIN": Range(2, 7),
    "L_X": Range(0, 50, above=True),
    "L_X_MINI": Range(0, 50, above=True),
    "NU_X_THRESH": Range(100, 1e5),
    "X_RAY_SPEC_INDEX": SLOPE,
    "T_RE": POSITIVE,
    "ALPHA_UVB": POSITIVE,
    "CLUMPING_FACTOR": POSITIVE,
    "F_H2_SHIELD": Range(0, 1),
    # Numerical settings.
    "R_BUBBLE_MAX": POSITIVE,
    "R_BUBBLE_MIN": POSITIVE,
    "DELTA_R_HII_FACTOR": RADIUS_STEP,
    "DELTA_R_FACTOR": RADIUS_STEP,
    "ZPRIME_STEP_FACTOR": Range(1.001, 2),
    "Z_HEAT_MAX": Range(1, 200),
    "INITIAL_REDSHIFT": Range(20, 1e4),
    "N_STEP_TS": Range(2, 1000),
    "R_MAX_TS": Range(0, 2000, above=True),
    "MAX_DVDR": Range(0, 0.99),
    "HIRES_TO_LOWRES_FACTOR": Range(1, 64),
    "DIM": Range(4, 8192),
    "NON_CUBIC_FACTOR": Range(0.25, 100),
    "N_THREADS": Range(1, 1000),
    "N_COND_INTERP": Range(4, 1e4),
    "N_PROB_INTERP": Range(4, 1e4),
    "MIN_LOGPROB": Range(-100, -1),
    "SAMPLER_BUFFER_FACTOR": Range(1, 1000),
    "SAMPLER_MIN_MASS": Range(1e5, 1e16),
    # The cosmology. 21cmFAST is right only for flat ΛCDM, and σ(M) crashes at very low Ω_m h².
    "hlittle": Range(0.4, 1.5),
    "OMm": Range(0.1, 0.99),
    "OMb": Range(0.001, 0.2),
    "SIGMA_8": Range(0.1, 3),
    "A_s": Range(1e-11, 1e-7),
    "POWER_INDEX": Range(0.5, 2),
    "Y_He": Range(0, 0.5),
    "OMn": Range(0, 0.1),
    "OMr": Range(0, 1e-3),
    "OMk": Range(0, 0),
    "OMtot": Range(1, 1),
    "wl": Range(-1, -1),
}


def require_in_range(values: Values) -> None:
    """Refuse inputs, each one value or a column, that are outside their `RANGES`."""
    for name, value in values.items():
        if name in RANGES or np.asarray(value).dtype.kind == "f":
            RANGES.get(name, Range()).require(name, value)


def require_given(values: Values) -> None:
    """Refuse a user's inputs, before the template's values are added to them."""
    require_in_range(values)
    if "DIM" in values and "HIRES_TO_LOWRES_FACTOR" in values:
        raise InputError("DIM and HIRES_TO_LOWRES_FACTOR both set the particle grid; keep one")


def require_consistent(request: Request, inputs: Values) -> None:
    """Refuse inputs that contradict each other or the grid. The template's values are included."""
    if inputs["OMb"] + inputs.get("OMn", 0) > inputs["OMm"] / 2:
        raise RangeError(
            f"OMb = {inputs['OMb']:g} is too large for OMm = {inputs['OMm']:g}; the power spectrum "
            "holds only if at least half of all matter is cold and dark"
        )
    smallest = max(inputs["R_BUBBLE_MIN"], CELL_RADIUS * request.cell_mpc)
    if inputs["R_BUBBLE_MAX"] < smallest:
        raise RangeError(
            f"R_BUBBLE_MAX = {inputs['R_BUBBLE_MAX']:g} Mpc is below the smallest bubble radius, "
            f"{smallest:.3g} Mpc for cells of {request.cell_mpc:.3g} Mpc; raise it, or use more "
            "cells"
        )
    if CELL_RADIUS * request.box_mpc < smallest:
        raise RangeError(f"the box is smaller than R_BUBBLE_MIN = {smallest:g} Mpc; enlarge it")
    if inputs.get("R_MAX_TS", math.inf) <= CELL_RADIUS * request.cell_mpc:
        raise RangeError(f"R_MAX_TS = {inputs['R_MAX_TS']:g} Mpc is within one cell; raise it")


def require_read_as_given(values: Values, inputs: Values) -> None:
    """Refuse what 21cmFAST would alter in silence: it reads "false" as true, and 8.5 as 8."""
    kinds = {bool: "true or false", int: "a whole number", str: "a name"}
    for name, value in values.items():
        if inputs.get(name, value) != value:
            kind = kinds.get(type(inputs[name]), "a number")
            raise InputError(f"{name} must be {kind}, not {value!r}")


def require_21cmfast_can(
    request: Request, inputs: Values, nodes: tuple[float, ...], installed: str
) -> None:
    """Refuse what the installed 21cmFAST lets through, but cannot simulate at these redshifts."""
    if request.physics_version != installed and (where := _difference(request, inputs, nodes)):
        raise InputError(
            f"the physics of 21cmFAST {request.physics_version} differs from that of the installed "
            f"{installed} for {where}; set physics_version = '{installed}' on both engines"
        )
    particles, stretch = inputs["DIM"], inputs["NON_CUBIC_FACTOR"]
    if installed == "4.1" and particles**3 * stretch >= 2**31:
        raise InputError(
            f"21cmFAST 4.1 counts particles in 32 bits, so DIM = {particles} overflows (1290 is "
            "the most in a cube); use fewer cells, a lower DIM, or 21cmFAST 4.3"
        )
    moved = inputs["PERTURB_ALGORITHM"] != "LINEAR"
    if moved and not inputs["PERTURB_ON_HIGH_RES"] and particles % request.cells:
        raise RangeError(
            f"DIM = {particles} particles would print a false pattern on {request.cells} cells; "
            "make it a whole multiple of the cells"
        )
    if stretch != 1 and request.dvdr and not request.slices:
        raise InputError("21cmFAST applies dvdr only to cubic boxes; drop it or NON_CUBIC_FACTOR")
    if moved and inputs["INITIAL_REDSHIFT"] < 2 * max(nodes):
        raise RangeError(
            f"INITIAL_REDSHIFT = {inputs['INITIAL_REDSHIFT']:g} leaves particles too little time "
            f"to move by z = {max(nodes):.3g}; make it at least twice that"
        )
    physics = Physics.of(inputs)
    if physics.feedback and not (physics.recombinations or physics.spin_temperature):
        raise InputError("USE_REIONIZATION_PHOTOHEATING_FEEDBACK needs a history; set INHOMO_RECO")
    end = inputs["PHOTONCONS_CALIBRATION_END"]
    if inputs["PHOTON_CONS_TYPE"] == "z-photoncons" and min(nodes) < end:
        raise RangeError(
            f"photon conservation is calibrated down to z = {end:g}, but z = {min(nodes):.3g} is "
            "needed; lower PHOTONCONS_CALIBRATION_END"
        )


def _difference(request: Request, inputs: Values, nodes: tuple[float, ...]) -> str | None:
    """Why 21cmFAST 4.1 and 4.3 give different skies for these inputs, if they do."""
    physics = Physics.of(inputs)
    on_the_grid = inputs["SOURCE_MODEL"] in ("E-INTEGRAL", "CONST-ION-EFF")
    if physics.spin_temperature or physics.recombinations or not on_the_grid:
        return f"template '{request.template}'"
    if "uv_luminosity_function" in request.observables:
        nodes += UV_REDSHIFTS
    floor = log10_turnover_floor(inputs, min(nodes), "4.3")
    if inputs["M_TURN"] < floor and not physics.constant_efficiency:
        return f"log10_m_turn below {floor:.2f} at z = {min(nodes):.3g}"
    return None
