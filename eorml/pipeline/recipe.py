"""A TOML recipe, read once into the same objects that Python users build."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.distributions import Distribution

from eorml.campaign.design import Role
from eorml.forward import ForwardModel
from eorml.inference.settings import LIKELIHOODS, Training
from eorml.instrument.foregrounds import Foregrounds
from eorml.pipeline import parts, sections
from eorml.pipeline.derived import DerivedSet
from eorml.pipeline.parts import SKIES as SKIES
from eorml.pipeline.parts import STEPS as STEPS
from eorml.pipeline.parts import SUMMARIES as SUMMARIES
from eorml.pipeline.parts import Built, Untrained
from eorml.pipeline.toml import overridden, read_tables, within
from eorml.plumbing import seeds
from eorml.plumbing.errors import InputError, unknown
from eorml.prior import Prior
from eorml.protocols import Sky, Step, as_sky
from eorml.summaries.combined import Concatenate
from eorml.summaries.maps import Maps

REQUIRED = ("prior", "sky", "campaign", "summary")
OPTIONAL = ("inference", "neutral_fraction", "derived", "fiducial", "calibration", "mock", "fisher")
SMALLEST_MAP = 64  # Fewer cells than this are treated as any other entries.


@dataclass(frozen=True)
class Setup:
    """What one of a run's campaigns simulates."""

    sky: Sky
    steps: dict[str, Step]
    size: int
    per_seed: int = 1
    at: dict[str, float] | None = None
    one_sky: bool = False

    @property
    def model(self) -> ForwardModel:
        return ForwardModel(self.sky, *self.steps.values())


