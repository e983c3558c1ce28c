"""Writing experts as the trellis tensors of an ordinary checkpoint."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from sglang_laguna.checkpoint.markers import CONFIG_KEY, EXPERTS_ONLY_VERSION
from sglang_laguna.checkpoint.nvfp4_layouts import COMPRESSED_TENSORS, Nvfp4Layout
from sglang_laguna.checkpoint.trellis import trellis_tensors
from sglang_laguna.formats.exl3 import Exl3Matrix
from sglang_laguna.formats.experts import LayerWeights
from sglang_laguna.formats.mxfp4 import Mxfp4Matrix
from sglang_laguna.formats.nvfp4 import Nvfp4Matrix
from sglang_laguna.models.spec import ModelSpec
from sglang_laguna.testing.random_model import RandomLaguna, Tensors
from sglang_laguna.testing.writers import kv_scales, write_config, write_shards

EXPERTS_ONLY = {"quant_method": "exl3", "scope": "routed_experts_only", "bits": "mixed_tensor"}


def write_experts_only(model: RandomLaguna, folder: Path) -> None:
    """As `convert --bpw` does. The model's tail experts must have one slice each."""

    def parts() -> Iterator[Tensors]:
        yield model.outer_tensors()
        for layer in range(model.spec.num_layers):
            tensors = model.layer_tensors(layer) | kv_scales(model, layer)
            if layer in model.kept_layers and layer in model.bf16_layers:
                tensors |= model.dequantized_experts(layer, torch.bfloat16)
            elif layer in model.spec.sparse_layers:
                weights = model.layer_weights(layer)
                tensors |= expert_tensors(model.spec, layer, weights, model.flavour)
            yield tensors

    marker = {"format_version": EXPERTS_ONLY_VERSION}
    extras = {"quantization_config": EXPERTS_ONLY, CONFIG_KEY: marker}
    write_config(model, folder, extras)
    write_shards(folder, parts())


def expert_tensors(
    spec: ModelSpec,
    layer: int,
    weights: LayerWeights,
    naming: Nvfp4Layout = COMPRESSED_TENSORS,
    sliced: bool = False,
) -> Tensors:
    tensors: Tensors = {}
    for group in weights.groups:
        if group.slices > 1 and not sliced:
            raise ValueError("only the rank-sliced layout holds an expert in several slices")
        for slot, expert in enumerate(group.ids):
            if group.biases:
                biases = *group.biases.front[slot], group.biases.down[slot]
                for projection, bias in zip(spec.projections, biases, strict=True):
                    tensors[f"{spec.matrix_name(layer, expert, projection)}.bias"] = bias.half()
            for projection, stack in zip(spec.projections, group.matrices, strict=True):
                prefix, matrix = spec.matrix_name(layer, expert, projection), stack[slot]
                if not isinstance(matrix, Exl3Matrix):
                    tensors |= matrix_tensors(prefix, matrix, naming)
                    continue
                for rank in range(group.slices):
                    tensors |= matrix_tensors(
                        f"{prefix}.rank{rank}" if sliced else prefix, matrix[rank]
                    )
    return tensors


def matrix_tensors(prefix: str, matrix: Any, naming: Nvfp4Layout = COMPRESSED_TENSORS) -> Tensors:
    """Copies, since safetensors refuses tensors that share memory."""
    if isinstance(matrix, Nvfp4Matrix):
        return {name: tensor.clone() for name, tensor in naming.tensors(prefix, matrix).items()}
    if not isinstance(matrix, Mxfp4Matrix):
        return trellis_tensors(prefix, matrix)
    parts = {
        "weight": matrix.codes.view(torch.int8),
        "scale": matrix.scales.view(torch.float8_e8m0fnu),
    }
    return {f"{prefix}.{suffix}": tensor.clone() for suffix, tensor in parts.items()}
