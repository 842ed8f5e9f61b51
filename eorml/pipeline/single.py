"""Summarising or reconstructing one file, without a run."""

import csv
import io
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from eorml.cube import Cube
from eorml.forward import ForwardModel
from eorml.instrument.telescope import Telescope
from eorml.instrument.wedge import Wedge
from eorml.io.cubes import Metadata, examine, require_writable, write
from eorml.pipeline.toml import overridden
from eorml.plumbing import files
from eorml.plumbing.errors import InputError, unknown
from eorml.plumbing.identity import describe
from eorml.protocols import Measurement
from eorml.summaries.binning import occupied
from eorml.summaries.kinds import KINDS

TITLES = {"k": "k [1/Mpc]", "k_perp": "k_perp [1/Mpc]", "k_par": "k_par [1/Mpc]"}
BINS = 10


def load(
    path: Path,
    options: dict[str, Any],
    wedge: str | None,
    array: str | None,
    hours: float | None,
    apply: bool,
) -> Cube:
    """A file's cube, with a telescope and wedge that it has had, or that are to be applied."""
    steps: list[Any] = []
    if (array is None) != (hours is None):
        raise InputError("give both `telescope` and `hours`, or neither")
    if array and hours is not None:
        steps.append(Telescope(array=array, hours=hours))
    if wedge is not None:
        steps.append(Wedge() if wedge == "horizon" else Wedge().replace(angle_deg=wedge))
    cube, recorded = examine(path, Metadata(**options))
    if apply:
        return ForwardModel(lambda *_: cube, *steps).observe(cube, seed=0)
    if not steps or describe(steps) == describe(cube.filters):
        return cube
    if recorded:
        had = " and ".join(map(repr, cube.filters)) or "no filter"
        raise InputError(f"{path} records that it has had {had}; add `apply`, or declare nothing")
    return Cube.on(replace(cube.geometry, filters=tuple(steps)), cube.brightness_mk)


def summarize(cube: Cube, kind: str, settings: Sequence[str]) -> Measurement:
    """Spherical bins default to even steps in ln k, over the modes that the cube has."""
    if kind not in KINDS:
        raise unknown("kind", kind, KINDS)
    given = overridden({}, settings)
    if "k_edges" in KINDS[kind].model_fields and "k_edges" not in given:
        k = occupied(cube.geometry)
        k = k[k <= max(np.pi / cube.cell_mpc, k[0])]
        edges = np.geomspace(0.999 * k[0], 1.001 * k[-1], BINS + 1)
        given["k_edges"] = edges[np.append(np.histogram(k, edges)[0] > 0, True)]
    return KINDS[kind](**given)(cube)


def as_csv(measurement: Measurement) -> str:
    """A row for each entry. `infer` reads those of power spectra back."""
    summary, title = measurement.summary, "value"
    if summary.kind in ("power-1d", "power-2d"):
        title = "Delta2 [mK^2]" if getattr(summary, "dimensionless", False) else "P [mK^2 Mpc^3]"
    bins = {n: column for n, column in measurement.bins.items() if not n.endswith("_bin")}
    columns = {TITLES.get(n, n): column for n, column in bins.items()} | {title: measurement.values}
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(columns)
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    writer.writerows([f"{v:.8g}" if isinstance(v, float) else v for v in row] for row in rows)
    return text.getvalue()


def reconstruct(cube: Cube, weights: str | None, out: Path) -> float:
    """Write the expected clean brightness and the chance of being ionised; returns its mean."""
    from eorml.pipeline.network import Reconstruction

    files.require_new(out)
    require_writable(out)
    had = {type(step) for step in cube.filters}
    if Wedge not in had:
        raise InputError("give the `wedge` that these data have had, or with `apply` one to apply")
    for step in cube.filters:
        if isinstance(step, Wedge):
            step.require_applied(cube)
    shipped = "ska-aa4" if Telescope in had else "noiseless"
    network = Reconstruction(weights=weights or shipped).load()
    rebuilt, probability = network.reconstruct(cube)
    if Telescope in had and not weights:
        warnings.warn(
            "with SKA's noise the map has little skill; see docs/reconstruction.md", stacklevel=2
        )
    write(out, rebuilt, ionised_probability=probability)
    return float(probability.mean())
