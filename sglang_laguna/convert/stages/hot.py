"""The tensors of a layer's hot experts: the source's own 4-bit floats, or new NVFP4."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from sglang_laguna.convert.devices import compute_device, on_every_device
from sglang_laguna.convert.quantizers.hessian import Hessians, plain_hessians, routed_hessians
from sglang_laguna.convert.quantizers.nvfp4 import compensate_experts, global_scale, round_expert
from sglang_laguna.convert.quantizers.trellis import batch_size
from sglang_laguna.convert.sources.expert import DenseExpert, Side
from sglang_laguna.convert.sources.source import Source
from sglang_laguna.convert.work.folder import Work
from sglang_laguna.formats.nvfp4 import Nvfp4Matrix

Quantized = dict[str, Nvfp4Matrix]  # by projection


def hot_tensors(source: Source, work: Work, layer: int) -> dict[str, torch.Tensor]:
    spec, hot = source.spec, work.layer(layer).split().hot
    if not hot:
        return {}
    if source.float4(layer):
        prefixes = tuple(f"{spec.experts_module(layer)}.{expert}." for expert in hot)
        names = (name for name in source.expert_names[layer] if name.startswith(prefixes))
        return {name: source.base.read(name) for name in names}
    tensors: dict[str, torch.Tensor] = {}
    stats, flavour = work.layer(layer).stats(), source.flavour
    with_input_scales = source.quantizes_activations()
    quantize = _compensated if work.plan().compensate else _rounded
    for expert, matrices in zip(hot, quantize(source, work, layer, hot), strict=True):
        activation_peak = stats.activation_peaks[expert] or max(stats.activation_peaks)
        for projection, matrix in matrices.items():
            prefix = spec.matrix_name(layer, expert, projection)
            tensors |= flavour.tensors(prefix, matrix)
            # Our kernels ignore this scale; engines with 4-bit activations need a real one.
            name = f"{prefix}.{flavour.input_scale}"
            peak = activation_peak if projection == "down" else stats.input_peak
            divisor = global_scale(torch.tensor(peak))
            tensors[name] = divisor if flavour.divides else 1 / divisor[0]
            if not with_input_scales:
                del tensors[name]
    return tensors


def _rounded(source: Source, work: Work, layer: int, hot: list[int]) -> Iterator[Quantized]:
    for expert in hot:
        yield round_expert(DenseExpert.of(source.read_expert(layer, expert), compute_device()))


def _compensated(source: Source, work: Work, layer: int, hot: list[int]) -> Iterator[Quantized]:
    spec, files = source.spec, work.layer(layer)
    inputs, starved = files.inputs(), files.stats().starved(hot, work.plan().min_routed_tokens)

    def hessians(number: int, expert: DenseExpert, side: Side) -> Hessians:
        if number in starved:
            return plain_hessians(expert.weight(side))
        return routed_hessians(expert, spec.activation(layer), inputs.tokens_of(number), side)

    def quantize(batch: list[int], device: torch.device) -> list[Quantized]:
        experts = {n: DenseExpert.of(source.read_expert(layer, n), device) for n in batch}
        found = {side: [hessians(*item, side) for item in experts.items()] for side in Side}
        return compensate_experts(list(experts.values()), found)

    size = batch_size(spec.hidden, spec.width, compute_device())
    for batch in on_every_device(quantize, (hot[n : n + size] for n in range(0, len(hot), size))):
        yield from batch
