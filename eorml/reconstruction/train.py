"""Training a `Reconstructor`."""

from copy import deepcopy
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from eorml.plumbing import seeds
from eorml.plumbing.arrays import choose_device
from eorml.plumbing.errors import InputError
from eorml.reconstruction.banded_unet import BandedUNet
from eorml.reconstruction.domain import Domain
from eorml.reconstruction.reconstructor import Reconstructor, build
from eorml.reconstruction.skies import Skies
from eorml.reconstruction.stream import Stream, Transform
from eorml.reconstruction.unrolled import Unrolled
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
    workers: int = 0,
    compiled: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Reconstructor:
    """Train on fresh skies from the torch engine, observed as `domain` says.

    Args:
        network: its `kind`, "unrolled" (the default) or "paper", and any of its sizes.
        start: a trained network to continue from, in place of `network`. Use a new `seed`.
        transform: changes each clean sky and its labels before it is observed, as in a null test.
        checkpoint: a file to resume from, exactly, and to keep up to date.
        workers: processes that simulate skies meanwhile, so that a GPU need not wait for them.
            A script that uses them needs `if __name__ == "__main__":`.
        compiled: on a GPU, spend about half a minute in `torch.compile` for quicker steps.
        settings: `steps`, and optionally the other fields of `Schedule`.
    """
    schedule, skies = loop.Schedule(**settings), skies or Skies()
    if start and network:
        raise InputError("give network or start, not both")
    architecture = start.architecture if start else {"kind": "unrolled"} | (network or {})
    if not start and architecture["kind"] == "banded":
        architecture["kind"] = "unrolled"  # Its successor, which has the same sizes.
    model = deepcopy(start.network) if start else build(architecture, seeds.derive(seed, 0, "fit"))
    if isinstance(model, BandedUNet):
        raise InputError(
            "networks of eorml 0.1 make maps but train no further; start from 'general'"
        )
    if isinstance(model, Unrolled):
        model.sides.copy_(torch.tensor([min(skies.cells), max(skies.cells)]))
    elif domain.any_instrument or domain.samples:
        raise InputError("the paper's network knows one instrument and draws no samples")
    device = choose_device(schedule.device)
    stream = Stream(
        domain,
        skies,
        seed=seed,
        batch_size=schedule.batch_size or model.batch_size,
        device=device,
        transform=transform,
        waits=schedule.seconds is None,
    )
    if start:
        start.require_unseen(stream.validation_seeds)
    if compiled and device.type == "cuda" and isinstance(model, Unrolled):
        model.fuse()
    with stream.workers(workers), torch.backends.cudnn.flags(enabled=True, benchmark=True):
        history = loop.train(
            model, stream, schedule, seed=seed, checkpoint=checkpoint, progress=progress
        )

    # Half precision halves the file, and changes the maps by far less than their errors.
    trained = build(architecture, seed=0).eval()
    trained.load_state_dict({name: one.half().cpu() for name, one in model.state_dict().items()})
    trained_on = stream.seeds_so_far()
    seen = [*trained_on, *stream.validation_seeds]
    seen += start.training_seeds.tolist() if start else []
    run = {"seed": seed, "schedule": schedule.model_dump(), "skies": skies.model_dump()}
    run |= asdict(history) | {"device": _name_of(device), "seeds": len(trained_on)}
    runs = [*(start.training if start else []), run]
    return Reconstructor(trained, architecture, domain, torch.tensor(seen).unique(), runs)


def _name_of(device: torch.device) -> str:
    on_gpu = device.type == "cuda" and torch.cuda.is_available()
    return torch.cuda.get_device_name(device) if on_gpu else device.type
