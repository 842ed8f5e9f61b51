import sys

import numpy as np
import pytest
import torch
from hypothesis import settings
from pretend_cuda import CUDA, PretendCuda

import eorml as eo
from eorml.plumbing import arrays

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def pool():
    """Two workers, started once."""
    with eo.Workers(2) as workers:
        yield workers


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=["cuda", "pretend"])
def gpu(request, monkeypatch):
    """Makes `device="cuda"` work: on the GPU if there is one, and otherwise on a stand-in."""
    if (request.param == "cuda") != torch.cuda.is_available():
        pytest.skip("needs a CUDA device" if request.param == "cuda" else "there is a real one")
    if request.param == "cuda":
        yield
        return
    for name in eo.__all__:
        getattr(eo, name)
    real = arrays.choose_device
    for module in [module for name, module in sys.modules.items() if name.startswith("eorml.")]:
        if vars(module).get("choose_device") is real:
            monkeypatch.setattr(
                module, "choose_device", lambda name: CUDA if name == "cuda" else real(name)
            )
    monkeypatch.setattr("eorml.batches.free_bytes", lambda _: 2**33)
    monkeypatch.setattr("eorml.campaign.job.Job.gpus", lambda _: 1)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    with PretendCuda():
        yield
