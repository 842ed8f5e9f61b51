"""Foreground avoidance: removing the modes of the wedge."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from pydantic import Field, model_validator
from torch import Tensor

from eorml import fourier
from eorml.cosmology import distance_mpc, hubble_per_mpc
from eorml.cube import Cube, require_cube
from eorml.geometry import Geometry
from eorml.plumbing.errors import InputError
from eorml.plumbing.record import NonNegative, Positive, Record
from eorml.protocols import Step

if TYPE_CHECKING:
    from astropy.cosmology import FLRW

OVERLAP = 4  # How many of the rolling windows cover each slice.
LEAST_OUTSIDE = 0.5  # Soft edges, ours or a user's, leave some of the variance inside the wedge.


class Wedge(Record, Step):
    """Keeps a mode if |k∥| > k⊥ tan ψ + `buffer_k`, and |k∥| > `min_k_par`. k∥ = 0 always goes.

    With neither `angle_deg` nor `fov_deg`, ψ is the horizon's at each redshift.
    """

    angle_deg: Annotated[float, Field(ge=0, lt=90)] | None = None
    """A fixed angle ψ from the k⊥ axis."""
    fov_deg: Annotated[float, Field(gt=0, le=90)] | None = None
    """The angular radius of the field of view; 90 is the horizon."""
    buffer_k: NonNegative = 0.0
    """Added to the wedge's edge in k∥, in 1/Mpc."""
    min_k_par: NonNegative = 0.0
    """A floor in k∥, in 1/Mpc."""
    window_mpc: Positive = 256.0
    """The length of the tapered window that rolls along a light cone."""
    correct_edge: bool = True
    """Spectra of a light cone divide out the power that the soft edge takes from kept modes."""

    @model_validator(mode="after")
    def _one_slope(self) -> Self:
        if self.angle_deg is not None and self.fov_deg is not None:
            raise InputError("give angle_deg or fov_deg, not both")
        return self

    def slope(self, redshifts: ArrayLike, cosmology: FLRW) -> np.ndarray:
        """tan ψ = sin(θ_FoV) D_M H / (c (1 + z)), unless the angle is fixed."""
        z = np.asarray(redshifts, dtype=float)
        if self.angle_deg is not None:
            return np.full_like(z, math.tan(math.radians(self.angle_deg)))
        horizon = distance_mpc(cosmology, z) * hubble_per_mpc(cosmology, z) / (1 + z)
        return horizon * math.sin(math.radians(self.fov_deg or 90))

    def edge(self, k_perp: Tensor, slope: Tensor | float) -> Tensor:
        """The highest k∥ that is removed."""
        # The margin removes modes that lie on the edge, whichever way they round.
        return (k_perp * slope + self.buffer_k).clamp(min=self.min_k_par) * (1 + 1e-9)

    def kept_modes(self, geometry: Geometry) -> Tensor:
        """The modes outside the wedge at the geometry's highest redshift, where it is steepest."""
        k_perp, k_par = fourier.cylindrical(geometry)
        return k_par > self.edge(
            k_perp, float(self.slope(geometry.redshifts[-1], geometry.cosmology))
        )

    def __call__(self, cube: Cube) -> Cube:
        require_cube(cube, "a step's input")
        sky, grid = cube.brightness_mk, cube.geometry.unfiltered()
        if grid.is_light_cone:
            filtered = _rolling(self, grid, sky.device, sky.dtype).apply(sky)
        else:
            modes = torch.fft.rfftn(sky, dim=fourier.SPACE) * _mask(
                self, grid, sky.device, sky.dtype
            )
            filtered = torch.fft.irfftn(modes, grid.shape, dim=fourier.SPACE)
        return cube.with_brightness(filtered, filtered_by=self)

    def describe(self) -> dict[str, Any]:
        settings = super().describe()
        if self.correct_edge:
            del settings["correct_edge"]
        return settings

    def require_applied(self, cube: Cube) -> None:
        """Refuse data that are said to have had this wedge, if most of their power is inside it."""
        before, after = (float(one.brightness_mk.var()) for one in (cube, self(cube)))
        if after < LEAST_OUTSIDE * before:
            raise InputError(
                f"{1 - after / before:.0%} of these data's variance lies inside the wedge, so they "
                "have not had it; have it applied instead"
            )


