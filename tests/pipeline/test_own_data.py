"""From a folder of a user's cubes to the posterior of their observation."""

import shutil

import numpy as np
import pytest
from support import command
from typer.testing import CliRunner

import eorml as eo
from eorml.cli.commands import app

BARE = {"cell_mpc": 4.0, "redshifts": 8.0, "unit": "mK"}
RECIPE = """
prior = { Amplitude = [1, 3] }
sky = { kind = "library", table = "cubes/index.csv", cell_mpc = 4, redshifts = 8, unit = "mK" }
campaign = { size = 320 }
wedge = { angle_deg = 30 }
summary = { kind = "power-1d", k_edges = [0.1, 0.5, 0.8, 1.4] }
inference = { method = "gaussian", covariance = "diagonal", batch_size = 32 }
calibration = { samples = 50 }
mock = { samples = 1000 }
"""


def sky(amplitude, seed):
    return amplitude * np.random.default_rng(seed).standard_normal((8, 8, 8))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    (folder / "cubes").mkdir()
    lines = ["Runs of 2026", "File;AMPLITUDE;Seed"]
    for index, amplitude in enumerate(np.linspace(1, 3, 400)):
        np.save(folder / f"cubes/run {index}.npy", sky(amplitude, index % 200))
        lines.append(f"run {index}.npy;{amplitude};{index % 200}")
    (folder / "cubes/index.csv").write_text("\n".join(lines), encoding="utf-8-sig", newline="\r\n")
    (folder / "recipe.toml").write_text(RECIPE)
    eo.run(folder / "recipe.toml", folder / "run", workers=1, progress=False)
    return folder


def test_a_library_is_split_by_seed(home):
    training, unseen = (
        eo.Campaign.open(home / "run/skies" / n) for n in ("training", "calibration")
    )
    assert (len(training), len(unseen), len(unseen.seeds.unique())) == (320, 39, 39)
    assert not set(training.seeds.tolist()) & set(unseen.seeds.tolist())
    expected = sky(float(training.parameters[7, 0]), int(training.seeds[7]))
    np.testing.assert_allclose(training[7].brightness_mk, expected, rtol=1e-6)
    with pytest.raises(eo.InputError, match="unlike its prior"):
        eo.Library(home / "cubes/index.csv", **BARE).check(eo.Prior(amplitude=(0, 5)))


def test_a_cube_and_its_table_give_one_posterior(home):
    np.save(home / "mine.npy", sky(2.2, 999))
    with pytest.raises(eo.InputError, match="say what these data have been through"):
        eo.infer(home / "run", home / "mine.npy", **BARE)
    found = eo.infer(home / "run", home / "mine.npy", state="measured", **BARE)["parameters"][
        "Amplitude"
    ]
    assert found["low_95"] < 2.2 < found["high_95"] < found["low_95"] + 0.6
    assert "mine.npy" in (home / "run/observations/mine.npy/report.html").read_text()

    options = ("--cell-mpc", 4, "--redshift", 8, "--unit", "mK", "--wedge", 30, "--apply")
    edges = ("--set", "k_edges=[0.1, 0.5, 0.8, 1.4]")
    command("summarize", "mine.npy", *options, *edges, "--out", "power.csv", cwd=home)
    done = command("infer", "run", "power.csv", cwd=home)
    assert f"Amplitude = {found['median']:.4g}" in done.stdout, done.stderr

    np.save(home / "kelvin.npy", sky(2.2, 999))
    wrong = eo.infer(home / "run", home / "kelvin.npy", state="measured", **BARE | {"unit": "K"})
    assert wrong["observation"]["unfamiliar"]
    with pytest.raises(eo.InputError, match=r"had 8 × 8 × 8 cells of 4 Mpc .* cells of 3 Mpc"):
        eo.infer(home / "run", home / "mine.npy", state="clean", **BARE | {"cell_mpc": 3})
    other = eo.Wedge(angle_deg=40)(eo.read(home / "mine.npy", **BARE))
    with pytest.raises(eo.InputError, match=r"angle_deg: stored 30\.0, now 40\.0"):
        eo.infer(home / "run", other)


def test_a_namesake_does_not_overwrite_an_observation(home, blank_reports):
    for folder in ("first", "second"):
        (home / folder).mkdir()
        np.save(home / folder / "same.npy", sky(2, 998))
    for _ in range(2):
        eo.infer(home / "run", home / "first/same.npy", state="clean", **BARE)
    with pytest.raises(eo.InputError, match=r"holds the results for .*first"):
        eo.infer(home / "run", home / "second/same.npy", state="clean", **BARE)
    options = ("--cell-mpc", 4, "--redshift", 8, "--unit", "mK", "--state", "clean")
    assert (
        "choose an --out" in command("infer", "run", "second/same.npy", *options, cwd=home).stderr
    )


