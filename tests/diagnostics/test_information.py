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


@pytest.mark.parametrize("shape", ["parabola", "ring"])
def test_a_thin_curved_posterior_is_not_taken_for_a_wide_one(shape, rng):
    prior, width = eo.Prior(a={"normal": (0, 1)}, b={"normal": (0, 1)}), 0.005
    along, across = rng.standard_normal((2, 10, 300))
    if shape == "parabola":
        samples = np.stack([along, along**2 + width * across], -1)
        entropy = np.log(2 * np.pi * np.e * width)
    else:
        angle = rng.uniform(0, 2 * np.pi, along.shape)
        samples = (1 + width * across[..., None]) * np.stack([np.cos(angle), np.sin(angle)], -1)
        entropy = np.log(2 * np.pi * width * (2 * np.pi * np.e) ** 0.5)
    exact = -entropy - float(prior.log_prob(samples).mean())
    assert eo.information_gain(samples, prior).mean() == pytest.approx(exact, abs=0.15)
