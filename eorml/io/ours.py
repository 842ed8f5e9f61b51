"""What our own cube files record, whether they are HDF5 or FITS."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from eorml import cosmology
from eorml.cube import Cube
from eorml.io.found import OUR_FIELDS, Found, chosen, require_room
from eorml.plumbing.arrays import as_tensor
from eorml.plumbing.errors import InputError
from eorml.plumbing.identity import describe


def contents(cube: Cube, maps: Mapping[str, Any]) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The arrays to write, with the brightness first, and their description."""
    fields = (cube.brightness_mk, cube.neutral_fraction, cube.spin_temperature_k)
    named = dict(zip(OUR_FIELDS, fields, strict=True)) | dict(maps)
    arrays = {n: as_tensor(v, n).detach().cpu().numpy() for n, v in named.items() if v is not None}
    shape = cube.geometry.shape
    if cube.batch_shape or any(a.shape[-3:] != shape or a.ndim > 4 for a in arrays.values()):
        raise InputError(f"write one cube at a time, with maps of its shape, {shape}")
    if len({name.lower() for name in (*arrays, "redshifts")}) <= len(arrays):
        raise InputError("the maps' names must differ by more than case, and none be 'redshifts'")
    return arrays, {
        "cell_mpc": cube.cell_mpc,
        "cosmology": cosmology.to_json(cube.cosmology),
        "filters": describe(cube.filters),
    }


def ours(arrays: Mapping[str, Any], key: str | None, description: dict[str, Any]) -> Found:
    """One of the maps that `contents` gave. The truths and filters are the brightness's alone."""
    name = chosen(key, {n: array for n, array in arrays.items() if array.ndim > 2}, OUR_FIELDS[0])
    require_room(arrays[name].shape)
    is_brightness = name == OUR_FIELDS[0]
    neutral, spin = (
        np.array(arrays[truth]) if is_brightness and truth in arrays else None
        for truth in OUR_FIELDS[1:]
    )
    return Found(
        np.array(arrays[name]),
        neutral,
        spin,
        unit="mK",
        cell_mpc=description["cell_mpc"],
        redshifts=np.array(arrays["redshifts"]),
        cosmology=cosmology.from_json(description["cosmology"]),
        filters=description["filters"] if is_brightness else None,
        is_batch=arrays[name].ndim == 4,
    )


def filters_of(recorded: list[dict[str, Any]], declared: tuple[Any, ...] | None) -> tuple[Any, ...]:
    """The steps that a file records. Those that the user declares must be the same."""
    steps = tuple(map(_rebuilt, recorded)) if declared is None else declared
    if len(steps) == len(recorded) and all(map(_is_recorded, steps, recorded)):
        return steps
    names = " and a ".join(step["type"] for step in recorded)
    if declared is None:
        raise InputError(f"it went through a {names} that eorml cannot rebuild; pass `filters`")
    raise InputError(f"it records a {names} that differs from `filters`; leave that out")


def _rebuilt(recorded: dict[str, Any]) -> Any:
    # Imported here, as few files need them.
    from eorml.instrument.telescope import Telescope
    from eorml.instrument.wedge import Wedge

    kinds = {kind.__name__: kind for kind in (Telescope, Wedge)}
    settings = {k: v for k, v in recorded.items() if k not in ("type", "digest", "version")}
    try:
        return kinds[recorded["type"]](**settings)
    except (KeyError, InputError):
        return None


def _is_recorded(step: Any, recorded: dict[str, Any]) -> bool:
    """Whether it has those settings. A later version may add some, or mend a preset's numbers."""
    now = describe(step) or {}
    earlier = recorded.get("version", 1) < now.get("version", 1)
    keys = recorded.keys() - {"version", "digest"} if earlier else recorded.keys() | now.keys()
    if any(now.get(key) != recorded.get(key) for key in keys):
        return False
    if earlier:
        warnings.warn(
            f"this file went through an earlier version of {recorded['type']}, whose results may "
            "differ from today's; see the changelog",
            stacklevel=2,
        )
    return True
