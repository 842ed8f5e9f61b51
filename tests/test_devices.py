"""Every step runs on the device of its input, and agrees with the CPU.

Each test runs on CUDA where there is a GPU, and otherwise on a stand-in that only checks devices.
"""

import numpy as np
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


def test_mixing_devices_is_an_error(gpu):
    there = torch.ones(3, device="cuda")
    assert (there[torch.arange(2)] * torch.tensor(2.0)).is_cuda and not there.cpu().is_cuda
    for mistake in (
        lambda: there + torch.ones(3),
        lambda: torch.cat([there.exp(), torch.zeros(1)]),
        lambda: torch.ones(3)[there > 0],
        lambda: torch.nn.Linear(3, 1)(there),
        lambda: torch.nn.Linear(3, 1).to("cuda")(there.cpu()),
        lambda: np.asarray(there),
    ):
        with pytest.raises((RuntimeError, TypeError)):
            mistake()


def observe(cube):
    observed = eo.ForwardModel(lambda *_: None, *STEPS).observe(cube, seed=0)
    return observed.brightness_mk, [summary(observed).values for summary in ALL]


@pytest.mark.parametrize("cone", [False, True])
def test_steps_and_summaries(gpu, cone):
    cube = white((2, 16, 17, 32), cone=cone)
    (cpu, on_cpu), (there, on_gpu) = observe(cube), observe(cube.to("cuda"))
    torch.testing.assert_close(there.cpu(), cpu, rtol=0, atol=1e-4 * float(cpu.std()))
    for ours, theirs in zip(on_gpu, on_cpu, strict=True):
        assert ours.is_cuda
        torch.testing.assert_close(
            ours.cpu(), theirs, rtol=1e-2, atol=1e-3 * float(theirs.abs().max())
        )


@pytest.mark.parametrize("where", [{"redshift": 8.0, "dvdr": True}, {"redshift_range": (7.5, 7.8)}])
def test_the_engine(gpu, where):
    sky = eo.Simulator(engine="torch", cells=24, box_mpc=48, **where)
    cpu, there = (
        sky.replace(device=name)({"log10_f_esc10": [-1.2, -1.0]}, seed=1)
        for name in ("cpu", "cuda")
    )
    assert there.brightness_mk.is_cuda and there.neutral_fraction.is_cuda
    assert (there.brightness_mk.cpu() - cpu.brightness_mk).abs().gt(0.05).float().mean() < 1e-3


@pytest.mark.parametrize("name", ["noiseless", "ska-aa4"])
@pytest.mark.parametrize("where", [{"redshift": 7.5}, {"redshift_range": (7.4, 7.7)}])
def test_the_u_net(gpu, name, where):
    sky = eo.Simulator(engine="torch", cells=32, box_mpc=64, device="cpu", **where)
    telescope = [eo.Telescope("ska-aa4", hours=1000)] * (name != "noiseless")
    data, network = (
        eo.ForwardModel(sky, *telescope, eo.Wedge(angle_deg=75))(seed=1),
        eo.Reconstructor.pretrained(name),
    )
    cpu, there = (network.ionised_probability(data.to(device)) for device in ("cpu", "cuda"))
    assert there.is_cuda and cpu.std() > 0.01
    assert (there.cpu() - cpu).abs().mean() < 0.02  # Either side may compute in bfloat16.


@pytest.mark.parametrize(
    "method", ["npe", "nre", "classical", "gaussian", "gaussian-mixture", "flow-likelihood"]
)
def test_estimators(gpu, method, rng, tmp_path):
    prior = eo.Prior(a=(-2, 2), b=(-2, 2))
    theta = prior.sample(1000, seed=0)
    x, observed = theta + 0.3 * torch.from_numpy(rng.normal(size=(1000, 2))), torch.zeros(2, 2)
    settings = {"seed": 0, "method": method, "max_epochs": 20, "derived": {"sum": theta.sum(1)}}
    settings["fiducial"] = 0.3 * rng.normal(size=(200, 2)) if method == "classical" else None
    cpu, there = (
        eo.fit_posterior(prior, theta.to(name), x.to(name), device=name, **settings)
        for name in ("cpu", "cuda")
    )
    ours, theirs = there.sample(observed.cuda(), 2000, seed=0), cpu.sample(observed, 2000, seed=0)
    torch.testing.assert_close(ours.cpu().mean(1), theirs.mean(1), rtol=0, atol=0.15)
    torch.testing.assert_close(ours.cpu().std(1), theirs.std(1), rtol=0.3, atol=0)
    assert eo.assess(there, theta[:30].cuda(), x[:30].cuda(), seed=0).log_posterior.value > 0.5
    there.save(tmp_path / "posterior.h5")
    loaded = eo.Posterior.load(tmp_path / "posterior.h5")
    at = theta[:2] / 10
    torch.testing.assert_close(
        loaded.log_prob(at, observed), there.log_prob(at.cuda(), observed).cpu(), rtol=0, atol=0.3
    )


@pytest.mark.parametrize("shape", [(6,), (4, 4, 8)])
def test_compressors(gpu, shape, rng):
    skies, noise = (torch.from_numpy(rng.normal(size=(n, *shape))).float() for n in (200, 40))
    arrays, theta = (
        (skies, 1.01 * noise[None] + 0.05, 0.99 * noise[None] - 0.05),
        skies.flatten(1)[:, :1],
    )
    found = {}
    for name in ("cpu", "cuda"):
        data = eo.Differences(*(one.to(name) for one in arrays), [1.0])
        short = {"seed": 0, "steps": 5, "device": name, "progress": False}
        compressors = (
            eo.moped(data),
            eo.train_imnn(data, **short),
            eo.train_imnn(data, adds_to=data, **short),
            eo.train_compressor((theta, data.fiducial), objective="information", **short),
        )
        found[name] = [one.compress(data.fiducial.flatten(1)) for one in compressors]
        found[name].append(eo.fisher(data).matrix)
    assert all(one.is_cuda for one in found["cuda"][:-1])
    for ours, theirs in zip(found["cuda"], found["cpu"], strict=True):
        torch.testing.assert_close(ours.cpu(), theirs, rtol=0.1, atol=0.1)
