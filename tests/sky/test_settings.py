"""Settings that would give nonsense are refused, alike on both engines and both releases."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from py21cmfast.drivers import single_field
from py21cmfast.wrapper.exceptions import GSLError

import eorml as eo
from eorml.sky import ranges, reference

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
BOX = {"cells": 8, "box_mpc": 48, "redshift": 8.0}
CONE = {"redshift": None, "redshift_range": (7.5, 7.8)}
HEATED = {"template": "Park19", "box_mpc": 160}
INSTALLED = reference.PHYSICS_VERSION
OTHER = "4.3" if INSTALLED == "4.1" else "4.1"


@pytest.mark.parametrize("engine", ["torch", "21cmfast"])
@pytest.mark.parametrize(
    ("changes", "fixed", "message"),
    [
        ({"cells": 16, "box_mpc": 400}, {}, "below the smallest bubble radius, 15.5 Mpc"),
        ({"cells": 16, "box_mpc": 2000}, {}, "below the smallest bubble radius"),
        ({}, {"R_BUBBLE_MIN": 15.5}, "below the smallest bubble radius"),
        (CONE, {"ZPRIME_STEP_FACTOR": 1.0}, "ZPRIME_STEP_FACTOR = 1 is outside"),
        (HEATED, {"ZPRIME_STEP_FACTOR": 0.9}, "ZPRIME_STEP_FACTOR = 0.9 is outside"),
        ({}, {"DELTA_R_HII_FACTOR": 1 + 1e-9}, "DELTA_R_HII_FACTOR = 1 is outside"),
        ({}, {"OMb": 0.5}, "OMb = 0.5 is outside"),
        ({}, {"OMb": 0.15, "OMm": 0.1}, "too large for OMm"),
        ({}, {"hlittle": 0.3, "OMm": 0.1}, "hlittle = 0.3 is outside"),
        ({}, {"hlittle": 67.7}, "hlittle = 67.7 is outside"),
        ({}, {"log10_f_star10": 0.05}, "log10_f_star10 = 0.05 is outside its range, -3 to 0"),
        ({}, {"log10_m_turn": 5e8}, "log10_m_turn = 5e.08 is outside"),
        ({}, {"POP2_ION": -1}, "POP2_ION = -1 is outside"),
        ({}, {"alpha_esc": "steep"}, "alpha_esc must be a number"),
        (CONE, {"MAX_DVDR": 1.5}, "MAX_DVDR = 1.5 is outside"),
        ({}, {"DIM": 16, "HIRES_TO_LOWRES_FACTOR": 3}, "keep one"),
        ({}, {"DIM": 12}, "particles"),
        (HEATED, {"t_star": 0}, "t_star = 0 is outside"),
        (HEATED, {"R_MAX_TS": 5}, "R_MAX_TS"),
        (HEATED | {"redshift": 15}, {"Z_HEAT_MAX": 10}, "raise Z_HEAT_MAX"),
    ],
)
def test_both_engines_refuse(engine, changes, fixed, message):
    with pytest.raises(eo.InputError, match=message):
        eo.Simulator(**BOX | changes, engine=engine, fixed=fixed)


@pytest.mark.parametrize(
    ("changes", "fixed", "message"),
    [
        ({}, {"USE_TS_FLUCT": "false"}, "true or false"),
        ({}, {"INHOMO_RECO": "no"}, "true or false"),
        (HEATED, {"N_STEP_TS": 8.5}, "a whole number"),
        ({}, {"USE_REIONIZATION_PHOTOHEATING_FEEDBACK": True}, "needs a history|unknown parameter"),
        ({}, {"OMk": 0.1}, "only 0"),
        ({}, {"wl": -0.9}, "only -1"),
        ({}, {"INITIAL_REDSHIFT": 5}, "INITIAL_REDSHIFT"),
        (HEATED, {"INITIAL_REDSHIFT": 30}, "too little time"),
        ({"dvdr": True}, {"NON_CUBIC_FACTOR": 2}, "only to cubic boxes"),
        ({"redshift": 3}, {"PHOTON_CONS_TYPE": "z-photoncons"}, "PHOTONCONS_CALIBRATION_END"),
        (HEATED | {"physics_version": OTHER}, {}, f"set physics_version = '{INSTALLED}'"),
    ],
)
def test_21cmfasts_other_options_are_checked(changes, fixed, message):
    with pytest.raises(eo.InputError, match=message):
        eo.Simulator(**BOX | changes, fixed=fixed)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "[SimulationOptions]\nZPRIME_STEP_FACTOR = 1.0\n[AstroOptions]\nUSE_TS_FLUCT = true",
            "ZPR",
        ),
        ("[CosmoParams]\nOMb = 0.25", "OMb"),
        ("[CosmoParams\n", "21cmFAST refuses"),
    ],
)
def test_a_template_file_is_checked_too(tmp_path, text, message):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(eo.InputError, match=message):
        eo.Simulator(**BOX, template=str(tmp_path / "mine.toml"))


@pytest.mark.parametrize(
    ("cells", "fixed"), [(512, {}), (650, {"DIM": 1300}), (400, {"NON_CUBIC_FACTOR": 2})]
)
def test_grids_are_refused_where_they_overflow(cells, fixed):
    huge = {"cells": cells, "box_mpc": 1000, "redshift": 8, "fixed": fixed}
    if INSTALLED == "4.1":
        with pytest.raises(eo.InputError, match="32 bits"):
            eo.Simulator(**huge)
    else:
        eo.Simulator(**huge)
    assert eo.Simulator(cells=430, box_mpc=1000, redshift=8).geometry().shape == (430,) * 3


SWITCHES = ["USE_TS_FLUCT", "INHOMO_RECO", "CELL_RECOMB", "USE_EXP_FILTER", "M_MIN_in_Mass"]
NAMES = ["SOURCE_MODEL", "PHOTON_CONS_TYPE", "HMF", "HII_FILTER", "PERTURB_ALGORITHM"]
WORDS = ["E-INTEGRAL", "CHMF-SAMPLER", "CONST-ION-EFF", "z-photoncons", "PS", "LINEAR", "", "no"]


@settings(max_examples=60)
@given(
    engine=st.sampled_from(["torch", "21cmfast"]),
    template=st.sampled_from(["simple", "const-zeta", "Park19", "defaults"]),
    sky=st.sampled_from([{}, CONE, {"redshift": 0.01}, CONE | {"redshift_range": (0.01, 50)}]),
    rsd=st.booleans(),
    fixed=st.dictionaries(
        # Those left out would have 21cmFAST run CLASS, or the torch engine make new tables.
        st.sampled_from(
            sorted({*ranges.RANGES, *SWITCHES, *NAMES} - {"A_s", "SIGMA_8", "POWER_INDEX"})
        ),
        st.sampled_from([True, False, -1, 0, 1e-9, 0.5, 1, 1.05, 2, 16, 40, 1e9, 1e300, *WORDS]),
        max_size=3,
    ),
)
def test_any_options_give_a_grid_or_our_own_error(engine, template, sky, rsd, fixed):
    try:
        made = eo.Simulator(
            **BOX | {"box_mpc": 160} | sky, engine=engine, template=template, rsd=rsd, fixed=fixed
        )
    except eo.InputError:
        return
    assert np.isfinite(made.geometry().redshifts).all()
    assert 0 < made.peak_bytes({}, 1) < np.inf
    assert made.describe()["inputs"].items() >= fixed.items() or "INHOMO_RECO" in fixed


def test_a_failed_run_is_a_simulation_error_and_leaves_nothing_behind(monkeypatch):
    sky = eo.Simulator(**BOX)
    expected = sky(seed=1).brightness_mk

    def fail(**_):
        raise GSLError

    with monkeypatch.context() as patched:
        patched.setattr(single_field, "compute_ionization_field", fail)
        with pytest.raises(eo.SimulationError, match="GSL") as caught:
            sky({"SIGMA_8": 0.6}, seed=1)
    assert not isinstance(caught.value, eo.InputError)
    assert torch.equal(sky(seed=1).brightness_mk, expected)


def test_the_engines_agree_below_the_atomic_cooling_mass():
    theta = {"log10_m_turn": 7.5, "log10_f_esc10": -1.5}
    sky = eo.Simulator(cells=16, box_mpc=48, redshift=6.0)
    theirs = sky(theta, seed=2).neutral_fraction
    borrowed = {"engine": "torch", "initial_conditions": "21cmfast", "device": "cpu"}
    fast = eo.Simulator(cells=16, box_mpc=48, redshift=6.0, **borrowed)
    ours = fast(theta, seed=2).neutral_fraction
    assert 0.1 < theirs.mean() < 0.9
    assert abs(ours.mean() - theirs.mean()) < 0.002
    assert ((ours == 0) == (theirs == 0)).float().mean() > 0.998
    other = fast.replace(physics_version=OTHER)
    assert abs(other(theta, seed=2).neutral_fraction.mean() - theirs.mean()) > 0.1
    own = sky.replace(engine="torch", device="cpu")
    assert abs(own(theta, seed=2).neutral_fraction.mean() - theirs.mean()) < 0.03
    # The other release's physics cannot be had from this one, except where they are the same.
    stand_in = other.replace(engine="21cmfast")
    assert stand_in.geometry({"log10_m_turn": 8.3}) == sky.geometry()
    with pytest.raises(eo.InputError, match=r"below 8\.22 at z = 6") as caught:
        stand_in(theta, seed=2)
    assert not isinstance(caught.value, eo.SimulationError)
