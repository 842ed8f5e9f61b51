"""Redshift-space distortions against 21cmFAST's, and against linear theory."""

import numpy as np
import py21cmfast as p21
import pytest
import torch
from astropy import constants, units
from py21cmfast import rsds

import eorml as eo
from eorml import fourier
from eorml.cosmology import hubble_per_mpc, planck
from eorml.geometry import Geometry
from eorml.sky import redshift_space
from eorml.sky.request import Request

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
LIGHT_SPEED = constants.c.to_value("Mpc / s")


def real_space(brightness, request, neutral=None):
    length = brightness.shape[-1]
    redshifts = request.cone(planck()).redshifts if request.slices else np.full(length, 8.0)
    geometry = Geometry(brightness.shape[-3:], request.cell_mpc, tuple(redshifts), planck())
    cells_to_flow = torch.from_numpy(hubble_per_mpc(planck(), redshifts)) * request.cell_mpc
    return eo.Cube.on(geometry, brightness, neutral), cells_to_flow


@pytest.mark.parametrize("slices", [None, 9])
@pytest.mark.parametrize("rms_cells", [0.3, 4.0])
def test_cells_move_as_in_21cmfast(slices, rms_cells, rng):
    request = Request("simple", 6, 48.0, 8.0, slices, dvdr=False, rsd=True)
    length = (slices or 6) + 2 * request.margin
    cubes, cells_to_flow = real_space(torch.from_numpy(rng.random((2, 6, 6, length))), request)
    flow = torch.from_numpy(rng.normal(0, rms_cells, (2, 6, 6, length))) * cells_to_flow
    ours = redshift_space.moved(cubes, flow, request)
    inputs = p21.InputParameters.from_template("simple", random_seed=0, HII_DIM=6, BOX_LEN=48)
    for row in range(2):
        field, velocity = cubes[row].brightness_mk.numpy(), flow[row].numpy() * LIGHT_SPEED
        theirs = rsds.apply_rsds(field, velocity, cubes.redshifts, inputs, periodic=not slices)
        kept = theirs[..., request.margin : length - request.margin]
        np.testing.assert_allclose(ours[row].brightness_mk, kept, atol=1e-6)


def test_a_long_wave_is_compressed_as_linear_theory_says():
    request = Request("simple", 64, 128.0, 8.0, None, dvdr=False, rsd=True)
    cube, cells_to_flow = real_space(torch.ones(1, 1, 64, dtype=torch.float64), request)
    k, position = 2 * np.pi / 64, torch.arange(64.0)
    seen = redshift_space.moved(
        cube, 0.1 * (k * position).sin()[None, None] * cells_to_flow, request
    )
    amplitude = 2 * (seen.brightness_mk[0, 0] * (k * position).cos()).mean()
    assert float(amplitude) == pytest.approx(-0.1 * k, rel=0.01)


def test_the_truth_moves_with_the_brightness(rng):
    request = Request("simple", 16, 32.0, 8.0, None, dvdr=False, rsd=True)
    neutral = torch.from_numpy(rng.random((16, 16, 4)) > 0.5).double().repeat_interleave(4, -1)
    cube, cells_to_flow = real_space(20 * neutral, request, neutral)
    flow = torch.from_numpy(rng.normal(1.5, 0.2, (16, 16, 16))) * cells_to_flow
    seen = redshift_space.moved(cube, flow, request)
    assert torch.equal(seen.neutral_fraction == 0, seen.brightness_mk == 0)
    assert not torch.equal(seen.neutral_fraction == 0, neutral == 0)
    assert 0 <= seen.neutral_fraction.min() <= seen.neutral_fraction.max() <= 1
    assert seen.brightness_mk.sum() == pytest.approx(20 * neutral.sum())


@pytest.mark.parametrize(("dvdr", "rsd", "times"), [(1, 0, 1), (0, 1, 1), (1, 1, 2)])
def test_each_option_adds_the_kaiser_term_once(dvdr, rsd, times):
    """δ_s = (1 + f μ²) δ for neutral gas (Kaiser 1987); docs/simulator.md quotes these figures."""
    plain = eo.Simulator(engine="torch", cells=32, box_mpc=192, redshift=25.0, device="cpu")
    cubes = (sky(seed=1) for sky in (plain, plain.replace(dvdr=dvdr, rsd=rsd)))
    real, seen = (torch.fft.rfftn(cube.brightness_mk.double()) for cube in cubes)
    k = fourier.magnitude(plain.geometry())
    long = (k > 0) & (k < 0.12)
    term = (real * (k[0, 0] / k) ** 2)[long]
    growth_rate = ((seen - real)[long] * term.conj()).sum().real / term.abs().square().sum()
    print(f"dvdr={dvdr}, rsd={rsd}: {growth_rate:.3f}")
    assert float(growth_rate) == pytest.approx(times, abs=0.07)


def test_a_box_is_21cmfasts_on_both_engines():
    sky = eo.Simulator(cells=16, box_mpc=48, redshift=8.0, rsd=True)
    inputs = p21.InputParameters.from_template("simple", random_seed=5, HII_DIM=16, BOX_LEN=48)
    (box,) = p21.run_coeval(inputs=inputs, out_redshifts=[8.0], write=False)
    np.testing.assert_allclose(sky(seed=5).brightness_mk, box.apply_rsds(), atol=1e-3)
    fast = sky.replace(engine="torch", initial_conditions="21cmfast", device="cpu")(seed=5)
    error = np.abs(fast.brightness_mk.numpy() - box.apply_rsds()).mean()
    assert error < 0.05 * np.abs(box.brightness_temp - box.apply_rsds()).mean()


def test_a_light_cone_is_the_middle_of_a_longer_one_of_21cmfasts():
    sky = eo.Simulator(cells=16, box_mpc=48, redshift_range=(7.9, 8.0), rsd=True)
    cube = sky(seed=5)
    assert cube.geometry == sky.geometry() == sky.replace(rsd=False).geometry()
    inputs = p21.InputParameters.from_template(
        "simple",
        random_seed=5,
        HII_DIM=16,
        BOX_LEN=48,
        node_redshifts=8.9 * 1.02 ** np.arange(-1, 2) - 1,
    )
    cosmology, slices = inputs.cosmo_params.cosmo, cube.geometry.shape[2]
    start = cosmology.comoving_distance(7.9).to_value("Mpc")
    distances = start + 3.0 * np.arange(-6, slices + 6)
    distances[-1] += 1e-6
    lightconer = p21.RectilinearLightconer(
        lc_distances=distances * units.Mpc, cosmo=cosmology, index_offset=slices + 6
    )
    cone = p21.run_lightcone(lightconer=lightconer, inputs=inputs, write=False)
    real, velocity = cone.lightcones["brightness_temp"], cone.lightcones["los_velocity"]
    theirs = rsds.apply_rsds(real, velocity, cone.lightcone_redshifts, inputs, periodic=False)
    np.testing.assert_allclose(cube.brightness_mk, theirs[..., 6:-6], atol=1e-3)
    fast = sky.replace(engine="torch", initial_conditions="21cmfast", device="cpu")(seed=5)
    assert fast.geometry == cube.geometry
    error = (fast.brightness_mk - cube.brightness_mk).abs().mean()
    assert error < 0.05 * np.abs(real - theirs)[..., 6:-6].mean()
