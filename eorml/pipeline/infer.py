"""The posterior for a user's observation, from a finished run."""

import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

import torch

from eorml import cosmology
from eorml.campaign.campaign import Campaign
from eorml.compression.compressor import Compressor
from eorml.cube import Cube
from eorml.geometry import Geometry
from eorml.inference.posterior import Posterior
from eorml.instrument.wedge import Wedge, uncorrected
from eorml.io.cubes import Metadata, examine, is_cube
from eorml.io.spectra import read_power
from eorml.pipeline import folder, parts
from eorml.pipeline.checks import noise_on
from eorml.pipeline.derived import DerivedSet
from eorml.pipeline.results import Analysis, Observation, answer
from eorml.pipeline.sections import Mock
from eorml.pipeline.single import stages_of, unit_doubt
from eorml.pipeline.status import flaw
from eorml.plumbing import files
from eorml.plumbing.errors import InputError, StorageError, unknown
from eorml.plumbing.identity import describe, differences, fingerprint
from eorml.protocols import Summary, as_sky
from eorml.summaries.combined import Concatenate

State = Literal["clean", "measured", "filtered"]
DONE = {
    "clean": (),
    "measured": ("foregrounds", "telescope"),
    "filtered": ("foregrounds", "telescope", "wedge"),
}
NOT_INHERITED = ("revision", "versions", "identity", "campaigns", "files")


