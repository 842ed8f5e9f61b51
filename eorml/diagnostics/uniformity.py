"""Testing quantiles for uniformity, as keenly in the tails as in the middle.

At each credible level the count of truths inside is binomial. The statistic is the largest log
likelihood ratio over the levels (Berk & Jones 1979), and simulation gives its distribution, so
the bands hold at all levels at once (Säilynoja et al. 2022).
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy import special

LEVELS = np.array([1, 2.5, *range(5, 100, 5), 97.5, 99]) / 100
EDGES = np.unique(np.concatenate([LEVELS, (1 - LEVELS) / 2, (1 + LEVELS) / 2, [0, 1]]).round(9))
TRIALS = 40_000


@dataclass(frozen=True)
class Coverage:
    """How often the truth lay within each credible level."""

    found: np.ndarray
    """(2, levels): below the level's quantile, and within its central interval."""
    p_value: float
    fails: bool


@dataclass(frozen=True)
class Bands:
    """(2, levels) lowest and highest coverages."""

    chance: np.ndarray
    """That right posteriors give."""
    allowed: np.ndarray
    """That do not fail, being within chance or within the tolerance."""


def bands(count: int, significance: float, tolerance: float) -> Bands:
    """`tolerance` holds at the level 50%, and shrinks to two thirds of that at 95%."""
    null = _null(count)
    if (beyond := int(significance * TRIALS)) >= 10:
        limit = null[-beyond]
    else:
        limit = np.log(4 * len(LEVELS) / significance)
    shares = np.arange(count + 1)[:, None] / count
    likely = _surprise(shares, count) <= limit * (1 + 1e-9)
    chance = np.stack([likely.argmax(0), count - likely[::-1].argmax(0)]) / count
    slack = tolerance * (4 * LEVELS * (1 - LEVELS)) ** 0.25
    allowed = np.minimum(chance[0], LEVELS - slack), np.maximum(chance[1], LEVELS + slack)
    return Bands(chance, np.stack(allowed).clip(0, 1))


def coverage(quantiles: np.ndarray, within: Bands) -> Coverage:
    count = len(quantiles)
    found = _found(np.histogram(quantiles, EDGES)[0], count)
    worst = _surprise(found, count).max()
    simulated = 1 - (_null(count).searchsorted(worst * (1 - 1e-9)) - 1) / TRIALS
    # Chernoff's bound takes over where the simulations run out.
    p_value = min(1.0, simulated, 4 * len(LEVELS) * np.exp(-worst))
    low, high = within.allowed
    return Coverage(found, float(p_value), bool(((found < low) | (found > high)).any()))


def _found(counts: np.ndarray, count: int) -> np.ndarray:
    cumulative = counts.cumsum(-1)

    def below(levels: np.ndarray) -> np.ndarray:
        return cumulative[..., EDGES.searchsorted(levels.round(9)) - 1]

    central = below((1 + LEVELS) / 2) - below((1 - LEVELS) / 2)
    return np.stack([below(LEVELS), central], -2) / count


def _surprise(shares: np.ndarray, count: int) -> np.ndarray:
    return count * (special.rel_entr(shares, LEVELS) + special.rel_entr(1 - shares, 1 - LEVELS))


@lru_cache(maxsize=16)
def _null(count: int) -> np.ndarray:
    counts = np.random.default_rng(0).multinomial(count, np.diff(EDGES), TRIALS)
    return np.sort(_surprise(_found(counts, count), count).max((1, 2)))