def test_data_that_have_not_had_the_wedge_cannot_claim_it(home, blank_reports):
    smooth = sky(2, 997)[..., :1] + sky(0.5, 996)
    np.save(home / "smooth.npy", smooth)
    with pytest.raises(eo.InputError, match="lies inside the wedge"):
        eo.infer(home / "run", home / "smooth.npy", state="filtered", **BARE)
    np.save(home / "smooth.npy", eo.Wedge(angle_deg=30)(eo.Cube(smooth, 4, 8)).brightness_mk)
    assert eo.infer(home / "run", home / "smooth.npy", state="filtered", **BARE)["parameters"]


def test_a_rewritten_cube_is_a_change_and_a_copied_library_is_not(home, tmp_path):
    shutil.copytree(home / "cubes", tmp_path / "cubes")
    original = eo.Library(home / "cubes/index.csv", **BARE).describe()
    assert eo.Library(tmp_path / "cubes/index.csv", **BARE).describe() == original
    np.save(tmp_path / "cubes/run 7.npy", sky(5, 7))
    assert eo.Library(tmp_path / "cubes/index.csv", **BARE).describe() != original


def test_one_spectrum_is_one_observation_however_it_is_tabulated(home, blank_reports, tmp_path):
    power = eo.PowerSpectrum1D(k_edges=[0.1, 0.5, 0.8, 1.4])
    cube = eo.Wedge(angle_deg=30)(eo.Cube(sky(2, 995), 4, 8))
    k, delta2, h = power(cube).k.numpy(), power(cube).values.numpy(), cube.cosmology.h
    tables = {
        "k [1/Mpc], Delta2 [mK^2]": [k, delta2],
        "Delta2 [K^2], k [h/Mpc]": [delta2[::-1] / 1e6, k[::-1] / h],
        "k_min [1/Mpc], k_max [1/Mpc], Delta2 [mK^2]": [[0.1, 0.5, 0.8], [0.5, 0.8, 1.4], delta2],
        "k [1/Mpc], Delta2 [mK^2], sigma [mK^2]": [k, delta2, delta2 / 10],
    }
    found = [eo.infer(home / "run", cube)["data"]]
    for header, columns in tables.items():
        np.savetxt(
            tmp_path / "p.csv", np.transpose(columns), "%.9g", ",", header=header, comments=""
        )
        found.append(eo.infer(home / "run", tmp_path / "p.csv")["data"])
    assert len({one["fingerprint"] for one in found}) == 1

    np.savetxt(
        tmp_path / "p.csv", np.transpose([k, delta2, 5 * delta2]), "%.9g", ",", header=header
    )
    with pytest.raises(eo.InputError, match="times the scatter of this run"):
        eo.infer(home / "run", tmp_path / "p.csv")


def test_kelvin_that_are_called_millikelvin_are_noticed(home, blank_reports, tmp_path):
    np.save(tmp_path / "kelvin.npy", sky(2, 994) / 1000)
    found = eo.infer(
        home / "run", tmp_path / "kelvin.npy", out=tmp_path / "o", state="clean", **BARE
    )
    assert found["observation"]["unusual"] and "probably K" in found["observation"]["verdict"]

    def summarize(name, unit):
        words = [str(tmp_path / name), "--cell-mpc", "4", "--redshift", "8", "--unit", unit]
        assert CliRunner().invoke(app, ["summarize", *words]).exit_code == 0

    np.save(tmp_path / "millikelvin.npy", sky(2, 994))
    with pytest.warns(UserWarning) as said:
        for name in ("kelvin.npy", "millikelvin.npy"):
            summarize(name, "mK")
            summarize(name, "K")
    assert [str(one.message).split()[-1] for one in said] == ["K.", "mK."]


def test_summarize_takes_several_files_and_every_setting_of_the_wedge(tmp_path):
    paths = [tmp_path / "a.npy", tmp_path / "b.npy"]
    for seed, path in enumerate(paths):
        np.save(path, sky(2, seed))
    options = "--cell-mpc 4 --redshift 8 --unit mK --fov-deg 10 --buffer-k 0.1 --min-k-par 0.25"
    words = [*map(str, paths), *options.split(), "--apply", "--set", "k_edges=[0.1, 1]"]
    header, *rows = CliRunner().invoke(app, ["summarize", *words]).stdout.splitlines()
    wedge = eo.Wedge(fov_deg=10, buffer_k=0.1, min_k_par=0.25)
    assert header.startswith("file,k")
    for path, row in zip(paths, rows, strict=True):
        expected = eo.PowerSpectrum1D(k_edges=[0.1, 1])(wedge(eo.read(path, **BARE)))
        assert row.startswith(f"{path},")
        assert float(row.split(",")[-1]) == pytest.approx(float(expected.values))
