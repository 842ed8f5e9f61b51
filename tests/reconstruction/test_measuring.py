"""What the network is told must be true of the data: each mode's error has its stated variance."""

import numpy as np
import pytest
import torch

import eorml as eo
from eorml.reconstruction import modes, sampling
from eorml.reconstruction.measuring import Knowledge, measure, noise_over_stated
from eorml.reconstruction.tiles import blended, tiles
from eorml.reconstruction.unrolled import Prediction

SKA, WEDGE = eo.Telescope("ska-aa4", hours=10000), eo.Wedge(angle_deg=30)
FLAGS = (3, 4, 5, 17, 30)


def gaussian(shape, redshifts, cell_mpc=4.0):
    """A sky with exactly the power that the Wiener weights assume."""
    white = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    amplitude = modes.typical_power(shape, white.device).sqrt() * modes.SCALE_MK
    return eo.Cube(modes.field_of(modes.transform(white) * amplitude, shape), cell_mpc, redshifts)


BOX = gaussian((32, 30, 41), 8.0)
CONE = gaussian((24, 24, 100), eo.slice_redshifts(7, 100, 4.0))


def chi_squared(cube, clean, **known):
    """The mean over the well-measured modes, which is 1 if their precision is right."""
    values = []
    measured = measure(cube.brightness_mk[None], cube.geometry, Knowledge(**known))
    for tile, data in zip(tiles(cube.geometry), measured, strict=True):
        sky = modes.faded(tile.cut(clean.brightness_mk[None]) / modes.SCALE_MK, data.fade)
        good = data.precision * modes.typical_power(data.shape, sky.device) > 0.3
        values.append((modes.squared(data.modes - modes.transform(sky)) * data.precision)[good])
    assert len(torch.cat(values)) > 500
    return float(torch.cat(values).mean())


@pytest.mark.parametrize("clean", [BOX, CONE], ids=["box", "cone"])
@pytest.mark.parametrize("settings", [{}, {"weighting": "natural", "smoothing_arcmin": 4}])
def test_a_telescope_and_wedge(clean, settings):
    cube = WEDGE(SKA.replace(**settings)(clean, seed=0))
    assert chi_squared(cube, clean) == pytest.approx(1, abs=0.12)


@pytest.mark.parametrize("order", ["before the wedge", "after it"])
def test_flagged_channels_count_as_noise_whatever_they_hold(order):
    def spoiled(cube):
        return cube.with_brightness(cube.brightness_mk.index_fill(-1, torch.tensor(FLAGS), 0))

    seen = SKA.replace(hours=20000)(BOX, seed=0)
    cube = WEDGE(spoiled(seen)) if order == "before the wedge" else spoiled(WEDGE(seen))
    assert chi_squared(cube, BOX, flagged=FLAGS) == pytest.approx(1, abs=0.15)
    # Only channels that are still empty can be found without being named.
    assert (chi_squared(cube, BOX) > 3) == (order == "before the wedge")


@pytest.mark.parametrize(
    "noise_power", [6400.0, np.full((32, 30, 1), 6400), lambda across, along, z: 6400 + 0 * across]
)
def test_a_users_own_noise(noise_power, rng):
    noisy = BOX.with_brightness(
        BOX.brightness_mk + 10 * torch.tensor(rng.normal(size=(32, 30, 41)))
    )
    assert chi_squared(noisy, BOX, noise_power=noise_power) == pytest.approx(1, abs=0.1)


def test_misstated_noise_is_measured():
    shallow = SKA.replace(hours=20)
    cube = WEDGE(shallow(BOX, seed=0))
    assert noise_over_stated(cube, Knowledge()) == pytest.approx(1, abs=0.1)
    claimed = eo.Cube(cube.brightness_mk, 4.0, 8.0, filters=(shallow.replace(hours=60), WEDGE))
    assert noise_over_stated(claimed, Knowledge()) == pytest.approx(3, abs=0.4)
    assert noise_over_stated(WEDGE(BOX), Knowledge()) is None


@pytest.mark.parametrize("cell_mpc", [1.5, 5.0])
@pytest.mark.parametrize("slices", [16, 44, 45, 64, 65, 89, 130, 301])
def test_tiles_blend_back_to_the_cone(slices, cell_mpc):
    cube = eo.Cube(torch.rand(2, 2, slices), cell_mpc, eo.slice_redshifts(7, slices, cell_mpc))
    parts = tiles(cube.geometry)
    fields = (tile.cut(cube.brightness_mk) for tile in parts)
    torch.testing.assert_close(blended(parts, fields, slices), cube.brightness_mk)


class Exact:
    """The posterior mean for a Gaussian sky, in the network's place."""

    quick_stages = 1

    def __call__(self, data, stages=None):
        ratio = data.precision * modes.typical_power(data.shape, data.modes.device)
        brightness = modes.field_of(data.modes * ratio / (1 + ratio), data.shape)
        return Prediction(torch.full_like(brightness, -99), brightness)


@pytest.mark.parametrize("solver", [{"churn": 0}, {"steps": 32}])
def test_the_sampler_draws_from_a_gaussian_posterior(solver):
    cube = WEDGE(SKA(BOX, seed=0))
    (data,) = measure(cube.brightness_mk[None], cube.geometry, Knowledge())
    drawn = sampling.draw(Exact(), [data], cube.geometry, range(12), sampling.Solver(**solver))
    power = modes.typical_power(data.shape, drawn.device)
    scatter = modes.squared(modes.transform(drawn / modes.SCALE_MK - Exact()(data).brightness))
    ratios = (scatter * (1 / power + data.precision)).mean(0)
    for low, high in ((0, 0.05), (0.05, 1), (1, 20), (20, 6000)):
        band = ratios[(power > low) & (power < high)]
        assert band.mean() == pytest.approx(1, abs=0.06 + 3 / (12 * len(band)) ** 0.5)
