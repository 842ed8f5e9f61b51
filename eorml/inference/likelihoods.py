"""Networks that give ln p(x | θ), or that up to a function of x, for scaled x and θ."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from eorml.plumbing.arrays import slabs
from eorml.training.encoder import perceptron

LOG_TWO_PI = math.log(2 * math.pi)
BANK_NUMBERS = 2**25


class Likelihood(nn.Module):
    """What training and sampling ask of an estimator."""

    rows_at_once = 4096
    bank_size = 2048
    """How many prior draws it is worth scoring against each of many observations."""

    def prepare(self, x: Tensor) -> Tensor:
        """The work on each observation that does not depend on θ."""
        return x

    def forward(self, prepared: Tensor, points: Tensor) -> Tensor:
        """The log likelihood of each row."""
        raise NotImplementedError

    def loss(self, x: Tensor, condition: Tensor) -> Tensor:
        return -self(self.prepare(x), condition)

    def paired(self, prepared: Tensor, which: Tensor, points: Tensor) -> Tensor:
        """Of observation `which[i]` at `points[i]`, on the CPU, however many there are."""
        result = torch.empty(len(points), dtype=torch.float64)
        for part in slabs(len(points), 2**17 // self.rows_at_once, prepared.device):
            result[part] = self(prepared[which[part]], points[part].to(prepared))
        return result.nan_to_num_(-math.inf, -math.inf, -math.inf)


class FlowLikelihood(Likelihood):
    def __init__(self, flow: Any) -> None:
        super().__init__()
        self.flow = flow

    def forward(self, prepared: Tensor, points: Tensor) -> Tensor:
        return self.flow.log_prob(prepared[None], points)[0]


class Terms(NamedTuple):
    """ln L = ln Σ_k exp(offset − ½ |mixing (gain (x − mean))|²), for each row and component k."""

    offset: Tensor
    mean: Tensor
    gain: Tensor
    mixing: Tensor | None = None


class Quadratic(Likelihood):
    """A likelihood whose terms depend on θ alone, so that a bank is scored by matrix products."""

    def __init__(self, features: int) -> None:
        """`features` is the number of coefficients that each θ of a bank needs."""
        super().__init__()
        self.bank_size = min(2**15, max(512, BANK_NUMBERS // features))

    def terms(self, points: Tensor) -> Terms:
        raise NotImplementedError

    def forward(self, prepared: Tensor, points: Tensor) -> Tensor:
        offset, mean, gain, mixing = self.terms(points)
        residual = (prepared[:, None] - mean) * gain
        if mixing is not None:
            residual = (mixing * residual[..., None, :]).sum(-1)
        return (offset - residual.square().sum(-1) / 2).logsumexp(-1)

    def table(self, bank: Tensor) -> Callable[[Tensor], Tensor]:
        """A function from prepared observations to (observations, bank) log likelihoods."""
        pieces = [self._coefficients(points) for points in bank.split(1024)]
        coefficients = torch.cat(pieces).permute(1, 2, 0).contiguous()
        full = self.terms(bank[:1]).mixing is not None

        def score(x: Tensor) -> Tensor:
            rows, columns = torch.triu_indices(x.shape[1], x.shape[1], device=x.device)
            squares = x[:, rows] * x[:, columns] if full else x.square()
            each = torch.cat([squares, x, torch.ones_like(x[:, :1])], 1) @ coefficients
            total = each[0] if len(each) == 1 else each.logsumexp(0)
            return total.nan_to_num_(-math.inf, -math.inf, -math.inf).cpu()

        return score

    def _coefficients(self, points: Tensor) -> Tensor:
        """Of the products of x's entries, of its entries, and of 1."""
        offset, mean, gain, mixing = self.terms(points)
        if mixing is None:
            square = gain.square().expand_as(mean) / -2
            linear = gain.square() * mean
        else:
            factor = mixing * gain[..., None, :]
            precision = factor.mT @ factor
            rows, columns = torch.triu_indices(*precision.shape[-2:], device=points.device)
            square = precision[..., rows, columns] * torch.where(rows == columns, -0.5, -1)
            linear = (precision * mean[..., None, :]).sum(-1)
        return torch.cat([square, linear, (offset - (linear * mean).sum(-1) / 2)[..., None]], -1)