class Recipe:
    """Every setting of a run, validated. Files that it names are looked for in `folder`."""

    def __init__(self, tables: Mapping[str, Any], folder: str | Path = Path()) -> None:
        self.tables, self.folder = overridden(tables, ()), Path(folder).resolve()
        _require_tables(self.tables)
        self.seed = seeds.check(tables.get("seed", 0))
        simulator = parts.simulator_of(tables["sky"], self.folder)
        self.sky = as_sky(simulator)
        with within("prior"):
            self.prior = Prior(**tables["prior"])
            self.sky.check(self.prior)
        self.steps = parts.steps_of(tables, self.folder)
        self.summaries = parts.summaries_of(tables["summary"], self.folder)
        self.imnns = {n: one for n, one in self.summaries.items() if isinstance(one, Untrained)}
        # What can be measured before any training: the input of each IMNN stands in its place.
        self.measured = self.summaries | {name: one.summary for name, one in self.imnns.items()}
        self.campaign = self._section("campaign", sections.TrainingSet)
        self.inference = self._with_maps(self._section("inference", Training))
        self.derived = DerivedSet.read(tables, self.prior.names)
        self.fiducial = self._section("fiducial", sections.Fiducial)
        self.fisher = self._section("fisher", sections.FisherSet)
        self.calibration = self._section("calibration", sections.CalibrationSet)
        self.mock = self._section("mock", sections.Mock)
        self.fiducial_point = self._point("fiducial", self.fiducial.parameters)
        self.truth = self._point("mock", self.mock.parameters)
        with within("mock"):
            mock = self._mock(simulator)
        self.setups = self._setups(mock)
        self.as_json = _as_json(self.tables)

    @classmethod
    def load(cls, path: str | Path, overrides: Sequence[str] = ()) -> Recipe:
        """Read a TOML file, then apply overrides such as "campaign.size=500"."""
        return cls(read_tables(path, overrides), Path(path).parent)

    @classmethod
    def of(cls, recipe: Recipe | str | Path, overrides: Sequence[str]) -> Recipe:
        """A recipe that is already loaded reads its files again, which may have been edited."""
        if isinstance(recipe, Recipe):
            return cls(overridden(recipe.tables, overrides), recipe.folder)
        return cls.load(recipe, overrides)

    @property
    def model(self) -> ForwardModel:
        return self.setups["training"].model

    @property
    def summary(self) -> Concatenate:
        return Concatenate(*self.summaries.values())

    def _section(self, name: str, record: type[Built]) -> Built:
        with within(name):
            return record(**self.tables.get(name, {}))

    def _with_maps(self, settings: Training) -> Training:
        """With the shape of any maps, for a convolutional network."""
        if settings.method in LIKELIHOODS or settings.map_shape:
            return settings
        for position, (name, summary) in enumerate(self.summaries.items()):
            if isinstance(summary, Maps) and math.prod(summary.shape) >= SMALLEST_MAP:
                if position:
                    raise InputError(
                        f"[summary.{name}] maps must be the first summary; move this table up"
                    )
                return settings.replace(map_shape=(summary.sections, *summary.shape))
        return settings

    def _point(self, table: str, given: dict[str, float]) -> dict[str, float]:
        """The given parameters, and the prior's median for the others."""
        bounds = self.prior.bounds
        for name, value in given.items():
            if name not in bounds:
                raise InputError(f"[{table}] {unknown('varied parameter', name, bounds)}")
            low, high = bounds[name]
            if not low <= value <= high:
                raise InputError(
                    f"[{table}] {name} = {value:g} lies outside its prior; "
                    f"choose a value from {low:g} to {high:g}"
                )
        return self.prior.medians | given

    def _setups(self, mock: Setup) -> dict[Role, Setup]:
        """The run's campaigns, the quickest first."""
        sky, steps, campaign = self.sky, self.steps, self.campaign
        if campaign.size < 2 * campaign.per_seed:
            raise InputError("[campaign] training needs two seeds or more; raise size")
        one_sky = self.inference.mean == "realisation"
        held_out = sky.size("calibration")
        unseen = self.calibration.size if held_out is None else min(self.calibration.size, held_out)
        setups: dict[Role, Setup] = {
            "mock": mock,
            "training": Setup(sky, steps, campaign.size, campaign.per_seed, one_sky=one_sky),
            "calibration": Setup(sky, steps, max(1, unseen)),
        }
        if self.inference.method == "classical":
            setups["fiducial"] = Setup(sky, steps, self.fiducial.size, at=self.fiducial_point)
        return setups

    def _mock(self, simulator: Any) -> Setup:
        sky, steps = self.sky, self.steps
        if self.mock.foregrounds:
            steps = {"unmodelled foregrounds": Foregrounds(**self.mock.foregrounds), **steps}
        if self.mock.engine:
            if "engine" not in type(simulator).model_fields:
                raise InputError("this sky has no engine to choose; leave out engine")
            tables = {} if self.mock.engine == "torch" else {"tables": None}
            sky = as_sky(simulator.replace(engine=self.mock.engine, **tables))
        if sky.size("mock") is None:
            return Setup(sky, steps, size=1, at=self.truth)
        if self.mock.parameters:
            raise InputError("a library's mock is one of its held-out cubes; leave out parameters")
        return Setup(sky, steps, size=1)


def _require_tables(tables: Mapping[str, Any]) -> None:
    known = ("seed", *REQUIRED, *STEPS, *OPTIONAL)
    for name, table in tables.items():
        if name not in known:
            raise unknown("table" if isinstance(table, dict) else "key", name, known)
        if name != "seed" and not isinstance(table, dict):
            raise InputError(f"{name} must be a table; start it with [{name}]")
    for name in REQUIRED:
        if not tables.get(name):
            raise InputError(f"[{name}] is missing or empty; see docs/recipes.md")


def _as_json(tables: dict[str, Any]) -> dict[str, Any]:
    """As run.json keeps them. Python users may have put arrays, paths or distributions in them."""

    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic | Tensor):
            return value.tolist()
        if isinstance(value, Distribution):
            return Prior(value=value).describe()["value"]
        return os.fspath(value)

    try:
        return json.loads(json.dumps(tables, default=plain, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"a recipe holds only text, finite numbers, lists and tables: {error}"
        ) from None
