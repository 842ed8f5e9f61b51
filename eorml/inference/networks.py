"""The untrained networks for each method."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from eorml.inference.classical import Classical
from eorml.inference.derived import Derived
from eorml.inference.likelihoods import FlowLikelihood, GaussianMixture, Ratio
from eorml.inference.settings import Training
from eorml.training.encoder import embedding, perceptron
from eorml.training.scaling import Scaling

SPLINE_ENTRIES = 6  # Longer summaries get affine flows, which cost a tenth as much.
# sbi's defaults change between versions, and stored weights must still fit.
SPLINES: dict[str, Any] = {"num_transforms": 3, "num_bins": 10, "randperm": False}
AFFINE: dict[str, Any] = {"num_transforms": 5, "randperm": False}


def untrained(
    settings: Training, scaling: Scaling, used: Tensor, unbounded: Tensor, derived: int
) -> nn.ModuleList:
    """The ensemble, for θ like these unbounded examples, and any derived quantities' network."""
    networks = [_build(settings, scaling, used, unbounded) for _ in range(settings.ensemble)]
    if derived:
        networks.append(Derived(derived, len(scaling.width), unbounded.shape[1], settings))
    return nn.ModuleList(networks)


def _build(settings: Training, scaling: Scaling, used: Tensor, unbounded: Tensor) -> nn.Module:
    width, parameters, entries = settings.hidden_features, unbounded.shape[1], int(used.sum())
    if settings.method == "nre":
        return Ratio(parameters, width, embedding(entries, width, settings.map_shape))
    if settings.method == "classical":
        return Classical(scaling, used, parameters, width)
    if settings.gaussians:
        full = settings.covariance == "full"
        return GaussianMixture(entries, parameters, width, settings.gaussians, full)
    with warnings.catch_warnings():
        # sbi advises on its own z-scoring, which `Scaling` replaces.
        warnings.filterwarnings("ignore", module="sbi")
        return _from_sbi(settings, unbounded, torch.randn(2, entries))


def _from_sbi(settings: Training, theta: Tensor, x: Tensor) -> nn.Module:
    # sbi takes seconds to import, which the other methods need not pay.
    from sbi.neural_nets import MDNConfig, ZukoMAFConfig, ZukoNSFConfig

    width, parameters, entries = settings.hidden_features, theta.shape[1], x.shape[1]
    shared: dict[str, Any] = {"hidden_features": width, "z_score_condition": "none"}
    if settings.method == "flow-likelihood":
        encoder = perceptron(parameters, width, max(width // 2, parameters))
        kind, shape = (
            (ZukoNSFConfig, SPLINES) if entries <= SPLINE_ENTRIES else (ZukoMAFConfig, AFFINE)
        )
        flow = kind(z_score_input="none", embedding_net=encoder, **shape, **shared)
        return FlowLikelihood(flow.build(x, theta))
    shared["embedding_net"] = embedding(entries, width, settings.map_shape)
    if settings.estimator == "flow":
        return ZukoNSFConfig(**SPLINES, **shared).build(theta, x)
    return MDNConfig(num_components=settings.components or 8, **shared).build(theta, x)
