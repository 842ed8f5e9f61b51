"""Batches across seeds, on a GPU too, and which errors count as a simulator's failure."""

import errno
import os
import pickle
import sys
import time
from collections import Counter

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import eorml as eo
from eorml import batches
from eorml.campaign import dispatch, store

SKY = eo.Simulator(engine="torch", cells=12, box_mpc=60, redshift_range=(7.5, 7.9), device="cpu")
PRIOR = eo.Prior(log10_f_esc10=(-1.5, -0.8))
STEPS = (eo.Foregrounds(rms_mk=1), eo.Telescope("ska-aa4", hours=1e4), eo.Wedge(angle_deg=30))
SUMMARY = eo.Concatenate(
    eo.PowerSpectrum1D(k_edges=[0.1, 0.3, 0.6], chunks=2), eo.Moments(), eo.Maps(shape=(2, 2, 4))
)
FLAT = eo.Prior(a=(0, 1))


def flat(parameters, seed):
    return eo.Cube(torch.full((2, 2, 2), parameters["a"]), 1.0, 8.0)


def run(folder, model, prior=FLAT, **settings):
    settings = {"size": 12, "seed": 0, "progress": False} | settings
    return eo.simulate(folder, model, prior, **settings)


def test_each_row_of_a_batch_gets_the_noise_of_its_own_seed():
    def gain(cube, seed):
        return cube.with_brightness(cube.brightness_mk * np.random.default_rng(seed).normal(1, 0.1))

    model, skies = eo.ForwardModel(SKY, gain, *STEPS), SKY({"log10_f_esc10": [-1.4, -1]}, seed=1)
    together = model.observe_each(skies, [7, 8])
    for row, seed in enumerate([7, 8]):
        alone = model.observe(skies[row], seed=seed).brightness_mk
        torch.testing.assert_close(together[row].brightness_mk, alone, rtol=0, atol=1e-4)


def test_a_campaign_on_a_gpu_is_that_of_the_cpu(gpu, tmp_path):
    cpu, there = (eo.ForwardModel(SKY.replace(device=device), *STEPS) for device in ("cpu", "cuda"))
    settings = {"prior": PRIOR, "per_seed": 2, "size": 16}
    expected = run(tmp_path / "cpu", cpu, summary=SUMMARY, workers=1, **settings)
    skies = run(tmp_path / "skies", there, **settings)
    for name, source in (("fresh", None), ("stored", skies)):
        found = run(tmp_path / name, there, summary=SUMMARY, skies=source, **settings)
        assert torch.equal(found.seeds, expected.seeds)
        torch.testing.assert_close(found.summaries, expected.summaries, rtol=0.02, atol=0.02)


class Counting(TorchFunctionMode):
    """Counts the calls that launch a kernel or copy to the host, among all others."""

    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_function__(self, function, types, values=(), named=None):
        self.calls[function.__name__] += 1
        return function(*values, **(named or {}))


def test_launches_and_host_copies_do_not_grow_with_the_batch(gpu):
    model = eo.ForwardModel(SKY.replace(device="cuda").for_one_visit(), *STEPS)
    work = batches.Batches(model, PRIOR.names, SUMMARY)

    def calls(seeds):
        # The same θ on every seed, since the number of thresholds at a radius depends on θ.
        theta, sky_seeds = np.tile([[-1.4], [-1.0]], (seeds, 1)), np.arange(2 * seeds) // 2
        with Counting() as counted:
            ((_, skies),) = work.simulate(theta, sky_seeds.tolist())
            values, *_ = work.measure(skies, sky_seeds.tolist(), range(2 * seeds))
        assert values.is_cuda and len(values) == 2 * seeds
        return counted.calls

    calls(6)
    few, many = calls(6), calls(18)
    assert many == few
    assert sum(many[name] for name in ("cpu", "numpy", "item", "tolist", "__bool__")) < 40


