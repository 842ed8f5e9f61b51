"""Files that are little more than an array."""

import re
from pathlib import Path

import numpy as np

from eorml.io.found import Found, chosen, labelled, require_room, require_size
from eorml.plumbing.errors import InputError

OLD_BOX = re.compile(r"_(\d+)_(\d+(?:\.\d+)?)Mpc")


def read_npy(path: Path) -> Found:
    mapped = np.load(path, mmap_mode="r")
    require_room(mapped.shape)
    return Found(np.array(mapped))


def read_npz(path: Path, key: str | None) -> Found:
    with np.load(path) as file:
        names = [name for name in file if key or file[name].ndim == 3]
        return labelled(file[chosen(key, names)], file)


def read_cbin(path: Path) -> Found:
    """Three int32 lengths, and then the values in C order, as tools21cm writes them."""
    shape = tuple(np.fromfile(path, "<i4", 3).tolist())
    if len(shape) < 3 or min(shape) < 1:
        raise InputError(f"it should start with three lengths, not {shape}; it is no .cbin file")
    count = shape[0] * shape[1] * shape[2]
    size = 8 if path.stat().st_size == 12 + 8 * count else 4
    require_size(path, 12 + size * count, f"its shape {shape}")
    require_room(shape)
    return Found(np.fromfile(path, f"<f{size}", offset=12).reshape(shape))


def read_old_box(path: Path) -> Found:
    """Raw float32 from 21cmFAST 1 or 2, named like delta_T_z008.00_nf0.5_200_300Mpc."""
    cells, box_mpc = OLD_BOX.findall(path.name)[-1]
    shape = (int(cells),) * 3
    require_size(path, 4 * int(cells) ** 3, f"a box of {cells}³")
    require_room(shape)
    if "FLIPBOXES1" in path.name:
        raise InputError(
            "FLIPBOXES1 reorders the axes; save it as .npy, with the line of sight last"
        )
    redshift, start = (re.search(rf"_{tag}(\d+\.\d+)", path.name) for tag in ("z", "zstart"))
    is_brightness = "delta_T" in path.name
    return Found(
        np.fromfile(path, "<f4").reshape(shape),
        "mK" if is_brightness else None,
        float(box_mpc) / int(cells),
        redshift and float(redshift[1]),
        float(start[1]) if start else None,
        filters=[] if is_brightness else None,
    )
