"""The torch engine's steps against brute force, both as CPU loops and as tensor operations."""

from itertools import product

import numba
import numpy as np
import pytest
import torch
from pretend_cuda import CPU, CUDA

from eorml.sky.fast import density, filtering, fused, ionisation
from eorml.sky.fast.collapse import Scales
from eorml.sky.fast.initial import STARTING_REDSHIFT, InitialConditions
from eorml.sky.fast.tables import DEFAULT_FILE, Tables

TABLES = Tables.load(DEFAULT_FILE)


def tensor(values, device):
    return torch.from_numpy(np.asarray(values, np.float32)).to(device)


def test_the_loops_exponential_is_right_to_rounding():
    @numba.njit(**fused._OPTIONS)  # A cached loop would miss a change to `fused`.
    def exponentials(values):
        return [fused.exp(value) for value in values]

    values = np.append(np.linspace(-87, 88, 20001), [0, np.nan]).astype(np.float32)
    np.testing.assert_allclose(exponentials(values), np.exp(values.astype(float)), rtol=2e-7)


@pytest.mark.parametrize(("cells", "most_waves"), [(12, 12), (13, 13), (14, 5), (15, 5)])
def test_sharp_k_keeps_the_modes_inside_its_sphere(cells, most_waves, rng, monkeypatch):
    monkeypatch.setattr(filtering, "MOST_WAVES", most_waves)
    monkeypatch.setattr(filtering, "_waves", filtering._waves.__wrapped__)
    boxes, radii = rng.normal(size=(2, cells, cells, cells)), [1.0, 1.7, 3.0, 5.0, 40.0]
    k = np.linalg.norm(np.meshgrid(*[2 * np.pi * np.fft.fftfreq(cells, 30 / cells)] * 3), axis=0)
    for radius, ours in zip(radii, filtering.sharp_k(tensor(boxes, CPU), 30.0, radii), strict=True):
        modes = np.fft.fftn(boxes, axes=(1, 2, 3)) * (k * radius <= 2.41799)
        np.testing.assert_allclose(ours, np.fft.ifftn(modes, axes=(1, 2, 3)).real, atol=1e-5)


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("n", [2, 3])
def test_cloud_in_cell_equals_moving_each_particle(n, rng):
    cells, growth, start = 5, TABLES.growth(3.0), TABLES.growth(STARTING_REDSHIFT)
    # Some particles go round the box more than once.
    first, second = 20 * rng.normal(size=(2, 3, cells, cells, cells))
    masses = rng.uniform(0.8, 1.2, (3, n, cells, cells, cells)) / n
    moves = (growth - start) * first + 3 / 7 * (growth**2 - start**2) * second
    expected = np.full((cells,) * 3, -1.0)
    for cell, particle in product(np.ndindex(expected.shape), np.ndindex(n, n, n)):
        position = np.add(cell, np.subtract(particle, n // 2) / n) + moves[:, *cell]
        mass = np.prod([masses[axis, particle[axis], *cell] for axis in range(3)])
        for corner in np.floor(position) + list(np.ndindex(2, 2, 2)):
            expected[*corner.astype(int) % cells] += mass * np.prod(1 - abs(position - corner))
    for device in (CPU, CUDA):
        initial = InitialConditions(*(tensor(one, device) for one in (first, second, masses)))
        ours = density.evolve(initial, 3.0, 1.0, TABLES)
        np.testing.assert_allclose(ours.cpu(), expected, atol=2e-5)


@pytest.mark.usefixtures("gpu")
def test_thresholds_equal_looking_up_every_cell_at_every_radius(rng):
    radii, boxes = np.array([1.0, 2.0, 3.5]), [1, 0, 1, 1, 0]
    delta = rng.normal(0, 0.5, (2, 15, 15, 15))
    # Tables that cross zero several times, that start ionised, and that never ionise.
    steps, phases = np.linspace(-1, 1, 257), rng.uniform(0, 7, (3, 5, 1))
    tables = np.sin(phases + rng.uniform(2, 25, (3, 5, 1)) * steps) + 0.3 * steps
    averages = np.array([-0.5, -0.3, -0.1, -4.0, -0.6])
    smooth = [delta, *filtering.sharp_k(tensor(delta, CPU), 30.0, radii[1:])]
    expected = []
    for row, box in enumerate(boxes):
        budgets = np.exp([np.interp(smooth[r][box], steps, tables[r, row]) for r in range(3)])
        budgets *= np.exp(averages[row]) / budgets.mean((1, 2, 3), keepdims=True)
        expected.append(np.where(budgets.max(0) > 1, 0, 1 - budgets[0])[..., :11])
    assert 0.2 < np.mean(np.equal(expected, 0)) < 0.8
    for device in (CPU, CUDA):
        ranges = tensor(np.tile([-1, 2], (2, 3, 1)), device)
        grid, owners = Scales(radii, None, None, None), torch.tensor(boxes, device=device)
        smoothed = ionisation.smooth(tensor(delta, device), 11, 30.0, grid, ranges)
        log_budget = ionisation.normalised(
            tensor(tables, device), tensor(averages, device), smoothed.histograms, owners
        )
        ours = ionisation.neutral_fraction(log_budget, smoothed.levels, owners).cpu().numpy()
        assert np.mean(np.abs(ours - expected) > 0.005) < 0.002
