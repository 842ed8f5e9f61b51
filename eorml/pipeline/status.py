"""How far a run has got, which may be asked while it is running."""

from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from eorml.campaign.campaign import Campaign
from eorml.pipeline import folder
from eorml.plumbing import files
from eorml.plumbing.errors import InputError, StorageError
from eorml.plumbing.identity import differences


def status(path: Path) -> list[str]:
    """Lines of text about the run, forecast or campaign in `path`."""
    if (path / folder.MANIFEST).exists():
        return [_activity(path), *_progress("simulations", path)]
    lines = []
    for owner in (folder.LEARNED, folder.FISHER):
        for manifest in sorted(path.glob(f"{owner}/*/*/{folder.MANIFEST}")):
            lines += _progress(f"{owner} {manifest.parent.name.split('-')[0]}", manifest.parent)
    if (path / folder.RUN).exists():
        run = files.read_json(path / folder.RUN, "run")
        for name, place in run["campaigns"].items():
            lines += _progress(name, path / place)
        lines += _answers(path, run)
    if not lines:
        raise InputError(f"{path} holds no run; give the folder that was passed as --out")
    return [_activity(path), *lines]


def flaw(path: Path, run: dict[str, Any], results: dict[str, Any]) -> str | None:
    """Why these results cannot stand for the run in `path`, if they cannot."""
    # Results of version 0.1 do not name their campaigns.
    campaigns = results.get("campaigns", run["campaigns"])
    if results["recipe"] != run["recipe"] or campaigns != run["campaigns"]:
        return "of earlier settings"
    remade = any(path.glob(f"{folder.SUMMARIES}/*/*/earlier-*"))
    if results["revision"] == 1 and remade:
        return "of summaries that have since been made again"
    try:
        with files.open_hdf5(path / folder.POSTERIOR, "posterior") as (_, posterior):
            tested = {"history": results["training"], "trained_for": results["settings"]}
            changed = any(differences(tested, {key: posterior[key] for key in tested}))
    except (InputError, StorageError):
        return f"of a {folder.POSTERIOR} that is missing or damaged"
    return "of an earlier posterior" if changed else None


def _answers(path: Path, run: dict[str, Any]) -> list[str]:
    results = folder.stored(path / folder.RESULTS, "results")
    if not results:
        return [f"results: {'damaged' if (path / folder.RESULTS).exists() else 'none yet'}"]
    remark = flaw(path, run, results)
    lines = [f"results: {path / folder.REPORT}" + (f" ({remark})" if remark else "")]
    now = folder.checksums(path)
    if changed := [
        name for name, then in results.get("files", {}).items() if now.get(name) != then
    ]:
        lines.append(f"changed since those results: {', '.join(changed)}")
    for file in sorted(path.glob(f"{folder.OBSERVATIONS}/*/{folder.RESULTS}")):
        same = folder.stored(file, "results").get("training") == results["training"]
        lines.append(f"observation: {file.parent}" + ("" if same else " (of an earlier posterior)"))
    return lines


def _activity(path: Path) -> str:
    try:
        with FileLock(path / files.LOCK, timeout=0):
            return f"{path}: not running"
    except Timeout:
        return f"{path}: running"
    except OSError:
        return f"{path}: read-only"


def _progress(name: str, place: Path) -> list[str]:
    if not (place / folder.MANIFEST).exists():
        return [f"{name}: not started"]
    try:
        campaign = Campaign.open(place, partial=True)
    except StorageError:
        return [f"{name}: damaged, which running it again mends"]
    done, failed = campaign.size - campaign.missing, len(campaign.failures)
    causes = (f"    {count} × {cause}" for cause, count in campaign.causes().most_common(3))
    return [f"{name}: {done} of {campaign.size} done, {failed} failed", *causes]
