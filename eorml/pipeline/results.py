"""The last stages of a run: testing its posterior, and the answers for an observation."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eorml import cosmology
from eorml.campaign.campaign import Campaign
from eorml.cube import Cube
from eorml.diagnostics.assessment import assess
from eorml.diagnostics.predictive import predictive_check, replicates
from eorml.diagnostics.sbc import Calibration
from eorml.inference.posterior import Posterior
from eorml.pipeline import folder
from eorml.pipeline.derived import DerivedSet
from eorml.pipeline.forecast import write_ranking
from eorml.pipeline.stages import Campaigns, Run, Summaries, contents
from eorml.plumbing import files
from eorml.plumbing.dependencies import digest
from eorml.plumbing.errors import InputError, SamplingError
from eorml.plumbing.identity import fingerprint
from eorml.protocols import Measurement
from eorml.report import page
from eorml.report.export import write_getdist
from eorml.report.posterior_plots import plot_calibration
from eorml.summaries.combined import After, Concatenate

LEVELS = {"low_95": 0.025, "low": 0.16, "median": 0.5, "high": 0.84, "high_95": 0.975}
WIDEST_ERRORS = 3  # A table's errors, over the scatter of the simulations that fit it.


@dataclass(frozen=True)
class Analysis:
    """All that turns an observation into answers."""

    posterior: Posterior
    summaries: Summaries
    derived: DerivedSet
    training: Campaign
    unseen: Campaign
    samples: int
    seed: int


@dataclass(frozen=True)
class Observation:
    measurement: Measurement
    stages: dict[str, Cube]
    """Its cube after each step, by title; none for a table."""
    truth: Tensor | None = None
    errors: Tensor | None = None
    """Those that a table states."""
    doubt: str | None = None
    """Why its unit may be wrong."""


def conclude(
    run: Run,
    file: Path,
    summaries: Summaries,
    mock_sky: Cube,
    data: Campaigns,
    ranking: dict[str, Any] | None,
    provenance: dict[str, Any],
) -> dict[str, Any]:
    """Test the posterior in `file`, infer the mock, and write the answers."""
    recipe, mock, setup = run.recipe, data["mock"], run.recipe.setups["mock"]
    posterior = Posterior.load(file, recipe.prior)
    posterior.require_unseen(mock.seeds)
    training, unseen = data["training"], data["calibration"]
    analysis = Analysis(
        posterior, summaries, recipe.derived, training, unseen, recipe.mock.samples, recipe.seed
    )
    made_by = [
        digest(file.read_bytes()),
        contents(unseen),
        recipe.calibration.samples,
        files.versions(),
    ]
    name = f"calibration-{fingerprint(made_by)}.json"
    test = folder.kept(file.with_name(name), "calibration", lambda: _calibrate(run, analysis))

    run.say("Inferring the mock")
    cubes = setup.model.stages(mock_sky, seed=int(mock.noise_seeds[0]))
    stages = dict(zip(["clean sky", *(f"+ {name}" for name in setup.steps)], cubes, strict=True))
    # The stored values are a worker's, whose rounding does not depend on this process's threads.
    measurement = replace(Concatenate(*summaries.values())(cubes[-1]), values=mock.summaries[0])
    observation = Observation(measurement, stages, recipe.derived.with_parameters(mock)[0])
    known = test["results"] | {
        "fisher": ranking["results"] if ranking else None,
        "mock": {"seed": int(mock.seeds[0]), "engine": mock.settings["sky"].get("engine")},
        "inference": posterior.settings.model_dump(mode="json", exclude={"device"}),
        "training": posterior.history,
        "simulations": {role: campaign_results(data[role]) for role in data if role != "mock"},
        "recipe": recipe.as_json,
        "settings": posterior.trained_for,
        **provenance,
        "sky": _sky_results(mock_sky),
    }
    pictures = {"ranks": test["figure"], "information": ranking["figure"] if ranking else None}
    with folder.replacing(run.out, run.say) as staging:
        files.write_bytes(staging / folder.POSTERIOR, file.read_bytes())
        if ranking:
            write_ranking(staging, recipe, ranking)
        return answer(staging, analysis, observation, known, pictures)


def _calibrate(run: Run, analysis: Analysis) -> dict[str, Any]:
    posterior, unseen = analysis.posterior, analysis.unseen
    run.say(f"Calibrating on {len(unseen)} test simulations")
    found = assess(
        posterior,
        unseen,
        seed=analysis.seed,
        derived=analysis.derived.of(unseen),
        samples=run.recipe.calibration.samples,
    )
    scores = {
        "log_posterior": found.log_posterior,
        "information_gain": found.information_gain,
        "log_likelihood": found.log_likelihood,
    }
    results = {
        "calibration": calibration_results(found.calibration) | {"left_out": found.left_out},
        "scores": {name: score._asdict() if score else None for name, score in scores.items()},
        "typical_widths": dict(zip(posterior.names, found.widths.tolist(), strict=True)),
    }
    return {"results": results, "figure": page.picture(plot_calibration(found.calibration))}


def answer(
    out: Path,
    analysis: Analysis,
    observation: Observation,
    known: dict[str, Any],
    pictures: dict[str, Any],
) -> dict[str, Any]:
    """Write one observation's posterior and checks, beside what is `known` of the run."""
    posterior, observed = analysis.posterior, observation.measurement.values
    familiarity = familiarity_results(posterior, observation)
    try:
        samples, log_prob = posterior.sample_with_density(
            observed, analysis.samples, seed=analysis.seed
        )
    except SamplingError as error:
        raise SamplingError(
            familiarity["verdict"] if familiarity["unfamiliar"] else error
        ) from None
    replicated = _replicates(analysis, observation)
    fit = predictive_check(observed, replicated)
    prior = analysis.derived.with_parameters(analysis.training)
    log_posterior, gain = log_prob(samples), None
    if not familiarity["unfamiliar"]:
        gain = float((log_posterior - posterior.log_prior(samples)).mean())
    content = {
        "observation": familiarity | {"information_gain": gain},
        "parameters": constraints(samples, prior, observation.truth, known["typical_widths"]),
        "predictive": {
            "status": fit.status,
            "verdict": fit.verdict,
            "p_value": fit.p_value,
            "replicates": fit.replicates,
        },
    }
    content |= {key: value for key, value in known.items() if key not in content}
    html = page.render(
        content,
        stages=_with_reconstructions(observation.stages, analysis.summaries),
        measurement=observation.measurement,
        titles=list(analysis.summaries),
        training=analysis.training,
        prior=prior,
        samples=samples,
        replicated=replicated,
        **pictures,
    )
    write_getdist(out / folder.SAMPLES, samples, posterior, log_posterior)
    files.write_text(out / folder.REPORT, html)
    files.write_json(out / folder.RESULTS, "results", content | {"files": folder.checksums(out)})
    return files.read_json(out / folder.RESULTS, "results")


