"""Steps of the cosmic-dawn integrator against brute force and known limits."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.integrate import quad
from scipy.interpolate import PchipInterpolator

from eorml.sky.fast.collapse import DENSITY_STEPS
from eorml.sky.fast.dawn import annuli, cellwise, conservation, gas, recombination, xrays
from eorml.sky.fast.dawn.background import Background
from eorml.sky.fast.dawn.flooding import Radius, flood
from eorml.sky.fast.dawn.matter import Box, Matter, Moment
from eorml.sky.fast.dawn.radiation import Blend
from eorml.sky.fast.dawn.shells import shells_at
from eorml.sky.fast.dawn.sources import Yields
from eorml.sky.fast.ionisation import LEVELS
from eorml.sky.fast.settings import PARK19, SOURCES
from eorml.sky.request import Request

CPU = torch.device("cpu")
REQUEST = Request("Park19", 16, 150.0, 8.0, None, False)


@pytest.fixture(scope="module")
def settings():
    return PARK19.split(REQUEST, {}, {}, 1, None)[0]


def test_the_compiled_logarithm_has_single_precision():
    values = torch.logspace(-30, 30, 10001)[None]
    torch.testing.assert_close(
        cellwise.logarithm(values, 1e-37), values.log(), rtol=3e-7, atol=3e-7
    )


@pytest.mark.parametrize("cells", [9, 14, 16])
def test_smoothing_only_doubtful_cells_equals_smoothing_the_box(cells, rng):
    shape = (cells,) * 3
    electrons, recombinations = rng.uniform(0, 0.4, shape), rng.exponential(0.5, shape)
    table = np.linspace(0, 1.5, DENSITY_STEPS + 1)
    k = 2 * np.pi * np.fft.fftfreq(cells)
    k = np.sqrt(k[:, None, None] ** 2 + k[:, None] ** 2 + k**2)
    expected, radii = np.zeros(shape), []
    for mpc in (8.0, 3.1, 1.7, 1.0, 0.7, 0.5):
        levels = (LEVELS * rng.beta(1, 2, shape)).astype(np.int16)
        photons, density = 1.5 * (levels + 0.5) / LEVELS, -0.5 + 2 * (levels + 0.5) / LEVELS
        x, n = (
            np.fft.ifftn(np.fft.fftn(field) * (k * mpc * 0.413566994 <= 1)).real
            for field in (electrons, recombinations)
        )
        ionised = photons > (1 - x.clip(0)) * (1 + n.clip(0) / (1 + density))
        expected = np.where((expected == 0) & ionised, mpc * photons, expected)
        # With 0.5 photons for each atom, which is a third of the way up, nothing is ionised.
        numbers = torch.tensor([[mpc, 1.0, LEVELS / 3]])
        tables = torch.from_numpy(levels)[None], torch.from_numpy(table).float()[None], numbers
        radii.append(Radius(mpc, *tables, -0.5, 2 / LEVELS, [True]))
    gamma = torch.zeros(1, cells**3)
    fields = (torch.from_numpy(one).float().view(1, -1) for one in (electrons, recombinations))
    flood(gamma, radii, *fields, float(cells))
    assert 0.1 < (expected > 0).mean() < 0.9
    np.testing.assert_allclose(gamma.view(shape), expected, rtol=1e-5)


def unlit(settings, coupling, kinetic_k, z=15.0, previous=15.0):
    """Gas at the mean density after one step with Lyman-α but without X-rays."""
    kinetic_k = torch.tensor([kinetic_k])
    state = gas.Gas(torch.full_like(kinetic_k, 1e-9), kinetic_k, torch.full_like(kinetic_k, 1e6))
    zero = torch.zeros_like(kinetic_k)
    light = gas.Light(zero, zero, zero + coupling)
    state.advance(zero, light, settings, gas.Epoch.of(settings, z, previous))
    return state


@pytest.mark.parametrize("coupling", [0.1, 3.0, 300.0])
def test_the_spin_temperature_is_the_fixed_point_of_hiratas_iteration(settings, coupling):
    t, cmb = np.array([2.0, 5.0, 20.0, 300.0]), 2.7255 * 16
    # Without Lyman-α, T_S shows how strong the collisions are.
    dark = unlit(settings, 0.0, t.tolist()).spin_k[0].double().numpy()
    collisions = (1 / dark - 1 / cmb) / (1 / t - 1 / dark)
    xi, spin = (1e-7 * gas.Epoch.of(settings, 15.0, 15.0).lyman_depth / t**2) ** (1 / 3), cmb
    for _ in range(100):
        shape = 1 - 0.0631789 / t + 0.115995 / t**2 + (0.336463 / t - 0.401403) / (t * spin)
        x = coupling * shape / (1 + 2.98394 * xi + 1.53583 * xi**2 + 3.85289 * xi**3)
        colour = 1 / t + 0.405535 / t * (1 / spin - 1 / t)
        spin = (1 + x + collisions) / (1 / cmb + x * colour + collisions / t)
    np.testing.assert_allclose(unlit(settings, coupling, t.tolist()).spin_k[0], spin, rtol=1e-4)


def test_unlit_gas_cools_adiabatically(settings):
    cooled = unlit(settings, 0.0, [10.0], z=15.0, previous=15.016).kinetic_k
    assert float(cooled) == pytest.approx(10 / 1.001**2, rel=1e-5)


def test_recombinations_in_a_strong_flux_are_case_b_with_the_clumping_of_the_gas(settings):
    background, z = Background.of(settings), 14.0
    table = recombination.rates(background, CPU).view(300, -1)[70]

    def moment(power, top):
        def weighted(delta):
            width = 2 * 7.61 / (3 * (1 + z))
            return delta ** (power - 2.5) * np.exp(-0.5 * ((delta ** (-2 / 3) - 1) / width) ** 2)

        return quad(weighted, 0.01, top, points=[1, 10])[0]

    uniform = 1e15 * 2.59e-13 * background.hydrogen * (1 + z) ** 3
    assert float(table[-1]) == pytest.approx(uniform * moment(2, 200) / moment(0, 1e4), rel=0.003)
    assert (table.diff() >= 0).all() and table[0] < 0.1 * table[-1]


@pytest.mark.parametrize("index", [-1.0, 1.0, 2.5])
def test_the_spectrum_has_the_luminosity_that_was_asked_for(settings, index, monkeypatch):
    # If each photon's effect is its energy within the band, the effects add up to L_X.
    ev = torch.from_numpy(np.geomspace(24.59, 1e4, xrays.SPECTRUM_ENERGIES))
    erg = 1.602177e-12 * ev * (ev < 2000)
    monkeypatch.setattr(xrays, "_absorbed", lambda *_: erg[:, None, None].expand(-1, 3, 14))
    threshold = ev[800:801]
    spectrum = xrays.Xrays(
        settings, torch.tensor([30.0]).double(), threshold, threshold * 0 + index
    )
    per_gram = 1e30 * 3.15569e7 / 1.989e33
    assert float(spectrum.harder[0, 800, 0]) == pytest.approx(per_gram, rel=0.005)


def test_thin_shells_are_clipped_for_as_long_as_they_ring(settings, monkeypatch):
    box = Box(replace(settings, physics_version="4.3"), 16, 24.0, CPU)
    matter = Matter(box, REQUEST, (1,), False, 0)
    sources = torch.tensor([[-1.0, 0.5, -1.0, 0.0, 10.0, 5000.0]]).double()
    history = annuli.Annuli(box, sources, torch.ones(1).double())
    for z in (13.0, 12.0):
        history.visit(node := Moment(matter, z))
    blend = Blend(torch.full((1, 1, 40), 1 / 40), None, None, torch.ones(1))

    def summed(least):
        monkeypatch.setattr(annuli, "LEAST_RINGING", least)
        return history.summed(node, shells_at(box, 12.0), blend)

    default, every, none = summed(annuli.LEAST_RINGING), summed(0), summed(2)
    assert (default - every).abs().mean() < 1e-4 and (none - every).abs().mean() > 0.01


def test_the_lag_of_photon_conservation_is_21cmfasts(settings):
    # 21cmFAST takes a minute to calibrate, so its calibration and the lags it found are stored.
    known = json.loads(Path(__file__).with_name("photon_conservation.json").read_text())
    sources = torch.tensor([list(SOURCES.values())], dtype=torch.float64)
    photons = Yields(settings, sources, Box(settings, 12, 48.0, CPU).bubbles)
    analytic = conservation._analytic(photons.log_means_without_floor[0].numpy())
    # 21cmFAST stores each neutral fraction beside the redshift that it visited next.
    history = PchipInterpolator(known["redshifts"][1:], known["neutral"][:-1])
    lag = conservation._lag(analytic, history, 1.02)
    np.testing.assert_allclose(lag.neutral, known["lag_neutral"], atol=1e-5)
    np.testing.assert_allclose(lag.lags, known["lags"], atol=0.01)
