"""Skies a second in a campaign of small observed light cones, beside the first release.

python studies/speed/batches.py [cpu] [pieces] [cuda]

The release is taken from git, and both run in turn on the same machine. Each campaign is timed on
workers that have already made a few skies, and from a cold start. `pieces` times the
slowest single calls in the same way, on one thread.
"""

import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from timing import ONE_THREAD, ROOT, record, rounded, seconds

RELEASE = "35c46dc"
PER_SEED = 12
PARTICLES = {"96³ particles": {}, "160³ particles": {"DIM": 160}}


def campaign(fixed, device):
    import eorml as eo

    prior = eo.Prior(log10_f_esc10=(-1.8, -0.4), log10_m_turn=(8.0, 9.6))
    sky = eo.Simulator(
        engine="torch", cells=32, box_mpc=160, redshift_range=(7, 9), fixed=fixed, device=device
    )
    model = eo.ForwardModel(sky, eo.Telescope("ska-aa4", hours=1000), eo.Wedge())
    power = eo.PowerSpectrum1D(k_edges=[0.1, 0.22, 0.32, 0.45, 0.65], chunks=3)
    return model, prior, eo.Concatenate(power, eo.Moments(chunks=3))


def rates(name, device, seeds):
    import eorml as eo

    model, prior, summary = campaign(PARTICLES[name], device)
    with tempfile.TemporaryDirectory() as folder, eo.Workers() as workers:
        shared = {"summary": summary, "per_seed": PER_SEED, "workers": workers, "progress": False}
        found = {}
        for seed, key in enumerate(("cold", "warm")):
            began = time.perf_counter()
            made = eo.simulate(
                Path(folder, key), model, prior, size=seeds * PER_SEED, seed=seed, **shared
            )
            found[key] = rounded(len(made) / (time.perf_counter() - began))
    return found


def pieces():
    """Seconds for each call, after one that builds its tables."""
    import torch

    import eorml as eo

    sky = eo.Simulator(engine="torch", cells=128, box_mpc=256, redshift_range=(6.2, 9.0))
    sky(seed=0)
    found = {"light cone of 128³, new seed": seconds(sky, seed=1)}
    wavelets = eo.WaveletScattering(scales_mpc=(2, 4, 8))
    for cells in (128, 256):
        cube = eo.Cube(torch.randn(cells, cells, cells), 2.0, 8.0)
        found[f"wavelets, {cells}³"] = min(seconds(wavelets, cube) for _ in range(2))
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := Path(folder, "cube.npy"), torch.randn(64, 64, 64).numpy())
        about = ["--cell-mpc", "1.5", "--redshift", "8", "--unit", "mK"]
        command = [sys.executable, "-m", "eorml", "summarize", path, *about]
        times = (seconds(subprocess.check_output, command) for _ in range(3))
        found["`eorml summarize`, 64³"] = min(times)
    return {name: rounded(value) for name, value in found.items()}


def in_tree(tree, *arguments, **variables):
    command = [sys.executable, Path(__file__).resolve(), "measure", *map(str, arguments)]
    environment = os.environ | variables | {"PYTHONPATH": str(tree)}
    output = subprocess.check_output(command, cwd=tree, env=environment, text=True)
    return json.loads(output.splitlines()[-1])


@contextmanager
def both_trees():
    with tempfile.TemporaryDirectory() as release:
        archive = Path(release, "release.tar")
        subprocess.run(["git", "archive", "-o", archive, RELEASE, "eorml"], cwd=ROOT, check=True)
        with tarfile.open(archive) as packed:
            packed.extractall(release, filter="data")
        yield release, ROOT.resolve()


def on_cpus():
    results = {}
    with both_trees() as trees:
        for name in PARTICLES:
            old, new = (in_tree(tree, name, "cpu", 60) for tree in trees)
            ratios = {key: rounded(new[key] / old[key]) for key in new}
            results[name] = {"release": old, "now": new, "ratio": ratios}
    return results


def pieces_beside_release():
    with both_trees() as trees:
        old, new = (in_tree(tree, "pieces", **ONE_THREAD) for tree in trees)
    return {name: {"release": old[name], "now": new[name]} for name in new}


def launches(seeds):
    """What the profiler counts while one batch goes from θ to summaries on the host."""
    import torch

    from eorml.batches import Batches

    model, prior, summary = campaign({}, "cuda")
    batches = Batches(type(model)(model.sky.for_one_visit(), *model.steps), prior.names, summary)
    theta = np.tile(prior.sample(PER_SEED, seed=0).numpy(), (seeds, 1))
    sky_seeds = [row // PER_SEED for row in range(len(theta))]
    for _ in range(2):
        with torch.profiler.profile() as profile:
            ((_, skies),) = batches.simulate(theta, sky_seeds)
            batches.measure(skies, sky_seeds, range(len(theta)))[0].cpu()
    events = profile.key_averages()
    kinds = {"launches": "LaunchKernel", "to_host": "Memcpy DtoH", "to_device": "Memcpy HtoD"}
    return {
        kind: sum(event.count for event in events if mark in event.key)
        for kind, mark in kinds.items()
    }


def on_gpu():
    import torch

    results = {"gpu": torch.cuda.get_device_name()}
    results |= {name: rates(name, "cuda", 200) for name in PARTICLES}
    return results | {f"{seeds * PER_SEED} skies": launches(seeds) for seeds in (8, 32)}


if __name__ == "__main__":
    match sys.argv[1:] or ["cpu", "pieces"]:
        case ["measure", "pieces"]:
            print(json.dumps(pieces()))
        case ["measure", name, device, seeds]:
            print(json.dumps(rates(name, device, int(seeds))))
        case parts:
            known = {"cpu": on_cpus, "pieces": pieces_beside_release, "cuda": on_gpu}
            for part in parts:
                record(f"batches, {part}", known[part]())
