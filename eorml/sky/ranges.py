"""The values that inputs may take. Both engines refuse the same ones."""

import math
from dataclasses import dataclass

import numpy as np

from eorml.plumbing.errors import InputError, RangeError
from eorml.sky.parameters import spoken
from eorml.sky.request import Request, Values

CELL_RADIUS = 0.620350491  # Of the sphere with a cell's volume, in cells.


@dataclass(frozen=True)
class Range:
    """The values from `low` to `high`, both included unless `above` is set."""

    low: float = -math.inf
    high: float = math.inf
    above: bool = False
    """Whether `low` itself is left out."""

    def require(self, name: str, values: float | np.ndarray, whose: str = "its range,") -> None:
        """Refuse one value, or a column of them, that is outside."""
        array = np.asarray(values)
        if array.dtype.kind not in "iuf":
            raise InputError(f"{spoken(name)} must be a number, not {array.ravel().tolist()[0]!r}")
        inside = ((array > self.low) if self.above else (array >= self.low)) & (array <= self.high)
        if not inside.all():
            raise RangeError(f"{spoken(name)} = {array[~inside][0]:g} is outside {whose} {self}")

    def __str__(self) -> str:
        if self.high == math.inf:
            return f"above {self.low:g}" if self.above else f"{self.low:g} or more"
        return f"{self.low:g}{' (excluded)' if self.above else ''} to {self.high:g}"


POSITIVE = Range(0, above=True)
RANGES = {
    "F_STAR10": Range(-3, 0),
    "POP2_ION": POSITIVE,
    "HII_EFF_FACTOR": POSITIVE,
    "t_STAR": Range(0, 1, above=True),
    "R_BUBBLE_MAX": POSITIVE,
    "R_BUBBLE_MIN": POSITIVE,
    "DELTA_R_HII_FACTOR": Range(1.001, 10),
    "ZPRIME_STEP_FACTOR": Range(1.001, 2),
    "MAX_DVDR": Range(0, 0.99),
    "hlittle": Range(0.2, 2),
    "OMm": Range(0.05, 1),
    "OMb": Range(0.001, 0.2),
    "SIGMA_8": Range(0.1, 3),
    "POWER_INDEX": Range(0.3, 2),
}


def require_in_range(values: Values) -> None:
    """Refuse inputs, each one value or a column, that are outside their `RANGES`."""
    for name in values.keys() & RANGES.keys():
        RANGES[name].require(name, values[name])
    if "DIM" in values and "HIRES_TO_LOWRES_FACTOR" in values:
        raise InputError("DIM and HIRES_TO_LOWRES_FACTOR both set the particle grid; keep one")


def require_consistent(request: Request, inputs: Values) -> None:
    """Refuse inputs that contradict each other or the grid. The template's values are included."""
    if inputs["OMb"] >= inputs["OMm"]:
        raise RangeError(
            f"OMb = {inputs['OMb']:g} must be below OMm = {inputs['OMm']:g}, which includes the "
            "baryons; both are fractions of the critical density"
        )
    smallest = max(inputs["R_BUBBLE_MIN"], CELL_RADIUS * request.cell_mpc)
    if inputs["R_BUBBLE_MAX"] < smallest:
        raise RangeError(
            f"R_BUBBLE_MAX = {inputs['R_BUBBLE_MAX']:g} Mpc is below the smallest bubble radius, "
            f"{smallest:.3g} Mpc for cells of {request.cell_mpc:.3g} Mpc; raise it, or use "
            "more cells"
        )
