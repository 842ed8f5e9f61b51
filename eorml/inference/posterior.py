"""A trained posterior: sampling, density, saving and loading."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from eorml import files, seeds
from eorml.arrays import as_tensor, slabs
from eorml.errors import InputError
from eorml.inference import npe
from eorml.inference.scaling import Scaling
from eorml.inference.settings import Training
from eorml.prior import Prior


@dataclass(frozen=True, eq=False)
class Posterior:
    """p(θ | x) for any x like those it was trained on. `fit_posterior` makes one."""

    prior: Prior
    settings: Training
    network: Any = field(repr=False)
    scaling: Scaling = field(repr=False)
    training_seeds: Tensor = field(repr=False)
    """The skies that training or validation saw, where `fit_posterior` was told."""
    history: dict[str, Any]
    trained_for: dict[str, Any] = field(repr=False)

    @torch.no_grad()
    def sample(self, x: Any, n: int, *, seed: int, sky_seeds: Any = None) -> Tensor:
        """(..., n, parameters) independent samples, all inside the prior, for x of (..., entries).

        Give the `sky_seeds` of simulated x to have any that training saw refused.
        """
        if n < 1:
            raise InputError(f"n must be 1 or more, not {n}")
        if sky_seeds is not None:
            self.require_unseen(sky_seeds)
        scaled, leading = self._scaled(x)
        samples = torch.empty(len(scaled), n, len(self.prior), dtype=torch.float64)
        with seeds.seeded(seeds.derive(seed, 0, "sample")):
            for part in slabs(len(scaled), 4 * n, scaled.device):
                unbounded = self.network.sample(torch.Size([n]), scaled[part]).movedim(0, 1)
                samples[part] = self.prior.from_unbounded(unbounded.cpu())
        return samples.view(*leading, n, -1)

    @torch.no_grad()
    def log_prob(self, theta: Any, x: Any) -> Tensor:
        """ln p(θ | x). The leading axes of θ and x broadcast against each other."""
        theta = as_tensor(theta, "theta").cpu()
        unbounded, (scaled, leading) = self.prior.to_unbounded(theta), self._scaled(x)
        try:
            shape = torch.broadcast_shapes(theta.shape[:-1], leading)
        except RuntimeError:
            raise InputError(
                f"theta's leading axes {tuple(theta.shape[:-1])} do not broadcast with x's "
                f"{tuple(leading)}; for many θ at each x, pass x[:, None]"
            ) from None
        inputs = unbounded.expand(*shape, -1).reshape(-1, len(self.prior)).to(scaled)
        which = torch.arange(len(scaled)).view(leading).expand(shape).flatten()
        parts = [
            self.network.log_prob(inputs[None, part], scaled[which[part]])[0].cpu()
            for part in slabs(len(inputs), 16, scaled.device)
        ]
        density = torch.cat(parts).view(shape) - self.prior.log_jacobian(unbounded)
        return density.where(self.prior.contains(theta), -math.inf)

    def require_unseen(self, sky_seeds: Any) -> None:
        """Refuse to be scored on skies whose initial conditions were in training."""
        seeds.require_unseen(sky_seeds, self.training_seeds, "the training set")

    def save(self, path: str | Path) -> None:
        """Write one HDF5 file of weights, with a JSON description."""
        groups = {
            "weights": self.network.state_dict(),
            "scaling": vars(self.scaling),
            "seeds": {"training": self.training_seeds},
        }
        description = {
            "prior": self.prior.describe(),
            "settings": self.settings.model_dump(exclude={"device"}),
            "history": self.history,
            "trained_for": self.trained_for,
        }
        files.save_tensors(path, "posterior", description, groups)

    @classmethod
    def load(cls, path: str | Path, prior: Prior | None = None) -> Posterior:
        """Read a saved posterior. `prior` is needed only if it has a distribution of your own."""
        description, groups = files.load_tensors(path, "posterior")
        prior = prior or Prior(**description["prior"])
        if list(prior.describe().items()) != list(description["prior"].items()):
            raise InputError(
                f"{path} was trained with the prior {description['prior']}, not {prior}"
            )
        settings, scaling = Training(**description["settings"]), Scaling(**groups["scaling"])
        with seeds.seeded(0):
            network = npe.build(
                settings, torch.randn(2, len(prior)), torch.randn(2, len(scaling.width))
            )
        network.load_state_dict(groups["weights"])
        seen = groups["seeds"]["training"]
        history, trained_for = description["history"], description["trained_for"]
        return cls(prior, settings, network.eval(), scaling, seen, history, trained_for)

    def _scaled(self, x: Any) -> tuple[Tensor, torch.Size]:
        x, entries = as_tensor(x, "x"), len(self.scaling.width)
        if x.shape[-1:] != (entries,):
            raise InputError(
                f"x has shape {tuple(x.shape)}, but the posterior was trained on {entries} "
                "entries; use the same summary and bins"
            )
        device = next(self.network.parameters()).device
        return self.scaling(x.reshape(-1, entries)).to(device), x.shape[:-1]