def uncorrected(cube: Cube) -> Cube:
    """The same data, as if their wedge had `correct_edge=False`."""
    filters = tuple(
        step.replace(correct_edge=False) if isinstance(step, Wedge) else step
        for step in cube.filters
    )
    return Cube.on(replace(cube.geometry, filters=filters), cube.brightness_mk)


def edge_response(geometry: Geometry, window: Tensor | None = None) -> Tensor | None:
    """The share of white noise's power that the wedge leaves in each `rfftn` mode of a light cone.

    Near the wedge's edge it is below 1 even in kept modes, since the rolling filter is soft and a
    section is short. It is 1 in removed modes, and None if there is nothing to correct.

    Args:
        window: the taper that the spectrum applies along the line of sight.
    """
    wedges = [step for step in geometry.filters if isinstance(step, Wedge) and step.correct_edge]
    if not wedges or not geometry.is_light_cone:
        return None
    (x, y, slices), redshifts = geometry.shape, geometry.cut_from or geometry.redshifts
    cone = replace(geometry.unfiltered(), shape=(x, y, len(redshifts)), redshifts=redshifts)
    start = redshifts.index(geometry.redshifts[0])
    window = torch.ones(slices) if window is None else window.float().cpu()
    waves = torch.zeros(slices // 2 + 1, len(redshifts), dtype=torch.complex64)
    waves[:, start : start + slices] = torch.fft.rfft((window / window.norm()).diag(), dim=0)
    response = torch.ones(x, y, len(waves))
    for wedge in wedges:
        found = _rolling(wedge, cone, waves.device, torch.float32).response(waves)
        # Modes past the last wave are removed, so any value serves for them.
        i, j = (
            (2 * fourier.mode_numbers(size).abs()).clamp(max=count - 1)
            for size, count in zip((x, y), found.shape, strict=False)
        )
        response *= found[i[:, None], j].where(wedge.kept_modes(geometry), 1)
    return response


def _require_modes(kept: Tensor, grid: Geometry) -> None:
    if not kept.any():
        raise InputError(
            f"the wedge removes every mode, as k∥ reaches only {math.pi / grid.cell_mpc:.3g}/Mpc; "
            "lower buffer_k and min_k_par, or use smaller cells"
        )


@lru_cache(maxsize=8)
def _mask(wedge: Wedge, grid: Geometry, device: torch.device, dtype: torch.dtype) -> Tensor:
    _require_modes(kept := wedge.kept_modes(grid), grid)
    return kept.to(device, dtype)


@dataclass(frozen=True)
class _Rolling:
    """Tapers overlapping windows, filters each at its own redshift, and adds them back up."""

    across: tuple[Tensor, Tensor]
    """For each sky axis, the real waves that keep any k∥. They are few, so no FFT is needed."""
    windows: Tensor
    """(windows, length) slices, mirrored past the cone's ends so that they add no step."""
    taper: Tensor
    masks: Tensor
    """(x waves, y waves, windows, length // 2 + 1)"""
    shares: Tensor
    """(windows, length) weights with which windows add up to the cone."""

    def apply(self, sky: Tensor) -> Tensor:
        x_waves, y_waves = self.across
        lines = y_waves @ (x_waves @ sky.flatten(-2)).unflatten(-1, sky.shape[-2:])
        frames = torch.fft.irfft(self._spectra(lines) * self.masks).mul_(self.shares)
        lines = _overlap_added(frames, sky.shape[-1])
        return (x_waves.T @ (y_waves.T @ lines).flatten(-2)).view(sky.shape)

    def _spectra(self, lines: Tensor) -> Tensor:
        """(..., windows, length // 2 + 1) from (..., slices)."""
        frames = lines.index_select(-1, self.windows.flatten()).unflatten(-1, self.windows.shape)
        # Without its mean, a window's k∥ = 0 cannot leak through the taper.
        frames = frames - (frames * (self.taper / self.taper.sum())).sum(-1, keepdim=True)
        return torch.fft.rfft(frames * self.taper)

    def response(self, waves: Tensor) -> Tensor:
        """(x waves, y waves, waves): filtered white noise's variance along each unit vector.

        The filter is a sum of one outer product for each mode of each window. A lower k⊥ keeps
        all the modes that a higher one does, so one running sum serves every k⊥.
        """
        near = (waves.abs().sum(0)[self.windows] * self.shares).any(1)
        slices = self.windows[near].unique()
        reads = self._spectra(torch.eye(waves.shape[1])[slices])[:, near]
        negative = fourier.mode_numbers(len(self.taper)) < 0
        half = fourier.mode_numbers(len(self.taper)).abs()
        reads = reads[..., half].conj().where(negative, reads[..., half]).flatten(1).T
        writes = torch.fft.ifft(waves[:, self.windows[near]] * self.shares[near]).flatten(1)
        masks = self.masks[:, :, near][..., half].flatten(2).flatten(0, 1)
        order = masks.sum(0).argsort(descending=True)
        reads, writes = reads[order], writes[:, order]
        counts, level_of_column = masks.sum(1).long().unique(return_inverse=True)
        matrix, levels = waves.new_zeros(len(waves), len(slices)), []
        for done, count in pairwise([0, *counts.tolist()]):
            matrix.addmm_(writes[:, done:count], reads[done:count])
            levels.append(torch.view_as_real(matrix).flatten(1).norm(dim=1).square())
        return torch.stack(levels)[level_of_column].unflatten(0, self.masks.shape[:2])


def _overlap_added(frames: Tensor, slices: int) -> Tensor:
    """(..., slices) from (..., windows, length), where the first window starts three hops early."""
    *batch, windows, length = frames.shape
    hops = frames.unflatten(-1, (OVERLAP, -1))
    total = frames.new_zeros(*batch, windows + OVERLAP - 1, length // OVERLAP)
    for hop in range(OVERLAP):
        total[..., hop : hop + windows, :] += hops[..., hop, :]
    start = length - length // OVERLAP
    return total.flatten(-2)[..., start : start + slices]


@lru_cache(maxsize=4)
def _rolling(wedge: Wedge, grid: Geometry, device: torch.device, dtype: torch.dtype) -> _Rolling:
    slices = grid.shape[2]
    hop = max(2, min(round(wedge.window_mpc / grid.cell_mpc), slices) // OVERLAP)
    length = hop * OVERLAP
    centres = torch.arange(-hop, slices + 2 * hop, hop)
    unbounded = centres[:, None] + torch.arange(length) - length // 2
    windows = fourier.reflected(unbounded, slices)

    redshifts = np.array(grid.redshifts)[centres.clamp(0, slices - 1)]
    slopes = torch.from_numpy(wedge.slope(redshifts, grid.cosmology))
    k_par = fourier.wavenumbers(length, grid.cell_mpc, half=True)
    across, k = [], []
    for size in grid.shape[:2]:
        numbers, waves = fourier.real_waves(size)
        wavenumbers = numbers.double() * (2 * math.pi / (size * grid.cell_mpc))
        used = wedge.edge(wavenumbers, float(slopes.min())) < k_par[-1]
        across.append(waves[used].to(device, dtype))
        k.append(wavenumbers[used])
    edges = wedge.edge(k[0][:, None].hypot(k[1])[..., None], slopes)
    _require_modes(masks := k_par > edges[..., None], grid)

    taper = torch.blackman_window(length, dtype=torch.float64)
    shares = taper * ((unbounded >= 0) & (unbounded < slices))
    shares /= windows.flatten().bincount((shares * taper).flatten())[windows]
    floats = (tensor.to(device, dtype) for tensor in (taper, masks, shares))
    return _Rolling((across[0], across[1]), windows.to(device), *floats)
