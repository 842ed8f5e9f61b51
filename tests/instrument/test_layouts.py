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
        ("latitude,longitude,height\n" + rows(LONLAT[:, [1, 0, 2]], ", "), {}),
    ],
    ids=["bare", "pyuvsim", "spreadsheet", "km", "ecef", "quoted", "lonlat", "latlon"],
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
        ("E,N,U (km)\n1,2,3\n4,5,6", {}, "different units"),
    ],
)
def test_ambiguous_files_are_refused(tmp_path, text, settings, message):
    with pytest.raises(eo.InputError, match=message):
        telescope(tmp_path, text, **settings)


@pytest.mark.parametrize("text", ["200 4000\n100 4000", "SEFD [kJy],Frequency [GHz]\n4,0.1\n4,0.2"])
def test_a_users_sefd_table_sets_the_noise(tmp_path, text):
    (tmp_path / "sefd.txt").write_text(text)
    geometry = white((8, 8, 2), 8.0).geometry
    table, constant = (
        eo.Telescope("ska-aa4", hours=10, sefd=s) for s in (tmp_path / "sefd.txt", 2000)
    )
    torch.testing.assert_close(table.noise_power(geometry), 4 * constant.noise_power(geometry))
    assert table.describe()["digest"] != constant.describe()["digest"]
