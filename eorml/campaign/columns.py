"""The columns in which a campaign's files keep a batch of skies, and back."""

from collections.abc import Mapping
from urllib.parse import quote, unquote

import numpy as np
import torch
from torch import Tensor

from eorml import cosmology
from eorml.cube import Cube
from eorml.geometry import Geometry
from eorml.observables import Observable
from eorml.plumbing.errors import InputError

Columns = dict[str, np.ndarray]
FIELDS = ("brightness_mk", "neutral_fraction", "spin_temperature_k")
GRID = ("cell_mpc", "redshifts", "cosmology")
OBSERVABLE = "observable:"  # Then its name; and for an axis, that axis's position and name.


def truths(skies: Cube) -> Columns:
    """The small things that are kept of every simulation, even if its sky is not."""
    count = skies.batch_shape[0]
    columns = {}
    if skies.neutral_fraction is not None:
        history = _on_host(skies.neutral_fraction.mean((1, 2)))
        columns["mean_neutral_fraction"] = history.mean(1, dtype=float)
        if skies.geometry.is_light_cone:
            columns |= {"neutral_history": history, "redshifts": repeated(skies.redshifts, count)}
    for name, observable in skies.observables.items():
        column = OBSERVABLE + quote(name, safe=" ")
        columns[column] = observable.values.detach().double().cpu().numpy()
        for position, (axis, grid) in enumerate(observable.axes.items()):
            columns[f"{column}:{position}:{quote(axis, safe=' ')}"] = repeated(grid, count)
    return columns


def of_skies(skies: Cube) -> Columns:
    if skies.filters:
        raise InputError("a campaign stores clean skies; give the telescope and wedge as steps")
    fields = (skies.brightness_mk, skies.neutral_fraction, skies.spin_temperature_k)
    grid = (skies.cell_mpc, skies.redshifts, cosmology.to_json(skies.cosmology))
    count = skies.batch_shape[0]
    return {
        name: _on_host(field)
        for name, field in zip(FIELDS, fields, strict=True)
        if field is not None
    } | {name: repeated(value, count) for name, value in zip(GRID, grid, strict=True)}


def is_of_sky(column: str) -> bool:
    return column in FIELDS or column in GRID or column.startswith(OBSERVABLE)


def to_sky(columns: Mapping[str, np.ndarray], row: int) -> Cube:
    """One row of `of_skies`, with its observables."""
    brightness = torch.from_numpy(columns["brightness_mk"][row])
    # Files that were written before a truth was kept have NaN in its place.
    neutral, spin = (
        torch.from_numpy(columns[name][row])
        if name in columns and not np.isnan(columns[name][row, 0, 0, 0])
        else None
        for name in FIELDS[1:]
    )
    x, y, slices = brightness.shape
    geometry = Geometry(
        (x, y, slices),
        float(columns["cell_mpc"][row]),
        tuple(columns["redshifts"][row].tolist()),
        cosmology.from_json(columns["cosmology"][row].decode()),
    )
    observables = to_observables({name: column[row : row + 1] for name, column in columns.items()})
    each = {name: Observable(one.values[0], one.axes) for name, one in observables.items()}
    return Cube.on(geometry, brightness, neutral, spin, each)


def to_observables(columns: Mapping[str, np.ndarray]) -> dict[str, Observable]:
    """Those that every row has, on the same axes."""
    observables = {}
    for column, values in columns.items():
        if not column.startswith(OBSERVABLE) or column.count(":") > 1:
            continue
        names = sorted(name for name in columns if name.startswith(f"{column}:"))
        grids = {unquote(name.split(":")[-1]): columns[name] for name in names}
        if not np.isnan(values).any() and all((grid == grid[0]).all() for grid in grids.values()):
            axes = {axis: tuple(grid[0].tolist()) for axis, grid in grids.items()}
            name = unquote(column.removeprefix(OBSERVABLE))
            observables[name] = Observable(torch.from_numpy(values), axes)
    return observables


def repeated(value: object, count: int) -> np.ndarray:
    return np.broadcast_to(value, (count, *np.shape(value)))  # type: ignore[call-overload]


def _on_host(tensor: Tensor) -> np.ndarray:
    return tensor.detach().float().cpu().numpy()
