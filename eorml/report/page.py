"""The self-contained HTML report."""

import base64
import io
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure
from torch import Tensor

from eorml.campaign.campaign import Campaign
from eorml.cube import Cube
from eorml.diagnostics.forecast import Information
from eorml.diagnostics.sbc import Calibration
from eorml.plumbing import files
from eorml.protocols import Measurement
from eorml.report import plots
from eorml.report.fisher_plots import plot_fisher_distribution
from eorml.report.posterior_plots import plot_calibration, plot_posteriors
from eorml.report.summary_plots import plot_summary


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
    calibration: Calibration | None,
    ranked: Mapping[str, Information] | None,
) -> str:
    """The page for a run's `results`, with the mock at each stage and its concatenated summary.

    `prior` holds the simulations' values of what `samples` holds, and `replicated` the summaries
    of those that the posterior favours.
    """
    band = np.quantile(replicated.numpy(), [0.025, 0.975], axis=0)
    summaries = [
        (title, _embedded(plot_summary(*leaf)))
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
    return environment.get_template("page.html").render(
        results,
        recipe=json.dumps(results["recipe"], indent=2),
        versions=files.versions(),
        slices=_embedded(plots.slices(stages)) if stages else None,
        summaries=summaries,
        corner=_embedded(plot_posteriors(samples, names, truth=truth, prior=prior)),
        ranks=_embedded(plot_calibration(calibration)) if calibration else None,
        information=_embedded(plot_fisher_distribution(ranked)) if ranked else None,
        failures=_embedded(plots.failures(training)) if training.failures else None,
    )


def _split(measurement: Measurement, band: np.ndarray) -> list[tuple[Measurement, np.ndarray]]:
    owners = measurement.part.numpy()
    return [(part, band[:, owners == index]) for index, part in enumerate(measurement.parts)]


def _embedded(figure: Figure) -> dict[str, Any]:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=130, bbox_inches="tight")
    data = base64.b64encode(image.getvalue()).decode()
    return {"source": f"data:image/png;base64,{data}", "width": int(85 * figure.get_figwidth())}
