"""The adapter to 21cmFAST 4.1 and 4.3: the only module that imports it.

21cmFAST keeps its inputs in C globals, so calls are serialised; run it in processes.
"""

import threading
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import attrs
import numpy as np
import py21cmfast
import torch
from astropy import constants, units
from py21cmfast.drivers import single_field
from py21cmfast.wrapper import cfuncs, exceptions
from torch import Tensor

from eorml.cube import Cube
from eorml.observables import Observable
from eorml.plumbing.errors import InputError, RangeError, SimulationError, unknown
from eorml.sky import ranges, redshift_space, states
from eorml.sky.haloes import log10_turnover_floor
from eorml.sky.parameters import OURS, RENAMED_IN_4_3, Physics, canonical
from eorml.sky.request import (
    LEAST_LOG10_DENSITY,
    MAGNITUDES,
    UV_REDSHIFTS,
    Columns,
    Engine,
    Request,
    Values,
)

VERSION = py21cmfast.__version__
PHYSICS_VERSION = "4.1" if VERSION.startswith("4.1.") else "4.3"
WITHOUT_FILES = {"write": False, "regenerate": True}
HISTORIES = {
    "neutral_fraction": "neutral_fraction",
    "brightness_temp": "global_signal_mk",
    "spin_temperature": "spin_temperature_k",
    "kinetic_temp_neutral": "kinetic_temperature_k",
}
STRUCTS = ("cosmo_params", "simulation_options", "matter_options", "astro_options", "astro_params")
SEEDING_BYTES = 537e6  # 21cmFAST draws its generator's seed from a list of 2**27 integers.

Inputs = Any  # py21cmfast.InputParameters


@cache
def _installed_names() -> dict[str, str]:
    """Every input's name in the installed version, by its canonical name."""
    classes = ("CosmoParams", "SimulationOptions", "MatterOptions", "AstroOptions", "AstroParams")
    aliases = {f.alias for name in classes for f in attrs.fields(getattr(py21cmfast, name))}
    names = {alias: alias for alias in sorted(aliases) if canonical(alias) == alias}
    return names | {old: new for old, new in RENAMED_IN_4_3.items() if new in aliases}


def build_inputs(request: Request, values: Values, seed: int = 0) -> Inputs:
    """21cmFAST's inputs for a request, with `values` under their canonical names."""
    inputs = _from_template(request, values, seed)
    full, options = resolved(inputs), inputs.simulation_options
    ranges.require_read_as_given(values, full)
    ranges.require_in_range(full)  # A template file can hold anything.
    ranges.require_consistent(request, full)
    cosmology = inputs.cosmo_params.cosmo
    nodes: tuple[float, ...] = ()
    if inputs.evolution_required:
        nodes = request.nodes(cosmology, options.ZPRIME_STEP_FACTOR, options.Z_HEAT_MAX)
    elif request.slices:
        nodes = request.cone(cosmology).nodes(options.ZPRIME_STEP_FACTOR)
    if "optical_depth" in request.observables and full["PHOTON_CONS_TYPE"] == "z-photoncons":
        end = min(full["PHOTONCONS_CALIBRATION_END"], request.redshift)
        nodes = tuple(node for node in nodes if node >= end)
    reached = nodes if request.slices or request.history else nodes[:1]
    ranges.require_21cmfast_can(request, full, (request.redshift, *reached), PHYSICS_VERSION)
    with _quiet():
        return inputs.clone(node_redshifts=nodes)


def _from_template(request: Request, values: Values, seed: int) -> Inputs:
    names, values = _installed_names(), dict(values)
    if "RECOMB_MODEL" in names and "INHOMO_RECO" in values:
        if (recombines := values.pop("INHOMO_RECO")) not in (True, False):
            raise InputError(f"INHOMO_RECO must be true or false, not {recombines!r}")
        values["RECOMB_MODEL"] = "inhomogeneous" if recombines else "none"
    if strangers := values.keys() - names.keys():
        raise unknown("parameter", min(strangers), [*OURS, "redshift", *names])
    try:
        return py21cmfast.InputParameters.from_template(
            request.template,
            random_seed=seed,
            node_redshifts=(1e4,),  # Its own list never ends if ZPRIME_STEP_FACTOR is 1 or less.
            HII_DIM=request.cells,
            BOX_LEN=request.box_mpc,
            **{names[name]: value for name, value in values.items()},
        )
    except Exception as error:  # Its checks, the TOML parser's and CLASS's share no other class.
        raise _explained(request, str(error.args[0] if error.args else error)) from None


