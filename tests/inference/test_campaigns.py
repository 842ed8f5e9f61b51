"""Posteriors that are fitted to, sampled for and scored on campaigns."""

import numpy as np
import pytest
import torch

import eorml as eo
from eorml.inference.settings import Training, TrainingKeywords

PRIOR = eo.Prior(a=(0, 1))
REDSHIFTS = (7.0, 8.0)


class Steps(eo.Sky):
    """A noisy measurement of `a`, which fails above 0.6."""

    can_crash = False

    def __call__(self, parameters=None, *, seed):
        if (a := parameters["a"]) > 0.6:
            raise eo.SimulationError("too bright")
        values = a + 0.2 * np.random.default_rng(seed).standard_normal((2, 2, 2))
        history = eo.Observable(torch.tensor([a / 2, a]), {"redshift": REDSHIFTS})
        return eo.Cube(values, 4.0, 8.0, observables={"history": history})


def mean(cube):
    return cube.brightness_mk.mean()


def twice_the_mean(cube):
    return 2 * cube.brightness_mk.mean()


@pytest.fixture(scope="module")
def simulate(tmp_path_factory):
    def run(size, prior=PRIOR, summary=mean, **settings):
        settings = {"seed": 0, "workers": 1, "progress": False, "max_failed_fraction": 1} | settings
        folder = tmp_path_factory.mktemp("campaign")
        return eo.simulate(folder, Steps(), prior, size=size, summary=summary, **settings)

    return run


@pytest.fixture(scope="module")
def training(simulate):
    return simulate(600)


@pytest.fixture(scope="module")
def posterior(training):
    settings = {"method": "nre", "batch_size": 64, "max_epochs": 100}
    return eo.fit_posterior(training, seed=0, derived=["history"], **settings)


def test_a_campaign_brings_its_failures_seeds_and_observables(posterior, training, simulate):
    assert posterior.names == ("a", "history_redshift_7", "history_redshift_8")
    assert posterior.history["failed"] == len(training.failures) > 200
    assert posterior.trained_for == training.settings | {"size": 600}
    samples = posterior.sample([0.6], 500, seed=0)
    assert samples[:, 0].max() < 0.63
    assert (samples[:, 1] / samples[:, 0]).median() == pytest.approx(0.5, abs=0.03)
    assert samples.T.corrcoef()[0, 1] > 0.8

    unseen = simulate(200, role="calibration")
    scores = eo.assess(posterior, unseen, seed=0, samples=40, derived=["history"])
    assert [one.fault for one in scores.calibration.parameters] == [None] * 3
    assert posterior.sample(unseen, 5, seed=0).shape == (len(unseen), 5, 3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "share their seed with the training set"),
        ({"role": "calibration", "summary": twice_the_mean}, "other settings than the training"),
    ],
)
def test_seen_seeds_and_other_settings_are_refused(posterior, simulate, settings, message):
    campaign = simulate(20, **settings)
    with pytest.raises(eo.InputError, match=message):
        eo.assess(posterior, campaign, seed=0)
    with pytest.raises(eo.InputError, match=message):
        posterior.sample(campaign, 10, seed=0)


@pytest.mark.parametrize("settings", [{"at": {"a": 0.3}}, {"prior": eo.Prior(a=(0, 0.5))}])
def test_only_draws_from_the_prior_can_calibrate(posterior, simulate, settings):
    campaign = simulate(20, role="mock", **settings)
    assert posterior.sample(campaign, 3, seed=0).shape == (20, 3, 3)
    with pytest.raises(eo.InputError, match="draws from the posterior's prior"):
        eo.assess(posterior, campaign, seed=0)
    with pytest.raises(eo.InputError, match="draws from the posterior's prior"):
        eo.fit_posterior(campaign, prior=PRIOR, seed=0)


def test_the_keywords_are_the_settings():
    assert list(TrainingKeywords.__annotations__) == list(Training.model_fields)
