"""Training a `Reconstructor`."""

from copy import deepcopy
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from eorml.plumbing import seeds
from eorml.plumbing.errors import InputError
from eorml.reconstruction.banded_unet import BandedUNet
from eorml.reconstruction.domain import Domain
from eorml.reconstruction.reconstructor import Reconstructor, build
from eorml.reconstruction.stream import Skies, Stream, Transform
from eorml.training import loop


def train_reconstructor(
    domain: Domain,
    *,
    seed: int,
    skies: Skies | None = None,
    network: dict[str, Any] | None = None,
    start: Reconstructor | None = None,
    transform: Transform | None = None,
    checkpoint: str | Path | None = None,
    progress: bool = True,
    **settings: Any,
) -> Reconstructor:
    """Train on fresh skies from the torch engine, observed as `domain` says.

    Args:
        network: its `kind`, "banded" (the default) or "paper", and any of its sizes.
        start: a trained network to continue from, in place of `network`. Use a new `seed`.
        transform: changes each clean sky and its labels before it is observed, as in a null test.
        checkpoint: a file to resume from, exactly, and to keep up to date.
        settings: `steps`, and optionally the other fields of `Schedule`.
    """
    schedule, skies = loop.Schedule(**settings), skies or Skies()
    if start and network:
        raise InputError("give network or start, not both")
    architecture = start.architecture if start else {"kind": "banded"} | (network or {})
    model = deepcopy(start.network) if start else build(architecture, seeds.derive(seed, 0, "fit"))
    if isinstance(model, BandedUNet):
        model.sides.copy_(torch.tensor([min(skies.cells), max(skies.cells)]))
    batch_size = schedule.batch_size or model.batch_size
    stream = Stream(
        domain, skies, seed=seed, steps=schedule.steps, batch_size=batch_size, transform=transform
    )
    seen = [*stream.training_seeds, *stream.validation_seeds]
    if start:
        start.require_unseen(stream.validation_seeds)
        seen += start.training_seeds.tolist()
    history = loop.train(
        model, stream, schedule, seed=seed, checkpoint=checkpoint, progress=progress
    )
    run = {"seed": seed, "schedule": schedule.model_dump(), "skies": skies.model_dump()} | asdict(
        history
    )
    runs = [*(start.training if start else []), run]
    return Reconstructor(model.cpu(), architecture, domain, torch.tensor(seen).unique(), runs)
