import numpy as np
import pytest
import torch
from astropy import units
from astropy.cosmology import WMAP9, w0waCDM
from support import white

import eorml as eo
from eorml import cosmology


@pytest.mark.parametrize(
    "save",
    [
        lambda a: a.astype(">f4"),
        np.asfortranarray,
        lambda a: a[::-1].copy()[::-1],
        lambda a: np.broadcast_to(a, a.shape),
        lambda a: a / 1000 * units.K,
        torch.from_numpy,
        np.ndarray.tolist,
    ],
)
def test_any_form_of_array_gives_the_same_cube(save, rng):
    values = rng.standard_normal((3, 4, 5))
    np.testing.assert_allclose(eo.Cube(save(values), 2.0, 8.0).brightness_mk, values, rtol=1e-6)


def test_a_steps_result_in_kelvin_is_converted():
    assert (
        white((2, 2, 2)).with_brightness(np.ones((2, 2, 2)) * units.K).brightness_mk.mean() == 1000
    )


def test_bad_voxels_are_counted():
    values = np.zeros((4, 4, 4))
    values[0, 0, :3] = [np.nan, np.inf, np.nan]
    with pytest.raises(eo.InputError, match="3 NaN or infinite values among 64"):
        eo.Cube(values, 2.0, 8.0)
    with pytest.raises(eo.InputError, match="3 NaN"):
        eo.Cube(np.ma.masked_invalid(values), 2.0, 8.0)


@pytest.mark.parametrize(
    ("redshifts", "message"),
    [
        (eo.slice_redshifts(7, 8, 2.0)[::-1], "must rise"),
        (np.linspace(7, 9, 8), "Mpc apart"),
        ([7.0, 8.0], "2 values but the last axis has 8"),
        (-1.0, "positive"),
    ],
)
def test_redshifts_must_fit_the_grid(redshifts, message):
    with pytest.raises(eo.InputError, match=message):
        eo.Cube(np.zeros((4, 4, 8)), 2.0, redshifts)


def test_slice_redshifts_are_a_cell_apart_by_astropy():
    distances = WMAP9.comoving_distance(eo.slice_redshifts(6.0, 300, 5.0, WMAP9)).value
    np.testing.assert_allclose(np.diff(distances), 5.0, rtol=1e-6)


@pytest.mark.parametrize("model", [cosmology.planck(), WMAP9, w0waCDM(70, 0.3, 0.6, -0.9, 0.1)])
def test_any_astropy_cosmology_survives_storage(model):
    assert cosmology.from_json(cosmology.to_json(model)) == model


def test_batches_and_sections():
    cone = white((3, 4, 4, 10), cone=True)
    assert torch.equal(eo.Cube.stack(list(cone)).brightness_mk, cone.brightness_mk)
    part = cone[1].section(slice(2, 6))
    assert torch.equal(part.brightness_mk, cone.brightness_mk[1, ..., 2:6])
    assert part.redshifts.tolist() == cone.redshifts[2:6].tolist()
    with pytest.raises(eo.InputError, match="one at a time"):
        eo.Cube.stack([cone[0], eo.Wedge()(cone[1])])
