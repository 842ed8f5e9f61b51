"""The last stage of a run: its numbers, its report, and its samples in GetDist's format."""

import io
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eorml.campaign.campaign import Campaign
from eorml.campaign.design import Role
from eorml.cube import Cube
from eorml.diagnostics.assessment import assess
from eorml.diagnostics.forecast import Information
from eorml.diagnostics.information import information_gain
from eorml.diagnostics.predictive import predictive_check, replicates
from eorml.diagnostics.sbc import Calibration
from eorml.forward import ForwardModel
from eorml.inference.posterior import Posterior
from eorml.pipeline import folder as paths
from eorml.pipeline.folder import RunFolder
from eorml.pipeline.forecast import fisher_results
from eorml.pipeline.recipe import Recipe
from eorml.plumbing import files
from eorml.plumbing.errors import SamplingError
from eorml.plumbing.identity import describe
from eorml.protocols import Measurement
from eorml.report import page
from eorml.report.labels import latex
from eorml.summaries.combined import After

LEVELS = {"low_95": 0.025, "low": 0.16, "median": 0.5, "high": 0.84, "high_95": 0.975}


@dataclass(frozen=True)
class Observation:
    measurement: Measurement
    stages: dict[str, Cube]
    """Its cube after each step, by title; none for a table."""
    truth: Tensor | None = None


def conclude(
    folder: RunFolder,
    posterior: Posterior,
    mock_skies: Campaign,
    data: dict[Role, Campaign],
    ranked: dict[str, Information],
) -> dict[str, Any]:
    """Test the posterior, infer the mock, and write the answers."""
    recipe, mock, unseen = folder.recipe, data["mock"], data["calibration"]
    posterior.require_unseen(mock.seeds)
    scores = assess(
        posterior,
        unseen.parameters,
        unseen.summaries,
        seed=recipe.seed,
        sky_seeds=unseen.seeds,
        derived=recipe.neutral_fraction.of(unseen) if recipe.neutral_fraction else None,
        samples=recipe.calibration.samples,
    )
    content = {
        "calibration": calibration_results(scores.calibration),
        "scores": {
            name: (score := getattr(scores, name)) and score._asdict()
            for name in ("log_posterior", "information_gain", "log_likelihood")
        },
        "typical_widths": dict(zip(posterior.names, scores.widths.tolist(), strict=True)),
        "fisher": fisher_results(recipe, ranked) if ranked else None,
        "mock": {"seed": int(mock.seeds[0]), "engine": getattr(recipe.mock_sky, "engine", None)},
        "inference": posterior.settings.model_dump(mode="json", exclude={"device"}),
        "training": posterior.history,
        "simulations": {role: campaign_results(data[role]) for role in data if role != "mock"},
        "recipe": describe(recipe.tables),
        "settings": posterior.trained_for,
    }
    model = ForwardModel(recipe.mock_sky, *recipe.mock_steps.values())
    cubes = model.stages(mock_skies[0], seed=int(mock.noise_seeds[0]))
    stages = dict(
        zip(("clean sky", *(f"+ {name}" for name in recipe.mock_steps)), cubes, strict=True)
    )
    # The stored values are a worker's, whose rounding does not depend on this process's threads.
    measurement = replace(recipe.summary(cubes[-1]), values=mock.summaries[0])
    observation = Observation(measurement, stages, _values(recipe, mock)[0])
    return answer(
        folder.path, recipe, posterior, data, observation, content, scores.calibration, ranked
    )


def answer(
    out: Path,
    recipe: Recipe,
    posterior: Posterior,
    data: dict[Role, Campaign],
    observation: Observation,
    known: dict[str, Any],
    calibration: Calibration | None = None,
    ranked: dict[str, Information] | None = None,
) -> dict[str, Any]:
    """Write one observation's posterior and checks, beside what is `known` of the run."""
    observed, training = observation.measurement.values.cpu(), data["training"]
    familiarity = familiarity_results(posterior, observed)
    try:
        with warnings.catch_warnings(action="ignore"):  # The results say it instead.
            samples = posterior.sample(observed, recipe.mock.samples, seed=recipe.seed)
    except SamplingError as error:
        raise SamplingError(
            familiarity["verdict"] if familiarity["unfamiliar"] else error
        ) from None
    # Simulations of one sky lack the scatter between skies, so they cannot stand for replicates.
    pool = [data["calibration"], *[training] * (recipe.inference.mean != "realisation")]
    theta, x = (
        torch.cat([getattr(one, name) for one in pool]) for name in ("parameters", "summaries")
    )
    replicated = replicates(posterior, observed, theta, x, seed=recipe.seed)
    fit, prior = predictive_check(observed, replicated), _values(recipe, training)
    gain = None
    if not familiarity["unfamiliar"]:
        gain = float(information_gain(samples[:, : len(recipe.prior)], recipe.prior))
    found = {
        "observation": familiarity | {"information_gain": gain},
        "parameters": constraints(samples, prior, observation.truth, known["typical_widths"]),
        "predictive": {
            name: getattr(fit, name) for name in ("status", "verdict", "p_value", "replicates")
        },
    }
    content = found | known | found
    html = page.render(
        content,
        stages=_with_reconstructions(observation.stages, recipe),
        measurement=observation.measurement,
        titles=recipe.summary_names,
        training=training,
        prior=prior,
        samples=samples,
        replicated=replicated,
        calibration=calibration,
        ranked=ranked,
    )
    write_getdist(out / paths.SAMPLES / "posterior", posterior, samples, observed)
    files.write_text(out / paths.REPORT, html)
    files.write_json(out / paths.RESULTS, "results", content)
    return files.read_json(out / paths.RESULTS, "results")


