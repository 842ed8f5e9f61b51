"""Deciding which of a folder's stored simulations still stand."""

import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from eorml.campaign import store
from eorml.campaign.design import LibraryRows
from eorml.campaign.dispatch import Dispatch
from eorml.campaign.job import Job
from eorml.campaign.migration import migrated
from eorml.campaign.process import DEATH, OVERRUN
from eorml.plumbing import files
from eorml.plumbing.errors import InputError
from eorml.plumbing.identity import differences, fingerprint, lacks_uses

MENDED = re.compile(r"(  (?:steps|summary)\b[^:]*\.)(version|correct_edge): ")


def require_same(folder: Path, stored: Any, wanted: Any) -> None:
    if changed := list(differences(stored, wanted)):
        listed = "\n".join(changed if len(changed) <= 12 else [*changed[:12], "  ..."])
        raise InputError(
            f"{folder} holds simulations made with other settings:\n{listed}\n"
            "Restore them to resume, or choose another folder"
        )


def usable_shards(dispatch: Dispatch) -> list[store.Shard]:
    """Refuse other settings, and clear away what is damaged, outdated or due for another try."""
    job, found = dispatch.job, store.list_shards(dispatch.job.folder)
    intact = dispatch.workers.map(store.Shard.intact, found)
    shards = store.without_overlaps(shard for shard in found if intact[shard])
    stored = migrated(shards[0].description(), shards) if shards else job.settings
    if _differ_only_by_mends(stored, job.settings):
        _set_aside(shards, stored)
        shards = []
    else:
        require_same(job.folder, stored, job.settings)
    if shards and _in_doubt(shards[0], job):
        _confirm(shards, dispatch)
    for useless in set(found) - set(shards):
        useless.path.unlink(missing_ok=True)
    shards = [piece for shard in shards for piece in _without_retries(shard, dispatch)]
    if shards and _in_doubt(shards[0], job):
        # The first file speaks for the campaign, so it is written again as confirmed.
        shards[:1] = store.cut(shards[0], [range(shards[0].start, shards[0].stop)], job.settings)
    return shards


def _in_doubt(shard: store.Shard, job: Job) -> bool:
    """The first release did not record all that a user's code uses, and misread some cubes."""
    description = shard.description()
    of_library = isinstance(job.design, LibraryRows)
    return description["revision"] == 1 and (
        of_library or lacks_uses(migrated(description, [shard]), job.settings)
    )


def _differ_only_by_mends(stored: Any, wanted: Any) -> bool:
    """Whether each difference is the version of a step or summary, or a key that it has gained."""
    changed = list(differences(stored, wanted))
    mended = tuple(match[1] for match in map(MENDED.match, changed) if match)
    return bool(mended) and all(
        MENDED.match(line) or (line.startswith(mended) and ": stored null," in line)
        for line in changed
    )


def _set_aside(shards: list[store.Shard], settings: dict[str, Any]) -> None:
    folder = shards[0].path.parent
    aside = folder / f"earlier-{fingerprint(settings)}"
    manifest = {"size": shards[-1].stop, "settings": settings}
    files.write_json(aside / store.MANIFEST, "campaign", manifest)
    for shard in shards:
        shard.path.replace(aside / shard.path.name)
    print(
        f"The summaries in {folder} were made before a change to a step or summary (see the "
        f"changelog), so they are being made again. The earlier ones are now in {aside}.",
        file=sys.stderr,
    )


def _confirm(shards: list[store.Shard], dispatch: Dispatch) -> None:
    """Repeat the first and last seeds, and refuse stored results that come out otherwise."""
    job, group = dispatch.job, dispatch.options.per_seed
    column = "summary" if job.batches.summary else "brightness_mk"
    for shard, indices in (
        (shards[0], range(shards[0].start, shards[0].start + group)),
        (shards[-1], range(shards[-1].stop - group, shards[-1].stop)),
    ):
        if dispatch.sources and indices.stop > dispatch.sources[-1].stop:
            continue
        with TemporaryDirectory(prefix=".check-", dir=job.folder) as scratch:
            again = dispatch.repeat(replace(job, folder=Path(scratch)), indices)
            old, new = (
                one.read(indices, lambda name: name == column).get(column) for one in (shard, again)
            )
        if old is not None and new is not None and not _alike(old, new):
            raise InputError(
                f"{job.folder} holds results that your code or cubes no longer give; restore "
                "what they depend on, or choose another folder"
            )


def _alike(old: np.ndarray, new: np.ndarray) -> bool:
    if old.shape != new.shape:
        return False
    # Rounding can tip a few voxels between neutral and ionised. NaN marks a failed row.
    tolerance = 1e-3 * (np.abs(old) + np.abs(np.nan_to_num(old)).mean() / 10)
    return bool((np.abs(new - old) > tolerance).mean() < 1e-3)


def _without_retries(shard: store.Shard, dispatch: Dispatch) -> list[store.Shard]:
    """The shard, less each seed that has a failure which may not be the simulator's own."""
    group, indices = dispatch.options.per_seed, range(shard.start, shard.stop)
    with shard.open() as file:
        causes = file["failure"][...]
    failed = {indices[row]: causes[row].decode(errors="replace") for row in np.flatnonzero(causes)}
    failed = {index: cause for index, cause in failed.items() if index < dispatch.options.size}
    if not failed:
        return [shard]
    blamed_others = shard.description()["revision"] == 1
    due = set(_succeeded(dispatch.sources, failed))
    for index, cause in failed.items():
        if overrun := OVERRUN.fullmatch(cause):
            if float(overrun[1]) < float(f"{dispatch.options.time_limit_s:g}"):
                due.add(index)
        elif blamed_others and not DEATH.match(cause):
            due.add(index)
    if not due:
        return [shard]
    holes = sorted({index - index % group for index in due})
    starts, stops = [shard.start, *(hole + group for hole in holes)], [*holes, shard.stop]
    kept = [range(start, stop) for start, stop in zip(starts, stops, strict=True) if start < stop]
    return store.cut(shard, kept, dispatch.job.settings)


def _succeeded(sources: list[store.Shard], indices: Iterable[int]) -> Iterator[int]:
    """Those of the indices whose stored sky has no failure."""
    for source in sources:
        if inside := [index for index in indices if source.start <= index < source.stop]:
            with source.open() as file:
                causes = file["failure"][...]
            yield from (index for index in inside if not causes[index - source.start])