def infer(
    run: str | Path,
    data: str | Path | Cube,
    *,
    out: str | Path | None = None,
    state: State | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Write a report, results.json and samples for a cube, or for a table of its power spectrum.

    Args:
        run: the folder of a finished run.
        out: by default `run`/observations/the file's name.
        state: of a cube whose file does not record it. A "clean" sky goes through the run's
            telescope and wedge, "measured" data through its wedge, and "filtered" data neither.
        options: those of `read`, or for a table those of `read_power`.
    """
    finished = _Finished(Path(run))
    if isinstance(data, Cube):
        observation = finished.of_cube(data, bool(data.filters), state)
    elif is_cube(Path(data)):
        cube, recorded = examine(Path(data), Metadata(**options))
        observation = finished.of_cube(cube, recorded, state, options.get("unit"))
    else:
        observation = finished.of_table(Path(data), options)

    # Rounding gives one spectrum one fingerprint, in whatever units and order it is tabulated.
    values = observation.measurement.values.tolist()
    mark = fingerprint([f"{value:.2e}" for value in values])
    if isinstance(data, Cube):
        name = source = f"cube-{fingerprint(describe(data.brightness_mk))}"
    else:
        name, source = Path(data).name, str(Path(data).resolve())
    applied = list(observation.stages)[1:]
    about = {"name": name, "source": source, "fingerprint": mark, "steps_applied": applied}
    about["summary"] = values
    target = _target(Path(run), out, about)
    with files.claim(target, "*"), folder.replacing(target, partial(print, file=sys.stderr)) as new:
        known = finished.results | {"mock": None, "data": about}
        return answer(new, finished.analysis, observation, known, {})


def _target(run: Path, out: str | Path | None, about: dict[str, Any]) -> Path:
    """Where the answers go. It must be empty, or hold only what `infer` may replace."""
    target = run / folder.OBSERVATIONS / about["name"] if out is None else Path(out)
    earlier = folder.stored(target / folder.RESULTS, "results").get("data")
    if out is None:
        # A source that no longer exists has moved, and is no namesake.
        if earlier and earlier["source"] != about["source"] and Path(earlier["source"]).exists():
            raise InputError(f"{target} holds the results for {earlier['source']}; choose an `out`")
    elif not earlier and (target.is_file() or any(target.glob("[!.]*"))):
        raise InputError(f"{target} holds files that `infer` did not write; choose another `out`")
    return target


class _Finished:
    """A finished run's steps, summaries and posterior. It needs no simulator, and no skies."""

    def __init__(self, run: Path) -> None:
        started = folder.stored(run / folder.RUN, "run")
        results = folder.stored(run / folder.RESULTS, "results")
        if not started or not results:
            raise InputError(
                f"{run} holds no finished run; give the --out of one, or run it again to its end"
            )
        if remark := flaw(run, started, results):
            raise InputError(f"the results in {run} are {remark}; run it again first")
        posterior = Posterior.load(run / folder.POSTERIOR)
        self.results = {key: results[key] for key in results if key not in NOT_INHERITED}
        tables, places = results["recipe"], started["campaigns"]
        self.project = _project(run, started)
        self.steps = parts.steps_of(tables, self.project)
        summaries = self._summaries(run, posterior.trained_for)
        self.summary = Concatenate(*summaries.values())
        training, unseen = (
            Campaign.open(run / places.get(f"{role} summaries", places[role]))
            for role in ("training", "calibration")
        )
        derived = DerivedSet.read(tables, posterior.prior.names)
        samples, seed = Mock(**tables.get("mock", {})).samples, tables.get("seed", 0)
        self.analysis = Analysis(posterior, summaries, derived, training, unseen, samples, seed)

    def of_cube(
        self, cube: Cube, recorded: bool, given: State | None, unit: str | None = None
    ) -> Observation:
        """The data go through those of the run's steps that they have not yet had."""
        if cube.batch_shape:
            raise InputError(f"{cube} is a batch; infer from one cube at a time")
        simulated = self.analysis.training.observed
        simulated.require_grid(cube.geometry)
        state = _state(cube, recorded or not self.steps, given)
        done: dict[str, Any] = {n: step for n, step in self.steps.items() if n in DONE[state]}
        if not cube.filters:
            for step in (done[name] for name in ("telescope", "wedge") if name in done):
                cube = cube.with_brightness(cube.brightness_mk, filtered_by=step)
        if "wedge" in done:
            done["wedge"].require_applied(cube)
        rest = {f"+ {name}": step for name, step in self.steps.items() if name not in done}
        cubes = stages_of(cube.observed(), rest.values(), self.analysis.seed)
        observed = self._as_in_training(cubes[-1])
        simulated.require(observed.geometry)
        usual_peak_mk = self.results.get("sky", {}).get("peak_mk")
        measurement = self.summary(observed)
        return Observation(
            replace(measurement, values=measurement.values.float().cpu()),  # As campaigns store it.
            dict(zip(["your data", *rest], cubes, strict=True)),
            doubt=unit_doubt(cube, unit, usual_peak_mk) if state == "clean" else None,
        )

    def of_table(self, path: Path, options: dict[str, Any]) -> Observation:
        if len(self.analysis.summaries) > 1:
            raise InputError(
                "a table holds one power spectrum, but the run has several summaries; give a cube"
            )
        grid = self._grid()
        spectrum = read_power(path, h=grid.cosmology.h, **options)
        noise = stages_of(noise_on(grid), self.steps.values(), seed=0)[-1]
        template = self.summary(noise)
        (part,) = template.parts
        values = spectrum.like(part).to(torch.float32)
        if (as_trained := self._as_in_training(noise)) is not noise:
            values = values * self.summary(as_trained).values / template.values
        measurement = replace(template, values=values, parts=(replace(part, values=values),))
        return Observation(measurement, {}, errors=spectrum.errors_like(part))

    def _as_in_training(self, cube: Cube) -> Cube:
        """Version 0.1 trained on spectra that were not corrected for the wedge's soft edge."""
        filters = self.analysis.training.observed.filters
        was_corrected = all(step.get("correct_edge", True) for step in filters)
        return (
            cube
            if was_corrected or self.results["recipe"]["wedge"].get("correct_edge") is False
            else uncorrected(cube)
        )

    def _summaries(self, run: Path, trained_for: dict[str, Any]) -> dict[str, Summary]:
        """The recipe's, if they and the steps are still what the posterior was trained on."""
        summaries = parts.summaries_of(self.results["recipe"]["summary"], self.project)
        for name, wanted in zip(summaries, trained_for["summary"]["summaries"], strict=True):
            if isinstance(untrained := summaries[name], parts.Untrained):
                summaries[name] = _imnn(run, untrained.summary, wanted["weights"])
        now = {
            "steps": dict(enumerate(self.steps.values())),
            "summary": Concatenate(*summaries.values()),
        }
        if changed := list(differences({key: trained_for[key] for key in now}, describe(now))):
            listed = "\n".join(changed[:6])
            raise InputError(
                f"the steps or summaries of {run} have changed since its posterior was trained:\n"
                f"{listed}\nRun it again first"
            )
        return summaries

    def _grid(self) -> Geometry:
        """That of the run's skies. Results of version 0.1 lack it, so their simulator is asked."""
        if sky := self.results.get("sky"):
            world = cosmology.from_json(sky["cosmology"])
            return Geometry(tuple(sky["shape"]), sky["cell_mpc"], tuple(sky["redshifts"]), world)
        simulator = as_sky(parts.simulator_of(self.results["recipe"]["sky"], self.project))
        names, seed = self.analysis.posterior.prior.names, self.results["mock"]["seed"]
        truth = {name: self.results["parameters"][name]["truth"] for name in names}
        return simulator.geometry(truth) or simulator(truth, seed=seed).geometry


def _project(run: Path, started: dict[str, Any]) -> Path:
    """The folder of the recipe's own files, which may have moved along with the run."""
    former, here = Path(started["recipe_folder"]), run.resolve()
    tails = [Path(*former.parts[start:]) for start in range(1, len(former.parts) + 1)]
    nearby = [parent / tail for parent in here.parents for tail in tails]
    moved = started.get("folder", str(here)) != str(here)
    places = [*nearby, former] if moved else [former, *nearby]
    return max(places, key=partial(parts.files_found, started["recipe"]))


def _imnn(run: Path, summary: Summary, weights: str) -> Compressor:
    for path in run.glob(f"{folder.LEARNED}/*/imnn-*.h5"):
        with suppress(InputError, StorageError):
            if (found := Compressor.load(path, summary)).describe()["weights"] == weights:
                return found
    raise InputError(
        f"the IMNN of {run} is missing or damaged, or its input has changed; run it again"
    )


def _state(cube: Cube, known: bool, given: State | None) -> State:
    """`known` says that a cube without filters is sure to be a clean sky."""
    if given not in (None, *get_args(State)):
        raise unknown("state", given, get_args(State))
    if cube.filters:
        state: State = "filtered" if Wedge in map(type, cube.filters) else "measured"
        if given not in (None, state):
            raise InputError(f"these data record that they are '{state}'; leave out `state`")
        return state
    if not known and not given:
        raise InputError(
            "say what these data have been through, with `state`: 'clean' for a simulated sky, "
            "'measured' for a telescope's, or 'filtered' if the wedge is gone too"
        )
    return given or "clean"
