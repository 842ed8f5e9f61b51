"""Several summaries, ours or the user's, as one."""

from collections.abc import Callable
from typing import Any

import torch

from eorml.arrays import as_tensor
from eorml.cube import Cube, require_cube
from eorml.errors import InputError
from eorml.forward import require_unseen_by
from eorml.summaries.base import Measurement


class Concatenate:
    """Joins summaries end to end. Bins: the `part` of each entry; `.parts` has their own.

    A user's callable gets one cube at a time, without its truth, and returns numbers.
    """

    takes_batches = True

    def __init__(self, *summaries: Callable[[Cube], Any]) -> None:
        if not summaries or not all(map(callable, summaries)):
            raise InputError("give one or more summaries, each as its own argument")
        self.summaries = summaries

    def __call__(self, cube: Cube) -> Measurement:
        parts = tuple(measure(summary, cube) for summary in self.summaries)
        sizes = torch.tensor([part.values.shape[-1] for part in parts])
        values = torch.cat([part.values for part in parts], -1)
        return Measurement(values, {"part": torch.repeat_interleave(sizes)}, self, parts)

    def require_unseen(self, sky_seeds: Any) -> None:
        require_unseen_by(self.summaries, sky_seeds)

    def __repr__(self) -> str:
        return f"Concatenate({', '.join(map(repr, self.summaries))})"


class After:
    """A summary of what a step, such as a `Reconstructor`, makes of the cube.

    Other summaries of the same campaign still see the cube itself.
    """

    takes_batches = True

    def __init__(self, step: Callable[[Cube], Cube], summary: Callable[[Cube], Any]) -> None:
        self.step, self.summary = step, summary

    def __call__(self, cube: Cube) -> Measurement:
        copy = Cube.on(cube.geometry, cube.brightness_mk.clone())  # The step may work in place.
        return measure(self.summary, require_cube(self.step(copy), "the step's result"))

    def require_unseen(self, sky_seeds: Any) -> None:
        require_unseen_by([self.step, self.summary], sky_seeds)


def measure(summary: Callable[[Cube], Any], cube: Cube) -> Measurement:
    """Apply any summary to what is observed of a cube or a batch."""
    if getattr(summary, "takes_batches", False):
        return summary(cube.observed())
    rows = []
    for brightness in cube.brightness_mk.reshape(-1, *cube.geometry.shape):
        result = summary(Cube.on(cube.geometry, brightness.clone()))
        numbers = result.values if isinstance(result, Measurement) else result
        rows.append(as_tensor(numbers, "the summary").flatten().to(brightness))
    values = torch.stack(rows).reshape(*cube.batch_shape, -1)
    return Measurement(values, {"entry": torch.arange(values.shape[-1])}, summary)
