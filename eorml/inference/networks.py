"""The untrained network for each method."""

from typing import Any

import torch
from sbi.neural_nets import MDNConfig, ZukoMAFConfig, ZukoNSFConfig
from torch import Tensor, nn

from eorml.inference.classical import Classical
from eorml.inference.likelihoods import FlowLikelihood, GaussianMixture, Ratio
from eorml.inference.settings import Training
from eorml.training.encoder import embedding, perceptron
from eorml.training.scaling import Scaling

SPLINE_ENTRIES = 6  # Longer summaries get affine flows, which cost a tenth as much.


def build(settings: Training, scaling: Scaling, used: Tensor, unbounded: Tensor) -> Any:
    """A network for summaries with this scaling, and for θ like these unbounded examples."""
    width, parameters, entries = settings.hidden_features, unbounded.shape[1], len(scaling.width)
    if settings.method == "nre":
        return Ratio(entries, parameters, width, embedding(entries, width, settings.map_shape))
    if settings.method == "npe":
        shared = _shared(width, embedding(entries, width, settings.map_shape))
        if settings.estimator == "flow":
            return ZukoNSFConfig(**shared).build(unbounded, torch.randn(2, entries))
        config = MDNConfig(num_components=settings.components or 8, **shared)
        return config.build(unbounded, torch.randn(2, entries))
    entries = int(used.sum())
    if settings.method == "classical":
        return Classical(scaling, used, parameters, width)
    if settings.method == "flow-likelihood":
        shared = _shared(width, perceptron(parameters, width, max(width // 2, parameters)))
        kind = ZukoNSFConfig if entries <= SPLINE_ENTRIES else ZukoMAFConfig
        flow = kind(z_score_input="none", **shared)
        return FlowLikelihood(flow.build(torch.randn(2, entries), unbounded))
    components = 1 if settings.method == "gaussian" else settings.components or 3
    return GaussianMixture(entries, parameters, width, components, settings.covariance == "full")


def _shared(width: int, encoder: nn.Module) -> dict[str, Any]:
    return {"hidden_features": width, "z_score_condition": "none", "embedding_net": encoder}