def _with_reconstructions(stages: dict[str, Cube], recipe: Recipe) -> dict[str, Cube]:
    summaries = zip(recipe.summary_names, recipe.summaries.values(), strict=True)
    return stages | {
        f"the U-Net's map, for '{name}'": one.step(list(stages.values())[-1].observed())
        for name, one in summaries
        if stages and isinstance(one, After)
    }


def _values(recipe: Recipe, campaign: Campaign) -> Tensor:
    """Each simulation's parameters and derived quantities."""
    derived = recipe.neutral_fraction.of(campaign) if recipe.neutral_fraction else {}
    return torch.column_stack([campaign.parameters, *derived.values()])


def familiarity_results(posterior: Posterior, observed: Tensor) -> dict[str, Any]:
    found = posterior.familiarity(observed)
    isolation, p_value = float(found.isolation), float(found.p_value)
    verdict = f"The observation is like the simulations, {p_value:.1%} of which are as isolated."
    if found.unusual:
        verdict = (
            f"The observation is more isolated than {1 - p_value:.2%} of the simulations. That may "
            "be chance, but faint residual foregrounds look the same, and can bias the posterior."
        )
    if found.unfamiliar:
        verdict = (
            "The observation is unlike every simulation; look for residual foregrounds, other "
            "units or bins, or too narrow a prior."
        )
    return {
        "unfamiliar": bool(found.unfamiliar),
        "unusual": bool(found.unusual),
        "verdict": verdict,
        "isolation": isolation if np.isfinite(isolation) else None,
        "p_value": p_value,
    }


def constraints(
    samples: Tensor, prior: Tensor, truth: Tensor | None, typical_widths: dict[str, float]
) -> dict[str, dict[str, Any]]:
    """Each name's central intervals, beside those of the simulations that succeeded."""
    after, before = (
        np.quantile(v.numpy(), list(LEVELS.values()), axis=0).T for v in (samples, prior)
    )
    results = {}
    for index, (name, typical) in enumerate(typical_widths.items()):
        true = None if truth is None else float(truth[index])
        ours, theirs = (dict(zip(LEVELS, v[index].tolist(), strict=True)) for v in (after, before))
        prior_width = max(theirs["high"] - theirs["low"], 1e-12)
        results[name] = ours | {
            "truth": true,
            "truth_within_95": None if true is None else ours["low_95"] <= true <= ours["high_95"],
            "width_over_prior": (ours["high"] - ours["low"]) / prior_width,
            "typical_width_over_prior": typical / prior_width,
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
        "joint": {
            name: getattr(calibration.joint, name) for name in ("failed", "error", "p_value")
        },
    }


def campaign_results(campaign: Campaign) -> dict[str, Any]:
    return {
        "size": campaign.size,
        "succeeded": len(campaign),
        "seeds": len(campaign.seeds.unique()),
        "causes": dict(campaign.causes().most_common()),
        "failures": [vars(failure) for failure in campaign.failures],
    }


def write_getdist(root: Path, posterior: Posterior, samples: Tensor, observed: Tensor) -> None:
    """Write `root`.txt, .paramnames and .ranges, which `getdist.loadMCSamples(root)` opens."""
    prior, log_density = posterior.prior, posterior.log_prob(samples, observed)
    table, columns = io.StringIO(), [np.ones(len(samples)), -log_density.numpy(), samples.numpy()]
    header = " ".join(["weight", "minuslogpost", *posterior.names])
    np.savetxt(table, np.column_stack(columns), fmt="%.9g", header=header)
    files.write_text(root.with_suffix(".txt"), table.getvalue())
    names = "".join(
        f"{name}{'*' * (name in posterior.derived)} {latex(name)}\n" for name in posterior.names
    )
    files.write_text(root.with_suffix(".paramnames"), names)
    ranges = "".join(
        " ".join([name, *(repr(bound) if np.isfinite(bound) else "N" for bound in bounds)]) + "\n"
        for name, bounds in prior.bounds.items()
    )
    files.write_text(root.with_suffix(".ranges"), ranges)