def _explained(request: Request, complaint: str) -> InputError:
    if "R_BUBBLE_MAX is" in complaint:
        return request.too_small(float(complaint.split("(")[1].split()[0]))
    if "not found on-disk" in complaint:
        known = [entry["name"] for entry in py21cmfast.list_templates()]
        return unknown("template", request.template, known)
    return RangeError(f"21cmFAST refuses these inputs: {complaint}")


def resolved(inputs: Inputs) -> dict[str, Any]:
    """Every input's value, template and defaults included, under its canonical name."""
    structs = [getattr(inputs, name) for name in STRUCTS]
    return {
        canonical(item.alias): getattr(struct, item.alias)
        for struct in structs
        for item in attrs.fields(type(struct))
        # A_s is left out because 21cmFAST would run CLASS to derive it from SIGMA_8.
        if item.alias not in ("base_cosmo", "A_s") and not item.metadata.get("deprecated")
    }


@dataclass(frozen=True)
class ReferenceEngine(Engine):
    @property
    def can_crash(self) -> bool:
        return True

    def device(self) -> torch.device:
        return torch.device("cpu")

    def default_physics_version(self) -> str:
        return PHYSICS_VERSION

    def physics(self, request: Request, values: Values) -> Physics:
        with _quiet():
            return Physics.of(self.resolved(request, values))

    def resolved(self, request: Request, values: Values) -> dict[str, Any]:
        return resolved(build_inputs(request, values))

    def versions(self, request: Request) -> dict[str, str]:
        return {"engine_version": VERSION}

    def require_variable(self, request: Request, names: Sequence[str]) -> None:
        """Any input can vary, since each sky is a run of its own."""

    def batches(self, request: Request, names: Sequence[str]) -> bool:
        return False

    def peak_bytes(self, request: Request, values: Values, rows: int, seeds: int) -> float:
        """The particle grids, each node's fields, and the skies."""
        with _quiet():
            inputs = build_inputs(request, values)
        particles, cells = inputs.simulation_options.DIM**3, request.cells**3
        nodes = max(1, len(inputs.node_redshifts))
        boxes = 2 * nodes + (100 if inputs.astro_options.USE_TS_FLUCT else 20)
        if inputs.matter_options.lagrangian_source_grid:
            boxes += 8 * nodes
        cone = 12 * request.cells**2 * (request.slices or 0)
        return 100e6 + max(SEEDING_BYTES, 4 * (7 * particles + boxes * cells + cone))

    def distinct_seed(self, request: Request, values: Values, seed: int, pool: int) -> int:
        with _quiet():
            return states.in_pool(seed, pool, self.resolved(request, values)["N_THREADS"])

    def simulate(
        self, request: Request, values: Values, columns: Columns, seeds: Sequence[int]
    ) -> Cube:
        rows = _rows(values, columns, len(seeds))
        return Cube.stack(
            [_simulate(request, row, seed) for row, seed in zip(rows, seeds, strict=True)]
        )

    def luminosity_function(
        self, request: Request, values: Values, columns: Columns, rows: int
    ) -> Tensor:
        tables = [_luminosity_function(request, row) for row in _rows(values, columns, rows)]
        return torch.from_numpy(np.array(tables)).float()


def _rows(values: Values, columns: Columns, rows: int) -> list[Values]:
    return [
        {**values, **{name: column[row].item() for name, column in columns.items()}}
        for row in range(rows)
    ]


@dataclass
class _Matter:
    """The fields of one seed that astrophysics does not change."""

    key: tuple[Any, ...] = ()
    initial: Any = None
    densities: dict[Any, Any] = field(default_factory=dict)


