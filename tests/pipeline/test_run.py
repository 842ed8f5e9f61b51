import json
import re
import shutil
import subprocess
import sys

import getdist
import numpy as np
import pytest
from support import ROOT, assert_same_campaign, command

import eorml as eo
from eorml.pipeline.checks import rehearse, summary_lengths

SMOKE = ROOT / "pipelines/smoke.toml"
QUICK = ("sky.engine=torch", "campaign.size=200", "calibration.size=20")


def test_the_smoke_recipe_on_real_21cmfast(tmp_path):
    done = command("run", SMOKE, "--out", "run", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    run = tmp_path / "run"
    campaign, results = eo.Campaign.open(run), json.loads((run / "results.json").read_text())
    sky = eo.Recipe.load(SMOKE).sky(
        {"log10_f_esc10": campaign.parameters[11, 0]}, seed=campaign.seeds[11]
    )
    np.testing.assert_array_equal(campaign[11].brightness_mk, sky.brightness_mk)
    assert results["calibration"]["status"] == "inconclusive"
    assert results["versions"]["21cmFAST"] == results["settings"]["sky"]["engine_version"]

    chain = getdist.loadMCSamples(str(run / "samples/posterior"), no_cache=True)
    assert np.median(chain["log10_f_esc10"]) == pytest.approx(
        results["parameters"]["log10_f_esc10"]["median"]
    )
    assert chain.getUpper("log10_f_esc10") == -0.8
    page = (run / "report.html").read_text()
    assert page.count('src="data:image/png') == 4
    assert not re.search(r'(src|href)="(?!data:|#)', page)


@pytest.fixture(scope="module")
def finished(tmp_path_factory, pool):
    folder = tmp_path_factory.mktemp("finished")
    return folder, eo.run(SMOKE, folder, overrides=QUICK, workers=pool, progress=False)


def test_one_worker_without_stored_skies_gives_the_same_results(finished, tmp_path):
    results = eo.run(
        SMOKE, tmp_path, overrides=(*QUICK, "campaign.keep_skies=false"), workers=1, progress=False
    )
    names = dict.fromkeys(("recipe", "identity", "campaigns", "files"))
    assert results | names == finished[1] | names
    assert_same_campaign(
        eo.Campaign.open(tmp_path), eo.Campaign.open(next(finished[0].glob("summaries/*/training")))
    )
    assert not (tmp_path / "skies/training").exists()


@pytest.mark.parametrize(
    ("change", "redone"),
    [
        ("seed=1", set()),
        ("calibration.samples=50", set()),
        ("inference.hidden_features=16", {"posteriors"}),
        ("calibration.size=30", {"skies/calibration", "summaries/calibration"}),
        ("mock.parameters.log10_f_esc10=-1", {"skies/mock", "summaries/mock"}),
        ("campaign.size=240", {"skies/training", "summaries/training", "posteriors"}),
        (
            "telescope.hours=100",
            {"summaries/mock", "summaries/training", "summaries/calibration", "posteriors"},
        ),
    ],
)
def test_a_change_redoes_only_what_depends_on_it(finished, tmp_path, blank_reports, change, redone):
    folder = shutil.copytree(finished[0], tmp_path / "run")

    def stored():
        return {
            (path.relative_to(folder), path.stat().st_mtime_ns)
            for path in folder.glob("[ps]*/**/*.h5")
        }

    before = stored()
    results = eo.run(
        eo.Recipe.load(SMOKE, QUICK), folder, overrides=change, workers=1, progress=False
    )
    new = {
        re.sub(r"[-/][0-9a-f]{12}(?=/)|/[^/]*\.h5", "", str(path)) for path, _ in stored() - before
    }
    assert new == redone
    assert (results == finished[1]) == (change == "seed=1")


def test_other_physics_is_refused_and_nothing_is_lost(finished):
    before = (finished[0] / "run.json").read_text()
    with pytest.raises(eo.InputError, match=r"sky\.box_mpc: stored 48\.0, now 50\.0"):
        eo.run(SMOKE, finished[0], overrides=(*QUICK, "sky.box_mpc=50"), workers=1)
    assert (finished[0] / "run.json").read_text() == before


def test_every_step_and_summary_runs_from_a_recipe(tmp_path):
    small = ("campaign.size=20", "calibration.size=2", "sky.cells=16", "sky.box_mpc=96")
    results = eo.run(
        ROOT / "pipelines/summaries.toml", tmp_path, overrides=small, workers=1, progress=False
    )
    assert len(results["settings"]["steps"]) == 3
    assert (tmp_path / "report.html").read_text().count("A summary of the observation") == 10


def test_the_demo_runs_resumes_and_serves_new_data(tmp_path):
    demo = ROOT / "pipelines/quickstart.toml"
    small = (
        *("sky.cells=16", "sky.box_mpc=80", "sky.fixed.DIM=32", "mock.engine=torch"),
        *("campaign.size=42", "calibration.size=3", "inference.max_epochs=3", "mock.samples=200"),
        *("summary.power.k_edges=[0.1, 0.65]", "fisher={points=2, skies=20, pairs=3}"),
        *(f"summary.imnn.{key}" for key in ("skies=75", "pairs=15", "training_steps=3")),
    )
    results = eo.run(demo, tmp_path, overrides=small, workers=1, progress=False)
    assert set(results["fisher"]["ranking"]) == {"power", "moments", "u-net", "imnn"}
    page = (tmp_path / "report.html").read_text()
    assert page.index("Which summary?") < page.index("<h2>")
    (weights,) = tmp_path.glob("learned/*/*.h5")
    learned = eo.Compressor.load(weights).training_seeds
    used = [
        eo.Campaign.open(path.parent).seeds for path in tmp_path.glob("[fs]*/*/*/campaign.json")
    ]
    assert len(learned) == 90 and len(used) == 5 and not np.isin(np.hstack(used), learned).any()

    written = weights.stat().st_mtime_ns
    assert eo.run(demo, tmp_path, overrides=small, workers=1, progress=False) == results
    assert weights.stat().st_mtime_ns == written
    recipe = eo.Recipe.load(demo, small)
    mock = eo.Campaign.open(next(tmp_path.glob("skies/mock*")))
    observed = recipe.model.observe(mock[0], seed=int(mock.noise_seeds[0]))
    for name, found in eo.infer(tmp_path, observed)["parameters"].items():
        assert found["median"] == pytest.approx(results["parameters"][name]["median"], abs=0.02)
    with pytest.raises(eo.InputError, match="not trained"):
        recipe.summary(observed)


def test_init_writes_a_valid_recipe_and_overwrites_none(tmp_path):
    assert command("init", cwd=tmp_path).returncode == 0
    assert summary_lengths(eo.Recipe.load(tmp_path / "recipe.toml")) == {"power": 20}
    (tmp_path / "recipe.toml").write_text("mine")
    assert "exists" in command("init", cwd=tmp_path).stderr
    assert (tmp_path / "recipe.toml").read_text() == "mine"


def test_a_recipe_of_a_users_own_code_recovers_its_truth(tmp_path, blank_reports):
    results = eo.run(ROOT / "pipelines/own-code.toml", tmp_path, workers=1, progress=False)
    assert results["calibration"]["passed"]
    assert results["parameters"]["bubbles"]["width_over_prior"] < 0.6


def test_the_cluster_recipe_runs_at_a_tiny_size(tmp_path, blank_reports):
    tiny = (
        "sky.engine=torch",  # 21cmFAST takes ten seconds a sky even at this size.
        *("sky.cells=16", "sky.box_mpc=48", "summary.power.k_edges=[0.1, 1.2]"),
        "sky.fixed={DIM=32, R_BUBBLE_MAX=15, ZPRIME_STEP_FACTOR=1.2, N_STEP_TS=10}",
        *("campaign.size=10", "calibration.size=1", "inference.max_epochs=3", "mock.samples=200"),
    )
    results = eo.run(ROOT / "pipelines/cluster.toml", tmp_path, overrides=tiny, workers=1)
    assert results["settings"]["sky"]["template"] == "Park19"
    assert results["simulations"]["training"]["succeeded"] == 10
    assert len(results["parameters"]) == 5 + 3


def test_the_classical_likelihood_of_one_realisation_runs_from_a_recipe(
    finished, tmp_path, blank_reports
):
    folder = shutil.copytree(finished[0], tmp_path / "run")
    classical = ("inference.method=classical", "inference.mean=realisation", "fiducial.size=30")
    results = eo.run(SMOKE, folder, overrides=(*QUICK, *classical), workers=1, progress=False)
    counts = {role: (one["size"], one["seeds"]) for role, one in results["simulations"].items()}
    assert counts == {"training": (200, 1), "calibration": (20, 20), "fiducial": (30, 30)}
    assert results["scores"]["log_likelihood"]["error"] > 0


def test_derived_quantities_are_inferred_and_foregrounds_are_caught(tmp_path):
    tables = eo.Recipe.load(SMOKE, (*QUICK, "inference.method=gaussian")).tables
    tables["sky"] = {"engine": "torch", "cells": 16, "box_mpc": 48, "redshift_range": [7.7, 8.1]}
    tables["sky"]["observables"] = ["optical_depth", "neutral_fraction"]
    early = {"observable": "neutral_fraction", "redshift": 12.2, "log10": True}
    tables["derived"] = {"optical_depth": {}, "early": early}
    tables["campaign"] = {"size": 100, "per_seed": 50}
    tables["calibration"] = {"size": 3, "samples": 20}
    tables["neutral_fraction"] = {"redshift_edges": [7.7, 7.9, 8.1]}
    clean = eo.run(eo.Recipe(tables), tmp_path, workers=1, progress=False)
    mock = eo.Campaign.open(next(tmp_path.glob("skies/mock-*")))[0]
    truth = mock.neutral_fraction[..., mock.redshifts < 7.9].mean()
    assert clean["parameters"]["neutral_fraction_z7.7_7.9"]["truth"] == pytest.approx(truth.item())
    known, found = mock.observables, clean["parameters"]
    assert found["optical_depth"]["truth"] == pytest.approx(float(known["optical_depth"].values))
    early = float(known["neutral_fraction"].at(redshift=12.2))
    assert 10 ** found["log10_early"]["truth"] == pytest.approx(early)
    assert len(clean["calibration"]["parameters"]) == 5
    assert not clean["observation"]["unfamiliar"]
    chain = getdist.loadMCSamples(str(tmp_path / "samples/posterior"), no_cache=True)
    assert chain.paramNames.numDerived() == 4

    tables["mock"]["foregrounds"] = {"rms_mk": 300, "leakage": 0.1}
    dirty = eo.run(eo.Recipe(tables), tmp_path, workers=1, progress=False)
    assert dirty["observation"]["unfamiliar"]
    page = (tmp_path / "report.html").read_text()
    assert page.index("unlike every simulation") < page.index("<details>") < page.index("Corner")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("telescop.hours=1", "unknown table 'telescop'; did you mean 'telescope'"),
        ("campaign.sise=10", r"\[campaign\] unknown key 'sise'; did you mean 'size'"),
        (
            "campaign.size=41",
            r"\[campaign\] size = 41 is not a multiple of per_seed = 8; use size = 48",
        ),
        ("campaign.size=many", r"\[campaign\] size: input should be a valid integer"),
        (
            "prior.log10_f_esc10=[0, -2]",
            r"\[prior\] log10_f_esc10: the bounds \[0, -2\] are reversed",
        ),
        (
            "prior.log10_mturn=[8, 9]",
            r"\[prior\] unknown parameter 'log10_mturn'; did you mean 'log10_m_turn'",
        ),
        (
            "prior.log10_l_x=[39, 41]",
            r"\[prior\] log10_l_x changes nothing .* needs spin temperature",
        ),
        ("sky.fixed.log10_f_esc10=-1", "both fixed and in the prior"),
        ("sky.template=Park19", r"\[sky\] box_mpc = 48 is too small"),
        ("wedge.buffer_k=0.5", r"\[summary\] k_edges: no mode lies in \[0.2, 0.5\)"),
        ("summary.kind=power", r"\[summary\] unknown kind 'power'; did you mean 'power-"),
        ("mock.parameters.log10_f_esc10=0", r"\[mock\] .* outside its prior"),
        ("sky={engine='torch', cells=2000, box_mpc=4000, redshift=8}", "needs about .* TB"),
        ("campaign.size=134217720", "more disk .*keep_skies = false"),
        ("inference.covariance=diagonal", r"\[inference\] covariance is for the methods"),
        ("neutral_fraction.redshift_edges=[7, 9]", r"\[neutral_fraction\] .* need light cones"),
        ("fisher.skies=5", r"\[fisher\] summary has 3 entries; use skies = 6"),
        ("summary={kind='imnn', of={kind='moments'}, skies=9}", r"\[summary\] an IMNN needs"),
        ("summary={kind='imnn', of={kind='imnn'}}", r"\[summary.of\] unknown kind 'imnn'"),
        (
            "summary={kind='reconstructed', weights='noiseless', of={kind='moments'}}",
            r"\[summary\] .*trained for",
        ),
        ("fisher.points=10000000", r"\[fisher\] points: .* less than or equal to 10000"),
        ("fisher={points=10000, skies=100000}", r"\[fisher\] that takes 1,000,000,000 simul"),
        ("calibration.size=10000000", r"\[calibration\] size: "),
        ("derived.log10_f_esc10={}", "the name log10_f_esc10 is already taken"),
        ("seed.x=1", "cannot apply"),
    ],
)
def test_bad_recipes_are_refused_before_anything_is_written(tmp_path, change, message):
    with pytest.raises(eo.InputError, match=message):
        eo.run(SMOKE, tmp_path / "run", overrides=[change], workers=1)
    assert not (tmp_path / "run").exists()


