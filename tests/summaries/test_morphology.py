import numpy as np
import pytest
import torch
from scipy import ndimage, stats
from skimage import measure
from support import full_k, white

import eorml as eo

X, Y, Z = np.indices((80, 80, 80)) - 39.7
CELL = 0.5


def totals(region):
    """Volume, area, integrated mean curvature and Euler characteristic."""
    cube = eo.Cube(region, CELL, 8.0)
    values = eo.MinkowskiFunctionals(thresholds=[0.5], unit="mk")(cube).values.numpy()
    return values * cube.geometry.volume_mpc3 * [1, 6, 3 * np.pi, 1]


def test_spheres():
    radius = 30 * CELL
    expected = [4 / 3 * np.pi * radius**3, 4 * np.pi * radius**2, 4 * np.pi * radius, 1]
    sphere = X**2 + Y**2 + Z**2 < 30**2
    np.testing.assert_allclose(totals(sphere), expected, rtol=0.02)
    np.testing.assert_allclose(totals(np.roll(sphere, 40, (0, 1, 2))), totals(sphere), rtol=1e-5)
    assert totals((abs(X) - 20) ** 2 + Y**2 + Z**2 < 100)[3] == pytest.approx(2, abs=1e-3)


def test_a_torus():
    # Tilted, because Crofton's formula on a lattice assumes no favoured direction.
    height = (X + 2 * Y + 2 * Z) / 3
    torus = (np.sqrt(X**2 + Y**2 + Z**2 - height**2) - 26) ** 2 + height**2 < 10**2
    major, minor = 26 * CELL, 10 * CELL
    expected = [
        2 * np.pi**2 * major * minor**2,
        4 * np.pi**2 * major * minor,
        2 * np.pi**2 * major,
        0,
    ]
    np.testing.assert_allclose(totals(torus), expected, rtol=0.05, atol=1e-3)


def test_euler_characteristic_matches_scikit_image(rng):
    region = np.pad(rng.random((14, 17, 19)) < 0.3, 1)
    assert totals(region)[3] == pytest.approx(
        measure.euler_number(region, connectivity=3), abs=1e-3
    )


@pytest.mark.parametrize("cone", [False, True])
def test_gaussian_fields_follow_tomita(cone):
    nu = np.array([-1.5, -0.7, 0, 0.7, 1.5])
    cubes = white((6, 96, 96, 96), 1.0, cone=cone)
    ours = (
        eo.MinkowskiFunctionals(thresholds=nu, smoothing_mpc=3.0)(cubes).values.mean(0).view(4, -1)
    )
    scale, gauss = np.sqrt(1 / (2 * 3.0**2) / (2 * np.pi)), stats.norm.pdf(nu)
    expected = [
        stats.norm.sf(nu),
        2 / 3 * scale * gauss,
        2 / 3 * scale**2 * nu * gauss,
        scale**3 * (nu**2 - 1) * gauss,
    ]
    for row, exact, tolerance in zip(ours, expected, (0.01, 0.03, 0.06, 0.15), strict=True):
        np.testing.assert_allclose(row, exact, atol=tolerance * np.abs(exact).max())


@pytest.mark.parametrize("cone", [False, True])
def test_free_paths_in_a_sphere(cone):
    radius, edges = 30 * CELL, np.array([0.7, 2.2, 5.1, 10, 17.3, 25, 31, 39])
    redshifts = eo.slice_redshifts(7, 80, CELL) if cone else 8.0
    cube = eo.Cube(np.roll(X**2 + Y**2 + Z**2 > 30**2, 25, 0), CELL, redshifts)
    x = np.minimum(edges / radius, 2)
    expected = np.diff(3 * x / 4 - x**3 / 16) / np.diff(np.log(edges))
    np.testing.assert_allclose(eo.BubbleSizes(edges_mpc=edges)(cube).values, expected, atol=0.005)


def bubbly(seed=0):
    """A neutral fraction and a density, with a third of the volume in bubbles."""
    fields = white((2, 48, 48, 48), seed=seed).brightness_mk.numpy()
    sources, density = (
        ndimage.gaussian_filter(field, width, mode="wrap")
        for field, width in zip(fields, (3, 1), strict=True)
    )
    return sources < np.quantile(sources, 2 / 3), np.exp(0.25 * density / density.std())


SIZES = eo.BubbleSizes(edges_mpc=[2, 4, 8, 16, 32, 64])


@pytest.mark.parametrize(
    "settings",
    [{}, {"threshold_mk": 3}, {"smoothing_mpc": 2}, {"threshold_mk": 9, "smoothing_mpc": 2}],
)
def test_absorbing_gas_is_not_a_bubble(settings):
    (neutral, density), sizes = bubbly(), SIZES.replace(**settings)
    half_heated = np.where(np.indices(neutral.shape)[0] < 24, 1, -1)
    emitting, absorbing, mixed = (
        sizes(eo.Cube(25 * sign * neutral * density, 2.0, 12.0)).values
        for sign in (1, -1, half_heated)
    )
    assert (
        emitting.sum() > 0.5 and torch.equal(absorbing, emitting) and torch.equal(mixed, emitting)
    )
    assert not sizes(eo.Cube(-150 * density, 2.0, 17.0)).values.any()


