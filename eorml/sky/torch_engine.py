"""The torch engine, as a `Simulator` sees it. Its physics is in `sky.fast`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from astropy.cosmology import FLRW

from eorml.cube import Cube
from eorml.plumbing.arrays import choose_device
from eorml.plumbing.errors import InputError
from eorml.sky.fast.settings import Settings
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
        return template_for(request).inputs.split(request, values, {}, 1, self.tables)[0]

    def cosmology(self, request: Request, values: Values) -> FLRW:
        return self.settings(request, values).cosmology

    def physics(self, request: Request, values: Values) -> Physics:
        return replace(template_for(request).physics, dvdr=request.dvdr)

    def describe(self, request: Request, values: Values) -> dict[str, Any]:
        template = template_for(request)
        described = {
            "engine_version": template.integrator.VERSION,
            "inputs": template.inputs.resolved(values),
        }
        if request.physics_version != "4.1":
            described["physics_version"] = request.physics_version
        return described

    def require_variable(self, request: Request, names: Sequence[str]) -> None:
        template_for(request).inputs.require_variable(request, names)

    def batches(self, request: Request, names: Sequence[str]) -> bool:
        return all(canonical(name) in template_for(request).inputs.sources for name in names)

    def peak_bytes(self, request: Request, values: Values, rows: int, seeds: int) -> float:
        integrator, settings = template_for(request).integrator, self.settings(request, values)
        return integrator.peak_bytes(request, settings, rows, seeds, self.device())

    def distinct_seed(self, request: Request, values: Values, seed: int, pool: int) -> int:
        return seed

    def simulate(
        self, request: Request, values: Values, columns: Columns, seeds: Sequence[int]
    ) -> Cube:
        template = template_for(request)
        settings, sources = template.inputs.split(request, values, columns, len(seeds), self.tables)
        return template.integrator.simulate(
            request,
            settings,
            sources,
            seeds,
            device=self.device(),
            cache_bytes=self.cache_bytes,
            borrowed=self.borrowed,
        )
