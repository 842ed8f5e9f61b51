"""The arguments and options that several commands share."""

import inspect
import re
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

Command = Callable[..., None]
Group = dict[str, Any]

RecipePath = Annotated[Path, Argument(metavar="RECIPE", help="A TOML recipe.")]
RunPath = Annotated[Path, Option(metavar="DIR", help="Where the run is kept.")]
CubePath = Annotated[Path, Argument(metavar="FILE", help="A cube, in any form.")]
Overrides = Annotated[
    list[str] | None,
    Option("--set", metavar="TABLE.KEY=VALUE", help="Change a setting; may be repeated."),
]
WorkerCount = Annotated[
    int | None, Option("--workers", min=1, help="Processes; by default one for each core.")
]


def _option(kind: type, meaning: str, *flags: str, **settings: Any) -> Any:
    return Annotated[kind | None, Option(*flags, help=meaning, **settings)]


METADATA = {
    "cell_mpc": _option(float, "The comoving side of a cell, without h."),
    "redshifts": _option(float, "The redshift of a coeval box.", "--redshifts", "--redshift"),
    "lowest_redshift": _option(float, "The redshift of a light cone's first slice."),
    "unit": _option(str, "The unit of the brightness: mK, K or Jy/beam."),
    "key": _option(str, "Which array to read, in a file with several."),
    "beam_arcsec": _option(float, "A FITS image's FWHM, if it has no BMAJ."),
}
OBSERVATION = {
    "state": _option(str, "What a cube has been through: clean, measured or filtered."),
    "quantity": _option(str, "What a table holds: P or delta2."),
    "little_h": _option(bool, "Whether a table's lengths are in Mpc/h."),
    "k": _option(Path, "A table's bin centres.", metavar="FILE"),
    "k_perp": _option(Path, "The centres of a matrix's columns.", metavar="FILE"),
    "k_par": _option(Path, "The centres of its rows.", metavar="FILE"),
}
FILTERS = {
    "telescope": _option(str, "The array that observed the data, such as ska-aa4."),
    "hours": _option(float, "The length of that observation."),
    "wedge": _option(str, "The wedge that the data have had.", metavar="DEGREES|horizon"),
    "fov_deg": _option(float, "Or the wedge of a field of view with this angular radius."),
    "buffer_k": _option(float, "What is added to the wedge's edge in k∥, in 1/Mpc."),
    "min_k_par": _option(float, "The wedge's floor in k∥, in 1/Mpc."),
    "window_mpc": _option(float, "The length of the wedge's window along a light cone."),
}
APPLYING = {
    "apply": _option(bool, "Apply that telescope and wedge to a clean sky.", "--apply"),
    "seed": _option(int, "The seed of any noise or samples; by default 0."),
}
MAPPING = {
    "weights": _option(str, "A shipped network or a file; by default general."),
    "samples": _option(int, "How many samples of the clean sky to write.", min=0),
    "flagged": _option(
        list[int], "A slice to ignore, from 0 at the lowest redshift; may be repeated."
    ),
    "noise_power": _option(Path, "A .npy array of noise power in mK² Mpc³.", metavar="FILE"),
    "neutral_history": _option(
        Path, "A table of redshift, neutral fraction and error.", metavar="FILE"
    ),
}


def takes(*groups: Group) -> Callable[[Command], Command]:
    """Give a command these options. Its last argument, `**given`, gets those that were used."""
    shared = {name: option for group in groups for name, option in group.items()}

    def decorate(command: Command) -> Command:
        @wraps(command)
        def with_options(**values: Any) -> None:
            command(**{name: value for name, value in values.items() if value is not None})

        *own, _ = inspect.signature(command).parameters.values()
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=option)
            for name, option in shared.items()
        ]
        with_options.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        return with_options

    return decorate


def among(group: Group, given: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in given.items() if name in group}


def with_flags(message: str) -> str:
    """Errors put a function's argument in backticks; on the command line it is an option."""
    names = "|".join([*METADATA, *OBSERVATION, *FILTERS, *APPLYING, *MAPPING, "out"])
    return re.sub(f"`({names})`", lambda name: "--" + name[1].replace("_", "-"), message)
