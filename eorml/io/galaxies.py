"""The cross-power of a map with a catalogue of galaxies, and its errors."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from eorml import fourier
from eorml.cosmology import hubble_per_mpc
from eorml.cube import Cube, require_cube
from eorml.geometry import Geometry
from eorml.instrument.wedge import edge_response
from eorml.io.catalogues import Catalogue, Source, read_catalogue
from eorml.io.cubes import reading, sky_grid
from eorml.io.footprint import Footprint
from eorml.io.regrid import front_mpc
from eorml.plumbing.errors import InputError
from eorml.summaries.binning import bin_of, empty_bins
from eorml.summaries.power import PowerSpectrum1D

FEWEST_GALAXIES = 10
MOST_ERRORS = 10_000  # A sample of so many redshift errors gives their damping to 1%.


@dataclass(frozen=True)
class GalaxyCrossPower:
    """P(k) between a map and the overdensity of galaxies, in the map's unit times Mpc³."""

    k: Tensor
    """The mean wavenumber of each bin in 1/Mpc, weighted as its modes are."""
    values: Tensor
    """(..., bins), with the cube's batch axes in front."""
    errors: Tensor
    """Their standard deviations, from sample variance, the map's noise and shot noise."""
    modes: Tensor
    """In each bin, counting k and −k apart."""
    galaxies: int
    """How many lie in the cube."""


def galaxy_cross_power(
    cube: Cube,
    catalogue: Source,
    *,
    like: str | Path,
    k_edges: Sequence[float],
    randoms: Source | None = None,
) -> GalaxyCrossPower:
    """The cross-power of a light cone, or of a map such as the ionised probability, with galaxies.

    Args:
        catalogue: a text or FITS table, or a dict of arrays, with `ra`, `dec` and `z`. Columns
            `z_err` and `weight` are used if it has them.
        like: the FITS image that the cube came from, or that `write` put on the same grid.
        k_edges: in 1/Mpc.
        randoms: an unclustered catalogue with the survey's footprint and selection. It lowers the
            errors of a survey that covers only part of the cube.
    """
    geometry, field = require_cube(cube, "the map").geometry, cube.brightness_mk
    if (grid := sky_grid(Path(like))) is None:
        raise InputError(f"{like} is not an image by RA, Dec and frequency; give the cube's own")
    with reading(Path(like)):
        footprint = Footprint(grid)
        front = front_mpc(geometry, footprint)
    galaxies = read_catalogue(catalogue)
    density, self_pairs, inside = _gridded(galaxies, geometry, footprint, front)
    contrast = density - 1
    if randoms is not None:
        selection, self_pairs, _ = _gridded(read_catalogue(randoms), geometry, footprint, front)
        contrast, density = density - selection, selection

    edges = PowerSpectrum1D(k_edges=tuple(k_edges)).k_edges
    k = fourier.magnitude(geometry)
    bins, kept = bin_of(k, edges), geometry.kept_modes()
    kept[0, 0] = False  # These modes hold the mean brightness and the survey's depth by redshift.
    response = _damping(galaxies, inside, geometry).expand_as(k)
    if (power_kept := edge_response(geometry)) is not None:
        response = response * power_kept.sqrt()

    a = torch.fft.rfftn(field.double(), dim=fourier.SPACE, norm="forward") * geometry.volume_mpc3
    b = (torch.fft.rfftn(contrast, norm="forward") / _cell_window(geometry)).to(a.device)
    pairs = _pair_excess(density, self_pairs)
    copies = fourier.multiplicity(geometry.shape[2]).expand_as(k)
    members = [kept & (bins == number) for number in range(len(edges) - 1)]
    if not (filled := torch.tensor([member.any() for member in members])).all():
        raise empty_bins(geometry, edges, filled)
    rows = []
    for member in members:
        # A mode is weighted by its response, so that damped ones add little noise.
        share = (response**2).where(member, 0)
        if (total := (copies * share).sum()) < 1e-12:
            raise InputError("the redshift errors erase every mode of a bin; lower k_edges")
        weight, there = (response / total)[member].to(a.device), member.to(a.device)
        products, count = a[..., there] * b[there].conj(), copies[member].to(a.device)
        value = (count * weight * products.real).sum(-1)
        # A footprint ties neighbouring modes together, which adds to the sample variance.
        ties = pairs * torch.fft.irfftn(share / total, geometry.shape, norm="forward") ** 2
        variance = (count * (weight * products.abs()) ** 2).sum(-1)
        variance += value**2 * max(0.0, float(ties.mean()))
        rows.append(((copies * share * k).sum() / total, value, variance.sqrt(), count.sum().cpu()))
    mean_k, values, errors, modes = (torch.stack(column, -1) for column in zip(*rows, strict=True))
    return GalaxyCrossPower(mean_k, values, errors, modes.long(), int(inside.sum()))


