"""Templates Park19 and latest on the torch engine, as a user sees them."""

import os

import pytest
import torch

import eorml as eo
from eorml.sky.fast import atomic, settings, tables
from eorml.sky.fast.dawn import engine

COARSE = {"ZPRIME_STEP_FACTOR": 1.15, "Z_HEAT_MAX": 25.0}
NINE = {
    "log10_f_star10": [-1.3, -0.8],
    "alpha_star": [0.5, 0.2],
    "log10_f_esc10": [-1.0, -1.6],
    "alpha_esc": [-0.5, 0.1],
    "log10_m_turn": [8.7, 8.0],
    "t_star": [0.5, 0.2],
    "log10_l_x": [40.5, 41.0],
    "e0_ev": [500.0, 150.0],
    "x_ray_index": [1.0, 2.0],
}
SECOND = {name: values[1] for name, values in NINE.items()}


def small(**changes):
    grid = {"cells": 12, "box_mpc": 48, "redshift": 8.0, "device": "cpu"}
    # A machine with a GPU may lack 21cmFAST. This variable can name a file from `save_tables`.
    grid["tables"] = os.environ.get("EORML_TEST_TABLES")
    fixed = COARSE | {"R_BUBBLE_MAX": 15.0} | changes.pop("fixed", {})
    return eo.Simulator(**{"template": "Park19", "engine": "torch"} | grid | changes, fixed=fixed)


def error(ours, theirs):
    return float((ours - theirs).std() / theirs.std())


def assert_alike(ours, theirs, brightness=0.03):
    assert error(ours.brightness_mk.cpu(), theirs.brightness_mk) < brightness
    assert error(ours.spin_temperature_k.cpu(), theirs.spin_temperature_k) < 0.02
    labels = (ours.neutral_fraction.cpu() < 0.5) == (theirs.neutral_fraction < 0.5)
    assert labels.float().mean() > 0.998


def test_a_light_cone_with_every_kind_of_heating_is_21cmfasts():
    cone = {"cells": 16, "box_mpc": 48, "redshift": None, "redshift_range": (7.0, 20.0)}
    sky = small(template="latest", initial_conditions="21cmfast", **cone)
    theta = SECOND | {"log10_l_x": 39.5}
    ours, theirs = sky(theta, seed=1), sky.replace(engine="21cmfast")(theta, seed=1)
    assert theirs.brightness_mk.min() < -50 and theirs.brightness_mk.max() > 10
    assert_alike(ours, theirs)
    tolerances = {"neutral_fraction": (0, 0.002), "global_signal_mk": (0, 0.3)}
    for name in engine.HISTORIES:
        mine, expected = ours.observables[name], theirs.observables[name]
        assert mine.axes["redshift"] == pytest.approx(expected.axes["redshift"])
        rtol, atol = tolerances.get(name, (0.005, 0))
        torch.testing.assert_close(mine.values, expected.values, rtol=rtol, atol=atol)
    # The comparison can fail: it sees Lyman-α heating, and the other version's shells.
    other = {"4.1": "4.3", "4.3": "4.1"}[sky.replace(engine="21cmfast").physics_version]
    for wrong in (sky.replace(template="Park19"), sky.replace(physics_version=other)):
        assert error(wrong(theta, seed=1).brightness_mk, theirs.brightness_mk) > 0.03


def test_photon_conservation_speeds_up_reionisation():
    conserving = small(fixed={"PHOTON_CONS_TYPE": "z-photoncons", "Z_HEAT_MAX": 16.0})
    plain = small(fixed={"Z_HEAT_MAX": 16.0})
    # The second sky is so faint that the correction has not begun.
    theta = {"log10_f_esc10": [-1.0, -4.0]}
    ours, without = (
        sky(theta, seed=1).neutral_fraction.mean((1, 2, 3)) for sky in (conserving, plain)
    )
    assert 0.04 < without[0] - ours[0] < 0.25
    assert float(ours[1]) == pytest.approx(float(without[1]), abs=1e-5)


@pytest.mark.parametrize("version", ["4.1", "4.3"])
def test_a_sky_depends_on_neither_its_batch_nor_the_cache(version, monkeypatch):
    sky = small(physics_version=version, dvdr=True, rsd=True)
    alone = sky.replace(cache_gb=0)(SECOND, seed=2)
    three = {name: [*values, values[1]] for name, values in NINE.items()}
    together = sky.batch(three, [2, 2, 3])
    monkeypatch.setitem(engine.CELLS_TOGETHER, "cpu", 1)
    for other in (together[1], sky(NINE, seed=2)[1]):
        torch.testing.assert_close(other.brightness_mk, alone.brightness_mk, rtol=1e-3, atol=1e-2)
    assert error(together[2].brightness_mk, alone.brightness_mk) > 0.5