def _replicates(analysis: Analysis, observation: Observation) -> Tensor:
    """The summaries of those simulations that the posterior favours."""
    pool = [analysis.unseen]
    # Simulations of one sky lack the scatter between skies, so they cannot stand for replicates.
    if analysis.posterior.settings.mean != "realisation":
        pool.append(analysis.training)
    theta = torch.cat([campaign.parameters for campaign in pool])
    x = torch.cat([campaign.summaries for campaign in pool])
    observed = observation.measurement.values
    found = replicates(analysis.posterior, observed, theta, x, seed=analysis.seed)
    if observation.errors is not None and len(found) >= 10:
        ratio = float((observation.errors / found.std(0)).median())
        if ratio > WIDEST_ERRORS:
            raise InputError(
                f"the table's errors are {ratio:.2g} times the scatter of this run's simulations, "
                "so the posterior would be too narrow; simulate its telescope, hours and volume"
            )
    return found


def _with_reconstructions(stages: dict[str, Cube], summaries: Summaries) -> dict[str, Cube]:
    return stages | {
        f"the U-Net's map, for '{name}'": summary.step(list(stages.values())[-1].observed())
        for name, summary in summaries.items()
        if stages and isinstance(summary, After)
    }


def _sky_results(sky: Cube) -> dict[str, Any]:
    """What `infer` needs to know of the skies, which may be deleted."""
    return {
        "peak_mk": float(sky.brightness_mk.abs().max()),
        "shape": sky.geometry.shape,
        "cell_mpc": sky.cell_mpc,
        "cosmology": cosmology.to_json(sky.cosmology),
        "redshifts": sky.geometry.redshifts,
    }


def familiarity_results(posterior: Posterior, observation: Observation) -> dict[str, Any]:
    found = posterior.familiarity(observation.measurement.values)
    return {
        "unfamiliar": bool(found.unfamiliar),
        "unusual": bool(found.unusual or observation.doubt),
        "verdict": observation.doubt or found.verdict,
        "isolation": float(found.isolation) if found.isolation.isfinite() else None,
        "p_value": float(found.p_value),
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
    joint = calibration.joint
    return {
        "status": calibration.status,
        "passed": calibration.passed,
        "verdict": calibration.verdict,
        "observations": len(calibration.ranks),
        "resolution": calibration.resolution,
        "tolerance": calibration.tolerance,
        "parameters": {one.name: asdict(one) for one in calibration.parameters},
        "joint": {"failed": joint.failed, "error": joint.error, "p_value": joint.p_value},
    }


def campaign_results(campaign: Campaign) -> dict[str, Any]:
    return {
        "size": campaign.size,
        "succeeded": len(campaign),
        "seeds": len(campaign.seeds.unique()),
        "causes": dict(campaign.causes().most_common()),
        "failures": [asdict(failure) for failure in campaign.failures],
    }
