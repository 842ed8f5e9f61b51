"""Seeds and random numbers that depend on nothing but what they are for."""

import math
import shutil
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eorml.plumbing.errors import InputError, unknown

LIMIT = 2**32  # 21cmFAST and torch both keep 32 bits of a seed.
MAX_INDEX = 2**27
FEWEST_GPU_STREAMS = 6  # One stream is quicker on the CPU, even with its copy to the GPU.

# Each purpose owns a range of 32-bit counters. Stored campaigns depend on the order: append only.
_FIRST_PURPOSES = (
    *("training sky", "training noise", "training parameters"),
    *("calibration sky", "calibration noise", "calibration parameters"),
    *("mock sky", "mock noise", "mock parameters"),
    *("step", "fit", "sample", "training step", "network sky", "network validation"),
    *("fiducial sky", "fiducial noise", "fiducial parameters"),
    *("derivative sky", "derivative noise", "derivative parameters"),
    *("training fiducial sky", "training fiducial noise"),
    *("training derivative sky", "training derivative noise"),
)
_LATER_PURPOSES = ("simulator sky", "simulator noise", "simulator copy", "redraw")
_SIZES = dict.fromkeys(_FIRST_PURPOSES, MAX_INDEX) | dict.fromkeys(_LATER_PURPOSES, 2**23)
PURPOSES = {
    purpose: range(end - size, end)
    for (purpose, size), end in zip(_SIZES.items(), accumulate(_SIZES.values()), strict=True)
}
assert sum(_SIZES.values()) <= LIMIT


def check(seed: Any) -> int:
    """`seed` as an int, refusing what a 32-bit generator would silently truncate."""
    if isinstance(seed, Tensor):
        seed = seed.tolist()
    whole = isinstance(seed, int | np.integer) and not isinstance(seed, bool)
    if not whole or not 0 <= seed < LIMIT:
        raise InputError(f"seed must be a whole number from 0 to {LIMIT - 1}, not {seed!r}")
    return int(seed)


def derive(seed: int, index: int, purpose: str) -> int:
    """The 32-bit seed for item `index` of `purpose` in the run that `seed` starts.

    For one `seed` this is a permutation of (index, purpose), so no two results collide.
    """
    if purpose not in PURPOSES:
        raise unknown("purpose", purpose, PURPOSES)
    counters = PURPOSES[purpose]
    if not 0 <= index < len(counters):
        raise InputError(f"index {index} of '{purpose}' is outside 0 to {len(counters) - 1}")
    return _scramble(_scramble(check(seed) + 0x9E3779B9) + _scramble(counters[index]))


def _scramble(word: int) -> int:
    """A bijection on 32-bit words: xor-shifts and odd multipliers can each be undone."""
    word %= LIMIT
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        word = (word ^ word >> 15) * multiplier % LIMIT
    return word ^ word >> 16


def require_unseen(sky_seeds: Any, seen: Tensor, by: str) -> None:
    """Refuse skies whose initial conditions a learned step has met."""
    if shared := int(torch.isin(torch.as_tensor(sky_seeds).long().cpu(), seen).sum()):
        raise InputError(
            f"{shared} of these skies share their seed with {by}, which would flatter any "
            "result; use other seeds"
        )


def generator(seed: int, stream: str) -> np.random.Generator:
    """A generator for one named use of `seed`, independent of its other uses."""
    return np.random.Generator(np.random.SFC64([check(seed), zlib.crc32(stream.encode())]))


def normal(shape: Sequence[int], source: np.random.Generator, device: torch.device) -> Tensor:
    """Standard normal numbers, the same on every device up to rounding."""
    return _from_uniform(torch.from_numpy(source.random(tuple(shape), np.float32)).to(device))


def normals(
    shape: Sequence[int], seeds: Sequence[int], stream: str, device: torch.device
) -> Tensor:
    """(seeds, *shape): for each seed, what `normal` gives from `generator(seed, stream)`."""
    sources, count = [generator(seed, stream) for seed in seeds], math.prod(shape)
    if device.type == "cuda" and len(sources) >= FEWEST_GPU_STREAMS and _triton_works():
        from eorml.plumbing import gpu_random

        uniform = gpu_random.uniform(sources, count, device)
    else:
        drawn = np.empty((len(sources), count), np.float32)
        for row, source in zip(drawn, sources, strict=True):
            source.random(dtype=np.float32, out=row)
        uniform = torch.from_numpy(drawn).to(device)
    return _from_uniform(uniform).reshape(len(sources), *shape)


@cache
def _triton_works() -> bool:
    """It comes with torch's CUDA builds for Linux, and needs a C compiler."""
    compiler = shutil.which("gcc") or shutil.which("clang")
    return bool(torch.cuda.is_available() and find_spec("triton") and compiler)


def _from_uniform(uniform: Tensor) -> Tensor:
    # The offset centres the 2**24 possible values in (-1, 1), where erfinv is finite.
    return uniform.sub_(0.5 - 2.0**-25).mul_(2).erfinv_().mul_(2**0.5)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch's global generator for a library that uses it, and restore it afterwards."""
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        torch.manual_seed(check(seed))
        yield
