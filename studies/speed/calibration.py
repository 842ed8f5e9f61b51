"""Simulation-based calibration of 5 parameters from 20 entries, beside sbi's `run_sbc`.

python studies/speed/calibration.py [METHOD ...]
"""

import json
import sys
import time
import warnings
from contextlib import chdir, redirect_stdout
from tempfile import TemporaryDirectory

import torch
from timing import devices, in_fresh_process, peak_gb, record, rounded, seconds

import eorml as eo

THREADS, SAMPLES, TRAINING, EPOCHS = 2, 250, 8000, 30
# How many posteriors we take, and how many sbi does.
METHODS = {
    "npe": (10_000, 1000),
    "gaussian": (10_000, 48),
    "gaussian-mixture": (10_000, 48),
    "flow-likelihood": (500, 8),
    "nre": (2000, 8),
}
PRIOR = eo.Prior(**dict.fromkeys("abcde", (-1, 1)))


def simulate(count, seed):
    """Log-normal entries whose means and scatter depend on θ, with a curved degeneracy."""
    theta, weights = (
        PRIOR.sample(count, seed=seed),
        torch.randn(5, 20, generator=torch.manual_seed(0)),
    )
    a, b, c, d, e = theta.float().T
    means = torch.stack([a + b * c, b - a**2, c.exp(), d + e, 0.3 * e], 1) @ weights
    noise = torch.randn(count, 20, generator=torch.manual_seed(seed))
    return theta.float(), (means / 2 + (0.3 + 0.1 * a[:, None]) * noise).exp()


def ours(method, device="cpu"):
    posterior = eo.fit_posterior(
        PRIOR, *simulate(TRAINING, 1), method=method, seed=0, max_epochs=EPOCHS, device=device
    )
    theta, x = simulate(METHODS[method][0], 2)
    began = time.perf_counter()
    samples = posterior.sample(x, SAMPLES, seed=0)
    eo.sbc(theta, samples, x=x)
    took, memory = time.perf_counter() - began, peak_gb()
    # A posterior's mean varies between repeats as its variance over the effective sample size.
    repeats = posterior.sample(x[:8, None].expand(-1, 40, -1), SAMPLES, seed=1)
    effective = 1 / (repeats.mean(2).var(1) / repeats.flatten(1, 2).var(1)).mean()
    distinct = min(len(one.unique(dim=0)) for one in samples[::10])
    return {
        "posteriors": len(x),
        "seconds": rounded(took),
        "peak_gb": memory,
        "effective_samples": round(float(effective)),
        "fewest_distinct_samples": distinct,
        "information_gain": rounded(eo.information_gain(samples[:300], PRIOR).mean()),
    }


def theirs(method):
    """sbi's default estimator and sampler for the method, on the logarithm of the summary."""
    from sbi import inference, neural_nets, utils
    from sbi.diagnostics import run_sbc

    prior, quiet = utils.BoxUniform(-torch.ones(5), torch.ones(5)), {"show_progress_bars": False}
    if method.startswith("gaussian"):
        mixture = neural_nets.MDNConfig(num_components=1 if method == "gaussian" else 3)
        trainer = inference.NLE(prior, mixture, **quiet)
    else:
        kind = {"npe": inference.NPE, "nre": inference.NRE, "flow-likelihood": inference.NLE}
        trainer = kind[method](prior, **quiet)
    theta, x = simulate(TRAINING, 1)
    trainer.append_simulations(theta, x.log()).train(max_num_epochs=EPOCHS // 3, learning_rate=3e-3)
    posterior, (theta, x) = trainer.build_posterior(), simulate(METHODS[method][1], 2)
    took = seconds(run_sbc, theta, x.log(), posterior, SAMPLES, show_progress_bar=False)
    return {"posteriors": len(x), "seconds": rounded(took)}


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["ours" | "theirs" as side, *arguments]:
            torch.set_num_threads(THREADS)
            warnings.simplefilter("ignore")
            with TemporaryDirectory() as scratch, chdir(scratch), redirect_stdout(sys.stderr):
                found = globals()[side](*arguments)
            print(json.dumps(found))
        case methods:
            for method in methods or METHODS:
                mine, peer = (
                    in_fresh_process(__file__, side, method) for side in ("ours", "theirs")
                )
                each = [one["seconds"] / one["posteriors"] for one in (peer, mine)]
                results = {"ours": mine, "sbi": peer, "ratio": rounded(each[0] / each[1])}
                if "cuda" in devices():
                    results["cuda"] = in_fresh_process(__file__, "ours", method, "cuda")
                record(f"calibration, {method}", results)
