import numpy as np
import pytest
import pyuvdata.utils
import torch
from astropy.coordinates import EarthLocation
from support import white

import eorml as eo

ENU = np.random.default_rng(0).normal(0, [300, 200, 1], (20, 3)).round(3)
SITE = EarthLocation.from_geodetic(21.43, -30.72, 1050)
ECEF = pyuvdata.utils.ECEF_from_ENU(ENU, center_loc=SITE)
PLACES = EarthLocation.from_geocentric(*ECEF.T, unit="m")
LONLAT = np.column_stack([PLACES.lon.deg, PLACES.lat.deg, PLACES.height.value])
NOTES = ['"core; flagged"', "", '"moved 3 m, see #4"', *[""] * 17]


def rows(values, separator=" ", before=lambda index: []):
    return "\n".join(
        separator.join([*before(i), *map(str, row.tolist())]) for i, row in enumerate(values)
    )


def telescope(folder, text, **settings):
    (folder / "antennas.txt").write_text(text, encoding="utf-8", newline="")
    return eo.Telescope(
        folder / "antennas.txt", **{"hours": 100, "aperture_m": 14, "sefd": 5000} | settings
    )


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        (rows(ENU), {"coordinates": "enu", "latitude_deg": -30.72}),
        (
            "Name N_ant BeamID E N U\n" + rows(ENU, "  ", lambda i: [f"A{i}", str(i), "0"]),
            {"latitude_deg": -30.72},
        ),
        (
            "\ufeffMy array\r\n\r\nEAST (m);North (m);up (m)\r\n;;\r\n"
            + rows(ENU, ";").replace("\n", "\r\n"),
            {"latitude_deg": -30.72},
        ),
        (
            "# north [km] east [km] up [km]\n" + rows(ENU[:, [1, 0, 2]] / 1000),
            {"latitude_deg": -30.72},
        ),
        (rows(ECEF, "\t"), {}),
        ('"id","X","Y","Z"\n' + rows(ECEF, ",", lambda i: [str(i)]), {}),
        (rows(LONLAT), {"coordinates": "lonlat"}),
        (
            "name,note,e,n,u\n,,km,km,km\n"
            + rows(ENU / 1000, ",", lambda i: [f"Ant#{i}", NOTES[i]]),
            {"latitude_deg": -30.72},
        ),
        (
            "name\tnote\te\tn\tu\n\t\tkm\tkm\tkm\n"
            + rows(ENU / 1000, "\t", lambda i: ["A", NOTES[i]]),
            {"latitude_deg": -30.72},
        ),
        (
            "# latitude: -30.72\n# east north altitude\n# [cm] [cm] [cm]\n" + rows(ENU * 100),
            {},
        ),
        (
            "# observatory=X\n# COFA=21.43,-30.72\n# coordsys=LOC (local tangent plane)\n"
            + rows(ENU).replace("\n", " 14. A0\n")
            + " 14. A1",
            {"aperture_m": None},
        ),
        ("# coordsys=XYZ\n# x y z\n" + rows(ECEF), {"latitude_deg": -30.7}),
        ("latitude,longitude,height\n" + rows(LONLAT[:, [1, 0, 2]], ", "), {}),
    ],
    ids=[
        "bare",
        "pyuvsim",
        "spreadsheet",
        "km",
        "ecef",
        "quoted",
        "lonlat",
        "units row",
        "tabs",
        "notes",
        "casa",
        "itrf",
        "latlon",
    ],
)
def test_one_array_in_every_form(tmp_path, text, settings):
    read = telescope(tmp_path, text, **settings)
    np.testing.assert_allclose(read.antennas_m - read.antennas_m[0], ENU - ENU[0], atol=0.05)
    plain = telescope(tmp_path, rows(ENU), coordinates="enu", latitude_deg=-30.72)
    geometry = white((16, 16, 2), 8.0).geometry
    torch.testing.assert_close(read.coverage(geometry), plain.coverage(geometry), rtol=0, atol=0.02)


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        (rows(ENU), {}, "set coordinates"),
        (rows(ENU), {"coordinates": "enu"}, "latitude_deg is missing"),
        (rows(ENU), {"coordinates": "ecef"}, "off the Earth's surface"),
        (rows(ECEF), {"coordinates": "enu"}, "Earth-centred"),
        (rows(ENU, " ", lambda i: [str(i)]), {"coordinates": "enu"}, "which columns"),
        ("e;n;u\n1,5;2,5;0\n3,5;1,0;0", {}, "line 2: '1,5' is not a number"),
        ("e n u\n1 2 3\n4 5\n", {}, "line 3 has 2 values"),
        ("e n u\n1 2 3\n4 nan 6\n", {}, "line 3: 'nan'"),
        ("e n u\n", {}, "no rows"),
        ("e,n,u\n#DIV/0!,2,3\n4,5,6\n7,8,9", {}, "line 2: '#DIV/0!' is not a number"),
        ("n,east,north,up\n0,1,2,3\n1,4,5,6", {}, "'n' and 'north' could be one column"),
        ("east (ft),north (ft)\n1,2\n4,5", {}, "has an unknown unit"),
        ("name,e,n\nA,1,2\nB,4,5\nTotal,5,7", {}, "line 4 sums up other rows"),
        ("e,n\n1,2\n4,5\n7,1\n12,8", {}, "line 5 is a row of totals"),
        ("name,e,n\nA,n/a,\nB,4,5\nC,5,7", {}, "'e . n/a' has an unknown unit"),
        ("name,e,n\nA,,\nB,4,5\nC,5,7", {}, "line 2: '' is not a number"),
        ("e (km),n (km)\nm,m\n1,2\n4,5", {}, "has an unknown unit"),
        (",2\n4,5\n7,1", {"coordinates": "enu"}, "line 1: '' is not a number"),
        ("e,n\n1,2\n4,5\n1,2", {}, "line 4 repeats"),
        ("e,n\n1,2\n4,1e999", {}, "'1e999' is not a number"),
        ('e,n,note\n1,2,"a\n4,5,b\n7,8,c', {}, "quote on line 2"),
        ("# Positions in km\ne n\n1 2\n4 5", {}, "mentions the unit 'km'"),
        ("e,n,unit\n1,2,ft\n4,5,ft", {}, "mentions the unit 'ft'"),
        ("# north and then east\n1 2\n4 5", {"coordinates": "enu"}, "not a header"),
        (
            "name,x,y,z\n" + rows(ECEF - ECEF[0], ",", lambda i: ["A"]),
            {"coordinates": "enu"},
            "slope by 59°",
        ),
        (rows(ECEF - ECEF[0]), {}, "Earth-centred offsets"),
        ("# coordsys=UTM\n" + rows(ENU), {"coordinates": "enu"}, "coordsys=UTM"),
        ("# coordsys=LOC\n" + rows(ENU), {"coordinates": "lonlat"}, "'enu' columns, not 'lonlat'"),
        (rows(ECEF), {"latitude_deg": 30.72}, "gives -30.7201 for latitude_deg, not 30.72"),
        ("e n diam\n1 2 35\n4 5 35", {"latitude_deg": 0}, "gives 35 for aperture_m, not 14"),
        ("E,N,U (km)\n1,2,3\n4,5,6", {}, "different units"),
    ],
)
def test_ambiguous_files_are_refused(tmp_path, text, settings, message):
    with pytest.raises(eo.InputError, match=message):
        telescope(tmp_path, text, **settings)


@pytest.mark.parametrize(
    "text",
    [
        "200 4000\n100 4000",
        "freq_ghz, sefd (kJy)\nGHz, kJy\n0.1, 4\n0.2, 4",
        "SEFD [kJy],Frequency [GHz]\n4,0.1\n4,0.2",
        "band,note,freq,sefd\n,,MHz,kJy\nlow,,100,4\nhigh,new,200,4",
    ],
)
def test_a_users_sefd_table_sets_the_noise(tmp_path, text):
    (tmp_path / "sefd.txt").write_text(text)
    geometry = white((8, 8, 2), 8.0).geometry
    table, constant = (
        eo.Telescope("ska-aa4", hours=10, sefd=s) for s in (tmp_path / "sefd.txt", 2000)
    )
    torch.testing.assert_close(table.noise_power(geometry), 4 * constant.noise_power(geometry))
    assert table.describe()["digest"] != constant.describe()["digest"]