_latest = _Matter()
_lock = threading.RLock()


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence advice that a `Simulator` has already passed on once, when it was built."""
    with _lock, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def _matter_for(inputs: Inputs) -> _Matter:
    global _latest
    key = (
        inputs.random_seed,
        inputs.cosmo_params,
        inputs.simulation_options,
        inputs.matter_options,
    )
    if _latest.key != key:
        _latest = _Matter()  # Free the old fields before making new ones.
        _latest = _Matter(key, py21cmfast.compute_initial_conditions(inputs=inputs))
    return _latest


@contextmanager
def _reusing_densities(matter: _Matter) -> Iterator[None]:
    """Let 21cmFAST's drivers find the densities of the previous run in memory.

    Its own reuse goes through files, which a killed process would leave behind.
    """
    perturb, known = single_field.perturb_field, matter.densities
    matter.densities = {}

    def remembered(*, redshift: float, inputs: Inputs, **others: Any) -> Any:
        key = (redshift, inputs.node_redshifts)
        if key not in known:
            known[key] = perturb(redshift=redshift, inputs=inputs, **others)
        # A copy, because 21cmFAST 4.3 empties each field once it is done with it.
        return copy(matter.densities.setdefault(key, known[key]))

    single_field.perturb_field = remembered
    try:
        yield
    finally:
        single_field.perturb_field = perturb


@contextmanager
def _running(request: Request, values: Values, seed: int = 0) -> Iterator[Inputs]:
    """Give the inputs for a call of 21cmFAST's C code, and report its failures as ours."""
    with _quiet():
        inputs = build_inputs(request, values, seed)
        try:
            yield inputs
        except exceptions.MemoryAllocError:
            raise MemoryError("21cmFAST ran out of memory; use fewer cells") from None
        except (exceptions.ParameterError, exceptions.FatalCError, ValueError) as error:
            cause = " ".join(str(error).split())
            raise SimulationError(f"21cmFAST failed with these inputs: {cause}") from error
        finally:
            if PHYSICS_VERSION == "4.1":
                # After a run that stops early, the next would otherwise keep this one's σ₈.
                cfuncs.free_cosmo_tables()


def _simulate(request: Request, values: Values, seed: int) -> Cube:
    """Run 21cmFAST's own driver, reading and writing no files."""
    with _running(request, values, seed) as inputs:
        matter = _matter_for(inputs)
        wanted = ["brightness_temp", "neutral_fraction"]
        if inputs.astro_options.USE_TS_FLUCT:
            wanted.append("spin_temperature")
        if request.rsd:
            wanted.append("velocity_z")
        with _reusing_densities(matter):
            run = _light_cone if request.slices else _coeval
            fields, means = run(request, inputs, matter.initial, wanted)
    single = {name: np.asarray(fields[name], np.float32) for name in wanted}
    if not all(np.isfinite(field).all() for field in single.values()):
        raise SimulationError("21cmFAST gave NaN or infinite voxels with these inputs")
    axes, cosmology = {"redshift": inputs.node_redshifts[::-1]}, inputs.cosmo_params.cosmo
    cube = Cube(
        single["brightness_temp"],
        request.cell_mpc,
        request.cone(cosmology).redshifts if request.slices else request.redshift,
        neutral_fraction=single["neutral_fraction"],
        spin_temperature_k=single.get("spin_temperature"),
        observables={
            HISTORIES[name]: Observable(torch.tensor(np.float32(means[name])).flip(0), axes)
            for name in HISTORIES
            if name in means and inputs.evolution_required
        },
        cosmology=cosmology,
    )
    if not request.rsd:
        return cube
    flow = torch.from_numpy(single["velocity_z"]) / constants.c.to_value("Mpc / s")
    return redshift_space.moved(cube, flow, request)