def test_a_foreign_folder_is_refused_in_one_line_and_left_alone(tmp_path):
    (tmp_path / "thesis.tex").touch()
    done = command("run", SMOKE, "--out", tmp_path)
    assert done.returncode == 1
    assert re.fullmatch(r"error: .* holds something else \('thesis.tex'.*\n", done.stderr)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


@pytest.mark.parametrize(
    "recipe", sorted(ROOT.glob("pipelines/[!o]*.toml")), ids=lambda path: path.stem
)
def test_shipped_recipes_are_valid_even_as_windows_saves_them(recipe, tmp_path):
    (tmp_path / "saved.toml").write_text(recipe.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert eo.Recipe.load(tmp_path / "saved.toml").tables == eo.Recipe.load(recipe).tables
    rehearse(eo.Recipe.load(recipe))


def test_the_plan_predicts_the_disk(finished, monkeypatch):
    from eorml.pipeline import plan

    monkeypatch.setattr(plan, "TRIAL_SECONDS", 0.2)
    predicted = plan.plan(eo.Recipe.load(SMOKE, QUICK), workers=2)
    used = sum(path.stat().st_size for path in finished[0].rglob("*"))
    assert 0.7 < predicted.disk_bytes / used < 1.4
    assert re.match(r"time: .* with 2 workers.*\nmemory: .*MB.*\ndisk: .*MB", str(predicted))


def test_help_loads_nothing_heavy():
    script = "import sys, eorml.cli.commands; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "numpy", "astropy", "pydantic"} & set(loaded)


def test_doctor_finds_a_broken_library_and_names_the_mend(tmp_path):
    (tmp_path / "py21cmfast.py").write_text("raise ImportError('libgsl.so.27: not found')")
    done = command("doctor", cwd=tmp_path)
    assert done.returncode == 1
    assert re.search(
        r"BROKEN +21cmFAST +ImportError: libgsl.*\n +mend: .*gsl.*pip install", done.stdout
    )
    assert done.stdout.count("BROKEN") == 1
    assert re.search(r"ok +torch", done.stdout)


@pytest.mark.parametrize(
    ("quantity", "message"),
    [
        ("optical_depth={}", r"no observable 'optical_depth' .* list it in \[sky\] observables"),
        ("neutral_fraction={}", "depends on redshift; add that key, with a value from 5 to 3"),
        ("neutral_fraction.redshift=50", "lies outside the simulated"),
        ("neutral_fraction.z=7", "unknown axis 'z'"),
    ],
)
def test_a_derived_quantity_is_checked_on_the_first_sky(tmp_path, quantity, message):
    small = ("sky.cells=8", "summary={kind='moments'}", "sky.observables=['neutral_fraction']")
    with pytest.raises(eo.InputError, match=message):
        eo.run(SMOKE, tmp_path, overrides=(*QUICK, *small, f"derived.{quantity}"), workers=1)
    assert not (tmp_path / "skies/training").exists()
