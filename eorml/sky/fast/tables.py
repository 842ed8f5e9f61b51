"""The linear power spectrum, σ(M), growth and atomic data that the engine takes from 21cmFAST."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, fields
from functools import cached_property, lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.interpolate import CubicSpline

from eorml.cosmology import HUBBLE, OMEGA_B, OMEGA_M
from eorml.plumbing import files
from eorml.plumbing.errors import InputError
from eorml.sky.fast.atomic import AtomicData
from eorml.sky.request import Request

DEFAULT_FILE = Path(__file__).with_name("planck18.h5")
COSMOLOGY = {
    "hlittle": HUBBLE,
    "OMm": OMEGA_M,
    "OMb": OMEGA_B,
    "SIGMA_8": 0.8102,
    "POWER_INDEX": 0.9665,
}


class Tables:
    """Smooth interpolations of the tables for one cosmology."""

    def __init__(self, inputs: Mapping[str, float], arrays: Mapping[str, np.ndarray]) -> None:
        self.inputs, self.arrays = dict(inputs), dict(arrays)
        self._power = CubicSpline(np.log(arrays["k"]), np.log(arrays["power"]))
        self._variance = CubicSpline(np.log(arrays["mass"]), arrays["sigma"] ** 2)
        self._growth = CubicSpline(np.log1p(arrays["redshift"]), np.log(arrays["growth"]))

    @classmethod
    def from_21cmfast(cls, inputs: Mapping[str, float]) -> Tables:
        grids = {
            "k": np.geomspace(1e-4, 1e3, 600),
            "mass": np.geomspace(1e4, 1e19, 76),
            "redshift": np.geomspace(1, 400, 120) - 1,
        }
        try:
            reference = import_module("eorml.sky.reference")
        except ImportError:
            raise InputError(
                "a new cosmology needs 21cmFAST once: where it is installed, call "
                "Simulator.save_tables(path), then pass tables=path here"
            ) from None
        request = Request("simple", 64, 128.0, 8.0, None, False)
        power, sigma, growth = reference.tabulate(request, inputs, *grids.values())
        return cls(inputs, grids | {"power": power, "sigma": sigma, "growth": growth})

    @classmethod
    def load(cls, path: str | Path) -> Tables:
        description, groups = files.load_tensors(path, "tables")
        return cls(description["inputs"], {k: v.numpy() for k, v in groups["tables"].items()})

    def save(self, path: str | Path) -> None:
        tensors = {name: torch.from_numpy(values) for name, values in self.arrays.items()}
        files.save_tensors(path, "tables", {"inputs": self.inputs}, {"tables": tensors})

    @cached_property
    def atomic(self) -> AtomicData:
        """What spin temperature needs. Only tables from `with_atomic_data` hold it."""
        return AtomicData(*(self.arrays[field.name] for field in fields(AtomicData)))

    def power(self, k: ArrayLike) -> np.ndarray:
        """P(k) at z = 0 in Mpc³, for k in 1/Mpc."""
        return np.exp(self._power(np.log(k)))

    def variance(self, log_mass: ArrayLike, derivative: int = 0) -> np.ndarray:
        """σ² at z = 0 in a top hat of mass e^`log_mass` M☉, or its derivative by ln M."""
        return self._variance(log_mass, derivative)

    def growth(self, redshift: float) -> float:
        return float(np.exp(self._growth(np.log1p(redshift))))

    def growth_rate(self, redshift: float) -> float:
        """d ln D / d ln a."""
        return -float(self._growth(np.log1p(redshift), 1))


@lru_cache(maxsize=8)
def tables_for(cosmology: tuple[tuple[str, Any], ...], path: Path | None) -> Tables:
    """The tables of a cosmology: from `path`, from the package, or else from 21cmFAST."""
    wanted = dict(cosmology)
    stored = Tables.load(path or DEFAULT_FILE)
    differing = {k: v for k, v in stored.inputs.items() if not np.isclose(v, wanted[k], 1e-9, 0)}
    if not differing:
        return stored
    if path:
        raise InputError(f"{path} holds tables for {differing}; put those values in `fixed`")
    return Tables.from_21cmfast(wanted)


@lru_cache(maxsize=8)
def with_atomic_data(tables: Tables) -> Tables:
    """The same tables, with the atomic data of the installed 21cmFAST if they have none."""
    if all(field.name in tables.arrays for field in fields(AtomicData)):
        return tables
    return Tables(tables.inputs, tables.arrays | asdict(AtomicData.from_21cmfast()))
