import numpy as np
import pytest

import eorml as eo

PRIOR = eo.Prior(a={"normal": (0, 1)}, b={"normal": (0, 1)}, c=(0, 4))


def test_the_gain_is_the_analytic_divergence(rng):
    covariance, mean = 0.04 * np.array([[1, 0.99], [0.99, 1]]), np.array([0.5, -1])
    gaussian = rng.multivariate_normal(mean, covariance, (40, 500))
    samples = np.concatenate([gaussian, rng.uniform(0, 1, (40, 500, 1))], -1)
    exact = (covariance.trace() + mean @ mean - 2 - np.linalg.slogdet(covariance)[1]) / 2 + np.log(
        4
    )
    assert eo.information_gain(samples, PRIOR).mean() == pytest.approx(exact, abs=0.1)


def test_the_prior_gains_nothing_even_with_repeats():
    samples = PRIOR.sample(20_000, seed=0).view(20, 1000, 3)
    samples[:, :100] = samples[:, 100:200]
    assert eo.information_gain(samples, PRIOR).mean() == pytest.approx(0, abs=0.08)
    with pytest.raises(eo.InputError, match="outside the prior"):
        eo.information_gain(samples - 1, PRIOR)
