"""How a posterior is fitted."""

from typing import Annotated, Literal

from pydantic import Field

from eorml.record import Count, Device, Positive, Record

FEWEST_SIMULATIONS = 10


class Training(Record):
    method: Literal["npe"] = "npe"
    """Neural posterior estimation."""
    estimator: Literal["mixture", "flow"] = "flow"
    """A neural spline "flow", or a "mixture" of Gaussians."""
    components: Count = 8
    """Of the mixture."""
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
