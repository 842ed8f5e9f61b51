"""Any table or cube gives the right value or one of our errors."""

import csv
import gzip
import io
from contextlib import suppress

import h5py
import numpy as np
import pytest
from astropy.io import fits
from hypothesis import given, settings
from hypothesis import strategies as st
from radio_images import save
from support import white

import eorml as eo
from eorml.instrument.layouts import read_array, read_sefd
from eorml.io.catalogues import read_catalogue

MANY = settings(max_examples=120)
BARE = {"cell_mpc": 3.0, "redshifts": 8.0, "unit": "mK"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


def antennas(path):
    settings = {"latitude_deg": -30, "aperture_m": 14, "sefd": np.ones((2, 2)), "drifts": None}
    return read_array(path, "enu", **settings).east_north_up_m


@MANY
@given(
    notes=st.lists(st.text('Ab1 ,;"(é-', max_size=6) | st.just("Ant#1"), min_size=2, max_size=5),
    order=st.permutations(range(4)),
    delimiter=st.sampled_from(",;\t "),
    unit=st.sampled_from([("m", 1), ("km", 1e3), ("CM", 1e-2)]),
    style=st.sampled_from(["{} ({})", "{}_{}", "{}[{}]", "row"]),
    above=st.lists(st.sampled_from(["", "My array", "# 5 km across", "Run 3", ",,,"]), max_size=3),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_a_table_in_any_style_gives_its_values(
    folder, notes, order, delimiter, unit, style, above, quoting, ending
):
    values = np.random.default_rng(len(notes)).normal(0, [300, 200, 1], (len(notes), 3))
    names = ("East", "north", "UP")
    rows = [["note", *(style.format(name, unit[0]) for name in names)]]
    if style == "row":
        rows = [["note", *names], ["-", *[unit[0]] * 3]]
    rows += [[f"A{note}", *row] for note, row in zip(notes, values / unit[1], strict=True)]
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=quoting)
    writer.writerows([row[i] for i in order] for row in rows)
    lines = [*above, *text.getvalue().splitlines()]
    (folder / "table").write_bytes(ending.join(lines).encode("utf-8-sig"))
    np.testing.assert_allclose(antennas(folder / "table"), values)


TABLES = {
    "# coordsys=LOC\nname,e (m),n (m),u (m),diam\nA,1,2,0,14\nB,40,5.5,1,14\n": antennas,
    "# SEFD\nfreq sefd\nMHz kJy\n100 4\n200 3\n": read_sefd,
    "# h = 0.68\nz;k_min;k_max;k [h/Mpc];P [K^2];err\n8;0.1;0.3;0.2;5;1\n": lambda path: (
        eo.read_power(path, little_h=True).like(POWER)
    ),
    "ra\tdec\tz\tweight\n1\t-30\t8\t1\n2\t-31\t7\t2\n": read_catalogue,
    "file,a,seed,cell_mpc\nsky.npy,1,2,3\n": lambda path: eo.Library(path, **BARE)(
        {"a": 1}, seed=2
    ),
}
POWER = eo.PowerSpectrum1D(k_edges=[0.068, 0.204])(white((16, 16, 16), 4.0))
PIECES = [*'",;\t \n#0-.e([\x00é', "1e308", "0", "nan", "total", "km", "\n1\n", "9" * 400]


@settings(max_examples=300)
@given(
    text=st.sampled_from(list(TABLES)),
    edits=st.lists(
        st.tuples(st.integers(0, 80), st.integers(0, 12), st.sampled_from(PIECES)), max_size=3
    ),
)
def test_a_mangled_table_gives_no_traceback(folder, text, edits):
    reader = TABLES[text]
    np.save(folder / "sky.npy", np.ones((4, 4, 4)))
    for start, length, piece in edits:
        text = text[: start % len(text)] + piece + text[start % len(text) + length :]
    (folder / "table").write_text(text, encoding="utf-8")
    with suppress(eo.InputError if edits else ()):
        reader(folder / "table")


@pytest.fixture(scope="module")
def cubes(folder):
    """The bytes of a file of each form, and the options that it needs."""
    cube = white((4, 4, 4), 3.0)
    sky = cube.brightness_mk.numpy()
    np.save(folder / "a.npy", sky)
    np.savez_compressed(folder / "a.npz", sky=sky, **BARE)
    (folder / "a.cbin").write_bytes(np.int32(sky.shape).tobytes() + sky.tobytes())
    for name in ("ours.h5", "ours.fits"):
        eo.write(folder / name, eo.Wedge(angle_deg=10)(cube))
    image = save(folder / "image.fits", (6, 6)).read_bytes()
    (folder / "image.fits.gz").write_bytes(gzip.compress(image))
    names = ["a.npy", "a.npz", "a.cbin", "ours.h5", "ours.fits", "image.fits", "image.fits.gz"]
    forms = [(folder / name, BARE if name[0] == "a" else {}) for name in names]
    assert all(eo.read(path, **options).brightness_mk.any() for path, options in forms)
    return forms


@MANY
@given(
    form=st.integers(0, 6),
    place=st.floats(0, 1, exclude_max=True),
    byte=st.none() | st.integers(0, 255),
)
def test_a_cut_or_corrupted_cube_is_refused_or_keeps_its_values(folder, cubes, form, place, byte):
    path, options = cubes[form]
    content = bytearray(path.read_bytes())
    if byte is None:
        del content[int(place * len(content)) :]
    else:
        content[int(place**2 * len(content))] = byte
    (copy := folder / f"copy{path.suffix}").write_bytes(content)
    with suppress(eo.InputError):
        cube = eo.read(copy, **options)
        if byte is None or path.suffix in (".npz", ".h5"):  # These have checksums.
            np.testing.assert_array_equal(
                cube.brightness_mk, eo.read(path, **options).brightness_mk
            )


LABELS = ["unit", "cell_mpc", "redshift", "redshifts", "lowest_redshift", "freq", "axes", "BOX_LEN"]
LABELS += ["distances", "hlittle", "last_completed_node", "lowz_buffer_pixels", "node_redshifts"]
LABELS += ["description", "los_velocity"]
VALUES = st.sampled_from(
    [0, 1, -1, 2.5, 1e-30, 1e30, True, "", "x", "K", "Mpc", "FREQ", "RA---TAN"]
)


@MANY
@given(
    on_sky=st.booleans(),
    cards=st.dictionaries(
        st.sampled_from(
            [f"{card}{n}" for card in ("CTYPE", "CUNIT", "CDELT", "CRVAL", "CRPIX") for n in "1234"]
            + ["BUNIT", "BMAJ", "BMAJ1", "CROTA2", "PC1_2", "PC3_1", "CD1_1", "REDSHIFT", "EORML"]
        ),
        VALUES,
        max_size=2,
    ),
)
def test_any_fits_header_gives_a_cube_or_our_error(folder, cubes, on_sky, cards):
    data, header = fits.getdata(folder / "image.fits", header=True)
    if not on_sky:
        header.update(CTYPE1="X", CTYPE2="Y", CUNIT1="Mpc", CUNIT2="Mpc", CDELT1=1.7, CDELT2=1.7)
    header.update({"BUNIT": "Jy/beam" if on_sky else "K", "BMAJ": 0.04, "BMIN": 0.04} | cards)
    fits.writeto(folder / "copy.fits", data, header, overwrite=True, output_verify="ignore")
    with suppress(eo.InputError if cards else ()):
        assert eo.read(folder / "copy.fits").brightness_mk.isfinite().all()


@MANY
@given(
    group=st.sampled_from(["/", "lightcones", "user_params", "cosmo_params"]),
    name=st.sampled_from(["brightness_temp", "sky"]),
    labels=st.dictionaries(
        st.sampled_from(LABELS),
        VALUES | st.sampled_from([[], [8, 9], [9000, 9003, 9006, 9009], np.ones((2, 2)), np.nan]),
        max_size=3,
    ),
    as_datasets=st.booleans(),
)
def test_any_hdf5_labels_give_the_cube_or_our_error(folder, group, name, labels, as_datasets):
    with h5py.File(folder / "copy.h5", "w") as file:
        file[f"lightcones/{name}"] = np.full((4, 4, 4), 7.0)
        place = file.require_group(group)
        (place if as_datasets else place.attrs).update(labels)
    with suppress(eo.InputError):
        cube = eo.read(
            folder / "copy.h5",
            unit="mK",
            cell_mpc=3,
            lowest_redshift=None if "distances" in labels else 8,
        )
        assert (cube.brightness_mk == 7).all()
