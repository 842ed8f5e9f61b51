"""Fisher distributions: their steps, their noise, and what is said of them."""

import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT
from torch import distributions

import eorml as eo
from eorml.campaign.steps import lay_out, scales_of, steps_for
from eorml.diagnostics.ranking import ranking_results
from eorml.protocols import Measurement, Sky, Summary

FORMS = {
    "uniform": (0.0, 2.0),
    "log-uniform": {"log_uniform": [0.01, 100]},
    "normal": {"normal": [10, 1]},
    "log-normal": distributions.LogNormal(0.0, 2.0),
    "gamma": distributions.Gamma(3.0, 1.0),
    "beta": distributions.Beta(0.7, 0.7),
    "half-Cauchy": distributions.HalfCauchy(1.0),
    "custom": distributions.TransformedDistribution(
        distributions.Uniform(-4.0, 4.0), distributions.ExpTransform()
    ),
}


class White(Sky):
    """512 voxels of variance a, or 10 ** log10_a, so that F = 256 for ln a."""

    can_crash = False

    def __call__(self, parameters, *, seed):
        return self.batch({name: np.array([value]) for name, value in parameters.items()}, [seed])[
            0
        ]

    def batches(self, names):
        return True

    def batch(self, parameters, seeds):
        variance = parameters["a"] if "a" in parameters else 10 ** parameters["log10_a"]
        white = np.stack([np.random.default_rng(seed).standard_normal(512) for seed in seeds])
        return eo.Cube((np.sqrt(variance)[:, None] * white).reshape(-1, 8, 8, 8), 2.0, 8.0)


class Variance(Summary):
    """Of some of the voxels."""

    def __init__(self, start=0, stop=512):
        self.start, self.stop = start, stop

    def __call__(self, cube):
        values = cube.brightness_mk.flatten(-3)[..., self.start : self.stop].square()
        return Measurement(values.mean(-1, keepdim=True), {}, self)


class Junk(Summary):
    """Thirty numbers that hold nothing, and change chaotically with θ."""

    def __call__(self, cube):
        return Measurement((1e6 * cube.brightness_mk.flatten(-3)[..., -30:]).sin(), {}, self)


def distribution(folder, prior, summaries=None, **sizes):
    sizes = {"points": 8, "skies": 300, "pairs": 10, "seed": 0} | sizes
    return eo.fisher_distribution(
        folder, White(), summaries or Variance(), prior, workers=1, progress=False, **sizes
    )


@pytest.mark.parametrize("form", FORMS)
def test_errors_are_exact_for_every_form_of_prior(form, tmp_path):
    prior = eo.Prior(a=FORMS[form])
    found = distribution(tmp_path, prior)
    a, information = found.stencil.points[:, 0], found.of()
    assert prior.contains(found.stencil.derivative.parameters).all()
    # One bank of seeds serves all points, so they share their error.
    ratios = (-information.log_det / 2).exp() / (a / 16)
    assert abs(ratios.mean() - 1) < 0.1 and ratios.max() / ratios.min() < 1.01
    assert information.step_sigmas.max() < 1.5
    assert bool(found.logarithmic) == (
        form in ("log-uniform", "log-normal", "half-Cauchy", "custom")
    )


def test_a_log_uniform_prior_is_a_uniform_one_on_the_logarithm(tmp_path):
    logarithmic = distribution(tmp_path / "a", eo.Prior(a=FORMS["log-uniform"]))
    ours, uniform = logarithmic.of(), distribution(tmp_path / "b", eo.Prior(log10_a=(-2, 2))).of()
    torch.testing.assert_close(ours.gain, uniform.gain)
    np.testing.assert_allclose(ours.median_gain, uniform.median_gain)
    torch.testing.assert_close(ours.errors_dex["a"], uniform.variances[:, 0].sqrt())
    per_dex = logarithmic.stencil.points * np.log(10)
    torch.testing.assert_close(ours.variances, uniform.variances * per_dex**2)
    exact = np.log1p(256 * np.log(10) ** 2 * 4**2 / 12) / 2
    assert abs(ours.median_gain[0] - exact) < 2.5 * ours.median_gain[1] < 0.15


