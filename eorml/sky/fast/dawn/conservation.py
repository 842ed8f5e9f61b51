"""Photon conservation by a shift in redshift (Park, Greig & Mesinger 2022).

The excursion set ionises less gas than its photons should. So a calibration without X-rays or
recombinations measures how far x_HI lags behind the analytic 1 − ζ f_coll, and each node is then
ionised by the haloes of that much later. The steps and the smoothing are those of 21cmFAST.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy.interpolate import CubicSpline, PchipInterpolator

from eorml.sky.fast import ionisation
from eorml.sky.fast.dawn.matter import Matter, Moment, bubble_haloes
from eorml.sky.fast.dawn.sources import LOG_EXPANSIONS, Yields
from eorml.sky.request import stepped

LOWEST_REDSHIFT = 3.5
LARGEST_RADIUS_MPC = 15.0
LONGEST_STEP = 1.02
"""In 1 + z, between the boxes of the calibration. Its history is interpolated between them."""
START, END, ASYMPTOTE = 0.995, 0.3, 0.01
"""The lag is measured between the first two neutral fractions, and extrapolated to the third."""
SAMPLES, SMOOTHING = 100, 17


@dataclass(frozen=True)
class Lag:
    """How far one sky's excursion set is behind its photons."""

    analytic: CubicSpline
    """1 − ζ f_coll by redshift."""
    neutral: np.ndarray
    lags: np.ndarray
    """The lag in redshift at each of those neutral fractions."""
    node_step: float

    def shifted(self, redshift: float) -> float:
        """The redshift whose haloes ionise this node."""
        neutral, steps, earlier = self._neutral(redshift), 0, redshift
        if neutral > START:
            return redshift
        while self._neutral(earlier) < ASYMPTOTE:
            earlier, steps = stepped(earlier, self.node_step), steps + 1
        trend = 0.96 if self.lags[1] > self.lags[0] else 1.04
        return max(redshift - np.interp(neutral, self.neutral, self.lags) * trend**steps, 0.0)

    def _neutral(self, redshift: float) -> float:
        lowest, highest = self.analytic.x[[0, -1]]
        return float(self.analytic(max(redshift, lowest))) if redshift < highest else 1.0


def calibrate(matter: Matter, photons: Yields, nodes: tuple[float, ...]) -> list[Lag]:
    """The lag of each row of `photons`. Unless they are too far apart, `nodes` are used again."""
    step = matter.box.settings.node_step
    fine = min(step, LONGEST_STEP)
    redshifts = list(nodes if fine == step else nodes[:1])
    while redshifts[-1] > LOWEST_REDSHIFT:
        redshifts.append(stepped(redshifts[-1], 1 / fine))
    history = _calibration(matter, photons, redshifts)
    log_means = photons.log_means_without_floor.cpu().numpy()
    return [
        _lag(_analytic(log_mean), PchipInterpolator(redshifts[::-1], neutral[::-1]), step)
        for log_mean, neutral in zip(log_means, history, strict=True)
    ]


def _calibration(matter: Matter, photons: Yields, redshifts: list[float]) -> np.ndarray:
    """(rows, redshifts): the mean neutral fraction of the plain excursion set."""
    box = matter.box
    count = max(1, int((box.bubbles.radii_mpc <= LARGEST_RADIUS_MPC).sum()))
    means = photons.mean(box.tensor(np.array(redshifts)))
    neutral = (1 - means).clamp_(min=0)
    boxes = torch.arange(len(means), device=box.device) % matter.boxes
    for index, redshift in enumerate(redshifts):
        # While hardly any cell is wholly ionised, no photon is lost.
        if means[:, index].max() < 1e-4:
            continue
        smoothed = Moment(matter, redshift).smoothed
        table = photons.regional(bubble_haloes(box, redshift)[0], redshift).log_()
        table = ionisation.normalised(
            table, means[:, index].log().float(), smoothed.histograms, boxes
        )
        fields = ionisation.neutral_fraction(table[:count], smoothed.levels, boxes)
        neutral[:, index] = fields.flatten(1).mean(1)
        if neutral[:, index].max() == 0:
            neutral[:, index:] = 0
            break
    return neutral.cpu().numpy()


