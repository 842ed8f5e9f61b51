"""A simulator followed by the steps that turn its sky into an observation."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from eorml.batches import Batches, SummarySimulator
from eorml.cube import Cube
from eorml.plumbing import seeds
from eorml.prior import Prior, by_name
from eorml.protocols import as_sky, as_step, as_summary


class ForwardModel:
    """θ and a seed in, an observed cube out. Any part may be the user's own callable.

    The sky gets `seed` itself, so `model.sky(θ, seed=s)` is the clean sky under `model(θ, seed=s)`.
    """

    def __init__(self, sky: Callable[..., Cube], *steps: Callable[..., Cube]) -> None:
        self.sky = as_sky(sky)
        self.steps = tuple(map(as_step, steps))

    @classmethod
    def of(cls, model: Callable[..., Cube]) -> "ForwardModel":
        """A forward model as it is, or a bare simulator as a model without steps."""
        return model if isinstance(model, ForwardModel) else cls(model)

    def __call__(
        self,
        parameters: Mapping[str, Any] | None = None,
        *,
        seed: int,
        noise_seed: int | None = None,
    ) -> Cube:
        """Simulate and observe. `noise_seed` redraws the noise on the same sky."""
        self.require_unseen(seed)
        sky = self.sky(by_name(parameters), seed=seed)
        return self.observe(sky, seed=seed if noise_seed is None else noise_seed)

    def require_unseen(self, sky_seeds: Any) -> None:
        """Refuse skies that a learned step was trained on."""
        for step in self.steps:
            step.require_unseen(sky_seeds)

    def observe(self, sky: Cube, *, seed: int) -> Cube:
        """Apply the steps to a clean sky."""
        for position, step in enumerate(self.steps):
            sky = step.apply(sky, seeds.derive(seed, position, "step"))
        return sky

    def observe_each(self, skies: Cube, noise_seeds: Sequence[int]) -> Cube:
        """Observe a batch at once. Row i gets the noise of `observe(sky, seed=noise_seeds[i])`."""
        for position, step in enumerate(self.steps):
            skies = step.batch(skies, [seeds.derive(one, position, "step") for one in noise_seeds])
        return skies

    def stages(self, sky: Cube, *, seed: int) -> list[Cube]:
        """The clean sky, and the cube after each step."""
        cubes = [sky]
        for position, step in enumerate(self.steps):
            cubes.append(step.apply(cubes[-1], seeds.derive(seed, position, "step")))
        return cubes

    def as_simulator(
        self, prior: Prior, summary: Callable[[Cube], Any], *, seed: int
    ) -> SummarySimulator:
        """A function from θ of shape (rows, parameters) to float32 summaries, as sbi takes.

        Every row of every call has its own initial conditions and noise, and the same calls in the
        same order repeat the same results. The row of a failed simulation is NaN, which sbi drops.
        It runs in the calling process, so a simulator that crashes takes that process with it.
        """
        self.sky.check(prior)
        model = ForwardModel(self.sky.for_one_visit(), *self.steps)
        return SummarySimulator(Batches(model, prior.names, as_summary(summary)), seed)

    def __repr__(self) -> str:
        return f"ForwardModel({', '.join(map(repr, (self.sky, *self.steps)))})"
