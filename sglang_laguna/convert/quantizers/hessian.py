"""What a quantizer needs to know of an expert's tokens: which errors cost much."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from sglang_laguna.convert.devices import fast_type
from sglang_laguna.convert.sources.expert import DenseExpert, Side
from sglang_laguna.formats.activation import Activation

_ROWS_AT_ONCE = 4096
_COLUMNS_AT_ONCE = 256
# Each product is rounded to its type, so few tokens go into one: the error stays under the damping.
_ROWS_A_PRODUCT = 2048
# The search pushes its error into directions that the tokens did not show. With few tokens for each
# channel those are an accident of the sample, and new text fares worse than with no Hessian at all.
# So damping grows with channels over tokens, and faster for the heavy-tailed activations.
_DAMPING = {Side.FRONT: 1.0, Side.DOWN: 4.0}
# For the inputs and the outputs under `--bpw`, where tokens are counted by their weights.
_FISHER_DAMPING = {Side.FRONT: (1.0, 0.5), Side.DOWN: (2.5, 3.0)}
_LINEAR_DAMPING = 1.0
_LEAST_DAMPING = 0.01
# With gradients a few tokens would be nearly the whole sum, so none counts more than this quantile.
_HEAVIEST = 0.95
# But tokens this many times above it are no accident: a text's first carries massive activations,
# and an error there spoils all that follow. They count by the root of their excess.
_OUTLYING = 3.0


class Hessians(NamedTuple):
    """Damped second moments of a matrix's inputs, and of the gradients at its outputs."""

    inputs: torch.Tensor
    outputs: torch.Tensor | None = None


@dataclass(frozen=True)
class RoutedTokens:
    """The calibration tokens of one expert, on any device."""

    x: torch.Tensor  # [tokens, hidden]
    weights: torch.Tensor  # [tokens]: what an error in the expert's output is multiplied by
    gradients: torch.Tensor | None = None  # [tokens, hidden], at the layer's output

    def chunks(self, device: torch.device) -> Iterator[RoutedTokens]:
        """Of nearly equal sizes, since each has its own quantiles."""
        count = math.ceil(len(self.x) / _ROWS_AT_ONCE)
        given = (t for t in (self.x, self.weights, self.gradients) if t is not None)
        for parts in zip(*(t.tensor_split(count) if count else () for t in given), strict=True):
            yield RoutedTokens(*(part.to(device) for part in parts))


def plain_hessians(weight: torch.Tensor) -> Hessians:
    """They favour no direction, for an expert with too few tokens."""
    return Hessians(torch.eye(weight.shape[1], device=weight.device))


def routed_hessians(
    expert: DenseExpert, activation: Activation, tokens: RoutedTokens, side: Side
) -> Hessians:
    """For the error of the layer's output, which a token's reaches times its router weight."""
    moments = _Moments()
    for chunk in tokens.chunks(expert.up.device):
        seen = chunk.x if side == Side.FRONT else activation(*expert.project(chunk.x))
        moments.add(seen.float() * chunk.weights[:, None])
    hessian = moments.normalised()
    hessian.diagonal().add_(max(_DAMPING[side] * len(hessian) / len(tokens.x), _LEAST_DAMPING))
    return Hessians(hessian)


