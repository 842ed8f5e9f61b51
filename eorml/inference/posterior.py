"""A trained posterior: sampling, density, saving and loading."""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from scipy import stats
from torch import Tensor, nn

from eorml.inference.coordinates import Coordinates
from eorml.inference.derived import Derived
from eorml.inference.familiarity import Familiarity, Neighbourhood
from eorml.inference.members import Direct, Sampled
from eorml.inference.networks import build
from eorml.inference.settings import LIKELIHOODS, Training
from eorml.plumbing import files, seeds
from eorml.plumbing.arrays import as_tensor
from eorml.plumbing.errors import InputError, unknown
from eorml.prior import Prior
from eorml.training.scaling import Scaling

SAMPLERS = ("auto", "batched", "emcee")
MOST_SAMPLES = 10**9


@dataclass(frozen=True, eq=False)
class Posterior:
    """p(θ | x) for any x like those it was trained on. `fit_posterior` makes one.

    Its methods take x of (..., entries). With several θ and x, their leading axes broadcast.
    """

    prior: Prior
    settings: Training
    derived: tuple[str, ...]
    networks: nn.ModuleList = field(repr=False)
    """The ensemble, and then the network of the derived quantities if there are any."""
    scaling: Scaling = field(repr=False)
    used: Tensor = field(repr=False)
    """Which entries the networks see."""
    coordinates: Coordinates = field(repr=False)
    neighbourhood: Neighbourhood = field(repr=False)
    training_seeds: Tensor = field(repr=False)
    """The skies that training or validation saw, where `fit_posterior` was told."""
    history: dict[str, Any]
    trained_for: dict[str, Any] = field(repr=False)

    @property
    def names(self) -> tuple[str, ...]:
        """Of the columns of samples: the parameters, and then any derived quantities."""
        return (*self.prior.names, *self.derived)

    def sample(
        self, x: Any, n: int, *, seed: int, sky_seeds: Any = None, sampler: str = "auto"
    ) -> Tensor:
        """(..., n, names) near-independent samples, all inside the prior.

        It warns of data that are unlike every simulation.

        Args:
            sky_seeds: of simulated x, to have any that training saw refused.
            sampler: "batched" or "emcee", for the methods other than "npe". By default emcee
                samples the classical likelihood of a single observation.
        """
        if sky_seeds is not None:
            self.require_unseen(sky_seeds)
        self._warn_if_unfamiliar(x)
        return self.sample_and_score(x, None, n, seed=seed, sampler=sampler)[0]

    def log_prob(self, theta: Any, x: Any) -> Tensor:
        """ln p(θ | x). Methods other than "npe" estimate its normalisation, to about ±0.05."""
        return self.sample_and_score(x, theta, 1, seed=0, sampler="batched")[1]

    @torch.no_grad()
    def sample_and_score(
        self, x: Any, theta: Any, n: int, *, seed: int, sampler: str = "auto"
    ) -> tuple[Tensor, Tensor]:
        """`sample(x)` and `log_prob(theta, x)` for the cost of one."""
        scaled, leading = self._scaled(x)
        if not 1 <= n <= MOST_SAMPLES / len(scaled):
            raise InputError(f"n must be from 1 to {MOST_SAMPLES // len(scaled)}, not {n}")
        sampler, members = self._sampler(sampler, len(scaled)), self._members()
        rows, which, shape = self._pairs(theta, leading)
        drawn, densities = [], []
        with seeds.seeded(seeds.derive(seed, 0, "sample")):
            for member in members:
                prepared = member.prepare(scaled)
                some, total = member.sample(prepared, math.ceil(n / len(members)), sampler)
                drawn.append(some)
                if len(rows):
                    densities.append(member.log_density(prepared, which, rows) - total[which])
            samples = torch.cat(drawn, 1)
            samples = samples[:, torch.randperm(samples.shape[1])[:n]]
            if self.derived:
                extra = self.networks[-1].sample(scaled, self.coordinates.of(samples))  # type: ignore[operator]
                samples = torch.cat([samples, extra], -1)
        density = (
            _log_mean(densities).where(self.prior.contains(rows), -math.inf)
            if densities
            else rows[:, 0]
        )
        return samples.view(*leading, n, -1), density.view(shape)

    @torch.no_grad()
    def log_likelihood(self, x: Any, theta: Any) -> Tensor:
        """ln p(x | θ) in the summary's own units, over the entries that are `used`."""
        if self.settings.method not in LIKELIHOODS:
            raise InputError(
                f"method '{self.settings.method}' has no likelihood; use log_prob, or one of "
                + ", ".join(LIKELIHOODS)
            )
        scaled, leading = self._scaled(x)
        rows, which, shape = self._pairs(theta, leading)
        density = _log_mean(
            [one.log_likelihood(one.prepare(scaled), which, rows) for one in self._members()]
        )
        if self.settings.method != "classical":
            density += self.scaling.log_jacobian(self._flat(x), self.used).flatten()[which]
        return density.view(shape)

    def familiarity(self, x: Any) -> Familiarity:
        """How far each observation lies from the simulations, whatever the method."""
        x = self._flat(x)
        impossible = (self.scaling.offset(x)[..., ~self.scaling.varies].abs() > 1e-4).any(-1)
        return self.neighbourhood.judge(self.scaling(x), impossible)

    def require_unseen(self, sky_seeds: Any) -> None:
        """Refuse to be scored on skies whose initial conditions were in training."""
        seeds.require_unseen(sky_seeds, self.training_seeds, "the training set")

    def save(self, path: str | Path) -> None:
        """Write one HDF5 file of weights, with a JSON description."""
        groups = {
            "weights": self.networks.state_dict(),
            "scaling": vars(self.scaling),
            "entries": {"used": self.used},
            "coordinates": {"centre": self.coordinates.centre, "width": self.coordinates.width},
            "neighbourhood": vars(self.neighbourhood),
            "seeds": {"training": self.training_seeds},
        }
        description = {
            "prior": self.prior.describe(),
            "settings": self.settings.model_dump(exclude={"device"}),
            "derived": self.derived,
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
        derived, used = tuple(description["derived"]), groups["entries"]["used"]
        with seeds.seeded(0), warnings.catch_warnings(action="ignore"):
            networks = untrained(settings, scaling, used, torch.randn(4, len(prior)), len(derived))
        networks.load_state_dict(groups["weights"])
        return cls(
            prior,
            settings,
            derived,
            networks.eval(),
            scaling,
            used,
            Coordinates(prior, **groups["coordinates"]),
            Neighbourhood(**groups["neighbourhood"]),
            groups["seeds"]["training"],
            description["history"],
            description["trained_for"],
        )

    def _members(self) -> list[Any]:
        networks: list[Any] = list(self.networks)[: self.settings.ensemble]
        if self.settings.method == "npe":
            return [Direct(network, self.prior) for network in networks]
        return [Sampled(network, self.coordinates, self.used) for network in networks]

    def _sampler(self, name: str, observations: int) -> str:
        if name not in SAMPLERS:
            raise unknown("sampler", name, SAMPLERS)
        if name == "emcee" and self.settings.method == "npe":
            raise InputError("'npe' is sampled directly, without emcee; leave out sampler")
        alone = self.settings.method == "classical" and observations == 1
        return ("emcee" if alone else "batched") if name == "auto" else name

    def _warn_if_unfamiliar(self, x: Any) -> None:
        found = self.familiarity(x)
        flagged = found.unfamiliar
        if flagged.numel() == 1 and found.unusual and not flagged:
            warnings.warn(
                f"the observation is more isolated than {1 - float(found.p_value):.2%} of the "
                "simulations; check its fit with predictive_check",
                stacklevel=3,
            )
        count, total, chance = (
            int(flagged.sum()),
            flagged.numel(),
            1 / (len(self.neighbourhood.trials) + 1),
        )
        # Among thousands of good observations, one or two lie beyond all simulations by chance.
        if count and (count == total or stats.binom.sf(count - 1, total, chance) < 0.05):
            which = "the observation is" if total == 1 else f"{count} of {total} observations are"
            warnings.warn(
                f"{which} unlike every simulation, so the posterior cannot be trusted; look for "
                "residual foregrounds, other units or bins, or too narrow a prior",
                stacklevel=3,
            )

    def _flat(self, x: Any) -> Tensor:
        x, entries, maps = as_tensor(x, "x"), len(self.scaling.width), self.settings.map_shape
        if maps and x.shape[-len(maps) :] == maps:
            x = x.flatten(-len(maps))
        if x.shape[-1:] != (entries,) or not x.numel():
            raise InputError(
                f"x has shape {tuple(x.shape)}, but the posterior was trained on {entries} "
                "entries; use the same summary and bins"
            )
        return x

    def _scaled(self, x: Any) -> tuple[Tensor, torch.Size]:
        x, device = self._flat(x), next(self.networks.parameters()).device
        return self.scaling(x.reshape(-1, x.shape[-1])).to(device), x.shape[:-1]

    def _pairs(self, theta: Any, leading: torch.Size) -> tuple[Tensor, Tensor, torch.Size]:
        """Rows of θ, the observation that each goes with, and the shape that they came in."""
        if theta is None:
            return torch.zeros(0, len(self.prior)), torch.arange(0), torch.Size([0])
        theta = as_tensor(theta, "theta").cpu()
        if theta.shape[-1:] == (len(self.names),):
            theta = theta[..., : len(self.prior)]
        self.prior.named(theta)
        try:
            shape = torch.broadcast_shapes(theta.shape[:-1], leading)
        except RuntimeError:
            raise InputError(
                f"theta's leading axes {tuple(theta.shape[:-1])} do not broadcast with x's "
                f"{tuple(leading)}; for many θ at each x, pass x[:, None]"
            ) from None
        which = torch.arange(leading.numel()).view(leading).expand(shape).flatten()
        return theta.expand(*shape, -1).reshape(-1, len(self.prior)), which, shape


def untrained(
    settings: Training, scaling: Scaling, used: Tensor, unbounded: Tensor, derived: int
) -> nn.ModuleList:
    networks = [build(settings, scaling, used, unbounded) for _ in range(settings.ensemble)]
    if derived:
        networks.append(Derived(derived, len(scaling.width), unbounded.shape[1], settings))
    return nn.ModuleList(networks)


def _log_mean(densities: list[Tensor]) -> Tensor:
    return torch.stack(densities).logsumexp(0) - math.log(len(densities))