def test_a_gpus_batch_follows_its_free_memory(gpu, monkeypatch):
    work = batches.Batches(eo.ForwardModel(SKY.replace(device="cuda")), PRIOR.names, None)
    sizes, needed = [], work.model.sky.peak_bytes({"log10_f_esc10": -1.0}, 192, 64)
    for free, sharers in ((1, 1), (2 * needed, 4), (2 * needed, 1), (1e12, 1)):
        monkeypatch.setattr(batches, "free_bytes", lambda _, free=free: free)
        sizes.append(work.rows_at_once(np.array([-1.0]), 3, sharers))
    assert 3 == sizes[0] <= sizes[1] < sizes[2] < sizes[3] <= batches.MOST_ROWS
    assert not any(size % 3 for size in sizes)


def test_a_simulator_for_sbi_gives_every_row_its_own_sky():
    def make():
        prior = eo.Prior(log10_f_star10=(-2, -1))
        return eo.ForwardModel(SKY).as_simulator(prior, eo.Moments(), seed=0)

    simulate, theta = make(), torch.full((3, 1), -1.3)
    copies = [pickle.loads(pickle.dumps(simulate)) for _ in range(2)]
    x = torch.cat([one(theta) for one in (simulate, simulate, *copies)])
    assert x.dtype == torch.float32 and x.shape == (12, 3) and len(x[:, 0].unique()) == 12
    assert torch.equal(make()(theta.numpy()), x[:3]) and torch.equal(make()(theta[0]), x[0])
    direct = eo.Moments()(SKY({"log10_f_esc10": -1.0}, seed=1)).values[0]
    assert x[:, 0].min() / 2 < direct < 2 * x[:, 0].max()
    assert simulate(torch.tensor([[-1.3], [5.0]])).isnan().any(1).tolist() == [False, True]


@pytest.mark.parametrize("where", ["summary", "step"])
def test_an_error_after_the_simulator_stops_the_run(pool, tmp_path, where):
    def fussy(cube):
        if cube.brightness_mk.mean() > 0.63:
            raise KeyError("band")
        return cube if where == "step" else [1.0]

    model = eo.ForwardModel(flat, fussy) if where == "step" else flat
    summary = eo.Moments() if where == "step" else fussy
    with pytest.raises(eo.SimulationError, match=r"KeyError: 'band'.*at a = 0\.[6-9]"):
        run(tmp_path, model, summary=summary, workers=pool)
    assert not eo.Campaign.open(tmp_path, partial=True).failures


def test_a_summary_that_is_not_finite_or_has_seen_the_sky_stops_the_run(pool, tmp_path):
    with pytest.raises(eo.InputError, match="the summary has 1 NaN"):
        run(tmp_path / "nan", flat, summary=lambda cube: [np.nan], workers=pool)
    skies = run(
        tmp_path / "skies", flat, summary=lambda cube: cube.brightness_mk[0, 0], workers=pool
    )
    network = eo.train_compressor(
        (skies.parameters, skies.summaries),
        summary=lambda cube: cube.brightness_mk[0, 0],
        sky_seeds=skies.seeds,
        seed=0,
        steps=1,
        progress=False,
    )
    with pytest.raises(eo.InputError, match="share their seed"):
        run(tmp_path / "leak", flat, summary=network, workers=pool)


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("cuFFT error: CUFFT_ALLOC_FAILED"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
        MemoryError(),
        OSError(errno.ENOSPC, "No space left on device"),
        eo.InputError("unknown parameter"),
    ],
    ids=repr,
)
def test_the_machines_faults_and_bad_settings_are_not_failures(error):
    def sky(parameters, seed):
        raise error

    work = batches.Batches(eo.ForwardModel(sky), ("a",), None)
    with pytest.raises(type(error)):
        list(work.simulate(np.zeros((1, 1)), [0]))


def test_one_bad_theta_costs_one_simulation_of_its_batch(tmp_path):
    prior = eo.Prior(log10_m_turn={"normal": (9.0, 0.5)})
    at = {"log10_m_turn": [8.5, 30.0, 9.0, 9.5]}
    campaign = run(tmp_path, SKY, prior, at=at, per_seed=4, size=4, workers=1)
    assert campaign.indices.tolist() == [0, 2, 3]
    assert "30" in campaign.failures[0].cause


