"""Crashes, hangs, kills and full disks, on a pool and under a real mpiexec."""

import json
import os
import resource
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
from campaign import fragile
from support import BIN, EORML, assert_same_campaign, command

import eorml as eo

RECIPE = f"""
seed = 199
prior = {{ a = [0, 1] }}
sky = {{ function = "{Path(fragile.__file__)}:simulate" }}
campaign = {{ size = 30, time_limit_s = 2 }}
summary = {{ kind = "moments" }}
calibration = {{ size = 1 }}
"""
SLOW = (
    "--set",
    "sky.options={faults=false, seconds=0.03}",
    "--set",
    "campaign.size=150",
    "--until",
    "simulate",
)
PRIOR = eo.Prior(a=(0, 1))


def mpi(ranks):
    return (BIN / "mpiexec", "-n", ranks)


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    path = tmp_path_factory.mktemp("recipe") / "fragile.toml"
    path.write_text(RECIPE)
    return path


@pytest.fixture(scope="module")
def unbroken(recipe):
    done = command("run", recipe, "--out", recipe.parent / "unbroken", *SLOW, "--workers", 3)
    assert done.returncode == 0, done.stderr
    return eo.Campaign.open(recipe.parent / "unbroken")


@pytest.mark.parametrize("launcher", [(), mpi(3)], ids=["pool", "mpi"])
def test_each_fault_costs_one_simulation(recipe, tmp_path, launcher):
    done = command("run", recipe, "--out", tmp_path, launcher=launcher)
    assert done.returncode == 0, done.stderr
    campaign = eo.Campaign.open(tmp_path)
    assert len(campaign) + len(campaign.failures) == 30
    assert campaign.parameters.min() >= fragile.HEALTHY_FROM
    assert {fragile.fault_at(f.parameters["a"]) for f in campaign.failures} == set(fragile.FAULTS)
    assert all(fragile.fault_at(f.parameters["a"]) in f.cause for f in campaign.failures)
    for theta, seed, cube in zip(campaign.parameters, campaign.seeds, campaign, strict=True):
        assert torch.equal(
            cube.brightness_mk,
            fragile.simulate({"a": float(theta)}, int(seed)).brightness_mk.float(),
        )

    results = json.loads((tmp_path / "results.json").read_text())
    assert results["simulations"]["training"]["failures"] == [vars(f) for f in campaign.failures]
    assert results["parameters"]["a"]["prior"]["low_95"] >= fragile.HEALTHY_FROM
    page = (tmp_path / "report.html").read_text()
    assert "Failures against each parameter" in page
    assert "GSL error &lt;script&gt;" in page
    assert done.stdout.count("Report:") == 1


@pytest.mark.parametrize(
    ("launcher", "stop"),
    [
        ((), signal.SIGKILL),
        ((), signal.SIGINT),
        ((), signal.SIGTERM),
        (mpi(2), signal.SIGKILL),
        (mpi(2), signal.SIGTERM),
    ],
    ids=["kill", "ctrl-c", "term", "mpi-kill", "mpi-term"],
)
def test_a_stopped_run_resumes_to_the_same_data(recipe, unbroken, tmp_path, launcher, stop):
    arguments = ("run", recipe, "--out", tmp_path, *SLOW)
    process = subprocess.Popen(
        [*map(str, (*launcher, *EORML, *arguments))],
        stderr=subprocess.PIPE,
        text=True,
        # Tests that run as a shell's background job would pass on its deafness to Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    deadline = time.monotonic() + 120
    while len(list(tmp_path.glob("skies/training/*.h5"))) < 3:
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.01)
    family = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(stop)
    _, messages = process.communicate(timeout=60)
    assert not [p for p in psutil.wait_procs(family, timeout=10)[1] if alive(p)]
    assert "Traceback" not in messages
    assert 0 < eo.Campaign.open(tmp_path, partial=True).missing < 150

    done = command(*arguments, launcher=launcher)
    assert done.returncode == 0, done.stderr
    assert_same_campaign(eo.Campaign.open(tmp_path), unbroken)


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def test_a_live_run_shows_its_status_and_keeps_a_second_out(recipe, tmp_path):
    arguments = (
        "run",
        recipe,
        "--out",
        tmp_path,
        *SLOW,
        "--set",
        "campaign.size=100000",
        "--workers",
        "1",
    )
    with subprocess.Popen([*EORML, *map(str, arguments)], stderr=subprocess.DEVNULL) as first:
        try:
            while not list(tmp_path.glob("skies/training/*.h5")):
                assert first.poll() is None
                time.sleep(0.05)
            second, status = command(*arguments), command("status", tmp_path)
        finally:
            first.kill()
    assert (second.returncode, second.stderr.startswith("error: another run is writing")) == (
        1,
        True,
    )
    assert ": running" in status.stdout
    assert "of 100000 done, 0 failed" in status.stdout


