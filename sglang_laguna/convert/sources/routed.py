"""The routed experts of a layer that is being run, decoded one at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from sglang_laguna.convert.sources.expert import DenseExpert
from sglang_laguna.formats.activation import SWIGLU, Activation


class RoutedExperts(nn.Module):
    """Takes the place of transformers' experts, so that their weights can come from any format.

    `experts` may decode an expert each time that it is indexed: none is kept, even for the
    backward pass.
    """

    def __init__(self, experts: Sequence[DenseExpert]) -> None:
        super().__init__()
        self.experts = experts
        self.activation: Activation = SWIGLU  # the model that takes them in sets its own

    def forward(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return _RoutedFunction.apply(self, x, ids, weights)

    def observe(self, expert: int, activation: torch.Tensor, terms: torch.Tensor) -> None:
        """Called with each expert's activation and its weighted output, for a subclass to use."""


def routes_by_expert(ids: torch.Tensor) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
    """Each expert that has routes, with their rows and their places in `ids.flatten()`."""
    flat = ids.flatten()
    for expert, routes in enumerate(flat.argsort(stable=True).split(flat.bincount().tolist())):
        if len(routes) > 0:
            yield expert, routes // ids.shape[1], routes


class _RoutedFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        module: RoutedExperts,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
    ) -> torch.Tensor:
        context.module, context.projected = module, {}
        context.save_for_backward(ids, weights)
        out = torch.zeros_like(x)
        for index, rows, routes in routes_by_expert(ids):
            expert = module.experts[index]
            projected = expert.project(x[rows])
            activation = module.activation(*projected)
            terms = expert.finish(activation).to(x.dtype) * weights.flatten()[routes, None]
            module.observe(index, activation, terms)
            out.index_add_(0, rows, terms)
            if any(context.needs_input_grad):
                context.projected[index] = projected
        return out

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        module, (ids, weights) = context.module, context.saved_tensors
        for_x, for_weights = torch.zeros_like(gradient), weights.new_zeros(weights.numel())
        for index, rows, routes in routes_by_expert(ids):
            expert = module.experts[index]
            projected = context.projected.pop(index)
            activation, pull_back = torch.func.vjp(module.activation, *projected)[:2]
            for_activation = gradient[rows].to(expert.down.dtype) @ expert.down
            for_weights[routes] = (for_activation * activation).sum(1, dtype=weights.dtype)
            if expert.biases:
                for_weights[routes] += (gradient[rows] * expert.biases[-1]).sum(1).to(for_weights)
            for_front = pull_back(for_activation.mul_(weights.flatten()[routes, None]))
            for_rows = for_front[0] @ expert.front[0]
            if expert.gate is not None:
                for_rows.addmm_(for_front[1], expert.up)
            for_x.index_add_(0, rows, for_rows.to(for_x))
        return None, for_x, None, for_weights.view_as(weights)
