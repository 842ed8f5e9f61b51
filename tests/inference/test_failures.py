"""Simulations that failed, that went wild, or that were not drawn from the prior."""

import warnings

import numpy as np
import pytest
import torch
from scipy import stats

import eorml as eo
from eorml.inference.coordinates import Coordinates
from eorml.inference.derived import Derived
from eorml.inference.settings import Training
from eorml.inference.success import fit_success
from eorml.plumbing import seeds
from eorml.training.scaling import Scaling

PRIOR = eo.Prior(a=(0, 1), b=(0, 1))
EDGE = 0.55


def ridge(count, seed):
    """The data measure a + b, so each posterior is a ridge that runs on into a > EDGE."""
    theta = PRIOR.sample(count, seed=seed)
    noise = np.random.default_rng(seed).standard_normal((count, 1))
    return theta, theta.sum(1, keepdim=True) + 0.05 * torch.from_numpy(noise)


@pytest.mark.parametrize(
    ("settings", "told"),
    [
        ({"method": "nre"}, False),
        ({"method": "gaussian"}, True),
        ({"method": "npe", "estimator": "mixture"}, True),
    ],
)
def test_every_method_keeps_out_of_the_region_that_fails(settings, told, tmp_path):
    theta, x = ridge(1600, 0)
    good = theta[:, 0] < EDGE
    settings = settings | {"failed": theta[~good] if told else None, "hidden_features": 32}
    with warnings.catch_warnings(record=True, action="always") as said:
        fitted = eo.fit_posterior(PRIOR, theta[good], x[good], seed=0, max_epochs=80, **settings)
    assert any("taken to have failed" in str(one.message) for one in said) != told
    fitted.save(tmp_path / "posterior.h5")
    posterior = eo.Posterior.load(tmp_path / "posterior.h5")

    a = posterior.sample([1.0], 2000, seed=0)[:, 0]
    assert (a > EDGE + 0.02).double().mean() < 0.005
    assert a.median() == pytest.approx(0.285, abs=0.04)
    grid = torch.cartesian_prod(*[(torch.arange(100) + 0.5) / 100] * 2)
    for density in (posterior.log_prob(grid, [1.0]).exp(), posterior.log_prior(grid).exp()):
        assert density.mean() == pytest.approx(1, abs=0.08)
        assert density[grid[:, 0] > EDGE + 0.02].mean() < 0.01

    theta, x = ridge(300, 1)
    good = theta[:, 0] < EDGE
    scores = eo.assess(posterior, theta[good], x[good], seed=0, samples=50)
    # Leaving the failed region out is no information from the data.
    likelihood = stats.norm(x[good], 0.05)
    evidence = likelihood.pdf(grid[grid[:, 0] < EDGE].sum(1)).mean(1)
    exact = np.log(likelihood.pdf(theta[good].sum(1, keepdim=True))[:, 0] / evidence).mean()
    assert scores.log_posterior.value == pytest.approx(exact, abs=0.15)
    assert scores.calibration.passed


def test_a_chance_of_failure_that_rises_gradually_is_learned(rng):
    theta = PRIOR.sample(4000, seed=0)
    good = torch.from_numpy(rng.random(4000)) > 0.9 * theta[:, 0]
    coordinates, at = Coordinates(PRIOR), torch.tensor([[0.1, 0.5], [0.5, 0.5], [0.85, 0.5]])
    with seeds.seeded(0):
        chance = fit_success(coordinates, theta[good], theta[~good])(coordinates.of(at)).exp()
    np.testing.assert_allclose(chance.detach(), 1 - 0.9 * at[:, 0], atol=0.07)


def test_random_failures_grids_and_repeats_leave_the_prior_alone():
    theta, coordinates = PRIOR.sample(1000, seed=0), Coordinates(PRIOR)
    grid = torch.cartesian_prod(*[torch.linspace(0, 1, 30).double()] * 2)
    with seeds.seeded(0):
        assert fit_success(coordinates, theta[:550], theta[550:]) is None
        assert fit_success(coordinates, grid, theta[:0]) is None
        assert fit_success(coordinates, theta[:100].repeat(30, 1), theta[:0]) is None


