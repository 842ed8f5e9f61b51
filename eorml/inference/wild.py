"""Finding the few simulations that went wild, by how far each lies from the trend with θ."""

import warnings

import torch
from scipy.spatial import KDTree
from torch import Tensor

from eorml.plumbing import seeds
from eorml.training.scaling import Scaling

FEWEST_ROWS = 50
DIRECTIONS = 64
CENTRES, FITTED_ROWS = 200, 8192


def find_wild(points: Tensor | None, x: Tensor, map_shape: tuple[int, ...] | None = None) -> Tensor:
    """Which rows are far beyond the scatter of the others. At most one in twenty can be.

    It warns if there are any, since the caller leaves them out.

    Args:
        points: (rows, parameters) θ, in units of about its spread; None if θ hardly varies.
        x: (rows, ...) summaries.
    """
    wild = torch.zeros(len(x), dtype=torch.bool)
    if len(x) < FEWEST_ROWS:
        return wild
    scaled = Scaling.fit(x.flatten(1), map_shape)(x.flatten(1))
    # An entry that mostly has one value has no scatter by which to judge the rest.
    sample = scaled[:: len(scaled) // 512 + 1]
    scaled = scaled[:, (sample == sample.median(0).values).double().mean(0) < 0.5].clamp(-1e3, 1e3)
    if not scaled.shape[1]:
        return wild
    with seeds.seeded(0):
        directions = leading_directions(scaled, len(scaled) // 10)
        trend_in = torch.zeros(len(x), 1) if points is None else points
        values = project(scaled, directions)
        means, distances = trend(trend_in, values)
    limit = fence(distances)
    wild = distances > limit
    if points is not None and wild.any():
        # Where the neighbours in θ lie far from the trend too, that is the model's own behaviour.
        neighbours = KDTree(points.numpy()).query(points[wild].numpy(), 16)[1]
        local = distances[torch.from_numpy(neighbours)].quantile(0.8, dim=1) / distances.quantile(
            0.8
        )
        alone = distances[wild] > limit * local.clamp(1, 8)
        # At the edge of such a regime few neighbours share it, but the summaries are alike.
        scatter = (values - means).norm(dim=1).median()
        alike = torch.cdist(values[wild], values[wild][~alone]) < 2 * scatter
        wild[wild.clone()] = alone & ~alike.any(1)
    if wild.any():
        warnings.warn(
            f"{int(wild.sum())} of {len(wild)} simulations lie far outside the scatter of the "
            f"others and are left out; the first is row {int(wild.nonzero()[0])}",
            stacklevel=4,
        )
    return wild


def fence(distances: Tensor) -> Tensor:
    """The distance beyond which a row is wild. The heavier the tail, the further out it lies.

    A power-law tail through the quantiles 75% and 95% leaves one row in 10,000 beyond it.
    """
    low, high = distances.quantile(distances.new_tensor([0.75, 0.95])).clamp(min=1e-6)
    return high * ((high / low) ** 4).clamp(min=2)


def trend(points: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """The mean of `values` at each point, and each row's Mahalanobis distance from it.

    The mean is a sum of Gaussian bumps and a plane. It is refitted without the furthest rows.
    """
    points, values, order = points.double(), values.double(), torch.randperm(len(points))
    centres = points[order[: min(CENTRES, len(points) // 6)]]
    reach = torch.cdist(centres, centres).mean() + 1e-9

    def features(at: Tensor) -> Tensor:
        bumps = (-(torch.cdist(at, centres) / reach).square()).exp()
        return torch.cat([bumps, at, torch.ones_like(at[:, :1])], 1)

    design, known = features(points[order[:FITTED_ROWS]]), values[order[:FITTED_ROWS]]
    offsets = (known - known.median(0).values).abs()
    distances = (offsets / (offsets.quantile(0.9, dim=0) + 1e-6)).amax(1)
    for _ in range(3):
        kept = distances <= distances.quantile(0.95)
        products = design[kept].T @ design[kept] + 1e-3 * torch.eye(design.shape[1])
        weights = torch.linalg.solve(products, design[kept].T @ known[kept])
        residuals = known - design @ weights
        whiten = whitener(residuals[kept].T @ residuals[kept] / kept.sum())
        distances = (residuals @ whiten).norm(dim=1)
    means = torch.cat([features(some) @ weights for some in points.split(FITTED_ROWS)])
    return means, ((values - means) @ whiten).norm(dim=1)


def whitener(covariance: Tensor) -> Tensor:
    """The triangular matrix by which rows with this covariance get the identity's."""
    floor = (1e-8 + 1e-6 * covariance.diagonal()).diag()
    return torch.linalg.cholesky(covariance + floor).inverse().T


def leading_directions(scaled: Tensor, most: int) -> Tensor:
    """(entries, directions): the principal components of a summary."""
    return torch.svd_lowrank(scaled, max(1, min(scaled.shape[1], DIRECTIONS, most)))[2]


def project(scaled: Tensor, directions: Tensor) -> Tensor:
    """Along each direction, and then the logarithm of what they leave of a long summary."""
    along = scaled @ directions
    if directions.shape[0] == directions.shape[1]:
        return along
    left = (scaled - along @ directions.T).norm(dim=1, keepdim=True)
    return torch.cat([along, (left + 1e-3).log()], 1)
