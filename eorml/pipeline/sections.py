"""The tables of a recipe that no other module has a record for."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from eorml.campaign.run import CampaignSettings
from eorml.inference.settings import FEWEST_SIMULATIONS
from eorml.pipeline.network import Reconstruction
from eorml.plumbing import seeds
from eorml.plumbing.record import Edges, Positive, Record

Size = Annotated[int, Field(ge=1, le=seeds.MAX_INDEX)]
Tables = Annotated[
    list[dict[str, Any]],
    BeforeValidator(lambda tables: [tables] if isinstance(tables, dict) else tables),
    Field(min_length=1),
]


class TrainingSet(CampaignSettings):
    size: Annotated[int, Field(ge=FEWEST_SIMULATIONS, le=seeds.MAX_INDEX)]
    """The number of simulations."""
    keep_skies: bool = True
    """False stores only summaries, so another telescope or summary needs new simulations."""

    @property
    def limits(self) -> dict[str, Any]:
        return self.model_dump(include={"time_limit_s", "max_failed_fraction"})


class Reconstructed(Reconstruction):
    of: Tables
    """The summary to take of the U-Net's map, as `{ kind = ... }`, or a list of them."""


class Imnn(Record):
    of: Tables
    """What it compresses, as `{ kind = ... }`, or a list. Maps get a convolutional network."""
    skies: Size = 1000
    """To train on, at `fiducial.parameters`."""
    pairs: Annotated[int, Field(ge=15, le=10**6)] = 300
    """For each parameter's derivative, `fisher.steps` to either side."""
    training_steps: Annotated[int, Field(ge=1, le=10**7)] = 600
    """Batches to train on."""
    width: Annotated[int, Field(ge=1, le=2048)] = 64
    """Of the network."""


class NeutralFraction(Record):
    redshift_edges: Edges | None = None
    """It is inferred in each band between these, or else as the mean over the whole sky."""


class Fiducial(Record):
    parameters: dict[str, float] = Field(default_factory=dict)
    """Of the classical likelihood's covariance, and of an IMNN; by default each prior's median."""
    size: Size = 500
    """Skies for that covariance, each with its own seed."""


class FisherSet(Record):
    points: Annotated[int, Field(ge=1, le=10_000)] = 150
    """Draws from the prior at which the Fisher matrix is found."""
    skies: Size = 500
    """At each point, for the covariance. Use twice the longest summary's entries, or more."""
    pairs: Annotated[int, Field(ge=3, le=10**6)] = 50
    """Of skies at each point, for each parameter's derivative."""
    max_pairs: Annotated[int, Field(ge=3, le=10**6)] | None = None
    """Pairs are doubled, up to this, while their noise hides a gain; by default 4 × `pairs`."""
    steps: dict[str, Positive] = Field(default_factory=dict)
    """Half of each central difference; by default at most a sixth of the prior's deviation."""
    combinations: list[Annotated[list[str], Field(min_length=1)]] = Field(default_factory=list)
    """Names of [summary.NAME] tables to rank together, besides each alone."""


class CalibrationSet(Record):
    size: Annotated[int, Field(ge=1, le=100_000)] = 300
    """Unseen skies, each with its own seed."""
    samples: Annotated[int, Field(ge=20, le=10_000)] = 250
    """From each one's posterior."""


class Mock(Record):
    parameters: dict[str, float] = Field(default_factory=dict)
    """The truth; by default each prior's median."""
    engine: Literal["21cmfast", "torch"] | None = None
    """By default that of [sky]."""
    foregrounds: dict[str, Any] | None = None
    """The keys of [foregrounds], for residuals that the mock has and the simulations lack."""
    samples: Annotated[int, Field(ge=100, le=10_000_000)] = 20_000
    """From its posterior."""
