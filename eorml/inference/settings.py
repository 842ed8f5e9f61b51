"""How a posterior is fitted."""

import math
from typing import Annotated, Literal, Self, TypedDict

from pydantic import Field, model_validator

from eorml.plumbing.errors import InputError
from eorml.plumbing.record import Count, Device, Record

Method = Literal["npe", "nre", "classical", "gaussian", "gaussian-mixture", "flow-likelihood"]
FEWEST_SIMULATIONS = 10
MOST_ENTRIES = 300
MOST_WEIGHTS = 2 * 10**8
MOST_CONTRASTS = 16_384
LIKELIHOODS = ("classical", "gaussian", "gaussian-mixture", "flow-likelihood")
USED_BY = {
    "estimator": ("npe",),
    "components": ("npe", "gaussian-mixture"),
    "covariance": LIKELIHOODS[:3],
    "mean": ("classical",),
    "map_shape": ("npe", "nre"),
}


class TrainingKeywords(TypedDict, total=False):
    """The fields of `Training`, for editors and type checkers."""

    method: Method
    ensemble: int
    estimator: Literal["mixture", "flow"]
    components: int | None
    covariance: Literal["full", "diagonal"]
    mean: Literal["learned", "realisation"]
    map_shape: tuple[int, ...] | None
    hidden_features: int
    batch_size: int
    learning_rate: float
    patience: int
    max_epochs: int
    validation_fraction: float
    device: str


class Training(Record):
    method: Method = "npe"
    """One of "npe", "nre", "classical", "gaussian", "gaussian-mixture" and "flow-likelihood"."""
    ensemble: Annotated[int, Field(ge=1, le=100)] = 1
    """Networks to train. Their posteriors are averaged, which tempers over-confidence."""
    estimator: Literal["mixture", "flow"] = "flow"
    """For "npe": a neural spline "flow", or a "mixture" of Gaussians."""
    components: Annotated[int, Field(ge=1, le=100)] | None = None
    """Of a mixture: by default 3 for a likelihood, and 8 for "npe"."""
    covariance: Literal["full", "diagonal"] = "full"
    """Of the Gaussian likelihoods: "full" or "diagonal"."""
    mean: Literal["learned", "realisation"] = "learned"
    """Of the classical likelihood: "learned" over all skies, or that of one "realisation"."""
    map_shape: Annotated[tuple[Count, ...], Field(min_length=3, max_length=4)] | None = None
    """The first entries are maps of this shape, for a convolutional network. Recipes set it."""
    hidden_features: Annotated[int, Field(ge=1, le=2048)] = 64
    """The width of the networks."""
    batch_size: Annotated[int, Field(ge=1, le=10**9)] = 256
    """Simulations in each step."""
    learning_rate: Annotated[float, Field(gt=0, le=10)] = 3e-3
    """Adam's."""
    patience: Count = 20
    """Epochs without a better held-out loss before training stops."""
    max_epochs: Annotated[int, Field(ge=1, le=10**9)] = 1000
    """The report says if this ended training."""
    validation_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """The share of seeds that is held out to decide when to stop."""
    device: Device = "auto"
    """Where to train: "cpu", "cuda", or "auto" for a GPU if the network is large enough to gain."""

    @model_validator(mode="after")
    def _all_used(self) -> Self:
        for name, methods in USED_BY.items():
            changed = getattr(self, name) != type(self).model_fields[name].default
            if changed and self.method not in methods:
                raise InputError(
                    f"{name} is for the methods {', '.join(methods)}, not '{self.method}'; "
                    "leave it out, or change the method"
                )
        if self.components and self.method == "npe" and self.estimator == "flow":
            raise InputError("a flow has no components; set estimator = 'mixture'")
        if self.method == "nre" and self.batch_size > MOST_CONTRASTS:
            raise InputError(
                f"'nre' contrasts all pairs of a batch, so batch_size is at most {MOST_CONTRASTS}"
            )
        self.require_entries(1)
        return self

    @property
    def gaussians(self) -> int:
        """How many components a Gaussian likelihood has; none for the other methods."""
        return {"gaussian": 1, "gaussian-mixture": self.components or 3}.get(self.method, 0)

    def require_entries(self, entries: int) -> None:
        """Refuse a summary that is too long for the method, or networks too large for memory."""
        if self.method in LIKELIHOODS and entries > MOST_ENTRIES:
            raise InputError(
                f"a likelihood takes up to {MOST_ENTRIES} entries, not {entries}; compress the "
                "summary, or use method 'npe' or 'nre'"
            )
        width, inputs = self.hidden_features, entries - math.prod(self.map_shape or [0])
        correlations = self.gaussians * entries**2 if self.covariance == "full" else 0
        if (weights := self.ensemble * width * (10 * width + inputs + correlations)) > MOST_WEIGHTS:
            raise InputError(
                f"these networks would have about {weights:.1e} weights, and the limit is "
                f"{MOST_WEIGHTS:.0e}; lower hidden_features, ensemble or components"
            )

    def require_fiducial(self, skies: int, entries: int) -> int:
        """The size of the blocks in which a fixed covariance is inverted, if `skies` suffice."""
        inverted = entries if self.covariance == "full" else 1
        if skies < inverted + 4:
            raise InputError(
                f"{skies} fiducial skies cannot give the covariance of {entries} entries; "
                f"give at least {inverted + 4}, and better {10 * inverted + 20}"
            )
        return inverted
