"""How a posterior is fitted."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from eorml.plumbing.errors import InputError
from eorml.plumbing.record import Count, Device, Positive, Record

FEWEST_SIMULATIONS = 10
MOST_ENTRIES = 300
LIKELIHOODS = ("classical", "gaussian", "gaussian-mixture", "flow-likelihood")
USED_BY = {
    "estimator": ("npe",),
    "components": ("npe", "gaussian-mixture"),
    "covariance": LIKELIHOODS[:3],
    "mean": ("classical",),
    "map_shape": ("npe", "nre"),
}


class Training(Record):
    method: Literal[
        "npe", "nre", "classical", "gaussian", "gaussian-mixture", "flow-likelihood"
    ] = "npe"
    """One of "npe", "nre", "classical", "gaussian", "gaussian-mixture" and "flow-likelihood"."""
    ensemble: Annotated[int, Field(ge=1, le=100)] = 1
    """Networks to train. Their posteriors are averaged, which tempers over-confidence."""
    estimator: Literal["mixture", "flow"] = "flow"
    """For "npe": a neural spline "flow", or a "mixture" of Gaussians."""
    components: Count | None = None
    """Of a mixture: by default 3 for a likelihood, and 8 for "npe"."""
    covariance: Literal["full", "diagonal"] = "full"
    """Of the Gaussian likelihoods: "full" or "diagonal"."""
    mean: Literal["learned", "realisation"] = "learned"
    """Of the classical likelihood: "learned" over all skies, or that of one "realisation"."""
    map_shape: Annotated[tuple[Count, ...], Field(min_length=3, max_length=4)] | None = None
    """The first entries are maps of this shape, for a convolutional network. Recipes set it."""
    hidden_features: Count = 64
    """The width of the networks."""
    batch_size: Count = 256
    """Simulations in each step."""
    learning_rate: Positive = 3e-3
    """Adam's."""
    patience: Count = 20
    """Epochs without a better held-out loss before training stops."""
    max_epochs: Count = 1000
    """The report says if this ended training."""
    validation_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """The share of seeds that is held out to decide when to stop."""
    device: Device = "auto"
    """Where to train: "auto", "cpu" or "cuda"."""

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
        return self

    def require_entries(self, entries: int) -> None:
        if self.method in LIKELIHOODS and entries > MOST_ENTRIES:
            raise InputError(
                f"a likelihood takes up to {MOST_ENTRIES} entries, not {entries}; compress the "
                "summary, or use method 'npe' or 'nre'"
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
