"""The data that a network was trained for."""

from typing import Any, Self

import numpy as np
from pydantic import model_validator

from eorml.geometry import Geometry
from eorml.instrument.telescope import Telescope
from eorml.instrument.wedge import Wedge
from eorml.plumbing.errors import InputError
from eorml.plumbing.identity import differences
from eorml.plumbing.record import Range, Record

FEWEST_CELLS = 16
SLACK = 0.005  # A light cone that is asked to end at a redshift overshoots it by part of a cell.


class Domain(Record):
    """The data that a network is trained for. Each range is [low, high]."""

    cell_mpc: Range = (1.5, 2.5)
    redshift: Range = (6.0, 10.0)
    angle_deg: Range = (70.0, 76.0)
    """Of the wedge, which has no buffer or floor."""
    light_cones: bool = True
    """False trains for coeval boxes only."""
    telescope: dict[str, Any] | None = None
    """The settings of a `Telescope` other than `hours`; none for noiseless data."""
    hours: Range = (900.0, 1200.0)
    any_instrument: bool = False
    """True trains for every telescope, wedge and mask, in place of the one above."""
    samples: bool = False
    """True also trains it to draw samples of the sky."""

    @model_validator(mode="after")
    def _one_instrument(self) -> Self:
        if self.any_instrument and self.telescope:
            raise InputError("give telescope or any_instrument, not both")
        return self

    def require(self, geometry: Geometry) -> None:
        """Refuse data outside the domain, naming what differs."""
        if geometry.is_light_cone and not self.light_cones:
            raise InputError(_refusal("coeval boxes", "a light cone"))
        if min(geometry.shape) < FEWEST_CELLS:
            raise InputError(
                _refusal(f"{FEWEST_CELLS} or more cells on each axis", str(geometry.shape))
            )
        self._require_within("cell_mpc", geometry.cell_mpc)
        self._require_within("redshift", geometry.redshifts[0], geometry.redshifts[-1])
        if not self.any_instrument:
            self._require_instrument(geometry)

    def _require_instrument(self, geometry: Geometry) -> None:
        steps = geometry.filters
        wedges = [step for step in steps if isinstance(step, Wedge)]
        if len(wedges) != 1:
            raise InputError(
                f"the network needs data that have had one wedge, not {len(wedges)}; apply "
                "a Wedge, or declare yours with Cube(..., filters=(Wedge(angle_deg=75),))"
            )
        if wedges[0].buffer_k or wedges[0].min_k_par:
            raise InputError(_refusal("a wedge without buffer_k or min_k_par", "one"))
        if geometry.is_light_cone and wedges[0].window_mpc != Wedge().window_mpc:
            raise InputError(
                _refusal(f"window_mpc = {Wedge().window_mpc:g}", f"{wedges[0].window_mpc:g}")
            )
        ends = np.array([geometry.redshifts[0], geometry.redshifts[-1]])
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
        "or choose or train a network for them (docs/reconstruction.md)"
    )