@pytest.mark.parametrize("noise_mk", [0, 3])
@pytest.mark.parametrize("brightness_mk", [25, -100])
@pytest.mark.parametrize("declared", [False, True])
def test_bubbles_are_found_on_either_side_of_an_observed_mean(brightness_mk, noise_mk, declared):
    neutral, density = bubbly()
    sky = brightness_mk * neutral * density + noise_mk * white(neutral.shape).brightness_mk.numpy()
    filters = (eo.Telescope("ska-aa4", hours=1000),) if declared else ()
    observed = eo.Cube(sky - sky.mean(), 2.0, 9.0, filters=filters)
    sizes = SIZES.replace(threshold_mk=-0.3 * abs(brightness_mk))
    truth = SIZES(eo.Cube(neutral, 2.0, 9.0)).values
    np.testing.assert_allclose(sizes(observed).values, truth, atol=0.04)
    right, wrong = ("dark", "bright")[:: np.sign(brightness_mk)]
    assert torch.equal(SIZES(observed).values, SIZES.replace(ionised=right)(observed).values)
    assert (sizes.replace(ionised=wrong)(observed).values - truth).abs().max() > 0.15


def test_each_end_of_an_observed_cone_gets_its_own_side():
    neutral, density = bubbly()
    sky = np.concatenate([25 * neutral * density] * 2 + [-120 * neutral * density] * 2, -1)
    redshifts = eo.slice_redshifts(9.0, 192, 2.0)
    telescope = eo.Telescope("ska-aa4", hours=1000, noise=False)
    observed = telescope(eo.Cube(sky, 2.0, redshifts), seed=0)
    ours, dark, bright = (
        SIZES.replace(chunks=2, ionised=side)(observed).values.view(2, -1)
        for side in ("auto", "dark", "bright")
    )
    assert torch.equal(ours[0], dark[0]) and torch.equal(ours[1], bright[1])
    np.testing.assert_allclose(ours[0], ours[1], atol=0.01)
    assert (dark[1] - ours[1]).abs().max() > 0.05


def test_loud_noise_is_not_taken_for_absorption():
    noise = 300 * white((50, 16, 16, 16)).brightness_mk
    observed = eo.Cube(noise, 2.0, 9.0, filters=(eo.Wedge(),))
    sizes = eo.BubbleSizes(edges_mpc=[2, 4, 8])
    assert torch.equal(sizes(observed).values, sizes.replace(ionised="dark")(observed).values)


def test_moments_match_scipy():
    cube = white((20, 23, 26))
    cube = cube.with_brightness(cube.brightness_mk.exp() + 100)
    raw = cube.brightness_mk.double().numpy()
    smooth = np.fft.ifftn(ndimage.fourier_gaussian(np.fft.fftn(raw), 1.5)).real
    expected = [
        f(field.ravel()) for field in (raw, smooth) for f in (np.var, stats.skew, stats.kurtosis)
    ]
    np.testing.assert_allclose(eo.Moments(smoothing_mpc=[0, 3.0])(cube).values, expected, rtol=2e-3)


@pytest.mark.parametrize(("shape", "scales"), [((21, 18, 25), [4, 7]), ((52, 75, 9), [4, 5.5])])
def test_wavelets_match_complex_harmonics_from_scipy(shape, scales):
    from scipy.special import sph_harm_y

    cube = white(shape)
    kx, ky, kz = full_k(shape, 2.0)
    k = np.sqrt(kx**2 + ky**2 + kz**2)
    angles = np.arctan2(np.hypot(kx, ky), kz), np.arctan2(ky, kx)

    def modulus(field, sigma, degree):
        radial = (
            (k * sigma) ** degree
            * np.exp(-((k * sigma) ** 2) / 2)
            * np.sqrt(4 * np.pi / (2 * degree + 1))
        )
        parts = [
            np.fft.ifftn(np.fft.fftn(field) * radial * sph_harm_y(degree, m, *angles))
            for m in range(-degree, degree + 1)
        ]
        return np.linalg.norm(parts, axis=0)

    ours = eo.WaveletScattering(scales_mpc=scales, max_degree=3, power=0.5)(cube)
    values = cube.brightness_mk.double().numpy()
    for value, degree, first, second in zip(
        ours.values,
        ours.degree.tolist(),
        ours.scale_mpc.tolist(),
        ours.second_scale_mpc.tolist(),
        strict=True,
    ):
        field = modulus(values - values.mean(), first, degree)
        field = modulus(field - field.mean(), second, degree) if second else field
        assert float(value) == pytest.approx(np.sqrt(field).mean(), rel=1e-4)
    assert len(ours.values.unique()) == 12


def test_maps_are_block_means_and_keep_the_mean_on_any_shape():
    cube = white((12, 8, 20))
    expected = measure.block_reduce(cube.brightness_mk.numpy(), (4, 2, 5), np.mean)
    np.testing.assert_allclose(eo.Maps(shape=(3, 4, 4))(cube).values, expected.ravel(), atol=1e-6)
    torch.testing.assert_close(
        eo.Maps(shape=(5, 3, 7))(cube).values.mean(), cube.brightness_mk.mean()
    )
