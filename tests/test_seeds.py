from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import eorml as eo
from eorml import fourier
from eorml.plumbing import seeds

CPU = torch.device("cpu")


def test_no_collisions_where_random_seeds_would_have_ten():
    drawn = {
        seeds.derive(7, index, purpose)
        for purpose in ("training sky", "calibration sky", "simulator sky")
        for index in range(100_000)
    }
    assert len(drawn) == 300_000


@given(st.integers(0, 2**32 - 2))
def test_neighbouring_runs_share_no_seed(run):
    first, second = (
        {seeds.derive(r, i, "training sky") for i in range(200)} for r in (run, run + 1)
    )
    assert not first & second
    assert max(first) < 2**32


@pytest.mark.parametrize("seed", [-1, 2**32, 1.5, None])
def test_seeds_that_would_be_truncated_are_refused(seed):
    with pytest.raises(eo.InputError, match="whole number"):
        seeds.check(seed)


def test_streams_of_one_seed_are_normal_and_independent():
    sky, noise = (
        seeds.normal((200_000,), seeds.generator(1, stream), CPU) for stream in ("sky", "noise")
    )
    assert stats.kstest(sky.numpy(), "norm").pvalue > 1e-3
    assert abs((sky * noise).mean()) < 0.01


@pytest.mark.parametrize("shape", [(4, 6, 8), (5, 3, 7)])
def test_white_spectrum_is_that_of_a_real_white_field(shape):
    modes = fourier.white_spectrum((3000, *shape), 3, seeds.generator(0, "test"), CPU)
    field = torch.fft.irfftn(modes, shape, norm="ortho")
    torch.testing.assert_close(torch.fft.rfftn(field, dim=(1, 2, 3), norm="ortho"), modes)
    assert (modes.abs().square().mean(0) - 2).abs().max() < 0.25


def test_seeds_keep_their_released_values():
    assert [seeds.derive(3, 5, purpose) for purpose in ("training sky", "step")] == [
        1590979707,
        582221869,
    ]
    ranges = list(seeds.PURPOSES.values())
    assert all(low.stop == high.start for low, high in pairwise(ranges))
    assert ranges[-1].stop <= seeds.LIMIT


@pytest.mark.parametrize("shape", [(5, 7), (40, 50)])
def test_many_streams_on_a_gpu_are_those_of_the_cpu(gpu, shape):
    each = [0, 2**32 - 1, *range(10, 20)]
    drawn = seeds.normals(shape, each, "noise", torch.device("cuda"))
    alone = [seeds.normal(shape, seeds.generator(seed, "noise"), CPU) for seed in each]
    assert drawn.is_cuda
    torch.testing.assert_close(drawn.cpu(), torch.stack(alone), rtol=1e-4, atol=1e-5)
