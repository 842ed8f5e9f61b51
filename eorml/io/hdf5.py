"""HDF5 files: those of 21cmFAST 3 and 4, read without it; our own; and anyone's arrays."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from astropy.cosmology import FLRW

from eorml import cosmology as cosmologies
from eorml.io.found import OUR_FIELDS, Found, chosen, require_room
from eorml.io.labels import Labels, labelled
from eorml.io.ours import ours
from eorml.plumbing import files, native
from eorml.plumbing.errors import InputError

SIMULATED = re.compile(r"(lightcones|BrightnessTemp(/OutputFields)?)/brightness_temp(_with_rsds)?")
WITH_DVDR = "brightness_temp_with_dvdr"  # A key that asks for dv/dr; no file has this field.
DEFAULT_CELL_MPC, DEFAULT_MAX_DVDR = 1.5, 0.2


def read_hdf5(path: Path, key: str | None, cosmology: FLRW) -> Found:
    with path.open("rb") as raw, h5py.File(raw, "r") as file:
        names: list[str] = []
        file.visit(names.append)
        datasets = {n: item for n in names if isinstance(item := file[n], h5py.Dataset)}
        cubes = {name: dataset for name, dataset in datasets.items() if dataset.ndim == 3}
        if any(map(SIMULATED.fullmatch, cubes)):
            return _simulated(file, cubes, key, cosmology)
        if '"format": "eorml ' not in str(file.attrs.get("description")):
            name = chosen(key, cubes, OUR_FIELDS[0])
            _require_plain(cubes[name])
            return labelled(cubes, name, Labels(_labels(file, cubes[name])), cosmology)
    with files.open_hdf5(path, "cube") as (file, description):
        return ours(dict(file), key, description)


def _require_plain(cube: h5py.Dataset) -> None:
    require_room(cube.shape)
    packing = {"scale_factor", "add_offset"} & set(cube.attrs)
    if packing and cube.dtype.kind != "f":
        raise InputError(f"its integers are packed with {min(packing)}; save them as floats")
    for name in {"_FillValue", "missing_value"} & set(cube.attrs):
        if missing := int((cube[...] == cube.attrs[name]).sum()):
            raise InputError(f"{missing} of its values are its {name}; mend or remove them first")


def _labels(file: h5py.File, cube: h5py.Dataset) -> Iterator[tuple[str, Any]]:
    """The attributes and small datasets of the cube, of the groups above it and of a header.

    Of two with one name, the nearer to the cube counts.
    """
    labels: dict[str, Any] = {}
    parents = [cube.name.rsplit("/", up)[0] or "/" for up in range(cube.name.count("/"), 0, -1)]
    headers = [name for name in file if name.lower() in ("header", "metadata")]
    for group in map(file.get, [*headers, *parents]):
        if isinstance(group, h5py.Group):
            labels |= dict(group.attrs)
            for name, item in group.items():
                if isinstance(item, h5py.Dataset) and item.ndim < 2 and (item.size or 0) < 10**6:
                    labels[name] = item[()]
    yield from (labels | dict(cube.attrs)).items()
    axes = [axis.label or (axis[0].name.rpartition("/")[2] if axis else "") for axis in cube.dims]
    if any(axes) and not axes[0].startswith("phony_dim"):  # netCDF's name for an unnamed axis.
        yield "axes", axes


def _simulated(file: h5py.File, cubes: dict[str, Any], key: str | None, default: FLRW) -> Found:
    fields = {name.rpartition("/")[2]: cube for name, cube in cubes.items()}
    wanted = native.observed(fields) if key is None else key
    cube = cubes[chosen(native.BRIGHTNESS if key == WITH_DVDR else wanted, cubes)]
    name = cube.name.rpartition("/")[2]
    require_room(cube.shape)
    box = file.get("BrightnessTemp", file)
    inputs = box.get("InputParameters", file)
    background = _attributes(inputs, "cosmo_params")
    world = None
    if background:
        world = cosmologies.planck(*(float(background[n]) for n in ("hlittle", "OMm", "OMb")))
    neutral, spin = (
        None if truth is None or truth.shape != cube.shape else truth[...]
        for truth in native.truths(fields, name)
    )
    box_mpc = _box_mpc(file, inputs, len(cube))
    redshift = box.attrs.get("redshift", file.attrs.get("redshift"))
    found = Found(
        cube[...],
        neutral,
        spin,
        unit="mK" if name.startswith(native.BRIGHTNESS) else None,
        cell_mpc=box_mpc and box_mpc / len(cube),
        redshifts=None if redshift is None else float(redshift),
        cosmology=world,
        filters=[],
    )
    if cube.parent.name != "/lightcones":
        if key == WITH_DVDR:
            raise InputError(f"only a light cone's checkpoint takes the key {WITH_DVDR}")
        return found
    return _light_cone(file, inputs, found, name, key, world or default)


def _attributes(inputs: h5py.Group, *groups: str) -> dict[str, Any]:
    return dict(next((inputs[group].attrs for group in groups if group in inputs), {}))


def _box_mpc(file: h5py.File, inputs: h5py.Group, cells: int) -> float | None:
    """21cmFAST 4 leaves out a BOX_LEN that was not set. Before 4.2 it was cut to whole Mpc."""
    grid = _attributes(inputs, "simulation_options", "user_params")
    if not grid or "BOX_LEN" in grid:
        return float(grid["BOX_LEN"]) if grid else None
    box_mpc = float(grid.get("HII_DIM", cells) * grid.get("LOWRES_CELL_SIZE_MPC", DEFAULT_CELL_MPC))
    version = str(inputs.attrs.get("21cmFAST-version", file.attrs.get("__version__")))
    return int(box_mpc) if re.match(r"4\.[01](?!\d)", version) else round(box_mpc, 3)


def _light_cone(
    file: h5py.File, inputs: h5py.Group, found: Found, name: str, key: str | None, world: FLRW
) -> Found:
    """Without its buffers and unfilled slices, and with the dv/dr that a checkpoint lacks."""
    fields, brightness = file["lightcones"], found.brightness
    stored = brightness
    if name != native.BRIGHTNESS and native.BRIGHTNESS in fields:
        stored = fields[native.BRIGHTNESS][...]
    if "current_index" in file.attrs and not stored.any((0, 1)).all():
        raise native.UnfinishedError(
            "it is an unfinished checkpoint of 21cmFAST 3.4, with slices of zeros; "
            "save the light cone that run_lightcone returns"
        )
    distances = file.get("lightcone_distances", file.get("distances"))
    if distances is None:
        return replace(found, redshifts=None, lowest_redshift=found.redshifts)
    distances = distances[...]
    redshifts = cosmologies.redshifts_at(world, distances)
    nodes = inputs.get("node_redshifts")
    nodes = nodes[...] if nodes is not None and nodes.shape else []
    done = len(nodes)
    checkpoint = int(file.attrs.get("last_completed_node", -1)) >= 0
    if checkpoint:
        done = int(file.attrs["last_completed_node"]) + 1
    elif "last_completed_node" in file.attrs:
        done = native.nodes_done(file.get("global_quantities", {}), done if stored.any() else 0)
    filled = native.filled_slices(stored, distances, nodes, done, world)
    if key == WITH_DVDR or (
        key is None and name == native.BRIGHTNESS and checkpoint and _lacks_dvdr(fields)
    ):
        limit = _attributes(inputs, "astro_params").get("MAX_DVDR", DEFAULT_MAX_DVDR)
        hubble = world.H(redshifts).to_value("1/s")
        brightness = brightness * _dvdr_factor(fields, distances, hubble, limit)
    low, high = (int(file.attrs.get(f"{end}z_buffer_pixels", 0)) for end in ("low", "high"))
    first, stop, _ = filled.indices(len(distances))
    kept = slice(max(first, low), min(stop, len(distances) - high))
    neutral, spin = (
        None if truth is None else truth[..., kept]
        for truth in (found.neutral_fraction, found.spin_temperature_k)
    )
    return replace(
        found,
        brightness=brightness[..., kept],
        neutral_fraction=neutral,
        spin_temperature_k=spin,
        redshifts=redshifts[kept],
    )


def _lacks_dvdr(fields: h5py.Group) -> bool:
    """21cmFAST applies dv/dr after its last checkpoint, and only in memory."""
    if "los_velocity" in fields and "tau_21" in fields:
        raise InputError(
            "it does not say whether its brightness has dv/dr. Give `key`: "
            f"{WITH_DVDR} for a checkpoint (lightcone_filename), which lacks it, "
            f"or {native.BRIGHTNESS} for a light cone that was saved afterwards"
        )
    return native.lacks_dvdr(fields)


def _dvdr_factor(
    fields: h5py.Group, distances_mpc: np.ndarray, hubble_per_s: np.ndarray, limit: float
) -> np.ndarray:
    """The velocity gradient divides the optical depth by |1 + (dv/dr) / H| (Mao et al. 2012)."""
    if "los_velocity" not in fields:
        raise InputError(f"it has no los_velocity, which the key {WITH_DVDR} needs")
    velocity = fields["los_velocity"][...].astype(float)
    slope = np.gradient(velocity, distances_mpc, axis=-1, edge_order=2) / hubble_per_s
    if "tau_21" not in fields:
        return 1 / (1 + slope.clip(-limit, limit))
    depth = fields["tau_21"][...].astype(float).clip(min=1e-30)
    return np.expm1(-depth / np.abs(1 + slope)) / np.expm1(-depth)
