"""The contents of 21cmFAST's own objects, found without importing it."""

from typing import Any, NamedTuple

from eorml.plumbing.errors import InputError


def is_native(thing: Any) -> bool:
    return type(thing).__module__.startswith("py21cmfast")


class Contents(NamedTuple):
    brightness_mk: Any
    neutral_fraction: Any
    cell_mpc: float
    cosmology: Any
    redshift: float | None = None
    """Of a coeval box."""
    distances_mpc: Any = None
    """Of a light cone's slices."""


def unpacked(thing: Any) -> Contents:
    if not (hasattr(thing, "lightcones") or hasattr(thing, "brightness_temp")):
        raise InputError(
            f"a {type(thing).__name__} has no brightness; give a Coeval or a LightCone"
        )
    grid, cosmology = thing.inputs.simulation_options, thing.inputs.cosmo_params.cosmo
    cell_mpc = grid.BOX_LEN / grid.HII_DIM
    if not hasattr(thing, "lightcones"):
        brightness = getattr(thing.brightness_temp, "value", thing.brightness_temp)
        neutral = getattr(thing, "neutral_fraction", None)
        return Contents(brightness, neutral, cell_mpc, cosmology, thing.redshift)
    fields, distances = thing.lightcones, thing.lightcone_distances.to_value("Mpc")
    if "brightness_temp" not in fields or fields["brightness_temp"].ndim != 3:
        raise InputError("give a rectilinear light cone that has brightness_temp")
    neutral = fields.get("neutral_fraction")
    return Contents(fields["brightness_temp"], neutral, cell_mpc, cosmology, None, distances)