def _coeval(
    request: Request, inputs: Inputs, initial: Any, wanted: list[str]
) -> tuple[Values, Values]:
    """The wanted fields, and the means of the `HISTORIES` at each node if they are asked for."""
    nodes = inputs.node_redshifts
    runs = [[request.redshift]]
    if request.history and nodes:
        # 4.3 cannot go on from a box between two nodes, so its history needs a run of its own.
        runs = [[request.redshift, *nodes]] if PHYSICS_VERSION == "4.1" else [*runs, nodes]
    averaged = [name for name in HISTORIES if "spin_temperature" in wanted or name in wanted]
    fields = {}
    for redshifts in runs:
        means = defaultdict(list)
        for box, _ in py21cmfast.generate_coeval(
            inputs=inputs, initial_conditions=initial, out_redshifts=redshifts, **WITHOUT_FILES
        ):
            if box.redshift == request.redshift:
                fields = {name: getattr(box, name) for name in wanted}
                if request.dvdr:
                    fields["brightness_temp"] = box.include_dvdr_in_tau21()
            if request.history and box.redshift in nodes:
                for name in averaged:
                    means[name].append(np.mean(getattr(box, name)))
    return fields, means


def _light_cone(
    request: Request, inputs: Inputs, initial: Any, wanted: list[str]
) -> tuple[Values, Values]:
    cone = request.cone(inputs.cosmo_params.cosmo)
    lightconer = py21cmfast.RectilinearLightconer(
        lc_distances=cone.distances_mpc * units.Mpc,
        cosmo=cone.cosmology,
        quantities=wanted,
        index_offset=cone.slices + cone.margin,
    )
    made = py21cmfast.run_lightcone(
        inputs=inputs,
        initial_conditions=initial,
        lightconer=lightconer,
        include_dvdr_in_tau21=request.dvdr,
        **WITHOUT_FILES,
    )
    return made.lightcones, made.global_quantities


def _luminosity_function(request: Request, values: Values) -> np.ndarray:
    """4.3's function ignores M_TURN, so it is given the least one, and the rest is done here."""
    with _running(request, values) as inputs:
        lowest = {_installed_names()["M_TURN"]: 1.0}
        magnitudes, masses, densities = py21cmfast.compute_luminosity_function(
            inputs=inputs.evolve_input_structs(**lowest),
            redshifts=UV_REDSHIFTS,
            nbins=2000,
            component="acg",
        )
    full, least = resolved(inputs), LEAST_LOG10_DENSITY
    floors = np.array([[log10_turnover_floor(full, z, PHYSICS_VERSION)] for z in UV_REDSHIFTS])
    densities -= (10 ** full["M_TURN"] - 10**floors).clip(0) / masses / np.log(10)
    rows = zip(magnitudes[:, ::-1], np.fmax(densities[:, ::-1], least), strict=True)
    return np.array([np.interp(MAGNITUDES, x, y, least, least) for x, y in rows])


def initial_conditions(
    request: Request, values: Values, seed: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The particles' linear density, and the cells' first- and second-order displacements."""
    # They do not depend on the astrophysics, which need not be this release's.
    box = Request("simple", request.cells, request.box_mpc, 8.0, slices=None, dvdr=False)
    with _running(replace(box, physics_version=PHYSICS_VERSION), values, seed) as inputs:
        initial = py21cmfast.compute_initial_conditions(inputs=inputs)
    first, second = (
        np.stack([initial.get(f"lowres_v{axis}{order}") for axis in "xyz"])
        for order in ("", "_2LPT")
    )
    return initial.get("hires_density"), first, second


def tabulate(
    request: Request,
    values: Values,
    k: np.ndarray,
    masses: np.ndarray,
    redshifts: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The linear P(k) and σ(M) at z = 0, and the growth factor D(z)."""
    with _running(replace(request, physics_version=PHYSICS_VERSION), values) as inputs:
        power = cfuncs.get_matter_power_values(inputs=inputs, k_values=k)
        growth = [cfuncs.get_growth_factor(inputs=inputs, redshift=z) for z in redshifts]
        exact = inputs.evolve_input_structs(USE_INTERPOLATION_TABLES="no-interpolation")
        sigma, _ = cfuncs.evaluate_sigma(inputs=exact, masses=masses)
    return power, sigma, np.array(growth)
