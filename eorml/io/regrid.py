"""From a grid of angles and frequencies to comoving cubic cells."""

import numpy as np
import torch
from astropy.cosmology import FLRW
from torch import Tensor

from eorml.cosmology import REST_FREQUENCY_MHZ, distance_mpc, slice_redshifts
from eorml.io.found import require_room
from eorml.plumbing.errors import InputError

LOBES = 8  # Of the Lanczos kernel, which then keeps the power within 1% up to 0.7 of Nyquist.


def regridded(
    images: np.ndarray,
    to_mk: np.ndarray,
    pixel_rad: np.ndarray,
    frequencies_mhz: np.ndarray,
    cosmology: FLRW,
    cell_mpc: float | None,
) -> tuple[np.ndarray, float, np.ndarray]:
    """The largest centred box that every channel covers, with its cell size and redshifts.

    `images` is (channels, x, y) by falling frequency, and is read a channel at a time. By default
    a cell is as large as the coarsest pixel or channel, so that every mode of the box is measured.
    """
    redshifts = REST_FREQUENCY_MHZ / frequencies_mhz - 1
    distances = distance_mpc(cosmology, redshifts)
    cell_mpc = cell_mpc or float(max(np.diff(distances).max(), pixel_rad.max() * distances[-1]))
    across = (np.array(images.shape[1:]) * pixel_rad * distances[0] / cell_mpc + 0.01).astype(int)
    slices = int((distances[-1] - distances[0]) / cell_mpc + 1.01)
    if min(*across, slices) < 2:
        raise InputError(
            f"cells of {cell_mpc:.3g} Mpc leave under two along an axis; "
            "check CDELT1, CDELT2 and CDELT3"
        )
    require_room((*across.tolist(), max(slices, len(images))))
    flat = torch.empty(len(images), *across.tolist())
    zeros = np.zeros(len(images))
    for channel, distance in enumerate(distances):
        x, y = (
            _kernel((old - 1) / 2 + (np.arange(new) - (new - 1) / 2) * step, step, old)
            for old, new, step in zip(
                images.shape[1:], across, cell_mpc / (pixel_rad * distance), strict=True
            )
        )
        image = torch.from_numpy((images[channel] * to_mk[channel]).astype(np.float32, order="C"))
        if bad := int((~image.isfinite()).sum()):
            raise InputError(
                f"the channel at {frequencies_mhz[channel]:.2f} MHz has {bad} NaN or infinite "
                "pixels; mend them, or cut the band"
            )
        flat[channel], zeros[channel] = x @ image @ y.T, (image == 0).double().mean()
    # In a simulation, a wholly ionised channel has neighbours that are mostly so.
    if (np.abs(np.diff(zeros)) > 0.9).any():
        raise InputError(
            f"the channel at {frequencies_mhz[zeros.argmax()]:.2f} MHz is all zeros, as if "
            "flagged; fill it, or cut the band"
        )
    positions = np.interp(
        distances[0] + cell_mpc * np.arange(slices), distances, np.arange(len(images))
    )
    steps = cell_mpc / np.interp(positions, np.arange(len(images)), np.gradient(distances))
    cube = flat.flatten(1).T @ _kernel(positions, steps, len(images)).T
    return (
        cube.view(*across.tolist(), -1).numpy(),
        cell_mpc,
        slice_redshifts(redshifts[0], slices, cell_mpc, cosmology),
    )


def _kernel(positions: np.ndarray, steps: np.ndarray | float, size: int) -> Tensor:
    """(positions, size) weights that interpolate, after removing what wider steps cannot hold."""
    offsets = (positions[:, None] - np.arange(size)) / np.maximum(steps, 1).reshape(-1, 1)
    apart = torch.from_numpy(offsets).float()
    weights = apart.sinc() * (apart / LOBES).sinc() * (apart.abs() < LOBES)
    return weights / weights.sum(1, keepdim=True)
