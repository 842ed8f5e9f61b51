"""Training steps as CUDA graphs, since launching a step's kernels is slower than running them."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

WARM_UPS = 2  # Ordinary steps for each shape, in which libraries choose and compile their kernels.


class Replayed:
    """Runs `step(batch)` on a GPU, from a recording once it has met batches of that shape.

    A batch is a named tuple of tensors. The step must not read a tensor on the host.
    """

    def __init__(self, step: Callable[[Any], Tensor], device: torch.device) -> None:
        self._step, self._device = step, device
        self._stream = torch.cuda.Stream(device)
        self._met: Counter[tuple[torch.Size, ...]] = Counter()
        self._recordings: dict[
            tuple[torch.Size, ...], tuple[torch.cuda.CUDAGraph, Any, Tensor]
        ] = {}

    def __call__(self, batch: Any) -> Tensor:
        shapes = tuple(tensor.shape for tensor in batch)
        self._met[shapes] += 1
        with torch.cuda.device(self._device):
            if self._met[shapes] <= WARM_UPS:
                return self._warm_up(batch)
            if shapes not in self._recordings:
                graph, inputs = torch.cuda.CUDAGraph(), batch._make(one.clone() for one in batch)
                with torch.cuda.graph(graph, stream=self._stream):
                    self._recordings[shapes] = graph, inputs, self._step(inputs)
            graph, inputs, loss = self._recordings[shapes]
            for recorded, fresh in zip(inputs, batch, strict=True):
                recorded.copy_(fresh)
            graph.replay()
            return loss

    def _warm_up(self, batch: Any) -> Tensor:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            loss = self._step(batch)
        torch.cuda.synchronize()
        return loss
