"""Simulation-based inference on the cosmic 21-cm signal.

Names are imported on first use, so that `import eorml` loads nothing heavy.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "errors": "EormlError InputError SamplingError SimulationError StorageError",
    "cosmology": "slice_redshifts",
    "cube": "Cube",
    "prior": "Prior",
    "sky.simulator": "Simulator",
    "sky.gaussian": "GaussianSky",
    "instrument.telescope": "Telescope",
    "instrument.wedge": "Wedge",
    "instrument.foregrounds": "Foregrounds",
    "forward": "ForwardModel",
    "summaries.base": "Measurement Summary",
    "summaries.power": "PowerSpectrum1D PowerSpectrum2D CrossPower",
    "summaries.bispectrum": "Bispectrum",
    "summaries.morphology": "MinkowskiFunctionals BubbleSizes Moments",
    "summaries.wavelets": "WaveletScattering",
    "summaries.maps": "Maps",
    "summaries.combined": "Concatenate After",
    "io.cubes": "read write",
    "io.spectra": "read_power",
    "io.library": "Library",
    "campaign.campaign": "Campaign",
    "campaign.run": "simulate",
    "campaign.differences": "Differences",
    "campaign.stencil": "simulate_differences",
    "campaign.workers": "Workers",
    "learning.domain": "Domain",
    "learning.stream": "Skies",
    "learning.reconstructor": "Reconstructor",
    "learning.train": "train_reconstructor",
    "learning.compressor": "Compressor",
    "learning.imnn": "train_imnn moped",
    "learning.regression": "train_compressor",
    "diagnostics.fisher": "fisher Fisher",
    "diagnostics.forecast": "forecast fisher_distribution FisherDistribution",
    "report.fisher_plots": "plot_ellipses plot_fisher_distribution",
    "diagnostics.segmentation": "segmentation reliability best_threshold",
    "inference.fit": "fit_posterior",
    "inference.posterior": "Posterior",
    "diagnostics.sbc": "sbc",
    "diagnostics.assessment": "assess",
    "diagnostics.information": "information_gain",
    "diagnostics.predictive": "predictive_check replicates",
    "report.posterior_plots": "plot_posteriors plot_calibration",
    "report.summary_plots": "plot_summary",
    "pipeline.recipe": "Recipe",
    "pipeline.run": "run",
    "pipeline.infer": "infer",
}
_MODULES = {name: home for home, names in _HOMES.items() for name in names.split()}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'eorml' has no attribute '{name}'")
    globals()[name] = value = getattr(import_module(f"eorml.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
