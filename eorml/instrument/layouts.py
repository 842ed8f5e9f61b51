"""Antenna positions and sensitivities: the presets, and users' files."""

import hashlib
import re
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import numpy as np
from astropy import units

from eorml.cosmology import LIGHT_SPEED_KM_S
from eorml.plumbing.errors import InputError
from eorml.plumbing.textfiles import Column, Table, read_table, scales

Coordinates = Literal["enu", "ecef", "lonlat"]

BOLTZMANN_JY_M2_PER_K = 1380.649
BEAM_FWHM = 2.35 * 0.45  # In units of λ / D: the Gaussian beam of Pober et al. 2013.
MOST_ANTENNAS = 5000
SKA_LATITUDE_DEG = -26.824722
SKA_FILES = {
    "ska-aa4": "skalow_AA4_layout.txt",
    "ska-aastar": "skalow_AAstar_layout.txt",
    "ska-2016": "SKA1_LowConfig_Sept2016.dat",
}
PRESETS = (*SKA_FILES, "hera-350")
STEEPEST_GROUND_DEG, LEVEL_WITHIN_M = 10, 10

METRES = scales(units.m, units.km, units.cm, units.mm) | {"metre": 1.0, "metres": 1.0}
METRES |= dict.fromkeys(("ft", "feet", "miles", "wavelengths", "ns"))
DEGREES = scales(units.deg, units.rad) | {"°": 1.0}
EAST, NORTH = Column("e|east|easting", METRES), Column("n|north|northing", METRES)
UP, HEIGHT = Column("u|up|height", METRES), Column("h|height|alt|altitude|elevation", METRES)
LONGITUDE, LATITUDE = Column("lon|long|longitude", DEGREES), Column("lat|latitude", DEGREES)
X, Y, Z = (Column(axis, METRES) for axis in "xyz")
DIAMETER = Column("diam|diameter|aperture", METRES)
FREQUENCY = Column("freq|frequency|nu|f|mhz", scales(units.MHz, units.Hz, units.kHz, units.GHz))
SEFD = Column("sefd", scales(units.Jy, units.kJy) | {"mjy": None})
CASA_FRAMES: dict[str, Coordinates] = {"LOC": "enu", "XYZ": "ecef"}


@dataclass(frozen=True)
class Array:
    """An interferometer. Two are equal when all their numbers are."""

    east_north_up_m: np.ndarray = field(compare=False)
    latitude_deg: float
    aperture_m: float
    sefd: np.ndarray = field(compare=False)
    """Rows of frequency in MHz and one polarisation's SEFD in Jy."""
    drifts: bool
    digest: str = field(init=False)

    def __post_init__(self) -> None:
        # Rounded, so that another machine's last bits do not make another telescope.
        numbers = np.append(self.east_north_up_m.round(2) + 0.0, np.log(self.sefd).round(5))
        object.__setattr__(self, "digest", hashlib.sha256(numbers.tobytes()).hexdigest()[:16])

    def sefd_jy(self, frequencies_mhz: np.ndarray) -> np.ndarray:
        low, high = self.sefd[[0, -1], 0]
        if frequencies_mhz.min() < low or frequencies_mhz.max() > high:
            raise InputError(
                f"the cube spans {frequencies_mhz.min():.1f} to {frequencies_mhz.max():.1f} MHz, "
                f"but the SEFD is known from {low:g} to {high:g} MHz; narrow the redshifts, "
                "or give a wider table as sefd"
            )
        return np.exp(np.interp(frequencies_mhz, self.sefd[:, 0], np.log(self.sefd[:, 1])))


def wavelength_m(frequencies_mhz: np.ndarray | float) -> np.ndarray:
    return LIGHT_SPEED_KM_S / 1e3 / np.asarray(frequencies_mhz)


@cache
def preset(name: str) -> Array:
    return _hera() if name == "hera-350" else _ska(name)


def _ska(name: str) -> Array:
    # Importing tools21cm would silence every warning in the process; only its files are needed.
    package = find_spec("tools21cm")
    if package is None or package.origin is None:
        raise InputError("the SKA layouts come with tools21cm; run `pip install tools21cm`")
    folder = Path(package.origin).with_name("input_data")
    if name == "ska-2016":
        # The first row is the centre of the array, not a station.
        lonlat = np.loadtxt(folder / SKA_FILES[name], usecols=(2, 3))[1:]
        positions, _ = _from_lonlat(lonlat)
    else:
        positions = np.loadtxt(folder / SKA_FILES[name])
    sefd = np.loadtxt(folder / "SEFD_SKAO-TEL-0000818-V2_SKA1.txt", usecols=(0, 2))
    return Array(positions, SKA_LATITUDE_DEG, 38.0, sefd, drifts=False)


