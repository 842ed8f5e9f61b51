"""Our summaries by the names that recipes and stored files give them."""

from typing import Any

from eorml.summaries.base import Statistic
from eorml.summaries.bispectrum import Bispectrum
from eorml.summaries.combined import Concatenate
from eorml.summaries.maps import Maps
from eorml.summaries.morphology import BubbleSizes, MinkowskiFunctionals, Moments
from eorml.summaries.power import CrossPower, PowerSpectrum1D, PowerSpectrum2D
from eorml.summaries.wavelets import WaveletScattering

KINDS: dict[str, type[Statistic]] = {
    summary.kind: summary
    for summary in (
        *(PowerSpectrum1D, PowerSpectrum2D, CrossPower, Bispectrum),
        *(MinkowskiFunctionals, BubbleSizes, Moments, WaveletScattering, Maps),
    )
}


def rebuilt(description: Any) -> Any:
    """The summary that `identity.describe` gave this for; None if any of it is not ours."""
    settings = dict(description) if isinstance(description, dict) else {}
    name = settings.pop("type", None)
    if name == Concatenate.__name__:
        parts = [rebuilt(part) for part in settings["summaries"]]
        return Concatenate(*parts) if all(parts) else None
    return next((kind(**settings) for kind in KINDS.values() if kind.__name__ == name), None)
