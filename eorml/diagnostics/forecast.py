"""Fisher forecasts from a forward model: at one θ, or as a distribution over the prior."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations as subsets
from pathlib import Path
from typing import Any, TypedDict, Unpack

import torch
from torch import Tensor

from eorml.campaign.differences import Differences
from eorml.campaign.stencil import MOST_POINTS, Bank, Running, Stencil, Summaries
from eorml.campaign.steps import lay_out, scales_of
from eorml.campaign.workers import Workers
from eorml.cube import Cube
from eorml.diagnostics.fisher import FEWEST_PAIRS, SPARE_SKIES, Fisher, estimate, fisher
from eorml.diagnostics.ranking import Information, is_resolved
from eorml.forward import ForwardModel
from eorml.plumbing import seeds
from eorml.plumbing.errors import InputError
from eorml.prior import Prior, rows_of

PILOT_PAIRS = 10
NARROWINGS = 3
LONGEST_STEP = 1.25  # In standard deviations of the data; `WIDEST_STEP`, less a pilot's error.
ALL_SUBSETS = 4  # A longer combination is compared with fewer of its parts, as there are 2ⁿ.


def forecast(
    folder: str | Path,
    model: Callable[..., Cube],
    summary: Callable[[Cube], Any],
    *,
    at: Mapping[str, float],
    steps: Mapping[str, float],
    skies: int,
    pairs: int,
    seed: int,
    step_scales: Sequence[float] = (0.5, 2),
    for_training: bool = False,
    workers: int | Workers | None = None,
    **settings: Unpack[Running],
) -> Fisher | None:
    """The Fisher matrix at one θ; None on MPI ranks other than the first.

    Args:
        step_scales: multiples of the steps to try as well, for `by_step`. The other arguments are
            those of `simulate_differences`.
    """
    if rows_of(at)[1]:
        raise InputError("a forecast is `at` one θ; for several, use fisher_distribution")
    layouts = {
        scale: lay_out(at, {name: scale * step for name, step in steps.items()})
        for scale in sorted({1, *step_scales})
    }
    with Workers.of(workers) as started:
        if not started.is_root:
            return None
        bank = Bank(Path(folder), model, summary, skies, seed, started, settings, for_training)
        found = fisher(bank.simulate(layouts[1], pairs).of())
        for scale, layout in layouts.items():
            other = estimate(bank.simulate(layout, pairs).of())
            found.by_step[scale] = other.log_det, other.log_det_error
    return found


class View(TypedDict, total=False):
    """The keywords of `FisherDistribution.of`."""

    fixed: Sequence[str]
    fields: float
    skies: int | None
    pairs: int | None


@dataclass(frozen=True)
class FisherDistribution:
    stencil: Stencil
    prior_sigmas: Tensor
    """(parameters,) the prior's standard deviations; of log₁₀ θ for those in `logarithmic`."""
    logarithmic: tuple[str, ...] = ()
    """The parameters whose prior spans decades, and is taken in the logarithm."""

    def of(self, *names: str, **view: Unpack[View]) -> Information:
        """Of the named summaries together, or of all. It is never less than that of a part.

        Args:
            view: `fixed` names parameters that count as known. `fields` is how many independent
                skies of the simulated size the survey covers. `skies` and `pairs` use fewer than
                were simulated, to show convergence.
        """
        return self._with_parts(names or tuple(self.stencil.summaries), view, {})

    def ranked(
        self, combinations: Sequence[Sequence[str]] = (), **view: Unpack[View]
    ) -> dict[str, Information]:
        """Each summary alone, and these combinations, the best first. `view` is as for `of`."""
        if any(isinstance(group, str) for group in combinations):
            raise InputError(f"give each combination as a list, as in [{list(combinations)}]")
        groups = sorted([*([name] for name in self.stencil.summaries), *combinations], key=len)
        known: dict[frozenset[str], Information] = {}
        found = {" + ".join(group): self._with_parts(group, view, known) for group in groups}
        return dict(sorted(found.items(), key=lambda item: -item[1].median_gain[0]))

    def _with_parts(
        self, names: Sequence[str], view: View, known: dict[frozenset[str], Information]
    ) -> Information:
        """Data never lose information by being joined, though a noisy estimate of it can."""
        names = list(dict.fromkeys(names))
        if (group := frozenset(names)) not in known:
            points = range(len(self.stencil.points))
            found = Information.joined([self._at(point, names, view) for point in points])
            parts: list[Sequence[str]] = [names[:-1], names[-1:]]
            if len(names) <= ALL_SUBSETS:
                parts = list(subsets(names, len(names) - 1))
            for part in [*filter(None, parts), *(tuple(one) for one in known if one < group)]:
                found = found.at_least(self._with_parts(part, view, known))
            known[group] = found
        return known[group]

    def _at(self, point: int, names: Sequence[str], view: View) -> Information:
        data = self.stencil.of(*names, point=point, fixed=view.get("fixed", ()))
        varied, fields = self.stencil.varied(view.get("fixed", ())), view.get("fields", 1)
        theta = dict(zip(data.names, self.stencil.points[point, varied].tolist(), strict=True))
        values = {name: value for name, value in theta.items() if name in self.logarithmic}

        def information(of: Differences) -> Information:
            found = estimate(of, view.get("skies"), view.get("pairs"))
            return Information.at(found, self.prior_sigmas[varied], values, data.steps, fields)

        found = information(data)
        if is_resolved(float(found.gain), float(found.hidden)):
            return found
        # Entries with noisy derivatives can drown the rest, so try without the noisiest.
        skies, pairs = data.skies(), data.pairs()
        variances = skies.var(0).where(skies.var(0) > 0, torch.inf)
        noise = ((pairs[0] - pairs[1]).var(1) / variances).sum(0)
        for _ in range(3):
            if not (quiet := noise < noise.max() / 4).any():
                break
            skies, pairs, noise = skies[:, quiet], pairs[..., quiet], noise[quiet]
            rest = replace(data, fiducial=skies, plus=pairs[0], minus=pairs[1])
            found = found.at_least(information(rest))
        return found


