"""Each method against the exact posterior of a problem that meets its assumptions."""

from functools import cache

import numpy as np
import pytest
import torch
from torch.distributions import Categorical, LogNormal, MixtureSameFamily, MultivariateNormal

import eorml as eo
from eorml.plumbing import seeds

PRIOR = eo.Prior(a=(-1, 1), b={"log_uniform": (1, 10)})
COVARIANCE = 0.3**2 * (0.8 + 0.2 * torch.eye(3).double())


def centres(theta):
    a, b = theta[..., 0], theta[..., 1].log()
    return torch.stack([a + b, a - b, 2 * a + a**2 / 2], -1)


def fixed(theta):
    return MultivariateNormal(centres(theta), COVARIANCE)


def varying(theta):
    each = LogNormal(3 * centres(theta), 0.2 * theta[..., 1:])
    return torch.distributions.Independent(each, 1)


def lumpy(theta):
    offsets = torch.tensor([[0.0, 0, 0], [1.5, 1, 0]])
    both = MultivariateNormal(centres(theta)[..., None, :] + offsets, COVARIANCE)
    return MixtureSameFamily(Categorical(torch.tensor([0.7, 0.3]).expand(both.batch_shape)), both)


def simulate(model, count, seed, at=None):
    theta = PRIOR.sample(count, seed=seed) if at is None else torch.tensor([at] * count).double()
    with seeds.seeded(seed + 100):
        return theta, model(theta).sample()


@cache
def fitted(model, **settings):
    if settings["method"] == "classical":
        settings["fiducial"] = simulate(model, 2000, 2, at=[0.0, 3.0])[1]
    return eo.fit_posterior(PRIOR, *simulate(model, 5000, 0), seed=0, patience=8, **settings)


def exact_log_posterior(model, theta, x):
    middles = (torch.arange(100).double() + 0.5) / 100
    grid = torch.cartesian_prod(2 * middles - 1, 10**middles)
    evidence = model(grid).log_prob(x[:, None]).logsumexp(1) - np.log(len(grid))
    return model(theta).log_prob(x) + PRIOR.log_prob(theta) - evidence


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        (fixed, {"method": "classical"}),
        (fixed, {"method": "gaussian"}),
        (varying, {"method": "gaussian", "covariance": "diagonal"}),
        (lumpy, {"method": "gaussian-mixture"}),
        (lumpy, {"method": "flow-likelihood"}),
        (lumpy, {"method": "nre", "ensemble": 2}),
        (fixed, {"method": "npe", "estimator": "mixture", "ensemble": 2}),
    ],
    ids=lambda value: getattr(value, "__name__", None) or "-".join(map(str, value.values())),
)
def test_each_method_finds_the_exact_posterior(model, settings, tmp_path):
    posterior, (theta, x) = fitted(model, **settings), simulate(model, 300, 1)
    scores = eo.assess(posterior, theta, x, seed=0, samples=60)
    exact = exact_log_posterior(model, theta, x) - PRIOR.log_prob(theta)
    assert exact.mean() > 1.5
    assert abs((exact - scores.log_ratios).mean()) < 0.12
    assert scores.calibration.passed
    assert scores.information_gain.value == pytest.approx(exact.mean().item(), abs=0.3)
    if scores.log_likelihood:
        assert scores.log_likelihood.value == pytest.approx(
            model(theta).log_prob(x).mean().item(), abs=0.2
        )

    posterior.save(tmp_path / "posterior.h5")
    loaded = eo.Posterior.load(tmp_path / "posterior.h5")
    samples = loaded.sample(x[:2], 30, seed=1)
    assert torch.equal(samples, posterior.sample(x[:2], 30, seed=1))
    assert PRIOR.contains(samples).all()


@pytest.mark.parametrize(
    ("model", "settings"), [(fixed, {"covariance": "diagonal"}), (varying, {})]
)
def test_the_classical_likelihood_fails_where_its_assumptions_do(model, settings):
    posterior = fitted(model, method="classical", **settings)
    assert not eo.assess(posterior, *simulate(model, 600, 1), seed=0, samples=40).calibration.passed


def test_the_classical_mean_is_that_of_the_summary_not_of_its_logarithm():
    posterior, theta = fitted(varying, method="classical"), torch.tensor([0.0, 4.0]).double()
    mean = varying(theta).mean
    scan = mean * torch.stack([torch.linspace(0.3, 2, 200), torch.ones(200), torch.ones(200)], 1)
    peak = scan[posterior.log_likelihood(scan, theta).argmax(), 0]
    assert peak == pytest.approx(mean[0].item(), rel=0.12)  # The median is 27% lower.


def test_one_observation_of_the_classical_likelihood_goes_to_emcee():
    posterior, x = fitted(fixed, method="classical"), simulate(fixed, 1, 5)[1][0]
    chain, batched = (posterior.sample(x, 4000, seed=0, sampler=s) for s in ("emcee", "batched"))
    assert torch.equal(chain, posterior.sample(x, 4000, seed=0))
    assert ((chain.mean(0) - batched.mean(0)).abs() < 0.1 * chain.std(0)).all()
    np.testing.assert_allclose(chain.std(0), batched.std(0), rtol=0.06)


