"""Stored results are reused only while everything that made them is unchanged."""

import functools
import importlib
import shutil
import sys

import numpy as np
import pytest
import torch
from support import ROOT, assert_same_campaign

import eorml as eo
from eorml.plumbing import dependencies, identity

SKY = eo.GaussianSky(cells=4, box_mpc=16)
PRIOR = eo.Prior(slope=(0, 2))
STORED = ROOT / "tests/stored/format-1"


def run(folder, summary, model=SKY, **settings):
    settings = {"size": 4, "seed": 0, "workers": 1, "progress": False} | settings
    return eo.simulate(folder, model, PRIOR, summary=summary, **settings)


NOTEBOOKS = {
    "global": "A = {}\ndef summary(cube): return [A]",
    "nested global": "A = {}\ndef summary(cube): return [A for _ in range(1)]",
    "helper": "def helper(): return {}\ndef summary(cube): return [helper()]",
    "helper's global": "A = {}\ndef helper(): return A\nsummary = lambda cube: [helper()]",
    "recursion": "def f(n): return f(n - 1) if n else {}\nsummary = lambda cube: [f(2)]",
    "private": "class S:\n def __init__(s): s._a = {}\n def __call__(s, cube): return [s._a]\n"
    "summary = S()",
    "method": "class S:\n def a(s): return {}\n def __call__(s, cube): return [s.a()]\n"
    "summary = S()",
    "class attribute": "class B: a = {}\nclass S(B):\n def f(s, cube): return [s.a]\n"
    "summary = S().f",
    "property": "class S:\n a = property(lambda s: {})\n def __call__(s, c): return [s.a]\n"
    "summary = S()",
    "slots": "class S:\n __slots__ = ['a']\n def __call__(s, c): return [s.a]\n"
    "summary = S()\nsummary.a = {}",
    "deep": "A = [[[[[[[[[{}]]]]]]]]]\nimport numpy\nsummary = lambda cube, a=A: numpy.ravel(a)",
    "tensor": "import torch\nA = torch.tensor([{}.0])\nsummary = lambda cube: A",
    "spline": "from scipy.interpolate import interp1d\nF = interp1d([0, 2], [0, 2 * {}])\n"
    "summary = lambda cube: [F(1.0)]",
    "partial": "import functools\nA = {}\nsummary = functools.partial(lambda c, b: [A * b], b=1)",
    "data file": "import numpy\nopen('a.txt', 'w').write('{}')\n"
    "summary = lambda cube: numpy.loadtxt('a.txt', ndmin=1)",
}


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_an_edit_to_anything_that_a_summary_uses_is_noticed(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def summary_with(value):
        exec(NOTEBOOKS[name].format(value), scope := {"__name__": "notebook"})
        return scope["summary"]

    assert run("run", summary_with(1)).summaries.unique().tolist() == [1]
    assert len(run("run", summary_with(1), size=6)) == 6
    with pytest.raises(eo.InputError, match="other settings"):
        run("run", summary_with(100), size=8)
    assert run("other", summary_with(100)).summaries.unique().tolist() == [100]


@pytest.mark.parametrize("local", [False, True])
def test_workers_see_a_users_module_as_it_now_is(pool, local, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    source, name = tmp_path / f"helpers_{local}.py", f"helpers_{local}"
    source.write_text("SCALE = 1\ndef scale(): return SCALE")
    code = f"def summary(cube):\n import {name}\n return [{name}.scale()]"
    exec(code if local else f"import {name}\nsummary = lambda c: [{name}.scale()]", scope := {})
    assert run(tmp_path / "a", scope["summary"], workers=pool).summaries.unique().tolist() == [1]
    if local:
        source.write_text("SCALE = 100\ndef scale(): return SCALE")
        importlib.invalidate_caches()
    else:
        sys.modules[name].SCALE = 100
    with pytest.raises(eo.InputError, match=name):
        run(tmp_path / "a", scope["summary"], workers=pool)
    assert run(tmp_path / "b", scope["summary"], workers=pool).summaries.unique().tolist() == [100]


@pytest.mark.parametrize(
    "logging",
    [
        "with open('calls.txt', 'a') as file: file.write(str(w))",
        "LOG.write_text(LOG.read_text() + '.')",
        "path = HERE / 'calls.txt'\n path.open('a').write('.')",
        "record(LOG)",
        "numpy.savetxt('calls.txt', w * len(LOG.read_text()))",
    ],
)
def test_a_file_that_the_code_reads_is_an_input_and_one_that_it_writes_is_not(
    logging, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    source = tmp_path / "code.py"
    source.write_text(
        "import numpy, pathlib\nHERE = pathlib.Path()\nLOG = HERE / 'calls.txt'\n"
        "def record(where):\n open(where, 'a').write('.')\n"
        f"def summary(cube):\n w = numpy.loadtxt(HERE / 'w.txt', ndmin=1)\n {logging}\n return w"
    )
    exec(source.read_text(), scope := {})

    def identities():
        return identity.describe(scope["summary"]), dependencies.files_used(source)

    for name in ("calls.txt", "w.txt"):
        (tmp_path / name).write_text("1")
    before = identities()
    scope["summary"](None)
    assert identities() == before and (tmp_path / "calls.txt").read_text() != "1"
    (tmp_path / "w.txt").write_text("2")
    assert all(now != then for now, then in zip(identities(), before, strict=True))


def test_what_a_cache_holds_is_no_edit_but_what_fills_it_is():
    def described(value, used):
        class Cached:
            @functools.cached_property
            def _weights(self):
                return helper()

            def __call__(self, cube):
                return self._weights

        helper, summary = functools.cache(lambda: value), Cached()
        if used:
            summary(None)
        return identity.describe(summary)

    assert described(1, used=False) == described(1, used=True) != described(2, used=False)


def test_comments_and_unused_globals_are_not_edits():
    exec("A = 1\ndef summary(cube): return [A]", first := {})
    exec("B = 2\n\nA = 1\ndef summary(cube):\n # Why.\n return [A]", second := {})
    assert identity.describe(first["summary"]) == identity.describe(second["summary"])


def test_a_mended_summary_is_made_again_from_the_stored_skies(tmp_path, monkeypatch, capsys):
    skies = run(tmp_path / "skies", None)
    old = run(tmp_path / "run", eo.Moments(), skies=skies).summaries
    measure = eo.Moments._measure
    monkeypatch.setattr(eo.Moments, "version", eo.Moments.version + 1)
    monkeypatch.setattr(eo.Moments, "_measure", lambda *a: (2 * measure(*a)[0], measure(*a)[1]))
    monkeypatch.setattr(eo.GaussianSky, "batch", None)
    assert torch.equal(run(tmp_path / "run", eo.Moments(), skies=skies).summaries, 2 * old)
    assert "being made again" in capsys.readouterr().err
    (earlier,) = tmp_path.glob("run/earlier-*")
    assert torch.equal(eo.Campaign.open(earlier).summaries, old)


CONE = eo.Simulator(engine="torch", cells=8, box_mpc=48, redshift_range=(7.5, 7.9), device="cpu")
CONE_PRIOR = eo.Prior(log10_f_esc10=(-1.5, -0.8))
POWER = eo.PowerSpectrum1D(k_edges=[0.3, 0.6])


def released(name, tmp_path, summary, wedge=None, size=4):
    """Extend a campaign that the first release made with these settings."""
    if not (folder := tmp_path / name).exists():
        shutil.copytree(STORED / name, folder)
    model = eo.ForwardModel(CONE, eo.Telescope("ska-aa4", hours=1e5), wedge or eo.Wedge())
    settings = {"size": size, "per_seed": 2, "seed": 1, "workers": 1, "progress": False}
    return eo.simulate(folder, model, CONE_PRIOR, summary=summary, **settings)


def test_released_spectra_of_light_cones_are_never_mixed_with_corrected_ones(tmp_path, capsys):
    old = eo.Campaign.open(STORED / "cone-power")
    same = released("cone-power", tmp_path, POWER, eo.Wedge(correct_edge=False), size=6)
    assert torch.equal(same.summaries[:4], old.summaries) and not capsys.readouterr().err
    torch.testing.assert_close(
        POWER(
            eo.ForwardModel(CONE, eo.Telescope("ska-aa4", hours=1e5), eo.Wedge(correct_edge=False))(
                CONE_PRIOR.named(old.parameters[3]),
                seed=old.seeds[3],
                noise_seed=old.noise_seeds[3],
            )
        ).values,
        old.summaries[3],
        rtol=1e-3,
        atol=0,
    )
    shutil.rmtree(same.folder)
    new = released("cone-power", tmp_path, POWER)
    assert "being made again" in capsys.readouterr().err
    assert (new.summaries > 1.01 * old.summaries).all()
    assert_same_campaign(eo.Campaign.open(next(new.folder.glob("earlier-*"))), old)


def test_released_summaries_that_no_mend_changed_are_kept(tmp_path):
    before = {path.name for path in (STORED / "cone-moments").iterdir()}
    kept = released("cone-moments", tmp_path, eo.Moments())
    assert before <= {path.name for path in kept.folder.iterdir()}


def test_rows_that_a_released_summary_dropped_are_made_again(tmp_path):
    old = eo.Campaign.open(STORED / "cone-dropped")
    assert [failure.cause for failure in old.failures] == ["KeyError: 'a bug'"] * 2
    exec(DROPPING, scope := {"LIMIT": np.inf, "SCALE": 100})
    if identity.describe(scope["summary"])["code"] != old.settings["summary"]["code"]:
        pytest.skip("the stored digest is of another Python's bytecode")
    wedge = eo.Wedge(correct_edge=False)
    with pytest.raises(eo.InputError, match="no longer give"):
        released("cone-dropped", tmp_path, scope["summary"], wedge)
    scope["SCALE"] = 1
    mended = released("cone-dropped", tmp_path, scope["summary"], wedge)
    assert len(mended) == 4
    torch.testing.assert_close(mended.summaries[old.indices], old.summaries, rtol=1e-3, atol=0)
    scope["LIMIT"] = 1e9
    with pytest.raises(eo.InputError, match=r"uses\.LIMIT"):
        released("cone-dropped", tmp_path, scope["summary"], wedge)


DROPPING = """
def summary(cube):
    if (spread := float(cube.brightness_mk.std())) > LIMIT:
        raise KeyError("a bug")
    return [SCALE * spread]
"""
