"""Reading and summarising files, without a run."""

import csv
import io
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from eorml.cube import Cube
from eorml.forward import ForwardModel
from eorml.instrument.telescope import Telescope
from eorml.instrument.wedge import Wedge
from eorml.io.cubes import Metadata, examine
from eorml.pipeline.toml import overridden
from eorml.plumbing.errors import InputError, unknown
from eorml.plumbing.identity import describe
from eorml.protocols import Measurement, Step
from eorml.summaries.binning import occupied
from eorml.summaries.kinds import KINDS

TITLES = {"k": "k [1/Mpc]", "k_perp": "k_perp [1/Mpc]", "k_par": "k_par [1/Mpc]"}
BINS = 10
PEAK_MK = (0.5, 2000.0)  # Of a clean sky: from nearly ionised, to deep absorption.


def load(
    path: Path, metadata: dict[str, Any], steps: Sequence[Any], apply: bool = False, seed: int = 0
) -> Cube:
    """A file's cube, with a telescope and wedge that it has had, or that are to be applied."""
    cube, recorded = examine(path, Metadata(**metadata))
    if (apply or not steps) and (doubt := unit_doubt(cube, metadata.get("unit"))):
        warnings.warn(doubt, stacklevel=2)
    if apply:
        if not steps:
            raise InputError("`apply` needs a `wedge` or a `telescope` to apply")
        return stages_of(cube, steps, seed)[-1]
    if not steps or describe(steps) == describe(cube.filters):
        return cube
    if recorded:
        had = " and ".join(map(repr, cube.filters)) or "no filter"
        raise InputError(f"{path} records that it has had {had}; add `apply`, or declare nothing")
    return Cube.on(replace(cube.geometry, filters=tuple(steps)), cube.brightness_mk)


def filters(
    telescope: str | None = None, hours: float | None = None, wedge: str | None = None, **shape: Any
) -> list[Step]:
    """The steps that a command's options describe. `shape` holds the wedge's other settings."""
    steps: list[Step] = []
    if (telescope is None) != (hours is None):
        raise InputError("give both `telescope` and `hours`, or neither")
    if telescope is not None and hours is not None:
        steps.append(Telescope(array=telescope, hours=hours))
    if wedge not in (None, "horizon"):
        shape["angle_deg"] = wedge
    if wedge or shape:
        steps.append(Wedge(**shape))
    return steps


def stages_of(cube: Cube, steps: Iterable[Step], seed: int) -> list[Cube]:
    """The cube, and what each step in turn makes of it."""
    return ForwardModel(lambda *_, seed: cube, *steps).stages(cube, seed=seed)


def unit_doubt(cube: Cube, unit: str | None, usual_peak_mk: float | None = None) -> str | None:
    """A sentence, if a clean sky is only plausible in the other unit than the one given for it.

    `usual_peak_mk` is that of a simulated sky, since a toy model's may be anything.
    """
    low, high = PEAK_MK
    if usual_peak_mk:
        low, high = min(low, usual_peak_mk / 30), max(high, usual_peak_mk * 30)
    peak = float(cube.brightness_mk.abs().max())
    if unit == "mK" and 0 < peak < low <= 1e3 * peak:
        other = "K"
    elif unit == "K" and peak > high >= peak / 1e3:
        other = "mK"
    else:
        return None
    return (
        f"In {unit}, these data peak at {peak:.3g} mK, but the 21-cm signal peaks at tens or "
        f"hundreds of mK. If they are a clean sky, their unit is probably {other}."
    )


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


def as_csv(measured: Measurement | dict[str, Measurement]) -> str:
    """A row for each entry, with the `file` if there are several. `infer` reads spectra back."""
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    for file, measurement in measured.items() if isinstance(measured, dict) else [("", measured)]:
        summary, title = measurement.summary, "value"
        if summary.kind in ("power-1d", "power-2d"):
            title = (
                "Delta2 [mK^2]" if getattr(summary, "dimensionless", False) else "P [mK^2 Mpc^3]"
            )
        bins = {
            TITLES.get(n, n): one for n, one in measurement.bins.items() if not n.endswith("_bin")
        }
        columns = {name: one.tolist() for name, one in (bins | {title: measurement.values}).items()}
        if file:
            columns = {"file": [file] * len(measurement.values), **columns}
        if not text.tell():
            writer.writerow(columns)
        for row in zip(*columns.values(), strict=True):
            writer.writerow(
                [f"{value:.9g}" if isinstance(value, float) else value for value in row]
            )
    return text.getvalue()
