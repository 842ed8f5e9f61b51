"""The challenge's tables, and how a simulated spectrum becomes one like them."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

import eorml as eo

H = 0.6766
REST_MHZ = 1420.405751768
BANDS = {"151.0_165.9": (151, 166), "166.0_180.9": (166, 181), "181.0_195.9": (181, 196)}
REDSHIFT_EDGES = [REST_MHZ / frequency - 1 for frequency in (196, 181, 166, 151)]
EDGES = H * np.linspace(0.025, 0.525, 11)
SPECTRA = eo.Concatenate(
    *(
        eo.PowerSpectrum2D(k_perp_edges=EDGES, k_par_edges=EDGES, frequency_edges_mhz=band)
        for band in BANDS.values()
    )
)
# Arrays of power are (..., band, bin) in mK² Mpc³, with k∥ varying fastest along the bins.
K_PERP, K_PAR = (k.ravel() for k in np.meshgrid(*[(EDGES[1:] + EDGES[:-1]) / 2] * 2, indexing="ij"))
K = np.hypot(K_PERP, K_PAR)
SHELL = np.digitize(K / H, [0.09, 0.15, 0.21, 0.29, 0.39, 0.52])
MODES_PER_MPC3 = K_PERP * np.diff(EDGES)[0] ** 2 / (2 * np.pi**2)
DEPTH_MPC = 260

# What is not known about the survey.
SIDE_MPC = (350, 700)
NOISE_LEVEL_ERROR = 0.03  # In each column of k⊥.
FIRST_ROW_EXCESS = 0.1  # At most, as a share of the noise: foregrounds sit at low k∥.
# How far ln P of another simulator may be from ours: shared by the bands, and in each alone.
AMPLITUDE, TILT, ROUGHNESS = (0.25, 0.15), (0.2, 0.1), 0.1
PIVOT = 0.15


def read_tables(folder: Path, name: str) -> np.ndarray:
    sky = eo.Simulator(engine="torch", cells=48, box_mpc=240, redshift_range=(6.2, 8.45))
    bins = {"k_perp": folder / "bins_kper.txt", "k_par": folder / "bins_kpar.txt"}
    units = {"quantity": "P", "unit": "K", "little_h": True, "h": H}
    return np.stack(
        [
            eo.read_power(folder / f"Pk_{name}_{band}.txt", **bins, **units).like(part)
            for band, part in zip(BANDS, SPECTRA(sky(seed=0)).parts, strict=True)
        ]
    )


def with_model_error(power: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    def draw(shared, own):
        return rng.normal(0, shared, (len(power), 1, 1)) + rng.normal(0, own, (len(power), 3, 1))

    rough = rng.normal(0, ROUGHNESS, (len(power), 3, SHELL.max() + 1))[..., SHELL]
    return power * np.exp(draw(*AMPLITUDE) + draw(*TILT) * np.log(K / PIVOT) + rough)


@dataclass(frozen=True)
class Survey:
    noise: np.ndarray

    def observe(self, signal: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Add the noise and its scatter. A simulated signal brings its own sample variance."""
        count, noise = len(signal), self.noise
        modes = MODES_PER_MPC3 * DEPTH_MPC * rng.uniform(*SIDE_MPC, (count, 1, 1)) ** 2
        level = rng.normal(1, NOISE_LEVEL_ERROR, (count, 3, 10)).repeat(10, -1)
        excess = rng.uniform(0, FIRST_ROW_EXCESS, (count, 3, 1)) * (K_PAR.min() == K_PAR)
        scatter = np.sqrt(2 * noise * (noise + 2 * signal) / modes)
        return rng.normal(signal + noise * (level + excess), scatter)

    def shells(self, power: np.ndarray) -> np.ndarray:
        """(..., band, shell) means of the power less the noise, weighted by the noise's errors."""
        weights = (np.unique(SHELL)[:, None] == SHELL) * MODES_PER_MPC3 / self.noise[:, None] ** 2
        return np.einsum("...bi,bsi->...bs", power - self.noise, weights) / weights.sum(-1)

    def summary(self, power: np.ndarray) -> np.ndarray:
        """The shells on a scale that is linear within the noise and logarithmic above it."""
        floor = NOISE_LEVEL_ERROR * self.shells(2 * self.noise)
        return np.arcsinh(self.shells(power) / floor).reshape(*power.shape[:-2], -1)
