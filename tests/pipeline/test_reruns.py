"""Edits, reruns, moves and damage: a run's folder never shows a mixture, and loses nothing."""

import json
import os
import re
import shutil
import sys

import numpy as np
import pytest
from support import ROOT

import eorml as eo
from eorml.pipeline import results as last_stages
from eorml.pipeline import stages
from eorml.pipeline.single import as_csv
from eorml.pipeline.status import status
from eorml.pipeline.user_code import UserFunction

RECIPE = """
prior = { log10_amplitude = [0, 2] }
sky = { kind = "gaussian", cells = 4, box_mpc = 16 }
campaign = { size = 40 }
summary.mine = { function = "mine.py:spread" }
summary.imnn = { kind = "imnn", of.kind = "moments", skies = 50, pairs = 15, training_steps = 2 }
fisher = { points = 2, skies = 12, pairs = 4 }
inference = { method = "nre", hidden_features = 8, max_epochs = 5 }
calibration = { size = 4, samples = 20 }
mock = { samples = 100 }
"""
MINE = """
import helper

def spread(cube):
    return [helper.SCALE * float(cube.brightness_mk.std())]
"""
DATA = eo.GaussianSky(cells=4, box_mpc=16)(seed=5)
ANSWERS = ("results.json", "report.html", "posterior.h5", "samples/posterior.txt", "fisher.json")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    project = tmp_path_factory.mktemp("original")
    for name, text in {"recipe.toml": RECIPE, "mine.py": MINE, "helper.py": "SCALE = 1"}.items():
        (project / name).write_text(text)
    eo.run(project / "recipe.toml", project / "run", workers=1, progress=False)
    return project


@pytest.fixture
def project(original, tmp_path, blank_reports):
    """A copy of a finished project."""
    return shutil.copytree(original, tmp_path / "project")


@pytest.fixture
def rerun(project):
    def run(*overrides, **options):
        recipe = project / "recipe.toml"
        return eo.run(recipe, project / "run", overrides=overrides, workers=1, **options)

    return run


def contents(folder, pattern="**/*"):
    return {p.relative_to(folder): p.read_bytes() for p in folder.glob(pattern) if p.is_file()}


def interrupt(*_, **__):
    raise KeyboardInterrupt


def edit_in_place(path, text):
    """With the same size and time, which is all that Python's cache of bytecode looks at."""
    before = path.stat()
    path.write_text(text)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


@pytest.mark.parametrize("stop", ["until", "interrupt"])
def test_a_new_posterior_never_gets_the_old_calibration(project, rerun, monkeypatch, stop):
    run, before = project / "run", contents(project / "run")
    edit_in_place(project / "helper.py", "SCALE = 7")
    with pytest.raises(eo.InputError, match=r"(?s)have changed since .*helper\.py"):
        eo.infer(run, DATA)
    if stop == "until":
        rerun(until="train")
    else:
        monkeypatch.setattr(last_stages, "assess", interrupt)
        with pytest.raises(KeyboardInterrupt):
            rerun()
    with pytest.raises(eo.InputError, match="no finished run"):
        eo.infer(run, DATA)
    assert status(run)[-1] == "results: none yet"
    assert eo.Posterior.load(run / "posterior.h5").trained_for["size"] == 40
    (earlier,) = run.glob("earlier/*")
    assert all(before[name] == content for name, content in contents(earlier).items())
    assert all((earlier / name).exists() for name in ANSWERS)
    old, new = sorted(
        eo.Campaign.open(path).summaries[0, 0] for path in run.glob("summaries/*/training")
    )
    assert new == pytest.approx(7 * old)


def test_going_back_to_earlier_settings_trains_and_calibrates_nothing(project, rerun, capsys):
    run = project / "run"
    first = (run / "posterior.h5").read_bytes()
    eo.infer(run, DATA)
    other = rerun("inference.hidden_features=4")
    assert "Training" in capsys.readouterr().err
    assert status(run)[-1].endswith("(of an earlier posterior)")

    (run / "posterior.h5").write_bytes(first)
    assert status(run)[-3].endswith("(of an earlier posterior)")
    assert status(run)[-2] == "changed since those results: posterior.h5"
    with pytest.raises(eo.InputError, match="of an earlier posterior"):
        eo.infer(run, DATA)

    assert rerun()["training"] != other["training"]
    said = capsys.readouterr().err
    assert "Training" not in said and "Calibrating" not in said
    assert (run / "posterior.h5").read_bytes() == first
    assert status(run)[-1].endswith(f"observations/{next(run.glob('observations/*')).name}")


