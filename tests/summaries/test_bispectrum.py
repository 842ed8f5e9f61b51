from itertools import combinations_with_replacement

import numpy as np
import pytest
import torch
from support import white

import eorml as eo
from eorml.instrument.wedge import uncorrected


def brute_force(cube, edges, angle_deg=None):
    """{(a, b, c): (B, triangles, normalised B)} from every pair of wavevectors."""
    values, shape = cube.brightness_mk.double().numpy(), np.array(cube.geometry.shape)
    spectrum, volume = np.fft.fftn(values) / values.size, values.size * cube.cell_mpc**3
    n = np.indices(2 * ((shape - 1) // 2) + 1).reshape(3, -1).T - (shape - 1) // 2
    k = n * 2 * np.pi / (shape * cube.cell_mpc)
    if angle_deg:
        kept = abs(k[:, 2]) > np.hypot(k[:, 0], k[:, 1]) * np.tan(np.radians(angle_deg))
        n, k = n[kept], k[kept]
    size = np.linalg.norm(k, axis=1)
    shell = np.digitize(size, edges) - 1
    shell_at = np.full(3 * shape, -1)
    shell_at[tuple(n.T)] = shell
    results = {}
    for triple in combinations_with_replacement(range(len(edges) - 1), 3):
        first, second = n[shell == triple[0]][:, None], n[shell == triple[1]][None]
        first, second, third = np.broadcast_arrays(first, second, -first - second)
        closed = shell_at[tuple(np.moveaxis(third, -1, 0))] == triple[2]
        if closed.any():
            mean = np.prod(
                [spectrum[tuple(side[closed].T)] for side in (first, second, third)], 0
            ).real.mean()
            scale = [
                volume
                * (abs(spectrum[tuple(n[shell == s].T)]) ** 2).mean()
                / size[shell == s].mean()
                for s in triple
            ]
            results[triple] = (
                volume**2 * mean,
                closed.sum(),
                volume**2 * mean / np.sqrt(np.prod(scale)),
            )
    return results


def skewed(shape):
    cube = white(shape)
    return cube.with_brightness(cube.brightness_mk.exp())


@pytest.mark.parametrize("shape", [(10, 10, 10), (9, 9, 9), (8, 11, 12)])
@pytest.mark.parametrize(
    ("triangles", "wanted"),
    [
        ("all", lambda a, b, c: True),
        ("equilateral", lambda a, b, c: a == b == c),
        ("isosceles", lambda a, b, c: len({a, b, c}) < 3),
        ("squeezed", lambda a, b, c: a == 0 and b == c != 0),
    ],
)
def test_it_is_the_sum_over_triangles(shape, triangles, wanted):
    # The last bins reach past 2/3 of Nyquist, where a plain FFT estimator aliases.
    cube, edges = skewed(shape), [0.2, 0.55, 0.9, 1.25, 1.7]
    expected = np.array(
        [row for triple, row in brute_force(cube, edges).items() if wanted(*triple)]
    )
    summary = eo.Bispectrum(k_edges=edges, triangles=triangles)
    assert summary(cube).triangles.tolist() == expected[:, 1].tolist()
    np.testing.assert_allclose(summary(cube).values, expected[:, 0], rtol=1e-3)
    np.testing.assert_allclose(
        summary.replace(normalised=True)(cube).values, expected[:, 2], rtol=1e-3
    )


def test_only_triangles_outside_the_wedge_count():
    cube, edges = skewed((10, 10, 14)), [0.2, 0.6, 1.0, 1.5]
    expected = np.array(list(brute_force(cube, edges, 50).values()))
    ours = eo.Bispectrum(k_edges=edges, triangles="all")(eo.Wedge(angle_deg=50)(cube))
    assert ours.triangles.tolist() == expected[:, 1].tolist()
    np.testing.assert_allclose(ours.values, expected[:, 0], rtol=1e-3)
    with pytest.raises(eo.InputError, match="no equilateral triangle closes"):
        eo.Bispectrum(k_edges=[0.8, 1.0, 1.2])(eo.Wedge(angle_deg=75)(cube))


def test_the_rolling_wedges_losses_are_undone_as_in_the_power_spectrum():
    cone = white((15, 15, 41), 5.0, cone=True)
    cone = eo.Wedge(angle_deg=30)(cone.with_brightness(cone.brightness_mk.exp()))
    power, bispectrum = (kind(k_edges=[0.1, 0.4]) for kind in (eo.PowerSpectrum1D, eo.Bispectrum))
    raised = [one(cone).values / one(uncorrected(cone)).values for one in (power, bispectrum)]
    assert raised[0] > 1.02
    torch.testing.assert_close(raised[0] ** 1.5, raised[1])
    normalised = bispectrum.replace(normalised=True)
    torch.testing.assert_close(normalised(cone).values, normalised(uncorrected(cone)).values)


def test_it_is_zero_in_the_mean_for_gaussian_fields_only():
    cubes = eo.Cube.stack([eo.GaussianSky(cells=16, box_mpc=32)(seed=seed) for seed in range(100)])
    summary = eo.Bispectrum(k_edges=[0.15, 0.5, 0.8, 1.1], triangles="all")

    def significance(brightness):
        values = summary(cubes.with_brightness(brightness)).values
        return (values.mean(0) / values.std(0) * 10).abs()

    assert significance(cubes.brightness_mk).max() < 3.5
    assert significance(cubes.brightness_mk + 0.02 * torch.square(cubes.brightness_mk)).min() > 5
