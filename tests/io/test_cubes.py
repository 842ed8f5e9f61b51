import h5py
import numpy as np
import pytest
import torch
from astropy.io import fits
from support import command, white

import eorml as eo
from eorml.cosmology import distance_mpc, planck

POWER = eo.PowerSpectrum1D(k_edges=[0.1, 0.3, 0.6, 1.0])
BARE = {"cell_mpc": 3.0, "redshifts": 8.0, "unit": "mK"}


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
    truths = {name: torch.rand(8, 9, 20) for name in ("neutral_fraction", "spin_temperature_k")}
    cone = eo.Cube(cone.brightness_mk, 4.0, cone.redshifts, **truths)
    cube = eo.Wedge()(eo.Telescope("ska-aa4", hours=100)(cone, seed=0))
    eo.write(tmp_path / f"cube{suffix}", cube, extra=cone.brightness_mk)
    back = eo.read(tmp_path / f"cube{suffix}")
    assert torch.equal(back.brightness_mk, cube.brightness_mk)
    assert torch.equal(back.neutral_fraction, cube.neutral_fraction)
    assert torch.equal(back.spin_temperature_k, cube.spin_temperature_k)
    assert torch.equal(back.geometry.kept_modes(), cube.geometry.kept_modes())
    assert [one.describe() for one in back.filters] == [one.describe() for one in cube.filters]
    extra = eo.read(tmp_path / f"cube{suffix}", key="extra")
    assert torch.equal(extra.brightness_mk, cone.brightness_mk) and not extra.filters


CONE = white((6, 7, 12), 3.0, cone=True)
SKY, Z = CONE.brightness_mk.numpy(), CONE.redshifts
NEUTRAL = np.abs(np.tanh(SKY))
HZ = np.linspace(*1e6 * CONE.frequencies_mhz[[-1, 0]], 12)


def hdf5(path, attributes=(), labels=(), **arrays):
    with h5py.File(path, "w") as file:
        file.update({f"run/{name}": array for name, array in arrays.items()})
        file.attrs.update(attributes)
        for axis, label in zip(file["run/t"].dims if labels else (), labels, strict=True):
            axis.label = label


def npz(path, **arrays):
    with path.open("wb") as file:
        np.savez(file, **arrays)


def box_fits(path, values, *axes):
    cards = {"BUNIT": "mK"}
    for number, axis in enumerate(axes, 1):
        for card, value in zip(("CTYPE", "CUNIT", "CRVAL", "CDELT"), axis, strict=True):
            cards |= {f"{card}{number}": value, f"CRPIX{number}": 1}
    fits.writeto(path, values.T, fits.Header(cards))


X, Y = ("X", "Mpc", 0, 3), ("Y", "Mpc", 0, 3)
FREQ = ("FREQ", "Hz", HZ[0], HZ[1] - HZ[0])
ABOUT = {"unit": "mK", "cell_mpc": 3.0}
STATED = {
    "falling redshifts": lambda p: hdf5(
        p, ABOUT, t=SKY[..., ::-1], neutral_fraction=NEUTRAL[..., ::-1], redshifts=Z[::-1]
    ),
    "frequencies": lambda p: hdf5(
        p, {"Units": b"K", "BOX_LEN": 18}, t=SKY[..., ::-1] / 1e3, freqs=HZ
    ),
    "labelled axes": lambda p: hdf5(p, ABOUT, ("z", "y", "x"), t=SKY.T, z=Z, redshift=7.1),
    "distances": lambda p: hdf5(p, ABOUT, t=SKY, distances=distance_mpc(planck(), Z)),
    "lowest redshift": lambda p: npz(p, t=SKY, lowest_redshift=7, **ABOUT),
    "a dict beside it": lambda p: npz(p, t=SKY, z=Z, parameters={"zeta": 30}, **ABOUT),
    "our names": lambda p: npz(
        p,
        brightness_mk=SKY,
        neutral_fraction=NEUTRAL,
        cell_mpc=3,
        frequencies_mhz=CONE.frequencies_mhz,
    ),
    "X, Y, FREQ": lambda p: box_fits(p, SKY[..., ::-1], X, Y, FREQ),
    "FREQ, Y, X": lambda p: box_fits(p, SKY[::-1, :, ::-1].T, FREQ, Y, ("X", "Mpc", 0, -3)),
    "X, Y, REDSHIFT": lambda p: box_fits(p, SKY, X, Y, ("REDSHIFT", "", 7, np.ptp(Z) / 11)),
}


