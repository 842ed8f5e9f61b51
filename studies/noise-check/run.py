"""Is the thermal noise that of 21cmSense and tools21cm? About a minute."""

import json
from importlib.metadata import version
from pathlib import Path

import numpy as np
import py21cmsense
import tools21cm
import torch
from astropy import units
from astropy.cosmology.units import littleh
from matplotlib.figure import Figure

import eorml as eo

HERE = Path(__file__).parent
Z = 8.0
FREQUENCY = 1420.405751768 * units.MHz / (1 + Z)


def rings(radius, power, edges):
    """The inverse-variance mean of a noise power map in rings: what a ring's modes are worth."""
    weight = np.where(np.isfinite(power) & (power > 0), 1 / power, 0)
    return np.histogram(radius, edges)[0] / np.histogram(radius, edges, weights=weight)[0]


def ours(telescope, cells, box_mpc, edges):
    cube = eo.Cube(torch.zeros(cells, cells, 1), box_mpc / cells, Z)
    u = np.fft.fftfreq(cells, box_mpc / cells) * cube.cosmology.comoving_distance(Z).value
    power = telescope.noise_power(cube.geometry)[..., 0].numpy()
    return rings(np.hypot(u[:, None], u), power, edges)


def against_21cmsense(name, dish_m, latitude_deg, edges):
    """One field for 180 nights; for the SKA, its SEFD is given to 21cmSense as a temperature."""
    telescope, tracked = eo.Telescope(name, hours=1080), name != "hera-350"
    beam = py21cmsense.GaussianBeam(dish_size=dish_m * units.m)
    antennas = telescope.antennas_m[np.linalg.norm(telescope.antennas_m, axis=1) < 1200]
    site = {"antpos": antennas * units.m, "beam": beam, "latitude": latitude_deg * units.deg}
    night = {"time_per_day": 6 * units.hour, "n_days": 180, "frequency": FREQUENCY}
    if tracked:
        area = (2.99792458e8 / FREQUENCY.to_value("Hz")) ** 2 / beam.area(FREQUENCY).value
        site["Trcv"] = (
            np.interp(FREQUENCY.value, [150, 160], [2467.6, 2382.5]) * area / 2761.3 * units.K
        )
        night |= {
            "track": 6 * units.hour,
            "tsky_amplitude": 0 * units.K,
            "integration_time": 600 * units.s,
        }
    else:
        site["Trcv"] = 100 * units.K
    cosmology = eo.Cube(torch.zeros(1, 1, 1), 1, Z).cosmology
    observation = py21cmsense.Observation(
        observatory=py21cmsense.Observatory(**site), cosmo=cosmology, **night
    )
    sensitivity = py21cmsense.PowerSpectrum(observation=observation)
    power = (
        sensitivity.thermal_noise(1 * littleh / units.Mpc, observation.Trms).value
        * 2
        * np.pi**2
        / cosmology.h**3
    )
    u = observation.ugrid.value
    theirs = rings(np.hypot(u[:, None], u[len(u) // 2 :]), power, edges)
    # 21cmSense averages over the primary beam (Ω_p² / Ω_pp) and takes uv cells D / λ wide.
    convention = float(
        beam.b_eff(FREQUENCY).value
        / beam.area(FREQUENCY).value ** 2
        / beam.uv_resolution(FREQUENCY) ** 2
    )
    return theirs / ours(telescope, 256, 1500, edges), convention


def against_tools21cm(edges, cells=64, box_mpc=300):
    """Drawn cubes, with tools21cm's window on the noise divided out."""
    cube = eo.Cube(torch.zeros(cells, cells, 1), box_mpc / cells, Z)
    tools21cm.set_hubble_h(cube.cosmology.h)
    tools21cm.set_omega_matter(cube.cosmology.Om0)
    tools21cm.set_omega_lambda(1 - cube.cosmology.Om0)
    settings = {"boxsize": box_mpc, "int_time": 300.0, "declination": -26.82, "verbose": False}
    uv_map, antennas = tools21cm.get_uv_map(cells, Z, **settings)
    noise = tools21cm.noise_cube_coeval(
        cells,
        Z,
        obs_time=1000,
        uv_map=uv_map,
        N_ant=antennas,
        sefd_data="SKA1-LOW",
        seed=0,
        **settings,
    )
    window = np.fft.fftshift(tools21cm.signal_window(cells, "blackmanharris", ndim=2))
    power = (np.abs(np.fft.fft2(noise, axes=(0, 1))) ** 2).mean(-1) / cells**2 * cube.cell_mpc**3
    u = np.fft.fftfreq(cells, cube.cell_mpc) * cube.cosmology.comoving_distance(Z).value
    # The window sits half a cell off centre, and taking the real part averages it over ±u.
    squared = (window**2 + np.roll(window[::-1, ::-1], 1, (0, 1)) ** 2) / 2
    theirs = rings(np.hypot(u[:, None], u), power / squared, edges)
    # tools21cm observes one polarisation, which doubles the noise power.
    return theirs / ours(eo.Telescope("ska-aa4", hours=1000), cells, box_mpc, edges), 2.0


if __name__ == "__main__":
    ska, hera = np.array([60, 120, 200, 300, 400]), np.array([12, 35, 60, 85, 110])
    cases = {
        "21cmSense, HERA-350": (hera, *against_21cmsense("hera-350", 14, -30.7215, hera)),
        "21cmSense, SKA AA4": (ska, *against_21cmsense("ska-aa4", 38, -26.8247, ska)),
        "tools21cm, SKA AA4": (ska, *against_tools21cm(ska)),
    }
    results = {"versions": {name: version(name) for name in ("eorml", "21cmSense", "tools21cm")}}
    figure = Figure((6.5, 3.6), layout="constrained")
    axis = figure.subplots()
    for name, (edges, ratio, convention) in cases.items():
        results[name] = {
            "ring_edges_wavelengths": edges.tolist(),
            "theirs_over_ours": ratio.round(3).tolist(),
            "convention": round(convention, 3),
            "after_convention": (ratio / convention).round(3).tolist(),
        }
        axis.plot((edges[1:] + edges[:-1]) / 2, ratio / convention, "o-", label=name)
    axis.axhspan(0.8, 1.2, color="0.9", label="±20%")
    axis.set(xlabel="|u| [wavelengths]", ylabel="peer's noise power / ours", ylim=(0.6, 1.4))
    axis.legend(ncols=2, fontsize=8)
    figure.savefig(HERE / "noise.png", dpi=100)
    (HERE / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    print(json.dumps(results))
