import numpy as np
import pytest
import torch
from hypothesis import settings

import eorml as eo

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