@pytest.mark.parametrize("form", STATED)
def test_what_a_file_states_is_used_whatever_its_name(form, tmp_path):
    STATED[form](path := tmp_path / "delta_T_z009.00_6_12Mpc.npy")
    for options in ({}, {"lowest_redshift": 7, **ABOUT} if form != "frequencies" else {}):
        cube = eo.read(path, **options, key="t" if form == "falling redshifts" else None)
        np.testing.assert_allclose(cube.brightness_mk, SKY, rtol=1e-6)
        np.testing.assert_allclose(cube.redshifts, Z, atol=1e-3)
        assert cube.cell_mpc == 3
    if form in ("falling redshifts", "our names"):
        np.testing.assert_array_equal(cube.neutral_fraction, NEUTRAL)
    for wrong in ({"lowest_redshift": 8}, {"redshifts": 7}, {"cell_mpc": 3.1}):
        with pytest.raises(eo.InputError, match="leave that out"):
            eo.read(path, **wrong, key="t" if form == "falling redshifts" else None)


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda p: npz(p, t=SKY, redshifts=Z, freqs=HZ), "it states both"),
        (lambda p: npz(p, t=SKY, unit="counts"), "its unit is 'counts'"),
        (lambda p: npz(p, t=SKY, unit="Jy/beam", cell_mpc=3, z=Z), "needs a FITS image"),
        (lambda p: npz(p, t=SKY, axes="abc"), "its axes are 'abc'"),
        (lambda p: npz(p, t=SKY, cell_mpc=[3, 3, 4]), "cannot use its 'cell_mpc'"),
        (lambda p: box_fits(p, SKY, X, ("Y", "Mpc", 0, 4), FREQ), "it states both"),
        (lambda p: box_fits(p, SKY, ("X", "Mpc/h", 0, 3), Y, FREQ), "'X' in 'mpc/h'"),
        (lambda p: box_fits(p, SKY, X, Y, ("VRAD", "m/s", 0, 1)), "axis 3 is 'VRAD'"),
        (lambda p: p.write_text("z,k,P\n8,0.1,3"), "it is not a cube"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(save, message, tmp_path):
    save(tmp_path / "sky_6_12Mpc")
    with pytest.raises(eo.InputError, match=message):
        eo.read(tmp_path / "sky_6_12Mpc")


def test_labels_of_other_things_are_passed_over(tmp_path):
    npz(
        path := tmp_path / "boxes", t=SKY, u=SKY, redshifts=[7, 8], z=3 * np.arange(12), units="Mpc"
    )
    assert eo.read(path, key="u", **BARE).redshifts[0] == 8


def test_half_precision_holds_100_kelvin(tmp_path):
    np.save(tmp_path / "sky.npy", np.full((4, 4, 4), 100, np.float16))
    assert (eo.read(tmp_path / "sky.npy", **BARE | {"unit": "K"}).brightness_mk == 1e5).all()


def test_a_file_from_an_earlier_version_of_a_step_still_opens(tmp_path, monkeypatch):
    cube = eo.Wedge()(eo.Telescope("ska-aa4", hours=10)(white((8, 8, 8), 4.0), seed=0))
    eo.write(tmp_path / "old.h5", cube)
    with monkeypatch.context() as later:
        for step in (eo.Wedge, eo.Telescope):
            later.setattr(step, "version", step.version + 1)
        with pytest.warns(UserWarning, match="earlier version of"):
            assert len(eo.read(tmp_path / "old.h5").filters) == 2
        eo.write(tmp_path / "new.h5", cube)
        assert eo.read(tmp_path / "new.h5", filters=cube.filters).filters == cube.filters
    with pytest.raises(eo.InputError, match="cannot rebuild"):
        eo.read(tmp_path / "new.h5")
    with pytest.raises(eo.InputError, match="differs from `filters`"):
        eo.read(tmp_path / "old.h5", filters=(cube.filters[0], eo.Wedge(angle_deg=30)))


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
    expected = eo.Reconstructor.pretrained().ionised_probability(filtered).cpu()
    written = fits.getdata(tmp_path / "map.fits", "IONISED_PROBABILITY")
    np.testing.assert_allclose(written.T, expected, atol=0.02)
    assert "map.fits exists" in command("reconstruct", "sky.npy", *options, cwd=tmp_path).stderr
