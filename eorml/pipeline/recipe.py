"""A TOML recipe, read into the same records that Python users build."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field

from eorml import seeds
from eorml.campaign.run import CampaignSettings
from eorml.cube import Cube
from eorml.errors import InputError, unknown
from eorml.forward import ForwardModel
from eorml.inference.settings import FEWEST_SIMULATIONS, Training
from eorml.instrument.foregrounds import Foregrounds
from eorml.instrument.telescope import Telescope
from eorml.instrument.wedge import Wedge
from eorml.pipeline.network import Reconstruction
from eorml.pipeline.toml import overridden, read_tables, within
from eorml.pipeline.user_code import UserFunction
from eorml.prior import Prior
from eorml.record import Count, Record
from eorml.sky.gaussian import GaussianSky
from eorml.sky.simulator import Simulator
from eorml.summaries.bispectrum import Bispectrum
from eorml.summaries.combined import Concatenate, measure
from eorml.summaries.maps import Maps
from eorml.summaries.morphology import BubbleSizes, MinkowskiFunctionals, Moments
from eorml.summaries.power import CrossPower, PowerSpectrum1D, PowerSpectrum2D
from eorml.summaries.wavelets import WaveletScattering

SKIES: dict[str, type[Record]] = {
    "simulator": Simulator,
    "gaussian": GaussianSky,
    "custom": UserFunction,
}
STEPS: dict[str, type[Record]] = {
    "foregrounds": Foregrounds,
    "telescope": Telescope,
    "wedge": Wedge,
    "reconstructor": Reconstruction,
}
SUMMARIES: dict[str, type[Record]] = {
    summary.kind: summary
    for summary in (
        *(PowerSpectrum1D, PowerSpectrum2D, CrossPower, Bispectrum),
        *(MinkowskiFunctionals, BubbleSizes, Moments, WaveletScattering, Maps),
    )
} | {"custom": UserFunction}
REQUIRED = ("prior", "sky", "campaign", "summary")
TABLES = (*REQUIRED, *STEPS, "inference", "calibration", "mock")
FILE_KEYS = ("template", "tables", "array", "sefd", "function", "weights")


class TrainingSet(CampaignSettings):
    size: Annotated[int, Field(ge=FEWEST_SIMULATIONS, le=seeds.MAX_INDEX)]
    """The number of simulations."""
    keep_skies: bool = True
    """False stores only summaries, so another telescope or summary needs new simulations."""


class CalibrationSet(Record):
    size: Annotated[int, Field(ge=1, le=seeds.MAX_INDEX)] = 300
    """Unseen skies, each with its own seed."""
    samples: Annotated[int, Field(ge=20, le=10_000)] = 500
    """From each one's posterior."""


class Mock(Record):
    parameters: dict[str, float] = Field(default_factory=dict)
    """The truth; by default each prior's median."""
    engine: Literal["21cmfast", "torch"] | None = None
    """By default that of [sky]."""
    samples: Annotated[Count, Field(ge=100, le=10_000_000)] = 20_000
    """From its posterior."""


