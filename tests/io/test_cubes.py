import h5py
import numpy as np
import pytest
import torch
from astropy.io import fits
from support import command, white

import eorml as eo

POWER = eo.PowerSpectrum1D(k_edges=[0.1, 0.3, 0.6, 1.0])
BARE = {"cell_mpc": 3.0, "redshifts": 8.0, "unit": "mK"}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A box and a light cone from 21cmFAST itself, and the folder of the files that it wrote."""
    import py21cmfast as p21
    from astropy import units

    folder = tmp_path_factory.mktemp("21cmfast")
    inputs = p21.InputParameters.from_template(
        "simple", random_seed=1, HII_DIM=16, DIM=32, BOX_LEN=48, hlittle=0.7
    ).clone(node_redshifts=[8.4, 8.2, 8.0, 7.8])
    shared = {"inputs": inputs, "write": False, "regenerate": True}
    shared["initial_conditions"] = p21.compute_initial_conditions(**shared)
    world = inputs.cosmo_params.cosmo
    lightconer = p21.RectilinearLightconer(
        lc_distances=world.comoving_distance(7.9) + 3 * np.arange(36) * units.Mpc,
        cosmo=world,
        quantities=("brightness_temp", "neutral_fraction"),
    )
    cone = p21.run_lightcone(
        lightconer=lightconer,
        lightcone_filename=folder / "checkpoint.h5",
        include_dvdr_in_tau21=False,
        **shared,
    )
    cone.save(folder / "cone.h5")
    cone.save(folder / "buffered.h5", lowz_buffer_pixels=2, highz_buffer_pixels=3)
    steps = p21.generate_lightcone(
        lightconer=lightconer, lightcone_filename=folder / "unfinished.h5", **shared
    )
    next(steps), next(steps)
    steps.close()
    box = p21.run_coeval(out_redshifts=[8.0], **shared)[0]
    box.save(folder / "box.h5")
    return box, cone, folder


def test_21cmfast_4_files_and_objects(made):
    box, cone, folder = made
    for cube in (eo.Cube(cone), eo.read(folder / "cone.h5"), eo.read(folder / "checkpoint.h5")):
        np.testing.assert_array_equal(cube.brightness_mk, cone.lightcones["brightness_temp"])
        np.testing.assert_array_equal(cube.neutral_fraction, cone.lightcones["neutral_fraction"])
        np.testing.assert_allclose(cube.redshifts, cone.lightcone_redshifts, atol=1e-4)
        assert (cube.cell_mpc, cube.cosmology.h) == (3.0, pytest.approx(0.7))
    trimmed = eo.read(folder / "buffered.h5")
    assert torch.equal(trimmed.brightness_mk, cube.brightness_mk[..., 2:-3])
    np.testing.assert_allclose(trimmed.redshifts, cube.redshifts[2:-3])
    for cube in (eo.Cube(box), eo.read(folder / "box.h5")):
        np.testing.assert_array_equal(cube.brightness_mk, box.brightness_temp)
        assert (cube.cell_mpc, cube.redshifts[-1]) == (3.0, 8.0)
    with pytest.raises(eo.InputError, match="unfinished, at node 2 of 4"):
        eo.read(folder / "unfinished.h5")
    with pytest.raises(eo.InputError, match=r"gives 3\.? for `cell_mpc`, not 2"):
        eo.read(folder / "box.h5", cell_mpc=2)


def version_3(path, values, cone):
    with h5py.File(path, "w") as file:
        file["lightcones/brightness_temp" if cone else "BrightnessTemp/brightness_temp"] = values
        file["lightcones/xH_box" if cone else "IonizedBox/xH_box"] = values > 0
        file.attrs["redshift"] = 8.0
        file.create_group("user_params").attrs.update(BOX_LEN=48.0, HII_DIM=16)
        file.create_group("cosmo_params").attrs.update(hlittle=0.6766, OMm=0.31, OMb=0.049)


FORMS = {
    "v3.h5": (lambda path, sky: version_3(path, sky, False), {}),
    "v3-cone.h5": (lambda path, sky: version_3(path, sky, True), {}),
    "delta_T_v3_z008.00_nf0.5_useTs0_16_48Mpc": (lambda path, sky: sky.tofile(path), {}),
    "delta_T_v3__zstart008.00000_zend008.2_FLIPBOXES0_16_48Mpc_lighttravel": (
        lambda path, sky: sky.tofile(path),
        {},
    ),
    "sky.cbin": (
        lambda path, sky: path.write_bytes(np.int32(sky.shape).tobytes() + sky.tobytes()),
        BARE,
    ),
    "sky.npy": (
        lambda path, sky: np.save(path, np.asfortranarray(sky, ">f8") / 1e3),
        BARE | {"unit": "K"},
    ),
    "sky.npz": (lambda path, sky: np.savez_compressed(path, z=[8], sky=sky), BARE),
    "ours.h5": (lambda path, sky: eo.write(path, eo.Cube(sky, 3.0, 8.0)), {}),
    "ours.fits": (lambda path, sky: eo.write(path, eo.Cube(sky, 3.0, 8.0)), {}),
}


@pytest.mark.parametrize("name", FORMS)
def test_one_sky_in_every_form_and_its_truncation(name, tmp_path):
    (save, options), sky, path = FORMS[name], white((16, 16, 16), 3.0), tmp_path / name
    save(path, sky.brightness_mk.numpy())
    cube = eo.read(path, **options)
    np.testing.assert_allclose(cube.brightness_mk, sky.brightness_mk, rtol=1e-6)
    np.testing.assert_allclose(POWER(cube).values, POWER(sky).values, rtol=1e-5)
    assert cube.redshifts[0] == pytest.approx(8)
    assert cube.geometry.is_light_cone == ("cone" in name or "light" in name)
    path.write_bytes(path.read_bytes()[:9000])
    with pytest.raises(eo.InputError, match="cut short"):
        eo.read(path, **options)


@pytest.mark.parametrize("suffix", [".h5", ".fits"])
def test_written_cubes_keep_their_filters_and_truth(suffix, tmp_path):
    cone = white((8, 9, 20), 4.0, cone=True)
    cone = eo.Cube(cone.brightness_mk, 4.0, cone.redshifts, neutral_fraction=torch.rand(8, 9, 20))
    cube = eo.Wedge()(eo.Telescope("ska-aa4", hours=100)(cone, seed=0))
    eo.write(tmp_path / f"cube{suffix}", cube, extra=cone.brightness_mk)
    back = eo.read(tmp_path / f"cube{suffix}")
    assert torch.equal(back.brightness_mk, cube.brightness_mk)
    assert torch.equal(back.neutral_fraction, cube.neutral_fraction)
    assert torch.equal(back.geometry.kept_modes(), cube.geometry.kept_modes())
    assert [one.describe() for one in back.filters] == [one.describe() for one in cube.filters]
    extra = eo.read(tmp_path / f"cube{suffix}", key="extra")
    assert torch.equal(extra.brightness_mk, cone.brightness_mk) and not extra.filters


def test_what_a_file_lacks_is_asked_for_and_bad_values_are_refused(tmp_path):
    sky = np.ones((4, 4, 4))
    np.savez(tmp_path / "two.npz", first=sky, second=sky * np.nan)
    with pytest.raises(eo.InputError, match="the cubes first, second; choose with `key`"):
        eo.read(tmp_path / "two.npz", **BARE)
    with pytest.raises(eo.InputError, match="64 NaN"):
        eo.read(tmp_path / "two.npz", key="second", **BARE)
    with pytest.raises(eo.InputError, match="No such file"):
        eo.read(tmp_path / "none.h5")
    done = command("summarize", "two.npz", "--key", "first", "--redshift", 8, cwd=tmp_path)
    assert done.stderr == "error: two.npz: it does not say; give --cell-mpc and --unit (mK or K)\n"


def test_the_command_maps_bubbles_and_overwrites_nothing(tmp_path):
    clean = eo.Simulator(cells=32, box_mpc=64, redshift=7.5, engine="torch")(seed=1)
    filtered = eo.Wedge(angle_deg=75)(clean)
    np.save(tmp_path / "sky.npy", filtered.brightness_mk.cpu())
    options = (
        "--cell-mpc",
        2,
        "--redshift",
        7.5,
        "--unit",
        "mK",
        "--wedge",
        75,
        "--out",
        "map.fits",
    )
    done = command("reconstruct", "sky.npy", *options, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    expected = eo.Reconstructor.pretrained("noiseless").ionised_probability(filtered).cpu()
    written = fits.getdata(tmp_path / "map.fits", "IONISED_PROBABILITY")
    np.testing.assert_allclose(written.T, expected, atol=0.02)
    assert "map.fits exists" in command("reconstruct", "sky.npy", *options, cwd=tmp_path).stderr
