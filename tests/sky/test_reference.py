"""The adapter against 21cmFAST called directly. These pass on 21cmFAST 4.1 and 4.3."""

import numpy as np
import py21cmfast as p21
import pytest
import torch
from astropy import units
from py21cmfast.drivers import single_field

import eorml as eo

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
NEW = not p21.__version__.startswith("4.1")
F_ESC, L_X = ("F_ESC10_ACG", "LX_OVER_SFR_ACG") if NEW else ("F_ESC10", "L_X")
BOX = {"cells": 16, "box_mpc": 48}


def inputs(template="simple", **values):
    return p21.InputParameters.from_template(
        template, random_seed=5, HII_DIM=16, BOX_LEN=48, **values
    )


def test_a_box_is_exactly_21cmfasts_and_leaves_no_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    sky = eo.Simulator(**BOX, fixed={"SIGMA_8": 0.85})
    parameters = {"log10_f_esc10": -1.2, "redshift": 7.5, "R_BUBBLE_MAX": 10.0}
    cube, stretched = sky(parameters, seed=5), sky.replace(dvdr=True)(parameters, seed=5)
    assert not list(tmp_path.iterdir())
    direct = inputs(SIGMA_8=0.85, R_BUBBLE_MAX=10.0, **{F_ESC: -1.2})
    (box,) = p21.run_coeval(inputs=direct, out_redshifts=[7.5], write=False)
    assert 0.1 < box.neutral_fraction.mean() < 0.9
    np.testing.assert_array_equal(cube.brightness_mk, box.brightness_temp)
    np.testing.assert_array_equal(cube.neutral_fraction, box.neutral_fraction)
    np.testing.assert_array_equal(stretched.brightness_mk, box.include_dvdr_in_tau21().astype("f4"))
    assert cube.geometry == sky.geometry(parameters)


def test_a_light_cone_is_exactly_21cmfasts_after_reusing_densities(monkeypatch):
    sky = eo.Simulator(**BOX, redshift_range=(7.5, 7.9), fixed={"hlittle": 0.7})
    sky({"log10_f_esc10": -0.8}, seed=5)
    with monkeypatch.context() as patched:
        for module, name in ((p21, "compute_initial_conditions"), (single_field, "perturb_field")):
            patched.setattr(module, name, lambda **_: pytest.fail("matter was made again"))
        cube = sky({"log10_f_esc10": -1.1}, seed=5)

    direct = inputs(hlittle=0.7, **{F_ESC: -1.1}).with_logspaced_redshifts(zmin=7.5, zmax=7.92)
    lightconer = p21.RectilinearLightconer.between_redshifts(
        7.5, 7.9, 3 * units.Mpc, cosmo=direct.cosmo_params.cosmo
    )
    cone = p21.run_lightcone(lightconer=lightconer, inputs=direct, write=False)
    np.testing.assert_array_equal(
        cube.brightness_mk, cone.lightcones["brightness_temp"].astype("f4")
    )
    np.testing.assert_allclose(cube.redshifts, cone.lightcone_redshifts, rtol=1e-6)
    assert cube.cosmology.h == pytest.approx(0.7)


def test_spin_temperature_and_recombinations_are_exactly_21cmfasts():
    coarse = {"R_BUBBLE_MAX": 12.0, "Z_HEAT_MAX": 20.0, "ZPRIME_STEP_FACTOR": 1.2, "N_STEP_TS": 8}
    sky = eo.Simulator(template="Park19", **BOX, redshift=13.0, fixed=coarse)
    sky.check(eo.Prior(log10_l_x=(39, 41), e0_ev=(200, 1000), t_star=(0.2, 0.8)))
    cubes = sky({"log10_l_x": [41.5, 39.0]}, seed=5)
    (box,) = p21.run_coeval(
        inputs=inputs("Park19", **coarse, **{L_X: 39.0}), out_redshifts=[13.0], write=False
    )
    np.testing.assert_array_equal(cubes[1].brightness_mk, box.brightness_temp)
    assert cubes[1].brightness_mk.mean() < -20 < cubes[0].brightness_mk.mean()


def test_sampled_haloes_are_exactly_21cmfasts_after_reuse():
    sky = eo.Simulator(template="defaults", **BOX, redshift=8.0, fixed={"SAMPLER_MIN_MASS": 1e10})
    cubes = sky({"log10_f_esc10": [-0.8, -1.1]}, seed=5)
    direct = inputs("defaults", SAMPLER_MIN_MASS=1e10, **{F_ESC: -1.1})
    (box,) = p21.run_coeval(inputs=direct, out_redshifts=[8.0], write=False)
    np.testing.assert_array_equal(cubes[1].brightness_mk, box.brightness_temp)
    assert cubes[0].neutral_fraction.mean() < cubes[1].neutral_fraction.mean()


def test_the_parameters_called_ignored_are_those_that_change_nothing():
    sky = eo.Simulator(**BOX, redshift=8.0)
    fiducial, values = sky(seed=5).brightness_mk, sky.describe()["inputs"]
    names = (
        "F_STAR10 ALPHA_STAR F_ESC10 ALPHA_ESC M_TURN POP2_ION R_BUBBLE_MAX t_STAR L_X NU_X_THRESH "
        "HII_EFF_FACTOR F_ESC7_MINI ION_Tvir_MIN SIGMA_STAR T_RE ALPHA_UVB MAX_DVDR CLUMPING_FACTOR"
    )
    ignored = {}
    for name in names.split():
        changed = values[name] * (0.7 if name in ("R_BUBBLE_MAX", "POP2_ION") else 1.05)
        try:
            sky.check(eo.Prior(**{name: sorted([values[name], changed])}))
        except eo.InputError as error:
            assert f"{name} changes nothing" in str(error)
            ignored[name] = changed
        else:
            assert not torch.equal(sky({name: changed}, seed=5).brightness_mk, fiducial)
    assert len(ignored) == 11
    assert torch.equal(sky(ignored, seed=5).brightness_mk, fiducial)


@pytest.mark.parametrize(
    "template",
    [
        entry["name"]
        for entry in p21.list_templates()
        if "size" not in entry["name"]
        and entry["name"] not in ("minihalos", "minihalos-discrete", "Munoz21", "Qin20")
    ],
)
def test_templates_are_accepted(template):
    sky = eo.Simulator(template=template, cells=64, box_mpc=160, redshift_range=(7, 8))
    assert sky.describe()["inputs"]["HII_DIM"] == 64
    assert sky.geometry().shape == (64, 64, 130)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"template": "Park19"}, "box_mpc = 48 is too small .* 150 or more, or fix R_BUBBLE_MAX"),
        ({"template": "simpel"}, "did you mean 'simple'"),
        ({"fixed": {"log10_f_esc": -1}}, "did you mean 'log10_f_esc10'"),
        ({"fixed": {"log10_f_esc10": -1, "F_ESC10_ACG": -1}}, "the same input"),
        ({"fixed": {"HII_DIM": 8}}, "`cells`"),
        ({"fixed": {"USE_MINI_HALOS": True}}, "21cmFAST refuses"),
        ({"R_BUBBLE_MAX": 8}, "in `fixed`"),
        ({"redshift_range": (7, 8)}, "not both"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(eo.InputError, match=message):
        eo.Simulator(**BOX, redshift=8.0, **settings)
