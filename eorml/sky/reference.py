"""The adapter to 21cmFAST 4.1 and 4.3: the only module that imports it.

21cmFAST keeps its inputs in C globals, so calls are serialised; run it in processes.
"""

import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import attrs
import numpy as np
import py21cmfast
import torch
from astropy import constants, units
from astropy.cosmology import FLRW
from py21cmfast.drivers import single_field
from py21cmfast.wrapper import cfuncs

from eorml.cube import Cube
from eorml.plumbing.errors import InputError, unknown
from eorml.sky import redshift_space
from eorml.sky.parameters import OURS, RENAMED_IN_4_3, Physics, canonical
from eorml.sky.ranges import require_consistent
from eorml.sky.request import Columns, Engine, Request, Values

VERSION = py21cmfast.__version__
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


def build_inputs(request: Request, values: Mapping[str, Any], seed: int = 0) -> Inputs:
    """21cmFAST's inputs for a request, with `values` under their canonical names."""
    names, values = _installed_names(), dict(values)
    if "RECOMB_MODEL" in names and "INHOMO_RECO" in values:
        values["RECOMB_MODEL"] = "inhomogeneous" if values.pop("INHOMO_RECO") else "none"
    if strangers := values.keys() - names.keys():
        raise unknown("parameter", min(strangers), [*OURS, "redshift", *names])
    try:
        inputs = py21cmfast.InputParameters.from_template(
            request.template,
            random_seed=seed,
            HII_DIM=request.cells,
            BOX_LEN=request.box_mpc,
            **{names[name]: value for name, value in values.items()},
        )
    except (ValueError, TypeError, NotImplementedError) as error:
        raise _explained(request, str(error.args[0])) from None
    require_consistent(request, resolved(inputs))
    options = inputs.simulation_options
    if inputs.evolution_required:
        nodes = request.nodes(cosmology(inputs), options.ZPRIME_STEP_FACTOR, options.Z_HEAT_MAX)
    elif request.slices:
        nodes = request.cone(cosmology(inputs)).nodes(options.ZPRIME_STEP_FACTOR)
    else:
        return inputs
    with _quiet():
        return inputs.clone(node_redshifts=nodes)


def _explained(request: Request, complaint: str) -> InputError:
    if "R_BUBBLE_MAX is" in complaint:
        return request.too_small(float(complaint.split("(")[1].split()[0]))
    if "not found on-disk" in complaint:
        known = [entry["name"] for entry in py21cmfast.list_templates()]
        return unknown("template", request.template, known)
    return InputError(f"21cmFAST refuses these inputs: {complaint}")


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


def cosmology(inputs: Inputs) -> FLRW:
    return inputs.cosmo_params.cosmo


@dataclass(frozen=True)
class ReferenceEngine(Engine):
    @property
    def can_crash(self) -> bool:
        return True

    def device(self) -> torch.device:
        return torch.device("cpu")

    def default_physics_version(self) -> str:
        return "4.1" if VERSION.startswith("4.1") else "4.3"

    def cosmology(self, request: Request, values: Values) -> FLRW:
        return cosmology(build_inputs(request, values))

    def physics(self, request: Request, values: Values) -> Physics:
        with _quiet():
            inputs = build_inputs(request, values)
        on = resolved(inputs)
        return Physics(
            spin_temperature=on["USE_TS_FLUCT"],
            recombinations=on.get("INHOMO_RECO") or on.get("RECOMB_MODEL", "none") != "none",
            minihalos=on["USE_MINI_HALOS"],
            constant_efficiency=on["SOURCE_MODEL"] == "CONST-ION-EFF",
            halo_scatter=inputs.matter_options.has_discrete_halos
            or on["HALO_SCALING_RELATIONS_MEDIAN"],
            upper_turnover=on["USE_UPPER_STELLAR_TURNOVER"],
            turnover_is_mass=on["M_MIN_in_Mass"],
            photon_conservation=on["PHOTON_CONS_TYPE"] != "no-photoncons",
            dvdr=request.dvdr,
        )

    def describe(self, request: Request, values: Values) -> dict[str, Any]:
        with _quiet():
            return {"engine_version": VERSION, "inputs": resolved(build_inputs(request, values))}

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
        return seed

    def simulate(
        self, request: Request, values: Values, columns: Columns, seeds: Sequence[int]
    ) -> Cube:
        cubes = []
        for row, seed in enumerate(seeds):
            varied = {name: column[row].item() for name, column in columns.items()}
            cubes.append(_simulate(request, {**values, **varied}, seed))
        return Cube.stack(cubes)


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


