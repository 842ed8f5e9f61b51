"""The errors that eorml raises on purpose. Each names the cause and the mend."""

from collections.abc import Iterable
from difflib import get_close_matches


class EormlError(Exception):
    """Base of every deliberate error. The command line prints these without a traceback."""


class InputError(EormlError, ValueError):
    """A setting, an array or a file cannot be used as given."""


class SimulationError(EormlError, RuntimeError):
    """Simulations failed, too many of them or one that the caller asked for."""


class RangeError(InputError, SimulationError):
    """Values are not finite, or lie outside the range in which a simulator works.

    When a simulator raises this, a campaign records a failure at that θ and goes on.
    """


class SamplingError(EormlError, RuntimeError):
    """A sampler did not converge, so its samples cannot be trusted."""


class StorageError(EormlError, OSError):
    """A file is damaged, or cannot be written."""


def unknown(what: str, name: object, known: Iterable[str]) -> InputError:
    """The error for a name that is not among `known`, offering the nearest one."""
    choices = {choice.lower(): choice for choice in known}
    if nearest := get_close_matches(str(name).lower(), choices, n=1):
        return InputError(f"unknown {what} '{name}'; did you mean '{choices[nearest[0]]}'?")
    listed = list(choices.values())
    more = ", ..." if len(listed) > 20 else ""
    return InputError(f"unknown {what} '{name}'; choose from {', '.join(listed[:20])}{more}")
