"""The torch engine, as a `Simulator` sees it. Its physics is in `sky.fast`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from eorml.cube import Cube
from eorml.plumbing.arrays import choose_device
from eorml.plumbing.errors import InputError
from eorml.sky import luminosity, states
from eorml.sky.fast.settings import Inputs, Settings
from eorml.sky.fast.templates import template_for
from eorml.sky.parameters import Physics, canonical
from eorml.sky.request import Columns, Engine, Request, Values


def reference_engine() -> Engine:
    """21cmFAST. It is imported late, so that the torch engine runs without it."""
    try:
        return import_module("eorml.sky.reference").ReferenceEngine()
    except ImportError as error:
        raise InputError(f"21cmFAST cannot be imported ({error}); run `eorml doctor`") from None


@dataclass(frozen=True)
class TorchEngine(Engine):
    tables: Path | None
    device_name: str
    cache_bytes: int
    borrowed: bool
    """Whether its initial conditions are 21cmFAST's."""

    @property
    def can_crash(self) -> bool:
        return self.borrowed

    def device(self) -> torch.device:
        return choose_device(self.device_name)

    def default_physics_version(self) -> str:
        return reference_engine().default_physics_version() if self.borrowed else "4.1"

    def settings(self, request: Request, values: Values) -> Settings:
        return _inputs(request).split(request, values, {}, 1, self.tables)[0]

    def physics(self, request: Request, values: Values) -> Physics:
        physics = template_for(request).physics
        return replace(physics, turnover_is_mass=values.get("M_MIN_in_Mass", True))

    def resolved(self, request: Request, values: Values) -> dict[str, Any]:
        self.settings(request, values)
        return _inputs(request).resolved(values)

    def versions(self, request: Request) -> dict[str, str]:
        versions = {"engine_version": template_for(request).integrator.VERSION}
        if request.physics_version != "4.1":
            versions["physics_version"] = request.physics_version
        return versions

    def require_variable(self, request: Request, names: Sequence[str]) -> None:
        _inputs(request).require_variable(request, names)

    def batches(self, request: Request, names: Sequence[str]) -> bool:
        return all(canonical(name) in _inputs(request).sources for name in names)

    def peak_bytes(self, request: Request, values: Values, rows: int, seeds: int) -> float:
        integrator, settings = template_for(request).integrator, self.settings(request, values)
        return integrator.peak_bytes(request, settings, rows, seeds, self.device())

    def distinct_seed(self, request: Request, values: Values, seed: int, pool: int) -> int:
        return states.in_pool(seed, pool) if self.borrowed else seed

    def simulate(
        self, request: Request, values: Values, columns: Columns, seeds: Sequence[int]
    ) -> Cube:
        template = template_for(request)
        settings, table = _inputs(request).split(request, values, columns, len(seeds), self.tables)
        return template.integrator.simulate(
            request,
            settings,
            table[:, : len(template.inputs.sources)],
            seeds,
            device=self.device(),
            cache_bytes=self.cache_bytes,
            borrowed=self.borrowed,
        )

    def luminosity_function(
        self, request: Request, values: Values, columns: Columns, rows: int
    ) -> Tensor:
        inputs = _inputs(request)
        settings, table = inputs.split(request, values, columns, rows, self.tables)
        sources = dict(zip(inputs.sources, table.to(self.device()).unbind(1), strict=True))
        return luminosity.log10_density(settings, sources)


def _inputs(request: Request) -> Inputs:
    """The template's inputs. The luminosity function reads t_STAR even if the sky does not."""
    inputs = template_for(request).inputs
    if "uv_luminosity_function" in request.observables and "t_STAR" not in inputs.sources:
        return _with_timescale(inputs)
    return inputs


@cache
def _with_timescale(inputs: Inputs) -> Inputs:
    return replace(inputs, sources={**inputs.sources, "t_STAR": 0.5})