def test_a_finished_run_is_left_as_it_is(project, rerun):
    before = contents(project / "run")
    for until in ("simulate", "summarize", "train", "report"):
        rerun(until=until)
        assert status(project / "run")[-1].endswith("report.html")
    after = contents(project / "run")
    assert [str(name) for name in after if after[name] != before.get(name)] == ["run.json"]


def test_the_ranking_does_not_outlive_its_table(project, rerun):
    (project / "recipe.toml").write_text(RECIPE.replace("fisher =", "# "))
    assert rerun()["fisher"] is None
    assert not list(project.glob("run/fisher.*"))
    assert len(list(project.glob("run/earlier/*/fisher.*"))) == 2


def test_a_rerun_mends_every_damaged_file(project, rerun):
    run = project / "run"
    expected = json.loads((run / "results.json").read_text())
    (weights,) = run.glob("learned/*/*.h5")
    shutil.copy(weights, checkpoint := weights.with_name("training-0.checkpoint.h5"))
    for name, content in contents(run).items():
        (run / name).write_bytes(content[: len(content) // 2])
    found = rerun()
    assert not checkpoint.exists()
    assert found["parameters"] == expected["parameters"] and found["fisher"] == expected["fisher"]

    for name in ANSWERS[1:]:
        whole = (run / name).read_bytes()
        (run / name).write_bytes(whole[:-3])
        assert rerun() == found and (run / name).read_bytes() == whole


def test_a_moved_project_without_its_skies_still_serves(original, project, rerun):
    moved = project / "run"
    shutil.rmtree(moved / "skies")
    (original / "helper.py").write_text(
        "SCALE = 9"
    )  # The copy beside the run must be the one used.
    try:
        assert eo.infer(moved, DATA)["parameters"]
    finally:
        (original / "helper.py").write_text("SCALE = 1")
    rerun()
    assert not (moved / "skies/training").exists()


def test_files_that_are_not_ours_are_never_replaced(project, rerun, tmp_path):
    for name in ("results.json", "report.html", "run.json", "fisher.json"):
        for text in ('{"mine": 1}', "not even JSON"):
            paper = tmp_path / f"{name} {len(text)}"
            paper.mkdir()
            (paper / name).write_text(text)
            with pytest.raises(eo.InputError, match="did not write"):
                eo.infer(project / "run", DATA, out=paper)
            with pytest.raises(eo.InputError, match=r"holds something else|not an eorml run"):
                eo.run(project / "recipe.toml", paper, workers=1)
            assert list(contents(paper).values()) == [text.encode()]
    with pytest.raises(eo.InputError, match="did not write"):
        eo.infer(project / "run", DATA, out=project / "run")

    (project / "run/report.html").write_text("with my remarks")
    (project / "run/samples/my plot.png").write_text("mine")
    rerun()
    assert next(project.glob("run/earlier/*/report.html")).read_text() == "with my remarks"
    assert (project / "run/samples/my plot.png").exists()


@pytest.mark.parametrize(
    ("source", "name", "old", "new"),
    [
        ("from helper import SCALE\nf = lambda: SCALE", "helper.py", "SCALE = 1", "SCALE = 2"),
        ("def f():\n  import helper\n  return helper.SCALE", "helper.py", "SCALE = 1", "SCALE = 2"),
        ("from tools import deep\nf = lambda: deep.S", "tools/deep.py", "S = 1", "S = 2"),
        ("f = lambda: float(open(__file__[:-7] + 'scale.txt').read())", "scale.txt", "1", "2"),
        (None, "mine.py", "f = lambda: 1", "f = lambda: 2"),
    ],
)
def test_an_edit_reaches_the_function_and_its_identity(
    tmp_path, monkeypatch, source, name, old, new
):
    (tmp_path / "tools").mkdir()
    (tmp_path / "helper.py").write_text("SCALE = 1")
    (tmp_path / "mine.py").write_text(source or "")
    (tmp_path / name).write_text(old)
    # As in a notebook that has imported the module, and left its bytecode behind.
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    notebooks = __import__("helper")
    try:
        first = UserFunction(function=f"{tmp_path}/mine.py:f")
        assert first() == 1
        edit_in_place(tmp_path / name, new)
        second = UserFunction(function=f"{tmp_path}/mine.py:f")
        assert second() == 2 and second.describe() != first.describe()
    finally:
        assert sys.modules.pop("helper") is notebooks


def test_a_worker_refuses_code_that_was_edited_during_the_run(project, rerun, monkeypatch):
    def edit_first(run, train=stages.train_summaries):
        (project / "helper.py").write_text("SCALE = 3")
        return train(run)

    (project / "helper.py").write_text("SCALE = 2")
    monkeypatch.setattr(stages, "train_summaries", edit_first)
    monkeypatch.setattr(
        "eorml.pipeline.run.rehearse",
        lambda _: sys.modules[UserFunction.__module__]._LOADED.clear(),
    )
    with pytest.raises(eo.EormlError, match="edited during the run"):
        rerun()


@pytest.mark.parametrize("name", ["cone", "own"])
def test_runs_of_the_first_release_open_resume_and_grow(name, blank_reports, tmp_path, capsys):
    home = shutil.copytree(ROOT / "tests/stored/runs-0.1" / name, tmp_path / name)
    run, recipe = home / "run", eo.Recipe.load(home / "recipe.toml")
    stored, size = json.loads((run / "results.json").read_text()), recipe.campaign.size
    assert status(run)[-1] == f"results: {run / 'report.html'}"
    assert (
        len(eo.Campaign.open(run)) == eo.Posterior.load(run / "posterior.h5").history["simulations"]
    )

    # The mock, observed as it was then, still gives the summary and the posterior of then.
    mock = eo.Campaign.open(next(run.glob("skies/mock-*")))
    found = eo.infer(run, recipe.model.observe(mock[0], seed=int(mock.noise_seeds[0])))
    summary = eo.Campaign.open(next(run.glob("summaries/*/mock-*"))).summaries[0]
    np.testing.assert_allclose(found["data"]["summary"], summary, rtol=1e-4)
    assert found["calibration"] == stored["calibration"]

    skies = eo.Campaign.open(run).parameters
    assert eo.run(recipe, run, workers=1)["parameters"].keys() == stored["parameters"].keys()
    said = capsys.readouterr().err
    assert not re.search("Simulating (training|calibration|mock): ", said)
    assert "Summarising training" in said
    assert ("being made again" in said) == (name == "cone")
    assert json.loads(next(run.glob("earlier/*/results.json")).read_text()) == stored
    eo.run(recipe, run, overrides=[f"campaign.size={size + 4}"], until="simulate", workers=1)
    assert "Simulating training" in capsys.readouterr().err
    assert eo.Campaign.open(run).parameters[:size].equal(skies)


def test_an_old_posterior_is_not_used_with_summaries_that_were_made_again(
    tmp_path, blank_reports, monkeypatch
):
    home = shutil.copytree(ROOT / "tests/stored/runs-0.1/cone", tmp_path / "cone")
    recipe = eo.Recipe.load(home / "recipe.toml")
    observed = recipe.model.observe(eo.Campaign.open(home / "run")[0], seed=1)
    (table := tmp_path / "power.csv").write_text(as_csv(recipe.summaries["summary"](observed)))
    shutil.rmtree(home / "run/skies/calibration")
    of_cube, of_table = (eo.infer(home / "run", data)["data"] for data in (observed, table))
    assert of_table["summary"] == pytest.approx(of_cube["summary"], rel=1e-4)

    monkeypatch.setattr(stages, "train_posterior", interrupt)
    with pytest.raises(KeyboardInterrupt):
        eo.run(recipe, home / "run", workers=1)
    with pytest.raises(eo.InputError, match="have since been made again"):
        eo.infer(home / "run", observed)
