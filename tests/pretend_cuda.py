"""A stand-in for a GPU: tensors stay on the CPU, but obey CUDA's rules on mixing devices.

It finds tensors that are made on, or left on, the wrong device. It says nothing of CUDA's kernels.
"""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
# These may take their other arguments from any device.
ACROSS = {"copy_", "view_as", "expand_as", "reshape_as", "_has_compatible_shallow_copy_type"}
HOST_ONLY = {"numpy", "__array__"}


def on_gpu(tensor):
    return getattr(tensor, "_on_gpu", False)


def _is_cuda(value):
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


def _tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


class PretendCuda(TorchFunctionMode):
    def __torch_function__(self, function, types, values=(), named=None):
        named, name = dict(named or {}), function.__name__
        if name in ("__get__", "__set__"):
            return self._attribute(function, *values)
        if name == "_parse_to":
            return function(*values, **named)
        inputs = _tensors(values, named)
        gpu = any(map(on_gpu, inputs))
        if name in HOST_ONLY and gpu:
            raise TypeError("can't convert a cuda tensor to numpy")
        if name in ("to", "cpu", "cuda", "type_as") or named.get("device") is not None:
            return self._moved(function, values, named)
        if name.startswith("new_") or name in ACROSS:
            gpu = on_gpu(values[0])
        elif gpu:
            checked = inputs
            if name in ("__getitem__", "__setitem__") and on_gpu(values[0]):
                # Indices may be on the CPU, and so may what is assigned to a plain slice.
                checked = _tensors(values[2:]) if _tensors(values[1]) else []
            elif name == "__setitem__" and not _tensors(values[1]):
                checked, gpu = [], False
            if any(one.ndim and not on_gpu(one) for one in checked):
                raise RuntimeError(f"{name} expected all tensors to be on the same device")
        return self._marked(function(*values, **named), gpu)

    def _attribute(self, function, tensor, *value):
        name = function.__self__.__name__
        if value and name == "data":
            tensor._on_gpu = on_gpu(value[0])
        if name in ("device", "is_cuda", "is_cpu") and on_gpu(tensor):
            return {"device": CUDA, "is_cuda": True, "is_cpu": False}[name]
        return self._marked(function(tensor, *value), on_gpu(tensor))

    def _moved(self, function, values, named):
        name, (first, *rest) = function.__name__, values or [None]
        gpu = isinstance(first, Tensor) and on_gpu(first) and name != "cpu"
        for value in (*(rest if name in ("to", "type_as") else ()), named.get("device")):
            if isinstance(value, Tensor | str | torch.device):
                gpu = on_gpu(value) or _is_cuda(value)
        values = [CPU if _is_cuda(value) else value for value in values]
        named = {key: CPU if _is_cuda(value) else value for key, value in named.items()}
        gpu, result = (True, first) if name == "cuda" else (gpu, function(*values, **named))
        if result is first and gpu != on_gpu(first):
            result = result.clone()
        return self._marked(result, gpu)

    @staticmethod
    def _marked(result, gpu):
        for tensor in _tensors(result) if gpu else ():
            tensor._on_gpu = True
        return result
