"""The numbers that a run reports, and its samples in GetDist's format."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from eorml import files
from eorml.campaign.campaign import Campaign
from eorml.diagnostics.sbc import Calibration
from eorml.prior import Prior
from eorml.report.labels import latex

LEVELS = {"low_95": 0.025, "low": 0.16, "median": 0.5, "high": 0.84, "high_95": 0.975}


def constraints(
    training: Campaign, samples: Tensor, truth: dict[str, float], calibration_samples: Tensor
) -> dict[str, dict[str, Any]]:
    """Each parameter's central intervals, beside those of the prior that inference used.

    That prior is the distribution of the simulations that succeeded: training sees no others.
    """
    levels = list(LEVELS.values())
    posterior, prior = (
        np.quantile(v.numpy(), levels, axis=0).T for v in (samples, training.parameters)
    )
    typical = np.median(
        np.ptp(np.quantile(calibration_samples.numpy(), levels[1::2], axis=1), axis=0), axis=0
    )
    results = {}
    for index, name in enumerate(training.names):
        ours, theirs = (
            dict(zip(LEVELS, v[index].tolist(), strict=True)) for v in (posterior, prior)
        )
        prior_width = theirs["high"] - theirs["low"]
        results[name] = ours | {
            "truth": truth[name],
            "truth_within_95": ours["low_95"] <= truth[name] <= ours["high_95"],
            "width_over_prior": (ours["high"] - ours["low"]) / prior_width,
            "typical_width_over_prior": float(typical[index]) / prior_width,
            "prior": theirs,
        }
    return results


def calibration_results(calibration: Calibration) -> dict[str, Any]:
    return {
        "status": calibration.status,
        "passed": calibration.passed,
        "verdict": calibration.verdict,
        "observations": len(calibration.ranks),
        "resolution": calibration.resolution,
        "tolerance": calibration.tolerance,
        "parameters": {one.name: vars(one) for one in calibration.parameters},
    }


def campaign_results(campaign: Campaign) -> dict[str, Any]:
    return {
        "size": campaign.size,
        "succeeded": len(campaign),
        "seeds": len(campaign.seeds.unique()),
        "causes": dict(campaign.causes().most_common()),
        "failures": [vars(failure) for failure in campaign.failures],
    }


def write_getdist(root: Path, prior: Prior, samples: Tensor, log_density: Tensor) -> None:
    """Write `root`.txt, .paramnames and .ranges, which `getdist.loadMCSamples(root)` opens."""
    table, columns = io.StringIO(), [np.ones(len(samples)), -log_density.numpy(), samples.numpy()]
    header = " ".join(["weight", "minuslogpost", *prior.names])
    np.savetxt(table, np.column_stack(columns), fmt="%.9g", header=header)
    files.write_text(root.with_suffix(".txt"), table.getvalue())
    names = "".join(f"{name} {latex(name)}\n" for name in prior.names)
    files.write_text(root.with_suffix(".paramnames"), names)
    ranges = "".join(
        " ".join([name, *(repr(bound) if np.isfinite(bound) else "N" for bound in bounds)]) + "\n"
        for name, bounds in prior.bounds.items()
    )
    files.write_text(root.with_suffix(".ranges"), ranges)
