import pytest
import torch

import eorml as eo

SKY = eo.GaussianSky(cells=12, box_mpc=96)
TELESCOPE, WEDGE = eo.Telescope("ska-aa4", hours=100), eo.Wedge(angle_deg=30)


def test_noise_is_redrawn_on_the_same_sky():
    model = eo.ForwardModel(SKY, TELESCOPE, WEDGE)
    first, again, other = model(seed=1), model(seed=1), model(seed=1, noise_seed=2)
    assert torch.equal(first.brightness_mk, again.brightness_mk)
    assert not torch.equal(first.brightness_mk, other.brightness_mk)
    assert torch.equal(model.observe(SKY(seed=1), seed=2).brightness_mk, other.brightness_mk)
    assert first.filters == (TELESCOPE, WEDGE)


def test_users_callables_get_distinct_seeds():
    seen = []

    def sky(parameters, seed):
        seen.append(seed)
        return eo.Cube(torch.full((2, 2, 2), parameters["a"]), 1.0, 8.0)

    def noisy(cube, seed):
        seen.append(seed)
        return cube

    model = eo.ForwardModel(
        sky, noisy, lambda cube: cube.with_brightness(2 * cube.brightness_mk), noisy
    )
    assert model({"a": 3.0}, seed=5).brightness_mk.mean() == 6
    assert seen[0] == 5
    assert len(set(seen)) == 3


def test_a_step_that_returns_an_array_is_told_what_to_return():
    with pytest.raises(eo.InputError, match="with_brightness"):
        eo.ForwardModel(SKY, lambda cube: cube.brightness_mk)(seed=0)


def test_users_code_that_works_in_place_spoils_nothing_else():
    def doubled(cube):
        return cube.with_brightness(cube.brightness_mk.mul_(2))

    clean, after = eo.ForwardModel(SKY, doubled).stages(SKY(seed=1), seed=0)
    assert torch.equal(2 * clean.brightness_mk, after.brightness_mk)
    values = eo.Concatenate(lambda cube: cube.brightness_mk.zero_().sum(), eo.Moments())(
        clean
    ).values
    assert torch.equal(values[1:], eo.Moments()(SKY(seed=1)).values)


def test_parameters_go_by_name_and_arrays_make_a_batch():
    with pytest.raises(eo.InputError, match="by name"):
        eo.ForwardModel(SKY)(torch.zeros(1), seed=1)
    assert torch.equal(
        SKY({"slope": [1, 2]}, seed=1)[1].brightness_mk, SKY({"slope": 2}, seed=1).brightness_mk
    )