@pytest.mark.parametrize("method", ["classical", "gaussian"])
@pytest.mark.filterwarnings("ignore:the observation is unlike")
def test_absurd_data_end_in_samples_or_an_error(method):
    try:
        samples = fitted(fixed, method=method).sample([1e30, -1e200, 0], 50, seed=0)
    except eo.SamplingError as error:
        assert "unlike the simulations" in str(error)
    else:
        assert PRIOR.contains(samples).all()


def test_a_derived_quantity_is_inferred_jointly_and_keeps_its_bound():
    def with_derived(count, seed):
        theta, x = simulate(fixed, count, seed)
        scatter = torch.from_numpy(np.random.default_rng(seed).standard_normal(count))
        return theta, x, {"left": (theta[:, 0] + x[:, 0] / 4 + 0.05 * scatter).clamp(min=0)}

    theta, x, derived = with_derived(4000, 0)
    posterior = eo.fit_posterior(
        PRIOR, theta, x, derived=derived, method="gaussian", seed=0, patience=8
    )
    theta, x, derived = with_derived(300, 1)
    assert eo.assess(posterior, theta, x, derived=derived, seed=0, samples=60).calibration.passed
    samples = posterior.sample(x[:100], 100, seed=0)
    assert posterior.names == ("a", "b", "left")
    assert (samples[..., 2] == 0).double().mean() == pytest.approx(
        (derived["left"][:100] == 0).double().mean().item(), abs=0.06
    )
    residual = samples[..., 2] - samples[..., 0] - x[:100, :1] / 4
    assert residual[samples[..., 2] > 0.2].std() == pytest.approx(0.05, abs=0.015)


def test_repeated_entries_count_once():
    theta, x = simulate(fixed, 300, 0)
    settings = {"method": "gaussian", "seed": 0, "max_epochs": 2}
    once, twice = (eo.fit_posterior(PRIOR, theta, x.repeat(1, n), **settings) for n in (1, 2))
    torch.testing.assert_close(
        twice.log_likelihood(x.repeat(1, 2), theta), once.log_likelihood(x, theta)
    )


def test_a_likelihood_takes_an_entry_that_is_often_exactly_zero():
    def censored(count, seed):
        theta, x = simulate(fixed, count, seed)
        return theta, torch.cat([x[:, :1].clamp(min=1), x[:, 1:]], 1) - torch.tensor([1, 0, 0])

    posterior = eo.fit_posterior(PRIOR, *censored(2000, 0), method="gaussian", seed=0, patience=8)
    assert posterior.piles.isfinite().sum() == 1
    scores = eo.assess(posterior, *censored(400, 1), seed=0, samples=40)
    assert scores.calibration.passed
    assert scores.log_posterior.value == pytest.approx(scores.information_gain.value, abs=0.12)


@pytest.mark.parametrize("method", ["npe", "nre"])
def test_maps_give_most_of_the_information_in_their_variance(method):
    prior = eo.Prior(log_sigma=(-1, 1))

    def maps(count, seed):
        theta = prior.sample(count, seed=seed)
        white = np.random.default_rng(seed).standard_normal((count, 4, 4, 8))
        return theta, torch.from_numpy(white) * theta.exp()[..., None, None]

    posterior = eo.fit_posterior(
        prior, *maps(1500, 0), method=method, seed=0, max_epochs=15, batch_size=64
    )
    scores = eo.assess(posterior, *maps(200, 1), seed=0, samples=100)
    assert 0.85 < scores.widths[0] / (2 / (2 * 128) ** 0.5) < 1.4
    ordinary = maps(1, 2)[1][0]
    assert not posterior.familiarity(ordinary).unfamiliar
    assert posterior.familiarity(ordinary + 30 * torch.arange(8).cos()).unfamiliar


def test_data_off_the_simulations_are_told_from_those_on_them():
    posterior, x = fitted(fixed, method="gaussian"), simulate(fixed, 3000, 3)[1]
    ordinary = posterior.familiarity(x)
    assert ordinary.unfamiliar.sum() <= 2
    assert (ordinary.p_value < 0.1).double().mean() == pytest.approx(0.1, abs=0.025)
    # Each entry alone is well within its range.
    with pytest.warns(match="the observation is unlike every simulation"):
        posterior.sample([2.0, 0.0, -1.0], 10, seed=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "classical"}, "needs `fiducial`"),
        ({"method": "classical", "fiducial": np.eye(3)}, "3 fiducial skies .* at least 7"),
        ({"method": "classical", "fiducial": np.ones((20, 3))}, "singular"),
        ({"method": "classical", "mean": "realisation"}, "simulations of one sky"),
        ({"covariance": "diagonal"}, "covariance is for the methods"),
        ({"hidden_features": 100_000}, "hidden_features: .* 2048"),
        ({"hidden_features": 2048, "ensemble": 100}, "weights, and the limit is"),
        ({"method": "nre", "batch_size": 10**6}, "batch_size is at most"),
        ({"derived": {"a": np.ones(50)}}, "both a parameter and a derived"),
        ({"derived": {"c": np.ones(5)}}, "one value for each row"),
    ],
)
def test_settings_that_do_not_fit_the_method_are_refused(settings, message):
    with pytest.raises(eo.InputError, match=message):
        eo.fit_posterior(PRIOR, *simulate(fixed, 50, 0), seed=0, **settings)
