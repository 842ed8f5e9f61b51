import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import eorml as eo
from eorml.plumbing import seeds

PRIOR = eo.Prior(
    a=(-2, 3),
    b={"log_uniform": (0.01, 100)},
    c={"normal": (1, 2)},
    d=torch.distributions.Beta(2.0, 5.0),
    e=torch.distributions.Gamma(3.0, 2.0),
)
SCIPY = [
    stats.uniform(-2, 5),
    stats.loguniform(0.01, 100),
    stats.norm(1, 2),
    stats.beta(2, 5),
    stats.gamma(3, scale=0.5),
]


def test_samples_and_density_match_scipy():
    theta = PRIOR.sample(4000, seed=0)
    for column, exact in zip(theta.T.numpy(), SCIPY, strict=True):
        assert stats.kstest(column, exact.cdf).pvalue > 1e-3
    expected = sum(
        exact.logpdf(column) for column, exact in zip(theta.T.numpy(), SCIPY, strict=True)
    )
    np.testing.assert_allclose(PRIOR.log_prob(theta), expected, atol=1e-4)
    np.testing.assert_allclose(list(PRIOR.medians.values()), [d.median() for d in SCIPY], rtol=0.02)
    assert PRIOR.medians["a"] == 0.5
    assert PRIOR.log_prob([3.5, 1, 0, 0.5, 1]) == -np.inf


def test_sampling_leaves_the_global_generator_alone():
    before = torch.get_rng_state()
    assert torch.equal(PRIOR.sample(5, seed=3), PRIOR.sample(5, seed=3))
    assert torch.equal(before, torch.get_rng_state())


@given(st.lists(st.floats(-1e3, 1e3), min_size=5, max_size=5))
def test_any_unbounded_point_lands_inside(point):
    point[4] = min(point[4], 100)
    assert PRIOR.contains(PRIOR.from_unbounded(point))


def test_unbounded_coordinates_invert_and_have_the_right_jacobian():
    theta = PRIOR.sample(50, seed=1)
    u = PRIOR.to_unbounded(theta)
    np.testing.assert_allclose(PRIOR.from_unbounded(u), theta, rtol=1e-6)
    slopes = (PRIOR.from_unbounded(u + 1e-5) - PRIOR.from_unbounded(u - 1e-5)) / 2e-5
    np.testing.assert_allclose(PRIOR.log_jacobian(u), slopes.log().sum(-1), atol=1e-5)
    assert PRIOR.to_unbounded([-2, 100, 0, 1, 0]).isfinite().all()


def test_description_rebuilds_it():
    rebuilt = eo.Prior(**json.loads(json.dumps(PRIOR.describe())))
    assert torch.equal(rebuilt.sample(9, seed=0), PRIOR.sample(9, seed=0))


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ((1, 0), "reversed"),
        (0.5, "a fixed value is not a prior"),
        ((0, np.inf), "write its prior as"),
        ({"log_uniform": (-2, 0)}, "not their logarithms"),
        ({"normal": (0, -1)}, "sigma must be positive"),
        ({"loguniform": (1, 2)}, "did you mean 'log_uniform'"),
        (torch.distributions.Poisson(3.0), "continuous"),
    ],
)
def test_bad_priors_are_named(form, message):
    with pytest.raises(eo.InputError, match=message) as error:
        eo.Prior(width=form)
    assert "width" in str(error.value)


def test_the_torch_distribution_has_the_priors_density_moments_and_support():
    distribution = PRIOR.as_distribution()
    with seeds.seeded(0):
        theta = distribution.sample((7, 300))
    assert (theta.shape, theta.dtype) == ((7, 300, 5), torch.float32)
    assert distribution.support.check(theta).all()
    torch.testing.assert_close(distribution.log_prob(theta), PRIOR.log_prob(theta).float())
    np.testing.assert_allclose(distribution.mean, [one.mean() for one in SCIPY], rtol=1e-5)
    np.testing.assert_allclose(distribution.variance, [one.var() for one in SCIPY], rtol=1e-5)
    outside = torch.tensor([[0, 200, 0, 0.5, 1], [0, 1, torch.nan, 0.5, 1], [0, 1, 0, 0.5, -1]])
    assert not distribution.support.check(outside).any()
    assert distribution.log_prob(outside).isneginf().all()


@pytest.mark.filterwarnings("error::UserWarning:sbi")
@pytest.mark.parametrize(
    "prior", [PRIOR, eo.Prior(a=(0, 1)), eo.Prior(a={"normal": (0, 1)})], ids=repr
)
def test_sbi_takes_the_torch_distribution_as_it_is(prior):
    from sbi.utils import mcmc_transform, process_prior

    distribution = prior.as_distribution()
    with seeds.seeded(0):
        assert process_prior(distribution) == (distribution, len(prior), False)
        theta = mcmc_transform(distribution).inv(3 * torch.randn(50, len(prior)))
    assert prior.contains(theta).all()


def test_the_torch_distribution_on_a_gpu(gpu):
    for prior in (PRIOR, eo.Prior(a=(0, 1))):
        distribution = prior.as_distribution("cuda")
        theta = distribution.sample((4,))
        results = distribution.log_prob(theta), distribution.support.check(theta), distribution.mean
        assert all(one.is_cuda for one in (theta, *results))
