"""The checkpoint's FP8 KV-cache scales, which SGLang's loaders for these models drop."""

from __future__ import annotations

import math
import re
from typing import Any

import torch
from sglang.srt.layers.radix_attention import RadixAttention

from sglang_laguna.backend import compat
from sglang_laguna.checkpoint.hybrid import Checkpoint
from sglang_laguna.errors import LagunaError

# compressed-tensors keeps a scale on the attention module, ModelOpt on the projection.
_NAME = re.compile(r"\.layers\.(\d+)\.(?:self_attn|mixer)\.(?:[kv]_proj\.)?([kv]_scale)$")


def is_kv_scale(name: str) -> bool:
    return _NAME.search(name) is not None


def has_scaled_cache(dtype: torch.dtype, flag: str) -> bool:
    """With any other cache, some attention backends apply a scale on the way in or out alone."""
    return dtype == torch.float8_e4m3fn and flag != "mxfp8"


def load_kv_scales(model: torch.nn.Module, checkpoint: Checkpoint) -> int:
    """Give each attention layer its scales, and return how many layers got them."""
    names = {
        (int(match[1]), match[2]): name
        for name in checkpoint.layout.other_names
        if (match := _NAME.search(name)) and not checkpoint.spec.is_draft(name)
    }
    if not names:
        return 0
    device = next(model.parameters()).device
    layers: list[Any] = [part for part in model.modules() if isinstance(part, RadixAttention)]
    for attention in layers:
        for kind in ("k_scale", "v_scale"):
            if (name := names.get((attention.layer_id, kind))) is None:
                raise _unusable(checkpoint, f"lacks the {kind} of layer {attention.layer_id}")
            value = _read_scale(checkpoint, name)
            tensor = torch.tensor(value, dtype=torch.float32, device=device)
            compat.set_kv_scale(attention, kind, tensor)
    return len(layers)


def keep_given_scales(model: torch.nn.Module, path: str) -> None:
    """Those of `--quantization-param-path`, which 0.5.23 sets in only one of their two forms."""
    device = next(model.parameters()).device
    for attention in (part for part in model.modules() if isinstance(part, RadixAttention)):
        for kind in ("k_scale", "v_scale"):
            if (value := getattr(attention, kind)) is None:  # SGLang only logs a bad file
                raise LagunaError(
                    f"SGLang read no KV-cache scales from {path}: "
                    "correct that file, or remove --quantization-param-path."
                )
            tensor = torch.tensor(float(value), dtype=torch.float32, device=device)
            compat.set_kv_scale(attention, kind, tensor)


def _read_scale(checkpoint: Checkpoint, name: str) -> float:
    tensor = checkpoint.tensors.read(name)
    if tensor.numel() != 1 or not 0 < float(tensor) < math.inf:
        raise _unusable(checkpoint, f"has a {name} that is not one positive number")
    return float(tensor)


def _unusable(checkpoint: Checkpoint, cause: str) -> LagunaError:
    return LagunaError(f"{checkpoint.model_dir} {cause}: use --kv-cache-dtype bf16.")
