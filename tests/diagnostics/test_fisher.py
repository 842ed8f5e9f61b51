import json

import numpy as np
import pytest
import torch
from support import BIN, command, gaussian_information

import eorml as eo
from eorml import fourier
from eorml.diagnostics.fisher import estimate
from eorml.diagnostics.ranking import caveats, verdict

STEPS = np.array([0.1, 0.2])


def linear(rng, entries=6, skies=300, pairs=100, independent=0.0):
    """A linear model's simulations, and its exact Fisher matrix."""
    fixed = np.random.default_rng(1)
    slopes, mixing = (
        fixed.normal(0, 2, (2, entries)),
        np.eye(entries) + fixed.random((entries,) * 2) / 4,
    )
    shared = rng.standard_normal((pairs, entries))
    plus, minus = (
        sign * (STEPS[:, None] * slopes)[:, None]
        + (shared + independent * rng.standard_normal((2, pairs, entries))) @ mixing
        for sign in (1, -1)
    )
    exact = slopes @ np.linalg.inv(mixing.T @ mixing) @ slopes.T
    return (rng.standard_normal((skies, entries)) @ mixing, plus, minus, STEPS), exact


@pytest.mark.parametrize("independent", [0.0, 1.0])
def test_it_is_unbiased_and_its_error_bar_is_its_scatter(rng, independent):
    trials = [linear(rng, 30, 80, 100, independent) for _ in range(200)]
    found, exact = [eo.fisher(*data) for data, _ in trials], trials[0][1]
    mean = np.mean([one.matrix.numpy() for one in found], 0)
    np.testing.assert_allclose(mean.diagonal(), exact.diagonal(), rtol=0.05)
    assert np.mean([one.log_det_error for one in found]) == pytest.approx(
        np.std([one.log_det for one in found]), rel=0.2
    )
    assert eo.fisher(*trials[0][0], debias=False).log_det > found[0].log_det + 0.9


def test_noise_columns_and_linear_maps_change_nothing(rng):
    (*arrays, steps), exact = linear(rng, skies=1000, pairs=400)
    plain = eo.fisher(*arrays, steps)
    np.testing.assert_allclose(plain.errors, np.linalg.inv(exact).diagonal() ** 0.5, rtol=0.08)
    padded = [np.concatenate([a, rng.standard_normal((*a.shape[:-1], 100))], -1) for a in arrays]
    noisy = eo.fisher(*padded, steps)
    assert abs(noisy.log_det - plain.log_det) < noisy.log_det_error < 0.5
    assert eo.fisher(*padded, steps, debias=False).log_det > plain.log_det + 2 * noisy.log_det_error
    # Seven columns of rank six, in units that span 24 decades.
    mapping = rng.standard_normal((6, 7)) * np.geomspace(1e-12, 1e12, 7)
    mapped = eo.fisher(*(a @ mapping for a in arrays), steps)
    assert mapped.log_det == pytest.approx(plain.log_det, abs=1e-6)
    assert list(plain.by_simulations) == [(130, 50), (254, 100), (503, 200), (1000, 400)]


def test_noise_alone_gains_almost_nothing_over_the_prior(rng):
    def gain():
        arrays = (rng.standard_normal(shape) for shape in ((100, 20), (2, 30, 20), (2, 30, 20)))
        return (
            estimate(eo.Differences(*arrays, STEPS)).with_prior(torch.ones(2).double())[0].logdet()
        )

    assert np.mean([gain() > 1e-9 for _ in range(100)]) < 0.1


def test_a_poorly_known_covariance_widens_a_gain_and_does_not_erase_it(rng):
    trials = [linear(rng, entries=30, skies=42, pairs=10) for _ in range(100)]
    found = [
        estimate(eo.Differences(*data)).with_prior(torch.ones(2).double()) for data, _ in trials
    ]
    exact = np.linalg.slogdet(trials[0][1] + np.eye(2))[1]
    assert (
        np.mean([abs(total.logdet() - exact) < 2.5 * terms.norm() for total, terms in found]) > 0.9
    )
    assert min(total.logdet() for total, _ in found) > exact - 2.5


def test_errors_say_whether_simulations_or_information_are_lacking(rng):
    (fiducial, plus, minus, steps), _ = linear(rng)
    with pytest.raises(eo.InputError, match="rows of fiducial differ in length"):
        eo.fisher([[1, 2], [3]], plus, minus, steps)
    with pytest.raises(eo.InputError, match="8 fiducial simulations are too few for 6 entries"):
        eo.fisher(fiducial[:8], plus, minus, steps)
    with pytest.raises(
        eo.InputError, match=r"do not constrain the direction (a -2 × b|-0.5 × a \+1 × b)"
    ):
        eo.fisher(fiducial, plus[[0, 0]], minus[[0, 0]], steps, names="ab")
    with pytest.raises(eo.InputError, match="do not constrain the direction b;"):
        eo.fisher(fiducial, plus, np.stack([minus[0], plus[1]]), steps, names="ab")
    with pytest.raises(eo.InputError, match="5 pairs of simulations are too few to tell"):
        eo.fisher(*linear(rng, pairs=5, independent=30)[0])
    with pytest.raises(eo.InputError, match="parameters, pairs, entries"):
        eo.fisher(fiducial, plus.swapaxes(0, 1), minus.swapaxes(0, 1), steps)


