"""Mapping the ionised regions of one file, without a run."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from eorml.cube import Cube
from eorml.instrument.wedge import Wedge
from eorml.io.cubes import require_writable, write
from eorml.pipeline.network import Reconstruction
from eorml.plumbing import files
from eorml.plumbing.arrays import as_tensor, choose_device
from eorml.plumbing.errors import InputError
from eorml.plumbing.textfiles import Column, read_table
from eorml.reconstruction.measuring import noise_over_stated

HISTORY = (
    Column("z|redshift"),
    Column("x_?hi|neutral[ _]?fraction"),
    Column("error|sigma|std"),
)
NOISE_TOLERANCE = 1.5  # In power. Beyond it, the probabilities are no longer calibrated.
LEAST_GAIN = 0.08  # Of mean IoU over chance, below which the map shows little.


def reconstruct(
    cube: Cube,
    out: Path,
    *,
    weights: str | None = None,
    samples: int = 0,
    seed: int = 0,
    like: Path | None = None,
    flagged: Sequence[int] = (),
    noise_power: Path | None = None,
    neutral_history: Path | None = None,
) -> str:
    """Write the expected clean brightness, the chance of being ionised and any samples.

    Returns what to tell the user. `like` is the file that was read, whose sky grid FITS maps take.
    """
    files.require_new(out)
    require_writable(out)
    if not cube.filters and noise_power is None:
        raise InputError("give the `wedge` that these data have had, or with `apply` one to apply")
    network = Reconstruction(weights=weights or "general").load()
    if flagged or noise_power or neutral_history:
        network = network.given(
            flagged=flagged,
            noise_power=_read_noise(noise_power) if noise_power else None,
            neutral_history=_read_history(neutral_history) if neutral_history else None,
        )
    cube = cube.to(choose_device("auto"))
    # What flagged channels hold, which may be interference, says nothing of the wedge.
    if not flagged:
        for wedge in (step for step in cube.filters if isinstance(step, Wedge)):
            wedge.require_applied(cube)
    ratio = noise_over_stated(cube, network.known)
    if ratio is not None and not 1 / NOISE_TOLERANCE < ratio < NOISE_TOLERANCE:
        raise InputError(
            f"these data have {ratio:.3g} times the stated noise power; correct `hours`, "
            "`telescope` or `noise_power`, or the data's unit"
        )

    drawn = {"samples": network.sample(cube, samples, seed).brightness_mk} if samples else {}
    rebuilt, probability = network.reconstruct(cube)
    maps = {name: one.cpu() for name, one in ({"ionised_probability": probability} | drawn).items()}
    write(out, rebuilt.observed().to("cpu"), like=like, **maps)

    expected, chance = (
        float(rebuilt.observables[name].values.mean()) for name in ("expected_iou", "chance_iou")
    )
    lines = [
        f"Wrote {out}; about {float(probability.mean()):.0%} of the voxels are ionised.",
        f"Expect a mean IoU of {expected:.2f} from these data, where chance gives {chance:.2f}.",
    ]
    if expected < chance + LEAST_GAIN:
        lines.append("So the map shows little of the bubbles, and the share is uncertain too.")
    if samples:
        shares = (drawn["samples"] == 0).float()
        lines.append(f"Its samples, which are approximate, are {shares.mean():.0%} ionised.")
    return "\n".join(lines)


def _read_noise(path: Path) -> np.ndarray:
    try:
        with path.open("rb") as file:
            power = np.lib.format.read_array(file)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path} as a .npy array of noise power: {error}") from None
    as_tensor(np.nan_to_num(power, nan=np.nan), f"the noise power in {path}")
    return power.astype(np.float32)


def _read_history(path: Path) -> dict[float, list[float]]:
    """For each redshift, two values whose mean and spread are the table's."""
    table = read_table(path, *HISTORY)
    columns = table.find(*HISTORY)
    if columns is None and not table.titles and table.width == len(HISTORY):
        columns = table.unnamed(*HISTORY)
    if columns is None:
        raise InputError(f"{path} needs the columns redshift, neutral_fraction and error")
    rows = table.measured(columns).tolist()
    if len({redshift for redshift, _, _ in rows}) < len(rows):
        raise InputError(f"{path} gives a redshift twice; keep one row for each")
    return {redshift: [mean - error, mean + error] for redshift, mean, error in rows}
