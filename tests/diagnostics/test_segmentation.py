import numpy as np
import pytest
from sklearn import metrics

import eorml as eo


def test_scores_match_scikit_learn(rng):
    truth = rng.random(5000) < 0.3
    guess = truth ^ (rng.random(5000) < 0.2)
    peers = (
        metrics.accuracy_score,
        metrics.precision_score,
        metrics.recall_score,
        metrics.jaccard_score,
    )
    expected = [
        *(score(truth, guess) for score in peers),
        metrics.jaccard_score(truth, guess, average="macro"),
    ]
    np.testing.assert_allclose(list(vars(eo.segmentation(guess, truth)).values()), expected)
    with pytest.raises(eo.InputError, match="threshold the probability"):
        eo.segmentation(rng.random(5000), truth)


def test_reliability_passes_true_chances_and_rejects_bold_ones(rng):
    chance = rng.random(100_000)
    truth = rng.random(100_000) < chance
    assert eo.reliability(chance, truth).error < 0.01
    assert eo.reliability(chance.round(), truth).error == pytest.approx(0.25, abs=0.01)


def test_the_threshold_chosen_blind_is_as_good_as_one_chosen_with_the_truth(rng):
    chance = rng.beta(1, 4, 100_000)
    truth = rng.random(100_000) < chance
    scores = [eo.segmentation(chance > cut, truth).mean_iou for cut in np.arange(1, 20) / 20]
    blind = eo.segmentation(chance > eo.best_threshold(chance), truth).mean_iou
    assert blind > max(max(scores) - 0.002, scores[9] + 0.02)
