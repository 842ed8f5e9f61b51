"""The `eorml` command. Each command imports what it needs, so that `--help` is quick."""

import atexit
import gc
import os
import shlex
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from eorml.cli import options
from eorml.cli.options import CubePath, Overrides, RecipePath, RunPath, WorkerCount, among, takes
from eorml.plumbing.errors import EormlError

app = typer.Typer(
    help="Simulation-based inference on the cosmic 21-cm signal.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


@contextmanager
def _root_of(count: int | None) -> Iterator[Any]:
    """Started workers. MPI ranks other than the root serve in here, and never load torch."""
    from eorml.campaign.workers import Workers

    try:
        with Workers(count) as started:
            if started.is_root:
                yield started
                return
    except KeyboardInterrupt:
        print("\nStopped. Finished work is kept, and the same command resumes.", file=sys.stderr)
        raise typer.Exit(130) from None
    raise typer.Exit


@app.command()
def init(
    file: Annotated[Path, typer.Argument(help="Where to write it.")] = Path("recipe.toml"),
) -> None:
    """Write a commented recipe to start from."""
    from eorml.plumbing import files

    files.require_new(file)
    files.write_bytes(file, (Path(__file__).parents[1] / "pipeline/starter.toml").read_bytes())
    print(f"Wrote {file}. Next: eorml run {shlex.quote(str(file))} --out runs/first")


@app.command()
def run(
    recipe: RecipePath,
    out: RunPath,
    overrides: Overrides = None,
    until: Annotated[
        str, typer.Option(metavar="STAGE", help="simulate, summarize, train or report.")
    ] = "report",
    workers: WorkerCount = None,
) -> None:
    """Run a recipe, or resume it. Also works under mpiexec."""
    with _root_of(workers) as started:
        from eorml.pipeline.run import run as run_recipe

        results = run_recipe(recipe, out, overrides=overrides or (), until=until, workers=started)
    if results is None:
        print(f"Finished the stage '{until}' in {out}.")
        return
    _show(results, out)


def _show(results: dict[str, Any], out: Path) -> None:
    if results["observation"]["unusual"]:
        print(results["observation"]["verdict"])
    for name, p in results["parameters"].items():
        truth = "" if p["truth"] is None else f"truth {p['truth']:.4g}; "
        print(
            f"{name} = {p['median']:.4g} (68%: {p['low']:.4g} to {p['high']:.4g}; {truth}"
            f"{p['width_over_prior']:.0%} of the prior's width)"
        )
    for role, campaign in results["simulations"].items():
        if failed := len(campaign["failures"]):
            print(f"{failed} of {campaign['size']} {role} simulations failed.")
    print(results["calibration"]["verdict"])
    if results["predictive"]["status"] != "passed":
        print(results["predictive"]["verdict"])
    if results["fisher"]:
        print(results["fisher"]["verdict"])
    print(f"Report: {out / 'report.html'}")


@app.command()
@takes(options.METADATA, options.OBSERVATION)
def infer(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A finished run's folder.")],
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A cube, or a table of its power.")],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="By default in the run's observations/.")
    ] = None,
    **given: Any,
) -> None:
    """Find the posterior for your own observation."""
    from eorml.pipeline.infer import infer as run_inference

    results = run_inference(folder, file, out=out, **given)
    if applied := results["data"]["steps_applied"]:
        print(f"Applied to the data: {' '.join(applied).removeprefix('+ ')}.")
    _show(results, out or folder / "observations" / results["data"]["name"])


def _cube(file: Path, given: dict[str, Any]) -> Any:
    from eorml.pipeline import single

    steps = single.filters(**among(options.FILTERS, given))
    return single.load(
        file, among(options.METADATA, given), steps, **among(options.APPLYING, given)
    )