class GaussianMixture(Quadratic):
    """Gaussians whose weights, means and covariances all depend on θ."""

    above: Tensor
    identity: Tensor

    def __init__(
        self, entries: int, parameters: int, width: int, components: int, full: bool
    ) -> None:
        features = components * (entries * (entries + 3) // 2 if full else 2 * entries)
        super().__init__(features)
        self.shape = (components, entries)
        self.body = perceptron(parameters, width, width, width)
        self.head = nn.Linear(width, components * (1 + 2 * entries))
        self.correlations = nn.Linear(width, components * entries**2) if full else None
        if self.correlations:
            self.rows_at_once = min(4096, 2**19 // features + 1)
            nn.init.zeros_(self.correlations.weight)
            nn.init.zeros_(self.correlations.bias)
            identity = torch.eye(entries).repeat(components, 1, 1)
            # Small steps, or thousands of correlations would overfit before the mean is learned.
            above = 0.2 * torch.ones_like(identity).triu(1)
            self.register_buffer("identity", identity.flatten(), persistent=False)
            self.register_buffer("above", above.flatten(), persistent=False)

    def terms(self, points: Tensor) -> Terms:
        hidden, (components, entries) = self.body(points), self.shape
        outputs = self.head(hidden).unflatten(-1, (components, -1))
        logits, mean, log_gain = outputs.split([1, entries, entries], -1)
        log_gain = log_gain.clamp(-12, 12)
        offset = logits[..., 0].log_softmax(-1) + log_gain.sum(-1) - entries * LOG_TWO_PI / 2
        if self.correlations is None:
            return Terms(offset, mean, log_gain.exp())
        weight = self.correlations.weight * self.above[:, None]
        mixing = functional.linear(
            hidden, weight, self.correlations.bias * self.above + self.identity
        )
        return Terms(offset, mean, log_gain.exp(), mixing.view(-1, *self.shape, entries))

    def sample(self, points: Tensor) -> Tensor:
        """One x for each row."""
        offset, mean, gain, mixing = self.terms(points)
        rows = torch.arange(len(points))
        picked = (offset - gain.log().sum(-1)).softmax(-1).multinomial(1)[:, 0]
        noise = torch.randn_like(mean[:, 0])
        if mixing is not None:
            mixing = mixing[rows, picked]
            noise = torch.linalg.solve_triangular(mixing, noise[..., None], upper=True)[..., 0]
        return mean[rows, picked] + noise / gain[rows, picked]


class Ratio(Quadratic):
    """ln p(θ | x) / p(θ) up to a function of x, as a distance between embeddings of θ and x.

    In this form every θ of a batch contrasts with every x at no cost, in the loss of
    Durkan et al. (2020).
    """

    def __init__(self, parameters: int, width: int, embedding: nn.Module) -> None:
        size = max(width // 2, 2 * parameters)
        super().__init__(2 * size)
        self.of_x = nn.Sequential(embedding, nn.Linear(width, size))
        self.of_theta = nn.Sequential(
            perceptron(parameters, width, width, width), nn.Linear(width, size + 1)
        )

    def prepare(self, x: Tensor) -> Tensor:
        return self.of_x(x)

    def terms(self, points: Tensor) -> Terms:
        outputs = self.of_theta(points)
        return Terms(outputs[:, :1], outputs[:, None, 1:], outputs.new_ones(()))

    def loss(self, x: Tensor, condition: Tensor) -> Tensor:
        offset, mean = (term[:, 0] for term in self.terms(condition)[:2])
        logits = self.prepare(x) @ mean.T + offset - mean.square().sum(-1) / 2
        return -logits.log_softmax(-1).diagonal() - math.log(len(x))
