import numpy as np
import pytest
import torch
from astropy import constants, units
from support import white

import eorml as eo

SKA = eo.Telescope("ska-aa4", hours=1000)


def tracks_in_wavelengths(telescope, latitude_deg, hours, wavelength):
    """Every baseline's (u, v) through the night, by Thompson, Moran & Swenson's rotation."""
    east, north, up = (telescope.antennas_m[:, None] - telescope.antennas_m)[
        np.triu_indices(len(telescope.antennas_m), 1)
    ].T
    lat = np.radians(latitude_deg)
    x, y, z = up * np.cos(lat) - north * np.sin(lat), east, north * np.cos(lat) + up * np.sin(lat)
    hour = (np.linspace(-0.5, 0.5, 49)[1::2] * hours * np.pi / 12)[:, None]
    u = np.sin(hour) * x + np.cos(hour) * y
    v = np.sin(lat) * (np.sin(hour) * y - np.cos(hour) * x) + np.cos(lat) * z
    return u / wavelength, v / wavelength


@pytest.mark.parametrize(("cells", "box_mpc"), [(32, 128), (128, 512)])
def test_drawn_noise_has_the_radiometer_power(cells, box_mpc):
    """From antennas and SEFD to the power of drawn cubes, sharing no code with the library."""
    cube = eo.Cube(torch.zeros(2**22 // cells**3, cells, cells, cells), box_mpc / cells, 8.0)
    frequency = 1420.405751768 * units.MHz / 9
    wavelength = (constants.c / frequency).to("m")
    distance = cube.cosmology.comoving_distance(8.0)
    depth = constants.c * 81 / (cube.cosmology.H(8.0) * 1420.405751768 * units.MHz)
    sefd = np.interp(frequency.value, [150, 160], [2467.6, 2382.5]) * units.Jy
    per_baseline = (
        distance**2
        * depth
        * (wavelength**2 * sefd / (2 * constants.k_B)) ** 2
        / (2 * 1000 * units.hour)
    )

    u, v = tracks_in_wavelengths(SKA, -26.824722, 6, wavelength.value)
    cell_u = distance.value / box_mpc
    edges = (np.arange(cells + 1) - cells // 2 - 0.5) * cell_u
    counts = sum(
        np.histogram2d(s * u.ravel(), s * v.ravel(), [edges] * 2)[0] for s in (1, -1)
    ) / len(u)
    density = np.fft.ifftshift(counts) / cell_u**2

    noise = SKA(cube, seed=0).brightness_mk.numpy()
    power = (
        (np.abs(np.fft.fft2(noise, axes=(1, 2))) ** 2).mean((0, 3)) / cells**2 * cube.cell_mpc**3
    )
    radius = np.hypot(*np.meshgrid(*[np.fft.fftfreq(cells, 1 / cells) * cell_u] * 2))
    for low, high in ((60, 200), (200, 400), (400, 700), (700, 1000)):
        ring = (radius >= low) & (radius < high)
        expected = per_baseline.to_value("mK2 Mpc3") / density[ring].mean()
        assert 1 / (1 / power[ring]).mean() == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize(
    ("name", "antennas"),
    [("ska-aa4", 512), ("ska-aastar", 307), ("ska-2016", 512), ("hera-350", 350)],
)
def test_coverage_counts_every_baseline_twice(name, antennas):
    telescope = eo.Telescope(name, hours=100, max_baseline_m=3000)
    assert len(telescope.antennas_m) == antennas
    latitude, hours = (-30.72, 0.67) if name == "hera-350" else (-26.82, 6)
    inside = (np.hypot(*tracks_in_wavelengths(telescope, latitude, hours, 1)) <= 3000).sum(1).mean()
    coverage = telescope.coverage(white((127, 140, 2), 2.0).geometry)
    assert float(coverage[..., 0].sum()) == pytest.approx(2 * inside, rel=2e-3)


def test_the_2016_layout_in_degrees_has_the_spiral_arms_of_aa4_in_metres():
    old, new = (eo.Telescope(name, hours=1).antennas_m[:, :2] for name in ("ska-2016", "ska-aa4"))
    arms = new[np.linalg.norm(new, axis=1) > 5000]
    assert np.median(np.linalg.norm(arms[:, None] - old, axis=-1).min(1)) < 300


def test_a_drift_scan_spreads_its_hours_over_about_nine_fields():
    geometry = eo.Cube(torch.zeros(32, 32, 2), 16.0, 1420.405751768 / 150 - 1).geometry
    drift = eo.Telescope("hera-350", hours=1080)
    track = drift.replace(scan="track", hours_per_night=0.6704)
    ratio = drift.noise_power(geometry)[2, 1, 0] / track.noise_power(geometry)[2, 1, 0]
    assert float(ratio) == pytest.approx(8.95, rel=0.01)


@pytest.mark.parametrize("cone", [False, True])
@pytest.mark.parametrize("shape", [(16, 16, 12), (15, 18, 11)])
def test_a_function_of_frequency_changes_nothing(shape, cone):
    cube = white(shape, 4.0, cone=cone, dtype=torch.float64)
    offset = cube.with_brightness(cube.brightness_mk + 1e6 * torch.randn(shape[-1]).double())
    torch.testing.assert_close(SKA(offset, seed=1).brightness_mk, SKA(cube, seed=1).brightness_mk)
    assert SKA(cube, seed=1).brightness_mk.mean((0, 1)).abs().max() < 1e-9


def test_each_channel_of_a_light_cone_is_observed_at_its_own_frequency():
    cone = white((24, 24, 200), 8.0, cone=True)
    for index in (0, 199):
        box = eo.Cube(torch.zeros(24, 24, 1), 8.0, cone.redshifts[index])
        torch.testing.assert_close(
            SKA.noise_power(cone.geometry)[..., index],
            SKA.noise_power(box.geometry)[..., 0],
            rtol=1e-3,
            atol=0,
        )
    noise = SKA(cone.with_brightness(0 * cone.brightness_mk), seed=0).brightness_mk
    expected = SKA.noise_power(cone.geometry).mean((0, 1)) / 8.0**3
    np.testing.assert_allclose(
        noise.var((0, 1)).view(4, 50).mean(1), expected.view(4, 50).mean(1), rtol=0.08
    )


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"weighting": "natural"},
        {"smoothing_arcmin": 8},
        {"min_baseline_m": 100, "max_baseline_m": 600},
    ],
)
def test_signal_and_noise_pass_through_one_beam(settings):
    telescope, point = SKA.replace(**settings), torch.zeros(32, 33, 4)
    point[16, 16] = 1
    cube = eo.Cube(point, 8.0, 8.0)
    beam = telescope.beam(cube.geometry)
    torch.testing.assert_close(telescope.replace(noise=False)(cube, seed=0).brightness_mk, beam)
    response = torch.fft.fft2(beam[..., 0]).abs()
    noise, plain = (t.noise_power(cube.geometry)[..., 0] for t in (telescope, SKA))
    assert torch.equal(telescope.kept_modes(cube.geometry)[..., 0], noise > 0)
    if "max_baseline_m" in settings:
        assert 0.05 < (noise > 0).float().mean() < 0.4
        assert response[noise == 0].max() < 1e-5
    else:
        torch.testing.assert_close(
            noise, plain * response**2, rtol=1e-2, atol=1e-4 * float(noise.max())
        )


