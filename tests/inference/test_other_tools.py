"""sbi's posteriors in `assess`, and our samples in GetDist and ArviZ."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import eorml as eo
from eorml.plumbing import seeds

PRIOR = eo.Prior(a={"normal": (0, 1)}, b={"normal": (0, 1)})
NOISE = 0.3
GAIN = np.log(1 + 1 / NOISE**2)


def simulations(count):
    theta = PRIOR.sample(count, seed=0)
    return theta, theta + NOISE * torch.from_numpy(np.random.default_rng(0).normal(size=(count, 2)))


def direct(width):
    """sbi's posterior round a density that is exact, but for `width` times its width."""
    from sbi.inference.posteriors import DirectPosterior
    from sbi.neural_nets.estimators import ConditionalDensityEstimator

    class Exact(ConditionalDensityEstimator):
        def given(self, x):
            shrunk = 1 / (1 + NOISE**2)
            return torch.distributions.Normal(x * shrunk, width * NOISE * shrunk**0.5)

        def log_prob(self, theta, condition):
            return self.given(condition).log_prob(theta).sum(-1)

        def sample(self, shape, condition):
            return self.given(condition).sample(shape)

        def loss(self, theta, condition):
            return -self.log_prob(theta, condition)

    shape = torch.Size([2])
    return DirectPosterior(Exact(torch.nn.Linear(1, 1), shape, shape), PRIOR.as_distribution())


def test_assess_passes_a_right_sbi_posterior_and_fails_a_narrow_one():
    right, narrow = (eo.assess(direct(w), *simulations(300), seed=0, samples=50) for w in (1, 0.6))
    assert right.calibration.passed
    assert right.log_posterior.value == pytest.approx(GAIN, abs=0.2)
    assert right.information_gain.value == pytest.approx(GAIN, abs=0.15)
    assert [(p.name, p.fault) for p in narrow.calibration.parameters] == [
        ("a", "over-confident"),
        ("b", "over-confident"),
    ]


def test_assess_takes_an_sbi_posterior_without_a_density():
    class SamplesOnly:
        potential_fn, sample_batched = (one := direct(1)).potential_fn, one.sample_batched

    scores = eo.assess(SamplesOnly(), *simulations(100), seed=0, samples=100)
    assert scores.log_posterior is None
    assert scores.information_gain.value == pytest.approx(GAIN, abs=0.3)
    with pytest.raises(eo.InputError, match="give the samples of any other posterior to sbc"):
        eo.assess(PRIOR, *simulations(100), seed=0)


def test_sbi_is_imported_only_for_its_estimators():
    code = "import sys, eorml; eorml.fit_posterior, eorml.assess; sys.exit('sbi' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.fixture(scope="module")
def oddly_named():
    prior = eo.Prior(**{"f esc": (0, 1), "f_esc": (1, 2), "L/SFR*#": {"normal": (0, 1)}})
    theta = prior.sample(100, seed=0)
    with seeds.seeded(0):
        derived = {"neutral_fraction_z7_7.5": theta[:, 0] / 2, "τ e": 5 + torch.rand(100)}
    posterior = eo.fit_posterior(
        prior, theta, theta, derived=derived, method="nre", seed=0, max_epochs=1
    )
    return posterior, posterior.sample(theta[0], 300, seed=0), derived


def test_getdist_reads_odd_names_and_the_ranges_of_derived_quantities(oddly_named, tmp_path):
    import getdist

    posterior, samples, derived = oddly_named
    eo.write_getdist(tmp_path / "new/run.v1", samples, posterior, -samples[:, 0])
    read = getdist.loadMCSamples(str(tmp_path / "new/run.v1"), settings={"ignore_rows": 0})
    names = read.paramNames.list()
    assert names == ["f_esc_", "f_esc", "L_SFR__", "neutral_fraction_z7_7.5", "__e"]
    assert [one.isDerived for one in read.paramNames.names] == [False] * 3 + [True] * 2
    np.testing.assert_array_equal(read.samples, samples)
    np.testing.assert_array_equal(read.loglikes, samples[:, 0])
    ranges = [(read.ranges.getLower(name), read.ranges.getUpper(name)) for name in names]
    assert ranges[:4] == [(0, 1), (1, 2), (None, None), (0, 1)]
    assert ranges[4] == pytest.approx([float(end) for end in derived["τ e"].aminmax()])


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_arviz_gets_every_column(oddly_named):
    posterior, samples, _ = oddly_named
    data = eo.to_arviz(samples, posterior, samples[:, 0])
    assert list(data.posterior) == ["f esc", "f_esc", "L_SFR*#", *posterior.derived]
    np.testing.assert_array_equal(data.posterior["τ e"], samples[None, :, 4])
    np.testing.assert_array_equal(data.sample_stats["lp"], samples[None, :, 0])
    with pytest.raises(eo.InputError, match="those of one observation"):
        eo.to_arviz(samples[None], posterior)
