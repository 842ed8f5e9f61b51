"""Where a run keeps what. Results that depend on settings are filed under a digest of them."""

from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from eorml.campaign import store
from eorml.campaign.campaign import RUN_FILE, Campaign
from eorml.campaign.design import Design, Role
from eorml.campaign.run import require_same, sky_settings
from eorml.pipeline import learned
from eorml.pipeline.recipe import Recipe
from eorml.plumbing import files
from eorml.plumbing.errors import InputError, StorageError
from eorml.plumbing.identity import describe, fingerprint

POSTERIOR, RESULTS, REPORT, SAMPLES = "posterior.h5", "results.json", "report.html", "samples"
FISHER = "fisher"


def claim(path: Path) -> AbstractContextManager[None]:
    """A run and a forecast may share a folder, and then share their simulations."""
    started = (f"{name}/*/*/{store.MANIFEST}" for name in (FISHER, learned.FOLDER))
    return files.claim(path, RUN_FILE, *started)


@dataclass(frozen=True)
class RunFolder:
    path: Path
    recipe: Recipe

    def skies(self, role: Role) -> Path:
        recipe, settings = self.recipe, self.recipe.campaigns()[role]
        name: str = "realisation" if settings.get("one_sky") else role
        if "at" in settings:
            sky = recipe.mock_sky if role == "mock" else recipe.sky
            name += "-" + fingerprint(describe([sky, settings["at"], recipe.prior, recipe.seed]))
        return self.path / "skies" / name

    def summaries(self, role: Role) -> Path:
        steps = self.recipe.mock_steps if role == "mock" else self.recipe.steps
        observation = [describe(steps), describe(self.recipe.summary)]
        return self.path / "summaries" / fingerprint(observation) / self.skies(role).name

    def start(self) -> None:
        """Record the recipe, refusing one whose skies would differ from those already here."""
        recipe = self.recipe
        design = Design(recipe.prior, recipe.seed, recipe.campaign.per_seed, "training")
        settings = sky_settings(recipe.sky, design)
        # Each campaign checks this too, but only after the mock has been simulated.
        if any(any(self.path.glob(f"**/{name}/*.h5")) for name in ("training", "realisation")):
            with suppress(StorageError):
                stored = files.read_json(self.path / RUN_FILE, "run")
                require_same(self.path, stored["skies"], settings)
        campaigns: dict[str, Path] = {}
        for role in list(recipe.campaigns())[1:]:
            if recipe.campaign.keep_skies:
                campaigns[role] = self.skies(role)
            campaigns[f"{role} summaries" if role in campaigns else role] = self.summaries(role)
        content = {
            "campaigns": {name: str(at.relative_to(self.path)) for name, at in campaigns.items()},
            "skies": settings,
            "recipe": describe(recipe.tables),
            "recipe_folder": str(recipe.folder),
        }
        files.write_json(self.path / RUN_FILE, "run", content)


def status(path: Path) -> list[str]:
    """How far the run or campaign in `path` has got, as lines of text. It may be running."""
    if (path / store.MANIFEST).exists():
        return [_activity(path), *_progress("simulations", path)]
    stencils = [
        line
        for owner in (learned.FOLDER, FISHER)
        for manifest in sorted(path.glob(f"{owner}/*/*/{store.MANIFEST}"))
        for line in _progress(f"{owner} {manifest.parent.name.split('-')[0]}", manifest.parent)
    ]
    if not (path / RUN_FILE).exists():
        if stencils:
            return [_activity(path), *stencils]
        raise InputError(f"{path} holds no run; give the folder that was passed as --out")
    run, lines = files.read_json(path / RUN_FILE, "run"), [_activity(path), *stencils]
    for name, folder in run["campaigns"].items():
        lines += _progress(name, path / folder)
    if not (path / RESULTS).exists():
        return [*lines, "results: none yet"]
    current = files.read_json(path / RESULTS, "results")["recipe"] == run["recipe"]
    return [*lines, f"results: {path / REPORT}" + ("" if current else " (of earlier settings)")]


def _activity(path: Path) -> str:
    try:
        with FileLock(path / files.LOCK, timeout=0):
            return f"{path}: not running"
    except Timeout:
        return f"{path}: running"
    except OSError:
        return f"{path}: read-only"


def _progress(name: str, folder: Path) -> list[str]:
    if not (folder / store.MANIFEST).exists():
        return [f"{name}: not started"]
    campaign = Campaign.open(folder, partial=True)
    done, failed = campaign.size - campaign.missing, len(campaign.failures)
    causes = (f"    {count} × {cause}" for cause, count in campaign.causes().most_common(3))
    return [f"{name}: {done} of {campaign.size} done, {failed} failed", *causes]
