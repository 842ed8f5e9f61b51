import numpy as np
import pytest
from support import white

import eorml as eo
from eorml.pipeline.single import as_csv

H = 0.6766
EDGES = np.array([0.2, 0.5, 0.9, 1.4])
CONE = white((16, 16, 32), cone=True)
MEASURED = eo.PowerSpectrum1D(k_edges=EDGES, chunks=2)(CONE)
Z, K, DELTA2 = MEASURED.redshift.numpy(), MEASURED.k.numpy(), MEASURED.values.numpy()
P = DELTA2 * 2 * np.pi**2 / K**3
LOW, HIGH = np.tile(EDGES[:-1], 2), np.tile(EDGES[1:], 2)


def saved(path, header, columns, mark=","):
    rows = [mark.join(f"{value:.7g}" for value in row) for row in np.column_stack(columns)[::-1]]
    text = "\n".join(["My spectrum of 2026", header, *rows[:2], "", *rows[2:]])
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    return path


@pytest.mark.parametrize(
    ("header", "columns", "mark", "options"),
    [
        (",z,k [Mpc⁻¹],Δ²_21 [m K²]", (np.arange(6), Z, K, DELTA2), ",", {"quantity": "Delta2"}),
        ("z,k [1/Mpc],Delta2 [mK^2],Delta2_err", (Z, K, DELTA2, K), ",", {}),
        ("# Z  K (h/Mpc)  P(k) [K^2 (Mpc/h)^3]", (Z, K / H, P * H**3 / 1e6), "  ", {}),
        (
            "freq;k_min;k_max;Δ²",
            (1420.4 / (1 + Z), LOW, HIGH, DELTA2),
            ";",
            {"unit": "mK", "little_h": False},
        ),
        ("Redshift\tk_h_mpc\tpower_mk2_mpc3", (Z.round(2), (LOW + HIGH) / 2 / H, P), "\t", {}),
        ('"z","k [h/Mpc]","P(k,z) [mK^2 Mpc^3]"', (Z, K / H, P), ",", {}),
    ],
)
def test_any_units_and_layout_give_the_same_spectrum(tmp_path, header, columns, mark, options):
    table = eo.read_power(saved(tmp_path / "power.txt", header, columns, mark), **options)
    np.testing.assert_allclose(table.like(MEASURED), DELTA2, rtol=1e-5)


@pytest.mark.parametrize(
    ("header", "columns", "message"),
    [
        ("z,k,Delta2 [mK^2]", (Z, K, DELTA2), "give `little_h`"),
        ("z,k [1/Mpc],Delta2", (Z, K, DELTA2), "give `unit`"),
        ("z,k [h/Mpc],Delta2 [mK^2]", (Z, K, DELTA2), r"has k = 0\.2.* edges are 0\.2, 0\.5"),
        ("z,k [1/Mpc],Delta2 [mK^2]", (Z + 1, K, DELTA2), r"at z = 8\.0.* summary at z = 7\.0"),
        ("z,k [1/Mpc],Delta2 [mK^2]", (Z[1:], K[1:], DELTA2[1:]), "fill 5 of the summary's 6 bins"),
        ("k [1/Mpc],Delta2 [mK^2]", (K, DELTA2), "add a column z"),
        ("z,k [1/Mpc],Delta2 [Jy^2]", (Z, K, DELTA2), "unknown unit"),
        ("z,k [1/Mpc],Delta2 [log10 mK^2]", (Z, K, DELTA2), "unknown unit"),
        ("z,k [Mpc/h],Delta2 [mK^2]", (Z, K, DELTA2), "unknown unit"),
        ("z,k [1/Mpc],P [mK^2 h^3 Mpc^-3]", (Z, K, P), "unknown unit"),
        ("freq [channels],k [1/Mpc],Delta2 [mK^2]", (Z, K, DELTA2), "unknown unit"),
        ("", (K, DELTA2), "name them in a header"),
    ],
)
def test_missing_units_and_other_bins_are_refused(tmp_path, header, columns, message):
    with pytest.raises(eo.InputError, match=message):
        eo.read_power(saved(tmp_path / "power.csv", header, columns)).like(MEASURED)


@pytest.mark.parametrize("dimensionless", [True, False])
@pytest.mark.parametrize("k", [K, (LOW + HIGH) / 2, np.sqrt(LOW * HIGH), K * 1.01])
def test_one_spectrum_gives_one_observation_as_p_or_delta2(tmp_path, dimensionless, k):
    measured = eo.PowerSpectrum1D(k_edges=EDGES, chunks=2, dimensionless=dimensionless)(CONE)
    delta2 = P * k**3 / (2 * np.pi**2)
    for header, columns in {
        "z,k [1/Mpc],P [mK^2 Mpc^3]": (Z, k, P),
        "z,k [1/Mpc],Delta2 [mK^2]": (Z, k, delta2),
        "z,k_lo [1/Mpc],k_hi [h/Mpc],k [1/Mpc],Delta2 [mK^2]": (Z, LOW, HIGH / H, k, delta2),
        "z,k [1/Mpc],Delta2 [mK^2],P [Jy]": (Z, K.round(2), DELTA2, Z),
    }.items():
        table = eo.read_power(saved(tmp_path / "power.csv", header, columns))
        np.testing.assert_allclose(table.like(measured), measured.values, rtol=1e-5)


