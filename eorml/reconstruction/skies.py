"""Clean skies to train on, from the torch engine."""

from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import torch
from pydantic import Field

from eorml.cosmology import slice_redshifts
from eorml.cube import Cube
from eorml.geometry import Geometry
from eorml.instrument.telescope import Telescope
from eorml.plumbing import seeds
from eorml.plumbing.record import Count, Counts, Range, Record
from eorml.reconstruction import modes
from eorml.reconstruction.domain import Domain
from eorml.reconstruction.examples import CleanSkies
from eorml.reconstruction.measuring import deconvolved_noise
from eorml.sky.simulator import Simulator

CONE_SHARE = 0.3
SHORTEST_CONE = 64
MOST_SEEDS = 16  # In a group of small boxes.
LATEST_SIMPLE = 12.0  # Reionisation that is under way at a higher redshift is not plausible.
HIGHEST = 30.0  # `Park19` starts at a redshift of 35.
BRIGHTEST_MK = 1000.0  # Its light cones have rare spikes, where the velocity gradient cancels H.
SOURCES = ("log10_f_star10", "alpha_star", "alpha_esc", "log10_m_turn")
# Photons per baryon that leave these shares of voxels not wholly ionised, on cells of 1.5 Mpc.
NEUTRAL_SHARES = (0, 0.05, 0.16, 0.35, 0.48, 0.62, 0.77, 0.88, 0.95, 1)
PHOTONS_PER_BARYON = (2.4, 1.57, 1.26, 0.94, 0.79, 0.63, 0.47, 0.31, 0.16, 0.01)


