"""What the names saved beside an array say about it: in an npz, an HDF5 file or a FITS header."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from typing import Any

import numpy as np
from astropy.cosmology import FLRW

from eorml import cosmology as cosmologies
from eorml.io.found import OUR_FIELDS, Found, agreed, brightness_unit
from eorml.plumbing.errors import InputError

LINE_OF_SIGHT = re.compile(r"z|zopt|redshifts?|freq.*|nu|los|line.of.sight|depth|dist.*", re.I)
NEAREST_MPC = 3000  # Smaller distances are measured from the front of the box.


def labelled(
    cubes: Mapping[str, Any], name: str, labels: Iterable[tuple[str, Any]], cosmology: FLRW
) -> Found:
    """The cube called `name`, with any truths beside it and all that its labels state.

    `cosmology` turns distances into redshifts, if the labels have none of their own.
    """
    said = [(key.lower(), np.squeeze(value)) for key, value in labels]

    def stated(names: str, convert: Callable[[np.ndarray], Any]) -> list[Any]:
        values = []
        for key, value in said:
            try:
                values += [convert(value)] if re.fullmatch(names, key) else []
            except (TypeError, ValueError) as error:
                raise InputError(f"cannot use its '{key}': {error}") from None
        return values

    order = _order(_one("axes", stated("axes|dims|axis_order", _text)))
    beside = (
        cubes.get(name.rpartition("/")[0] + "/" + one, cubes.get(one)) for one in OUR_FIELDS[1:]
    )
    brightness, neutral, spin = (
        None if cube is None or cube.shape != cubes[name].shape else cube[...].transpose(order)
        for cube in (cubes[name], *beside)
    )
    assert brightness is not None
    background = [_one(key, stated(key, float)) for key in ("hlittle", "omm", "omb")]
    world = None if None in background else cosmologies.planck(*background)
    # Beside an x, a z is a coordinate.
    z = "" if stated("x", np.size) else "|zs?"
    redshifts = stated(f"(lightcone_)?redshifts?{z}", _numbers)
    redshifts += stated("(freqs?|frequency|frequencies)(_[kmg]?hz)?", _redshifts_of)
    for distances in stated("(lightcone_)?distances(_mpc)?", _numbers):
        if distances.min() > NEAREST_MPC:
            redshifts.append(cosmologies.redshifts_at(world or cosmology, distances))
    lowest = _one("lowest_redshift", stated("lowest_redshift", float))
    if lowest is not None or any(one.size > 1 for one in redshifts):
        redshifts = [one for one in redshifts if one.size > 1]  # One number only names a cone.
    units = stated("units?|bunit", lambda value: brightness_unit(_text(value)))
    cells = stated("cell(_size)?_mpc", float)
    cells += [box / len(brightness) for box in stated("box_len|box(_size)?_mpc", float)]
    return Found(
        brightness,
        neutral,
        spin,
        unit=_one("unit", [*units, "mK" if name.lower().endswith("_mk") else None]),
        cell_mpc=_one("cell_mpc", cells),
        redshifts=_one("redshifts", redshifts),
        lowest_redshift=lowest,
        cosmology=world,
    )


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
