"""The self-contained HTML report."""

import base64
import io
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure
from torch import Tensor

from eorml import files
from eorml.campaign.campaign import Campaign
from eorml.cube import Cube
from eorml.diagnostics.sbc import Calibration
from eorml.report import plots
from eorml.report.summary_plots import plot_summary
from eorml.summaries.base import Measurement


def render(
    results: Mapping[str, Any],
    *,
    stages: Mapping[str, Cube],
    measurement: Measurement,
    training: Campaign,
    samples: Tensor,
    calibration: Calibration,
) -> str:
    """The page for a run's `results`, with the mock at each stage and its concatenated summary."""
    band = np.quantile(training.summaries.numpy(), [0.05, 0.95], axis=0)
    summaries = [
        _embedded(plot_summary(part, band[:, measurement.part.numpy() == index]))
        for index, part in enumerate(measurement.parts)
    ]
    truth = [values["truth"] for values in results["parameters"].values()]
    environment = Environment(
        loader=PackageLoader("eorml.report", "."), autoescape=True, undefined=StrictUndefined
    )
    return environment.get_template("page.html").render(
        results,
        recipe=json.dumps(results["recipe"], indent=2),
        versions=files.versions(),
        slices=_embedded(plots.slices(stages)),
        summaries=summaries,
        corner=_embedded(plots.posterior(samples, truth, training)),
        ranks=_embedded(plots.ranks(calibration)),
        failures=_embedded(plots.failures(training)) if training.failures else None,
    )


def _embedded(figure: Figure) -> dict[str, Any]:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=130, bbox_inches="tight")
    data = base64.b64encode(image.getvalue()).decode()
    return {"source": f"data:image/png;base64,{data}", "width": int(85 * figure.get_figwidth())}
