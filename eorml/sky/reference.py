"""The adapter to 21cmFAST 4.1 and 4.3: the only module that imports it.

21cmFAST keeps its inputs in C globals, so calls are serialised; run it in processes.
"""

import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from functools import cache
from typing import Any
from unittest.mock import patch

import attrs
import numpy as np
import py21cmfast
from astropy import units
from astropy.cosmology import FLRW
from py21cmfast.drivers import single_field
from py21cmfast.wrapper import cfuncs

from eorml.cube import Cube
from eorml.plumbing.errors import InputError, unknown
from eorml.sky.parameters import OURS, RENAMED_IN_4_3, Physics, canonical
from eorml.sky.request import Cone, Request

VERSION = py21cmfast.__version__
STRUCTS = ("cosmo_params", "simulation_options", "matter_options", "astro_options", "astro_params")
SEEDING_BYTES = 537e6  # 21cmFAST draws its generator's seed from a list of 2**27 integers.
DEFAULT_LOWEST_NODE = 5.5  # Where 21cmFAST ends its own list of nodes.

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
    for name in values.keys() - names.keys():
        raise unknown("parameter", name, [*OURS, "redshift", *names])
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
    options = inputs.simulation_options
    reach = options.Z_HEAT_MAX if inputs.evolution_required else 0.0
    with _quiet():
        if request.slices:
            nodes = _cone(request, inputs).nodes(options.ZPRIME_STEP_FACTOR, reach)
            return inputs.clone(node_redshifts=nodes)
        if reach and request.redshift < DEFAULT_LOWEST_NODE:
            return inputs.with_logspaced_redshifts(zmin=request.redshift)
    return inputs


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


def physics(inputs: Inputs, dvdr: bool) -> Physics:
    values = resolved(inputs)
    return Physics(
        spin_temperature=values["USE_TS_FLUCT"],
        recombinations=values.get("INHOMO_RECO") or values.get("RECOMB_MODEL", "none") != "none",
        minihalos=values["USE_MINI_HALOS"],
        constant_efficiency=values["SOURCE_MODEL"] == "CONST-ION-EFF",
        halo_scatter=inputs.matter_options.has_discrete_halos
        or values["HALO_SCALING_RELATIONS_MEDIAN"],
        upper_turnover=values["USE_UPPER_STELLAR_TURNOVER"],
        turnover_is_mass=values["M_MIN_in_Mass"],
        photon_conservation=values["PHOTON_CONS_TYPE"] != "no-photoncons",
        dvdr=dvdr,
    )


def cosmology(inputs: Inputs) -> FLRW:
    return inputs.cosmo_params.cosmo


def peak_bytes(request: Request, values: Mapping[str, Any]) -> float:
    """Roughly the memory of a run: the particle grids, each node's fields, and the light cone."""
    with _quiet():
        inputs = build_inputs(request, values)
    particles, cells = inputs.simulation_options.DIM**3, request.cells**3
    nodes = max(1, len(inputs.node_redshifts))
    boxes = 2 * nodes + (100 if inputs.astro_options.USE_TS_FLUCT else 20)
    if inputs.matter_options.lagrangian_source_grid:
        boxes += 8 * nodes
    cone = 12 * request.cells**2 * (request.slices or 0)
    return 100e6 + max(SEEDING_BYTES, 4 * (7 * particles + boxes * cells + cone))


def _cone(request: Request, inputs: Inputs) -> Cone:
    assert request.slices
    return Cone(request.redshift, request.slices, request.cell_mpc, cosmology(inputs))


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

    with patch.object(single_field, "perturb_field", remembered):
        yield


def simulate(request: Request, values: Mapping[str, Any], seed: int) -> Cube:
    """Run 21cmFAST's own driver, reading and writing no files."""
    with _quiet():
        inputs = build_inputs(request, values, seed)
        matter = _matter_for(inputs)
        shared = {"inputs": inputs, "initial_conditions": matter.initial}
        shared |= {"write": False, "regenerate": True}
        with _reusing_densities(matter):
            run = _light_cone if request.slices else _coeval
            brightness, neutral, redshifts = run(request, shared)
    return Cube(
        brightness.astype(np.float32),
        request.cell_mpc,
        redshifts,
        neutral_fraction=neutral.astype(np.float32),
        cosmology=cosmology(inputs),
    )


def _coeval(request: Request, shared: dict[str, Any]) -> tuple[np.ndarray, np.ndarray, Any]:
    (box,) = py21cmfast.run_coeval(out_redshifts=[request.redshift], **shared)
    brightness = box.include_dvdr_in_tau21() if request.dvdr else box.brightness_temp
    return brightness, box.neutral_fraction, request.redshift


def _light_cone(request: Request, shared: dict[str, Any]) -> tuple[np.ndarray, np.ndarray, Any]:
    cone = _cone(request, shared["inputs"])
    lightconer = py21cmfast.RectilinearLightconer(
        lc_distances=cone.distances_mpc * units.Mpc,
        cosmo=cone.cosmology,
        quantities=("brightness_temp", "neutral_fraction"),
    )
    fields = py21cmfast.run_lightcone(
        lightconer=lightconer, include_dvdr_in_tau21=request.dvdr, **shared
    ).lightcones
    return fields["brightness_temp"], fields["neutral_fraction"], cone.redshifts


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
