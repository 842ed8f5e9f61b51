from types import SimpleNamespace

import numpy as np
import pytest
import torch

import eorml as eo


def correlated(rng, count):
    return np.exp(rng.standard_normal((count, 1)) + 0.2 * rng.standard_normal((count, 12)))


def test_data_like_the_replicates_have_uniform_p_values(rng):
    p = [
        eo.predictive_check(x[0], x[1:]).p_value
        for x in correlated(rng, 400 * 40).reshape(400, 40, -1)
    ]
    assert np.mean(np.array(p) <= 0.25) == pytest.approx(0.25, abs=0.06)


def test_a_wrong_shape_fails_though_each_entry_is_ordinary(rng):
    zigzag = np.exp(0.7 * (-1.0) ** np.arange(12))
    check = eo.predictive_check(zigzag, correlated(rng, 300))
    assert check.status == "failed"
    assert check.residuals.abs().max() < 1
    assert eo.predictive_check(zigzag, correlated(rng, 50)).status == "inconclusive"
    assert eo.predictive_check(np.ones(12), correlated(rng, 50)).status == "passed"


def test_replicates_are_the_simulations_that_the_posterior_favours():
    prior, exact = eo.Prior(a={"normal": (0, 1)}), torch.distributions.Normal(0.5, 0.1)
    posterior = SimpleNamespace(
        log_prior=prior.log_prob, log_prob=lambda theta, x: exact.log_prob(theta[:, 0])
    )
    theta = prior.sample(20_000, seed=0)
    picked = eo.replicates(posterior, None, theta, theta)
    assert len(picked) > 1000
    assert (picked.mean(), picked.std()) == pytest.approx((0.5, 0.1), abs=0.006)


def test_wild_replicates_do_not_hide_a_misfit(rng):
    replicated, observed = correlated(rng, 300), np.ones(12)
    replicated[:4, 3] *= 1e8
    observed[3] = 5
    with pytest.warns(match="4 of 300 simulations lie far outside"):
        assert eo.predictive_check(observed, replicated).status == "failed"