def _simulate(request: Request, values: Values, seed: int) -> Cube:
    """Run 21cmFAST's own driver, reading and writing no files."""
    with _quiet():
        inputs = build_inputs(request, values, seed)
        matter = _matter_for(inputs)
        shared = {"inputs": inputs, "initial_conditions": matter.initial}
        shared |= {"write": False, "regenerate": True}
        with _reusing_densities(matter):
            run = _light_cone if request.slices else _coeval
            fields, redshifts = run(request, shared)
    single = {name: np.asarray(field, np.float32) for name, field in fields.items()}
    cube = Cube(
        single["brightness_temp"],
        request.cell_mpc,
        redshifts,
        neutral_fraction=single["neutral_fraction"],
        spin_temperature_k=single.get("spin_temperature"),
        cosmology=cosmology(inputs),
    )
    if not request.rsd:
        return cube
    flow = torch.from_numpy(single["velocity_z"]) / constants.c.to_value("Mpc / s")
    return redshift_space.moved(cube, flow, request)


def _wanted(request: Request, inputs: Inputs) -> list[str]:
    """The fields to keep, by their names in 21cmFAST."""
    names = ["brightness_temp", "neutral_fraction"]
    if inputs.astro_options.USE_TS_FLUCT:
        names.append("spin_temperature")
    if request.rsd:
        names.append("velocity_z")
    return names


def _coeval(request: Request, shared: dict[str, Any]) -> tuple[dict[str, np.ndarray], Any]:
    (box,) = py21cmfast.run_coeval(out_redshifts=[request.redshift], **shared)
    fields = {name: getattr(box, name) for name in _wanted(request, shared["inputs"])}
    if request.dvdr:
        fields["brightness_temp"] = box.include_dvdr_in_tau21()
    return fields, request.redshift


def _light_cone(request: Request, shared: dict[str, Any]) -> tuple[dict[str, np.ndarray], Any]:
    cone = request.cone(cosmology(shared["inputs"]))
    lightconer = py21cmfast.RectilinearLightconer(
        lc_distances=cone.distances_mpc * units.Mpc,
        cosmo=cone.cosmology,
        quantities=_wanted(request, shared["inputs"]),
        index_offset=cone.slices + cone.margin,
    )
    made = py21cmfast.run_lightcone(
        lightconer=lightconer, include_dvdr_in_tau21=request.dvdr, **shared
    )
    return made.lightcones, cone.redshifts


def initial_conditions(
    request: Request, values: Mapping[str, Any], seed: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The particles' linear density, and the cells' first- and second-order displacements."""
    with _quiet():
        initial = py21cmfast.compute_initial_conditions(inputs=build_inputs(request, values, seed))
    first, second = (
        np.stack([initial.get(f"lowres_v{axis}{order}") for axis in "xyz"])
        for order in ("", "_2LPT")
    )
    return initial.get("hires_density"), first, second


def tabulate(
    request: Request,
    values: Mapping[str, Any],
    k: np.ndarray,
    masses: np.ndarray,
    redshifts: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The linear P(k) and σ(M) at z = 0, and the growth factor D(z)."""
    with _quiet():
        inputs = build_inputs(request, values)
        power = cfuncs.get_matter_power_values(inputs=inputs, k_values=k)
        growth = [cfuncs.get_growth_factor(inputs=inputs, redshift=z) for z in redshifts]
        exact = inputs.evolve_input_structs(USE_INTERPOLATION_TABLES="no-interpolation")
        sigma, _ = cfuncs.evaluate_sigma(inputs=exact, masses=masses)
    return power, sigma, np.array(growth)
