"""The batched sampler, on likelihoods given in closed form."""

import emcee
import numpy as np
import pytest
import torch
from scipy import stats

import eorml as eo
from eorml.inference import importance
from eorml.inference.coordinates import Coordinates, Target
from eorml.inference.likelihoods import GaussianMixture
from eorml.plumbing import seeds

PRIOR = eo.Prior(**dict.fromkeys("abcde", (-2, 2)))
COORDINATES = Coordinates(PRIOR)


class Given(Target):
    coordinates = COORDINATES

    def __init__(self, formula, x):
        self.formula, self.x, self.observations = formula, x, len(x)

    def log_likelihood(self, which, points):
        return self.formula(COORDINATES.theta(points) - self.x[which]).double()


def narrow(offset):
    """A bent ridge that fills 10⁻¹⁰ of the prior."""
    a, b, c, d, e = (offset / 0.01).T
    return -(a**2 + (2 * (b - a**2 / 2)) ** 2 + (c - d) ** 2 * 25 + (c + d) ** 2 + e**2) / 2


def two_peaks(offset):
    """They hold 30% and 70%, 40 of their widths apart."""
    first, second = (((offset - shift) / 0.1).square().sum(-1) / -2 for shift in (0, 1.8))
    return (first + np.log(0.3)).logaddexp(second + np.log(0.7))


def sample(formula, x, n):
    with seeds.seeded(0):
        points, evidence = importance.sample(Given(formula, x), n)
    return COORDINATES.theta(points), evidence


@pytest.mark.parametrize(("formula", "peaks"), [(narrow, [0]), (two_peaks, [0, 1.8])])
def test_it_agrees_with_a_long_emcee_chain(formula, peaks, rng):
    x = torch.full((1, 5), -1.0)
    moves = [(emcee.moves.DEMove(), 0.7), (emcee.moves.DEMove(gamma0=1), 0.3)]
    walkers = emcee.EnsembleSampler(
        100, 5, lambda at: formula(torch.from_numpy(at) - x).numpy(), vectorize=True, moves=moves
    )
    walkers.random_state = np.random.RandomState(0).get_state()
    walkers.run_mcmc(rng.choice(peaks, (100, 1)) - 1 + 0.005 * rng.standard_normal((100, 5)), 5000)
    chain, ours = (
        walkers.get_chain(discard=1000, thin=20, flat=True),
        sample(formula, x, 10_000)[0][0],
    )
    directions = np.vstack([np.eye(5), [0, 0, 1, -1, 0]]).T
    gaps = stats.ks_2samp(chain @ directions, ours.numpy() @ directions).statistic
    assert gaps.max() < 0.035


def test_no_peak_is_lost_and_the_evidence_is_right(rng):
    x = torch.from_numpy(rng.uniform(-1.5, -0.3, (100, 5))).float()
    samples, evidence = sample(two_peaks, x, 200)
    shares = ((samples - x[:, None]).mean(-1) > 0.9).double().mean(1)
    assert shares.mean() == pytest.approx(0.7, abs=0.01)
    assert (shares - 0.7).abs().max() < 0.13
    exact = 5 * np.log((2 * np.pi) ** 0.5 * 0.1 / 4)
    assert evidence.mean() == pytest.approx(exact, abs=0.02)
    assert evidence.std() < 0.06


def test_samples_are_as_good_as_independent_even_at_the_priors_edge():
    samples = sample(
        lambda offset: (offset / 0.1).square().sum(-1) / -2, torch.full((150, 5), 2.0), 100
    )[0]
    assert samples.max() < 2
    half = stats.halfnorm(scale=0.1)
    assert (2 - samples).mean() == pytest.approx(half.mean(), rel=0.015)
    assert half.var() / samples.mean(1).var(0).mean() > 75


def test_a_likelihood_of_noise_ends_in_an_error():
    with pytest.raises(eo.SamplingError, match="could not be sampled"):
        sample(lambda offset: 30 * torch.randn(len(offset)), torch.zeros(1, 5), 10)


@pytest.mark.parametrize("full", [False, True])
def test_the_bank_is_scored_as_each_pair_would_be(full):
    with seeds.seeded(0), torch.no_grad():
        network, x, bank = GaussianMixture(4, 2, 8, 3, full), torch.randn(5, 4), torch.randn(7, 2)
        for weights in network.parameters():
            weights.normal_(std=0.3)
        pairs = network(x.repeat_interleave(7, 0), bank.repeat(5, 1)).view(5, 7)
        torch.testing.assert_close(network.table(bank)(x), pairs)
