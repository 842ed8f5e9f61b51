"""What a `Simulator` promises campaigns. These tests need no 21cmFAST."""

import pickle

import numpy as np
import pytest
import torch

import eorml as eo

BOX = {"engine": "torch", "cells": 8, "box_mpc": 48, "redshift": 8.0, "device": "cpu"}
COARSE = {"ZPRIME_STEP_FACTOR": 1.1}


@pytest.mark.parametrize(
    ("sky", "name"),
    [
        (eo.Simulator(**BOX, observables=["optical_depth"], fixed=COARSE), "log10_f_esc10"),
        (eo.GaussianSky(cells=8, box_mpc=48), "slope"),
    ],
)
def test_a_batch_across_seeds_is_a_call_for_each_row(sky, name):
    column, seeds = np.array([-2.5, -1.0, -1.2]), [4, 4, 9]
    cubes = pickle.loads(pickle.dumps(sky.for_one_visit())).batch({name: column}, seeds)
    for row, seed in enumerate(seeds):
        alone = sky({name: column[row]}, seed=seed)
        torch.testing.assert_close(cubes[row].brightness_mk, alone.brightness_mk)
        for key, observable in alone.observables.items():
            torch.testing.assert_close(cubes[row].observables[key].values, observable.values)
    assert not sky.can_crash
    assert sky.runs_on() == torch.device("cpu")
    assert sky.peak_bytes({}, 100) > sky.peak_bytes({}, 1) > 0


def test_only_sources_are_batched():
    sky = eo.Simulator(**BOX).replace(redshift=None)
    assert sky.batches(("log10_f_esc10", "POP2_ION"))
    assert not sky.batches(("log10_f_esc10", "redshift"))
    with pytest.raises(eo.InputError, match="share one redshift"):
        sky.batch({"redshift": np.array([7.0, 8.0])}, [1, 1])
    with pytest.raises(eo.InputError, match="a seed for each row"):
        sky.batch({"redshift": np.array([7.0, 7.0])}, [1])


@pytest.mark.parametrize("bad", [0.1, -3.1, np.nan])
def test_a_row_out_of_range_is_a_failure_of_the_simulation(bad):
    with pytest.raises(eo.SimulationError, match=f"log10_f_star10 = {bad} is outside"):
        eo.Simulator(**BOX).batch({"log10_f_star10": np.array([-1.0, bad])}, [1, 1])


def test_a_description_is_that_of_the_first_release_until_a_new_setting_is_used():
    stored = {
        "type": "Simulator",
        "template": "simple",
        "cells": 8,
        "box_mpc": 48.0,
        "redshift": 8.0,
        "redshift_range": None,
        "engine": "torch",
        "dvdr": False,
        "initial_conditions": "own",
        "engine_version": "1",
    }
    sky = eo.Simulator(**BOX)
    described = sky.describe()
    assert len(described.pop("inputs")) == 17
    assert described == stored
    assert sky.replace(physics_version="4.1").describe() == sky.describe()
    for change in ({"rsd": True}, {"physics_version": "4.3"}, {"observables": ["optical_depth"]}):
        assert sky.replace(**change).describe() == sky.describe() | change


def test_redshift_space_and_observables_run_on_a_gpu(gpu):
    names = ["neutral_fraction", "optical_depth", "uv_luminosity_function"]
    sky = eo.Simulator(**BOX, rsd=True, observables=names, fixed=COARSE)
    sky = sky.replace(redshift=None, redshift_range=(7.9, 8.1))
    theta = {"alpha_star": [0.4, 0.6]}
    on_gpu, on_cpu = sky.replace(device="cuda")(theta, seed=1).to("cpu"), sky(theta, seed=1)
    assert (on_gpu.brightness_mk - on_cpu.brightness_mk).abs().mean() < 0.05
    for name in names:
        ours, theirs = on_gpu.observables[name].values, on_cpu.observables[name].values
        torch.testing.assert_close(ours, theirs, rtol=0.01, atol=0.001)
