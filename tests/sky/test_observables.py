"""Histories, the optical depth and the luminosity function, against 21cmFAST's own."""

import numpy as np
import py21cmfast as p21
import pytest
import torch

import eorml as eo
from eorml.cosmology import planck
from eorml.observables import Observable
from eorml.sky import histories, reference
from eorml.sky.parameters import canonical
from eorml.sky.request import Request

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
BOX = {"cells": 8, "box_mpc": 48, "redshift": 8.0}
FAST = {**BOX, "engine": "torch", "device": "cpu"}
INPUTS = p21.InputParameters.from_template("simple", random_seed=1, HII_DIM=8, BOX_LEN=48)
HISTORIES = ["neutral_fraction", "global_signal_mk", "spin_temperature_k", "kinetic_temperature_k"]


def their_depth(redshifts, neutral):
    return p21.compute_tau(redshifts=redshifts, global_xHI=neutral, inputs=INPUTS)


@pytest.mark.parametrize("middle", [2.5, 7.7, 14.0])
def test_the_optical_depth_is_21cmfasts(middle):
    redshifts = np.geomspace(1.1, 36, 90) - 1
    neutral = (1 + np.tanh((redshifts - middle) / 0.6)) / 2
    history = Observable(torch.from_numpy(neutral), {"redshift": tuple(redshifts)})
    # 21cmFAST leaves radiation and neutrinos out of the expansion, which adds 0.3%.
    ours = histories.optical_depth(history, planck())
    assert float(ours) == pytest.approx(their_depth(redshifts, neutral), rel=0.005)


@pytest.mark.parametrize(
    ("neutral", "message"), [([0, 0.5, 0.9], "already ionised"), ([0.2, 0.5, 1], "has not ended")]
)
def test_a_history_that_misses_part_of_reionisation_gives_no_optical_depth(neutral, message):
    history = Observable(torch.tensor(neutral), {"redshift": (5.0, 8.0, 12.0)})
    with pytest.raises(eo.SimulationError, match=message):
        histories.optical_depth(history, planck())


def test_the_optical_depth_follows_early_and_late_reionisation_whatever_the_sky():
    theta = {"log10_f_esc10": [-0.3, -1.0, -2.0]}
    sky = eo.Simulator(**FAST, observables=["optical_depth", "neutral_fraction"])
    found = sky(theta, seed=1).observables
    redshifts = np.arange(1.0, 25.0, 0.5)
    plain = eo.Simulator(**FAST)
    boxes = [plain(theta | {"redshift": z}, seed=1).neutral_fraction for z in redshifts]
    neutral = torch.stack(boxes, 1).mean((2, 3, 4)).numpy()
    assert neutral[2, redshifts == 5] > 0.5
    expected = [their_depth(redshifts, row) for row in neutral]
    np.testing.assert_allclose(found["optical_depth"].values, expected, rtol=0.012)
    between = redshifts >= 7
    history = found["neutral_fraction"].at(redshift=redshifts[between])
    np.testing.assert_allclose(history[1:], neutral[1:, between], atol=0.01)
    cone = sky.replace(redshift=None, redshift_range=(9, 9.2))(theta, seed=1).observables
    assert torch.equal(cone["optical_depth"].values, found["optical_depth"].values)


def test_both_engines_give_the_histories_of_heated_gas():
    coarse = {"R_BUBBLE_MAX": 12.0, "Z_HEAT_MAX": 22.0, "ZPRIME_STEP_FACTOR": 1.25, "N_STEP_TS": 8}
    sky = eo.Simulator(
        template="Park19", **BOX, fixed=coarse, observables=[*HISTORIES, "optical_depth"]
    )
    theirs = sky(seed=1)
    ours = sky.replace(engine="torch", initial_conditions="21cmfast", device="cpu")(seed=1)
    assert theirs.observables["global_signal_mk"].values.min() < -20
    for name, tolerance in zip(HISTORIES, (0.01, 2.0, 1.0, 1.0), strict=True):
        one, other = ours.observables[name], theirs.observables[name]
        assert other.axes["redshift"][0] <= 5 < other.axes["redshift"][1]
        ours_there = one.at(redshift=other.axes["redshift"])
        torch.testing.assert_close(ours_there, other.values, rtol=0.03, atol=tolerance)
    depths = (cube.observables["optical_depth"].values for cube in (ours, theirs))
    torch.testing.assert_close(*depths, rtol=0.03, atol=0)
    torch.testing.assert_close(ours.spin_temperature_k, theirs.spin_temperature_k, rtol=0.1, atol=0)


def test_the_luminosity_function_is_21cmfasts():
    # The template; f_* reaching 1 in heavy haloes, and in light ones; a turnover under the floor.
    theta = {
        "log10_f_star10": np.array([-1.3, -0.4, -0.3, -2.0]),
        "alpha_star": np.array([0.5, 0.9, -0.4, 0.2]),
        "log10_m_turn": np.array([8.7, 9.5, 8.5, 7.5]),
        "t_star": np.array([0.5, 0.9, 0.2, 0.05]),
    }
    sky = eo.Simulator(**BOX, observables=["uv_luminosity_function"])
    fast = sky.replace(engine="torch", device="cpu")
    fast.check(eo.Prior(t_star=(0.1, 1)))
    ours, theirs = (one.batch(theta, [1] * 4).observables for one in (fast, sky))
    ours, theirs = ours["uv_luminosity_function"], theirs["uv_luminosity_function"]
    seen = theirs.values > -9
    assert seen.float().mean() > 0.6
    # 21cmFAST smooths the step where f_* reaches 1, which can touch one magnitude of a row,
    # and its masses are up to 0.1% off those of its magnitudes.
    wrong = ((ours.values - theirs.values).abs() > 0.01) & seen
    assert wrong.sum(-1).max() <= 1
    # A plain call of 4.3's function ignores M_TURN, so there it is right only under the floor.
    row = 0 if reference.PHYSICS_VERSION == "4.1" else 3
    values = {canonical(name): float(column[row]) for name, column in theta.items()}
    inputs = reference.build_inputs(
        Request("simple", 8, 48.0, 8.0, None, False, False, reference.PHYSICS_VERSION), values
    )
    magnitudes, _, density = p21.compute_luminosity_function(
        inputs=inputs, redshifts=[7.0], nbins=500, component="acg"
    )
    direct = np.interp(-11.3, magnitudes[0, ::-1], density[0, ::-1])
    assert float(ours.at(redshift=7, magnitude=-11.3)[row]) == pytest.approx(direct, abs=0.005)


@pytest.mark.parametrize("engine", ["torch", "21cmfast"])
@pytest.mark.parametrize(
    ("template", "name", "message"),
    [
        ("simple", "spin_temperature_k", "needs spin temperature"),
        ("const-zeta", "uv_luminosity_function", "needs one population of galaxies"),
        ("simple", "tau", "optical_depth"),
    ],
)
def test_an_observable_that_the_physics_lacks_is_refused(engine, template, name, message):
    with pytest.raises(eo.InputError, match=message):
        eo.Simulator(**BOX, engine=engine, template=template, observables=[name])
