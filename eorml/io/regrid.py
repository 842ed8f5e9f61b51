"""From a grid of angles and frequencies to comoving cubic cells, and back."""

import numpy as np
import torch
from astropy.cosmology import FLRW
from torch import Tensor

from eorml.cosmology import REST_FREQUENCY_MHZ, distance_mpc, slice_redshifts
from eorml.geometry import Geometry
from eorml.io.footprint import Footprint
from eorml.io.found import DamagedError, require_room
from eorml.plumbing.arrays import slabs
from eorml.plumbing.errors import InputError

LOBES = 8  # Of the Lanczos kernel, which then keeps the power within 1% up to 0.7 of Nyquist.
CPU = torch.device("cpu")


def regridded(
    images: np.ndarray,
    to_mk: np.ndarray,
    footprint: Footprint,
    cosmology: FLRW,
    cell_mpc: float | None,
) -> tuple[np.ndarray, float, np.ndarray]:
    """The largest centred box that every channel covers, with its cell size and redshifts.

    `images` is (channels, x, y), and is read a few channels at a time. By default a cell is as
    large as the coarsest pixel or channel, so that every mode of the box is measured.
    """
    falling = slice(None, None, -1 if np.diff(footprint.frequencies_mhz)[0] > 0 else 1)
    images, to_mk, megahertz = images[falling], to_mk[falling], footprint.frequencies_mhz[falling]
    redshifts = REST_FREQUENCY_MHZ / megahertz - 1
    distances = distance_mpc(cosmology, redshifts)
    coarsest = max(np.diff(distances).max(), footprint.pixel_rad.max() * distances[-1])
    cell_mpc, (pixels, pixel_rad) = cell_mpc or float(coarsest), footprint.upright
    across = np.floor(pixels * pixel_rad * distances[0] / cell_mpc + 0.01)
    slices = int((distances[-1] - distances[0]) / cell_mpc + 1.01)
    if min(*across, slices) < 2:
        raise InputError(
            f"cells of {cell_mpc:.3g} Mpc leave under two along an axis; "
            "check CDELT1, CDELT2 and CDELT3"
        )
    require_room((*across.tolist(), max(slices, len(images))))
    across = across.astype(int)
    flat, zeros = torch.empty(len(images), *across.tolist()), np.zeros(len(images))
    for part in slabs(len(images), pixels.prod(), CPU):
        some = np.multiply(images[part], to_mk[part, None, None], dtype=np.float32)
        if (bad := (~np.isfinite(some)).sum((1, 2))).any():
            raise DamagedError(
                f"the channel at {megahertz[part][bad.argmax()]:.2f} MHz has {bad.max()} NaN or "
                "infinite pixels; mend them, or cut the band"
            )
        zeros[part] = (some == 0).mean((1, 2))
        steps = cell_mpc / (pixel_rad * distances[part, None])
        flat[part] = _rescaled(footprint.to_upright(some), steps, across)
    # In a simulation, a wholly ionised channel has neighbours that are mostly so.
    if (np.abs(np.diff(zeros)) > 0.9).any():
        raise InputError(
            f"the channel at {megahertz[zeros.argmax()]:.2f} MHz is all zeros, as if "
            "flagged; fill it, or cut the band"
        )
    channels = np.arange(len(images))
    positions = np.interp(distances[0] + cell_mpc * np.arange(slices), distances, channels)
    steps = cell_mpc / np.interp(positions, channels, np.gradient(distances))
    cube = flat.flatten(1).T @ _kernel(positions, steps, len(images)).T
    return (
        cube.view(*across.tolist(), -1).numpy(),
        cell_mpc,
        slice_redshifts(redshifts[0], slices, cell_mpc, cosmology),
    )


def on_sky(values: np.ndarray, geometry: Geometry, footprint: Footprint) -> np.ndarray:
    """A map of comoving cells as (channels, x, y) on the image's grid, as `regridded` placed it.

    Pixels over a cell from the outermost cells' centres are NaN. The rest stay within the range of
    the map's values, so that a probability is still one.
    """
    (*across, slices), cell_mpc = geometry.shape, geometry.cell_mpc
    distances = distance_mpc(geometry.cosmology, REST_FREQUENCY_MHZ / footprint.frequencies_mhz - 1)
    depths = (distances - front_mpc(geometry, footprint)) / cell_mpc
    kernel = _kernel(depths.clip(0, slices - 1), np.abs(np.gradient(depths)), slices)
    flat = (kernel @ torch.from_numpy(values).float().flatten(0, 1).T).view(-1, *across)
    images = np.empty((footprint.channels, *footprint.shape), np.float32)
    (pixels, pixel_rad), reach = footprint.upright, (np.array(across) + 1) / 2 * cell_mpc
    # The distance up to which each pixel still points into the box.
    farthest = 1 / (np.abs(footprint.pixel_offsets) / reach[:, None, None]).max(0).clip(min=1e-9)
    for part in slabs(len(images), pixels.prod(), CPU):
        steps = pixel_rad * distances[part, None] / cell_mpc
        some = footprint.from_upright(_rescaled(flat[part].numpy(), steps, pixels).numpy())
        inside = distances[part, None, None] <= farthest
        images[part] = np.where(inside, some.clip(values.min(), values.max()), np.nan)
    images[(depths < -1) | (depths > slices)] = np.nan
    return images


def front_mpc(geometry: Geometry, footprint: Footprint) -> float:
    """The distance of a cube's first slice. A cube that the image cannot have given is refused."""
    ends = np.array([geometry.redshifts[0], geometry.redshifts[-1]])
    band = REST_FREQUENCY_MHZ / footprint.frequencies_mhz - 1
    front, (pixels, pixel_rad) = distance_mpc(geometry.cosmology, ends)[0], footprint.upright
    too_wide = (np.array(geometry.shape[:2]) - 1) * geometry.cell_mpc > pixels * pixel_rad * front
    if too_wide.any() or not band.min() - 0.01 < ends[0] < ends[1] < band.max() + 0.01:
        raise InputError(
            "the cube does not lie within the field and band of the image; "
            "give the FITS image that it was read from"
        )
    return float(front)


def _rescaled(images: np.ndarray, steps: np.ndarray, shape: np.ndarray) -> Tensor:
    """Each image on a grid of this shape about its centre, with (x, y) steps in its own pixels."""
    axes = list(zip(images.shape[1:], shape, steps.T, strict=True))
    is_square = axes[0][:2] == axes[1][:2] and np.array_equal(*steps.T)
    kernels = []
    for old, new, step in axes[:1] if is_square else axes:
        positions = (old - 1) / 2 + (np.arange(new) - (new - 1) / 2) * step[:, None]
        kernels.append(_kernel(positions.clip(-0.5, old - 0.5), step[:, None], old))
    return kernels[0] @ torch.from_numpy(images.copy(order="K")) @ kernels[-1].mT


def _kernel(positions: np.ndarray, steps: np.ndarray, size: int) -> Tensor:
    """(..., positions, size) weights that interpolate, removing what wider steps cannot hold."""
    widths = torch.from_numpy(np.maximum(steps, 1)[..., None])
    apart = ((torch.from_numpy(positions[..., None]) - torch.arange(size)) / widths).float()
    angles = apart.clamp_(-LOBES, LOBES).abs_().clamp_(min=1e-6).mul_(np.pi)
    weights = angles.sin().mul_((angles / LOBES).sin_()).div_(angles.square_())
    return weights.div_(weights.sum(-1, keepdim=True))
