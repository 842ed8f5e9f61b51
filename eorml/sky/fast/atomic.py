"""The atomic and stellar data that come with 21cmFAST, read without importing it."""

from __future__ import annotations

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from eorml.plumbing.errors import InputError

ELECTRON_FRACTIONS = np.append(
    np.outer([1e-4, 1e-3, 1e-2], [1, 2.318, 4.677]), [0.1, 0.5, 0.9, 0.99, 0.999]
)
"""Where the fates of fast electrons are tabulated."""


@dataclass(frozen=True, eq=False)
class AtomicData:
    recfast: np.ndarray
    """(redshifts, 3): z, rising; the electron fraction; the temperature (Seager et al. 1999)."""
    stellar: np.ndarray
    """(22, 2): the share of a star's photons just above each Lyman line from n = 2, and the slope
    of their spectrum (Barkana & Loeb 2005)."""
    deposition: np.ndarray
    """(electron fractions, energies, 4): a fast electron's energy in eV, the share that heats, and
    the ionisations and Lyman-α photons that it makes (Furlanetto & Stoever 2010)."""
    lyman_heating: np.ndarray
    """(2, 101, 101, 51): the erg that a continuum or an injected Lyman-α photon leaves in the gas,
    by log T_K, log T_S and log τ_GP (Reis et al. 2021)."""

    @classmethod
    def from_21cmfast(cls) -> AtomicData:
        package = find_spec("py21cmfast")
        if package is None or package.origin is None:
            raise InputError(
                "spin temperature needs 21cmFAST's atomic tables once: where it is installed, call "
                "save_tables(path) on this Simulator, then pass tables=path here"
            )
        folder = Path(package.origin).with_name("_data")
        heating = np.loadtxt(folder / "Lyman_alpha_heating_table.dat", dtype=np.float32)
        return cls(
            np.loadtxt(folder / "recfast_LCDM.dat", usecols=(0, 1, 3))[::-1].copy(),
            np.loadtxt(folder / "stellar_spectra.dat", usecols=(1, 2), max_rows=22),
            np.stack([_deposition(folder / "x_int_tables", x) for x in ELECTRON_FRACTIONS]),
            heating.T.reshape(2, 101, 101, 51).copy(),
        )


def _deposition(folder: Path, fraction: float) -> np.ndarray:
    name = f"log_xi_{np.log10(fraction):.1f}.dat" if fraction < 0.3 else f"xi_{fraction:.3f}.dat"
    table = np.loadtxt(folder / name, skiprows=3)
    return np.column_stack([table[:, 0], table[:, 2], table[:, 5:8].sum(1), table[:, 4]])
