"""The data that a network was trained for."""

import math
from typing import Any

import numpy as np

from eorml.geometry import Geometry
from eorml.instrument.telescope import Telescope
from eorml.instrument.wedge import Wedge
from eorml.plumbing.errors import InputError
from eorml.plumbing.identity import differences
from eorml.plumbing.record import Range, Record

FEWEST_CELLS = 16
SLACK = 0.005  # A light cone that is asked to end at a redshift overshoots it by part of a cell.


class Domain(Record):
    """Each range is [low, high], and training draws from it evenly."""

    cell_mpc: Range = (1.5, 2.5)
    redshift: Range = (6.0, 10.0)
    angle_deg: Range = (70.0, 76.0)
    """Of the wedge, which has no buffer or floor."""
    light_cones: bool = True
    """False trains for coeval boxes only."""
    telescope: dict[str, Any] | None = None
    """The settings of a `Telescope` other than `hours`; none for noiseless data."""
    hours: Range = (900.0, 1200.0)

    def require(self, geometry: Geometry) -> None:
        """Refuse data outside the domain, naming what differs."""
        steps = geometry.filters
        wedges = [step for step in steps if isinstance(step, Wedge)]
        if len(wedges) != 1:
            raise InputError(
                f"the network needs data that have had one wedge, not {len(wedges)}; apply "
                "a Wedge, or declare yours with Cube(..., filters=(Wedge(angle_deg=75),))"
            )
        if wedges[0].buffer_k or wedges[0].min_k_par:
            raise InputError(_refusal("a wedge without buffer_k or min_k_par", "one"))
        if geometry.is_light_cone and not self.light_cones:
            raise InputError(_refusal("coeval boxes", "a light cone"))
        if geometry.is_light_cone and wedges[0].window_mpc != Wedge().window_mpc:
            raise InputError(
                _refusal(f"window_mpc = {Wedge().window_mpc:g}", f"{wedges[0].window_mpc:g}")
            )
        if min(geometry.shape) < FEWEST_CELLS:
            raise InputError(
                _refusal(f"{FEWEST_CELLS} or more cells on each axis", str(geometry.shape))
            )
        ends = np.array([geometry.redshifts[0], geometry.redshifts[-1]])
        self._require_within("cell_mpc", geometry.cell_mpc)
        self._require_within("redshift", *ends)
        self._require_within(
            "angle_deg", *np.degrees(np.arctan(wedges[0].slope(ends, geometry.cosmology)))
        )
        self._require_telescope([step for step in steps if step is not wedges[0]])

    def _require_telescope(self, steps: list[Any]) -> None:
        names = " and ".join(getattr(step, "array", type(step).__name__) for step in steps)
        if self.telescope is None:
            if steps:
                raise InputError(_refusal("no telescope", f"'{names}'"))
            return
        if len(steps) != 1 or not isinstance(telescope := steps[0], Telescope):
            raise InputError(
                _refusal(f"the telescope '{self.telescope['array']}'", names or "none")
            )
        self._require_within("hours", telescope.hours)
        wanted = Telescope(**self.telescope, hours=telescope.hours)
        if changed := list(differences(wanted.describe(), telescope.describe())):
            raise InputError(_refusal("another telescope", f"these settings:\n{changed[0]}\n"))

    def _require_within(self, name: str, *values: float) -> None:
        low, high = getattr(self, name)
        for value in values:
            if not low * (1 - SLACK) <= value <= high * (1 + SLACK):
                raise InputError(_refusal(f"{name} from {low:g} to {high:g}", f"{value:.4g}"))


def _refusal(trained: str, given: str) -> str:
    return (
        f"the network was trained for {trained}, and these data have {given}; change the data, "
        "or train a network for them (docs/reconstruction.md)"
    )


def conditions(geometry: Geometry) -> list[float]:
    """What a network is told about its input, each scaled to about ±1."""
    (wedge,) = (step for step in geometry.filters if isinstance(step, Wedge))
    hours = [step.hours for step in geometry.filters if isinstance(step, Telescope)]
    return [
        (geometry.cell_mpc - 2) * 2,
        (geometry.redshift - 8) / 2,
        (math.degrees(math.atan(wedge.slope(geometry.redshift, geometry.cosmology))) - 73) / 3,
        float(geometry.is_light_cone),
        math.log(hours[0] / 1000) if hours else 0.0,
    ]
