"""Several summaries, ours or the user's, as one."""

from collections.abc import Callable
from typing import Any

import torch

from eorml.cube import Cube
from eorml.plumbing.errors import InputError
from eorml.protocols import Measurement, Summary, as_step, as_summary


class Concatenate(Summary):
    """Joins summaries end to end. Bins: the `part` of each entry; `.parts` has their own.

    A user's callable gets one cube at a time, without its truth, and returns numbers.
    """

    def __init__(self, *summaries: Callable[[Cube], Any]) -> None:
        if not summaries or not all(map(callable, summaries)):
            raise InputError("give one or more summaries, each as its own argument")
        self.summaries = tuple(map(as_summary, summaries))

    def __call__(self, cube: Cube) -> Measurement:
        parts = tuple(summary(cube.observed()) for summary in self.summaries)
        sizes = torch.tensor([part.values.shape[-1] for part in parts])
        values = torch.cat([part.values for part in parts], -1)
        return Measurement(values, {"part": torch.repeat_interleave(sizes)}, self, parts)

    def require_unseen(self, sky_seeds: Any) -> None:
        for summary in self.summaries:
            summary.require_unseen(sky_seeds)

    def __repr__(self) -> str:
        return f"Concatenate({', '.join(map(repr, self.summaries))})"


class After(Summary):
    """A summary of what a step, such as a `Reconstructor`, makes of the cube.

    Other summaries of the same campaign still see the cube itself.
    """

    def __init__(self, step: Callable[[Cube], Cube], summary: Callable[[Cube], Any]) -> None:
        self.step, self.summary = as_step(step), as_summary(summary)

    def __call__(self, cube: Cube) -> Measurement:
        return self.summary(self.step(cube.observed()))

    def require_unseen(self, sky_seeds: Any) -> None:
        self.step.require_unseen(sky_seeds)
        self.summary.require_unseen(sky_seeds)