def gradient_hessian(gradients: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Of a whole layer. An expert's own tokens are too few to tell its gradients from these."""
    moments = _Moments(fast_type(device))
    for some in gradients.tensor_split(math.ceil(len(gradients) / _ROWS_AT_ONCE)):
        rows = some.to(device)
        moments.add_tempered(rows, row_norms(rows).sqrt())
    return moments.shrunk(_FISHER_DAMPING[Side.DOWN][1])


def fisher_hessians(
    expert: DenseExpert,
    activation: Activation,
    tokens: RoutedTokens,
    side: Side,
    of_gradients: torch.Tensor,
) -> Hessians:
    """For the model's KL, whose Hessian for one matrix is nearly the Kronecker product of these.

    The tokens' weights include their gradients' norms, and `of_gradients` is the layer's
    `gradient_hessian`. A token matters on one side as far as the other side is large; the roots
    are a hedge against noise.
    """
    device, damping = expert.up.device, _FISHER_DAMPING[side]
    fast = expert.to(fast_type(device))
    inputs, slopes = _Moments(fast_type(device)), _Moments(fast_type(device))
    count = len(expert.front)
    reach = expert.down.norm(dim=0).repeat(count)
    for chunk in tokens.chunks(device):
        activated, pull_back = torch.func.vjp(activation, *fast.project(chunk.x))[:2]
        if side == Side.DOWN:
            inputs.add_tempered(activated, row_norms(activated) * chunk.weights.sqrt())
            continue
        rows = torch.cat(pull_back(torch.ones_like(activated)), 1)
        sizes = row_norms(rows * reach.to(rows))
        inputs.add_tempered(chunk.x, row_norms(chunk.x) * (sizes * chunk.weights).sqrt())
        slopes.add_tempered(rows, row_norms(rows) * chunk.weights.sqrt())
    if side == Side.DOWN:
        return Hessians(inputs.shrunk(damping[0]), of_gradients)
    # A gradient at gate or up is one at the activation times a slope. The product of their two
    # moments is far less noisy than the moment of the product.
    at_activation = expert.down.mT @ of_gradients @ expert.down
    outputs = slopes.shrunk(damping[1]) * at_activation.repeat(count, count)
    return Hessians(inputs.shrunk(damping[0]), outputs / _unit(outputs))


class InputHessian:
    """Of a linear layer, which every token passes through."""

    def __init__(self, device: torch.device) -> None:
        self._moments = _Moments(fast_type(device))

    def add(self, x: torch.Tensor) -> None:
        rows = x.flatten(0, -2)
        self._moments.add_tempered(rows, row_norms(rows))

    def result(self) -> torch.Tensor:
        return self._moments.shrunk(_LINEAR_DAMPING)


def softened(sizes: torch.Tensor) -> torch.Tensor:
    """What is left of each token's error, since `fisher_hessians` steers it away from outliers."""
    return sizes.minimum((sizes * _OUTLYING * sizes.quantile(_HEAVIEST)).sqrt())


def row_norms(rows: torch.Tensor) -> torch.Tensor:
    return torch.linalg.vector_norm(rows, dim=1, dtype=torch.float32)


class _Moments:
    """A sum of outer products, of which only the upper blocks are computed."""

    def __init__(self, product_type: torch.dtype = torch.float32) -> None:
        self._product_type = product_type
        self._upper = torch.empty(0)
        self._masses: list[torch.Tensor] = []
        self._outliers: list[torch.Tensor] = []  # rows that have no say in the damping

    def add(self, rows: torch.Tensor) -> None:
        size = rows.shape[1]
        if not self._masses:
            self._upper = rows.new_zeros(size, size, dtype=torch.float32)
        step = size if rows.is_cuda else _COLUMNS_AT_ONCE
        for some in rows.to(self._product_type).split(_ROWS_A_PRODUCT):
            for start in range(0, size, step):
                product = some[:, start : start + step].mT @ some[:, start:]
                self._upper[start : start + step, start:] += product
        self._masses.append(row_norms(rows).double().square())

    def add_tempered(self, rows: torch.Tensor, wanted: torch.Tensor) -> None:
        """Scale each row to the norm that is wanted, but for the heaviest."""
        sizes, cap = row_norms(rows), wanted.quantile(_HEAVIEST)
        self.add(rows * (wanted.clamp(max=cap) / sizes).nan_to_num(0)[:, None].to(rows))
        (far,) = torch.nonzero(wanted > _OUTLYING * cap, as_tuple=True)
        self._outliers.append(rows[far] * ((wanted * cap).sqrt() / sizes)[far, None])

    def normalised(self) -> torch.Tensor:
        """With a mean diagonal of one, unless it is zero."""
        hessian = self._upper.triu() + self._upper.triu(1).mT
        return hessian.div_(_unit(self._upper))

    def shrunk(self, strength: float) -> torch.Tensor:
        """Damped by how many tokens it really rests on, towards both its diagonal and its mean."""
        hessian, masses = self.normalised(), torch.cat(self._masses)
        effective = (masses.sum().square() / masses.square().sum()).nan_to_num(1)
        damping = (strength * len(hessian) / effective).clamp(min=_LEAST_DAMPING).float()
        hessian.diagonal().add_(damping * (1 + hessian.diagonal()) / 2)
        outliers = torch.cat(self._outliers) / _unit(self._upper).sqrt()
        return hessian.addmm_(outliers.mT, outliers)


def _unit(hessian: torch.Tensor) -> torch.Tensor:
    mean = hessian.diagonal().mean()
    return torch.where(mean == 0, 1, mean)
