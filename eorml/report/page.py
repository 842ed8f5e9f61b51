"""The self-contained HTML report."""

import base64
import io
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure
from torch import Tensor

from eorml.campaign.campaign import Campaign
from eorml.cube import Cube
from eorml.plumbing import files
from eorml.protocols import Measurement
from eorml.report import plots
from eorml.report.posterior_plots import plot_posteriors
from eorml.report.summary_plots import plot_summary

Picture = dict[str, Any]


def render(
    results: Mapping[str, Any],
    *,
    stages: Mapping[str, Cube],
    measurement: Measurement,
    titles: Sequence[str],
    training: Campaign,
    prior: Tensor,
    samples: Tensor,
    replicated: Tensor,
    ranks: Picture | None = None,
    information: Picture | None = None,
) -> str:
    """The page for a run's `results`, with the mock at each stage and its concatenated summary.

    `prior` holds the simulations' values of what `samples` holds, and `replicated` the summaries
    of those that the posterior favours. `ranks` and `information` are the `picture`s of the
    calibration and of the Fisher distribution.
    """
    band = np.quantile(replicated.numpy(), [0.025, 0.975], axis=0)
    summaries = [
        (title, picture(plot_summary(*leaf)))
        for title, part in zip(titles, _split(measurement, band), strict=True)
        for leaf in (_split(*part) if part[0].parts else [part])
    ]
    names = list(results["parameters"])
    truth = (
        [values["truth"] for values in results["parameters"].values()] if results["mock"] else None
    )
    environment = Environment(
        loader=PackageLoader("eorml.report", "."), autoescape=True, undefined=StrictUndefined
    )
    environment.filters["resolving"] = resolving
    return environment.get_template("page.html").render(
        results,
        recipe=json.dumps(results["recipe"], indent=2),
        versions=files.versions(),
        slices=picture(plots.slices(stages)) if stages else None,
        summaries=summaries,
        corner=picture(plot_posteriors(samples, names, truth=truth, prior=prior)),
        ranks=ranks,
        information=information,
        failures=picture(plots.failures(training)) if training.failures else None,
    )


def resolving(value: float, width: float) -> str:
    """A number with enough digits to place it within an interval of this width."""
    ratio = abs(value) / width if width > 0 else 1
    digits = 2 + math.ceil(math.log10(min(max(ratio, 1), 1e8)))
    return f"{value:#.{max(digits, 3)}g}".removesuffix(".")


def _split(measurement: Measurement, band: np.ndarray) -> list[tuple[Measurement, np.ndarray]]:
    owners = measurement.part.numpy()
    return [(part, band[:, owners == index]) for index, part in enumerate(measurement.parts)]


def picture(figure: Figure) -> Picture:
    """A figure as JSON values, which a run can keep."""
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=130)
    data = base64.b64encode(image.getvalue()).decode()
    return {"png": data, "width": int(85 * figure.get_figwidth())}