def test_a_disk_that_takes_no_more_stops_the_run_and_loses_nothing(recipe, unbroken, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    stopped = command("run", recipe, "--out", tmp_path, *SLOW, preexec_fn=limit)
    assert stopped.returncode == 1
    assert "error: cannot write in" in stopped.stderr and "Traceback" not in stopped.stderr
    kept = eo.Campaign.open(tmp_path, partial=True)
    assert len(kept) > 0 and not kept.failures
    assert command("run", recipe, "--out", tmp_path, *SLOW).returncode == 0
    assert_same_campaign(eo.Campaign.open(tmp_path), unbroken)


def test_copies_started_by_another_mpis_launcher_stop(recipe, tmp_path):
    done = command(
        "run", recipe, "--out", tmp_path / "run", env=os.environ | {"OMPI_COMM_WORLD_SIZE": "2"}
    )
    assert done.returncode == 1
    assert "each thinks that it is alone" in done.stderr
    assert not (tmp_path / "run").exists()


def test_many_early_failures_stop_the_run_and_are_tried_again(pool, tmp_path):
    table = tmp_path / "table.txt"

    def sky(parameters, seed):
        return eo.Cube(torch.full((2, 2, 2), float(table.read_text())), 1.0, 8.0)

    settings = {"size": 500, "seed": 0, "workers": pool, "progress": False}
    with pytest.raises(
        eo.SimulationError, match=r"of the first \d\d simulations failed.*table\.txt"
    ):
        eo.simulate(tmp_path / "run", sky, PRIOR, **settings)
    table.write_text("1")
    assert len(eo.simulate(tmp_path / "run", sky, PRIOR, **settings)) == 500


def test_a_death_that_does_not_repeat_is_not_a_failure(pool, tmp_path):
    def sky(parameters, seed):
        with suppress(FileExistsError):
            (tmp_path / "once").touch(exist_ok=False)
            os.kill(os.getpid(), signal.SIGKILL)
        return eo.Cube(torch.ones(2, 2, 2), 1.0, 8.0)

    assert (
        len(eo.simulate(tmp_path / "run", sky, PRIOR, size=4, seed=0, workers=pool, progress=False))
        == 4
    )


def test_a_leaking_worker_is_replaced(tmp_path):
    def sky(parameters, seed):
        leaked = vars(os).setdefault("leaked", [])
        leaked.append(torch.ones(25_000_000))
        time.sleep(0.3)
        return eo.Cube(torch.full((2, 2, 2), len(leaked)), 1.0, 8.0)

    campaign = eo.simulate(tmp_path, sky, PRIOR, size=14, seed=0, workers=1, progress=False)
    assert 2 < max(float(cube.brightness_mk.max()) for cube in campaign) < 10


def test_every_rank_of_a_script_may_pass_on_its_workers(tmp_path):
    script = (
        "import eorml as eo\n"
        "sky, prior = eo.GaussianSky(cells=4, box_mpc=16), eo.Prior(slope=(0, 2))\n"
        "with eo.Workers() as workers:\n"
        "    print(len(eo.simulate('run', sky, prior, size=6, seed=0, workers=workers)))\n"
    )
    launch = [*map(str, mpi(2)), sys.executable, "-c", script]
    printed = subprocess.check_output(launch, cwd=tmp_path, text=True, timeout=60)
    assert "".join(printed.split()) == "66"
