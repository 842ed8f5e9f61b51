"""What 21cmFAST's outputs mean, in its objects and in its files, without importing it."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from eorml.plumbing.errors import InputError, SimulationError

if TYPE_CHECKING:
    from astropy.cosmology import FLRW

BRIGHTNESS, SHIFTED = "brightness_temp", "_with_rsds"
TRUTHS = (("neutral_fraction", "xH_box"), ("spin_temperature", "Ts_box"))  # In versions 4 and 3.
NODE_TOLERANCE = 1e-6  # 21cmFAST's own, for a slice at the distance of a node.


class UnfinishedError(InputError, SimulationError):
    """A light cone whose simulation stopped early."""


class Contents(NamedTuple):
    brightness_mk: Any
    neutral_fraction: Any
    spin_temperature_k: Any
    cell_mpc: float
    cosmology: FLRW
    redshift: float | None = None
    """Of a coeval box."""
    distances_mpc: Any = None
    """Of a light cone's slices."""


def is_native(thing: Any) -> bool:
    return type(thing).__module__.startswith("py21cmfast")


def unpacked(thing: Any) -> Contents:
    """The contents of a `LightCone`, `Coeval` or `BrightnessTemp`."""
    p21 = sys.modules["py21cmfast"]
    if not isinstance(thing, p21.LightCone | p21.Coeval | p21.BrightnessTemp):
        raise InputError(
            f"a {type(thing).__name__} has no brightness; give a Coeval or a LightCone"
        )
    grid, cosmology = thing.inputs.simulation_options, thing.inputs.cosmo_params.cosmo
    cell_mpc = grid.BOX_LEN / grid.HII_DIM
    if isinstance(thing, p21.BrightnessTemp):
        return Contents(thing.get(BRIGHTNESS), None, None, cell_mpc, cosmology, thing.redshift)
    if isinstance(thing, p21.Coeval):
        spin = None if thing.ts_box is None else thing.spin_temperature
        return Contents(
            thing.brightness_temp, thing.neutral_fraction, spin, cell_mpc, cosmology, thing.redshift
        )
    fields, distances = thing.lightcones, thing.lightcone_distances.to_value("Mpc")
    if BRIGHTNESS not in fields or fields[BRIGHTNESS].ndim != 3:
        raise InputError("give a rectilinear light cone that has brightness_temp")
    nodes = thing.inputs.node_redshifts
    done = nodes_done(thing.global_quantities or {}, len(nodes))
    kept = filled_slices(fields[BRIGHTNESS], distances, nodes, done, cosmology)
    name = observed(fields)
    if name == BRIGHTNESS and lacks_dvdr(fields):
        raise InputError(
            "this light cone has velocities but no dv/dr in its brightness, as when it is loaded "
            "from a checkpoint; give that file to eorml.read, which applies dv/dr, or remove "
            "los_velocity from its lightcones to take the brightness as it is"
        )
    neutral, spin = (None if one is None else one[..., kept] for one in truths(fields, name))
    return Contents(
        fields[name][..., kept], neutral, spin, cell_mpc, cosmology, None, distances[kept]
    )


def observed(fields: Mapping[str, Any]) -> str:
    """The brightness that a telescope would see: in redshift space, if that was simulated."""
    return BRIGHTNESS + SHIFTED if BRIGHTNESS + SHIFTED in fields else BRIGHTNESS


def truths(fields: Mapping[str, Any], brightness: str) -> list[Any]:
    """The neutral fraction and spin temperature in the same space as that field, or None."""
    suffix = SHIFTED if brightness.endswith(SHIFTED) else ""
    return [fields.get(new + suffix, fields.get(old + suffix)) for new, old in TRUTHS]


def lacks_dvdr(fields: Mapping[str, Any]) -> bool:
    """Without spin temperatures, 21cmFAST's dv/dr leaves the brightness in double precision."""
    simple = "los_velocity" in fields and "tau_21" not in fields
    return simple and fields[BRIGHTNESS].dtype == np.float32


def nodes_done(means: Mapping[str, Any], nodes: int) -> int:
    """A light cone's global quantities are zero at the nodes that it has not reached."""
    reached = [np.flatnonzero(values[...]).max(initial=-1) + 1 for values in means.values()]
    return int(max(reached, default=nodes))


def filled_slices(
    brightness: np.ndarray,
    distances_mpc: np.ndarray,
    nodes: Sequence[float],
    done: int,
    cosmology: FLRW,
) -> slice:
    """21cmFAST fills a light cone between its nodes, from the far end, and leaves zeros elsewhere.

    Slices beyond the nodes are left out. Any between them that are still to come are refused.
    """
    empty = ~brightness.any((0, 1))
    if not len(nodes) or not empty.any():
        return slice(None)
    reach = np.sort(cosmology.comoving_distance(nodes).to_value("Mpc"))[::-1] * (1 - NODE_TOLERANCE)
    beyond = empty & ((distances_mpc < reach[-1]) | (distances_mpc > reach[0]))
    waiting = distances_mpc < reach[:done].min(initial=np.inf)
    if (empty & waiting & ~beyond).any() or beyond.all():
        raise UnfinishedError(
            f"the light cone is unfinished, at node {done} of {len(nodes)}, and the rest is "
            "zeros; let 21cmFAST finish it"
        )
    first, last = np.flatnonzero(~beyond)[[0, -1]]
    return slice(first, last + 1)