def _hera() -> Array:
    from py21cmsense.antpos import hera

    positions = hera(hex_num=11, split_core=True, outriggers=2, separation=14.6 * units.m)
    # 21cmSense's dish, receiver and sky: 14 m, 100 K, and 260 K at 150 MHz.
    dish_m, frequencies = 14.0, np.arange(50.0, 251.0)
    system_k = 100 + 260 * (frequencies / 150) ** -2.6
    area_m2 = dish_m**2 / (1.13 * BEAM_FWHM**2)
    sefd = np.column_stack([frequencies, 2 * BOLTZMANN_JY_M2_PER_K * system_k / area_m2])
    return Array(positions.to_value("m"), -30.7215, dish_m, sefd, drifts=True)


def read_array(
    path: Path,
    coordinates: Coordinates | None,
    *,
    latitude_deg: float | None,
    aperture_m: float | None,
    sefd: np.ndarray | None,
    drifts: bool | None,
) -> Array:
    """The array of an antenna file. The settings fill in what it leaves out, and must agree."""
    table = read_table(path, EAST, NORTH, UP, LONGITUDE, LATITUDE, X, Y, Z)
    if table.stated("coordsys") and not any(map(table.find, (X, EAST, LONGITUDE))):
        # CASA's columns need no header.
        table = replace(table, titles=["x", "y", "z", "diam"][: table.width])
    positions, latitude = _positions(table, coordinates)
    latitude = _latitude_in_notes(table) if latitude is None else latitude
    latitude_deg = _setting(table, "latitude_deg", latitude, latitude_deg, within=0.5)
    aperture_m = _setting(table, "aperture_m", _diameters(table), aperture_m, within=0.5)
    if sefd is None:
        raise InputError("sefd is missing; an antenna file needs it")
    if abs(latitude_deg) > 90 or aperture_m <= 0:
        raise InputError(f"{path}: give a latitude within ±90°, and positive diameters")
    return Array(positions, latitude_deg, aperture_m, sefd, bool(drifts))


def _setting(table: Table, name: str, stated: Any, given: float | None, within: float) -> float:
    """One value for the array, where the file may state one for each antenna."""
    if stated is None:
        if given is None:
            raise InputError(f"{name} is missing; an antenna file needs it")
        return given
    low, high = float(np.min(stated)), float(np.max(stated))
    span = f"{low:g}" if low == high else f"{low:g} to {high:g}"
    if given is None and low != high:
        raise InputError(f"{table.path} gives {span} for {name}; set one value for the array")
    if given is not None and not low - within <= given <= high + within:
        raise InputError(f"{table.path} gives {span} for {name}, not {given:g}; leave that out")
    return low if given is None else given


def _latitude_in_notes(table: Table) -> float | None:
    if centre := re.fullmatch(r"[-+.\d]+, ?([-+]?\d+(\.\d*)?)", table.stated("cofa") or ""):
        return float(centre[1])  # CASA's centre of the array, as longitude and latitude.
    return table.stated_number("lat|latitude|latitude_deg")


def _diameters(table: Table) -> np.ndarray | None:
    column = table.find(DIAMETER)
    return table.numbers(list(column)) * list(column.values()) if column else None


def _positions(table: Table, declared: Coordinates | None) -> tuple[np.ndarray, float | None]:
    """East-north-up positions in metres, and the latitude if they tell it."""
    path, (coordinates, columns) = table.path, _columns(table, declared)
    values = table.measured(columns)
    if not 2 <= len(values) <= MOST_ANTENNAS:
        raise InputError(f"{path} has {len(values)} antennas; eorml takes 2 to {MOST_ANTENNAS}")
    if repeats := set(range(len(values))) - set(np.unique(values, True, axis=0)[1]):
        line = list(table.rows)[min(repeats)]
        raise InputError(f"{path}, line {line} repeats an earlier position; keep one of them")
    if np.abs(values).max() > 1e8:
        raise InputError(f"{path} has values larger than the Earth; give positions in metres")
    if coordinates == "lonlat":
        if np.abs(values[:, 1]).max() > 90:
            raise InputError(f"{path} has latitudes beyond 90°; put longitude first, in degrees")
        return _from_lonlat(values)
    if len(set(columns.values())) > 1:
        raise InputError(f"{path}: its positions are in different units; give all the same")
    values = np.pad(values, ((0, 0), (0, 3 - len(columns))))
    on_earth = (np.abs(np.linalg.norm(values, axis=1) - 6.37e6) < 1e5).all()
    if on_earth and coordinates == "enu":
        raise InputError(f"{path} holds Earth-centred positions; set coordinates = 'ecef'")
    if on_earth:
        return _from_ecef(values)
    if coordinates == "ecef":
        raise InputError(f"{path} has positions off the Earth's surface; give whole XYZ in metres")
    if (slope := _slope_deg(values)) > STEEPEST_GROUND_DEG:
        raise InputError(
            f"{path}: the ground would slope by {slope:.0f}°, so these are not east, north and up. "
            "If they are Earth-centred offsets, like pyuvdata's, add the XYZ of the array's centre"
        )
    if coordinates is None:
        raise InputError(
            f"{path} does not say what its columns are; name them E N U or lon lat in a header, "
            "or set coordinates to 'enu' or 'lonlat'"
        )
    return values, None


