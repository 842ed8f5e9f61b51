"""What a file holds."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from astropy.cosmology import FLRW

from eorml.plumbing.errors import InputError, unknown


@dataclass(frozen=True)
class Found:
    """None marks what the file does not say."""

    brightness: np.ndarray
    """(x, y, line of sight)"""
    unit: str | None = None
    cell_mpc: float | None = None
    redshifts: Any = None
    lowest_redshift: float | None = None
    """Of a light cone whose other redshifts follow from its cells."""
    cosmology: FLRW | None = None
    neutral_fraction: np.ndarray | None = None
    filters: list[dict[str, Any]] | None = None
    """Descriptions of the steps that the data have been through."""
    in_mk: bool = False
    """Whether the reader has already brought the brightness from its unit to mK."""


def labelled(brightness: np.ndarray, labels: Mapping[str, Any]) -> Found:
    """An array, with any of our own names for its metadata that were saved beside it."""
    unit, cell_mpc = (
        np.asarray(labels[n]).item() if n in labels else None for n in ("unit", "cell_mpc")
    )
    unit = unit.decode() if isinstance(unit, bytes) else unit
    if unit not in (None, "mK", "K"):
        raise InputError(f"its unit is '{unit}'; convert it to mK or K")
    redshifts = next((labels[name] for name in ("redshifts", "redshift") if name in labels), None)
    return Found(brightness, unit, cell_mpc, redshifts)


def require_room(shape: tuple[int, ...]) -> None:
    if (needed := 12 * float(np.prod(shape, dtype=float))) > (
        total := psutil.virtual_memory().total
    ):
        raise InputError(
            f"a cube of shape {shape} needs about {needed / 1e9:.0f} GB, and this machine has "
            f"{total / 1e9:.0f} GB; cut it down"
        )


def require_size(path: Path, expected: int, why: str) -> None:
    if (size := path.stat().st_size) != expected:
        state = "is cut short" if size < expected else "is too long"
        raise InputError(f"it {state}: it has {size} bytes, and {why} needs {expected}")


def chosen(key: str | None, names: list[str]) -> str:
    """Which of a file's cubes to read."""
    if key is not None and key not in names:
        raise unknown("key", key, names)
    if key is None and len(names) != 1:
        held = f"the cubes {', '.join(names[:10])}; choose with `key`" if names else "no 3D array"
        raise InputError(f"it holds {held}")
    return key or names[0]
