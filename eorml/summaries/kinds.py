"""Our summaries by the names that recipes and stored files give them."""

from typing import Any

from eorml.plumbing.identity import describe, differences
from eorml.protocols import Summary
from eorml.summaries.base import Statistic
from eorml.summaries.bispectrum import Bispectrum
from eorml.summaries.bubbles import BubbleSizes
from eorml.summaries.combined import Concatenate
from eorml.summaries.maps import Maps
from eorml.summaries.morphology import MinkowskiFunctionals, Moments
from eorml.summaries.power import CrossPower, PowerSpectrum1D, PowerSpectrum2D
from eorml.summaries.wavelets import WaveletScattering

KINDS: dict[str, type[Statistic]] = {
    summary.kind: summary
    for summary in (
        *(PowerSpectrum1D, PowerSpectrum2D, CrossPower, Bispectrum),
        *(MinkowskiFunctionals, BubbleSizes, Moments, WaveletScattering, Maps),
    )
}


def rebuilt(description: Any) -> Summary | None:
    """The summary that gives the numbers of a stored description; None if we have none."""
    settings = dict(description) if isinstance(description, dict) else {}
    name, version = settings.pop("type", None), settings.pop("version", 1)
    if name == Concatenate.__name__:
        parts = [part for part in map(rebuilt, settings["summaries"]) if part is not None]
        return Concatenate(*parts) if len(parts) == len(settings["summaries"]) else None
    if name == BubbleSizes.__name__ and version == 1:
        return BubbleSizes(**settings, ionised="dark")
    known = {(kind.__name__, kind.version): kind for kind in KINDS.values()}
    return known[name, version](**settings) if (name, version) in known else None


def is_described_by(summary: object, description: Any) -> bool:
    """Whether a summary is the one that a file describes, even if an older release wrote it."""
    return not any(differences(_brought_up_to_date(description), describe(summary)))


def _brought_up_to_date(description: Any) -> Any:
    if (summary := rebuilt(description)) is not None:
        return describe(summary)
    if isinstance(description, dict):
        return {key: _brought_up_to_date(value) for key, value in description.items()}
    if isinstance(description, list):
        return [_brought_up_to_date(value) for value in description]
    return description
