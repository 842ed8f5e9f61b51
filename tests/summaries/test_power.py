import numpy as np
import powerbox
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import full_k, white

import eorml as eo
from eorml.instrument.wedge import uncorrected

SHAPES = [(24, 24, 24), (21, 21, 21), (16, 19, 30), (17, 14, 25)]


def red(shape, seed=0):
    """A field with structure, a mean, and a spectrum far from flat."""
    cube = white(shape, seed=seed)
    return cube.with_brightness(cube.brightness_mk.cumsum(0).cumsum(2).abs() + 20)


@pytest.mark.parametrize("shape", SHAPES)
def test_1d_matches_powerbox(shape):
    cube, edges = red(shape), np.geomspace(0.101, 1.9, 7)[1:]
    theirs = powerbox.get_power(
        cube.brightness_mk.double().numpy(),
        [2.0 * n for n in shape],
        bins=edges,
        ignore_zero_mode=True,
        bins_upto_boxlen=True,
    )
    ours = eo.PowerSpectrum1D(k_edges=edges)(cube)
    np.testing.assert_allclose(ours.k, theirs.bin_avg, rtol=1e-6)
    np.testing.assert_allclose(
        ours.values, theirs.power * theirs.bin_avg**3 / (2 * np.pi**2), rtol=1e-4
    )


@pytest.mark.parametrize("shape", SHAPES)
def test_2d_matches_powerbox(shape):
    cube, edges = red(shape), np.linspace(0.11, 1.5, 5)
    theirs = powerbox.get_power(
        cube.brightness_mk.double().numpy(),
        [2.0 * n for n in shape],
        bins=edges,
        res_ndim=2,
        bins_upto_boxlen=True,
    )
    k_par = np.abs(np.fft.fftshift(2 * np.pi * np.fft.fftfreq(shape[2], 2.0)))
    expected = np.stack(
        [theirs.power[:, (k_par >= a) & (k_par < b)].mean(1) for a, b in [(0, 0.5), (0.5, 2)]], -1
    )
    ours = eo.PowerSpectrum2D(k_perp_edges=edges, k_par_edges=[0, 0.5, 2])(cube)
    np.testing.assert_allclose(ours.values, expected.ravel(), rtol=1e-4)


@given(st.tuples(*[st.integers(2, 12)] * 3), st.floats(0.5, 8))
def test_parseval(shape, cell):
    cube = white(shape, cell)
    for summary in (
        eo.PowerSpectrum1D(k_edges=[0, 100], dimensionless=False),
        eo.PowerSpectrum2D(k_perp_edges=[0, 0.4, 0.9, 100], k_par_edges=[0, 0.3, 100]),
    ):
        power = summary(cube)
        assert power.modes.sum() == np.prod(shape) - 1
        variance = (power.values * power.modes).sum() / cube.geometry.volume_mpc3
        assert float(variance) == pytest.approx(
            float(cube.brightness_mk.var(correction=0)), rel=1e-5
        )


def test_removed_modes_are_left_out_and_counted():
    cube, (kx, ky, kz) = red((20, 20, 32)), full_k((20, 20, 32), 2.0)
    telescope = eo.Telescope("ska-aa4", hours=1, noise=False)
    observed = eo.Wedge(angle_deg=50)(telescope(cube, seed=0))
    power = eo.PowerSpectrum1D(k_edges=[0.2, 0.7, 1.2], dimensionless=False)(observed)
    k, exact = (
        np.sqrt(kx**2 + ky**2 + kz**2),
        np.abs(np.fft.fftn(cube.brightness_mk.double().numpy())) ** 2 * 8 / 12800,
    )
    kept = (abs(kz) > np.hypot(kx, ky) * np.tan(np.radians(50))) & (np.hypot(kx, ky) > 0)
    bins = [kept & (k >= low) & (k < high) for low, high in ((0.2, 0.7), (0.7, 1.2))]
    assert power.modes.tolist() == [inside.sum() for inside in bins]
    np.testing.assert_allclose(power.values, [exact[inside].mean() for inside in bins], rtol=1e-4)


@pytest.mark.parametrize("taper", [None, "hann"])
def test_the_rolling_wedge_leaves_white_noise_its_power(taper):
    cones = eo.Wedge()(white((40, 32, 32, 130), 5.0, cone=True))
    edges = [0.1, 0.22, 0.32, 0.45, 0.65]
    power = eo.PowerSpectrum1D(k_edges=edges, chunks=3, dimensionless=False, taper=taper)
    values = power(cones).values / 125
    assert ((values.mean(0) - 1).abs() < 3.5 * values.std(0) / 40**0.5).all()
    modes = power(cones[0]).modes
    assert float((values.mean(0) * modes).sum() / modes.sum()) == pytest.approx(1, abs=0.01)
    assert power(uncorrected(cones)).values.mean() / 125 < 0.97


def test_an_empty_bin_is_never_a_number():
    filtered = eo.Wedge(angle_deg=75, buffer_k=0.3)(white((16, 16, 16)))
    with pytest.raises(
        eo.InputError, match=r"no mode lies in \[0.1, 0.3\).*after the wedge.*k = 0.393"
    ):
        eo.PowerSpectrum1D(k_edges=[0.1, 0.3, 1])(filtered)
    power = eo.PowerSpectrum2D(k_perp_edges=[0, 0.1, 0.3, 1], k_par_edges=[0, 0.3, 1, 2])(filtered)
    assert list(zip(power.k_perp_bin.tolist(), power.k_par_bin.tolist(), strict=True)) == [
        (0, 1),
        (0, 2),
        (1, 2),
    ]
    assert (power.values > 0).all()


@pytest.mark.parametrize("taper", ["hann", "blackman"])
def test_a_taper_keeps_white_power_and_stops_a_ramp_leaking(taper):
    cube = white((32, 32, 64))
    plain = eo.PowerSpectrum2D(k_perp_edges=[0, 2], k_par_edges=[0.6, 1.5])
    assert float(plain.replace(taper=taper)(cube).values) == pytest.approx(8, rel=0.03)
    ramp = cube.with_brightness(cube.brightness_mk[..., :1] * torch.linspace(0, 1, 64))
    assert plain.replace(taper=taper)(ramp).values < 1e-4 * plain(ramp).values


def test_cross_power_of_a_known_mixture():
    first, other = white((40, 40, 40), seed=1), white((40, 40, 40), seed=2)
    second = first.with_brightness(-3 * first.brightness_mk + 4 * other.brightness_mk)
    cross = eo.CrossPower(k_edges=[0.5, 1.0, 1.5])
    np.testing.assert_allclose(cross(first, second).values, -0.6, atol=0.02)
    np.testing.assert_allclose(cross(first, eo.Wedge(angle_deg=40)(first)).values, 1, atol=1e-5)
    np.testing.assert_allclose(cross(first).values, 0, atol=0.04)
    assert cross(first.with_brightness(first.brightness_mk.exp())).values.min() > 0.5
    with pytest.raises(eo.InputError, match="different grids"):
        cross(first, white((40, 40, 40), 3.0))
