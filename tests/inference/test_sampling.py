"""`sample_posterior`, on likelihoods whose posterior and evidence are known."""

import numpy as np
import pytest
import torch
from scipy import stats

import eorml as eo
from eorml.inference.sampling import sample_posterior

BOX = eo.Prior(a=(-1, 1), b=(-1, 1), c=(-1, 1))


@pytest.mark.parametrize("sampler", ["batched", "emcee"])
def test_a_conjugate_posterior_and_its_evidence(sampler):
    prior = eo.Prior(mean={"normal": (0, 2)}, rate=torch.distributions.Gamma(3.0, 2.0))

    def log_likelihood(theta):  # In NumPy, and undefined outside the prior.
        mean, rate = theta.numpy().T
        return stats.norm.logpdf(1.0, mean, 0.5) + stats.poisson.logpmf(4, rate)

    samples, evidence = sample_posterior(log_likelihood, prior, 2000, seed=0, sampler=sampler)
    exact = stats.norm(4 / 4.25, 4.25**-0.5), stats.gamma(7, scale=1 / 3)
    for column, marginal in zip(samples.T, exact, strict=True):
        assert stats.kstest(column, marginal.cdf).statistic < 0.04
    expected = stats.norm.logpdf(1, 0, 4.25**0.5) + stats.nbinom.logpmf(4, 3, 2 / 3)
    assert evidence == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize("seed", range(3))
def test_a_peak_that_fills_a_tiny_share_of_the_volume_is_found(seed):
    def log_likelihood(theta):
        broad, narrow = (
            torch.distributions.Normal(centre, width).log_prob(theta).sum(1)
            for centre, width in ((-0.6, 0.03), (0.7, 0.03 / 25))
        )
        return broad.logaddexp(narrow) - np.log(2)

    samples, evidence = sample_posterior(log_likelihood, BOX, 2000, seed=seed)
    assert (samples[:, 0] > 0).double().mean() == pytest.approx(0.5, abs=0.05)
    assert evidence == pytest.approx(-np.log(8), abs=0.08)


def test_minus_infinity_rules_a_region_out_and_the_seed_decides_the_rest():
    def wall(theta):
        return torch.where(theta.sum(1) > 1, 0.0, -torch.inf)

    first, again = (sample_posterior(wall, BOX, 500, seed=1) for _ in range(2))
    assert first.samples.sum(1).min() > 1
    assert first.log_evidence == pytest.approx(np.log(1 / 6), abs=0.08)
    assert torch.equal(first.samples, again.samples)


@pytest.mark.parametrize(
    ("function", "n", "error", "message"),
    [
        (lambda theta: theta.sum(), 10, eo.InputError, "one value for each row"),
        (lambda theta: theta[:, 0].log(), 10, eo.InputError, "is nan at θ"),
        (lambda theta: theta[:, 0], 10**9, eo.InputError, "from 1 to 10000000"),
        (lambda theta: theta[:, 0] - torch.inf, 10, eo.SamplingError, "zero nearly everywhere"),
    ],
)
def test_bad_likelihoods_and_sizes_are_refused(function, n, error, message):
    with pytest.raises(error, match=message):
        sample_posterior(function, BOX, n, seed=0)
