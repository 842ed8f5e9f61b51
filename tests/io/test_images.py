"""Radio images in, and maps back on the sky."""

import numpy as np
import pytest
import torch
from astropy import constants
from astropy.io import fits
from astropy.wcs import WCS
from radio_images import HZ, PIXEL, save, waves

import eorml as eo
from eorml.io.cubes import is_radio_image

TURN = np.radians(25)
GRIDS = {
    "plain": {},
    "mirrored": {"CDELT1": PIXEL, "CDELT2": -PIXEL},
    "swapped": {"CTYPE1": "DEC--SIN", "CTYPE2": "RA---SIN", "CRVAL1": -30, "CRVAL2": 0.1},
    "quarter turn": {"CROTA2": 90},
    "turned": {"CROTA2": -40},
    "by a matrix": {"CDELT1": None, "CDELT2": None, "CDELT3": None, "CD3_3": 1e5, "CD4_4": 1}
    | {"CD1_1": -PIXEL * np.cos(TURN), "CD1_2": PIXEL * np.sin(TURN)}
    | {"CD2_1": PIXEL * np.sin(TURN), "CD2_2": PIXEL * np.cos(TURN)},
    "far from its equator": {
        "CTYPE1": "RA---CAR",
        "CTYPE2": "DEC--CAR",
        "CRVAL2": 0,
        "CRPIX2": 1824,
    },
    "galactic": {"CTYPE1": "GLON-SIN", "CTYPE2": "GLAT-SIN"},
    "arcmin and MHz": {
        "CUNIT1": "arcmin",
        "CDELT1": -1,
        "CUNIT3": "MHz",
        "CDELT3": 0.1,
        "CRVAL3": 150,
    },
}
PIXELS = (56, 48)


def error_of(cube):
    """Against the waves, away from the edges."""
    x, y, depth = np.meshgrid(
        *(cube.cell_mpc * np.arange(n) for n in cube.geometry.shape), indexing="ij"
    )
    error = cube.brightness_mk.numpy() - waves(x - x.mean(), y - y.mean(), depth)
    return np.abs(error[8:-8, 8:-8, 8:-8]).max()


@pytest.mark.parametrize("grid", GRIDS)
def test_any_grid_lands_on_the_right_cells_and_goes_back(grid, tmp_path):
    image, out = save(tmp_path / "image.fits", PIXELS, **GRIDS[grid]), tmp_path / "out.fits"
    cube = eo.read(image)
    assert error_of(cube) < 0.02
    assert cube.frequencies_mhz[0] == pytest.approx(155.9)

    eo.write(out, cube, like=image)
    (before, cards), (after, written) = (fits.getdata(p, header=True) for p in (image, out))
    assert after.shape == before.shape and written["BUNIT"] == "mK"
    assert WCS(written).wcs.compare(WCS(cards).wcs)
    assert np.abs(after - before)[0, 8:-8, 20:-20, 24:-24].max() < 0.04
    assert np.nanstd(after - before) < 0.06
    assert 0.4 < np.isfinite(after).mean() <= 1
    assert torch.equal(eo.read(out).brightness_mk, cube.brightness_mk)


def test_probabilities_and_samples_go_on_the_sky(tmp_path):
    image, out = save(tmp_path / "image.fits"), tmp_path / "out.fits"
    cube = eo.read(image).section(slice(10, None))
    ionised, samples = (cube.brightness_mk < 0).float(), torch.stack([cube.brightness_mk] * 2)
    samples[1] *= -1
    eo.write(out, cube, like=image, ionised_probability=ionised, samples=samples)
    sky, chance = fits.getdata(image), fits.getdata(out, "IONISED_PROBABILITY")
    assert (np.nanmin(chance), np.nanmax(chance)) == (0, 1)
    assert np.nanmean(chance[sky < -0.5]) > 0.95 and np.nanmean(chance[sky > 0.5]) < 0.05
    assert np.isnan(chance[0, -10:]).all()  # The channels that the section leaves out.
    assert np.nanstd(fits.getdata(out, "SAMPLES")[1] + sky) < 0.06
    assert torch.equal(eo.read(out, key="ionised_probability").brightness_mk, ionised)
    assert torch.equal(eo.read(out, key="SAMPLES").brightness_mk, samples)
    assert is_radio_image(out)

    with pytest.raises(eo.InputError, match="does not lie within the field and band"):
        eo.write(out, cube, like=save(tmp_path / "small.fits", (20, 20)))
    np.save(tmp_path / "box.npy", sky[0])
    eo.write(out, cube, like=tmp_path / "box.npy")
    assert not is_radio_image(out)


