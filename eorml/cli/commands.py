"""The `eorml` command. Each command imports what it needs, so that `--help` is quick."""

import atexit
import gc
import os
import re
import shlex
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from eorml.plumbing.errors import EormlError

app = typer.Typer(
    help="Simulation-based inference on the cosmic 21-cm signal.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

RecipePath = Annotated[Path, typer.Argument(metavar="RECIPE", help="A TOML recipe.")]
RunPath = Annotated[Path, typer.Option(metavar="DIR", help="Where the run is kept.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="TABLE.KEY=VALUE", help="Change a setting; may be repeated."),
]
WorkerCount = Annotated[
    int | None, typer.Option("--workers", min=1, help="Processes; by default one for each core.")
]
CubePath = Annotated[Path, typer.Argument(metavar="FILE", help="A cube, in any form.")]
METADATA = ("cell_mpc", "redshifts", "lowest_redshift", "unit", "key", "beam_arcsec")
INFERENCE = ("state", "quantity", "little_h", "k", "k_perp", "k_par")
CellMpc = Annotated[float | None, typer.Option(help="The comoving side of a cell, without h.")]
Redshifts = Annotated[
    float | None, typer.Option("--redshifts", "--redshift", help="Of a coeval box.")
]
LowestRedshift = Annotated[float | None, typer.Option(help="Of a light cone's first slice.")]
Unit = Annotated[str | None, typer.Option(help="Of the brightness: mK, K or Jy/beam.")]
Key = Annotated[str | None, typer.Option(help="Which array, in a file with several.")]
BeamArcsec = Annotated[float | None, typer.Option(help="A FITS image's FWHM, if it has no BMAJ.")]
BinFile = Annotated[Path | None, typer.Option(metavar="FILE", help="A table's bin centres.")]
WedgeAngle = Annotated[
    str | None, typer.Option(metavar="DEGREES|horizon", help="That the data have had.")
]
Array = Annotated[str | None, typer.Option(help="That observed the data, such as ska-aa4.")]
Hours = Annotated[float | None, typer.Option(help="Of that observation.")]
Apply = Annotated[
    bool, typer.Option("--apply", help="Apply that telescope and wedge to a clean sky.")
]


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
def infer(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A finished run's folder.")],
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A cube, or a table of its power.")],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="By default in the run's observations/.")
    ] = None,
    state: Annotated[
        str | None, typer.Option(help="Of a cube: clean, measured or filtered.")
    ] = None,
    cell_mpc: CellMpc = None,
    redshifts: Redshifts = None,
    lowest_redshift: LowestRedshift = None,
    unit: Unit = None,
    key: Key = None,
    beam_arcsec: BeamArcsec = None,
    quantity: Annotated[str | None, typer.Option(help="Of a table: P or delta2.")] = None,
    little_h: Annotated[
        bool | None, typer.Option(help="Whether a table's lengths are in Mpc/h.")
    ] = None,
    k: BinFile = None,
    k_perp: BinFile = None,
    k_par: BinFile = None,
) -> None:
    """Find the posterior for your own observation."""
    options = _given(locals(), *METADATA, *INFERENCE)
    from eorml.pipeline.infer import infer as run_inference

    results = run_inference(folder, file, out=out, **options)
    if applied := results["data"]["steps_applied"]:
        print(f"Applied to the data: {' '.join(applied).removeprefix('+ ')}.")
    _show(results, out or folder / "observations" / results["data"]["name"])


@app.command()
def summarize(
    file: CubePath,
    kind: Annotated[str, typer.Option(help="A recipe's kind of summary.")] = "power-1d",
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Of the summary; may be repeated."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="By default it is printed.")
    ] = None,
    cell_mpc: CellMpc = None,
    redshifts: Redshifts = None,
    lowest_redshift: LowestRedshift = None,
    unit: Unit = None,
    key: Key = None,
    beam_arcsec: BeamArcsec = None,
    wedge: WedgeAngle = None,
    telescope: Array = None,
    hours: Hours = None,
    apply: Apply = False,
) -> None:
    """Measure a summary of a cube, as CSV."""
    options = _given(locals(), *METADATA)
    from eorml.pipeline import single
    from eorml.plumbing import files

    if out:
        files.require_new(out)
    cube = single.load(file, options, wedge, telescope, hours, apply)
    text = single.as_csv(single.summarize(cube, kind, settings or ()))
    if out:
        files.write_text(out, text)
    print(f"Wrote {out}." if out else text.rstrip())


@app.command()
def reconstruct(
    file: CubePath,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help=".h5 or .fits; by default NAME-ionised.h5.")
    ] = None,
    weights: Annotated[
        str | None, typer.Option(help="A shipped network or a file; by default it suits the data.")
    ] = None,
    cell_mpc: CellMpc = None,
    redshifts: Redshifts = None,
    lowest_redshift: LowestRedshift = None,
    unit: Unit = None,
    key: Key = None,
    beam_arcsec: BeamArcsec = None,
    wedge: WedgeAngle = None,
    telescope: Array = None,
    hours: Hours = None,
    apply: Apply = False,
) -> None:
    """Map the ionised regions of a wedge-filtered cube."""
    options, out = _given(locals(), *METADATA), out or Path(f"{file.stem}-ionised.h5")
    from eorml.pipeline import single

    share = single.reconstruct(
        single.load(file, options, wedge, telescope, hours, apply), weights, out
    )
    print(f"Wrote {out}; about {share:.0%} of the voxels are ionised.")


def _given(arguments: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: arguments[name] for name in names if arguments[name] is not None}


@app.command()
def forecast(
    recipe: RecipePath, out: RunPath, overrides: Overrides = None, workers: WorkerCount = None
) -> None:
    """Rank a recipe's summaries by their Fisher information over the prior. Also under mpiexec."""
    with _root_of(workers) as started:
        from eorml.pipeline.forecast import forecast as run_forecast

        results = run_forecast(recipe, out, overrides or (), started)
    for name, row in results["ranking"].items():
        print(
            f"{name}: {row['median_gain']:.2f} ± {row['error']:.2f} nats over the prior; "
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

    print(make_plan(Recipe.load(recipe, overrides or ()), workers or usable_cores()))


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
    from eorml.pipeline.folder import status as read_status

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
    # Full searches for garbage, among torch's and astropy's objects, slow every command.
    gc.set_threshold(2000, 10, 100)
    atexit.register(gc.freeze)
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Large tensors then fill faster.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    warnings.formatwarning = lambda message, *_: f"warning: {message}\n"  # type: ignore[assignment]
    try:
        app(prog_name="eorml")
    except EormlError as error:
        sys.exit(f"error: {_with_flags(str(error))}")


def _with_flags(message: str) -> str:
    """Errors put a function's argument in backticks; on the command line it is an option."""
    options = "|".join([*METADATA, *INFERENCE, "out", "wedge", "apply", "telescope", "hours"])
    return re.sub(f"`({options})`", lambda name: "--" + name[1].replace("_", "-"), message)
