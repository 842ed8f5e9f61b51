"""The templates that the torch engine runs: for each, its inputs and its integrator."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from eorml.cube import Cube
from eorml.plumbing.errors import InputError
from eorml.sky.fast.dawn import engine as dawn
from eorml.sky.fast.engine import ExcursionSet
from eorml.sky.fast.settings import CONST_ZETA, LATEST, PARK19, SIMPLE, Inputs, Settings
from eorml.sky.fast.sources import ConstantEfficiency, PowerLaws
from eorml.sky.parameters import Physics
from eorml.sky.request import Request


class Integrator(Protocol):
    """What makes skies from settings and source parameters."""

    @property
    def VERSION(self) -> str: ...

    def simulate(
        self,
        request: Request,
        settings: Settings,
        parameters: Tensor,
        seeds: Sequence[int],
        /,
        *,
        device: torch.device,
        cache_bytes: int,
        borrowed: bool,
    ) -> Cube:
        """A sky for each row of `parameters`, on the seed of that row."""

    def peak_bytes(
        self, request: Request, settings: Settings, rows: int, seeds: int, device: torch.device, /
    ) -> float:
        """Roughly the memory of such a call."""


@dataclass(frozen=True)
class Template:
    inputs: Inputs
    integrator: Integrator
    physics: Physics
    """Decides which parameters a prior may vary."""


TEMPLATES = {
    "simple": Template(SIMPLE, ExcursionSet(PowerLaws), Physics()),
    "const-zeta": Template(
        CONST_ZETA, ExcursionSet(ConstantEfficiency), Physics(constant_efficiency=True)
    ),
    "Park19": Template(PARK19, dawn, Physics(spin_temperature=True, recombinations=True)),
    "latest": Template(LATEST, dawn, Physics(spin_temperature=True, recombinations=True)),
}


def template_for(request: Request) -> Template:
    """The template that a request names. As in 21cmFAST, case does not matter."""
    for name, template in TEMPLATES.items():
        if name.lower() == request.template.lower():
            return template
    raise InputError(
        f"the torch engine has the templates {', '.join(TEMPLATES)}, but not "
        f"'{request.template}'; use engine '21cmfast'"
    )
