"""What a campaign's observed cubes were like, so that a model trained on them can refuse others."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from eorml.geometry import Geometry
from eorml.instrument.telescope import Telescope
from eorml.instrument.wedge import Wedge
from eorml.plumbing.errors import InputError
from eorml.plumbing.identity import describe, differences

# Stored settings know a step only by the name of its class.
FILTERS = (Telescope.__name__, Wedge.__name__)
SLACK = np.array([0, 0, 0, 2e-3, 2e-3, 2e-3])  # Files round their cells and redshifts.


@dataclass(frozen=True)
class GridAndFilters:
    low: list[float]
    high: list[float]
    """The range of each number of `Geometry.outline`."""
    filters: list[dict[str, Any]]

    @classmethod
    def of(cls, outlines: np.ndarray, steps: Iterable[Any]) -> GridAndFilters:
        filters: list[dict[str, Any]] = []
        for step in steps:
            if step.get("type") == "Reconstructor":
                filters = []
            elif step.get("type") in FILTERS:
                filters.append(step)
        return cls(outlines.min(0).tolist(), outlines.max(0).tolist(), filters)

    def require_grid(self, geometry: Geometry) -> None:
        given = np.array(geometry.outline)
        if ((given < self.low * (1 - SLACK)) | (given > self.high * (1 + SLACK))).any():
            wanted = _text(self.low)
            if self.high != self.low:
                wanted += f" up to {_text(self.high)}"
            raise InputError(
                f"the simulations had {wanted}, but these data have {_text(geometry.outline)}; "
                "bring the data to that grid, or simulate theirs"
            )

    def require(self, geometry: Geometry) -> None:
        self.require_grid(geometry)
        given = [one for one in describe(geometry.filters) if one["type"] in FILTERS]
        stored, now = ({one["type"]: one for one in side} for side in (self.filters, given))
        if stored.keys() != now.keys():
            raise InputError(
                f"the simulations went through {' and '.join(stored) or 'no filter'}, but these "
                f"data through {' and '.join(now) or 'none'}; apply or declare the same filters"
            )
        if changed := list(differences(stored, now)):
            raise InputError(
                "these data were observed unlike the simulations:\n" + "\n".join(changed[:6])
            )


def _text(outline: list[float]) -> str:
    x, y, slices, cell_mpc, low, high = outline
    span = f"{low:.4g}" if low == high else f"{low:.4g} to {high:.4g}"
    return f"{x:g} × {y:g} × {slices:g} cells of {cell_mpc:.4g} Mpc at z = {span}"
