"""Recovering ionised regions, and the brightness, from filtered and noisy data."""

from __future__ import annotations

import hashlib
import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from eorml.cube import Cube, require_cube
from eorml.fourier import SPACE
from eorml.geometry import Geometry
from eorml.observables import Observable
from eorml.plumbing import files, seeds
from eorml.plumbing.errors import InputError, unknown
from eorml.plumbing.identity import describe
from eorml.protocols import Step
from eorml.reconstruction import modes, sampling
from eorml.reconstruction.banded_unet import BandedUNet
from eorml.reconstruction.domain import Domain
from eorml.reconstruction.measuring import Knowledge, NoisePower, measure
from eorml.reconstruction.modes import NoisyModes
from eorml.reconstruction.paper_unet import PaperUNet
from eorml.reconstruction.tiles import blended, mirror_images, mirrored_mask, tiles, tiles_at
from eorml.reconstruction.unrolled import Unrolled

WEIGHTS = Path(__file__).with_name("weights")
RETIRED = {"ska-aa4": "general", "ska-aa4-coarse": "small"}
NETWORKS = {"unrolled": Unrolled, "paper": PaperUNet, "banded": BandedUNet}
MOST_MIRRORS = 8
MOST_VOXELS = 512**3  # In a box, or in a tile of a light cone.
MOST_SAMPLED_VOXELS = 2**32
BRIGHTEST = 40.0  # Times the typical amplitude, and far beyond the deepest absorption.
SOLVER = sampling.Solver()
VOXELS_AT_ONCE = {"cpu": 2**20, "cuda": 2**25}


