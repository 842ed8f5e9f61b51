"""The posterior for a user's observation, from a finished run."""

from pathlib import Path
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from eorml.campaign.campaign import RUN_FILE, Campaign
from eorml.cube import Cube
from eorml.forward import ForwardModel
from eorml.inference.posterior import Posterior
from eorml.io.cubes import Metadata, examine, is_cube
from eorml.io.spectra import read_power
from eorml.pipeline import folder as paths
from eorml.pipeline.folder import RunFolder
from eorml.pipeline.learned import with_networks
from eorml.pipeline.recipe import Recipe
from eorml.pipeline.results import Observation, answer
from eorml.plumbing import files
from eorml.plumbing.errors import InputError, unknown
from eorml.plumbing.identity import describe, fingerprint
from eorml.protocols import Measurement

State = Literal["clean", "measured", "filtered"]
DONE = {
    "clean": (),
    "measured": ("foregrounds", "telescope"),
    "filtered": ("foregrounds", "telescope", "wedge"),
}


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
    folder, posterior, stored = _finished(Path(run))
    recipe = folder.recipe
    if isinstance(data, Cube):
        name = source = f"cube-{fingerprint(describe(data.brightness_mk))}"
    else:
        name, source = Path(data).name, str(Path(data).resolve())
    if out is None:
        out = folder.path / "observations" / name
        if (earlier := out / paths.RESULTS).exists():
            other = files.read_json(earlier, "results")["data"]["source"]
            if other != source:
                raise InputError(f"{out} holds the results for {other}; choose an `out`")
    campaigns = {role: Campaign.open(folder.summaries(role)) for role in recipe.campaigns()}
    if isinstance(data, Cube) or is_cube(Path(data)):
        cube, recorded = (
            (data, bool(data.filters))
            if isinstance(data, Cube)
            else examine(Path(data), Metadata(**options))
        )
        campaigns["training"].observed.require_grid(cube.geometry)
        stages = _observed(recipe, cube, _state(recipe, cube, recorded, state))
        observed = list(stages.values())[-1]
        campaigns["training"].observed.require(observed.geometry)
        measurement = recipe.summary(observed)
    else:
        stages, measurement = {}, _tabulated(folder, campaigns["mock"], Path(data), options)
    out = Path(out)
    if (out / RUN_FILE).exists():
        raise InputError("that would overwrite a run's own results; choose another `out`")
    with files.claim(out, paths.RESULTS):
        about = {"name": name, "source": source, "steps_applied": list(stages)[1:]}
        content = stored | {"mock": None, "data": about}
        return answer(out, recipe, posterior, campaigns, Observation(measurement, stages), content)


def _finished(path: Path) -> tuple[RunFolder, Posterior, dict[str, Any]]:
    if not (path / paths.RESULTS).exists() or not (path / RUN_FILE).exists():
        raise InputError(f"{path} holds no finished run; give the --out of one")
    started, stored = (
        files.read_json(path / RUN_FILE, "run"),
        files.read_json(path / paths.RESULTS, "results"),
    )
    recipe = Recipe(started["recipe"], Path(started["recipe_folder"]))
    if same := started["recipe"] == stored["recipe"]:
        recipe = with_networks(recipe, path, None, progress=False)
    posterior = Posterior.load(path / paths.POSTERIOR, recipe.prior)
    if not same or posterior.trained_for["summary"] != describe(recipe.summary):
        raise InputError(
            f"the settings of {path} changed after its last results; run it again first"
        )
    return RunFolder(path, recipe), posterior, {k: v for k, v in stored.items() if k != "versions"}


def _state(recipe: Recipe, cube: Cube, recorded: bool, state: str | None) -> str:
    if state not in (None, *get_args(State)):
        raise unknown("state", state, get_args(State))
    had = {type(step).__name__ for step in cube.filters}
    known = "filtered" if "Wedge" in had else "measured" if had else "clean"
    if had and state not in (None, known):
        raise InputError(f"these data record that they are '{known}'; leave out `state`")
    if not recorded and not state and recipe.steps:
        raise InputError(
            "say what these data have been through, with `state`: 'clean' for a simulated sky, "
            "'measured' for a telescope's, or 'filtered' if the wedge is gone too"
        )
    return state or known


def _observed(recipe: Recipe, cube: Cube, state: str) -> dict[str, Cube]:
    """The data, and the cube after each of the run's steps that they have not yet had."""
    done = [step for name, step in recipe.steps.items() if name in DONE[state]]
    rest = {f"+ {name}": step for name, step in recipe.steps.items() if name not in DONE[state]}
    for step in done * (not cube.filters):
        if hasattr(step, "kept_modes"):
            cube = cube.with_brightness(cube.brightness_mk, filtered_by=step)
    if state == "filtered" and "wedge" in recipe.steps:
        recipe.steps["wedge"].require_applied(cube)
    cubes = ForwardModel(recipe.sky, *rest.values()).stages(cube.observed(), seed=recipe.seed)
    return dict(zip(("your data", *rest), cubes, strict=True))


def _tabulated(
    folder: RunFolder, mock: Campaign, path: Path, options: dict[str, Any]
) -> Measurement:
    recipe, sky = folder.recipe, Campaign.open(folder.skies("mock"))[0]
    if len(recipe.summaries) > 1:
        raise InputError(
            "a table holds one power spectrum, but the run has several summaries; give a cube"
        )
    template = recipe.summary(recipe.model.observe(sky, seed=int(mock.noise_seeds[0])))
    (part,) = template.parts
    values: Tensor = read_power(path, h=sky.cosmology.h, **options).like(part).to(torch.float32)
    return Measurement(
        values, template.bins, template.summary, (Measurement(values, part.bins, part.summary),)
    )
