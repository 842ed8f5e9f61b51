"""The likelihood of classical inference: Gaussian in the summary, with one fixed covariance."""

import torch
from torch import Tensor, nn

from eorml.inference.likelihoods import LOG_TWO_PI, Quadratic, Terms
from eorml.inference.settings import Training
from eorml.plumbing.errors import InputError
from eorml.training.encoder import perceptron
from eorml.training.scaling import Scaling


class Classical(Quadratic):
    """Emulates the mean summary at each θ. It takes scaled x, but is Gaussian in x's own units."""

    centre: Tensor
    width: Tensor
    origin: Tensor
    whitener: Tensor
    offset: Tensor

    def __init__(self, scaling: Scaling, used: Tensor, parameters: int, width: int) -> None:
        entries = int(used.sum())
        super().__init__(2 * entries)
        self.emulator = nn.Sequential(
            perceptron(parameters, width, width, width), nn.Linear(width, entries)
        )
        for name in ("centre", "width"):
            self.register_buffer(name, getattr(scaling, name)[used].clone())
        self.register_buffer("origin", torch.zeros(entries))
        self.register_buffer("whitener", torch.eye(entries))
        self.register_buffer("offset", torch.zeros(1, 1))
        # Far from the fiducial, residuals reach thousands of σ, whose squares float32 would round.
        self.double()

    def fix_covariance(
        self, fiducial: Tensor, scaling: Scaling, used: Tensor, settings: Training
    ) -> None:
        """From summaries at one θ, with the correction of Hartlap et al. (2007) to its inverse."""
        softness = scaling.softness[used]
        x = fiducial.double()[:, used] / softness
        count, entries = x.shape
        inverted, full = settings.require_fiducial(count, entries), settings.covariance == "full"
        spread = x.std(0)
        correlation = x.T.corrcoef().view(entries, entries) if full else torch.eye(entries).double()
        if not spread.all() or torch.linalg.eigvalsh(correlation)[0] < 1e-10:
            raise InputError(
                "the fiducial covariance is singular: some entries are constant there, or repeat "
                "others; drop them, or move the fiducial"
            )
        whitener = torch.linalg.cholesky(correlation).inverse() / spread
        whitener *= ((count - inverted - 2) / (count - 1)) ** 0.5
        self.origin.copy_(x.mean(0))
        self.whitener.copy_(whitener)
        self.offset.fill_((whitener.diagonal() / softness).log().sum() - entries * LOG_TWO_PI / 2)

    def prepare(self, x: Tensor) -> Tensor:
        return (self._squeezed(x).sinh() - self.origin) @ self.whitener.T

    def terms(self, points: Tensor) -> Terms:
        mean = self.prepare(self.emulator(points))[:, None]
        return Terms(self.offset.expand(len(points), 1), mean, mean.new_ones(()))

    def loss(self, x: Tensor, condition: Tensor) -> Tensor:
        """A deviance that is least at the mean of x in its own units, and counts relative errors.

        A squared error in the scaled entries would find nearer their median. One in x itself
        would neglect the θ at which x is small.
        """
        true = self._squeezed(x).sinh()
        guess = self._squeezed(self.emulator(condition.double())).sinh()
        angle = torch.atan2(guess - true, 1 + guess * true)
        deviance = (guess.square().log1p() - true.square().log1p()) / 2 - true * angle
        return (deviance / self.width**2).sum(-1)

    def _squeezed(self, x: Tensor) -> Tensor:
        return x * self.width + self.centre