@app.command()
@takes(options.METADATA, options.FILTERS, options.APPLYING)
def summarize(
    paths: Annotated[
        list[Path],
        typer.Argument(metavar="FILE...", help="Cubes, in any form. Several share one start-up."),
    ],
    kind: Annotated[str, typer.Option(help="A recipe's kind of summary.")] = "power-1d",
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Of the summary; may be repeated."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="By default it is printed.")
    ] = None,
    **given: Any,
) -> None:
    """Measure a summary of a cube, as CSV."""
    from eorml.pipeline import single
    from eorml.plumbing import files

    if out:
        files.require_new(out)
    found = {
        str(path): single.summarize(_cube(path, given), kind, settings or ()) for path in paths
    }
    text = single.as_csv(found if len(paths) > 1 else found[str(paths[0])])
    if out:
        files.write_text(out, text)
    print(f"Wrote {out}." if out else text.rstrip())


@app.command()
@takes(options.METADATA, options.FILTERS, options.APPLYING, options.MAPPING)
def reconstruct(
    file: CubePath,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="By default NAME-ionised.h5, or .fits for a FITS image."),
    ] = None,
    **given: Any,
) -> None:
    """Map the ionised regions of a wedge-filtered cube."""
    from eorml.io.cubes import is_radio_image
    from eorml.pipeline.reconstruct import reconstruct as write_maps

    cube, settings = _cube(file, given), among(options.MAPPING, given)
    out = out or Path(f"{file.stem}-ionised.{'fits' if is_radio_image(file) else 'h5'}")
    print(write_maps(cube, out, like=file, seed=given.get("seed", 0), **settings))


@app.command()
def forecast(
    recipe: RecipePath, out: RunPath, overrides: Overrides = None, workers: WorkerCount = None
) -> None:
    """Rank a recipe's summaries by their Fisher information over the prior. Also under mpiexec."""
    with _root_of(workers) as started:
        from eorml.pipeline.forecast import forecast as run_forecast
        from eorml.pipeline.recipe import Recipe

        results = run_forecast(Recipe.load(recipe, overrides or ()), out, started)
    for name, row in results["ranking"].items():
        print(
            f"{name}: {row['gain_text']} (nats over the prior); "
            f"{row['unconstrained']} points leave a direction unconstrained"
        )
    print(results["verdict"])
    print(f"Figure: {out / 'fisher.png'}")


@app.command()
def plan(recipe: RecipePath, overrides: Overrides = None, workers: WorkerCount = None) -> None:
    """Predict a run's time, memory and disk, from a few trial simulations."""
    from eorml.campaign.workers import usable_cores
    from eorml.pipeline.plan import plan as make_plan
    from eorml.pipeline.recipe import Recipe

    say = partial(print, file=sys.stderr, flush=True)
    print(make_plan(Recipe.load(recipe, overrides or ()), workers or usable_cores(), say))


@app.command()
def train(
    recipe: RecipePath,
    out: Annotated[Path, typer.Option(metavar="FILE", help="Where the weights are written.")],
    overrides: Overrides = None,
) -> None:
    """Train a network that recovers ionised regions, or resume training it."""
    from eorml.pipeline.network import train_from_recipe

    run = train_from_recipe(recipe, out, overrides or ()).training[-1]
    best = min(loss for _, loss in run["validation"])
    print(f"Wrote {out}: {run['step']} steps, validation loss {best:.4f}.")


@app.command()
def status(folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run's folder.")]) -> None:
    """Show how far a run has got, even while it is running."""
    from eorml.pipeline.status import status as read_status

    print("\n".join(read_status(folder)))


@app.command()
def doctor() -> None:
    """Show what is installed, what is missing, and the command that mends it."""
    from eorml.cli.doctor import examine

    healthy = True
    for finding in examine():
        print(finding, flush=True)
        healthy &= not finding.blocks
    raise typer.Exit(0 if healthy else 1)


def main() -> None:
    # Searches for garbage, among torch's and astropy's objects, slow every command.
    gc.set_threshold(100_000, 10, 100)
    atexit.register(gc.freeze)
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Large tensors then fill faster.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    warnings.formatwarning = lambda message, *_: f"warning: {message}\n"  # type: ignore[assignment]
    try:
        app(prog_name="eorml")
    except EormlError as error:
        sys.exit(f"error: {options.with_flags(str(error))}")
