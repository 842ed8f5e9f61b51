"""A run's folder. Every product is filed under a digest of all that made it.

The answers at the top of the folder are copies or renderings of those products. They are always
replaced together, and those that they replace move to `earlier/`.
"""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from eorml.plumbing import files
from eorml.plumbing.dependencies import digest
from eorml.plumbing.errors import InputError, StorageError
from eorml.plumbing.identity import USES, fingerprint

RUN, MANIFEST = "run.json", "campaign.json"
SKIES, SUMMARIES, LEARNED, FISHER = "skies", "summaries", "learned", "fisher"
POSTERIORS, OBSERVATIONS, EARLIER = "posteriors", "observations", "earlier"
RESULTS, REPORT, POSTERIOR = "results.json", "report.html", "posterior.h5"
SAMPLES, RANKING, RANKING_FIGURE = "samples/posterior", "fisher.json", "fisher.png"
RANKINGS = (RANKING, RANKING_FIGURE)
# results.json vouches for the others, so it is the first to go and the last to come.
ANSWERS = (RESULTS, REPORT, f"{SAMPLES}.*", *RANKINGS, POSTERIOR)


def filed(parent: Path, made_by: Any, prefix: str = "") -> Path:
    """The folder for simulations of this description.

    Version 0.1 did not record what a user's function `uses`. Its folder is renamed when it is
    first met, so that those simulations are kept and any later edit is noticed.
    """
    path, older = (
        parent / (prefix + fingerprint(one)) for one in (made_by, _without_uses(made_by))
    )
    if older.exists() and not path.exists():
        _move(older, path)
    return path


def _without_uses(description: Any) -> Any:
    if isinstance(description, dict):
        return {key: _without_uses(value) for key, value in description.items() if key != USES}
    return list(map(_without_uses, description)) if isinstance(description, list) else description


def intact(path: Path, kind: str) -> bool:
    """Whether a file of weights is there, and passes its checksums."""
    try:
        files.load_tensors(path, kind)
    except (InputError, StorageError):
        return False
    return True


def stored(path: Path, kind: str) -> dict[str, Any]:
    """The content of one of our JSON files; empty if it is missing, damaged or someone else's."""
    try:
        return files.read_json(path, kind)
    except (InputError, StorageError):
        return {}


def kept(path: Path, kind: str, make: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """A product in JSON, which is made unless it is already stored whole."""
    if "product" not in stored(path, kind):
        files.write_json(path, kind, {"product": make()})
    return files.read_json(path, kind)["product"]


def claim(out: Path) -> AbstractContextManager[None]:
    """Be the only writer in a folder that is empty, or that a run or a forecast has made."""
    markers = [f"{SKIES}/*/{MANIFEST}"]
    markers += [f"{owner}/*/*/{MANIFEST}" for owner in (SUMMARIES, LEARNED, FISHER)]
    with suppress(StorageError):  # A damaged run.json is written again, but another's is refused.
        files.read_json(out / RUN, "run")
        markers.append(RUN)
    return files.claim(out, *markers)


def checksums(folder: Path, answers: Sequence[str] = ANSWERS) -> dict[str, str]:
    """Of the answers that a folder holds, by name."""
    found = [path for pattern in answers for path in sorted(folder.glob(pattern)) if path.is_file()]
    return {path.relative_to(folder).as_posix(): digest(path.read_bytes()) for path in found}


def finished(out: Path, identity: str) -> dict[str, Any] | None:
    """The results in `out`, if they are of this identity and all their files are intact."""
    results = stored(out / RESULTS, "results")
    if results.get("identity") == identity and results["files"].items() <= checksums(out).items():
        return results
    return None


@contextmanager
def replacing(
    out: Path, say: Callable[[str], None], answers: Sequence[str] = ANSWERS
) -> Iterator[Path]:
    """An empty folder, whose files then take the place of all these answers in `out`."""
    staging = out / ".answers"
    shutil.rmtree(staging, ignore_errors=True)
    yield staging
    old, new = checksums(out, answers), checksums(staging)
    if not old.items() <= new.items():
        earlier = out / EARLIER / fingerprint(old)
        for name in old:
            _move(out / name, earlier / name)
        say(f"The earlier results are kept in {earlier}")
    for name in reversed(new):
        _move(staging / name, out / name)
    shutil.rmtree(staging, ignore_errors=True)


def _move(source: Path, target: Path) -> None:
    with files.writing_in(target.parent):
        source.replace(target)
