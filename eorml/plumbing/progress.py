"""Progress with the time remaining, on a terminal or in a batch job's log."""

import sys

from tqdm import tqdm


def progress_bar(label: str | None, total: int, done: int, unit: str) -> tqdm:
    """Silent without a label, or if there is nothing to do."""
    return tqdm(
        desc=label,
        total=total,
        initial=done,
        unit=unit,
        smoothing=0.05,
        mininterval=0.3 if sys.stderr.isatty() else 30,
        disable=not label or done >= total,
    )