def test_a_forecast_matches_the_analytic_information_of_a_gaussian_field(pool, tmp_path):
    sky = eo.GaussianSky(cells=6, box_mpc=48, pivot_k=0.45)
    power = eo.PowerSpectrum1D(
        k_edges=fourier.magnitude(sky.geometry()).round(decimals=6).unique() + 1e-4
    )
    at, steps = {"log10_amplitude": 1.0, "slope": 1.0}, {"log10_amplitude": 0.02, "slope": 0.1}
    found = eo.forecast(
        tmp_path,
        sky,
        power,
        at=at,
        steps=steps,
        skies=4000,
        pairs=150,
        seed=0,
        step_scales=[20],
        workers=pool,
    )
    exact = gaussian_information(sky)
    np.testing.assert_allclose(found.matrix.diagonal(), exact.diagonal(), rtol=0.05)
    assert found.by_step[20][0] - found.by_step[1][0] > 3 * found.log_det_error
    eo.plot_ellipses({"power": found}, at).savefig(tmp_path / "ellipses.png")


def test_a_distribution_counts_points_without_information(pool, tmp_path):
    def sky(parameters, seed):
        """Noise that vanishes for a < 0, and sometimes fails for a > 0.3."""
        if parameters["a"] > 0.3 and seed % 10 == 0:
            raise RuntimeError("too bright")
        white = np.random.default_rng(seed).standard_normal((4, 4, 4))
        return eo.Cube(white * np.exp(parameters["a"]) * (parameters["a"] > 0), 2.0, 8.0)

    summaries = {
        "all": lambda cube: cube.brightness_mk.square().mean(),
        "half": lambda cube: cube.brightness_mk[:2].square().mean(),
    }
    found = eo.fisher_distribution(
        tmp_path,
        sky,
        summaries,
        eo.Prior(a=(-1, 1)),
        points=12,
        steps={"a": 0.001},
        skies=200,
        pairs=30,
        seed=1,
        workers=pool,
    )
    stencil, ranked = found.stencil, found.ranked([["all", "half"]])
    dark = stencil.points[:, 0] < 0
    assert ranked["all"].unconstrained == dark.sum() > 0
    assert ranked["all"].gain[dark].abs().max() < 1e-9
    np.testing.assert_allclose(ranked["all"].log_det[~dark].exp(), 2 * 64, rtol=0.3)
    assert (ranked["half"].gain < ranked["all"].gain)[~dark].all()
    assert len(stencil.fiducial.seeds.unique()) == 200
    assert not torch.isin(stencil.derivative.seeds, stencil.fiducial.seeds).any()
    assert stencil.fiducial.failures
    survey = found.of("all", fields=25)
    np.testing.assert_allclose((survey.log_det - ranked["all"].log_det)[~dark], np.log(25), 1e-5)


def test_leads_have_honest_errors_and_known_parameters_drop_out(pool, tmp_path):
    def sky(parameters, seed):
        white = np.random.default_rng(seed).standard_normal((4, 4, 4))
        means = np.array([parameters["a"] + parameters["b"], parameters["b"]]).repeat(2)
        return eo.Cube(white + means, 2.0, 8.0)

    summaries = {
        name: lambda cube, rows=rows: cube.brightness_mk[rows].mean((0, 1))
        for name, rows in {"all": slice(4), "half": slice(2), "other half": slice(2, 4)}.items()
    }
    prior, sizes = eo.Prior(a=(-50, 50), b=(-50, 50)), {"points": 3, "skies": 400, "pairs": 5}
    sizes["steps"] = {"a": 4.8, "b": 4.8}
    found = eo.fisher_distribution(tmp_path, sky, summaries, prior, seed=0, workers=pool, **sizes)
    ranked = found.ranked()
    (lead, error), ratio = (
        f(ranked["half"]) for f in (ranked["all"].lead_over, ranked["all"].variance_ratio)
    )
    assert abs(lead - np.log(2)) < 3 * error < 0.3 and abs(ratio[0] - 2) < 3 * ratio[1] < 0.6
    np.testing.assert_allclose(ranked["all"].step_sigmas, 4.8 * 8, rtol=0.1)
    warnings = caveats(ranked, summaries)
    assert "smaller fisher.steps" in warnings and "lower bound" not in warnings
    assert verdict(ranked).startswith("'all' wins")
    assert "tied" in verdict({name: one for name, one in ranked.items() if name != "all"})
    np.testing.assert_allclose(ranked["all"].variances[:, 0], 2 / 32, rtol=0.2)
    np.testing.assert_allclose(found.of("all", fixed=["b"]).variances, 1 / 32, rtol=0.2)
    with pytest.raises(eo.InputError, match="every parameter is fixed"):
        found.of(fixed=["a", "b"])


def test_the_command_ranks_summaries_under_mpi(tmp_path):
    (tmp_path / "recipe.toml").write_text(
        """
        prior = { log10_amplitude = [0, 2] }
        sky = { kind = "gaussian", cells = 6, box_mpc = 48 }
        campaign = { size = 10 }
        summary.low = { kind = "power-1d", k_edges = [0.1, 0.2] }
        summary.high = { kind = "power-1d", k_edges = [0.2, 0.7] }
        fisher = { points = 3, skies = 60, pairs = 8, combinations = [["low", "high"]] }
        """
    )
    done = command(
        "forecast", "recipe.toml", "--out", "out", launcher=[BIN / "mpiexec", "-n", 2], cwd=tmp_path
    )
    assert done.returncode == 0, done.stderr
    assert list(json.loads((tmp_path / "out/fisher.json").read_text())["ranking"])[-1] == "low"
    assert "fisher fiducial: 180 of 180" in command("status", "out", cwd=tmp_path).stdout