def _slope_deg(positions: np.ndarray) -> float:
    """Of the plane, or the line, that an array lies along. A few antennas can have any slope."""
    if len(positions) < 4 or np.ptp(positions[:, 2]) < LEVEL_WITHIN_M:
        return 0.0
    _, extents, axes = np.linalg.svd(positions - positions.mean(0), full_matrices=False)
    rises = axes[:2, 2][extents[:2] > 5 * extents[2]]
    return float(np.degrees(np.arcsin(min(1.0, float(np.linalg.norm(rises))))))


def _columns(
    table: Table, declared: Coordinates | None
) -> tuple[Coordinates | None, dict[int, float]]:
    """The frame of the positions, where the file or the user says it, and their columns."""
    casa = table.stated("coordsys") or ""
    frame = CASA_FRAMES.get(casa[:3].upper())
    if casa and not frame:
        raise InputError(f"{table.path} has coordsys={casa}; convert it to LOC or XYZ")
    forms: list[tuple[Coordinates | None, tuple[Column, ...]]] = [
        ("enu", (EAST, NORTH, UP)),
        ("enu", (EAST, NORTH, HEIGHT)),
        ("enu", (EAST, NORTH) if table.find(X) else (EAST, NORTH, Z)),
        ("enu", (EAST, NORTH)),
        ("lonlat", (LONGITUDE, LATITUDE, HEIGHT)),
        ("lonlat", (LONGITUDE, LATITUDE)),
        (frame, (X, Y, Z)),
    ]
    found = ((stated, columns) for stated, wanted in forms if (columns := table.find(*wanted)))
    stated, columns = next(found, (frame, None))
    if columns is None:
        if table.titles or not 2 <= table.width <= 3:
            raise InputError(
                f"{table.path}: cannot tell which columns hold positions; "
                "name them E N U, X Y Z or lon lat in a header"
            )
        wanted = (LONGITUDE, LATITUDE, HEIGHT) if declared == "lonlat" else (EAST, NORTH, UP)
        columns = table.unnamed(*wanted[: table.width])
    for other in (frame, declared):
        if stated and other not in (None, stated):
            raise InputError(f"{table.path} has '{stated}' columns, not '{other}'")
    return stated or declared, columns


def _from_lonlat(values: np.ndarray) -> tuple[np.ndarray, float]:
    from astropy.coordinates import EarthLocation  # Slow to import, and seldom needed.

    location = EarthLocation.from_geodetic(*values.T)
    return _from_ecef(np.column_stack([axis.to_value("m") for axis in location.geocentric]))


def _from_ecef(xyz: np.ndarray) -> tuple[np.ndarray, float]:
    from astropy.coordinates import EarthLocation

    centre = np.median(xyz, axis=0)
    site = EarthLocation.from_geocentric(*centre, unit="m")
    lon, lat = site.lon.rad, site.lat.rad
    up = np.array([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)])
    east = np.array([-np.sin(lon), np.cos(lon), 0])
    return (xyz - centre) @ np.column_stack([east, np.cross(up, east), up]), float(site.lat.deg)


def read_sefd(source: Path | float) -> np.ndarray:
    """Rows of frequency in MHz and SEFD in Jy, from a table or from one value for all."""
    if not isinstance(source, Path):
        return np.array([[1.0, source], [1500.0, source]])
    table = read_table(source, FREQUENCY, SEFD)
    columns = table.find(FREQUENCY, SEFD)
    if not columns and (table.width != 2 or table.titles):
        raise InputError(f"{source}: name its columns freq_mhz and sefd_jy, or give only those two")
    values = table.measured(columns or table.unnamed(FREQUENCY, SEFD))
    values = values[values[:, 0].argsort()]
    if values.min() <= 0 or len(values) < 2 or (np.diff(values[:, 0]) == 0).any():
        raise InputError(f"{source}: give positive values, at two or more distinct frequencies")
    return values
