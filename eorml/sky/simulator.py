"""The simulator of clean skies, on either engine."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, Self

from astropy.cosmology import FLRW
from pydantic import Field, PrivateAttr, model_validator

from eorml.cube import Cube
from eorml.geometry import Geometry
from eorml.plumbing import seeds
from eorml.plumbing.arrays import choose_device
from eorml.plumbing.errors import InputError
from eorml.plumbing.record import Device, Interval, NonNegative, Positive, Record
from eorml.prior import Prior, by_name, rows_of
from eorml.protocols import Sky
from eorml.sky.fast import engine as fast
from eorml.sky.fast.settings import require_variable, resolved, split_inputs
from eorml.sky.parameters import OURS, Physics, canonical, canonical_inputs
from eorml.sky.request import Cone, Request, count_slices

HIGHEST_REDSHIFT = 50.0


def _reference() -> Any:
    """The 21cmFAST adapter. It is imported late, so the torch engine runs without it."""
    try:
        return import_module("eorml.sky.reference")
    except ImportError as error:
        raise InputError(f"21cmFAST cannot be imported ({error}); run `eorml doctor`") from None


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
    fixed: dict[str, bool | int | float | str] = Field(default_factory=dict)
    """Parameters and other 21cmFAST inputs that replace the template's values."""
    initial_conditions: Literal["own", "21cmfast"] = "own"
    """With "21cmfast", the torch engine starts from 21cmFAST's realisation of the seed."""
    tables: Path | None = None
    """A file from `save_tables`, for a cosmology other than the default without 21cmFAST."""
    device: Device = "auto"
    """Where the torch engine runs."""
    cache_gb: NonNegative = 2.0
    """The most that the torch engine keeps of the latest seed's fields."""

    _slices: int | None = PrivateAttr(None)

    @classmethod
    def _explain_unknown(cls, key: str) -> str:
        if key in OURS or key != key.lower():
            return f"'{key}' is not a setting of the simulator; put 21cmFAST's inputs in `fixed`"
        return super()._explain_unknown(key)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.redshift and self.redshift_range:
            raise InputError("give redshift for a box or redshift_range for a light cone, not both")
        if self.engine == "21cmfast" and self.tables:
            raise InputError("tables are for engine 'torch'; leave them out")
        if "redshift" in self.fixed:
            raise InputError("redshift is a setting of its own; take it out of `fixed`")
        for redshift in self.redshift_range or ():
            _check_redshift(redshift)
        request = Request(
            self.template, self.cells, self.box_mpc, self.redshift or 8.0, None, False
        )
        cosmology = self._cosmology(request, canonical_inputs(self.fixed))
        if self.redshift_range:
            self._slices = count_slices(self.redshift_range, request.cell_mpc, cosmology)
        return self

    def __call__(self, parameters: Mapping[str, Any] | None = None, *, seed: int) -> Cube:
        """The sky of `seed`. Parameters given as equally long arrays make a batch."""
        seed = seeds.check(seed)
        rows, batched = rows_of(parameters)
        requests, values = zip(*(self._resolve(row) for row in rows), strict=True)
        if len(set(requests)) > 1:
            raise InputError("the skies of a batch share one redshift; make one call for each")
        if self.engine == "torch":
            settings, sources = split_inputs(requests[0], values, self.tables)
            cube = fast.simulate(
                requests[0],
                settings,
                sources,
                seed,
                device=choose_device(self.device),
                cache_bytes=int(self.cache_gb * 1e9),
                borrowed=self.initial_conditions == "21cmfast",
            )
            return cube if batched else cube[0]
        cubes = [_reference().simulate(requests[0], row, seed) for row in values]
        return Cube.stack(cubes) if batched else cubes[0]

    def geometry(self, parameters: Mapping[str, Any] | None = None) -> Geometry:
        """The grid of the sky with these parameters, without simulating it."""
        request, values = self._resolve(by_name(parameters))
        with warnings.catch_warnings(action="ignore"):
            cosmology = self._cosmology(request, values)
        if request.slices:
            cone = Cone(request.redshift, request.slices, request.cell_mpc, cosmology)
            redshifts = tuple(cone.redshifts.tolist())
        else:
            redshifts = (request.redshift,) * int(self.cells * values.get("NON_CUBIC_FACTOR", 1))
        shape = (self.cells, self.cells, len(redshifts))
        return Geometry(shape, request.cell_mpc, redshifts, cosmology)

    def check(self, prior: Prior) -> None:
        """Refuse a prior with a parameter that is unknown, fixed, out of range or ignored."""
        fixed = canonical_inputs(self.fixed)
        draws = prior.sample(1000, seed=0)
        central = prior.medians
        for name in prior.names:
            if canonical(name) in fixed or (name == "redshift" and self.redshift):
                raise InputError(f"{name} is both fixed and in the prior; keep one")
        request, values = self._resolve(central)
        physics = self._physics(request, values)
        for name in prior.names:
            if needs := physics.missing_for(name):
                raise InputError(
                    f"{name} changes nothing in template '{self.template}': it needs {needs}. "
                    "Change the physics, or take it out of the prior"
                )
        if self.engine == "torch":
            require_variable(prior.names)
        for extreme in (draws.amin(0), draws.amax(0)):
            for name, value in zip(prior.names, extreme.tolist(), strict=True):
                self.geometry(central | {name: value})

    def batches(self, names: tuple[str, ...]) -> bool:
        """Whether one call with many values of these parameters beats a call for each."""
        return self.engine == "torch" and "redshift" not in names

    def peak_bytes(self, parameters: Mapping[str, Any], batch: int, seeds: int = 1) -> float:
        """Roughly the most memory that a call takes, leaving out the torch engine's cache."""
        request, values = self._resolve(parameters)
        if self.engine == "torch":
            sky_bytes = 8 * batch * self.geometry(parameters).voxels
            return sky_bytes + fast.peak_bytes(
                request, split_inputs(request, [values], self.tables)[0]
            )
        return _reference().peak_bytes(request, values)

    def save_tables(self, path: str | Path) -> None:
        """Write the torch engine's cosmological tables, to pass as `tables` on another machine."""
        request, values = self._resolve({} if self.redshift_range else {"redshift": 8.0})
        split_inputs(request, [values], self.tables)[0].tables.save(path)

    def describe(self) -> dict[str, Any]:
        """The settings, the engine's version and every input that the template resolves to."""
        request, values = self._resolve({} if self.redshift_range else {"redshift": 8.0})
        settings = super().describe() | {"dvdr": request.dvdr}
        for without_effect in ("fixed", "device", "cache_gb", "tables"):
            del settings[without_effect]
        if self.engine == "torch":
            version, inputs = fast.VERSION, resolved(values)
        else:
            with warnings.catch_warnings(action="ignore"):
                built = _reference().build_inputs(request, values)
            version, inputs = _reference().VERSION, _reference().resolved(built)
        return settings | {"engine_version": version, "inputs": inputs}

    def _resolve(self, parameters: Mapping[str, Any]) -> tuple[Request, dict[str, Any]]:
        values = canonical_inputs(self.fixed) | canonical_inputs(parameters)
        if self.redshift_range and "redshift" in values:
            raise InputError("redshift is a parameter of coeval boxes only; drop redshift_range")
        lowest = self.redshift_range[0] if self.redshift_range else self.redshift
        if (redshift := values.pop("redshift", lowest)) is None:
            raise InputError("no redshift: set redshift or redshift_range, or make it a parameter")
        _check_redshift(redshift)
        dvdr = bool(self.redshift_range) if self.dvdr is None else self.dvdr
        return Request(
            self.template, self.cells, self.box_mpc, redshift, self._slices, dvdr
        ), values

    def _cosmology(self, request: Request, values: dict[str, Any]) -> FLRW:
        """The cosmology of these inputs. Getting it makes the engine validate all of them."""
        if self.engine == "torch":
            return split_inputs(request, [values], self.tables)[0].cosmology
        return _reference().cosmology(_reference().build_inputs(request, values))

    def _physics(self, request: Request, values: dict[str, Any]) -> Physics:
        if self.engine == "torch":
            return Physics(dvdr=request.dvdr)
        with warnings.catch_warnings(action="ignore"):
            return _reference().physics(_reference().build_inputs(request, values), request.dvdr)


def _check_redshift(redshift: float) -> None:
    if not 0 < redshift <= HIGHEST_REDSHIFT:
        raise InputError(f"redshift {redshift:g} is outside 0 to {HIGHEST_REDSHIFT:g}")
