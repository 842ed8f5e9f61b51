"""What the names saved beside an array say about it: in an npz, an HDF5 file or a FITS header."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from eorml import cosmology as cosmologies
from eorml.io.found import OUR_FIELDS, Found, agreed, brightness_unit
from eorml.plumbing.errors import InputError

if TYPE_CHECKING:
    from astropy.cosmology import FLRW

LINE_OF_SIGHT = re.compile(r"z|zopt|redshifts?|freq.*|nu|los|line.of.sight|depth|dist.*", re.I)
HIGHEST_Z = 100
NEAREST_MPC = 3000  # Smaller distances are measured from the front of the box.


class Labels:
    """Names and values, some of which we know."""

    def __init__(self, labels: Iterable[tuple[str, Any]]) -> None:
        self._labels = [(key.lower(), value) for key, value in labels]

    def every(self, names: str, convert: Callable[[np.ndarray], Any]) -> list[Any]:
        """The values whose names match this expression, but for those that convert to None."""
        values = []
        for key, value in self._labels:
            if re.fullmatch(names, key):
                try:
                    values.append(convert(np.squeeze(value)))
                except (TypeError, ValueError) as error:
                    raise InputError(f"cannot use its '{key}': {error}") from None
        return [value for value in values if value is not None]

    def number(self, name: str) -> float | None:
        return _one(name, self.every(name, float))


def labelled(cubes: Mapping[str, Any], name: str, labels: Labels, cosmology: FLRW | None) -> Found:
    """The cube called `name`, with any truths beside it and all that its labels state.

    `cosmology` turns distances into redshifts, if the labels have none of their own.
    """
    order = _order(_one("axes", labels.every("axes|dims|axis_order", _text)))
    brightness, group = cubes[name][...].transpose(order), name[: name.rfind("/") + 1]
    neutral, spin = (
        None if cube is None or cube.shape != cubes[name].shape else cube[...].transpose(order)
        for cube in (cubes.get(group + truth) for truth in OUR_FIELDS[1:])
    )
    background = [labels.number(key) for key in ("hlittle", "omm", "omb")]
    world = None if None in background else cosmologies.planck(*background)
    units = labels.every("units?|bunit", _unit)
    cells = labels.every("cell(_size)?_mpc", float)
    cells += [box / len(brightness) for box in labels.every("box_len|box(_size)?_mpc", float)]
    return Found(
        brightness,
        neutral,
        spin,
        unit=_one("unit", [*units, "mK" if name.lower().endswith("_mk") else None]),
        cell_mpc=_one("cell_mpc", cells),
        redshifts=_redshifts(labels, brightness.shape, world or cosmology),
        lowest_redshift=labels.number("lowest_redshift"),
        cosmology=world,
    )


def _redshifts(labels: Labels, shape: tuple[int, ...], cosmology: FLRW | None) -> np.ndarray | None:
    lists = labels.every("(lightcone_)?redshifts?", _numbers)
    if not labels.every("x", np.size):  # Beside an x, a z is a coordinate.
        lists += [z for z in labels.every("zs?", _numbers) if 0 < z.min() <= z.max() < HIGHEST_Z]
    lists += labels.every("(freqs?|frequency|frequencies)(_[kmg]?hz)?", _redshifts_of)
    for distances in labels.every("(lightcone_)?distances(_mpc)?", _numbers):
        if distances.min() > NEAREST_MPC:
            lists.append(cosmologies.redshifts_at(cosmology, distances))
    # A list that fits no axis is of a file's several boxes. One number beside a cone only names it.
    cones = [z for z in lists if z.size > 1 and z.size in (*shape, shape[2] + 1)]
    if cones or labels.number("lowest_redshift") is not None:
        return _one("redshifts", cones)
    return _one("redshifts", [z for z in lists if z.size == 1])


def _unit(value: np.ndarray) -> str | None:
    """Of the brightness; a file may give the unit of its lengths by the same name."""
    return None if "pc" in (text := _text(value)) else brightness_unit(text)


def _one(name: str, statements: list[Any]) -> Any:
    mend = "it states both, so remove the wrong one"
    return reduce(lambda first, other: agreed(name, first, other, mend), statements, None)


def _text(value: np.ndarray) -> str:
    parts = value.ravel().tolist()
    return ",".join(part.decode() if isinstance(part, bytes) else str(part) for part in parts)


def _numbers(value: np.ndarray) -> np.ndarray:
    if value.ndim > 1 or not value.size:
        raise ValueError("give one number, or one for each slice")
    return np.atleast_1d(value).astype(float)


def _redshifts_of(frequencies: np.ndarray) -> np.ndarray:
    """The line lies between 10 and 1420 MHz, which only one of Hz, kHz, MHz and GHz can fit."""
    for megahertz in (_numbers(frequencies) * scale for scale in (1e-6, 1e-3, 1, 1e3)):
        if 10 < megahertz.min() <= megahertz.max() < cosmologies.REST_FREQUENCY_MHZ:
            return cosmologies.REST_FREQUENCY_MHZ / megahertz - 1
    raise ValueError("give frequencies between 10 and 1420 MHz")


def _order(axes: str | None) -> list[int]:
    """The transposition to (x, y, line of sight), from names such as "freq,y,x" or "zyx"."""
    names = re.split(r"\s*,\s*|\s+", (axes or ",,").strip(" ()[]").lower())
    names = list(names[0]) if len(names) == 1 else names
    depth = [axis for axis, name in enumerate(names) if LINE_OF_SIGHT.fullmatch(name)]
    if len(names) != 3 or len(depth) > 1 or (all(names) and not depth):
        raise InputError(f"its axes are '{axes}'; name them x, y and redshift or freq")
    return sorted(range(3), key=lambda i: (i in (depth or [2]), names[i] in ("y", "dec")))
