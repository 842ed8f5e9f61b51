from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats

import eorml as eo
from eorml import fourier
from eorml.training import loop
from eorml.training.split import hold_out

PRIOR = eo.Prior(a=(-2, 2), b={"normal": (0, 1)})


def toy(count, seed):
    """x₀ spans 20 decades, x₁ changes sign, and x₂ is constant. The posterior is analytic."""
    theta = PRIOR.sample(count, seed=seed)
    noisy = theta + 0.4 * torch.from_numpy(np.random.default_rng(seed).standard_normal(theta.shape))
    return (
        theta,
        torch.stack([10 ** (4 * noisy[:, 0]), 1e-8 * noisy[:, 1], torch.ones(count)], -1),
        noisy,
    )


@pytest.fixture(scope="module", params=["mixture", "flow"])
def posterior(request):
    theta, x, _ = toy(6000, 0)
    return eo.fit_posterior(
        PRIOR,
        theta.numpy(),
        x.numpy(),
        method="npe",
        estimator=request.param,
        seed=0,
        sky_seeds=range(6000),
        patience=8,
    )


def test_it_recovers_an_analytic_posterior(posterior):
    theta, x, noisy = toy(500, 1)
    a, b = noisy.T.numpy()
    exact = (
        stats.truncnorm((-2 - a) / 0.4, (2 - a) / 0.4, a, 0.4),
        stats.norm(b / 1.16, 0.4 / 1.16**0.5),
    )
    samples = posterior.sample(x, n=500, seed=0)
    assert samples.shape == (500, 500, 2)
    for column, marginal in zip(samples.unbind(-1), exact, strict=True):
        assert np.median(np.abs(column.mean(1).numpy() - marginal.mean()) / marginal.std()) < 0.15
        assert np.median(column.std(1).numpy() / marginal.std()) == pytest.approx(1, abs=0.08)
    density = sum(marginal.logpdf(column) for marginal, column in zip(exact, theta.T, strict=True))
    assert abs((posterior.log_prob(theta, x).numpy() - density).mean()) < 0.06
    assert eo.sbc(theta, samples).passed


def test_wild_data_still_give_samples_inside_the_prior(posterior):
    with pytest.warns(match="2 of 2 observations are unlike every simulation"):
        samples = posterior.sample([[1e300, -1e30, 5.0], [0, 0, 0]], n=200, seed=0)
    assert PRIOR.contains(samples).all()
    assert posterior.log_prob([3.0, 0.0], [1.0, 0, 1]) == -np.inf


def test_a_saved_posterior_is_the_same_posterior(posterior, tmp_path):
    posterior.save(tmp_path / "posterior.h5")
    loaded, x = eo.Posterior.load(tmp_path / "posterior.h5"), toy(3, 2)[1]
    assert torch.equal(loaded.sample(x, 50, seed=1), posterior.sample(x, 50, seed=1))
    assert not torch.equal(loaded.sample(x, 50, seed=2), posterior.sample(x, 50, seed=1))
    with pytest.raises(eo.InputError, match="1 of these skies share their seed"):
        loaded.sample(x, 50, seed=1, sky_seeds=[5999, 6000, 6001])
    with pytest.raises(eo.InputError, match="trained on 3 entries"):
        loaded.sample(x[:, :2], 50, seed=1)
    with pytest.raises(eo.InputError, match="was trained with the prior"):
        eo.Posterior.load(tmp_path / "posterior.h5", eo.Prior(a=(-3, 3), b=(0, 1)))


def test_a_users_own_distribution_is_asked_for_on_loading(tmp_path):
    class Mine(torch.distributions.Gamma):
        pass

    prior = eo.Prior(rate=Mine(2.0, 1.0))
    theta = prior.sample(50, seed=0)
    eo.fit_posterior(prior, theta, theta, seed=0, max_epochs=1).save(tmp_path / "p.h5")
    with pytest.raises(eo.InputError, match="pass your Prior"):
        eo.Posterior.load(tmp_path / "p.h5")
    assert eo.Posterior.load(tmp_path / "p.h5", prior).sample([1.0], 9, seed=0).min() > 0


