"""The HDF5 files of 21cmFAST 3 and 4, read without it, and our own."""

from pathlib import Path
from typing import Any

import h5py
import numpy as np

from eorml import cosmology
from eorml.io.found import Found, chosen, labelled, require_room
from eorml.plumbing import files
from eorml.plumbing.errors import InputError

BRIGHTNESS = (
    "brightness_mk",
    "lightcones/brightness_temp",
    "BrightnessTemp/OutputFields/brightness_temp",
    "BrightnessTemp/brightness_temp",
)
NEUTRAL = (
    "neutral_fraction",
    "lightcones/neutral_fraction",
    "lightcones/xH_box",
    "IonizedBox/OutputFields/neutral_fraction",
    "IonizedBox/xH_box",
)
DEFAULT_CELL_MPC = 1.5  # 21cmFAST 4 leaves it out of a file when it was not set.


def read_hdf5(path: Path, key: str | None) -> Found:
    with path.open("rb") as raw, h5py.File(raw, "r") as file:
        cubes: list[str] = []
        file.visititems(
            lambda name, item: cubes.append(name) if getattr(item, "ndim", 0) == 3 else None
        )
        known = [name for name in BRIGHTNESS if name in cubes]
        name = chosen(key, known[:1] if known and not key else cubes)
        require_room(file[name].shape)
        if not known:
            return labelled(file[name][...], {**file.attrs, **file[name].attrs})
        neutral = next((file[one][...] for one in NEUTRAL if one in cubes), None)
        if known[0] != "brightness_mk":
            return _simulated(file, name, neutral)
        chosen(key, known[:1])  # Our other maps are not brightness.
    with files.open_hdf5(path, "cube") as (file, description):
        return ours(file["brightness_mk"][...], neutral, file["redshifts"][...], description)


def ours(brightness: Any, neutral: Any, redshifts: Any, description: dict[str, Any]) -> Found:
    return Found(
        brightness,
        "mK",
        description["cell_mpc"],
        redshifts,
        cosmology=cosmology.from_json(description["cosmology"]),
        neutral_fraction=neutral,
        filters=description["filters"],
    )


def _simulated(file: h5py.File, name: str, neutral: np.ndarray | None) -> Found:
    box, brightness = file.get("BrightnessTemp", file), file[name][...]
    inputs = box.get("InputParameters", file)
    grid, background = (
        dict(next((inputs[group].attrs for group in groups if group in inputs), {}))
        for groups in (("simulation_options", "user_params"), ("cosmo_params",))
    )
    cell_mpc = world = None
    if grid:
        usual = int(len(brightness) * grid.get("LOWRES_CELL_SIZE_MPC", DEFAULT_CELL_MPC))
        cell_mpc = float(grid.get("BOX_LEN", usual)) / len(brightness)
    if background:
        world = cosmology.planck(*(float(background[key]) for key in ("hlittle", "OMm", "OMb")))
    redshift = box.attrs.get("redshift", file.attrs.get("redshift"))
    redshift, unit = redshift and float(redshift), "mK" if "brightness_temp" in name else None
    if not name.startswith("lightcones"):
        return Found(brightness, unit, cell_mpc, redshift, None, world, neutral, [])
    low, high = (int(file.attrs.get(f"{end}z_buffer_pixels", 0)) for end in ("low", "high"))
    kept, redshifts = slice(low, brightness.shape[2] - high), None
    if (distances := file.get("lightcone_distances", file.get("distances"))) is not None:
        redshifts, redshift = (
            cosmology.redshifts_at(world or cosmology.planck(), distances[kept]),
            None,
        )
        _require_finished(file, brightness, redshifts[0])
    neutral = None if neutral is None else neutral[..., kept]
    return Found(brightness[..., kept], unit, cell_mpc, redshifts, redshift, world, neutral, [])


def _require_finished(file: h5py.File, brightness: np.ndarray, lowest: float) -> None:
    """A light cone is filled from its far end. One that was saved whole has no last node."""
    if "last_completed_node" not in file.attrs:
        return
    last, nodes = int(file.attrs["last_completed_node"]), file["InputParameters/node_redshifts"]
    stopped = 0 <= last < len(nodes) - 1 and nodes[last] > lowest + 1e-3
    if stopped or (last < 0 and not brightness.any()):
        raise InputError(
            f"the light cone is unfinished, at node {last + 1} of {len(nodes)}, and the rest is "
            "zeros; let 21cmFAST finish it"
        )