@given(st.floats(0, 1) | st.floats(0, 0.01), st.booleans(), st.none() | st.floats(1e-4, 300))
def test_steps_stay_inside_and_give_the_derivative(share, logarithmic, step):
    prior = eo.Prior(a={"log_uniform" if logarithmic else "uniform": [1, 100]})
    a = 100**share if logarithmic else 100 - 99 * share
    layout = lay_out({"a": a}, {"a": step} if step else {}, prior)
    assert 1 < layout.minus < layout.plus < 100
    assert float((layout.plus - layout.minus) / (2 * layout.steps)) == pytest.approx(1, abs=0.05)
    assert step or abs((layout.plus + layout.minus) / 2 - a) < 0.04 * (a if logarithmic else 20)


def test_the_usual_steps_and_bad_ones():
    prior = eo.Prior(a=(0, 1), b={"normal": (3, 6)}, c=distributions.Cauchy(0.0, 1.0))
    assert steps_for(prior, {"a": 0.01}) == pytest.approx({"a": 0.01, "b": 1, "c": 0.3}, rel=0.04)
    assert not scales_of(prior)["c"].logarithmic
    with pytest.raises(eo.InputError, match="unknown parameter 'd'"):
        steps_for(prior, {"d": 1})
    with pytest.raises(eo.InputError, match="a lies outside its prior"):
        steps_for(prior, {}, {"a": 2, "b": 0, "c": 0})
    with pytest.raises(eo.InputError, match="points must be from 1 to 10,000"):
        distribution("unused", prior, points=10**7)


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_adding_a_summary_never_lowers_the_information(seed, tmp_path):
    summaries = {"first": Variance(0, 16), "second": Variance(16, 32), "junk": Junk()}
    summaries["hidden junk"] = eo.Concatenate(summaries["first"], Junk())
    sizes = {"points": 4, "skies": 60, "pairs": 20, "max_pairs": 20, "seed": seed}
    found = distribution(tmp_path, eo.Prior(log10_a=(-0.6, 0.6)), summaries, **sizes)
    ranked = found.ranked([["first", "junk"], ["first", "second"], ["first", "junk", "second"]])
    for whole, part in (
        ("first + junk", "first"),
        ("hidden junk", "first"),
        ("first + second", "second"),
        ("first + junk + second", "first + second"),
    ):
        assert (ranked[whole].gain >= ranked[part].gain - 1e-9).all()
        assert (ranked[whole].variances <= ranked[part].variances + 1e-9).all()
    assert ranked["first"].median_gain[0] == pytest.approx(0.9, abs=0.35)
    assert ranked["first + junk"].median_gain[0] < ranked["first"].median_gain[0] + 0.3
    results = ranking_results(ranked, summaries)
    texts = {name: row["gain_text"] for name, row in results["ranking"].items()}
    assert "±" in texts["first + second"] and texts["first + junk"].startswith("at least")
    assert texts["junk"] == "not measured" and "only a lower bound" in results["verdict"]
    assert "wins" not in results["verdict"]


class Jittery(Variance):
    def __call__(self, cube):
        values = super().__call__(cube).values.log() + Junk()(cube).values[..., :1] / 8
        return Measurement(values, {}, self)


def test_pairs_are_added_until_the_noise_hides_little(tmp_path):
    prior, sizes = eo.Prior(log10_a=(-0.2, 0.2)), {"skies": 100, "pairs": 4, "points": 4}
    sizes["steps"] = {"log10_a": 0.008}
    assert distribution(tmp_path, prior, Jittery(), **sizes, max_pairs=4).of().is_lower_bound
    found = distribution(tmp_path, prior, Jittery(), **sizes, max_pairs=2048)
    assert 4 < found.stencil.pairs < 2048 and not found.of().is_lower_bound
    exact = np.log1p((0.4 * np.log(10)) ** 2 / 12 / (1 / 256 + 1 / 128)) / 2
    assert abs(found.of().median_gain[0] - exact) < 2.5 * found.of().median_gain[1]


def test_a_distribution_stored_by_the_first_release_is_reused(tmp_path):
    shutil.copytree(ROOT / "tests/stored/fisher-1", tmp_path, dirs_exist_ok=True)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.h5")}
    found = eo.fisher_distribution(
        tmp_path,
        eo.GaussianSky(cells=4, box_mpc=32),
        {"power": eo.PowerSpectrum1D(k_edges=[0.1, 0.3, 0.7])},
        eo.Prior(log10_amplitude=(0.5, 1.5), slope=(0, 2)),
        points=2,
        skies=30,
        pairs=12,
        seed=0,
        workers=1,
        progress=False,
    )
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.h5")} == before
    expected = json.loads((tmp_path / "expected.json").read_text())
    np.testing.assert_allclose(found.of().gain, expected["gain"])
    np.testing.assert_allclose(found.of().variances, expected["variances"])
