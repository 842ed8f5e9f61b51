"""Samples in the forms that GetDist and ArviZ read."""

from __future__ import annotations

import io
import math
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from eorml.plumbing import files
from eorml.plumbing.arrays import as_tensor
from eorml.plumbing.errors import InputError
from eorml.prior import Prior
from eorml.report.labels import latex

if TYPE_CHECKING:
    from eorml.inference.posterior import Posterior


def write_getdist(
    root: str | Path,
    samples: ArrayLike,
    source: Posterior | Prior,
    log_posterior: ArrayLike | None = None,
) -> None:
    """Write `root`.txt, .paramnames and .ranges, which `getdist.loadMCSamples(root)` opens.

    GetDist's names hold only letters, digits, dots and underscores; anything else becomes "_".

    Args:
        samples: (samples, names) of one observation.
        source: the posterior that they are from, or the prior, for the names and their bounds.
        log_posterior: at each sample, such as `posterior.log_prob(samples, x)`.
    """
    values, log_density = _table(samples, source, log_posterior)
    parameters = source.names if isinstance(source, Prior) else source.prior.names
    names = _distinct(source.names, r"[^A-Za-z0-9_.]")
    labels, ranges = "", ""
    for name, (original, bounds) in zip(names, source.bounds.items(), strict=True):
        mark = "" if original in parameters else "*"
        if mark and original.startswith("neutral_fraction") and 0 <= bounds[0] <= bounds[1] <= 1:
            bounds = (0.0, 1.0)
        low, high = (repr(bound) if math.isfinite(bound) else "N" for bound in bounds)
        labels += f"{name}{mark} {latex(original)}\n"
        ranges += f"{name} {low} {high}\n"
    minus_log = np.zeros(len(values)) if log_density is None else -log_density
    table, header = io.StringIO(), " ".join(["weight", "minuslogpost", *names])
    np.savetxt(
        table, np.column_stack([np.ones(len(values)), minus_log, values]), "%.17g", header=header
    )
    for suffix, text in ((".txt", table.getvalue()), (".paramnames", labels), (".ranges", ranges)):
        files.write_text(Path(f"{root}{suffix}"), text)


def to_arviz(
    samples: ArrayLike, source: Posterior | Prior, log_posterior: ArrayLike | None = None
) -> Any:
    """ArviZ's `InferenceData`, with the samples as one chain. The arguments are `write_getdist`'s.

    A "/" in a name becomes "_", since netCDF files cannot hold it.
    """
    try:
        import arviz
    except ImportError:
        raise InputError("ArviZ is not installed; run: pip install 'eorml[arviz]'") from None
    values, log_density = _table(samples, source, log_posterior)
    names = _distinct(source.names, "/", taken=("chain", "draw"))
    groups: dict[str, Any] = {"posterior": dict(zip(names, values.T[:, None], strict=True))}
    if log_density is not None:
        groups["sample_stats"] = {"lp": log_density[None]}
    return arviz.from_dict(**groups)


def _table(
    samples: ArrayLike, source: Posterior | Prior, log_posterior: ArrayLike | None
) -> tuple[np.ndarray, np.ndarray | None]:
    values = as_tensor(samples, "samples").detach().double().cpu().numpy()
    if values.shape[1:] != (len(source.names),):
        raise InputError(
            f"samples has shape {values.shape}; give those of one observation, with a column for "
            f"each of {', '.join(source.names)}"
        )
    if log_posterior is None:
        return values, None
    log_density = as_tensor(log_posterior, "log_posterior").detach().cpu().numpy()
    if log_density.shape != (len(values),):
        raise InputError(f"log_posterior has shape {log_density.shape}; give one for each sample")
    return values, log_density


def _distinct(names: tuple[str, ...], forbidden: str, taken: tuple[str, ...] = ()) -> list[str]:
    """The names without forbidden characters. Those that need no change keep their spelling."""
    result: list[str] = []
    for name in names:
        plain = re.sub(forbidden, "_", name) or "_"
        while plain in (*result, *taken) or (plain != name and plain in names):
            plain += "_"
        result.append(plain)
    return result
