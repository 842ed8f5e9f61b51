"""Redshift-space distortions: each cell is seen where its peculiar velocity puts it."""

import math

import torch
from torch import Tensor

from eorml.cosmology import hubble_per_mpc
from eorml.cube import Cube
from eorml.sky.request import Request

SUBCELLS = 4


def moved(cube: Cube, flow: Tensor, request: Request) -> Cube:
    """The sky in redshift space (Greig & Mesinger 2018), without the margins of a light cone.

    Brightness is conserved, so it rises where cells converge. The truth fields are the means over
    the gas that arrives, so a cell is ionised only if all of that gas is.

    Args:
        cube: a sky or a batch in real space, on `request.cone` if it is a light cone.
        flow: the comoving velocity along the line of sight over c, for each sky or for all.
        request: what the cube was made for.
    """
    geometry, periodic = cube.geometry, not request.slices
    hubble = torch.from_numpy(hubble_per_mpc(geometry.cosmology, geometry.redshifts)).to(flow)
    shares = _shares(flow / (hubble * geometry.cell_mpc), periodic)
    kept = slice(request.margin, geometry.shape[2] - request.margin)

    def deposited(field: Tensor) -> Tensor:
        total = field.new_zeros(*field.shape[:-1], kept.stop - kept.start)
        for offset, share in shares.items():
            for into, out_of in _runs(offset, kept, field.shape[-1], periodic):
                total[..., into].addcmul_(field[..., out_of], share[..., out_of])
        return total

    arrived = deposited(torch.ones_like(flow))
    neutral, spin = (
        None if truth is None else (deposited(truth) / arrived).where(arrived > 0, truth[..., kept])
        for truth in (cube.neutral_fraction, cube.spin_temperature_k)
    )
    brightness = deposited(cube.brightness_mk)
    return Cube.on(geometry.section(kept), brightness, neutral, spin, cube.observables)


def _shares(shift: Tensor, periodic: bool) -> dict[int, Tensor]:
    """For each whole number of cells, the share of every cell that moves that far.

    A cell is cut into sub-cells, and `shift` (in cells) is interpolated to their centres.
    """
    before, after = shift.roll(1, -1), shift.roll(-1, -1)
    if not periodic:
        before[..., 0] = 2 * shift[..., 0] - shift[..., 1]
        after[..., -1] = 2 * shift[..., -1] - shift[..., -2]
    near_edges = []
    for index in range(SUBCELLS):
        centre = (index + 0.5) / SUBCELLS - 0.5
        near_edges.append(
            shift.lerp(after if centre > 0 else before, abs(centre)) + index / SUBCELLS
        )
    edges = torch.stack(near_edges)
    least, most = torch.stack(edges.aminmax()).tolist()
    shares, nearer = {}, torch.zeros_like(shift)
    for offset in range(math.floor(least), math.floor(most + 1 / SUBCELLS) + 1):
        within = (offset + 1 - edges).clamp_(0, 1 / SUBCELLS).sum(0)
        shares[offset], nearer = within - nearer, within
    return shares


def _runs(offset: int, kept: slice, length: int, periodic: bool) -> list[tuple[slice, slice]]:
    """Stretches of the kept slices, and the slices that reach them by moving `offset` cells."""
    runs = []
    for distance in (offset % length, offset % length - length) if periodic else (offset,):
        low, high = max(kept.start, distance), min(kept.stop, length + distance)
        if low < high:
            into = slice(low - kept.start, high - kept.start)
            runs.append((into, slice(low - distance, high - distance)))
    return runs