def fisher_distribution(
    folder: str | Path,
    model: Callable[..., Cube],
    summaries: Summaries,
    prior: Prior,
    *,
    points: int,
    skies: int,
    pairs: int,
    seed: int,
    max_pairs: int | None = None,
    steps: Mapping[str, float] | None = None,
    for_training: bool = False,
    workers: int | Workers | None = None,
    **settings: Unpack[Running],
) -> FisherDistribution:
    """Fisher matrices at points drawn from the prior (Prelogović & Mesinger 2024).

    Args:
        summaries: by name; each sky serves them all.
        points: at most 10,000.
        max_pairs: `pairs` is doubled, up to this, while noise in the derivatives hides a
            summary's gain. By default it is four times `pairs`.
        steps: by default a sixth of each prior's standard deviation, or less at points where that
            would move the data by over 1.25 standard deviations. The other arguments are those of
            `simulate_differences`.
    """
    if not 1 <= points <= MOST_POINTS:
        raise InputError(f"points must be from 1 to {MOST_POINTS:,}, not {points:,}")
    if pairs > (max_pairs := max_pairs or 4 * pairs):
        raise InputError(f"max_pairs is {max_pairs}, which is below pairs, {pairs}; raise it")
    ForwardModel.of(model).sky.check(prior)
    at = prior.named(prior.sample(points, seed=seeds.derive(seed, 0, "fiducial parameters")))
    steps, scales = steps or {}, scales_of(prior)
    sigmas = torch.tensor([scale.sigma for scale in scales.values()], dtype=torch.float64)
    logarithmic = tuple(name for name, scale in scales.items() if scale.logarithmic)
    chosen = torch.tensor([name not in steps for name in prior.names])
    layout, narrowing = lay_out(at, steps, prior), torch.ones(points, len(prior))
    with Workers.of(workers) as started:
        bank = Bank(Path(folder), model, summaries, skies, seed, started, settings, for_training)
        for _ in range(NARROWINGS if chosen.any() else 0):
            excess = _excess(bank.simulate(layout, min(pairs, PILOT_PAIRS))).where(chosen, 1)
            if excess.max() == 1:
                break
            narrowing = narrowing * excess
            layout = lay_out(at, steps, prior, narrowing)
        while True:
            found = FisherDistribution(bank.simulate(layout, pairs), sigmas, logarithmic)
            each = (found.of(name) for name in _measurable(found.stencil))
            if pairs == max_pairs or not any(one.is_lower_bound for one in each):
                return found
            pairs = min(2 * pairs, max_pairs)


def _excess(pilot: Stencil) -> Tensor:
    """(points, parameters): the power of 2 by which each step is too long for some summary."""
    moves = torch.zeros_like(pilot.steps)
    for name in _measurable(pilot):
        for point, steps in enumerate(pilot.steps):
            found = estimate(pilot.of(name, point=point))
            moves[point] = moves[point].maximum(found.least_precisions() * steps)
    # A response that is far from linear overstates the excess, so no round takes more than 32.
    return moves.log2().ceil().exp2().clamp(max=32).where(moves > LONGEST_STEP, 1)


def _measurable(stencil: Stencil) -> list[str]:
    """The summaries that have enough simulations for a Fisher matrix at every point."""
    count, size = stencil.points.shape
    skies = (stencil.fiducial.indices % count).bincount(minlength=count).min()
    seed_and_point = stencil.derivative.indices // (2 * size)
    successes = seed_and_point.bincount(minlength=stencil.pairs * count)[: stencil.pairs * count]
    if (successes == 2 * size).view(-1, count).sum(0).min() < FEWEST_PAIRS:
        return []
    lengths = zip(stencil.summaries, stencil.fiducial.parts, strict=True)
    return [name for name, entries in lengths if skies >= entries + SPARE_SKIES]