class Recipe:
    """Every setting of a run, validated. Files that it names are looked for in `folder`."""

    def __init__(self, tables: Mapping[str, Any], folder: Path = Path()) -> None:
        self.tables, self._folder = deepcopy(dict(tables)), folder.resolve()
        for name, table in tables.items():
            if name not in ("seed", *TABLES):
                raise unknown(
                    "table" if isinstance(table, dict) else "key", name, ["seed", *TABLES]
                )
            if name != "seed" and not isinstance(table, dict):
                raise InputError(f"{name} must be a table; start it with [{name}]")
        for name in REQUIRED:
            if not tables.get(name):
                raise InputError(f"[{name}] is missing or empty; see docs/recipes.md")
        self.seed = seeds.check(tables.get("seed", 0))
        with within("prior"):
            self.prior = Prior(**tables["prior"])
        self.sky = self._of_kind("sky", tables["sky"], SKIES, default="simulator")
        with within("prior"):
            if hasattr(self.sky, "check"):
                self.sky.check(self.prior)
        self.steps = {
            n: self._build(n, step, tables[n]) for n, step in STEPS.items() if n in tables
        }
        if "reconstructor" in self.steps:
            with within("reconstructor"):
                self.steps["reconstructor"] = self.steps["reconstructor"].load()
        self.summaries = self._summaries(tables["summary"])
        self.campaign: TrainingSet = self._build("campaign", TrainingSet, tables["campaign"])
        if self.campaign.size < 2 * self.campaign.per_seed:
            raise InputError("[campaign] training needs two seeds or more; raise size")
        self.inference: Training = self._build("inference", Training, tables.get("inference", {}))
        self.calibration: CalibrationSet = self._build(
            "calibration", CalibrationSet, tables.get("calibration", {})
        )
        self.mock: Mock = self._build("mock", Mock, tables.get("mock", {}))
        with within("mock"):
            self.truth, self.mock_sky = self._truth(), self._mock_sky()

    @classmethod
    def load(cls, path: str | Path, overrides: Sequence[str] = ()) -> Recipe:
        """Read a TOML file, then apply overrides such as "campaign.size=500"."""
        return cls(read_tables(path, overrides), Path(path).parent)

    def changed(self, overrides: Sequence[str]) -> Recipe:
        return Recipe(overridden(self.tables, overrides), self._folder) if overrides else self

    @property
    def model(self) -> ForwardModel:
        return ForwardModel(self.sky, *self.steps.values())

    @property
    def summary(self) -> Concatenate:
        return Concatenate(*self.summaries.values())

    def rehearse(self) -> int | None:
        """Observe and summarise noise on the skies' grid, to find bad bins before simulating.

        Returns the summary's length; None for a user's simulator, whose grid is not known.
        """
        if not hasattr(self.sky, "geometry"):
            return None
        draws = self.prior.sample(1000, seed=0)
        points = [self.truth]
        if "redshift" in self.prior.names:
            redshifts = self.prior.named(draws)["redshift"].quantile(
                torch.linspace(0, 1, 9).double()
            )
            points = [self.truth | {"redshift": z} for z in redshifts.tolist()]
        lengths: dict[str, int] = {}
        for point in points:
            geometry = self.sky.geometry(point)
            cube = Cube.on(
                geometry,
                seeds.normal(geometry.shape, seeds.generator(0, "rehearsal"), torch.device("cpu")),
            )
            for name, step in self.steps.items():
                with within(name):
                    cube = ForwardModel(self.sky, step).observe(cube, seed=0)
            for name, summary in self.summaries.items():
                with within(name):
                    length = measure(summary, cube).values.shape[-1]
                    if lengths.setdefault(name, length) != length:
                        raise InputError(
                            "which bins hold modes changes with the redshift; use wider bins, or a "
                            "wedge with a fixed angle_deg"
                        )
        return sum(lengths.values())

    def _summaries(self, table: dict[str, Any]) -> dict[str, Any]:
        several = all(isinstance(value, dict) for value in table.values())
        named = (
            {f"summary.{name}": part for name, part in table.items()}
            if several
            else {"summary": table}
        )
        return {name: self._of_kind(name, part, SUMMARIES) for name, part in named.items()}

    def _of_kind(
        self, name: str, table: dict[str, Any], kinds: dict[str, type[Record]], default: str = ""
    ) -> Any:
        settings = dict(table)
        kind = settings.pop("kind", "custom" if "function" in table else default)
        if not kind:
            raise InputError(f"[{name}] kind is missing; choose from {', '.join(kinds)}")
        if str(kind) not in kinds:
            raise InputError(f"[{name}] {unknown('kind', kind, kinds)}")
        return self._build(name, kinds[kind], settings)

    def _build(self, name: str, record: type[Record], table: dict[str, Any]) -> Any:
        settings = dict(table)
        for key in FILE_KEYS:
            value = settings.get(key)
            if (
                isinstance(value, str)
                and (self._folder / (value.rpartition(":")[0] or value)).is_file()
            ):
                settings[key] = str(self._folder / value)
        with within(name):
            return record(**settings)

    def _truth(self) -> dict[str, float]:
        names = self.prior.names
        for name in self.mock.parameters.keys() - set(names):
            raise InputError(f"parameters: {unknown('varied parameter', name, names)}")
        truth = self.prior.medians | self.mock.parameters
        for name, (low, high) in self.prior.bounds.items():
            if not low <= truth[name] <= high:
                raise InputError(
                    f"parameters: {name} = {truth[name]:g} lies outside its prior; "
                    f"choose a value from {low:g} to {high:g}"
                )
        return truth

    def _mock_sky(self) -> Any:
        if self.mock.engine is None:
            return self.sky
        if not isinstance(self.sky, Simulator):
            raise InputError("engine applies only to the 21cmFAST simulator; leave it out")
        tables = self.sky.tables if self.mock.engine == "torch" else None
        return self.sky.replace(engine=self.mock.engine, tables=tables)