def test_draws_from_another_prior_are_refused():
    theta, x = ridge(600, 0)
    stated = eo.Prior(a={"log_uniform": (1, 100)}, b=(0, 1))
    with pytest.raises(eo.InputError, match=r"a runs from .* give the prior that theta was drawn"):
        eo.fit_posterior(stated, theta * torch.tensor([99, 1]) + torch.tensor([1, 0]), x, seed=0)
    with pytest.raises(eo.InputError, match="b has one value in every simulation"):
        eo.fit_posterior(PRIOR, theta * torch.tensor([1, 0]), x, seed=0)


def spectra(count, seed):
    theta = PRIOR.sample(count, seed=seed)
    noise = torch.from_numpy(np.random.default_rng(seed).standard_normal((count, 6)))
    exponents = 2 * theta[:, :1] + (2 * theta[:, 1:] - 1) * torch.linspace(-1, 1, 6)
    return theta, 10**exponents * (0.1 * noise).exp()


def spoilt(x, factor):
    x = x.clone()
    x[[5, 50, 150], 2] *= factor
    return x


@pytest.mark.parametrize("factor", [10, 1e2, 1e10, -1e30])
def test_wild_simulations_do_not_blind_the_alarm(factor):
    theta, x = spectra(1500, 0)
    with pytest.warns(match="3 of 1500 simulations lie far outside"):
        posterior = eo.fit_posterior(
            PRIOR, theta, spoilt(x, factor), seed=0, method="nre", max_epochs=1
        )
    assert posterior.history["wild"] == [5, 50, 150]
    new = spectra(300, 1)[1]
    assert posterior.familiarity(new).unfamiliar.sum() <= 1
    assert posterior.familiarity(new * torch.tensor([1, 1, 3, 1, 1, 1])).unfamiliar.all()


@pytest.mark.filterwarnings("ignore:3 of .* simulations lie far outside")
def test_wild_simulations_do_not_distort_a_likelihood_or_its_scores():
    (theta, x), (truth, data) = spectra(1500, 0), spectra(200, 1)
    settings = {"seed": 0, "method": "gaussian", "max_epochs": 60}
    clean, wild = (eo.fit_posterior(PRIOR, theta, one, **settings) for one in (x, spoilt(x, 100)))
    expected = eo.assess(clean, truth, data, seed=0, samples=30)
    found = eo.assess(wild, truth, spoilt(data, 1e10), seed=0, samples=30)
    assert (expected.left_out, found.left_out) == ((), (5, 50, 150))
    assert found.log_posterior.value == pytest.approx(expected.log_posterior.value, abs=0.15)


@pytest.mark.parametrize("map_shape", [None, (1, 2, 3)])
def test_wild_simulations_do_not_move_the_scaling(map_shape):
    x = spectra(1500, 0)[1]
    clean, wild = (Scaling.fit(one, map_shape)(x) for one in (x, spoilt(x, -1e12)))
    torch.testing.assert_close(wild, clean, atol=0.03, rtol=0.03)


def test_a_wild_derived_value_stretches_only_its_own_rank():
    values = PRIOR.sample(1500, seed=0)[:, :1]
    values[:3] = 1e10
    network = Derived(1, 1, 1, Training())
    network.targets(values)
    assert (network.quantiles > 1).double().mean() < 0.006


def test_heavy_tails_and_rare_regimes_are_not_taken_for_wild(rng):
    theta, x = spectra(2000, 0)
    x[:, 0] = theta[:, 0] + 0.05 * torch.from_numpy(rng.standard_t(3, 2000))
    x[theta.sum(1) > 1.8, 1:] = 0  # As when the sky has ionised.
    with warnings.catch_warnings(action="ignore"):
        posterior = eo.fit_posterior(PRIOR, theta, x, seed=0, method="nre", max_epochs=1)
    wild = posterior.history["wild"]
    assert len(wild) <= 5
    assert x[wild, 1].all()
    assert not posterior.familiarity([0.95, 0, 0, 0, 0, 0]).unfamiliar


def test_the_alarm_sees_a_shift_of_a_few_times_the_noise():
    posterior = eo.fit_posterior(PRIOR, *spectra(1000, 0), seed=0, method="nre", max_epochs=1)
    x = spectra(1000, 1)[1]
    assert posterior.familiarity(x).unusual.double().mean() < 0.025
    bumped = x * torch.tensor([0, 0, 0.6, 0, 0, 0]).exp()  # Six times the noise.
    assert posterior.familiarity(bumped).unusual.double().mean() > 0.85
    assert "typical of the simulations" in posterior.familiarity(x[0]).verdict
