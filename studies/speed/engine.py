"""The torch engine beside 21cmFAST, with the same reuse. About ten minutes.

python studies/speed/engine.py            one thread each
python studies/speed/engine.py threads    two threads each, at 64³
python studies/speed/engine.py large      the 200³ light cone's memory
python studies/speed/engine.py batch      a new seed with twelve θ, as in batches.py; only printed
"""

import json
import sys
import time
from statistics import median

from timing import devices, in_fresh_process, peak_gb, record, rounded, seconds

KINDS = {"box": {"redshift": 8.0}, "light cone": {"redshift_range": (6.2, 9.0)}}


def measure(engine, kind, cells, threads, mode):
    import torch

    import eorml as eo

    torch.set_num_threads(threads)
    if mode == "large":
        sky = eo.Simulator(
            engine=engine, cells=200, box_mpc=300, redshift_range=(6, 12), device="cpu"
        )
        sky(seed=1)
        return {"peak_gb": peak_gb()}
    device = "cuda" if mode == "cuda" else "cpu"
    settings = {"fixed": {"N_THREADS": threads}} if engine == "21cmfast" else {"device": device}
    sky = eo.Simulator(engine=engine, cells=cells, box_mpc=2 * cells, **KINDS[kind], **settings)
    if mode == "uncached":
        sky.replace(cache_gb=0)(seed=1)
        return peak_gb()
    # 21cmFAST's time to seed its generator varies with the seed, so short runs take several.
    repeats = 1 if engine == "21cmfast" and (kind, cells) == ("light cone", 128) else 3
    first = [seconds(sky, seed=0)] if engine == "torch" else []
    new_seed = [seconds(sky, seed=seed) for seed in range(1, 1 + repeats)]
    known = [seconds(sky, {"log10_f_esc10": f}, seed=repeats) for f in (-1.1, -0.9, -1.2)[:repeats]]
    times = {
        "first": (first + new_seed)[0],
        "new_seed": median(new_seed),
        "new_theta": median(known),
    }
    return {name: rounded(value) for name, value in times.items()} | {"peak_gb": peak_gb()}


def batch(fixed):
    """The processor's time in ms for each new seed. It runs on the first release too."""
    import torch

    import eorml as eo

    torch.set_num_threads(1)
    prior = eo.Prior(log10_f_esc10=(-1.8, -0.4), log10_m_turn=(8.0, 9.6))
    sky = eo.Simulator(
        engine="torch", cells=32, box_mpc=160, redshift_range=(7, 9), fixed=fixed, device="cpu"
    )
    times = []
    for seed in range(10):
        thetas = dict(zip(prior.names, prior.sample(12, seed=seed).T.tolist(), strict=True))
        began = time.process_time()
        sky(thetas, seed=seed)
        times.append(time.process_time() - began)
    return rounded(1e3 * median(times[1:]))


def compare(kind, cells, threads):
    theirs, ours = (
        in_fresh_process(__file__, engine, kind, cells, threads, "time")
        for engine in ("21cmfast", "torch")
    )
    ours["uncached_peak_gb"] = in_fresh_process(__file__, "torch", kind, cells, threads, "uncached")
    ratios = {name: rounded(theirs[name] / ours[name]) for name in ("new_seed", "new_theta")}
    results = {"21cmfast": theirs, "torch": ours, "ratio": ratios}
    if "cuda" in devices():
        results["cuda"] = in_fresh_process(__file__, "torch", kind, cells, threads, "cuda")
    return results


if __name__ == "__main__":
    match sys.argv[1:]:
        case [engine, kind, cells, threads, mode]:
            print(json.dumps(measure(engine, kind, int(cells), int(threads), mode)))
        case ["batch"]:
            print({"96³ particles": batch({}), "160³ particles": batch({"DIM": 160})})
        case ["large"]:
            record(
                "engine, 200³ light cone", in_fresh_process(__file__, "torch", "-", 200, 1, "large")
            )
        case ["threads"]:
            record("engine, two threads", {f"{kind}, 64³": compare(kind, 64, 2) for kind in KINDS})
        case _:
            record(
                "engine",
                {f"{kind}, {n}³": compare(kind, n, 1) for n in (64, 128) for kind in KINDS},
            )
