"""Boxes, light cones and mean histories from the integrator's nodes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

import torch
from torch import Tensor

from eorml.cube import Cube
from eorml.observables import Observable
from eorml.plumbing.arrays import slabs, zeros
from eorml.plumbing.errors import RangeError
from eorml.sky import redshift_space
from eorml.sky.fast import density
from eorml.sky.fast.dawn.cellwise import At, cellwise
from eorml.sky.fast.dawn.gas import absorbed_share
from eorml.sky.fast.dawn.integrator import History, Snapshot
from eorml.sky.fast.dawn.matter import CACHED_NODES, Box, Matter, Moment, matter_of
from eorml.sky.fast.fused import at_least
from eorml.sky.fast.nodes import layout
from eorml.sky.fast.settings import Settings
from eorml.sky.request import Request

VERSION = "1"
"""Raise this whenever a seed's sky changes, so that old and new skies never share a campaign."""

HISTORIES = ("neutral_fraction", "global_signal_mk", "spin_temperature_k", "kinetic_temperature_k")
CELLS_TOGETHER = {"cpu": 2**20, "cuda": 2**25}
"""Rows are advanced in groups of about this many cells."""


def simulate(
    request: Request,
    settings: Settings,
    parameters: Tensor,
    seeds: Sequence[int],
    *,
    device: torch.device,
    cache_bytes: int,
    borrowed: bool,
) -> Cube:
    """A sky for each row of `parameters`, on the seed of that row.

    Consecutive rows with the same seed share its matter fields.
    """
    box = Box(settings, request.cells, request.box_mpc, device)
    parameters, cubes = parameters.to(device), []
    for rows in _batches(box, seeds):
        own = tuple(seeds[rows])
        matter = matter_of(
            box, request, own[:1] if len(set(own)) == 1 else own, borrowed, cache_bytes
        )
        cubes.append(_skies(request, matter, parameters[rows]))
        matter.release()
    # Reionisation may end at a different node in each batch; a history then keeps its last value.
    longest = max((cube.observables[HISTORIES[0]].axes["redshift"] for cube in cubes), key=len)
    cube = Cube.concatenate([_extended(cube, longest) for cube in cubes])
    if not cube.brightness_mk.sum().isfinite():
        raise RangeError("the simulated brightness is not finite; narrow the parameters' ranges")
    return cube


def peak_bytes(
    request: Request, settings: Settings, rows: int, seeds: int, device: torch.device
) -> float:
    """Roughly the most memory that `simulate` takes, with its result but without its cache."""
    box = Box(settings, request.cells, request.box_mpc, torch.device("cpu"))
    cells, voxels = request.cells**3, layout(request, settings, box.device).geometry.voxels
    together = min(rows, _rows_together(replace(box, device=device)))
    boxes = 1 if device.type == "cpu" or seeds == 1 else together
    initial = 24 * settings.refinement**3 * cells
    node = (4 * len(box.bubbles.radii_mpc) + 250) * cells + (60 if request.rsd else 12) * voxels
    state = (16 if settings.physics_version == "4.1" else 70) * cells + 1e6
    skies = (32 if request.rsd or seeds > 1 else 16) * voxels
    working = together * (100 if device.type == "cpu" else 200) * cells
    return (
        max(boxes * initial, boxes * node + working + rows * (state + skies)) + 3e6 * CACHED_NODES
    )


