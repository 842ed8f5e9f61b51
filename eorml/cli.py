"""The `eorml` command. Each command imports what it needs, so that `--help` is quick."""

import signal
import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer

from eorml.errors import EormlError

app = typer.Typer(
    help="Simulation-based inference on the cosmic 21-cm signal.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

RecipePath = Annotated[Path, typer.Argument(metavar="RECIPE", help="A TOML recipe.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="TABLE.KEY=VALUE", help="Change a setting; may be repeated."),
]
WorkerCount = Annotated[
    int | None, typer.Option("--workers", min=1, help="Processes; by default one for each core.")
]


@app.command()
def run(
    recipe: RecipePath,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the run is kept.")],
    overrides: Overrides = None,
    until: Annotated[
        str, typer.Option(metavar="STAGE", help="simulate, summarize, train or report.")
    ] = "report",
    workers: WorkerCount = None,
) -> None:
    """Run a recipe, or resume it. Also works under mpiexec."""
    from eorml.campaign.workers import Workers

    try:
        # Ranks other than the root stay in here, serving, and never load torch.
        with Workers(workers) as started:
            if not started.is_root:
                return
            from eorml.pipeline.run import run as run_recipe

            results = run_recipe(
                recipe, out, overrides=overrides or (), until=until, workers=started
            )
    except KeyboardInterrupt:
        print("\nStopped. Finished work is kept, and the same command resumes.", file=sys.stderr)
        raise typer.Exit(130) from None
    if results is None:
        print(f"Finished the stage '{until}' in {out}.")
        return
    for name, p in results["parameters"].items():
        print(
            f"{name} = {p['median']:.4g} (68%: {p['low']:.4g} to {p['high']:.4g}; truth "
            f"{p['truth']:g}; {p['width_over_prior']:.0%} of the prior's width)"
        )
    for role, campaign in results["simulations"].items():
        if failed := len(campaign["failures"]):
            print(f"{failed} of {campaign['size']} {role} simulations failed.")
    print(results["calibration"]["verdict"])
    print(f"Report: {out / 'report.html'}")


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
    from eorml.doctor import examine

    healthy = True
    for finding in examine():
        print(finding, flush=True)
        healthy &= not finding.blocks
    raise typer.Exit(0 if healthy else 1)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    warnings.formatwarning = lambda message, *_: f"warning: {message}\n"  # type: ignore[assignment]
    try:
        app(prog_name="eorml")
    except EormlError as error:
        sys.exit(f"error: {error}")
