"""A Gaussian sky whose likelihood is known, for checking inference against the exact answer."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from eorml import fourier
from eorml.cosmology import planck
from eorml.cube import Cube
from eorml.geometry import Geometry
from eorml.plumbing import seeds
from eorml.plumbing.arrays import as_tensor
from eorml.plumbing.errors import InputError, unknown
from eorml.plumbing.record import Positive, Record
from eorml.prior import Prior, rows_of
from eorml.protocols import Sky


class GaussianSky(Record, Sky):
    """A zero-mean Gaussian field with Δ²(k) = 10^`log10_amplitude` (k / `pivot_k`)^`slope` mK².

    It is called like a `Simulator`. Unnamed parameters keep the values given here.
    """

    cells: int = Field(ge=2, le=2048)
    """Cells along each side of the box."""
    box_mpc: Positive
    """The side of the box."""
    redshift: float = Field(8.0, gt=0, le=200)
    """Where telescopes and the wedge take it to be."""
    log10_amplitude: float = 1.0
    """Of Δ² in mK² at `pivot_k`, unless it is in the prior."""
    slope: float = 1.0
    """Of Δ² with k, unless it is in the prior."""
    pivot_k: Positive = 0.3
    """In 1/Mpc."""

    parameters: ClassVar[tuple[str, ...]] = ("log10_amplitude", "slope")

    def __call__(self, parameters: Mapping[str, Any] | None = None, *, seed: int) -> Cube:
        rows, batched = rows_of(parameters)
        cubes = [self._draw(seeds.check(seed), *self._values(row)) for row in rows]
        return Cube.stack(cubes) if batched else cubes[0]

    def _draw(self, seed: int, log10_amplitude: float, slope: float) -> Cube:
        from powerbox import PowerBox

        box = PowerBox(
            shape=(self.cells,) * 3,
            size=(self.box_mpc,) * 3,
            pk=lambda k: self._power(k, log10_amplitude, slope),
            seed=seed,
            nthreads=1,
        )
        return Cube.on(self.geometry(), as_tensor(box.delta_x(), "the Gaussian sky").float())

    def geometry(self, parameters: Mapping[str, Any] | None = None) -> Geometry:
        """The grid of every sky, without simulating one."""
        cells = self.cells
        redshifts = (self.redshift,) * cells
        return Geometry((cells, cells, cells), self.box_mpc / cells, redshifts, planck())

    @property
    def can_crash(self) -> bool:
        return False

    def peak_bytes(self, parameters: Mapping[str, Any], batch: int, seeds: int = 1) -> float:
        """The skies, and a few complex grids for the one that is being drawn."""
        return (8 * batch + 100) * self.cells**3

    def check(self, prior: Prior) -> None:
        """Refuse a prior on parameters that this sky does not have."""
        self._values(dict.fromkeys(prior.names, 0.0))

    def log_likelihood(self, cube: Cube, parameters: Mapping[str, Any]) -> Tensor:
        """ln p(cube | θ) up to a constant, for parameters given as arrays of any one shape.

        Modes that a wedge has removed are left out. The cube must be free of noise.
        """
        if cube.batch_shape:
            raise InputError("the likelihood takes one cube; pick one from the batch")
        geometry = cube.geometry
        kept = geometry.kept_modes()
        spectrum = torch.fft.rfftn(cube.brightness_mk.double().cpu())[kept]
        measured = spectrum.abs().square() * geometry.volume_mpc3 / geometry.voxels**2
        weight = fourier.multiplicity(geometry.shape[2]).expand(kept.shape)[kept] / 2
        k, shell = fourier.magnitude(geometry)[kept].unique(return_inverse=True)
        values = (as_tensor(v, "parameters").double()[..., None] for v in self._values(parameters))
        power = self._power(k, *values)
        terms = shell.bincount(weight * measured) / power + shell.bincount(weight) * power.log()
        return -terms.sum(-1)

    def _values(self, parameters: Mapping[str, Any]) -> list[Any]:
        if strangers := parameters.keys() - set(self.parameters):
            raise unknown("parameter", min(strangers), self.parameters)
        return [parameters.get(name, getattr(self, name)) for name in self.parameters]

    def _power(self, k: Any, log10_amplitude: Any, slope: Any) -> Any:
        return 10**log10_amplitude * (k / self.pivot_k) ** slope * 2 * torch.pi**2 / k**3