def _analytic(log_mean: np.ndarray) -> CubicSpline:
    """1 − ζ f_coll, summed from its rate in 21cmFAST's ever shorter steps of the scale factor."""
    scales, steps = [0.03], [3e-3]
    while scales[-1] < 1 / (1 + LOWEST_REDSHIFT):
        steps.append(7e-5 if steps[-1] < 7e-5 else steps[-1] ** 1.003)
        scales.append(scales[-1] + steps[-1])
    a, spline = np.array(scales[:-1]), CubicSpline(LOG_EXPANSIONS, log_mean)
    rate = (-np.exp(spline(-np.log(a))) * spline(-np.log(a), 1) / a).clip(min=0)
    return CubicSpline(1 / a[::-1] - 1, 1 - np.cumsum(rate * steps[:-1])[::-1])


def _lag(analytic: CubicSpline, history: PchipInterpolator, node_step: float) -> Lag:
    def analytic_redshift(neutral: np.ndarray | float) -> np.ndarray:
        return np.interp(neutral, analytic(analytic.x), analytic.x)

    started = analytic(analytic.x[0]) < START
    redshifts, measured = _visited(
        history, 1.1 * float(analytic_redshift(START)) if started else 20
    )

    def lag_at(neutral: np.ndarray) -> np.ndarray:
        return np.abs(np.interp(neutral, measured, redshifts) - analytic_redshift(neutral))

    if measured[0] >= START:
        return Lag(analytic, np.array([0, START]), np.zeros(2), node_step)
    neutral = np.linspace(max(measured[0], END), START, SAMPLES)
    lags = lag_at(neutral)
    if measured[0] < END:
        # The analytic history goes on in a straight line, a little steeper than it was.
        last, before = max(measured[0], ASYMPTOTE), END + 0.025
        slope = (analytic_redshift(before) - analytic_redshift(END)) / (1.1 * 0.025)
        analytic_end = analytic_redshift(before) + slope * (last - before)
        final = abs(np.interp(last, measured, redshifts) - analytic_end)
        count = max(1, math.floor((SAMPLES - 1) * (END - last) / (START - END)))
        neutral = np.append(np.linspace(last, END, count, endpoint=False), neutral)
        lags = np.append(np.linspace(final, lags[0], count, endpoint=False), lags)
    else:
        neutral, lags = (
            np.insert(neutral, 0, 0.999 * neutral[0]),
            np.insert(lags, 0, 0.999 * lags[0]),
        )
    if measured[0] < 0.8:
        # At the very start the lag is not allowed to fall.
        trials = lag_at(START - 0.001 * np.arange(1, 100))
        for index in np.flatnonzero(neutral > 0.95):
            if lags[index] < (previous := lags[index - 1]):
                lags[index] = next(iter(trials[trials >= previous]), 1.01 * previous)
    return Lag(analytic, neutral, _smoothed(lags), node_step)


def _visited(history: PchipInterpolator, start: float) -> tuple[np.ndarray, np.ndarray]:
    """The rising redshifts and neutral fractions that 21cmFAST's calibration records.

    It pairs each neutral fraction with the redshift that it visits next.
    """
    z, redshifts = start, []
    neutral: list[float] = []
    while z > LOWEST_REDSHIFT and (not neutral or neutral[-1] > 0):
        fraction = float(history(min(z, history.x[-1])))
        z -= 0.15 if 0.3 < fraction <= 0.9 else 0.05 if 0.01 < fraction <= 0.3 else 0.5
        redshifts.append(z)
        neutral.append(fraction)
    return np.array(redshifts[::-1]), np.minimum.accumulate(neutral)[::-1]


def _smoothed(lags: np.ndarray) -> np.ndarray:
    """Fill any dip below the final lag, then take a running mean that narrows at the ends."""
    filled, last = lags.copy(), len(lags) - 1
    if (np.diff(lags[-SAMPLES - 1 : -1]) < 0).any():
        for index in np.flatnonzero(lags < lags[0]):
            recovered = np.flatnonzero(lags[index : min(index + 75, last)] >= lags[0])
            if len(recovered):
                filled[index] = (lags[0] + lags[index + recovered[0] + 1]) / 2
    reaches = [min(SMOOTHING, index, last - index) for index in range(len(lags))]
    return np.array([filled[i - reach : i + reach + 1].mean() for i, reach in enumerate(reaches)])
