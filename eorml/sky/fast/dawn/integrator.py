"""The history of a box, node by node from before the first stars (Park et al. 2019).

At each node, light from the surrounding shells heats and couples the gas; the excursion set finds
the ionised cells; and those recombine. Each row of a batch has its own gas.
"""

from __future__ import annotations

from copy import copy
from dataclasses import dataclass

import torch
from torch import Tensor

from eorml.sky.fast.dawn import bubbles, conservation, recombination
from eorml.sky.fast.dawn.annuli import Annuli
from eorml.sky.fast.dawn.background import CMB_TODAY_K, MPC, Background
from eorml.sky.fast.dawn.cellwise import At, cellwise
from eorml.sky.fast.dawn.gas import Epoch, Gas, absorbed_share, coupling_per_flux
from eorml.sky.fast.dawn.matter import Matter, Moment, bubble_haloes
from eorml.sky.fast.dawn.radiation import Blend, Surroundings
from eorml.sky.fast.dawn.shells import shells_at
from eorml.sky.fast.dawn.sources import Yields
from eorml.sky.fast.dawn.spheres import Spheres
from eorml.sky.fast.dawn.xrays import Xrays
from eorml.sky.fast.fused import at_least

SURROUNDINGS: dict[str, type[Surroundings]] = {"4.1": Spheres, "4.3": Annuli}
THRESHOLD_CROSS_SECTION = 6.3e-18  # cm²


@dataclass(frozen=True)
class Snapshot:
    """Some rows at one node. Fields are (rows, cells), and the next node overwrites them."""

    brightness_mk: Tensor
    optical_depth: Tensor
    neutral_fraction: Tensor
    gas: Gas


class History:
    """The state of some rows, each with a θ in the order of `settings.PARK19.sources`."""

    def __init__(self, matter: Matter, parameters: Tensor, nodes: tuple[float, ...]) -> None:
        box = matter.box
        self.box, self.settings, self.background = box, box.settings, Background.of(box.settings)
        sources = parameters[:, :6]
        self.photons_per_baryon, self.t_star = parameters[:, 5], parameters[:, 6]
        self.ionising = Yields(box.settings, sources, box.bubbles)
        self.lags: list[conservation.Lag] = []
        if box.settings.inputs["PHOTON_CONS_TYPE"] == "z-photoncons":
            self.lags = conservation.calibrate(matter, self.ionising, nodes)
        self.xrays = Xrays(box.settings, *parameters[:, 7:].T)
        self.surroundings = SURROUNDINGS[box.settings.physics_version](box, sources, self.t_star)
        fields = torch.zeros(4, len(parameters), box.cells**3, device=box.device)
        self.gas, self.recombinations = Gas(*fields[:3]), fields[3]
        self.redshift: float | None = None

    def advance(self, node: Moment) -> Snapshot:
        """Step down to this node."""
        z, density = node.redshift, node.density.flatten(1)
        previous = self.redshift or (1 + z) * self.settings.node_step - 1
        self.surroundings.visit(node)
        if z >= self.settings.inputs["Z_HEAT_MAX"]:
            self.gas.start(density, self.settings, z)
        else:
            self._heat(node, previous)
        neutral = self._ionise(node, previous)
        self.redshift = z

        brightness, depth = torch.empty_like(neutral), torch.empty_like(neutral)
        scales = self.background.saturated_mk(z), (1 + z) / 1000, CMB_TODAY_K * (1 + z)
        _shine(brightness, depth, neutral, self.gas.spin_k, density, *scales)
        return Snapshot(brightness, depth, neutral, self.gas)

    def _heat(self, node: Moment, previous: float) -> None:
        z, density, gas = node.redshift, node.density.flatten(1), self.gas
        shells, epoch = shells_at(self.box, z), Epoch.of(self.settings, z, previous)
        star_formation = self.surroundings.star_formation(shells)

        ionised = self.ionising.mean(shells.path)
        log_softest = self.xrays.log_softest(shells, ionised, gas.electrons.mean(1).double())
        effects = self.xrays.effects(shells, log_softest) * star_formation[..., None, None]
        effects[:, :, :2] *= (previous - z) * self.background.seconds_per_redshift(z)
        effects[:, :, 2] *= coupling_per_flux(z)
        starlight = star_formation * (self.photons_per_baryon[:, None] * coupling_per_flux(z))
        couplings = starlight[:, None] * shells.lyman_alpha
        heats = self.settings.inputs["USE_LYA_HEATING"]
        blend = Blend.of(effects, log_softest, couplings if heats else couplings.sum(1, True))

        sums = self.surroundings.summed(node, shells, blend)
        light = blend.light(sums, gas.electrons, density)
        if heats:
            continuum, injected = sums[:, 2] * blend.stellar, sums[:, 3] * blend.stellar
            gas.add_lyman_heating(light.heat_k, density, continuum, injected, self.settings, epoch)
        gas.advance(density, light, self.settings, epoch)

    def _ionise(self, node: Moment, previous: float) -> Tensor:
        z, background, box = node.redshift, self.background, self.box
        mean = self.ionising.mean(torch.full_like(self.t_star[:1], z))[:, 0]
        if mean.max() < bubbles.DARK:
            return 1 - self.gas.electrons
        slope = self.settings.inputs["ALPHA_UVB"]
        cross_section = THRESHOLD_CROSS_SECTION * slope / (slope + 2.75)
        flux = 1e12 * (1 + z) ** 2 * MPC * cross_section * background.atoms * background.hubble(z)
        haloes, _ = bubble_haloes(box, z)
        if self.lags:
            later = [lag.shifted(z) for lag in self.lags]
            photons, mean, growth = self.ionising.shifted(haloes, z, later)
        else:
            photons, growth = self.ionising.regional(haloes, z), torch.ones_like(mean)
        budget = bubbles.Budget(photons, mean, flux / self.t_star, growth)
        neutral, gamma = bubbles.ionise(budget, node, self.gas.electrons, self.recombinations)
        duration = (previous - z) * background.seconds_per_redshift(z) / 1e15
        rows = node.shared("recombination", lambda: recombination.table_rows(node.density, z))
        table = recombination.rates(background, box.device)
        recombination.recombine(self.recombinations, gamma, rows.flatten(1), table, duration)
        return neutral

    def aside(self, node: Moment) -> Snapshot:
        """Step down to a redshift between the nodes, and leave the history as it was."""
        branch = copy(self)
        branch.gas = self.gas.copy()
        branch.recombinations = self.recombinations.clone()
        branch.surroundings = copy(self.surroundings)
        return branch.advance(node)


@cellwise
def _shine(
    at: At,
    brightness_mk: Tensor,
    depth: Tensor,
    neutral: Tensor,
    spin_k: Tensor,
    density: Tensor,
    saturated_mk: float,
    kelvin_per_mk: float,
    cmb_k: float,
) -> None:
    thin_mk = saturated_mk * neutral[at] * at_least(1.0 + density[at], 1e-7)
    tau = thin_mk * kelvin_per_mk / spin_k[at]
    brightness_mk[at] = thin_mk * absorbed_share(tau) * (1.0 - cmb_k / spin_k[at])
    depth[at] = tau
