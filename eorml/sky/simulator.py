"""The simulator of clean skies, on either engine."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import torch
from pydantic import AfterValidator, Field, PrivateAttr, model_validator

from eorml.cube import Cube
from eorml.geometry import Geometry
from eorml.observables import Observable
from eorml.plumbing.errors import InputError, RangeError
from eorml.plumbing.record import Device, Interval, NonNegative, Positive, Record
from eorml.plumbing.seeds import check as checked_seed
from eorml.prior import Prior, by_name, rows_of
from eorml.protocols import Sky
from eorml.sky import histories
from eorml.sky.parameters import OURS, Physics, canonical, canonical_inputs
from eorml.sky.ranges import Range, require_given
from eorml.sky.request import (
    HISTORY_REACH,
    MAGNITUDES,
    UV_REDSHIFTS,
    Columns,
    Engine,
    Request,
    cosmology_of,
    count_slices,
)
from eorml.sky.torch_engine import TorchEngine, reference_engine

REDSHIFTS = Range(0, 50, above=True)
ANY_REDSHIFT = 8.0  # Stands in for a redshift that is a parameter, where it makes no difference.
MOST_SLICES = 100_000

ObservableName = Literal[
    "neutral_fraction",
    "global_signal_mk",
    "spin_temperature_k",
    "kinetic_temperature_k",
    "optical_depth",
    "uv_luminosity_function",
]


class Simulator(Record, Sky):
    """Coeval boxes or light cones of 21-cm brightness.

    >>> sky = Simulator(cells=16, box_mpc=48, redshift=8.0, engine="torch")
    >>> sky({"log10_f_esc10": [-1.2, -1.0]}, seed=1).brightness_mk.shape
    torch.Size([2, 16, 16, 16])

    Both engines keep the matter fields of the latest seed, so loop over θ inside seeds.
    """

    template: str = "simple"
    """A 21cmFAST template: a name, or the path of a TOML file."""
    cells: int = Field(ge=4, le=2048)
    """Cells along each side of the box."""
    box_mpc: Positive
    """The side of the box."""
    redshift: Positive | None = None
    """Makes a coeval box. Leave it out if `redshift` is among the parameters."""
    redshift_range: Interval | None = None
    """Makes a light cone."""
    engine: Literal["21cmfast", "torch"] = "21cmfast"
    """Either "21cmfast" or "torch"."""
    dvdr: bool | None = None
    """The velocity-gradient correction. As in 21cmFAST, only light cones have it by default."""
    rsd: bool = False
    """Moves each cell along the line of sight into redshift space, as 21cmFAST's `apply_rsds`."""
    fixed: dict[str, bool | int | float | str] = Field(default_factory=dict)
    """Parameters and other 21cmFAST inputs that replace the template's values."""
    observables: Annotated[Sequence[ObservableName], AfterValidator(tuple)] = ()
    """Histories, the optical depth or the UV luminosity function, to come with each sky."""
    initial_conditions: Literal["own", "21cmfast"] = "own"
    """With "21cmfast", the torch engine starts from 21cmFAST's realisation of the seed."""
    physics_version: Literal["4.1", "4.3"] | None = None
    """The 21cmFAST whose physics to follow: the installed one if it is called, or else 4.1."""
    tables: Path | None = None
    """A file from `save_tables`, for a cosmology other than the default without 21cmFAST."""
    device: Device = "auto"
    """Where the torch engine runs."""
    cache_gb: NonNegative = 2.0
    """The most that the torch engine keeps of the latest seed's fields."""

    _engine: Engine = PrivateAttr()
    _request: Request = PrivateAttr()
    _fixed: dict[str, Any] = PrivateAttr()
    _first_light: float = PrivateAttr()

    @classmethod
    def _explain_unknown(cls, key: str) -> str:
        if key in OURS or key != key.lower():
            return f"'{key}' is not a setting of the simulator; put 21cmFAST's inputs in `fixed`"
        return super()._explain_unknown(key)

    @model_validator(mode="after")
    def _prepare(self) -> Self:
        if self.redshift and self.redshift_range:
            raise InputError("give redshift for a box or redshift_range for a light cone, not both")
        if "redshift" in self.fixed:
            raise InputError("redshift is a setting of its own; take it out of `fixed`")
        redshifts = self.redshift_range or (self.redshift or ANY_REDSHIFT,)
        REDSHIFTS.require("redshift", np.array(redshifts))
        self._fixed = canonical_inputs(self.fixed)
        require_given(self._fixed)
        self._engine = self._chosen_engine()
        self._request = Request(
            self.template,
            self.cells,
            self.box_mpc,
            redshifts[0],
            slices=None,
            dvdr=bool(self.redshift_range) if self.dvdr is None else self.dvdr,
            rsd=self.rsd,
            physics_version=self.physics_version or self._engine.default_physics_version(),
            observables=tuple(sorted(set(self.observables))),
        )
        # A light cone's length needs the cosmology, which a plain box gives.
        box = replace(self._request, dvdr=False) if self.redshift_range else self._request
        inputs = self._engine.resolved(box, self._fixed)
        self._first_light = inputs.get("Z_HEAT_MAX", math.inf)
        if self.redshift or self.redshift_range:
            self._require_sources_at(redshifts[-1])
        if self.redshift_range:
            slices = count_slices(self.redshift_range, box.cell_mpc, cosmology_of(inputs))
            Range(2, MOST_SLICES).require("the light cone's number of slices", slices)
            self._request = replace(self._request, slices=slices)
            self.geometry()  # The engine checks the cone's nodes too.
        for name in self.observables:
            if needs := self._physics(self._request, self._fixed).missing_for(name):
                raise InputError(f"the observable {name} needs {needs}; change the physics")
        return self

    def _chosen_engine(self) -> Engine:
        if self.engine == "torch":
            borrowed = self.initial_conditions == "21cmfast"
            return TorchEngine(self.tables, self.device, int(self.cache_gb * 1e9), borrowed)
        if self.tables:
            raise InputError("tables are for engine 'torch'; leave them out")
        return reference_engine()

    def replace(self, **changes: Any) -> Self:
        """A copy with some settings changed. On another engine, it keeps the same physics."""
        if changes.get("engine", self.engine) != self.engine:
            changes.setdefault("physics_version", self._request.physics_version)
        return super().replace(**changes)

    def __call__(self, parameters: Mapping[str, Any] | None = None, *, seed: int) -> Cube:
        """The sky of `seed`. Parameters given as equally long arrays make a batch."""
        rows, batched = rows_of(parameters)
        columns = {name: np.array([row[name] for row in rows]) for name in rows[0]}
        cubes = self.batch(columns, [seed] * len(rows))
        return cubes if batched else cubes[0]

    def batch(self, parameters: Mapping[str, np.ndarray], seeds: Sequence[int]) -> Cube:
        """A sky for each row of the parameters' arrays. Rows that share a seed are consecutive."""
        columns = {name: np.asarray(one) for name, one in canonical_inputs(parameters).items()}
        if not len(seeds) or any(column.shape != (len(seeds),) for column in columns.values()):
            raise InputError("a batch needs a seed for each row, and a 1D array for each parameter")
        if len(set(columns.get("redshift", ()))) > 1:
            raise InputError("the skies of a batch share one redshift; make one call for each")
        request = self._at(columns.pop("redshift")[0] if "redshift" in columns else None)
        require_given(self._fixed | columns)
        seeds = [checked_seed(seed) for seed in seeds]
        cubes = self._engine.simulate(request, self._fixed, columns, seeds)
        truths = cubes.neutral_fraction, cubes.spin_temperature_k
        observables = self._observables(cubes, request, columns, seeds)
        return Cube.on(cubes.geometry, cubes.brightness_mk, *truths, observables)

    def _observables(
        self, cubes: Cube, request: Request, columns: Columns, seeds: Sequence[int]
    ) -> dict[str, Observable]:
        """Those that were asked for, or else the histories that a light cone has anyway."""
        found = dict(cubes.observables) if request.slices and not self.observables else {}
        if request.history:
            means = cubes.observables or histories.from_boxes(
                self._engine, request, self._fixed, columns, seeds
            )
            helium = (self._fixed | dict(columns)).get("Y_He", histories.HELIUM_BY_MASS)
            found = histories.asked_for(means, request, cubes.cosmology, helium)
        if "uv_luminosity_function" in self.observables:
            slopes = (self._fixed | dict(columns)).get("ALPHA_STAR", 0.5)
            Range(-1, above=True).require("ALPHA_STAR", slopes, "the luminosity function's range,")
            density = self._engine.luminosity_function(request, self._fixed, columns, len(seeds))
            axes = {"redshift": UV_REDSHIFTS, "magnitude": MAGNITUDES}
            found["uv_luminosity_function"] = Observable(density, axes)
        return found

    def geometry(self, parameters: Mapping[str, Any] | None = None) -> Geometry:
        """The grid of the sky with these parameters, without simulating it."""
        request, values = self._resolve(by_name(parameters))
        inputs = self._inputs(request, values)
        cosmology = cosmology_of(inputs)
        if request.slices:
            redshifts = tuple(replace(request, rsd=False).cone(cosmology).redshifts.tolist())
        else:
            redshifts = (request.redshift,) * int(self.cells * inputs.get("NON_CUBIC_FACTOR", 1))
        shape = (self.cells, self.cells, len(redshifts))
        return Geometry(shape, request.cell_mpc, redshifts, cosmology)

    def check(self, prior: Prior) -> None:
        """Refuse a prior with a parameter that is unknown, fixed, out of range or ignored."""
        for name in prior.names:
            if canonical(name) in self._fixed or (name == "redshift" and self.redshift):
                raise InputError(f"{name} is both fixed and in the prior; keep one")
        central = prior.medians
        physics = self._physics(*self._resolve(central))
        for name in prior.names:
            if needs := physics.missing_for(name):
                raise InputError(
                    f"{name} changes nothing in template '{self.template}': it needs {needs}. "
                    "Change the physics, or take it out of the prior"
                )
        self._engine.require_variable(self._request, prior.names)
        for extreme in prior.sample(1000, seed=0).aminmax(dim=0):
            for name, value in zip(prior.names, extreme.tolist(), strict=True):
                self.geometry(central | {name: value})

    def batches(self, names: tuple[str, ...]) -> bool:
        """Whether one call with many values of these parameters beats a call for each."""
        return self._engine.batches(self._request, names)

    @property
    def can_crash(self) -> bool:
        return self._engine.can_crash

    def runs_on(self) -> torch.device:
        return self._engine.device()

    def peak_bytes(self, parameters: Mapping[str, Any], batch: int, seeds: int = 1) -> float:
        """Roughly the most memory that a call takes, leaving out the torch engine's cache."""
        return self._engine.peak_bytes(*self._resolve(parameters), batch, seeds)

    def distinct_seed(self, seed: int, pool: int) -> int:
        return self._engine.distinct_seed(self._request, self._fixed, seed, pool)

    def for_one_visit(self) -> Self:
        # A history may visit the seed once for each node.
        return self if self._request.history else self.replace(cache_gb=0)

    def save_tables(self, path: str | Path) -> None:
        """Write the torch engine's tables, to pass as `tables` on another machine."""
        engine = TorchEngine(self.tables, "cpu", 0, borrowed=False)
        engine.settings(self._request, self._fixed).tables.save(path)

    def describe(self) -> dict[str, Any]:
        """The settings, the engine's version and every input that the template resolves to."""
        settings = super().describe() | {"dvdr": self._request.dvdr}
        for without_effect in ("fixed", "device", "cache_gb", "tables", "physics_version"):
            del settings[without_effect]
        settings["observables"] = list(self._request.observables)
        for newer in ("rsd", "observables"):
            if not settings[newer]:
                del settings[newer]  # Campaigns from before this setting must still match.
        inputs = self._inputs(self._request, self._fixed)
        return settings | self._engine.versions(self._request) | {"inputs": inputs}

    def _inputs(self, request: Request, values: Mapping[str, Any]) -> dict[str, Any]:
        """Every input, without the advice that 21cmFAST gave when this simulator was built."""
        with warnings.catch_warnings(action="ignore"):
            return self._engine.resolved(request, values)

    def _physics(self, request: Request, values: Mapping[str, Any]) -> Physics:
        luminosity = "uv_luminosity_function" in self.observables
        physics = self._engine.physics(request, values)
        return replace(physics, dvdr=request.dvdr, luminosity=luminosity)

    def _resolve(self, parameters: Mapping[str, Any]) -> tuple[Request, dict[str, Any]]:
        values = self._fixed | canonical_inputs(parameters)
        require_given(values)
        return self._at(values.pop("redshift", None)), values

    def _at(self, redshift: float | None) -> Request:
        """The request for a sky whose parameters give this redshift, or none."""
        if redshift is None:
            if not (self.redshift or self.redshift_range):
                raise InputError(
                    "no redshift: set redshift or redshift_range, or make it a parameter"
                )
            return self._request
        if self.redshift_range:
            raise InputError("redshift is a parameter of coeval boxes only; drop redshift_range")
        REDSHIFTS.require("redshift", redshift)
        self._require_sources_at(redshift)
        return replace(self._request, redshift=float(redshift))

    def _require_sources_at(self, redshift: float) -> None:
        """Before Z_HEAT_MAX, 21cmFAST ionises the gas with the sources of Z_HEAT_MAX itself."""
        if self._first_light < min(redshift, HISTORY_REACH[1]):
            raise RangeError(
                f"redshift {redshift:g} lies before Z_HEAT_MAX = {self._first_light:g}, where the "
                "sources are switched on; raise Z_HEAT_MAX"
            )
