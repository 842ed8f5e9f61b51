import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import full_k, white

import eorml as eo
from eorml.cosmology import planck
from eorml.instrument.wedge import edge_response


def test_published_angles_and_share_of_modes():
    angles = np.degrees(np.arctan(eo.Wedge().slope([7, 8, 8.5], planck())))
    np.testing.assert_allclose(angles, [72.4, 73.9, 74.5], atol=0.06)
    assert eo.Wedge(fov_deg=30).slope(8, planck()) == pytest.approx(
        eo.Wedge().slope(8, planck()) / 2
    )
    kept = eo.Wedge(angle_deg=75).kept_modes(white((64, 64, 64)).geometry)
    assert float(kept.float().mean()) == pytest.approx(0.019, abs=0.001)


@given(st.tuples(*[st.integers(6, 13)] * 3), st.floats(1, 80), st.floats(0, 0.3), st.floats(0, 0.6))
def test_a_box_loses_exactly_the_wedge(shape, angle, buffer, floor):
    cube, (kx, ky, kz) = white((2, *shape), dtype=torch.float64), full_k(shape, 2.0)
    kept = (abs(kz) > np.hypot(kx, ky) * np.tan(np.radians(angle)) + buffer + 1e-8) & (
        abs(kz) > floor
    )
    expected = np.fft.ifftn(
        np.fft.fftn(cube.brightness_mk.numpy(), axes=(1, 2, 3)) * kept, axes=(1, 2, 3)
    )
    filtered = eo.Wedge(angle_deg=angle, buffer_k=buffer, min_k_par=floor)(cube)
    np.testing.assert_allclose(filtered.brightness_mk, expected.real, atol=1e-10)


def wave(k_perp_modes, k_par, slices=800, cells=16, cell_mpc=4.0):
    x, depth = np.arange(cells)[:, None, None], np.arange(slices) * cell_mpc
    values = np.cos(2 * np.pi * k_perp_modes * x / cells + k_par * depth) * np.ones((1, cells, 1))
    return eo.Cube(values, cell_mpc, eo.slice_redshifts(5.5, slices, cell_mpc))


def test_the_rolling_edge_follows_redshift():
    # This wave lies outside the horizon wedge at low redshift and inside it at high redshift.
    k_perp, k_par = 2 * np.pi / 64, 0.45
    cone = wave(1, k_par)
    left = eo.Wedge()(cone).brightness_mk.std((0, 1)) / cone.brightness_mk.std((0, 1))
    edge = k_perp * eo.Wedge().slope(cone.redshifts, cone.cosmology)
    inner = (np.arange(800) > 40) & (np.arange(800) < 760)
    passed, removed = left[inner & (edge < k_par - 0.08)], left[inner & (edge > k_par + 0.08)]
    assert min(len(passed), len(removed)) > 80
    np.testing.assert_allclose(passed, 1, atol=0.01)
    assert removed.max() < 0.01
    assert np.interp(k_par, edge, left) == pytest.approx(0.5, abs=0.15)


def test_smooth_spectra_are_removed_up_to_the_ends_of_a_cone():
    cone = wave(1, 0.0, slices=203)
    spectrum = torch.from_numpy((cone.frequencies_mhz / 150) ** -2.55)
    bright = cone.with_brightness(cone.brightness_mk * spectrum)
    left = eo.Wedge()(bright).brightness_mk.abs().amax((0, 1)) / spectrum
    assert left.max() < 3e-3
    assert left[40:-40].max() < 1e-4
    assert (
        eo.Wedge()(cone.with_brightness(torch.full((16, 16, 203), 20.0))).brightness_mk.abs().max()
        < 1e-4
    )


@pytest.mark.parametrize("shape", [(16, 16, 256), (15, 18, 201)])
def test_modes_clear_of_the_edge_keep_their_power_in_a_cone(shape):
    cone = white((4, *shape), cone=True)
    power = eo.PowerSpectrum2D(k_perp_edges=[0, 0.22], k_par_edges=[1.0, 1.5], chunks=2)
    filtered = eo.Wedge()(cone)
    np.testing.assert_allclose(power(filtered).values, power(cone).values, rtol=0.02)
    torch.testing.assert_close(eo.Wedge()(cone[2]).brightness_mk, filtered[2].brightness_mk)


@pytest.mark.parametrize("cone", [False, True])
def test_a_wedge_that_leaves_nothing_is_refused(cone):
    with pytest.raises(eo.InputError, match="removes every mode"):
        eo.Wedge(buffer_k=2)(white((8, 8, 16), cone=cone))


@pytest.mark.parametrize("leakage", [0, 0.04])
def test_foregrounds_leak_the_chosen_share(leakage):
    empty = eo.Cube(torch.zeros(400, 12, 12, 24), 4.0, 8.0)
    dirty = eo.Foregrounds(rms_mk=50, leakage=leakage)(empty, seed=0)
    assert float(dirty.brightness_mk.square().mean()) == pytest.approx(2500, rel=0.04)
    past = eo.Wedge()(dirty).brightness_mk.square().mean()
    assert float(past) == pytest.approx(2500 * leakage, rel=0.06, abs=1e-6)


def test_foregrounds_in_a_cone_brighten_to_low_frequency_and_mostly_go():
    cone = white((40, 12, 12, 150), 4.0, cone=True)
    dirty = eo.Foregrounds(rms_mk=50)(cone.with_brightness(0 * cone.brightness_mk), seed=0)
    rms = dirty.brightness_mk.std((0, 1, 2))
    expected = (cone.frequencies_mhz[-10] / cone.frequencies_mhz[10]) ** -2.55
    assert float(rms[-20:].mean() / rms[:20].mean()) == pytest.approx(expected, rel=0.06)
    assert eo.Wedge(buffer_k=0.1)(dirty).brightness_mk[..., 30:-30].std() < 0.05


@pytest.mark.parametrize("part", [slice(None), slice(0, 20), slice(21, 46)])
@pytest.mark.parametrize("tapered", [False, True])
def test_the_edge_response_is_that_of_filtering_every_unit_impulse(part, tapered):
    impulses = torch.zeros(60, 16, 15, 60)
    impulses[:, 0, 0] = torch.eye(60)
    cone = eo.Cube(impulses, 5.0, eo.slice_redshifts(7.0, 60, 5.0))
    section = eo.Wedge(fov_deg=40, window_mpc=130)(cone).section(part)
    slices = section.geometry.shape[2]
    window = torch.hann_window(slices) if tapered else torch.ones(slices)
    modes = torch.fft.rfftn(section.brightness_mk * window / window.norm(), dim=(1, 2, 3))
    kept = section.geometry.kept_modes()
    expected = modes.abs().square().sum(0)[kept]
    assert expected.min() < 0.8
    torch.testing.assert_close(
        edge_response(section.geometry, window)[kept], expected, rtol=0, atol=1e-4
    )
