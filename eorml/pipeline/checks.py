"""Refusing, before anything is simulated, what a run would refuse later."""

from collections.abc import Iterator

import numpy as np
import torch

from eorml.campaign.campaign import bands_of
from eorml.campaign.steps import steps_for
from eorml.compression.imnn import require_enough
from eorml.cube import Cube
from eorml.geometry import Geometry
from eorml.pipeline.parts import heading
from eorml.pipeline.recipe import Recipe
from eorml.pipeline.toml import within
from eorml.plumbing import seeds
from eorml.plumbing.errors import InputError, unknown


def rehearse(recipe: Recipe) -> None:
    lengths, bands = summary_lengths(recipe), recipe.derived.neutral_fraction
    if "fisher" in recipe.tables:
        require_fisher(recipe, lengths)
    if bands and bands.redshift_edges and (grid := recipe.sky.geometry(recipe.truth)):
        with within("neutral_fraction"):
            bands_of(np.array([grid.redshifts]), bands.redshift_edges)
    with within("inference"):
        recipe.inference.require_entries(sum(lengths.values()))
    if lengths and "fiducial" in recipe.setups:
        with within("fiducial"):
            recipe.inference.require_fiducial(recipe.fiducial.size, sum(lengths.values()))


def summary_lengths(recipe: Recipe) -> dict[str, int]:
    """Each summary's length, from observing noise on the skies' grid, which finds bad bins.

    It is empty for a user's simulator, whose grid is not known.
    """
    for name, imnn in recipe.imnns.items():
        with within(heading(name)):
            require_enough(imnn.settings.skies, imnn.settings.pairs, len(recipe.prior))
    lengths: dict[str, int] = {}
    for grid in _grids(recipe):
        cube = noise_on(grid)
        for name, step in recipe.steps.items():
            with within(name):
                cube = step.apply(cube, seed=0)
        for name, summary in recipe.measured.items():
            with within(heading(name)):
                length = summary(cube).values.shape[-1]
                if lengths.setdefault(name, length) != length:
                    raise InputError(
                        "which bins hold modes changes with the redshift; use wider bins, or a "
                        "wedge with a fixed angle_deg"
                    )
    return {name: len(recipe.prior) if name in recipe.imnns else n for name, n in lengths.items()}


def noise_on(grid: Geometry) -> Cube:
    source = seeds.generator(0, "rehearsal")
    return Cube.on(grid, seeds.normal(grid.shape, source, torch.device("cpu")))


def _grids(recipe: Recipe) -> Iterator[Geometry]:
    """The skies' grid, at several redshifts if that is a parameter."""
    points = [recipe.truth]
    if "redshift" in recipe.prior.names:
        draws = recipe.prior.named(recipe.prior.sample(1000, seed=0))["redshift"]
        points = [recipe.truth | {"redshift": z} for z in np.quantile(draws, np.linspace(0, 1, 9))]
    return filter(None, map(recipe.sky.geometry, points))


def require_fisher(recipe: Recipe, lengths: dict[str, int]) -> None:
    settings = recipe.fisher
    with within("fisher"):
        if recipe.sky.size("training") is not None:
            raise InputError("a library has no skies at chosen θ, as a forecast needs")
        steps_for(recipe.prior, settings.steps)
        pairs = settings.max_pairs or settings.pairs
        if pairs < settings.pairs:
            raise InputError(f"max_pairs is below pairs, which is {settings.pairs}; raise it")
        count = settings.points * max(settings.skies, 2 * len(recipe.prior) * pairs)
        if count > seeds.MAX_INDEX:
            raise InputError(
                f"that takes {count:,} simulations in one campaign, which holds "
                f"{seeds.MAX_INDEX:,}; lower points, skies or pairs"
            )
        for group in [[name] for name in recipe.summaries] + settings.combinations:
            if strangers := [name for name in group if name not in recipe.summaries]:
                raise unknown("summary", strangers[0], recipe.summaries)
            entries = sum(lengths.get(name, 0) for name in group)
            if settings.skies < 2 * entries:
                raise InputError(
                    f"{' + '.join(group)} has {entries} entries; use skies = {2 * entries} or more"
                )