class Skies(Record):
    """The skies that a network learns from. They are simulated in groups that share a grid."""

    cells: Counts = (64,)
    """Along each side of a training box. With a telescope, give several sizes."""
    per_seed: Count = 4
    """Sets of sources on each set of initial conditions."""
    examples_per_seed: Count = 128
    """A new group joins after this many examples."""
    pool: Count = 96
    """Batches draw from this many of the latest groups, which stay on the device."""
    log10_f_star10: Range = (-1.6, -1.0)
    alpha_star: Range = (0.3, 0.7)
    alpha_esc: Range = (-0.8, 0.0)
    log10_m_turn: Range = (8.0, 9.5)
    neutral_share: Range = (0.1, 0.9)
    """Of voxels that are not wholly ionised. The photon output is set to give about this."""
    heated_share: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Of examples from the `Park19` template, whose gas may be in absorption."""
    log10_l_x: Range = (38.0, 42.0)
    """The X-ray luminosity of those."""
    tables: Path | None = Field(default=None, exclude=True)
    """From `Simulator.save_tables` of a `Park19` sky, to make those without 21cmFAST."""


class Plan(NamedTuple):
    """What a group of skies will be."""

    seeds: list[int]
    cells: int
    light_cones: bool
    heated: bool
    velocities: bool


def plan(domain: Domain, skies: Skies, seed: int, index: int, purpose: str) -> Plan:
    """Group `index` of a run. Heated skies are slow to make, so each is used twice as often."""
    first = seeds.derive(seed, MOST_SEEDS * index, purpose)
    rng, cells = seeds.generator(first, "plan"), skies.cells[index % len(skies.cells)]
    light_cones = domain.light_cones and rng.random() < CONE_SHARE
    heated = rng.random() < skies.heated_share / (2 - skies.heated_share)
    count = int(np.clip((max(skies.cells) / cells) ** 3 / (32 if heated else 8), 1, MOST_SEEDS))
    each = [seeds.derive(seed, MOST_SEEDS * index + row, purpose) for row in range(count)]
    velocities = rng.random() < (0.85 if light_cones else 0.3)
    return Plan(each, cells, light_cones, heated, velocities)


def simulate(plan: Plan, domain: Domain, skies: Skies, device: str) -> CleanSkies:
    """A group of skies, by one call of the simulator's `batch`, as in a campaign."""
    rng, rows = seeds.generator(plan.seeds[0], "sources"), len(plan.seeds) * skies.per_seed
    # Small cells have more to recover, so they get more of the training.
    finest, coarsest = domain.cell_mpc
    cell_mpc = finest * (coarsest / finest) ** (rng.random() ** 1.6)
    low, high = domain.redshift
    high = high if plan.heated else max(low, min(high, LATEST_SIMPLE))
    redshift = low + (high - low) * rng.beta(1.3, 3 if plan.heated else 1.9)
    radius = 15.0 if rng.random() < (0.3 if plan.heated else 0.75) else rng.uniform(15, 50)
    sky = Simulator(
        engine="torch",
        device=device,
        cells=plan.cells,
        box_mpc=plan.cells * cell_mpc,
        redshift=redshift,
        dvdr=plan.velocities,
        fixed={"R_BUBBLE_MAX": min(radius, plan.cells * cell_mpc / 3.01)},
    )
    ranges = {name: getattr(skies, name) for name in SOURCES}
    sources = {name: rng.uniform(first, last, rows) for name, (first, last) in ranges.items()}
    slices = max(plan.cells, SHORTEST_CONE) if plan.light_cones else plan.cells
    # A heated cone costs its whole history, so several stretches are cut from it.
    stretches = max(1, 256 // slices) if plan.heated and plan.light_cones else 1

    shares = rng.uniform(*skies.neutral_share, rows)
    if min(radius, plan.cells * cell_mpc / 3) > 20 or plan.cells * cell_mpc < 60:
        # The widest filter then sees the mean density, and ionises all at one photon per baryon.
        shares = np.maximum(shares, 0.3 + 0.5 * shares)
    if plan.heated:
        sources["POP2_ION"] = _photons(sky, sources, shares, min(redshift, rng.uniform(7, 10)))
        sources["log10_l_x"] = rng.uniform(*skies.log10_l_x, rows)
        # Longer steps than 21cmFAST's change the history a little, but not how the sky looks.
        step = {"ZPRIME_STEP_FACTOR": 1.04 if plan.light_cones else 1.07}
        sky = sky.replace(template="Park19", tables=skies.tables, fixed=sky.fixed | step)
    else:
        sources["POP2_ION"] = _photons(sky, sources, shares, redshift)
    if plan.light_cones:
        middle = slice_redshifts(redshift, slices // 2, cell_mpc)[-1]
        nearest = max(low, 2 * redshift - middle)
        while (span := slice_redshifts(nearest, stretches * slices + 2, cell_mpc))[-1] > HIGHEST:
            stretches, nearest = max(1, stretches - 1), nearest - 0.5
        sky = sky.replace(redshift=None, redshift_range=(nearest, span[-1]))
    if plan.velocities and rng.random() < 0.5:
        sky = sky.replace(rsd=True, dvdr=bool(rng.random() < 0.5))
    cubes = sky.for_one_visit().batch(sources, np.repeat(plan.seeds, skies.per_seed).tolist())
    parts = [
        _clean(cubes.section(slice(start, start + slices)), domain)
        for start in range(0, stretches * slices, slices)
    ]
    return CleanSkies(*(torch.cat(field) for field in zip(*parts, strict=True)))


def _photons(
    sky: Simulator, sources: dict[str, np.ndarray], shares: np.ndarray, redshift: float
) -> np.ndarray:
    """The photon output that leaves about these shares of voxels not wholly ionised.

    Most of a wide prior is wholly neutral or wholly ionised, and would teach nothing. With very few
    photons, a box's mean ionised fraction is the photons per baryon, which is linear in the output.
    """
    tiny = sky.replace(
        cells=8, box_mpc=48, redshift=redshift, dvdr=False, fixed={"R_BUBBLE_MAX": 15}
    )
    faint = tiny.batch(sources | {"POP2_ION": np.full(len(shares), 50.0)}, [0] * len(shares))
    assert faint.neutral_fraction is not None
    per_baryon = (1 - faint.neutral_fraction.double()).mean((1, 2, 3)).cpu().numpy() / 50
    # Larger cells are less often ionised whole.
    coarseness = (sky.box_mpc / sky.cells / 1.5) ** 0.12
    return (
        np.interp(shares, NEUTRAL_SHARES, PHOTONS_PER_BARYON)
        * coarseness
        / per_baryon.clip(min=1e-8)
    )


def _clean(cubes: Cube, domain: Domain) -> CleanSkies:
    assert cubes.neutral_fraction is not None
    geometry, like = cubes.geometry, cubes.brightness_mk
    by_slice = cubes.neutral_fraction.mean((1, 2))
    history = by_slice.mean(1, keepdim=True).expand_as(by_slice)
    if geometry.is_light_cone:
        line = torch.linspace(-1, 1, geometry.shape[2]).to(like)
        history = history + (by_slice @ line / line.square().sum())[:, None] * line
    return CleanSkies(
        like.clamp(-BRIGHTEST_MK, BRIGHTEST_MK).half(),
        cubes.neutral_fraction == 0,
        like.new_full((len(like),), geometry.cell_mpc),
        like.new_tensor(geometry.redshifts).expand_as(by_slice),
        history,
        _precision_in_an_hour(domain, geometry).to(like).expand(len(like), -1, -1),
    )


def _precision_in_an_hour(domain: Domain, geometry: Geometry) -> torch.Tensor:
    if domain.telescope is None:
        return torch.full(geometry.shape[:2], modes.NOISELESS)
    hours = domain.hours[0]
    noise = deconvolved_noise(Telescope(**domain.telescope, hours=hours), geometry).mean(-1)
    return modes.SCALE_MK**2 * geometry.cell_mpc**3 / (noise * hours)