@dataclass(frozen=True, eq=False)
class Reconstructor(Step):
    """A trained network. As a step, it turns a filtered cube into its estimate of the clean one.

    Data unlike those it was trained for are refused. `train_reconstructor` makes a new one.
    """

    network: Unrolled | PaperUNet | BandedUNet = field(repr=False)
    architecture: dict[str, Any]
    domain: Domain
    training_seeds: Tensor = field(repr=False)
    training: list[dict[str, Any]] = field(repr=False)
    """The settings and history of each run that trained it, oldest first."""
    mirrors: int | None = None
    """Maps are averaged over this many mirror images of the data, from 1 to 8. By default it is 1,
    or 4 for the paper's network and for those of eorml 0.1."""
    known: Knowledge = field(default_factory=Knowledge, repr=False)

    def __post_init__(self) -> None:
        if self.mirrors is None:
            object.__setattr__(self, "mirrors", 1 if isinstance(self.network, Unrolled) else 4)
        if self.mirrors not in range(1, MOST_MIRRORS + 1):
            raise InputError(f"mirrors must be from 1 to {MOST_MIRRORS}, not {self.mirrors}")

    @classmethod
    def pretrained(cls, name: str = "general", *, mirrors: int | None = None) -> Reconstructor:
        """A network that ships with eorml: "general", "small" for campaigns, or "noiseless"."""
        name, shipped = RETIRED.get(name, name), sorted(one.stem for one in WEIGHTS.glob("*.h5"))
        if name not in shipped:
            raise unknown("pretrained network", name, shipped)
        return cls.load(WEIGHTS / f"{name}.h5", mirrors=mirrors)

    @classmethod
    def load(cls, path: str | Path, *, mirrors: int | None = None) -> Reconstructor:
        stored, groups = files.load_tensors(path, "reconstructor")
        network = build(stored["architecture"], seed=0)
        network.load_state_dict(groups["weights"])
        domain, seen = Domain(**stored["domain"]), groups["seeds"]["training"]
        return cls(
            network.eval(), stored["architecture"], domain, seen, stored["training"], mirrors
        )

    def save(self, path: str | Path) -> None:
        """Write one HDF5 file of weights, with a JSON description."""
        description = {
            "architecture": self.architecture,
            "domain": self.domain.model_dump(),
            "training": self.training,
        }
        weights = {
            name: value.half() if torch.equal(value.half().float(), value) else value
            for name, value in self.network.state_dict().items()
        }
        groups = {"weights": weights, "seeds": {"training": self.training_seeds}}
        files.save_tensors(path, "reconstructor", description, groups)

    def given(
        self,
        *,
        noise_power: NoisePower | None = None,
        flagged: Iterable[int] = (),
        neutral_history: Mapping[float, ArrayLike | Tensor] | None = None,
    ) -> Reconstructor:
        """The same network, told what a cube's filters do not record.

        Args:
            noise_power: P_N in mK² Mpc³, on top of any telescope's, and infinite where nothing is
                measured. One number; an array of (x, y, 1) uv cells in FFT order, or of a box's
                `rfftn` modes; or a function of k⊥, k∥ (tensors in 1/Mpc) and the redshift.
            flagged: the indices of slices whose values are to be ignored.
            neutral_history: from each of some redshifts to a posterior's samples of the mean
                neutral fraction there, or to one value.
        """
        indices = torch.as_tensor(list(flagged))
        if len(indices) and (indices.is_floating_point() or indices.dtype == torch.bool):
            raise InputError("flagged lists the indices of slices; for a mask, use np.flatnonzero")
        known = Knowledge(noise_power, tuple(indices.tolist()), neutral_history)
        if not isinstance(self.network, Unrolled):
            raise InputError("this kind of network can be told nothing more; use 'general'")
        if not self.domain.any_instrument and (noise_power is not None or known.flagged):
            raise InputError("this network was trained for one instrument only; use 'general'")
        return replace(self, known=known)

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
        """The expected clean brightness and `ionised_probability`, for the cost of one.

        The cube's `observables` state the skill to expect from these data: `expected_iou`, the mean
        IoU of the map cut at 0.5, and `chance_iou`, that of knowing only the ionised share.
        """
        if isinstance(self.network, PaperUNet):
            raise InputError("the paper's network predicts no brightness; use ionised_probability")
        logits, brightness = self._predict(cube)
        probability = logits.sigmoid()
        skill = {name: Observable(value) for name, value in _skill(probability).items()}
        return Cube.on(cube.geometry.unfiltered(), brightness, observables=skill), probability

    @torch.no_grad()
    def sample(self, cube: Cube, n: int, seed: int) -> Cube:
        """A batch of `n` clean skies from the posterior, with exactly 0 mK in ionised voxels."""
        if not isinstance(self.network, Unrolled) or not self.domain.samples:
            raise InputError("this network was not trained to draw samples; use 'general'")
        members, geometry = self._accepted(cube), cube.geometry
        most = max(1, MOST_SAMPLED_VOXELS // members.numel())
        if not isinstance(n, int) or not 1 <= n <= most:
            raise InputError(f"n must be from 1 to {most} for data of this size, not {n!r}")
        skies = members.new_empty(n, *members.shape)
        for index, member in enumerate(members):
            data = self._measured(member[None], geometry)
            each = [seeds.derive(seed, row * len(members) + index, "sample") for row in range(n)]
            for part in _parts(n, geometry, members.device):
                skies[part, index] = sampling.draw(self.network, data, geometry, each[part], SOLVER)
        return Cube.on(geometry.unfiltered(), skies.view(n, *cube.brightness_mk.shape))

    def require_unseen(self, sky_seeds: Any) -> None:
        seeds.require_unseen(sky_seeds, self.training_seeds, "the network's training")

    def describe(self) -> dict[str, Any]:
        told = {
            name: one for name, one in describe(vars(self.known)).items() if one not in (None, [])
        }
        return {"type": "Reconstructor", "weights": self._digest, "mirrors": self.mirrors, **told}

    @cached_property
    def _digest(self) -> str:
        weights = b"".join(w.cpu().numpy().tobytes() for w in self.network.state_dict().values())
        return hashlib.sha256(weights).hexdigest()[:16]

    def _accepted(self, cube: Cube) -> Tensor:
        """The brightness as a batch with one axis, once the network is on its device."""
        geometry = require_cube(cube, "a network's input").geometry
        if not geometry.filters and self.known.noise_power is None:
            raise InputError(
                "these data record no telescope or wedge; apply one, or declare yours with "
                "Cube(..., filters=(Wedge(angle_deg=75),))"
            )
        self.domain.require(geometry)
        if tiles(geometry)[0].geometry.voxels > MOST_VOXELS:
            raise InputError(
                f"these data have {geometry.shape} cells, and the network takes at most 512³ at "
                "once; cut out a smaller field"
            )
        self.network.to(cube.brightness_mk.device)
        return cube.brightness_mk.reshape(-1, *geometry.shape).float()

    def _measured(self, members: Tensor, geometry: Geometry) -> list[NoisyModes]:
        data = measure(members, geometry, self.known)
        brightest = float(torch.stack([modes.amplitude_of(one).max() for one in data]).max())
        if not brightest <= BRIGHTEST:
            raise InputError(
                f"these data are {brightest:.3g} times as bright as a typical 21-cm sky, beyond "
                "their stated noise; check the unit, and declare all noise and remove foregrounds"
            )
        return data

    @torch.no_grad()
    def _predict(self, cube: Cube) -> Tensor:
        """(logits and brightness, ..., x, y, slices)"""
        members, geometry = self._accepted(cube), cube.geometry
        each = self._from_modes if isinstance(self.network, Unrolled) else self._from_voxels
        parts = _parts(len(members), geometry, members.device)
        fields = torch.cat([each(members[part], geometry) for part in parts], 1)
        return fields.view(-1, *cube.brightness_mk.shape)

    def _from_modes(self, members: Tensor, geometry: Geometry) -> Tensor:
        images = mirror_images(geometry, self.mirrors or 1, keep_time=True)

        def in_tile(data: NoisyModes) -> Tensor:
            total = torch.stack(self.network(data))
            for axes in images[1:]:
                flipped = modes.transform(modes.field_of(data.modes, data.shape).flip(axes))
                image = data._replace(modes=flipped, precision=mirrored_mask(data.precision, axes))
                total += torch.stack(self.network(image)).flip(axes)
            total[1] *= modes.SCALE_MK
            return total.div_(len(images))

        fields = map(in_tile, self._measured(members, geometry))
        return blended(tiles(geometry), fields, geometry.shape[2])

    def _from_voxels(self, members: Tensor, geometry: Geometry) -> Tensor:
        """For networks that are told no precisions, in tiles of 128 slices that overlap by half."""
        network, slices = self.network, geometry.shape[2]
        assert not isinstance(network, Unrolled)
        parts = tiles_at(geometry, range(-32, slices - 32, 64), 128, 32)
        images = mirror_images(geometry, self.mirrors or 1, keep_time=False)
        position = torch.arange(128).to(members) + 0.5
        fade = (position.minimum(128 - position) / 8).clamp(max=1) if geometry.is_light_cone else 1

        def in_tile(sky: Tensor, grid: Geometry) -> Tensor:
            each = [network.fields(sky.flip(axes), grid, axes).flip(axes) for axes in images]
            return torch.stack(each).mean(0)

        fields = (in_tile(tile.cut(members) * fade, tile.geometry) for tile in parts)
        return blended(parts, fields, slices)


def _parts(count: int, geometry: Geometry, device: torch.device) -> list[slice]:
    """Runs of a batch that go through the network together."""
    step = max(1, VOXELS_AT_ONCE.get(device.type, 2**20) // geometry.voxels)
    return [slice(start, start + step) for start in range(0, count, step)]


def _skill(probability: Tensor) -> dict[str, Tensor]:
    """Calibrated probabilities give the expected counts of right and wrong voxels."""

    def mean_iou(found: Tensor, said: Tensor) -> Tensor:
        wrong = share + said - 2 * found
        neither = 1 - found - wrong
        return ((found / (found + wrong)).nan_to_num(1) + (neither / (1 - found)).nan_to_num(1)) / 2

    share, called = probability.mean(SPACE), (probability > 0.5).float()
    # With no map, it is best to call voxels ionised at random, or to call them all alike.
    blind = [mean_iou(share * said, said) for said in (share, share.round())]
    return {
        "expected_iou": mean_iou((probability * called).mean(SPACE), called.mean(SPACE)),
        "chance_iou": torch.maximum(*blind),
    }


def build(architecture: Mapping[str, Any], seed: int) -> Unrolled | PaperUNet | BandedUNet:
    """An untrained network from its `kind` and sizes."""
    sizes = dict(architecture)
    if (kind := sizes.pop("kind", "unrolled")) not in NETWORKS:
        raise unknown("network", kind, NETWORKS)
    known = inspect.signature(NETWORKS[kind]).parameters
    for name, size in sizes.items():
        if name not in known:
            raise unknown(f"size of the {kind} network", name, known)
        most = 512 if name == "width" else 16
        if not isinstance(size, int) or not 1 <= size <= most:
            raise InputError(f"the network's {name} must be from 1 to {most}, not {size!r}")
    with seeds.seeded(seed):
        return NETWORKS[kind](**sizes)
