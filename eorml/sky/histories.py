"""The mean history of a simulation's box, and the CMB optical depth that follows from it."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
import torch
from astropy import constants
from astropy.cosmology import FLRW
from torch import Tensor

from eorml.cosmology import hubble_per_mpc
from eorml.fourier import SPACE
from eorml.observables import Observable
from eorml.plumbing.errors import SimulationError
from eorml.sky.request import HISTORY_REACH, IONISED, Columns, Engine, Request, Values, cosmology_of

HELIUM_BY_MASS = 0.24
HELIUM_REIONISATION = 3.0
"""Below this redshift, helium in ionised gas has lost both its electrons."""
EARLY_IONISATION = 0.01
"""The most that may be ionised at the first node. More would leave out over 0.0005 of τ."""


def from_boxes(
    engine: Engine, request: Request, values: Values, columns: Columns, seeds: Sequence[int]
) -> dict[str, Observable]:
    """The histories of gas without a memory, from a coeval box at every second node."""
    with warnings.catch_warnings(action="ignore"):
        inputs = engine.resolved(request, values)
    box = replace(request, slices=None, dvdr=False, rsd=False)
    low, high = HISTORY_REACH[0], inputs.get("Z_HEAT_MAX", HISTORY_REACH[1])
    step = inputs["ZPRIME_STEP_FACTOR"] ** 2
    nodes = replace(box, redshift=low).nodes(cosmology_of(inputs), step, high)
    neutral, signal = torch.zeros(2, len(seeds), len(nodes), device=engine.device())
    first = 0
    for seed, same in groupby(seeds):
        count = len(list(same))
        rows = slice(first, first + count)
        some = {name: column[rows] for name, column in columns.items()}
        for index, redshift in enumerate(nodes):
            cubes = engine.simulate(replace(box, redshift=redshift), values, some, [seed] * count)
            assert cubes.neutral_fraction is not None
            neutral[rows, index] = cubes.neutral_fraction.mean(SPACE)
            signal[rows, index] = cubes.brightness_mk.mean(SPACE)
            if redshift <= low and neutral[rows, index].max() < IONISED:
                break
        first += count
    axes = {"redshift": nodes[::-1]}
    return {
        "neutral_fraction": Observable(neutral.flip(-1), axes),
        "global_signal_mk": Observable(signal.flip(-1), axes),
    }


def asked_for(
    histories: Mapping[str, Observable],
    request: Request,
    cosmology: FLRW,
    helium: float | np.ndarray,
) -> dict[str, Observable]:
    """The histories and the optical depth that a request names, from the means at its nodes.

    Nodes below z = 5 serve only the optical depth, and how many there are depends on the sky.
    """
    nodes = histories["neutral_fraction"].axes["redshift"]
    first = int(np.searchsorted(nodes, HISTORY_REACH[0], side="right")) - 1
    chosen = {
        name: Observable(history.values[..., first:], {"redshift": nodes[first:]})
        for name, history in histories.items()
        if name in request.observables
    }
    if "optical_depth" in request.observables:
        depth = optical_depth(histories["neutral_fraction"], cosmology, helium)
        chosen["optical_depth"] = Observable(depth)
    return chosen


def optical_depth(
    history: Observable, cosmology: FLRW, helium: float | np.ndarray = HELIUM_BY_MASS
) -> Tensor:
    """τ = σ_T ∫ n_e dl from the neutral fraction by volume, as in 21cmFAST's `compute_tau`.

    The history must start before reionisation, and go on until it ends or until almost today.
    """
    nodes, neutral = np.array(history.axes["redshift"]), history.values.double()
    if (early := 1 - float(neutral[..., -1].min())) > EARLY_IONISATION:
        raise SimulationError(
            f"{early:.0%} of the gas is already ionised at z = {nodes[-1]:.3g}, where the "
            "simulation starts, so its optical depth is unknown; raise Z_HEAT_MAX, or leave such "
            "bright sources out of the prior"
        )
    # A sky that is ionised stays so, whether or not its batch ran the nodes below.
    late = torch.from_numpy(nodes <= HISTORY_REACH[0]).to(neutral.device)
    ended = ((neutral < IONISED) & late).flip(-1).cumsum(-1).flip(-1) > 0
    ionised = (1 - neutral).where(~ended, 1)
    if nodes[0] > 0.25 and not ended[..., 0].all():
        raise SimulationError(
            f"reionisation has not ended at z = {nodes[0]:.3g}, the last that can be simulated, so "
            "the optical depth is unknown; leave such faint sources out of the prior"
        )
    edges = np.linspace(0, nodes[-1], 4097)
    redshift = (edges[1:] + edges[:-1]) / 2
    protons = cosmology.Ob0 * cosmology.critical_density0 / constants.m_p
    path = (1 + redshift) ** 2 / hubble_per_mpc(cosmology, redshift) * edges[1]
    path *= (protons * constants.sigma_T).to_value("1 / Mpc")
    shares = np.array([np.interp(redshift, nodes, one) for one in np.eye(len(nodes))])
    weights = shares @ np.column_stack([path, path * (redshift < HELIUM_REIONISATION)])
    always, lately = (ionised @ torch.from_numpy(weights).to(ionised)).unbind(-1)
    share = torch.as_tensor(helium).to(ionised)
    return ((1 - 0.75 * share) * always + share / 4 * lately).float()