def _rows_together(box: Box) -> int:
    return max(1, CELLS_TOGETHER.get(box.device.type, CELLS_TOGETHER["cuda"]) // box.cells**3)


def _batches(box: Box, seeds: Sequence[int]) -> list[slice]:
    """The rows of each seed. A GPU takes several seeds together, if they have few rows."""
    most = 0 if box.device.type == "cpu" else _rows_together(box) // 4
    batches: list[slice] = []
    for _, run in groupby(seeds):
        start = batches[-1].stop if batches else 0
        stop = start + len(list(run))
        if batches and stop - batches[-1].start <= most:
            start = batches.pop().start
        batches.append(slice(start, stop))
    return batches


def _nodes(request: Request, settings: Settings) -> tuple[float, ...]:
    """The falling redshifts through which the gas evolves. A box with a history lies aside."""
    nodes = request.nodes(settings.cosmology, settings.node_step, settings.inputs["Z_HEAT_MAX"])
    if request.slices or request.history:
        return nodes
    return (*(z for z in nodes if z > request.redshift), request.redshift)


def snapshots(
    request: Request, matter: Matter, parameters: Tensor
) -> Iterator[tuple[Moment, slice, Snapshot]]:
    """At each node in turn, the snapshot of each group of rows."""
    nodes, together = _nodes(request, matter.box.settings), _rows_together(matter.box)
    groups = [slice(start, start + together) for start in range(0, len(parameters), together)]
    histories = [History(matter, parameters[rows], nodes) for rows in groups]
    for z in sorted({*nodes, request.redshift}, reverse=True):
        node = Moment(matter, z)
        for rows, history in zip(groups, histories, strict=True):
            yield node, rows, history.advance(node) if z in nodes else history.aside(node)


def _skies(request: Request, matter: Matter, parameters: Tensor) -> Cube:
    box, count = matter.box, len(parameters)
    grid = layout(request, box.settings, box.device)
    shares = {node.redshift: node for node in grid.nodes}
    brightness, neutral, spin = (zeros((count, *grid.geometry.shape), box.device) for _ in range(3))
    depth = zeros(brightness.shape, box.device) if request.dvdr else None
    moving = request.dvdr or request.rsd
    flow = zeros((matter.boxes, *grid.geometry.shape), box.device) if moving else None
    means: dict[float, Tensor] = {}
    for node, rows, snapshot in snapshots(request, matter, parameters):
        z, gas = node.redshift, snapshot.gas
        fields = (snapshot.neutral_fraction, snapshot.brightness_mk, gas.spin_k, gas.kinetic_k)
        at_node = means.setdefault(z, brightness.new_empty(len(HISTORIES), count))
        at_node[:, rows] = torch.stack([field.mean(1) for field in fields])
        if share := shares.get(z):
            skies = (neutral, brightness, spin, depth)
            for sky, field in zip(skies, (*fields[:3], snapshot.optical_depth), strict=True):
                if sky is not None:
                    share.add(
                        sky[rows], field.view(-1, *node.density.shape[1:]).roll(-share.start, -1)
                    )
            if flow is not None and rows.start == 0:
                share.add(flow, matter.flow(node.density, z).roll(-share.start, -1))
        if (
            rows.stop >= count
            and request.is_over(z, 0)
            and request.is_over(z, float(at_node[0].max()))
        ):
            break

    redshifts = sorted(means.keys() & set(_nodes(request, box.settings)))
    axes, values = {"redshift": tuple(redshifts)}, torch.stack([means[z] for z in redshifts], -1)
    histories = {name: Observable(one, axes) for name, one in zip(HISTORIES, values, strict=True)}
    cube = Cube.on(grid.geometry, brightness, neutral, spin, histories)
    if flow is not None and depth is not None:
        gradient = density.slope(flow, box.cell_mpc, periodic=not request.slices)
        stretch = gradient.div_(grid.hubble_per_mpc).add_(1).abs_().flatten(1)
        for rows in slabs(count, grid.geometry.voxels, box.device):
            own = stretch if matter.boxes == 1 else stretch[rows]
            _stretch(brightness[rows].flatten(1), depth[rows].flatten(1), own)
        del depth
    return redshift_space.moved(cube, flow, request) if flow is not None and request.rsd else cube


@cellwise
def _stretch(at: At, brightness_mk: Tensor, depth: Tensor, stretch: Tensor) -> None:
    """Divide the optical depth by |1 + (dv/dr) / H|. It may grow large, so nothing is clipped."""
    factor = 1.0 / at_least(stretch[at], 1e-7)
    brightness_mk[at] *= factor * absorbed_share(depth[at] * factor) / absorbed_share(depth[at])


def _extended(cube: Cube, redshifts: tuple[float, ...]) -> Cube:
    histories = {}
    for name, history in cube.observables.items():
        missing = len(redshifts) - history.values.shape[1]
        values = torch.cat([history.values[:, :1].expand(-1, missing), history.values], 1)
        histories[name] = Observable(values, {"redshift": redshifts})
    truths = (cube.neutral_fraction, cube.spin_temperature_k)
    return Cube.on(cube.geometry, cube.brightness_mk, *truths, histories)
