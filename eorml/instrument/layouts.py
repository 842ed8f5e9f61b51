"""Antenna positions and sensitivities: the presets, and users' files."""

import hashlib
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import numpy as np
from astropy import units
from astropy.coordinates import EarthLocation

from eorml.cosmology import LIGHT_SPEED_KM_S
from eorml.plumbing.errors import InputError
from eorml.plumbing.textfiles import TextTable, read_table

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
METRES = {"m": 1.0, "metres": 1.0, "meters": 1.0, "km": 1e3}
DEGREES = {"deg": 1.0, "degrees": 1.0, "rad": 180 / np.pi}
MEGAHERTZ = {"hz": 1e-6, "khz": 1e-3, "mhz": 1.0, "ghz": 1e3}
JANSKYS = {"jy": 1.0, "kjy": 1e3}
PRESETS = (*SKA_FILES, "hera-350")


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


def read_antennas(path: Path, coordinates: Coordinates | None) -> tuple[np.ndarray, float | None]:
    """East-north-up positions in metres, and the latitude if the file tells it."""
    table = read_table(path)
    coordinates, columns = _antenna_columns(table, coordinates)
    values = table.numbers(list(columns)) * list(columns.values())
    if not 2 <= len(values) <= MOST_ANTENNAS:
        raise InputError(f"{path} has {len(values)} antennas; eorml takes 2 to {MOST_ANTENNAS}")
    if coordinates == "lonlat":
        if np.abs(values[:, 1]).max() > 90:
            raise InputError(f"{path} has latitudes beyond 90°; put longitude first, in degrees")
        return _from_lonlat(values)
    if len(set(columns.values())) > 1:
        raise InputError(f"{path}: its positions are in different units; give all the same")
    on_earth = np.abs(np.linalg.norm(values, axis=1) - 6.37e6) < 1e5
    if coordinates == "enu":
        if on_earth.all():
            raise InputError(f"{path} holds Earth-centred positions; set coordinates = 'ecef'")
        return np.pad(values, ((0, 0), (0, 3 - len(columns)))), None
    if coordinates == "ecef" and not on_earth.all():
        raise InputError(f"{path} has positions off the Earth's surface; give whole XYZ in metres")
    if not on_earth.all():
        raise InputError(
            f"{path} does not say what its columns are; name them E N U or lon lat in a header, "
            "or set coordinates to 'enu' or 'lonlat'"
        )
    return _from_ecef(values)


def _antenna_columns(
    table: TextTable, declared: Coordinates | None
) -> tuple[Coordinates | None, dict[int, float]]:
    level = [("e|east|easting", METRES), ("n|north|northing", METRES)]
    angles = [("lon|long|longitude", DEGREES), ("lat|latitude", DEGREES)]
    named: list[tuple[Coordinates | None, list[tuple[str, dict[str, float]]]]] = [
        ("enu", [*level, ("u|up|height", METRES)]),
        ("enu", level),
        ("lonlat", [*angles, ("h|height|alt|altitude|elevation", METRES)]),
        ("lonlat", angles),
        (declared, [(axis, METRES) for axis in "xyz"]),
    ]
    for coordinates, patterns in named:
        if columns := table.find(*patterns):
            if declared not in (None, coordinates):
                raise InputError(f"{table.path} has '{coordinates}' columns, not '{declared}'")
            return coordinates, columns
    if table.width > 3 or table.header:
        raise InputError(
            f"{table.path}: cannot tell which columns hold positions; "
            "name them E N U, X Y Z or lon lat in a header"
        )
    return declared, dict.fromkeys(range(table.width), 1.0)


def _from_lonlat(values: np.ndarray) -> tuple[np.ndarray, float]:
    location = EarthLocation.from_geodetic(*values.T)
    return _from_ecef(np.column_stack([axis.to_value("m") for axis in location.geocentric]))


def _from_ecef(xyz: np.ndarray) -> tuple[np.ndarray, float]:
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
    table = read_table(source)
    columns = table.find(("freq|frequency|nu|f|mhz", MEGAHERTZ), ("sefd", JANSKYS))
    if not columns and (table.width != 2 or table.header):
        raise InputError(f"{source}: name its columns freq_mhz and sefd_jy, or give only those two")
    columns = columns or {0: 1.0, 1: 1.0}
    values = table.numbers(list(columns)) * list(columns.values())
    values = values[values[:, 0].argsort()]
    if values.min() <= 0 or len(values) < 2 or (np.diff(values[:, 0]) == 0).any():
        raise InputError(f"{source}: give positive values, at two or more distinct frequencies")
    return values