def test_simulations_that_timed_out_are_tried_again_under_a_higher_limit(tmp_path):
    def slow(parameters, seed):
        time.sleep(1.5 * (parameters["a"] == 1))
        return flat(parameters, seed)

    settings = {"at": {"a": [0.0, 0.5, 1.0, 0.25]}, "size": 4, "workers": eo.Workers(1)}
    with settings["workers"]:
        skies = run(tmp_path / "skies", slow, time_limit_s=0.7, **settings)
        summaries = run(tmp_path / "x", slow, summary=eo.Moments(), skies=skies, **settings)
        assert skies.indices.tolist() == summaries.indices.tolist() == [0, 1, 3]
        assert len(run(tmp_path / "skies", slow, time_limit_s=0.7, **settings)) == 3
        skies = run(tmp_path / "skies", slow, time_limit_s=60, **settings)
        summaries = run(tmp_path / "x", slow, summary=eo.Moments(), skies=skies, **settings)
    assert [float(cube.brightness_mk.mean()) for cube in skies] == [0, 0.5, 1, 0.25]
    assert len(summaries) == 4


def test_workers_that_were_not_started_serve_one_call_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    workers, sky = eo.Workers(1), eo.GaussianSky(cells=4, box_mpc=16)
    for size in (3, 6):
        assert len(run(tmp_path, sky, eo.Prior(slope=(0, 2)), size=size, workers=workers)) == size


def test_a_lone_worker_needs_no_child_for_a_simulator_that_cannot_crash(tmp_path):
    campaign = run(tmp_path, SKY, PRIOR, summary=lambda _: [os.getpid()], size=1, workers=1)
    assert campaign.summaries.item() == os.getpid()


def test_an_open_campaign_follows_the_merging_of_its_files(tmp_path, monkeypatch):
    sky, prior = eo.GaussianSky(cells=4, box_mpc=16), eo.Prior(slope=(0, 2))
    with monkeypatch.context() as patch:
        patch.setattr(dispatch, "FULL_BYTES", 0)
        early = run(tmp_path, sky, prior, workers=1)
    before, reading = [cube.brightness_mk for cube in early], iter(early)
    first = next(reading)
    assert len(store.list_shards(tmp_path)) > 1
    run(tmp_path, sky, prior, size=20, workers=1)
    assert len(store.list_shards(tmp_path)) == 1
    assert torch.equal(eo.Cube.stack([first, *reading]).brightness_mk, torch.stack(before))


def test_observables_and_truths_are_stored_with_skies_and_with_summaries(pool, tmp_path):
    def sky(parameters, seed):
        a, field = parameters["a"], torch.ones(2, 2, 2)
        table = eo.Observable(a * torch.tensor([[1.0, 2], [3, 4]]), {"z": (6, 8), "M/h": (0, 1)})
        known = {"tau": a, "a: table": table}
        return eo.Cube(field, 1.0, 8.0, spin_temperature_k=a * field, observables=known)

    skies = run(tmp_path / "skies", sky, workers=pool)
    summaries = run(tmp_path / "x", sky, summary=eo.Moments(), skies=skies, workers=pool)
    a = skies.parameters[:, 0]
    assert skies[3].spin_temperature_k.mean() == pytest.approx(a[3])
    for campaign in (skies, eo.Campaign.open(summaries.folder)):
        assert campaign.prior.describe() == FLAT.describe()
        torch.testing.assert_close(campaign.observables["tau"].at(), a)
        found = campaign.observables["a: table"].at(z=7, **{"M/h": [0, 1]})
        torch.testing.assert_close(found.float(), (a[:, None] * torch.tensor([2, 3])).float())
    with pytest.raises(eo.InputError, match="outside the simulated 6 to 8"):
        skies.observables["a: table"].at(z=9)
