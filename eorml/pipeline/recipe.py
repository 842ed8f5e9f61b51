"""A TOML recipe, read into the same records that Python users build."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import torch

from eorml.campaign.campaign import bands_of
from eorml.campaign.design import Role
from eorml.compression.compressor import Compressor
from eorml.compression.imnn import require_enough
from eorml.cube import Cube
from eorml.diagnostics.forecast import steps_for
from eorml.forward import ForwardModel
from eorml.inference.settings import LIKELIHOODS, Training
from eorml.instrument.foregrounds import Foregrounds
from eorml.instrument.telescope import Telescope
from eorml.instrument.wedge import Wedge
from eorml.io.library import Library
from eorml.pipeline.learned import Imnn, Reconstructed, with_stand_ins
from eorml.pipeline.network import Compression, Reconstruction
from eorml.pipeline.sections import (
    CalibrationSet,
    Fiducial,
    FisherSet,
    Mock,
    NeutralFraction,
    TrainingSet,
)
from eorml.pipeline.toml import overridden, read_tables, within
from eorml.pipeline.user_code import UserFunction
from eorml.plumbing import seeds
from eorml.plumbing.errors import InputError, unknown
from eorml.plumbing.record import Record
from eorml.prior import Prior
from eorml.protocols import as_summary
from eorml.sky.gaussian import GaussianSky
from eorml.sky.simulator import Simulator
from eorml.summaries.combined import Concatenate
from eorml.summaries.kinds import KINDS
from eorml.summaries.maps import Maps

SKIES: dict[str, type[Record]] = {
    "simulator": Simulator,
    "gaussian": GaussianSky,
    "library": Library,
    "custom": UserFunction,
}
STEPS: dict[str, type[Record]] = {
    "foregrounds": Foregrounds,
    "telescope": Telescope,
    "wedge": Wedge,
    "reconstructor": Reconstruction,
}
PLAIN: dict[str, type[Record]] = {**KINDS, "compressor": Compression, "custom": UserFunction}
SUMMARIES: dict[str, type[Record]] = {**PLAIN, "reconstructed": Reconstructed, "imnn": Imnn}
REQUIRED = ("prior", "sky", "campaign", "summary")
TABLES = (
    *REQUIRED,
    *STEPS,
    "inference",
    "neutral_fraction",
    "fiducial",
    "calibration",
    "mock",
    "fisher",
)
FILE_KEYS = ("template", "tables", "array", "sefd", "function", "weights", "table")
SMALLEST_MAP = 64  # Fewer cells than this are treated as any other entries.


class Recipe:
    """Every setting of a run, validated. Files that it names are looked for in `folder`."""

    def __init__(self, tables: Mapping[str, Any], folder: Path = Path()) -> None:
        self.tables, self.folder = deepcopy(dict(tables)), folder.resolve()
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
        self.inference = self._inference(tables.get("inference", {}))
        self.neutral_fraction: NeutralFraction | None = None
        if "neutral_fraction" in tables:
            table = tables["neutral_fraction"]
            self.neutral_fraction = self._build("neutral_fraction", NeutralFraction, table)
        self.fiducial: Fiducial = self._build("fiducial", Fiducial, tables.get("fiducial", {}))
        with within("fiducial"):
            self.fiducial_point = self._point(self.fiducial.parameters)
        self.fisher: FisherSet = self._build("fisher", FisherSet, tables.get("fisher", {}))
        self.calibration: CalibrationSet = self._build(
            "calibration", CalibrationSet, tables.get("calibration", {})
        )
        self.mock: Mock = self._build("mock", Mock, tables.get("mock", {}))
        with within("mock"):
            self.truth, self.mock_sky = self._point(self.mock.parameters), self._mock_sky()
        self.mock_steps = self.steps
        if self.mock.foregrounds:
            unmodelled = self._build("mock.foregrounds", Foregrounds, self.mock.foregrounds)
            self.mock_steps = {"unmodelled foregrounds": unmodelled} | self.steps

    @classmethod
    def load(cls, path: str | Path, overrides: Sequence[str] = ()) -> Recipe:
        """Read a TOML file, then apply overrides such as "campaign.size=500"."""
        return cls(read_tables(path, overrides), Path(path).parent)

    def changed(self, overrides: Sequence[str]) -> Recipe:
        return Recipe(overridden(self.tables, overrides), self.folder) if overrides else self

    @property
    def model(self) -> ForwardModel:
        return ForwardModel(self.sky, *self.steps.values())

    @property
    def summary(self) -> Concatenate:
        return Concatenate(*self.summaries.values())

    @property
    def summary_names(self) -> list[str]:
        return [name.removeprefix("summary.") for name in self.summaries]

    def campaigns(self) -> dict[Role, dict[str, Any]]:
        """The arguments of `simulate` that differ between the run's campaigns, quickest first."""
        training = self.campaign.model_dump(exclude={"keep_skies"})
        fresh = training | {"per_seed": 1}
        campaigns: dict[Role, dict[str, Any]] = {
            "mock": fresh | {"size": 1, "max_failed_fraction": 0, "at": self.truth},
            "training": training | {"one_sky": self.inference.mean == "realisation"},
            "calibration": fresh | {"size": self.calibration.size},
        }
        if self.inference.method == "classical":
            campaigns["fiducial"] = fresh | {"size": self.fiducial.size, "at": self.fiducial_point}
        if isinstance(self.sky, Library):
            del campaigns["mock"]["at"]
            campaigns["calibration"]["size"] = max(
                1, min(self.calibration.size, self.sky.size("calibration"))
            )
        return campaigns

    def lengths(self) -> dict[str, int]:
        """Each summary's, from observing noise on the skies' grid, which finds bad bins early.

        It is empty for a user's simulator, whose grid is not known.
        """
        if self.model.sky.geometry(self.truth) is None:
            return {}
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
            for name, summary in with_stand_ins(self).summaries.items():
                with within(name):
                    length = as_summary(summary)(cube).values.shape[-1]
                    if lengths.setdefault(name, length) != length:
                        raise InputError(
                            "which bins hold modes changes with the redshift; use wider bins, or a "
                            "wedge with a fixed angle_deg"
                        )
        return lengths

    def require_fisher(self, lengths: dict[str, int]) -> None:
        names, skies = self.summary_names, self.fisher.skies
        entries_of = dict(zip(names, lengths.values(), strict=False))
        with within("fisher"):
            if isinstance(self.sky, Library):
                raise InputError("a library has no skies at chosen θ, as a forecast needs")
            steps_for(self.prior, self.fisher.steps)
            for group in [*([name] for name in names), *self.fisher.combinations]:
                for name in set(group) - set(names):
                    raise unknown("summary", name, names)
                if (needed := 2 * sum(entries_of.get(name, 0) for name in group)) > skies:
                    raise InputError(
                        f"{' + '.join(group)} has {needed // 2} entries; "
                        f"use skies = {needed} or more"
                    )

    def rehearse(self) -> None:
        """Refuse, before simulating, what inference would refuse later."""
        lengths = self.lengths()
        if "fisher" in self.tables:
            self.require_fisher(lengths)
        if not lengths:
            return
        geometry = self.sky.geometry(self.truth)
        if self.neutral_fraction:
            with within("neutral_fraction"):
                if not isinstance(self.sky, Simulator):
                    raise InputError("this sky has no neutral fraction; leave the table out")
                if self.neutral_fraction.redshift_edges:
                    bands_of(np.array([geometry.redshifts]), self.neutral_fraction.redshift_edges)
        entries = sum(lengths.values())
        with within("inference"):
            self.inference.require_entries(entries)
        if "fiducial" in self.campaigns():
            with within("fiducial"):
                self.inference.require_fiducial(self.fiducial.size, entries)

    def _inference(self, table: dict[str, Any]) -> Training:
        """The settings, with the shape of any maps for a convolutional network."""
        settings = self._build("inference", Training, table)
        for position, (name, summary) in enumerate(self.summaries.items()):
            large = isinstance(summary, Maps) and math.prod(summary.shape) >= SMALLEST_MAP
            if large and settings.method not in LIKELIHOODS and not settings.map_shape:
                if position:
                    raise InputError(f"[{name}] maps must be the first summary; move this table up")
                return settings.replace(map_shape=(summary.sections, *summary.shape))
        return settings

    def _summaries(self, table: dict[str, Any]) -> dict[str, Any]:
        several = all(isinstance(value, dict) for value in table.values())
        named = (
            {f"summary.{name}": part for name, part in table.items()}
            if several
            else {"summary": table}
        )
        return {name: self._summary(name, part, SUMMARIES) for name, part in named.items()}

    def _summary(self, name: str, table: dict[str, Any], kinds: dict[str, type[Record]]) -> Any:
        summary = self._of_kind(name, table, kinds)
        inner = [self._summary(f"{name}.of", part, PLAIN) for part in getattr(summary, "of", ())]
        with within(name):
            if isinstance(summary, Imnn):
                require_enough(summary.skies, summary.pairs, len(self.prior))
            if inner:
                return summary.around(Concatenate(*inner) if len(inner) > 1 else inner[0])
            return Compressor.load(summary.weights) if isinstance(summary, Compression) else summary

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
                and (self.folder / (value.rpartition(":")[0] or value)).is_file()
            ):
                settings[key] = str(self.folder / value)
        with within(name):
            return record(**settings)

    def _point(self, parameters: dict[str, float]) -> dict[str, float]:
        names = self.prior.names
        for name in parameters.keys() - set(names):
            raise InputError(f"parameters: {unknown('varied parameter', name, names)}")
        truth = self.prior.medians | parameters
        for name, (low, high) in self.prior.bounds.items():
            if not low <= truth[name] <= high:
                raise InputError(
                    f"parameters: {name} = {truth[name]:g} lies outside its prior; "
                    f"choose a value from {low:g} to {high:g}"
                )
        return truth

    def _mock_sky(self) -> Any:
        if isinstance(self.sky, Library) and self.mock.parameters:
            raise InputError("a library's mock is one of its held-out cubes; leave out parameters")
        if self.mock.engine is None:
            return self.sky
        if not isinstance(self.sky, Simulator):
            raise InputError("engine applies only to the 21cmFAST simulator; leave it out")
        tables = self.sky.tables if self.mock.engine == "torch" else None
        return self.sky.replace(engine=self.mock.engine, tables=tables)
