"""The contents of 21cmFAST's own objects, found without importing it."""

from typing import Any

from eorml.cosmology import redshifts_at
from eorml.errors import InputError


def is_native(thing: Any) -> bool:
    return type(thing).__module__.startswith("py21cmfast")


def unpacked(thing: Any) -> tuple[Any, float, Any, Any, Any]:
    """Brightness, cell size, redshifts, neutral fraction and cosmology."""
    if not (hasattr(thing, "lightcones") or hasattr(thing, "brightness_temp")):
        raise InputError(
            f"a {type(thing).__name__} has no brightness; give a Coeval or a LightCone"
        )
    grid, cosmology = thing.inputs.simulation_options, thing.inputs.cosmo_params.cosmo
    if hasattr(thing, "lightcones"):
        fields = thing.lightcones
        if "brightness_temp" not in fields or fields["brightness_temp"].ndim != 3:
            raise InputError("give a rectilinear light cone that has brightness_temp")
        redshifts = redshifts_at(cosmology, thing.lightcone_distances.to_value("Mpc"))
        brightness, neutral = fields["brightness_temp"], fields.get("neutral_fraction")
    else:
        redshifts, neutral = thing.redshift, getattr(thing, "neutral_fraction", None)
        brightness = getattr(thing.brightness_temp, "value", thing.brightness_temp)
    return brightness, grid.BOX_LEN / grid.HII_DIM, redshifts, neutral, cosmology