def test_fitting_is_silent_seeded_and_leaves_no_trace(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    theta, x, _ = toy(100, 0)
    state = torch.get_rng_state()
    first, second = (eo.fit_posterior(PRIOR, theta, x, seed=3, max_epochs=3) for _ in range(2))
    assert torch.equal(first.sample(x[0], 10, seed=0), second.sample(x[0], 10, seed=0))
    assert torch.equal(state, torch.get_rng_state())
    assert capfd.readouterr() == ("", "")
    assert not list(tmp_path.iterdir())


def test_validation_holds_out_whole_seeds():
    groups = torch.arange(200) % 20
    held = hold_out(groups, 0.2, seed=0)
    assert held.sum() == 40
    assert not torch.isin(groups[held], groups[~held]).any()


def test_the_loop_keeps_the_average_of_jittering_weights_and_resumes_it(tmp_path):
    class Level(loop.Network):
        averaged, learning_rate = True, 0.5

        def __init__(self):
            super().__init__()
            self.level = torch.nn.Parameter(torch.tensor(5.0))

        def loss(self, batch):
            return (self.level - batch - self.training * torch.randn(())).square() / 20

        def optimizers(self, learning_rate):
            return [torch.optim.Adam(self.parameters(), learning_rate)]

        def rate(self, step, steps):
            return 1.0

    class Zeros:
        training_seeds, validation_seeds, fails_at = [0], [1], None

        def batch(self, step):
            if step == self.fails_at:
                raise KeyboardInterrupt
            return torch.zeros(())

        def validation(self):
            return [torch.zeros(())]

        def describe(self):
            return "zeros"

    whole, resumed, data = Level(), Level(), Zeros()
    run = {"schedule": loop.Schedule(steps=600, validate_every=300), "seed": 0, "progress": False}
    first = loop.train(whole, data, **run)
    assert abs(whole.level) < 0.15  # The weight itself jitters by about 0.5.
    data.fails_at = 400
    with pytest.raises(KeyboardInterrupt):
        loop.train(Level(), data, checkpoint=tmp_path / "state.h5", **run)
    data.fails_at = None
    history = loop.train(resumed, data, checkpoint=tmp_path / "state.h5", **run)
    assert history == replace(first, seconds=history.seconds)
    assert resumed.level == whole.level


def test_a_tiny_network_stays_on_the_cpu_unless_a_gpu_is_asked_for(gpu, monkeypatch):
    cuda = loop.choose_device("cuda")
    monkeypatch.setattr(
        loop, "choose_device", lambda name: torch.device(name) if name == "cpu" else cuda
    )
    theta, x, _ = toy(100, 0)
    for settings, device in (({}, "cpu"), ({"hidden_features": 1024}, "cuda")):
        fitted = eo.fit_posterior(PRIOR, theta, x, seed=0, method="nre", max_epochs=1, **settings)
        assert next(fitted.networks.parameters()).device.type == device


def test_bad_training_data_are_refused():
    theta, x, _ = toy(100, 0)
    with pytest.raises(eo.InputError, match="outside the prior; its columns must be a, b"):
        eo.fit_posterior(PRIOR, 3 * theta, x, seed=0)
    with pytest.raises(eo.InputError, match="x has 100 NaN"):
        eo.fit_posterior(PRIOR, theta, x * torch.tensor([1, 1, np.nan]), seed=0)


def test_the_gaussian_skys_exact_posterior_is_recovered(pool, tmp_path):
    sky, prior = (
        eo.GaussianSky(cells=6, box_mpc=48),
        eo.Prior(log10_amplitude=(0.5, 1.5), slope=(0, 2)),
    )
    # One bin for each |k| makes the spectrum a sufficient statistic.
    k = fourier.magnitude(sky.geometry()).round(decimals=6).unique()
    power = eo.PowerSpectrum1D(k_edges=k + 1e-4)
    training = eo.simulate(
        tmp_path, sky, prior, size=4000, seed=0, summary=power, workers=pool, progress=False
    )
    posterior = eo.fit_posterior(training, seed=0, patience=10)

    grid = torch.cartesian_prod(torch.linspace(0.5, 1.5, 150), torch.linspace(0, 2, 150)).double()
    offsets, widths = [], []
    for seed, theta in enumerate(prior.sample(40, seed=1)):
        cube = sky(prior.named(theta), seed=seed)
        weights = sky.log_likelihood(cube, prior.named(grid)).softmax(0)
        mean, sigma = weights @ grid, grid.T.cov(aweights=weights).diag().sqrt()
        samples = posterior.sample(power(cube).values, 1000, seed=0)
        offsets.append((samples.mean(0) - mean).abs() / sigma)
        widths.append(samples.std(0) / sigma)
    assert torch.stack(offsets).median(0).values.max() < 0.35
    np.testing.assert_allclose(torch.stack(widths).median(0).values, 1, atol=0.15)
