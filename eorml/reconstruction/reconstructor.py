"""Recovering ionised regions, and the brightness, from wedge-filtered data."""

from __future__ import annotations

import hashlib
import inspect
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from eorml import fourier
from eorml.cube import Cube, require_cube
from eorml.plumbing import files, seeds
from eorml.plumbing.errors import InputError, unknown
from eorml.protocols import Step
from eorml.reconstruction.banded_unet import BandedUNet
from eorml.reconstruction.domain import Domain
from eorml.reconstruction.examples import Observations
from eorml.reconstruction.paper_unet import PaperUNet

WEIGHTS = Path(__file__).with_name("weights")
NETWORKS = {"banded": BandedUNet, "paper": PaperUNet}
MIRRORS = [(), (0, 1, 2), (0, 1), (2,), (0,), (1, 2), (1,), (0, 2)]
CORE, MARGIN = 64, 32  # Slices of a light cone that each tile adds, and those it sees on each side.


@dataclass(frozen=True, eq=False)
class Reconstructor(Step):
    """A trained network. As a step, it turns a filtered cube into its estimate of the clean one.

    Data unlike those it was trained for are refused. `train_reconstructor` makes a new one.
    """

    network: BandedUNet | PaperUNet = field(repr=False)
    architecture: dict[str, Any]
    domain: Domain
    training_seeds: Tensor = field(repr=False)
    training: list[dict[str, Any]] = field(repr=False)
    """The settings and history of each run that trained it, oldest first."""
    mirrors: int = 4
    """Predictions are averaged over this many mirror images of the data, from 1 to 8."""

    def __post_init__(self) -> None:
        if not 1 <= self.mirrors <= len(MIRRORS):
            raise InputError(f"mirrors must be from 1 to {len(MIRRORS)}, not {self.mirrors}")

    @classmethod
    def pretrained(cls, name: str, **settings: Any) -> Reconstructor:
        """A network that ships with eorml: "noiseless", "ska-aa4" or "ska-aa4-coarse"."""
        shipped = sorted(path.stem for path in WEIGHTS.glob("*.h5"))
        if name not in shipped:
            raise unknown("pretrained network", name, shipped)
        return cls.load(WEIGHTS / f"{name}.h5", **settings)

    @classmethod
    def load(cls, path: str | Path, **settings: Any) -> Reconstructor:
        description, groups = files.load_tensors(path, "reconstructor")
        network = build(description["architecture"], seed=0)
        network.load_state_dict(groups["weights"])
        domain, seen = Domain(**description["domain"]), groups["seeds"]["training"]
        return cls(
            network.eval(),
            description["architecture"],
            domain,
            seen,
            description["training"],
            **settings,
        )

    def save(self, path: str | Path) -> None:
        """Write one HDF5 file of weights, with a JSON description."""
        description = {
            "architecture": self.architecture,
            "domain": self.domain.model_dump(),
            "training": self.training,
        }
        groups = {"weights": self.network.state_dict(), "seeds": {"training": self.training_seeds}}
        files.save_tensors(path, "reconstructor", description, groups)

    def ionised_probability(self, cube: Cube) -> Tensor:
        """The chance that each voxel is wholly ionised, in the cube's shape."""
        return self._predict(cube)[0].sigmoid_()

    def ionised(self, cube: Cube) -> Tensor:
        """True where the chance is above the network's threshold: 0.5, or the paper's 0.9."""
        return self.ionised_probability(cube) > self.network.threshold

    def __call__(self, cube: Cube) -> Cube:
        """The expected clean brightness. The result has neither the truth nor any filter."""
        return self.reconstruct(cube)[0]

    def reconstruct(self, cube: Cube) -> tuple[Cube, Tensor]:
        """The expected clean brightness and `ionised_probability`, for the cost of one."""
        if isinstance(self.network, PaperUNet):
            raise InputError("the paper's network predicts no brightness; use ionised_probability")
        logits, brightness = self._predict(cube)
        return Cube.on(replace(cube.geometry, filters=()), brightness), logits.sigmoid()

    def require_unseen(self, sky_seeds: Any) -> None:
        seeds.require_unseen(sky_seeds, self.training_seeds, "the network's training")

    def describe(self) -> dict[str, Any]:
        weights = b"".join(w.cpu().numpy().tobytes() for w in self.network.state_dict().values())
        return {
            "type": "Reconstructor",
            "weights": hashlib.sha256(weights).hexdigest()[:16],
            "mirrors": self.mirrors,
        }

    @torch.no_grad()
    def _predict(self, cube: Cube) -> Tensor:
        """(logits and brightness, ..., x, y, slices)"""
        self.domain.require(require_cube(cube, "a network's input").geometry)
        self.network.to(cube.brightness_mk.device)
        each = self._cone if cube.geometry.is_light_cone else self._periodic
        members = cube.brightness_mk.reshape(-1, *cube.geometry.shape)
        fields = torch.stack([each(Cube.on(cube.geometry, member)) for member in members], 1)
        return fields.view(-1, *cube.brightness_mk.shape)

    def _periodic(self, cube: Cube) -> Tensor:
        observed, total = Observations.of([cube]), cube.brightness_mk.new_zeros(())
        for axes in MIRRORS[: self.mirrors]:
            flipped = [axis + 1 for axis in axes]
            trust = (
                fourier.mirrored(observed.trust, _mask_axes(axes))
                if _mask_axes(axes)
                else observed.trust
            )
            image = replace(
                observed, brightness_mk=observed.brightness_mk.flip(flipped), trust=trust
            )
            fields = [f for f in vars(self.network(image)).values() if f is not None]
            total = total + torch.cat(fields).flip(flipped)
        return total / self.mirrors

    def _cone(self, cube: Cube) -> Tensor:
        """Overlapping tiles, each faded out at its ends to be periodic, and blended."""
        geometry, sky = cube.geometry, cube.brightness_mk
        slices, length = geometry.shape[2], CORE + 2 * MARGIN
        inwards = torch.minimum(steps := torch.arange(length) + 0.5, steps.flip(0)).to(sky)
        fade = (inwards / (MARGIN / 4)).clamp(max=1)
        # Neighbours cross over within MARGIN / 2 of where their cores meet.
        share = ((inwards - MARGIN) / MARGIN + 0.5).clamp(0, 1)
        total, weights = None, sky.new_zeros(slices)
        for start in range(-MARGIN, slices - MARGIN, CORE):
            unbounded = torch.arange(start, start + length, device=sky.device)
            source = fourier.reflected(unbounded, slices)
            redshifts = tuple(sorted(geometry.redshifts[index] for index in source.tolist()))
            tile = replace(geometry, shape=(*geometry.shape[:2], length), redshifts=redshifts)
            fields = self._periodic(Cube.on(tile, sky[..., source] * fade))
            inside = slice(max(0, -start), min(length, slices - start))
            into = slice(start + inside.start, start + inside.stop)
            total = sky.new_zeros(len(fields), *geometry.shape) if total is None else total
            total[..., into] += fields[..., inside] * share[inside]
            weights[into] += share[inside]
        assert total is not None
        return total.div_(weights)


def _mask_axes(axes: tuple[int, ...]) -> tuple[int, ...]:
    """Mirroring the line of sight is, for a real field, mirroring both sky axes of its modes."""
    return tuple(axis + 1 for axis in (0, 1) if (axis in axes) != (2 in axes))


def build(architecture: dict[str, Any], seed: int) -> BandedUNet | PaperUNet:
    """An untrained network from its `kind` and sizes."""
    sizes = dict(architecture)
    if (kind := sizes.pop("kind", "banded")) not in NETWORKS:
        raise unknown("network", kind, NETWORKS)
    known = inspect.signature(NETWORKS[kind]).parameters
    for name in sizes.keys() - known.keys():
        raise unknown(f"size of the {kind} network", name, known)
    with seeds.seeded(seed):
        return NETWORKS[kind](**sizes)
