"""A trained posterior: sampling, density, saving and loading."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from eorml.campaign.campaign import Campaign
from eorml.inference.coordinates import Coordinates
from eorml.inference.entries import set_apart
from eorml.inference.familiarity import Familiarity, Misfit, Neighbourhood
from eorml.inference.members import Direct, Sampled
from eorml.inference.networks import untrained
from eorml.inference.sampling import MOST_FROM_EMCEE, Sampler, require_request
from eorml.inference.settings import LIKELIHOODS, Training
from eorml.inference.simulations import require_made_like
from eorml.inference.success import Success
from eorml.plumbing import files, seeds
from eorml.plumbing.arrays import as_tensor
from eorml.plumbing.errors import InputError
from eorml.prior import Prior
from eorml.training.scaling import Scaling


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
    piles: Tensor | None = field(repr=False)
    coordinates: Coordinates = field(repr=False)
    success: Success | None = field(repr=False)
    neighbourhood: Neighbourhood = field(repr=False)
    training_seeds: Tensor = field(repr=False)
    """The skies that training or validation saw, where `fit_posterior` was told."""
    history: dict[str, Any]
    trained_for: dict[str, Any] = field(repr=False)

    @property
    def names(self) -> tuple[str, ...]:
        """Of the columns of samples: the parameters, and then any derived quantities."""
        return (*self.prior.names, *self.derived)

    @property
    def bounds(self) -> dict[str, tuple[float, float]]:
        """Of each column: the prior's, or for a derived quantity the simulations' range."""
        ends = self.networks[-1].get_buffer("quantiles")[[0, -1]].T.tolist() if self.derived else []
        return self.prior.bounds | dict(zip(self.derived, map(tuple, ends), strict=True))

    def sample(
        self,
        x: Campaign | ArrayLike,
        n: int,
        *,
        seed: int,
        sky_seeds: ArrayLike | None = None,
        sampler: Sampler = "auto",
    ) -> Tensor:
        """(..., n, names) near-independent samples, all inside the prior.

        It warns of data that are unlike every simulation.

        Args:
            x: summaries, or a campaign of them. One with other settings or seen seeds is refused.
            sky_seeds: of simulated x, to have any that training saw refused.
            sampler: "batched" or "emcee", for the methods other than "npe". By default emcee
                samples the classical likelihood of a single observation.
        """
        if isinstance(x, Campaign):
            require_made_like(x, self.trained_for)
            self.require_unseen(x.seeds)
            x = x.summaries
        if sky_seeds is not None:
            self.require_unseen(sky_seeds)
        self.familiarity(x).warn(len(self.neighbourhood.trials))
        return self.sample_with_density(x, n, seed=seed, sampler=sampler)[0]

    def log_prob(self, theta: ArrayLike, x: ArrayLike) -> Tensor:
        """ln p(θ | x). Methods other than "npe" estimate its normalisation, to about ±0.05."""
        return self.sample_and_score(x, theta, 1, seed=0, sampler="batched")[1]

    @torch.no_grad()
    def log_prior(self, theta: ArrayLike) -> Tensor:
        """ln of the prior that it uses, which is p(θ) P(success | θ) if simulations failed."""
        theta = self._parameters(theta)
        density = self.prior.log_prob(theta)
        if self.success is None:
            return density
        chance = self.success(self.coordinates.of(theta)) - self.success.log_mean
        return (density + chance).where(density.isfinite(), -math.inf)

    def information_gain(self, x: ArrayLike, *, seed: int = 0) -> Tensor:
        """KL(posterior ‖ prior) in nats for each x, from the density at 1,000 samples."""
        samples, log_prob = self.sample_with_density(x, 1000, seed=seed, sampler="batched")
        theta = samples.movedim(-2, 0)
        return (log_prob(theta) - self.log_prior(theta)).mean(0)

    def sample_and_score(
        self, x: ArrayLike, theta: ArrayLike | None, n: int, *, seed: int, sampler: Sampler = "auto"
    ) -> tuple[Tensor, Tensor]:
        """`sample(x)` and `log_prob(theta, x)` for the cost of one."""
        samples, log_prob = self.sample_with_density(x, n, seed=seed, sampler=sampler)
        return samples, torch.zeros(0) if theta is None else log_prob(theta)

    @torch.no_grad()
    def sample_with_density(
        self, x: ArrayLike, n: int, *, seed: int, sampler: Sampler = "auto"
    ) -> tuple[Tensor, Callable[[ArrayLike], Tensor]]:
        """`sample(x)`, and a quick function that gives `log_prob(theta, x)` for any θ."""
        scaled, leading = self._scaled(x)
        require_request(sampler, n, len(scaled))
        if sampler == "emcee" and self.settings.method == "npe":
            raise InputError("'npe' is sampled directly, without emcee; leave out sampler")
        alone = self.settings.method == "classical" and len(scaled) == 1
        if sampler == "auto" and alone and n <= MOST_FROM_EMCEE:
            sampler = "emcee"
        members, n = self._members(scaled), int(n)
        with seeds.seeded(seeds.derive(seed, 0, "sample")):
            drawn = [member.sample(math.ceil(n / len(members)), sampler) for member in members]
            samples = torch.cat([some for some, _ in drawn], 1)
            samples = samples[:, torch.randperm(samples.shape[1])[:n]]
            if self.derived:
                extra = self.networks[-1].sample(scaled, self.coordinates.of(samples))  # type: ignore[operator]
                samples = torch.cat([samples, extra], -1)

        @torch.no_grad()
        def log_prob(theta: ArrayLike) -> Tensor:
            rows, which, shape = self._pairs(theta, leading)
            densities = [
                member.log_density(which, rows) - total[which]
                for member, (_, total) in zip(members, drawn, strict=True)
            ]
            return _log_mean(densities).where(self.prior.contains(rows), -math.inf).view(shape)

        return samples.view(*leading, n, -1), log_prob

    @torch.no_grad()
    def log_likelihood(self, x: ArrayLike, theta: ArrayLike) -> Tensor:
        """ln p(x | θ) in the summary's own units, over the entries that are `used`."""
        if self.settings.method not in LIKELIHOODS:
            raise InputError(
                f"method '{self.settings.method}' has no likelihood; use log_prob, or one of "
                + ", ".join(LIKELIHOODS)
            )
        scaled, leading = self._scaled(x)
        rows, which, shape = self._pairs(theta, leading)
        members, points = self._members(scaled), self.coordinates.of(rows)
        density = _log_mean([one.network.paired(one.prepared, which, points) for one in members])
        if self.settings.method != "classical":
            density += self.scaling.log_jacobian(self._flat(x), self.used).flatten()[which]
        return density.view(shape)

    def familiarity(self, x: ArrayLike) -> Familiarity:
        """How far each observation lies from the simulations, whatever the method."""
        x = self._flat(x)
        impossible = (self.scaling.offset(x)[..., ~self.scaling.varies].abs() > 1e-4).any(-1)
        return self.neighbourhood.judge(self.scaling(x), impossible)

    def require_unseen(self, sky_seeds: ArrayLike) -> None:
        """Refuse to be scored on skies whose initial conditions were in training."""
        seeds.require_unseen(sky_seeds, self.training_seeds, "the training set")

    def save(self, path: str | Path) -> None:
        """Write one HDF5 file of weights, with a JSON description."""
        neighbourhood = asdict(self.neighbourhood)
        misfit = neighbourhood.pop("misfit")
        groups = {
            "weights": self.networks.state_dict(),
            "scaling": asdict(self.scaling),
            "entries": {"used": self.used} | ({} if self.piles is None else {"piles": self.piles}),
            "coordinates": {"centre": self.coordinates.centre, "width": self.coordinates.width},
            "neighbourhood": neighbourhood,
            "misfit": misfit or {},
            "success": {} if self.success is None else self.success.state_dict(),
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
        with seeds.seeded(0):
            networks = untrained(settings, scaling, used, torch.randn(4, len(prior)), len(derived))
            success = Success(len(prior)) if "success" in groups else None
        networks.load_state_dict(groups["weights"])
        if success is not None:
            success.load_state_dict(groups["success"])
        misfit = Misfit(**groups["misfit"]) if "misfit" in groups else None
        return cls(
            prior,
            settings,
            derived,
            networks.eval(),
            scaling,
            used,
            groups["entries"].get("piles"),
            Coordinates(prior, **groups["coordinates"]),
            success,
            Neighbourhood(**groups["neighbourhood"], misfit=misfit),
            groups["seeds"]["training"],
            description["history"],
            description["trained_for"],
        )

    def _members(self, scaled: Tensor) -> list[Any]:
        kind = Direct if self.settings.method == "npe" else Sampled
        networks: list[Any] = list(self.networks)[: self.settings.ensemble]
        x = scaled if self.used.all() else scaled[:, self.used]
        if self.piles is not None:
            x = set_apart(x, self.piles)
        return [kind(network, x, self.coordinates, self.success) for network in networks]

    def _flat(self, x: ArrayLike) -> Tensor:
        x, entries, maps = as_tensor(x, "x").cpu(), len(self.scaling.width), self.settings.map_shape
        if maps and x.shape[-len(maps) :] == maps:
            x = x.flatten(-len(maps))
        if x.shape[-1:] != (entries,) or not x.numel():
            raise InputError(
                f"x has shape {tuple(x.shape)}, but the posterior was trained on {entries} "
                "entries; use the same summary and bins"
            )
        return x

    def _scaled(self, x: ArrayLike) -> tuple[Tensor, torch.Size]:
        x, device = self._flat(x), next(self.networks.parameters()).device
        return self.scaling(x.reshape(-1, x.shape[-1])).to(device), x.shape[:-1]

    def _parameters(self, theta: ArrayLike) -> Tensor:
        """θ without any derived columns."""
        theta = as_tensor(theta, "theta").cpu()
        if theta.shape[-1:] == (len(self.names),):
            theta = theta[..., : len(self.prior)]
        self.prior.named(theta)
        return theta

    def _pairs(self, theta: ArrayLike, leading: torch.Size) -> tuple[Tensor, Tensor, torch.Size]:
        """Rows of θ, the observation that each goes with, and the shape that they came in."""
        theta = self._parameters(theta)
        try:
            shape = torch.broadcast_shapes(theta.shape[:-1], leading)
        except RuntimeError:
            raise InputError(
                f"theta's leading axes {tuple(theta.shape[:-1])} do not broadcast with x's "
                f"{tuple(leading)}; for many θ at each x, pass x[:, None]"
            ) from None
        which = torch.arange(leading.numel()).view(leading).expand(shape).flatten()
        return theta.expand(*shape, -1).reshape(-1, len(self.prior)), which, shape


def _log_mean(densities: list[Tensor]) -> Tensor:
    return torch.stack(densities).logsumexp(0) - math.log(len(densities))
