"""Every step runs on the device of its input."""

import pytest
import torch
from summaries.test_every_summary import ALL
from support import white

import eorml as eo

STEPS = [
    eo.Foregrounds(rms_mk=1, leakage=0.1),
    eo.Telescope("ska-aa4", hours=1e4),
    eo.Wedge(angle_deg=20),
]
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def observe(cube):
    observed = eo.ForwardModel(lambda *_: None, *STEPS).observe(cube, seed=0)
    return observed.brightness_mk, [summary(observed).values for summary in ALL]


@cuda
@pytest.mark.parametrize("cone", [False, True])
def test_steps_and_summaries_on_cuda_match_the_cpu(cone):
    cube = white((2, 16, 17, 32), cone=cone)
    (cpu, on_cpu), (gpu, on_gpu) = observe(cube), observe(cube.to("cuda"))
    torch.testing.assert_close(gpu.cpu(), cpu, rtol=0, atol=1e-4 * float(cpu.std()))
    for ours, theirs in zip(on_gpu, on_cpu, strict=True):
        assert ours.is_cuda
        torch.testing.assert_close(
            ours.cpu(), theirs, rtol=1e-2, atol=1e-3 * float(theirs.abs().max())
        )


@cuda
@pytest.mark.parametrize("where", [{"redshift": 8.0, "dvdr": True}, {"redshift_range": (7.5, 8.0)}])
def test_the_engine_on_cuda_matches_the_cpu(where):
    sky = eo.Simulator(engine="torch", cells=64, box_mpc=128, **where)
    cpu, gpu = (
        sky.replace(device=name)({"log10_f_esc10": [-1.2, -1.0]}, seed=1)
        for name in ("cpu", "cuda")
    )
    assert gpu.brightness_mk.is_cuda
    assert (gpu.brightness_mk.cpu() - cpu.brightness_mk).abs().gt(0.05).float().mean() < 1e-3
