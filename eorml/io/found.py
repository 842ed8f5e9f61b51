"""What a file holds, and what its user adds."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import psutil
from astropy import units

from eorml.plumbing.errors import InputError, SimulationError, unknown
from eorml.plumbing.record import Numbers, Positive, Record

if TYPE_CHECKING:
    from astropy.cosmology import FLRW

MEMORY_BYTES = psutil.virtual_memory().total
OUR_FIELDS = ("brightness_mk", "neutral_fraction", "spin_temperature_k")
# FITS headers are often in capitals, where astropy would take MK for megakelvin.
SPELLINGS = {"k": "K", "kelvin": "K", "mk": "mK", "millikelvin": "mK", "uk": "uK"}
SPELLINGS |= {"jy/beam": "Jy/beam", "jybeam-1": "Jy/beam", "jy/pixel": "Jy/pix"}


class DamagedError(InputError, SimulationError):
    """A file that is cut short or corrupt. In a library, it counts as a failed simulation."""


class Metadata(Record):
    """What a file may leave unsaid. Where it does speak, these must agree with it."""

    cell_mpc: Positive | None = None
    """Comoving, without h. For a FITS image, the size to regrid to."""
    redshifts: Numbers | None = None
    """One for a coeval box, or one for each slice of a light cone."""
    lowest_redshift: Positive | None = None
    """Of a light cone's first slice, in place of `redshifts`."""
    unit: Literal["mK", "K", "Jy/beam"] | None = None
    """Of the brightness: "mK" or "K", or "Jy/beam" for a FITS image."""
    key: str | None = None
    """Which array, in a file with several."""
    beam_arcsec: Positive | None = None
    """The FWHM of a FITS image's beam, if the file has none."""


@dataclass(frozen=True)
class Found:
    """None marks what the file does not say."""

    brightness: np.ndarray
    """(x, y, line of sight)"""
    neutral_fraction: np.ndarray | None = None
    spin_temperature_k: np.ndarray | None = None
    unit: str | None = None
    cell_mpc: float | None = None
    redshifts: Any = None
    lowest_redshift: float | None = None
    """Of a light cone whose other redshifts follow from its cells."""
    cosmology: FLRW | None = None
    filters: list[dict[str, Any]] | None = None
    """Descriptions of the steps that the data have been through."""
    in_mk: bool = False
    """Whether the reader has already brought the brightness from its unit to mK."""
    is_batch: bool = False
    """Whether a first axis runs over several skies."""


def agreed(name: str, stated: Any, given: Any, mend: str = "leave that out") -> Any:
    """What the file states, or else what was given. They must not differ."""
    if stated is None or given is None:
        return given if stated is None else stated
    if isinstance(stated, str):
        same = stated == given
    else:
        same = np.size(given) in (1, np.size(stated)) and np.allclose(stated, given, rtol=1e-3)
    if not same:
        ours, theirs = (
            v if isinstance(v, str) else np.array2string(np.squeeze(v), threshold=3, edgeitems=1)
            for v in (stated, given)
        )
        raise InputError(f"it gives {ours} for `{name}`, not {theirs}; {mend}")
    return stated


def brightness_unit(written: Any) -> str | None:
    """A file's unit in astropy's spelling; None if it is blank."""
    text = re.sub(r"^\[|]$", "", str(written).strip())
    if not text:
        return None
    if known := SPELLINGS.get(text.replace(" ", "").lower()):
        return known
    unit = units.Unit(text, parse_strict="silent")
    if not any(map(unit.is_equivalent, ("K", "Jy/beam", "Jy/pix", "Jy/sr"))):
        raise InputError(f"its unit is '{written}'; convert it to K, mK or Jy/beam")
    return str(unit).replace(" ", "")


def require_room(shape: tuple[int, ...]) -> None:
    if (needed := 12 * math.prod(map(float, shape))) > MEMORY_BYTES:
        raise InputError(
            f"a cube of shape {shape} needs about {needed / 1e9:.0f} GB, and this machine has "
            f"{MEMORY_BYTES / 1e9:.0f} GB; cut it down"
        )


def chosen(key: str | None, cubes: Mapping[str, Any], usual: str | None = None) -> str:
    """Which of a file's cubes to read. A key may leave out the HDF5 groups, and be in any case."""
    key = usual if key is None and usual in cubes else key
    if key is not None and key in cubes:
        return key
    names = [
        n for n in cubes if key is None or f"/{n}".lower().endswith(f"/{key.lstrip('/')}".lower())
    ]
    if key is not None and not names:
        raise unknown("key", key, cubes)
    if len(names) != 1:
        held = f"the cubes {', '.join(names[:10])}; choose with `key`" if names else "no 3D array"
        raise InputError(f"it holds {held}")
    return names[0]
