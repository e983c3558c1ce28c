"""The end of stage 1 under `--bpw`: how much KL an error in each matrix would cost."""

from __future__ import annotations

from collections.abc import Collection

import torch

from sglang_laguna.convert.devices import compute_device, fast_type
from sglang_laguna.convert.quantizers.hessian import (
    RoutedTokens,
    gradient_hessian,
    row_norms,
    softened,
)
from sglang_laguna.convert.quantizers.scales import hidden_scales, intermediate_sizes
from sglang_laguna.convert.sources.expert import DenseExpert, Side
from sglang_laguna.convert.sources.source import Source
from sglang_laguna.convert.work.folder import GradientSummary, Sensitivity, Work
from sglang_laguna.formats.activation import Activation
from sglang_laguna.progress import progress


def layers_without_sensitivity(work: Work, layers: Collection[int]) -> list[int]:
    return [
        layer
        for layer, files in zip(layers, map(work.layer, layers), strict=True)
        if not (files.sensitivity_path.exists() and files.gradient_summary_path.exists())
    ]


def measure_sensitivity(source: Source, work: Work, layers: Collection[int]) -> None:
    pending = layers_without_sensitivity(work, layers)
    with progress("sensitivity", len(layers), "layer", done=len(layers) - len(pending)) as bar:
        for layer in pending:
            files = work.layer(layer)
            files.write_gradient_summary(summarise(files.gradients()))
            files.write_sensitivity(_of_layer(source, work, layer))
            bar.update()


def summarise(gradients: torch.Tensor) -> GradientSummary:
    return GradientSummary(row_norms(gradients), gradient_hessian(gradients, compute_device()))


def _of_layer(source: Source, work: Work, layer: int) -> dict[Side, Sensitivity]:
    experts, files = source.dense_experts(layer, compute_device()), work.layer(layer)
    rng, activation = torch.Generator().manual_seed(layer), source.spec.activation(layer)
    shared = {
        side: hidden_scales((side.by_hidden(expert.weight(side)) for expert in experts), rng)
        for side in Side
    }
    inputs, gradients = files.inputs(), files.gradients()
    values = torch.stack(
        [
            expert_sensitivity(expert, activation, inputs.tokens_of(number, gradients), shared)
            for number, expert in enumerate(experts)
        ]
    )
    by_side = zip(Side, values.mT / len(inputs.x), strict=True)
    return {side: Sensitivity(found, shared[side]) for side, found in by_side}


def expert_sensitivity(
    expert: DenseExpert,
    activation: Activation,
    tokens: RoutedTokens,
    shared: dict[Side, torch.Tensor],
) -> torch.Tensor:
    """For each side, the summed KL under independent noise that is scaled as the trellis's is."""
    scales = {}
    for side, hidden in shared.items():
        own = intermediate_sizes(side.by_hidden(expert.weight(side)), hidden)
        scales[side] = side.inputs_and_outputs(hidden.float(), own)
    device = expert.up.device
    expert = expert.to(fast_type(device))
    totals = torch.zeros(len(Side), dtype=torch.float64, device=device)
    for chunk in tokens.chunks(device):
        assert chunk.gradients is not None
        gradients = chunk.gradients.to(expert.down)
        activated, pull_back = torch.func.vjp(activation, *expert.project(chunk.x))[:2]
        for_front = torch.cat(pull_back(gradients @ expert.down), 1)
        signals = {Side.FRONT: (chunk.x, for_front), Side.DOWN: (activated, gradients)}
        for number, side in enumerate(Side):
            pairs = zip(signals[side], scales[side], strict=True)
            entering, leaving = (row_norms(rows * s.to(activated)).double() for rows, s in pairs)
            totals[number] += softened(entering * leaving * chunk.weights).square().sum() / 2
    return totals.cpu()
