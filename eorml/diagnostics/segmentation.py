"""Scoring a map of ionised regions against the truth."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eorml.plumbing.arrays import as_tensor
from eorml.plumbing.errors import InputError

CUTS = 200


@dataclass(frozen=True)
class Segmentation:
    """Ionised is the positive class. A score whose denominator is empty is NaN."""

    accuracy: float
    precision: float
    recall: float
    ionised_iou: float
    mean_iou: float
    """The mean of the ionised and neutral classes' intersection over union."""


@dataclass(frozen=True)
class Reliability:
    """Voxels grouped by their predicted probability. Empty groups are left out."""

    predicted: np.ndarray
    observed: np.ndarray
    """The share that is truly ionised, which equals `predicted` if that is calibrated."""
    voxels: np.ndarray

    @property
    def error(self) -> float:
        """The expected calibration error: the mean gap, over voxels."""
        return float(np.average(np.abs(self.predicted - self.observed), weights=self.voxels))


def segmentation(predicted: Any, truth: Any) -> Segmentation:
    """Compare two boolean maps, true where ionised, over all their voxels."""
    guess, actual = _pair(predicted, truth)
    if ((guess != 0) & (guess != 1)).any():
        raise InputError("predicted must be boolean; threshold the probability first")
    neither, missed, false, found = (2 * guess + actual).byte().bincount(minlength=4).double()
    ionised, neutral = found / (found + missed + false), neither / (neither + missed + false)
    accuracy = (found + neither) / len(guess)
    scores = (
        accuracy,
        found / (found + false),
        found / (found + missed),
        ionised,
        (ionised + neutral) / 2,
    )
    return Segmentation(*map(float, scores))


def reliability(probability: Any, truth: Any, bins: int = 10) -> Reliability:
    """How often voxels are ionised, for each predicted probability."""
    chance, actual = _pair(probability, truth)
    group = _grouped(chance, bins)
    voxels = group.bincount()
    predicted, observed = (
        (group.bincount(v.double()) / voxels)[voxels > 0].cpu().numpy() for v in (chance, actual)
    )
    return Reliability(predicted, observed, voxels[voxels > 0].cpu().numpy())


def best_threshold(probability: Any) -> float:
    """The cut that gives the highest mean IoU if these probabilities are calibrated.

    It needs no truth. Where bubbles are rare it lies below 0.5, which gives the highest accuracy.
    """
    chance = as_tensor(probability, "probability").flatten().cpu().double()
    group = _grouped(chance, CUTS)
    missed, neither = (group.bincount(v, CUTS).cumsum(0) for v in (chance, 1 - chance))
    found, false = missed[-1] - missed, neither[-1] - neither
    scores = found / (found + missed + false) + neither / (neither + missed + false)
    return (int(scores.nan_to_num(1).argmax()) + 1) / CUTS


def _grouped(chance: Tensor, bins: int) -> Tensor:
    if chance.min() < 0 or chance.max() > 1:
        raise InputError("probability must lie between 0 and 1")
    return (chance * bins).long().clamp_(max=bins - 1)


def _pair(predicted: Any, truth: Any) -> tuple[Tensor, Tensor]:
    first, second = as_tensor(predicted, "predicted"), as_tensor(truth, "truth")
    if first.shape != second.shape:
        raise InputError(f"the shapes {tuple(first.shape)} and {tuple(second.shape)} must be equal")
    if torch.any((second != 0) & (second != 1)):
        raise InputError("truth must be boolean, such as cube.neutral_fraction == 0")
    return first.flatten(), second.flatten().to(first.device)
