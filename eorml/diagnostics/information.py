"""How much a posterior has learned, from its samples alone."""

import math

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import special
from torch import Tensor

from eorml.diagnostics.sbc import FEWEST_SAMPLES
from eorml.inference.proposal import cholesky, covariance
from eorml.plumbing.arrays import as_tensor
from eorml.plumbing.errors import InputError
from eorml.prior import Prior

NEIGHBOUR, FAR_NEIGHBOUR = 3, 9
CENTRES = 1024
MOST_SAMPLES = 4096


def information_gain(samples: ArrayLike, prior: Prior) -> Tensor:
    """KL(posterior ‖ prior) in nats, for each posterior of (..., samples, parameters).

    The entropy is from nearest neighbours (Kozachenko & Leonenko 1987). They would make a thin,
    curved posterior seem wider than it is, so it is straightened first.

    >>> prior = Prior(a=(0, 8))
    >>> round(float(information_gain(prior.sample(4000, seed=0) / 8, prior)), 1)  # ln 8
    2.1
    """
    samples = as_tensor(samples, "samples").detach().cpu()
    if samples.ndim < 2 or samples.shape[-2] < FEWEST_SAMPLES:
        raise InputError(f"give (..., samples, parameters), with {FEWEST_SAMPLES} samples or more")
    if outside := int((~prior.contains(samples)).sum()):
        raise InputError(f"{outside} samples lie outside the prior; give the prior that they had")
    thinned = samples[..., :: math.ceil(samples.shape[-2] / MOST_SAMPLES), :]
    rows = thinned.reshape(-1, *thinned.shape[-2:])
    # Unbounded coordinates have no edges, at which neighbours would seem too far.
    points = prior.to_unbounded(rows)
    log_prior = (prior.log_prob(rows) + prior.log_jacobian(points)).mean(1)
    return (-torch.stack([entropy(one) for one in points]) - log_prior).view(samples.shape[:-2])


def entropy(points: Tensor) -> Tensor:
    """In nats, of the distribution that (samples, parameters) come from."""
    # The repeats that a chain or resampling makes are no neighbours of each other.
    first = np.unique(points.numpy(), axis=0, return_index=True)[1]
    points = points[np.random.default_rng(0).permutation(first)].double()
    if len(points) < FEWEST_SAMPLES / 2:
        raise InputError(f"a posterior has only {len(points)} distinct samples; give more")
    points = _straightened(points)
    whiten = _whitener(points[None])[0]
    near, far = _by_neighbours(torch.cdist(points[:CENTRES] @ whiten, points @ whiten), whiten)
    if far - near < 0.2:
        return near
    # The estimate still depends on the scale, as for a ring, so measure in each point's own metric.
    return near.minimum(_locally(points[0::2], points[1::2]))


def _straightened(points: Tensor) -> Tensor:
    """Subtract from parameters what a cubic in the others predicts. That keeps every volume."""
    points, free = points - points.mean(0), list(range(points.shape[1]))
    while len(free) > 1:
        fits = {one: _unpredicted(points, one, [i for i in free if i != one]) for one in free}
        best = min(free, key=lambda one: fits[one][1])
        if fits[best][1] > 0.9:
            break
        points[:, best] = fits[best][0]
        free.remove(best)
    return points


def _unpredicted(points: Tensor, column: int, others: list[int]) -> tuple[Tensor, float]:
    """A column's residuals from a cubic, and their size beside those from a plane.

    Each is from a fit to all other rows, so that a cubic gains nothing from fitting noise.
    """
    given = points[:, others] / (points[:, others].std(0) + 1e-30)
    first, second = torch.triu_indices(len(others), len(others))
    plane = torch.cat([torch.ones_like(given[:, :1]), given], 1)
    residuals = []
    for terms in (plane, torch.cat([plane, given[:, first] * given[:, second], given**3], 1)):
        basis = torch.linalg.qr(terms).Q
        misses = points[:, column] - basis @ (basis.T @ points[:, column])
        residuals.append(misses / (1 - basis.square().sum(1)))
    ratio = residuals[1].norm() / residuals[0].norm()
    return residuals[1], float(ratio.nan_to_num(1)) if len(points) > 2 * terms.shape[1] else 1


def _locally(measured: Tensor, shaping: Tensor) -> Tensor:
    """A metric fitted to the neighbours that it measures would shrink them, so others shape it."""
    centres, near = measured[: CENTRES // 2, None], shaping[None]
    for _ in range(2):
        apart = ((shaping - centres) @ _whitener(near)).norm(dim=-1)
        near = shaping[apart.argsort()[:, : 4 * measured.shape[1] + 2]]
    whiten = _whitener(near)
    return _by_neighbours(((measured - centres) @ whiten).norm(dim=-1), whiten, (1,))[0]


def _by_neighbours(
    apart: Tensor, whiten: Tensor, ranks: tuple[int, ...] = (NEIGHBOUR, FAR_NEIGHBOUR)
) -> Tensor:
    """The entropy by each rank of neighbour, from (centres, samples) whitened distances."""
    size, radii = whiten.shape[-1], apart.topk(max(ranks) + 1, largest=False).values[:, ranks]
    ball = size / 2 * math.log(math.pi) - math.lgamma(size / 2 + 1)
    counts = special.digamma(apart.shape[1]) - torch.tensor(ranks).double().digamma()
    stretch = whiten.diagonal(0, -2, -1).log().sum(-1).mean()
    return size * radii.clamp(min=1e-6).log().mean(0) - stretch + ball + counts


def _whitener(points: Tensor) -> Tensor:
    return cholesky(covariance(points)).inverse().mT
