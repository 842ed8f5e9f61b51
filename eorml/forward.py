"""A simulator followed by the steps that turn its sky into an observation."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from eorml import seeds
from eorml.cube import Cube, require_cube
from eorml.errors import InputError
from eorml.prior import by_name

Sky = Callable[..., Cube]
"""Called as `sky(parameters, seed=seed)`."""
Step = Callable[..., Cube]
"""Called as `step(cube)`, or as `step(cube, seed=seed)` if it has a `seed` argument."""


def require_unseen_by(parts: Iterable[Any], sky_seeds: Any) -> None:
    """Refuse skies that any of these steps or summaries was trained on."""
    for part in parts:
        if hasattr(part, "require_unseen"):
            part.require_unseen(sky_seeds)


class ForwardModel:
    """θ and a seed in, an observed cube out. Any part may be the user's own callable.

    The sky gets `seed` itself, so `model.sky(θ, seed=s)` is the clean sky under `model(θ, seed=s)`.
    """

    def __init__(self, sky: Sky, *steps: Step) -> None:
        for part in (sky, *steps):
            if not callable(part) or isinstance(part, type):
                raise InputError(f"{part!r} is not a simulator or a step; pass a built one")
        self.sky = sky
        self.steps = steps
        self._seeded = ["seed" in inspect.signature(step).parameters for step in steps]

    def __call__(
        self,
        parameters: Mapping[str, Any] | None = None,
        *,
        seed: int,
        noise_seed: int | None = None,
    ) -> Cube:
        """Simulate and observe. `noise_seed` redraws the noise on the same sky."""
        self.require_unseen(seed)
        sky = require_cube(self.sky(by_name(parameters), seed=seed), "the simulator's result")
        return self.observe(sky, seed=seed if noise_seed is None else noise_seed)

    def require_unseen(self, sky_seeds: Any) -> None:
        """Refuse skies that a learned step was trained on."""
        require_unseen_by(self.steps, sky_seeds)

    def observe(self, sky: Cube, *, seed: int) -> Cube:
        """Apply the steps to a clean sky."""
        for position in range(len(self.steps)):
            sky = self._apply(position, sky, seed)
        return sky

    def stages(self, sky: Cube, *, seed: int) -> list[Cube]:
        """The clean sky, and the cube after each step."""
        cubes = [sky]
        for position in range(len(self.steps)):
            cubes.append(self._apply(position, cubes[-1], seed))
        return cubes

    def _apply(self, position: int, cube: Cube, seed: int) -> Cube:
        step = self.steps[position]
        if not type(step).__module__.startswith("eorml."):
            cube = cube.with_brightness(cube.brightness_mk.clone())  # It may work in place.
        named = {"seed": seeds.derive(seed, position, "step")} if self._seeded[position] else {}
        return require_cube(step(cube, **named), f"the result of step {position + 1}")

    def __repr__(self) -> str:
        return f"ForwardModel({', '.join(map(repr, (self.sky, *self.steps)))})"
