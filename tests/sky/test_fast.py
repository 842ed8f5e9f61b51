"""The torch engine against 21cmFAST; studies/engine-fidelity is the large version."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pretend_cuda import CPU

import eorml as eo
from eorml import fourier
from eorml.sky import reference
from eorml.sky.fast import density, engine, initial, settings
from eorml.sky.fast.tables import COSMOLOGY, DEFAULT_FILE, Tables
from eorml.sky.request import Request

TABLES = Tables.load(DEFAULT_FILE)
# The template, bright small haloes (ζ f_coll falls at high density), and saturated f_* and f_esc.
THETAS = {
    "log10_f_star10": [-1.3, -1.1, -0.4, -1.3],
    "alpha_star": [0.5, -0.5, 1.0, 0.5],
    "log10_f_esc10": [-1.0, -0.6, -1.7, -3.0],
    "alpha_esc": [-0.5, -1.0, 0.5, -0.5],
    "log10_m_turn": [8.7, 10.0, 9.0, 8.7],
}
# Above a cell's mass, 10^10.8 M☉ in the test of const-zeta, 21cmFAST 4.3 fails and 4.1 does not.
HEAVIEST_CUT = 11.0 if reference.PHYSICS_VERSION == "4.1" else 10.7


def fast(**changes):
    return eo.Simulator(
        **{"engine": "torch", "cells": 16, "box_mpc": 48, "device": "cpu"} | changes
    )


@pytest.mark.parametrize(
    "case",
    [
        {"cells": 32, "box_mpc": 64, "redshift": 8.0},
        {"cells": 27, "box_mpc": 60, "redshift": 7.5, "dvdr": True},
        # With these cells 21cmFAST slips a slice, and the cone is longer than the box.
        {"cells": 24, "box_mpc": 64, "redshift_range": (7.6, 8.0)},
        {
            "cells": 30,
            "box_mpc": 60,
            "redshift": 8.0,
            "fixed": {"DIM": 60, "OMm": 0.33, "R_BUBBLE_MAX": 9},
        },
    ],
)
def test_it_matches_21cmfast_voxel_by_voxel(case):
    assert_engines_agree(case, THETAS)


@pytest.mark.filterwarnings("ignore:Your model")
@pytest.mark.parametrize(
    ("case", "thetas"),
    [
        # Dense cells collapse whole.
        (
            {"cells": 40, "redshift": 6.0},
            {"HII_EFF_FACTOR": [10, 2, 60, 200], "log10_m_turn": [8.7, 7, 10.5, HEAVIEST_CUT]},
        ),
        (
            {"cells": 24, "redshift_range": (9.0, 9.2), "fixed": {"M_MIN_in_Mass": False}},
            {"HII_EFF_FACTOR": [30, 10, 200], "ION_Tvir_MIN": [4.7, 3.8, 5.4]},
        ),
    ],
)
def test_const_zeta_matches_21cmfast_voxel_by_voxel(case, thetas):
    assert_engines_agree(case | {"template": "const-zeta", "box_mpc": 48}, thetas)


def assert_engines_agree(case, thetas):
    theirs = eo.Simulator(**case)(thetas, seed=2)
    ours = fast(**case, initial_conditions="21cmfast")(thetas, seed=2)
    assert ours.geometry == theirs.geometry
    means = theirs.neutral_fraction.mean((1, 2, 3))
    assert ((means > 0.05) & (means < 0.95)).sum() >= 3
    agree = ((ours.neutral_fraction == 0) == (theirs.neutral_fraction == 0)).float().mean((1, 2, 3))
    assert agree.min() >= 0.999
    np.testing.assert_allclose(ours.neutral_fraction.mean((1, 2, 3)), means, atol=0.002)
    power = eo.PowerSpectrum1D(k_edges=np.geomspace(0.09, 1.2, 6))
    np.testing.assert_allclose(power(ours).values, power(theirs).values, rtol=0.01)


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("cone", {"box_mpc": 80, "redshift_range": (7, 8), "fixed": {"DIM": 80}}),
        ("odd", {"cells": 27, "box_mpc": 60, "redshift": 7.5, "dvdr": True}),
        ("box", {"cells": 32, "box_mpc": 64, "redshift": 8.0, "fixed": {"DIM": 64}}),
    ],
)
def test_a_seeds_sky_is_that_of_the_first_release(name, case):
    """The file holds every 53rd voxel. Rounding may tip a cell over the ionisation threshold."""
    stored = np.load(Path(__file__).parents[1] / "stored" / "skies-0.1.npz")[name]
    cubes = fast(**case)(THETAS, seed=5)
    fields = (cubes.brightness_mk, cubes.neutral_fraction)
    for field, expected, tolerance in zip(fields, stored, (0.02, 5e-4), strict=True):
        gap = np.abs(field.flatten()[::53].numpy() - expected)
        assert (gap > tolerance).sum() <= 1
        assert np.median(gap[expected > 0]) < tolerance / 200


@pytest.mark.parametrize("cells", [16, 17])
def test_displacements_match_21cmfasts_from_its_density(cells):
    fields = reference.initial_conditions(Request("simple", cells, 48.0, 8.0, None, False), {}, 1)
    linear, first, second = map(torch.from_numpy, fields)
    k = fourier.magnitude(eo.Cube(linear, 16 / cells, 8.0).geometry).float()
    potential = torch.fft.rfftn(linear, norm="forward") / k.square().where(k > 0, 1)
    ours = initial.InitialConditions.from_potential(potential, cells, 48.0, TABLES)
    torch.testing.assert_close(ours.first, first, rtol=0, atol=1e-4)
    torch.testing.assert_close(ours.second, second, rtol=0, atol=1e-4 * float(second.std()))


def test_own_initial_conditions_have_the_linear_power():
    # At z = 50 the density is linear, less the growth before particles start to move.
    boxes = [
        density.evolve(
            initial.InitialConditions.draw(32, 3, 640.0, TABLES, seed, CPU), 50.0, 20.0, TABLES
        )
        for seed in range(24)
    ]
    modes = torch.fft.rfftn(torch.stack(boxes), dim=fourier.SPACE, norm="forward")
    k = fourier.magnitude(eo.Cube(boxes[0], 20.0, 8.0).geometry)
    low = (k > 0) & (k < 0.03)
    # The cell's top hat and cloud-in-cell smooth it by about exp(-0.29 k² cell²).
    expected = (
        TABLES.power(k[low].numpy())
        * TABLES.growth(50.0) ** 2
        * np.exp(-0.29 * (k[low].numpy() * 20) ** 2)
    )
    assert (modes[:, low].abs().square().numpy() * 640**3 / expected).mean() == pytest.approx(
        1, abs=0.08
    )


def test_shipped_tables_and_defaults_are_21cmfasts():
    fresh = Tables.from_21cmfast(COSMOLOGY)
    for name, values in TABLES.arrays.items():
        np.testing.assert_allclose(fresh.arrays[name], values, rtol=1e-4)
    template = eo.Simulator(cells=16, box_mpc=48, redshift=8.0).describe()["inputs"]
    assert settings.SIMPLE.resolved({}) == pytest.approx(
        {name: template[name] for name in settings.SIMPLE.resolved({})}
    )


def test_saved_tables_run_without_21cmfast(tmp_path):
    sky = fast(redshift=8.0, fixed={"SIGMA_8": 0.9})
    sky.save_tables(tmp_path / "tables.h5")
    script = (
        "import sys; sys.modules['py21cmfast'] = None; import eorml as eo;"
        "sky = eo.Simulator(engine='torch', cells=16, box_mpc=48, redshift=8.0, device='cpu',"
        "fixed={'SIGMA_8': 0.9}, tables='tables.h5'); print(float(sky(seed=1).brightness_mk.std()))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)
    assert float(printed) == pytest.approx(float(sky(seed=1).brightness_mk.std()), rel=1e-3)
    with pytest.raises(eo.InputError, match=r"holds tables for .*SIGMA_8"):
        fast(redshift=8.0, tables=tmp_path / "tables.h5")


# The middle one holds the initial conditions and the first four of the seven nodes.
@pytest.mark.parametrize("cache_gb", [0, 0.007, 1])
def test_caches_and_batches_change_nothing(cache_gb):
    cone = fast(cells=32, box_mpc=160, redshift_range=(7.0, 7.8), cache_gb=cache_gb)
    batch = cone.replace(cache_gb=0)(THETAS, seed=3)
    for row in range(4):
        one = cone({name: values[row] for name, values in THETAS.items()}, seed=3)
        assert (one.brightness_mk - batch[row].brightness_mk).abs().gt(1e-3).float().mean() < 1e-4
        one.brightness_mk.zero_()  # A caller's edits must not reach the cache.
    assert torch.equal(cone(THETAS, seed=3).brightness_mk, batch.brightness_mk)
    assert not torch.equal(cone(THETAS, seed=4).brightness_mk, batch.brightness_mk)


def many_seeds(sky, seeds):
    """With the four θ in turn."""
    names = THETAS if sky.template == "simple" else ["log10_m_turn"]
    return sky.batch({name: np.resize(THETAS[name], len(seeds)) for name in names}, seeds)


@pytest.mark.parametrize("rsd", [False, True])
def test_a_seeds_skies_do_not_depend_on_the_other_seeds(rsd):
    sky = fast(redshift_range=(7.0, 7.4), rsd=rsd)
    together = many_seeds(sky, [7] * 4 + [3] * 4 + [9])
    assert together.geometry == sky.geometry()
    assert torch.equal(together.brightness_mk[4:8], many_seeds(sky, [3] * 4).brightness_mk)
    assert torch.equal(together.brightness_mk[8:], many_seeds(sky, [9]).brightness_mk)
    assert not torch.equal(together.brightness_mk[0], together.brightness_mk[4])


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize(
    "case",
    [
        {"redshift_range": (7.0, 7.4)},
        {"cells": 15, "redshift": 7.5, "dvdr": True, "rsd": True, "fixed": {"DIM": 30}},
        {"cells": 15, "redshift": 9.0, "template": "const-zeta"},
    ],
)
def test_a_gpu_makes_the_same_skies_many_seeds_at_once(case):
    seeds = [7, 7, 7, 3, 9, 9, 7]
    on_cpu, on_gpu, again = (
        many_seeds(fast(**case, device=device), seeds) for device in ("cpu", "cuda", "cuda")
    )
    assert on_gpu.brightness_mk.is_cuda
    assert torch.equal(on_gpu.brightness_mk, again.brightness_mk)
    for field in ("brightness_mk", "neutral_fraction"):
        gap = (getattr(on_gpu, field).cpu() - getattr(on_cpu, field)).abs()
        assert gap.gt(0.02).float().mean() < 1e-4
        assert gap.median() < 1e-4


@pytest.mark.usefixtures("gpu")
def test_seeds_that_do_not_fit_a_gpu_together_take_turns(monkeypatch):
    sky, seeds = fast(redshift=8.0, dvdr=True, device="cuda"), [1, 1, 2, 3, 3, 3, 4, 5]
    at_once, needed = many_seeds(sky, seeds), sky.peak_bytes({}, 8, 5)
    monkeypatch.setattr(engine, "GPU_SEED_BYTES", 6e6)
    assert sky.peak_bytes({}, 8, 5) == sky.peak_bytes({}, 8, 2) < needed
    gap = (many_seeds(sky, seeds).brightness_mk - at_once.brightness_mk).abs()
    assert gap.gt(0.02).float().mean() < 1e-4


def test_a_known_seed_needs_no_new_matter(monkeypatch):
    sky = fast(redshift_range=(7.0, 7.5))
    first = sky(seed=1)
    monkeypatch.setattr(density, "evolve", lambda *_: pytest.fail("the density was made again"))
    assert (
        sky({"log10_f_esc10": -1.3}, seed=1).neutral_fraction.mean() > first.neutral_fraction.mean()
    )


@given(st.floats(-3, 0), st.floats(-0.5, 1), st.floats(-1, 0.5), st.floats(8, 10), st.floats(5, 25))
def test_more_escaping_photons_never_make_a_cell_neutral(f_star, a_star, a_esc, m_turn, redshift):
    theta = {
        "log10_f_star10": f_star,
        "alpha_star": a_star,
        "alpha_esc": a_esc,
        "log10_m_turn": m_turn,
    }
    cubes = fast()(theta | {"POP2_ION": [4000.0, 6000.0], "redshift": redshift}, seed=0)
    less, more = cubes.neutral_fraction
    assert 0 <= more.min() <= less.max() <= 1
    assert (more <= less).all()
    assert cubes.brightness_mk.min() >= 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"template": "minihalos"}, "but not 'minihalos'"),
        ({"fixed": {"USE_TS_FLUCT": True}}, "no USE_TS_FLUCT; use engine '21cmfast'"),
        ({"fixed": {"log10_l_x": 40}}, "use engine '21cmfast'"),
        ({"fixed": {"DIM": 40}}, "particles along a cell"),
        ({"box_mpc": 30}, "too small"),
        ({"fixed": {"log10_m_turn": 14}}, "outside the torch engine's"),
    ],
)
def test_physics_that_it_lacks_is_refused(changes, message):
    with pytest.raises(eo.InputError, match=message):
        fast(redshift=8.0, **changes)


def test_it_varies_only_sources_and_redshift():
    fast().check(eo.Prior(redshift=(7, 9), alpha_esc=(-1, 0)))
    with pytest.raises(eo.InputError, match="fix SIGMA_8"):
        fast(redshift=8.0).check(eo.Prior(SIGMA_8=(0.7, 0.9)))
