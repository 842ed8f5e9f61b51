"""Cubes, recipes and commands that several test modules use."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

import eorml as eo

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
EORML = [sys.executable, "-m", "eorml"]


def white(shape, cell_mpc=2.0, *, cone=False, seed=0, dtype=torch.float32):
    """Unit white noise as a box at z = 8, or as a light cone from z = 7."""
    values = torch.from_numpy(np.random.default_rng(seed).standard_normal(shape)).to(dtype)
    return eo.Cube(values, cell_mpc, eo.slice_redshifts(7.0, shape[-1], cell_mpc) if cone else 8.0)


def full_k(shape, cell_mpc):
    """kx, ky, kz on the whole Fourier grid, from NumPy alone."""
    return np.meshgrid(*(2 * np.pi * np.fft.fftfreq(n, cell_mpc) for n in shape), indexing="ij")


def gaussian_information(sky):
    """The exact Fisher matrix of a `GaussianSky`, for its amplitude and slope."""
    k = np.linalg.norm(full_k((sky.cells,) * 3, sky.box_mpc / sky.cells), axis=0).ravel()[1:]
    slopes = np.stack([np.full_like(k, np.log(10)), np.log(k / sky.pivot_k)])
    return slopes @ slopes.T / 2


def command(*arguments, launcher=(), **options):
    return subprocess.run(
        [*map(str, launcher), *EORML, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
        **options,
    )


def assert_same_campaign(first, second):
    assert torch.equal(first.indices, second.indices)
    assert torch.equal(first.parameters, second.parameters)
    assert torch.equal(first.seeds, second.seeds)
    assert first.failures == second.failures
    if "summary" in first.settings:
        assert torch.equal(first.summaries, second.summaries)
    else:
        for a, b in zip(first, second, strict=True):
            assert torch.equal(a.brightness_mk, b.brightness_mk)
