"""Muon (Jordan et al. 2024): momentum, with each matrix's update made orthogonal."""

import math
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

MOMENTUM = 0.95
NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)


class Muon(torch.optim.Optimizer):
    """Unlike torch's, it updates all matrices of one shape at once and fits in a CUDA graph.

    Updates are scaled to the size of AdamW's, so the two take similar learning rates.
    """

    def __init__(self, matrices: Iterable[Tensor], lr: Tensor, weight_decay: float) -> None:
        by_shape = defaultdict(list)
        for matrix in matrices:
            by_shape[matrix.shape].append(matrix)
        groups = [{"params": alike} for alike in by_shape.values()]
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            matrices = group["params"]
            gradients = torch.stack([matrix.grad for matrix in matrices])
            state = self.state[matrices[0]]
            if not state:
                state["momenta"] = torch.zeros_like(gradients)
            momenta = state["momenta"].lerp_(gradients, 1 - MOMENTUM)
            updates = _orthogonal(gradients.lerp(momenta, MOMENTUM))
            updates = updates * (0.2 * math.sqrt(max(matrices[0].shape)))
            updates = (updates + group["weight_decay"] * torch.stack(matrices)) * group["lr"]
            for matrix, update in zip(matrices, updates, strict=True):
                matrix.sub_(update)


def _orthogonal(matrices: Tensor) -> Tensor:
    """The matrices with every singular value brought near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonal(matrices.mT).mT
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    x = x.bfloat16() if x.is_cuda else x
    linear, cubic, quintic = NEWTON_SCHULZ
    for _ in range(5):
        gram = x @ x.mT
        higher = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        x = torch.baddbmm(x, higher, x, beta=linear)
    return x.float()