def test_each_of_the_nine_parameters_changes_the_sky():
    rows = {name: [values[0]] * 10 for name, values in NINE.items()}
    for index, name in enumerate(NINE, 1):
        rows[name][index] = SECOND[name]
    first, *others = small(redshift=10.0)(rows, seed=1).brightness_mk
    assert all(error(other, first) > 0.05 for other in others)


@pytest.mark.parametrize("version", ["4.1", "4.3"])
def test_the_corners_of_the_prior_give_physical_skies(version):
    lows, highs = (-3, -0.5, -3, -1, 8, 0.01, 38, 100, -1), (0, 1, 0, 0.5, 10, 1, 42, 1500, 3)
    high = torch.rand(9, 24, generator=torch.Generator().manual_seed(0)) < 0.5
    corners = torch.where(high, torch.tensor(highs)[:, None], torch.tensor(lows)[:, None])
    sky = small(template="latest", redshift=6.0, physics_version=version)
    cube = sky(dict(zip(NINE, corners.double().round(decimals=2), strict=True)), seed=1)
    assert cube.brightness_mk.isfinite().all() and (cube.spin_temperature_k > 0).all()
    assert cube.neutral_fraction.min() == 0 and 0.99 < cube.neutral_fraction.max() <= 1
    assert (cube.brightness_mk[cube.neutral_fraction == 0] == 0).all()


def test_a_box_between_nodes_leaves_the_history_alone():
    early, late = (
        small(redshift=z, observables=["global_signal_mk"], physics_version="4.3")(seed=1)
        for z in (13.1, 8.3)
    )
    one, other = (cube.observables["global_signal_mk"] for cube in (early, late))
    assert one.axes == other.axes and torch.equal(one.values, other.values)
    without = small(redshift=13.1, physics_version="4.3")(seed=1)
    assert torch.equal(early.brightness_mk, without.brightness_mk)


@pytest.mark.parametrize(
    ("changes", "seeds"),
    [
        ({"redshift": None, "redshift_range": (8.0, 9.0), "rsd": True}, [1, 2]),
        ({"template": "latest", "physics_version": "4.3"}, [1, 2]),
        ({"fixed": {"PHOTON_CONS_TYPE": "z-photoncons", "Z_HEAT_MAX": 16.0}}, [1, 1]),
    ],
)
def test_a_gpu_gives_the_skies_of_the_compiled_loops(gpu, changes, seeds):
    expected = small(**changes).batch(NINE, seeds)
    cube = small(**changes, device="cuda").batch(NINE, seeds)
    assert cube.brightness_mk.device.type == "cuda"
    assert_alike(cube, expected)


def test_saved_tables_carry_the_atomic_data(tmp_path, monkeypatch):
    expected = small(template="latest")(seed=1)
    small().save_tables(tmp_path / "tables.h5")
    monkeypatch.setattr(atomic, "find_spec", lambda name: None)
    tables.with_atomic_data.cache_clear()
    settings._settings.cache_clear()
    with pytest.raises(eo.InputError, match=r"atomic tables once.*save_tables"):
        small()
    carried = small(template="latest", tables=tmp_path / "tables.h5")(seed=1)
    assert torch.equal(carried.brightness_mk, expected.brightness_mk)


@pytest.mark.parametrize(
    ("fixed", "message"),
    [
        ({"USE_MINI_HALOS": True}, "has no USE_MINI_HALOS"),
        ({"PHOTON_CONS_TYPE": "f-photoncons"}, "z-photoncons.*not 'f-photoncons'"),
        ({"USE_CMB_HEATING": "false"}, "true or false, not 'false'"),
        ({"e0_ev": 2500.0}, "must be below NU_X_BAND_MAX"),
        ({"e0_ev": 0.5}, "e0_ev = 0.5 is outside"),
        ({"N_STEP_TS": 8.5}, "whole number"),
        ({"R_MAX_TS": 2.0}, "R_MAX_TS"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(fixed, message):
    with pytest.raises(eo.InputError, match=message):
        small(fixed=fixed)