@pytest.mark.parametrize(
    ("header", "errors"),
    [
        ("sigma,upper_limit", (DELTA2 / 1e7, 0 * K)),
        ("k_err,Delta2_err [mK^2]", (K, DELTA2 / 10)),
        ("err_low,err_high", (-DELTA2 / 2e7, 3 * DELTA2 / 2e7)),
    ],
)
def test_errors_are_kept(tmp_path, header, errors):
    columns = (Z, K, DELTA2 / 1e6, *errors)
    table = eo.read_power(saved(tmp_path / "p.csv", f"z,k [1/Mpc],Delta2 [K^2],{header}", columns))
    np.testing.assert_allclose(table.errors_like(MEASURED), DELTA2 / 10, rtol=1e-5)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("k,Delta2,upper_limit,sigma\n0.1,5,0,1\n0.2,9,1,2", {}, "limits .*'upper_limit'"),
        ("k,Delta2,Delta2_upper\n0.1,5,7\n0.2,9,11", {}, "limits"),
        ("k,Delta2,kind\n0.1,5,detection\n0.2,9,UL", {}, "limits"),
        ("k,Delta2,detected\n0.1,5,yes\n0.2,9,no", {}, "limits"),
        ("# 2 sigma upper limits\nk,Delta2\n0.1,5", {}, "limits"),
        ("k,Delta2\n0.1,5\n0.2,<9", {}, "'<9' is not a number"),
        ("# k is in h/Mpc\nk,Delta2\n0.1,5", {"little_h": False}, "gives True for `little_h`"),
        ("# h = 0.7\nk,Delta2\n0.1,5", {"h": 0.6766}, "has h = 0.7"),
        ("z,freq,k,Delta2\n8,150,0.1,5", {}, "redshifts and frequencies disagree"),
        ("k,k,Delta2\n0.1,0.2,5", {}, "could be one column"),
    ],
)
def test_limits_and_contradictions_are_refused(tmp_path, text, options, message):
    (tmp_path / "power.csv").write_text(text)
    with pytest.raises(eo.InputError, match=message):
        eo.read_power(tmp_path / "power.csv", **{"unit": "mK", "little_h": True} | options)


def test_notes_and_the_headers_of_separate_files_are_used(tmp_path):
    (tmp_path / "k").write_text("k [h/Mpc]\n0.1\n0.2")
    (tmp_path / "p").write_text("# z = 8.5\n# Delta2 [µK^2]\n5e6\n9e6")
    table = eo.read_power(tmp_path / "p", k=tmp_path / "k")
    np.testing.assert_allclose(
        [table.values, *table.bins.values()], [[5, 9], [0.1 * H, 0.2 * H], [8.5] * 2]
    )
    with pytest.raises(eo.InputError, match="gives True for `little_h`"):
        eo.read_power(tmp_path / "p", k=tmp_path / "k", little_h=False)


def test_the_commands_table_of_cylindrical_power_reads_back(tmp_path):
    measured = eo.PowerSpectrum2D(k_perp_edges=[0, 0.1, 0.5], k_par_edges=[0, 0.5, 1], chunks=2)(
        CONE
    )
    (tmp_path / "power.csv").write_text(as_csv(measured))
    table = eo.read_power(tmp_path / "power.csv")
    np.testing.assert_allclose(table.like(measured), measured.values, rtol=1e-6)


def test_a_matrix_with_its_bins_apart_loses_the_wedge(tmp_path):
    power = eo.PowerSpectrum2D(k_perp_edges=[0.1, 0.5, 0.9], k_par_edges=[0.1, 0.5, 0.9, 1.3])
    measured = power(eo.Wedge(angle_deg=50)(white((16, 16, 16))))
    matrix = np.full((3, 2), 1e9)
    matrix[measured.k_par_bin, measured.k_perp_bin] = measured.values
    for name, values in {
        "p": matrix * H**3,
        "perp": np.array([0.3, 0.7]) / H,
        "par": np.array([0.3, 0.7, 1.1]) / H,
    }.items():
        np.savetxt(tmp_path / name, values)
    units = {"quantity": "P", "unit": "mK", "little_h": True}
    table = eo.read_power(tmp_path / "p", k_perp=tmp_path / "perp", k_par=tmp_path / "par", **units)
    assert len(measured.values) < 6
    np.testing.assert_allclose(table.like(measured), measured.values, rtol=1e-6)
