"""21cmFAST's own files and objects."""

import attrs
import h5py
import numpy as np
import pytest
import torch
from astropy import units

import eorml as eo
from eorml.cosmology import distance_mpc, planck


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A box and light cones from 21cmFAST itself, and the folder of the files that it wrote."""
    import py21cmfast as p21

    folder = tmp_path_factory.mktemp("21cmfast")
    inputs = p21.InputParameters.from_template(
        "simple", random_seed=1, HII_DIM=17, DIM=34, hlittle=0.7, R_BUBBLE_MAX=8
    ).clone(node_redshifts=[8.2, 8.1, 8.0, 7.9])
    shared = {"inputs": inputs, "write": False, "regenerate": True}
    shared["initial_conditions"] = p21.compute_initial_conditions(**shared)
    world, cell = inputs.cosmo_params.cosmo, inputs.simulation_options.cell_size
    lightconer = p21.RectilinearLightconer(
        lc_distances=world.comoving_distance(7.95) + cell * np.arange(40),
        cosmo=world,
        quantities=("brightness_temp", "neutral_fraction"),
    )
    steps = p21.generate_lightcone(
        lightconer=lightconer, lightcone_filename=folder / "checkpoint.h5", **shared
    )
    for node, step in enumerate(steps):
        *_, box, cone = step
        if node == 1:
            (folder / "unfinished.h5").write_bytes((folder / "checkpoint.h5").read_bytes())
            attrs.evolve(cone, last_completed_node=-1).save(folder / "saved early.h5")
    cone.save(folder / "cone.h5")
    cone.save(folder / "buffered.h5", lowz_buffer_pixels=2, highz_buffer_pixels=3)
    box.save(folder / "box.h5")
    return box, cone, folder


def test_files_and_objects_agree(made):
    """The box's side is 21cmFAST's default, and the checkpoint lacks the dv/dr of the others."""
    box, cone, folder = made
    cell_mpc = cone.cell_size
    for cube in (eo.Cube(cone), eo.read(folder / "cone.h5"), eo.read(folder / "checkpoint.h5")):
        np.testing.assert_allclose(cube.brightness_mk, cone.lightcones["brightness_temp"], 1e-4)
        np.testing.assert_array_equal(cube.neutral_fraction, cone.lightcones["neutral_fraction"])
        np.testing.assert_allclose(cube.redshifts, cone.lightcone_redshifts, atol=1e-4)
        assert (cube.cell_mpc, cube.cosmology.h) == (cell_mpc, pytest.approx(0.7))
    stored = eo.read(folder / "checkpoint.h5", key="lightcones/brightness_temp")
    assert (stored.brightness_mk - cube.brightness_mk).abs().max() > 1
    trimmed, whole = eo.read(folder / "buffered.h5"), eo.read(folder / "cone.h5")
    assert torch.equal(trimmed.brightness_mk, whole.brightness_mk[..., 2:-3])
    np.testing.assert_allclose(trimmed.redshifts, whole.redshifts[2:-3])
    for cube in (eo.Cube(box), eo.Cube(box.brightness_temperature), eo.read(folder / "box.h5")):
        np.testing.assert_array_equal(cube.brightness_mk, box.brightness_temp)
        assert (cube.cell_mpc, cube.redshifts[-1]) == (cell_mpc, pytest.approx(7.9))
    with pytest.raises(eo.InputError, match=r"gives 1\.\d+ for `cell_mpc`, not 2"):
        eo.read(folder / "box.h5", cell_mpc=2)


def test_unfinished_cones_and_checkpoints_in_memory_are_refused(made):
    _, cone, folder = made
    for name in ("unfinished.h5", "saved early.h5"):
        with pytest.raises(eo.InputError, match="unfinished, at node 2 of 4"):
            eo.read(folder / name)
        with pytest.raises(eo.InputError, match="unfinished, at node 2 of 4"):
            eo.Cube(type(cone).from_file(folder / name))
    with pytest.raises(eo.InputError, match="no dv/dr"):
        eo.Cube(type(cone).from_file(folder / "checkpoint.h5"))


@pytest.fixture(params=["file", "object"])
def remade(request, made, tmp_path):
    """Gives the cube of the light cone with some things changed, by way of a file or not."""

    def cube_of(**changes):
        cone = attrs.evolve(made[1], last_completed_node=-1, **changes)
        cone.save(tmp_path / "cone.h5", clobber=True)
        return eo.Cube(cone) if request.param == "object" else eo.read(tmp_path / "cone.h5")

    return cube_of


def test_redshift_space_is_read_with_its_own_truth(made, remade):
    fields = dict(made[1].lightcones)
    fields["brightness_temp_with_rsds"] = moved = np.roll(fields["brightness_temp"], 1, -1)
    cube = remade(lightcones=fields)
    assert np.array_equal(cube.brightness_mk, moved) and cube.neutral_fraction is None
    fields["neutral_fraction_with_rsds"] = moved = np.roll(fields["neutral_fraction"], 1, -1)
    assert np.array_equal(remade(lightcones=fields).neutral_fraction, moved)


def test_slices_beyond_the_nodes_go_and_ionised_ones_stay(made, remade):
    cone = made[1]
    z, inputs = cone.lightcone_redshifts, cone.inputs.clone(node_redshifts=[8.15, 8.1, 8.05, 8.0])
    filled = (z > 8) & (z < 8.15)
    fields = {name: field * (filled & (z > 8.02)) for name, field in cone.lightcones.items()}
    fields["spin_temperature"] = np.full_like(fields["neutral_fraction"], 40) * filled
    cube = remade(inputs=inputs, lightcones=fields)
    np.testing.assert_allclose(cube.redshifts, z[filled], atol=1e-4)
    assert np.array_equal(cube.brightness_mk, fields["brightness_temp"][..., filled])
    assert (cube.spin_temperature_k == 40).all()


def test_a_checkpoint_with_spin_temperatures_asks_and_matches_21cmfast(made, tmp_path):
    from py21cmfast.rsds import include_dvdr_in_tau21

    cone, path = made[1], tmp_path / "cone.h5"
    fields = cone.lightcones | {"tau_21": cone.lightcones["neutral_fraction"] / 5}
    attrs.evolve(cone, lightcones=fields, last_completed_node=3).save(path)
    with pytest.raises(eo.InputError, match="does not say whether its brightness has dv/dr"):
        eo.read(path)
    heated = cone.inputs.clone(node_redshifts=[40, 7.9]).evolve_input_structs(USE_TS_FLUCT=True)
    expected = include_dvdr_in_tau21(
        *(fields[name] for name in ("brightness_temp", "los_velocity")),
        cone.lightcone_redshifts,
        heated,
        periodic=False,
        tau_21=fields["tau_21"],
    )
    cube = eo.read(path, key="brightness_temp_with_dvdr")
    np.testing.assert_allclose(cube.brightness_mk, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("version", "box_mpc"), [("4.1.1", 52), ("4.2", 52.5), ("4.10.0", 52.5)])
def test_a_default_box_is_that_of_the_files_version(version, box_mpc, tmp_path):
    with h5py.File(tmp_path / "box.h5", "w") as file:
        file["BrightnessTemp/OutputFields/brightness_temp"] = np.ones((35, 35, 35), "f4")
        file["BrightnessTemp"].attrs["redshift"] = 8.0
        inputs = file.create_group("BrightnessTemp/InputParameters")
        inputs.attrs["21cmFAST-version"] = version
        inputs.create_group("simulation_options").attrs["HII_DIM"] = 35
    assert eo.read(tmp_path / "box.h5").cell_mpc == box_mpc / 35


def test_an_unfinished_checkpoint_of_version_3_is_refused(tmp_path):
    with h5py.File(tmp_path / "cone.h5", "w") as file:
        file["lightcones/brightness_temp"] = np.ones((8, 8, 20)) * (np.arange(20) > 12)
        file["distances"] = (distance_mpc(planck(), [8.0]) + 3 * np.arange(20)) * units.Mpc
        file.create_group("user_params").attrs["BOX_LEN"] = 24.0
        file.attrs.update(redshift=8.0, current_index=19, current_redshift=8.15)
    with pytest.raises(eo.InputError, match="unfinished checkpoint"):
        eo.read(tmp_path / "cone.h5")
