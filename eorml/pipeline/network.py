"""Networks in recipes: training one, and naming one as a step."""

from collections.abc import Sequence
from pathlib import Path

from eorml.pipeline.toml import read_tables, within
from eorml.plumbing import files
from eorml.plumbing.errors import unknown
from eorml.plumbing.record import Count, Record
from eorml.reconstruction.domain import Domain
from eorml.reconstruction.reconstructor import Reconstructor
from eorml.reconstruction.skies import Skies
from eorml.reconstruction.train import train_reconstructor
from eorml.training.loop import Schedule

KEYS = ("seed", "start", "workers", "compiled", "domain", "skies", "network", "training")


class Reconstruction(Record):
    weights: str = "general"
    """One of "general", "small" and "noiseless", or a file from `eorml train`."""
    mirrors: Count | None = None
    """Maps are averaged over this many mirror images of the data, up to 8; by default 1."""

    def load(self) -> Reconstructor:
        load = Reconstructor.load if Path(self.weights).suffix else Reconstructor.pretrained
        return load(self.weights, mirrors=self.mirrors)


class Compression(Record):
    weights: str
    """A file from `Compressor.save`, which also holds the summary that it compresses."""


def train_from_recipe(recipe: Path, out: Path, overrides: Sequence[str] = ()) -> Reconstructor:
    """Train the network that a recipe describes, resuming from a checkpoint beside `out`."""
    tables = read_tables(recipe, overrides)
    for name in tables.keys() - set(KEYS):
        raise unknown("table or key", name, KEYS)
    files.require_new(out)
    with within("domain"):
        domain = Domain(**tables.get("domain", {}))
    with within("skies"):
        skies = Skies(**tables.get("skies", {}))
    with within("training"):
        schedule = Schedule(**tables.get("training", {}))
    checkpoint = out.with_suffix(".checkpoint.h5")
    trained = train_reconstructor(
        domain,
        seed=tables.get("seed", 0),
        skies=skies,
        network=tables.get("network"),
        start=Reconstruction(weights=tables["start"]).load() if "start" in tables else None,
        checkpoint=checkpoint,
        workers=tables.get("workers", 0),
        compiled=tables.get("compiled", False),
        **schedule.model_dump(),
    )
    trained.save(out)
    checkpoint.unlink()
    return trained
