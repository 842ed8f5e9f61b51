"""What the settings in the files of earlier releases mean today."""

import json
import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

from eorml.campaign.store import Shard

# Our spectra, and users' code, which may call them.
SPECTRA = re.compile(r'"(PowerSpectrum[12]D|Bispectrum|code|function)"')


def migrated(description: Mapping[str, Any], shards: Sequence[Shard]) -> dict[str, Any]:
    """The settings that a manifest or a shard describes, as today's code would write them."""
    settings = deepcopy(description["settings"])
    if description["revision"] > 1:
        return settings
    if (at := settings["at"]) is not None:
        settings |= {"prior": None, "at": at if isinstance(at[0], list) else [at]}
    wedges: list[dict[str, Any]] = []
    for step in settings.get("steps", {}).values():
        if step.get("type") == "Reconstructor":
            wedges = []  # Its result has no filters.
        elif step.get("type") == "Wedge":
            wedges.append(step)
    if wedges and SPECTRA.search(json.dumps(settings["summary"])) and _of_light_cones(shards):
        for wedge in wedges:
            wedge["correct_edge"] = False
    return settings


def _of_light_cones(shards: Sequence[Shard]) -> bool:
    for shard in shards:
        with shard.open() as file:
            if "grid" in file:
                *_, lowest, highest = file["grid"][...].T
                return bool((highest > lowest).any())
    return False