def _gridded(
    catalogue: Catalogue, geometry: Geometry, footprint: Footprint, front: float
) -> tuple[Tensor, float, np.ndarray]:
    """The density over its mean, the part of its mean square that is shot noise, and who is in it.

    Each galaxy goes to its nearest cell.
    """
    shape, z = np.array(geometry.shape), np.array(geometry.redshifts)
    padded = np.concatenate([[2 * z[0] - z[1]], z, [2 * z[-1] - z[-2]]])
    depth = np.interp(catalogue.redshifts, padded, np.arange(-1, len(z) + 1))
    offsets = footprint.locate(catalogue.ra_deg, catalogue.dec_deg)
    across = offsets * (front / geometry.cell_mpc + depth) + (shape[:2, None] - 1) / 2
    cells = np.floor(np.vstack([across, depth]) + 0.5)
    inside = ((cells >= 0) & (cells < shape[:, None])).all(0) & (catalogue.weights > 0)
    if inside.sum() < FEWEST_GALAXIES:
        raise InputError(
            f"only {inside.sum()} of {len(inside)} galaxies lie in the cube, which spans z = "
            f"{z[0]:.3f} to {z[-1]:.3f}; check that their RA and Dec are in degrees, in its field"
        )
    weights = catalogue.weights[inside] * (geometry.voxels / catalogue.weights[inside].sum())
    places = np.ravel_multi_index(tuple(cells[:, inside].astype(int)), geometry.shape)
    density = np.bincount(places, weights, geometry.voxels).reshape(geometry.shape)
    return torch.from_numpy(density), float((weights**2).sum() / geometry.voxels), inside


def _cell_window(geometry: Geometry) -> Tensor:
    """How much of each mode survives the move to the nearest cell."""
    x, y, z = (
        (fourier.mode_numbers(size, half=axis == 2).double() / size).sinc()
        for axis, size in enumerate(geometry.shape)
    )
    return x[:, None, None] * y[:, None] * z


def _damping(galaxies: Catalogue, inside: np.ndarray, geometry: Geometry) -> Tensor:
    """How much of each k∥ survives Gaussian errors in redshift."""
    sample = np.flatnonzero(inside)[:: inside.sum() // MOST_ERRORS + 1]
    errors_mpc = galaxies.redshift_errors[sample] / hubble_per_mpc(
        geometry.cosmology, galaxies.redshifts[sample]
    )
    phases = np.outer(errors_mpc, fourier.cylindrical(geometry)[1].numpy())
    return torch.from_numpy(np.average(np.exp(-(phases**2) / 2), 0, galaxies.weights[sample]))


def _pair_excess(density: Tensor, self_pairs: float) -> Tensor:
    """At each separation, the share of pairs beyond those of a survey that fills the cube."""
    power = torch.fft.rfftn(density - 1, norm="forward").abs() ** 2
    excess = torch.fft.irfftn(power, density.shape, norm="forward")
    excess[0, 0, 0] -= self_pairs
    return excess
