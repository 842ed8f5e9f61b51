"""The summaries of a recipe that hold a network, and the training of those that need it."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator, Field

from eorml.campaign.stencil import simulate_differences
from eorml.campaign.workers import Workers
from eorml.compression.compressor import Compressor
from eorml.compression.imnn import train_imnn
from eorml.cube import Cube
from eorml.diagnostics.forecast import steps_for
from eorml.pipeline.network import Reconstruction
from eorml.pipeline.toml import within
from eorml.plumbing.errors import InputError
from eorml.plumbing.identity import describe, fingerprint
from eorml.plumbing.record import Count, Record
from eorml.protocols import Measurement, as_summary
from eorml.summaries.combined import After

if TYPE_CHECKING:
    from eorml.pipeline.recipe import Recipe

FOLDER = "learned"
Tables = Annotated[
    list[dict[str, Any]],
    BeforeValidator(lambda tables: [tables] if isinstance(tables, dict) else tables),
    Field(min_length=1),
]


class Reconstructed(Reconstruction):
    of: Tables
    """The summary to take of the U-Net's map, as `{ kind = ... }`, or a list of them."""

    def around(self, summary: Any) -> After:
        return After(self.load(), summary)


class Imnn(Record):
    of: Tables
    """What it compresses, as `{ kind = ... }`, or a list. Maps get a convolutional network."""
    skies: Count = 1000
    """To train on, at `fiducial.parameters`."""
    pairs: Annotated[int, Field(ge=15)] = 300
    """For each parameter's derivative, `fisher.steps` to either side."""
    training_steps: Count = 600
    """Batches to train on."""
    width: Count = 64
    """Of the network."""

    def around(self, summary: Any) -> Untrained:
        return Untrained(self, summary)


@dataclass(frozen=True)
class Untrained:
    """Holds an IMNN's place in a recipe until it is run."""

    settings: Imnn
    summary: Any

    def __call__(self, cube: Cube) -> Measurement:
        raise InputError("this IMNN is not trained; run the recipe, and load it from `learned/`")


def with_networks(recipe: Recipe, out: Path, workers: Workers | None, progress: bool) -> Recipe:
    """The recipe with each IMNN loaded from `out`. Given workers, any that it lacks are trained."""
    return _replaced(recipe, lambda one: _trained(one, recipe, out / FOLDER, workers, progress))


def with_stand_ins(recipe: Recipe) -> Recipe:
    """For trials: each IMNN measures its input, and gives as many numbers as it will."""
    size = len(recipe.prior)
    return _replaced(
        recipe, lambda one: lambda cube: as_summary(one.summary)(cube).values.mean().expand(size)
    )


def _replaced(recipe: Recipe, make: Callable[[Untrained], Any]) -> Recipe:
    ready = copy(recipe)
    ready.summaries = dict(recipe.summaries)
    for name, one in recipe.summaries.items():
        if isinstance(one, Untrained):
            with within(name):
                ready.summaries[name] = make(one)
    return ready


def _trained(
    untrained: Untrained, recipe: Recipe, folder: Path, workers: Workers | None, progress: bool
) -> Compressor:
    settings, summary = untrained.settings, untrained.summary
    at, steps = recipe.fiducial_point, steps_for(recipe.prior, recipe.fisher.steps)
    folder /= fingerprint(describe([recipe.sky, recipe.steps, summary, at, recipe.seed]))
    path = folder / f"imnn-{fingerprint([steps, settings.model_dump(exclude={'of'})])}.h5"
    if not path.exists():
        if workers is None:
            raise InputError(f"its network, {path}, is missing; run the recipe again")
        data = simulate_differences(
            folder,
            recipe.model,
            summary,
            at=at,
            steps=steps,
            skies=settings.skies,
            pairs=settings.pairs,
            seed=recipe.seed,
            for_training=True,
            workers=workers,
            progress=progress,
            **recipe.campaign.limits,
        ).of()
        train_imnn(
            data,
            seed=recipe.seed,
            steps=settings.training_steps,
            width=settings.width,
            device=recipe.inference.device,
            checkpoint=(checkpoint := path.with_suffix(".checkpoint.h5")),
            progress=progress,
        ).save(path)
        checkpoint.unlink()
    return Compressor.load(path, summary)