def test_smoothing_has_the_stated_width():
    cube = white((64, 64, 1), 2.0)
    beam = SKA.replace(smoothing_arcmin=6, min_coverage=1e-6).beam(cube.geometry)[:, 32, 0]
    fwhm_mpc = np.radians(0.1) * cube.cosmology.comoving_distance(8.0).value
    profile = (beam - beam[0]) / (beam[32] - beam[0])
    assert np.interp(32 + fwhm_mpc / 4, np.arange(64), profile) == pytest.approx(0.5, abs=0.01)


def test_noise_falls_with_time_and_differs_across_a_batch():
    empty = eo.Cube(torch.zeros(2, 16, 16, 64), 4.0, 8.0)
    long, short = (SKA.replace(hours=hours)(empty, seed=1).brightness_mk for hours in (1000, 250))
    torch.testing.assert_close(short, 2 * long)
    assert abs(np.corrcoef(long.flatten(1))[0, 1]) < 0.05


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"array": "HERA"}, "did you mean 'hera-350'"),
        ({"hours": -1}, "hours: input should be greater than 0"),
        ({"hour": 1}, "did you mean 'hours'"),
        ({"declination_deg": 60}, "sinks to an elevation"),
        ({"array": "hera-350", "declination_deg": -30}, "looks overhead"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(eo.InputError, match=message):
        SKA.replace(**settings)


def test_cubes_that_it_cannot_observe_are_refused():
    with pytest.raises(eo.InputError, match="SEFD is known from 50 to 350 MHz"):
        SKA(eo.Cube(torch.zeros(8, 8, 8), 4.0, 30.0), seed=0)
    with pytest.raises(eo.InputError, match="measures no mode"):
        eo.Telescope("hera-350", hours=1)(eo.Cube(torch.zeros(4, 4, 4), 1.0, 8.0), seed=0)


def test_a_second_telescope_cannot_double_the_noise():
    sky, telescope = eo.Cube(torch.zeros(8, 8, 8), 4.0, 8.0), eo.Telescope("ska-aa4", hours=100)
    once = telescope(sky, seed=0)
    for again in (telescope, telescope.replace(hours=1000)):
        with pytest.raises(eo.InputError, match="already have a telescope's noise"):
            again(eo.Wedge()(once), seed=1)
    beam_first = telescope(telescope.replace(noise=False)(sky, seed=0), seed=0)
    torch.testing.assert_close(beam_first.brightness_mk, once.brightness_mk)
