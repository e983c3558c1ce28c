"""What a quantizer needs to know of an expert's tokens: which errors cost much."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from sglang_laguna.convert.devices import fast_type
from sglang_laguna.convert.sources.expert import Activation, DenseExpert, Side

_ROWS_AT_ONCE = 16384
_COLUMNS_AT_ONCE = 256
# Each product is rounded to its type, so few tokens go into one: the error stays under the damping.
_ROWS_A_PRODUCT = 2048
# The search pushes its error into directions that the tokens did not show. With few tokens for each
# channel those are an accident of the sample, and new text fares worse than with no Hessian at all.
# So damping grows with channels over tokens, and faster for the heavy-tailed activations.
_DAMPING = {Side.FRONT: 1.0, Side.DOWN: 4.0}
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
    weights: torch.Tensor  # [tokens], the router's
    gradients: torch.Tensor | None = None  # [tokens, hidden], at the layer's output

    def chunks(self, device: torch.device) -> Iterator[RoutedTokens]:
        for start in range(0, len(self.x), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            gradients = None if self.gradients is None else self.gradients[rows].to(device)
            yield RoutedTokens(self.x[rows].to(device), self.weights[rows].to(device), gradients)


def plain_hessians(weight: torch.Tensor) -> Hessians:
    """They favour no direction, for an expert with too few tokens."""
    return Hessians(torch.eye(weight.shape[1], device=weight.device))


def routed_hessians(
    expert: DenseExpert, activation: Activation, tokens: RoutedTokens, side: Side
) -> Hessians:
    """For the error of the layer's output, which a token's reaches times its router weight."""
    moments = _Moments()
    for chunk in tokens.chunks(expert.gate.device):
        seen = chunk.x if side == Side.FRONT else activation(*expert.project(chunk.x))
        moments.add(seen.float() * chunk.weights[:, None])
    hessian = moments.normalised()
    hessian.diagonal().add_(max(_DAMPING[side] * len(hessian) / len(tokens.x), _LEAST_DAMPING))
    return Hessians(hessian)


def fisher_hessians(
    expert: DenseExpert, activation: Activation, tokens: RoutedTokens, side: Side
) -> Hessians:
    """For the model's KL, whose Hessian for one matrix is nearly the Kronecker product of these."""
    both = [_Moments(fast_type(expert.gate.device)) for _ in range(2)]
    for signals in matrix_signals(expert, activation, tokens, [side]):
        pair = signals[side]
        sizes = [rows.norm(dim=1) for rows in pair]
        for moments, rows, size, other in zip(both, pair, sizes, sizes[::-1], strict=True):
            # A token matters as far as the other side is large. The root is a hedge against noise.
            wanted = size * other.sqrt()
            cap = wanted.quantile(_HEAVIEST)
            moments.add(rows * (wanted.clamp(max=cap) / size).nan_to_num(0)[:, None])
            far = wanted > _OUTLYING * cap
            moments.outliers.append(rows[far] * ((wanted * cap).sqrt() / size)[far, None])
    return Hessians(*(moments.shrunk() for moments in both))


def softened(sizes: torch.Tensor) -> torch.Tensor:
    """What is left of each token's error, since `fisher_hessians` steers it away from outliers."""
    return sizes.minimum((sizes * _OUTLYING * sizes.quantile(_HEAVIEST)).sqrt())


def matrix_signals(
    expert: DenseExpert, activation: Activation, tokens: RoutedTokens, sides: list[Side]
) -> Iterator[dict[Side, tuple[torch.Tensor, torch.Tensor]]]:
    """For some tokens at a time: each matrix's inputs, and the gradients at its outputs."""
    device = expert.gate.device
    expert = DenseExpert(*(matrix.to(fast_type(device)) for matrix in expert))
    for chunk in tokens.chunks(device):
        assert chunk.gradients is not None
        gradients = chunk.gradients * chunk.weights[:, None]
        activated, pull_back = torch.func.vjp(activation, *expert.project(chunk.x))[:2]
        signals = {}
        if Side.FRONT in sides:
            for_front = torch.cat(pull_back(gradients.to(expert.down) @ expert.down), 1)
            signals[Side.FRONT] = chunk.x.float(), for_front.float()
        if Side.DOWN in sides:
            signals[Side.DOWN] = activated.float(), gradients
        yield signals


class _Moments:
    """A sum of outer products, of which only the upper blocks are computed."""

    def __init__(self, product_type: torch.dtype = torch.float32) -> None:
        self._product_type = product_type
        self._upper = torch.empty(0)
        self._masses: list[torch.Tensor] = []
        self.outliers: list[torch.Tensor] = []  # rows that have no say in the damping

    def add(self, rows: torch.Tensor) -> None:
        size = rows.shape[1]
        if not self._masses:
            self._upper = rows.new_zeros(size, size)
        step = size if rows.is_cuda else _COLUMNS_AT_ONCE
        for some in rows.to(self._product_type).split(_ROWS_A_PRODUCT):
            for start in range(0, size, step):
                product = some[:, start : start + step].mT @ some[:, start:]
                self._upper[start : start + step, start:] += product
        self._masses.append(rows.norm(dim=1).double().square())

    def normalised(self) -> torch.Tensor:
        """With a mean diagonal of one, unless it is zero."""
        hessian = self._upper.triu() + self._upper.triu(1).mT
        return hessian.div_(self._unit())

    def shrunk(self) -> torch.Tensor:
        """Damped by how many tokens it really rests on, towards both its diagonal and its mean."""
        hessian, masses = self.normalised(), torch.cat(self._masses)
        effective = (masses.sum().square() / masses.square().sum()).nan_to_num(1)
        damping = (len(hessian) / effective).clamp(min=_LEAST_DAMPING).float()
        hessian.diagonal().add_(damping * (1 + hessian.diagonal()) / 2)
        outliers = torch.cat(self.outliers) / self._unit().sqrt()
        return hessian.addmm_(outliers.mT, outliers)

    def _unit(self) -> torch.Tensor:
        mean = self._upper.diagonal().mean()
        return torch.where(mean == 0, 1, mean)