def janskys_per_mk(area_sr):
    return (2e23 * constants.k_B.value * (HZ / constants.c.value) ** 2 * area_sr)[:, None, None]


def beam_sr(major_deg, minor_deg):
    return 1.13309 * np.radians(major_deg) * np.radians(minor_deg)


MAJOR = 0.04 * (HZ[0] / HZ) ** 8
ONE_BEAM = {"BUNIT": "JY/BEAM", "BMAJ": 0.04, "BMIN": 0.03}
BEAMS = fits.BinTableHDU.from_columns(
    [
        fits.Column("BMAJ", "E", "arcsec", array=3600 * MAJOR[::-1]),
        fits.Column("BMIN", "E", "arcmin", array=30 * MAJOR[::-1]),
        fits.Column("CHAN", "J", array=np.arange(len(HZ))[::-1]),
    ],
    name="BEAMS",
)
NUMBERED = {f"BMAJ{n}": b for n, b in enumerate(MAJOR, 1)}
NUMBERED |= {f"BMIN{n}": b / 2 for n, b in enumerate(MAJOR, 1)}
UNITS = {
    "K": (1e-3, {"BUNIT": "K"}),
    "uK": (1e3, {"BUNIT": "uK"}),
    "one beam": (janskys_per_mk(beam_sr(0.04, 0.03)), ONE_BEAM),
    "mJy": (1e3 * janskys_per_mk(beam_sr(0.04, 0.03)), ONE_BEAM | {"BUNIT": "mJy/beam"}),
    "CASA": (
        janskys_per_mk(beam_sr(MAJOR, MAJOR / 2)),
        ONE_BEAM | {"CASAMBM": True, "extensions": [BEAMS]},
    ),
    "numbered": (janskys_per_mk(beam_sr(MAJOR, MAJOR / 2)), ONE_BEAM | NUMBERED),
    "pixel": (janskys_per_mk(np.radians(PIXEL) ** 2), {"BUNIT": "JY/PIXEL"}),
    "steradian": (janskys_per_mk(1e-6), {"BUNIT": "MJy/sr"}),
}


@pytest.mark.parametrize("unit", UNITS)
def test_any_unit_and_beam_gives_the_same_sky(unit, tmp_path):
    scale, cards = UNITS[unit]
    assert error_of(eo.read(save(tmp_path / "image.fits", scale=scale, **cards))) < 0.02


def test_options_fill_in_what_a_header_lacks(tmp_path):
    image = save(tmp_path / "image.fits", scale=janskys_per_mk(beam_sr(0.04, 0.04)), BUNIT=None)
    assert error_of(eo.read(image, unit="Jy/beam", beam_arcsec=144)) < 0.02
    assert eo.read(image, unit="K", cell_mpc=5).geometry.shape[0] == 25


@pytest.mark.parametrize(
    ("cards", "options", "message"),
    [
        ({"BUNIT": 1}, {}, "its unit is '1'"),
        ({"BUNIT": "K"}, {"unit": "mK"}, "gives K for `unit`"),
        ({"BUNIT": "Jy/beam"}, {}, "give the FWHM"),
        (ONE_BEAM, {"beam_arcsec": 60}, "for `beam_arcsec`, not 60"),
        (ONE_BEAM | {"BMAJ": 144, "BMIN": 108}, {}, "must be in degrees"),
        (ONE_BEAM | {"CASAMBM": True}, {}, "no BEAMS table"),
        (ONE_BEAM | {"BMAJ1": 0.04, "BMIN1": 0.04}, {}, "1 beams for 60 channels"),
        ({"CRVAL4": 4}, {}, "give Stokes I"),
        ({"CTYPE3": "VRAD"}, {}, "no axis of frequency"),
        ({"CDELT3": None}, {}, "set CDELT3"),
        ({"CTYPE1": "RA", "CTYPE2": "DEC"}, {}, "names no projection"),
        ({"scale": (HZ != 155e6)[:, None, None]}, {}, r"155\.00 MHz is all zeros"),
        (
            {"scale": np.where(HZ == 152e6, np.nan, 1)[:, None, None]},
            {},
            r"152\.00 MHz has 2304 NaN",
        ),
    ],
)
def test_what_cannot_be_used_is_refused_by_name(cards, options, message, tmp_path):
    with pytest.raises(eo.InputError, match=message):
        eo.read(save(tmp_path / "image.fits", **cards), **options)
