"""Writing a `RandomLaguna` as a hybrid checkpoint, an all-NVFP4 one or an unquantized one."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from sglang_laguna.checkpoint.layouts.published.base import base_fingerprint, stock_guard
from sglang_laguna.checkpoint.layouts.published.tail import tail_path, write_tail_expert
from sglang_laguna.checkpoint.layouts.published.tier_map import map_name, write_tier_map
from sglang_laguna.checkpoint.markers import CONFIG_KEY
from sglang_laguna.checkpoint.nvfp4_layouts import MODELOPT
from sglang_laguna.formats.exl3 import Exl3Matrix
from sglang_laguna.formats.experts import Experts, LayerWeights
from sglang_laguna.formats.nvfp4 import GROUP, Nvfp4Matrix
from sglang_laguna.models.spec import PROJECTIONS
from sglang_laguna.storage.files import save_tensors, write_json
from sglang_laguna.storage.tensor_folder import TensorFolder, write_index
from sglang_laguna.storage.threads import in_parallel
from sglang_laguna.testing.random_model import END_TOKEN, RandomLaguna, Tensors, storable

_E2M1_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)
_E2M1_MAX, _E4M3_MAX = 6.0, 448.0


def write_hybrid(
    model: RandomLaguna,
    folder: Path,
    compact: bool = True,
    weights: bool = True,
    guard: bool = False,
) -> None:
    """The base goes in `folder`, and the map and the tail in `folder/tail`.

    A full base also holds the tail's experts, rounded to NVFP4. Without `weights` the result
    serves only `--load-format dummy`. `guard` adds `base.stock_guard`.
    """
    tier_map, tail_dir = model.tier_map(), folder / "tail"
    bf16_layers = set(model.bf16_layers) & set(model.kept_layers)
    _write_quantized_config(model, folder, bf16_layers, compact)

    def parts() -> Iterable[Tensors]:
        guards = stock_guard(model.spec, model.flavour, tier_map) if guard and compact else {}
        yield _dense_part(model) | guards
        for layer in model.spec.sparse_layers:
            experts = model.layer_weights(layer)
            for tail in experts.tail:
                _write_tail(tail_dir, tier_map.tier, layer, tail.to("cpu"))
            in_base = replace(experts, tail=()) if compact else experts
            yield _sparse_part(model, layer, in_base, layer in bf16_layers)

    if weights:
        write_shards(folder, parts())
        fingerprint = base_fingerprint(TensorFolder(folder), model.spec, model.flavour, tier_map)
        tier_map = replace(tier_map, base_fingerprint=fingerprint)
    write_tier_map(tail_dir / map_name(tier_map.tier), tier_map)


def write_stock(model: RandomLaguna, folder: Path) -> None:
    """The twin that stock SGLang serves: the tail's experts are rounded to NVFP4."""

    def parts() -> Iterable[Tensors]:
        yield _dense_part(model)
        for layer in model.spec.sparse_layers:
            yield _sparse_part(model, layer, model.layer_weights(layer), layer in model.bf16_layers)

    _write_quantized_config(model, folder, model.bf16_layers, compact=False)
    write_shards(folder, parts())


def write_dequantized(
    model: RandomLaguna, folder: Path, dtype: torch.dtype = torch.float32
) -> None:
    """`model.state_dict`, as a checkpoint for transformers' `from_pretrained`."""
    write_config(model, folder, {"dtype": str(dtype).removeprefix("torch.")})
    write_shards(folder, model.dequantized_parts(dtype))


def write_shards(folder: Path, parts: Iterable[Tensors]) -> None:
    for number, part in enumerate(parts):
        save_tensors(folder / f"model-{number:05d}.safetensors", part)
    write_index(folder)


def _write_tail(tail_dir: Path, tier: str, layer: int, tail: Experts[Exl3Matrix]) -> None:
    def write(slot: int) -> None:
        expert = tail.ids[slot]
        path = tail_path(tail_dir, tier, layer, expert)
        gate, up, down = (stack[slot] for stack in tail.matrices)
        write_tail_expert(path, layer, expert, gate, up, down)

    list(in_parallel(write, range(len(tail.ids))))


def _dense_part(model: RandomLaguna) -> Tensors:
    return model.outer_tensors() | model.layer_tensors(0) | kv_scales(model, 0)


def _sparse_part(model: RandomLaguna, layer: int, experts: LayerWeights, bf16: bool) -> Tensors:
    tensors = model.layer_tensors(layer) | kv_scales(model, layer)

    def add(expert: int, matrices: Iterable[Nvfp4Matrix]) -> None:
        for projection, matrix in zip(PROJECTIONS, matrices, strict=True):
            prefix = model.spec.matrix_name(layer, expert, projection)
            if bf16:
                tensors[f"{prefix}.weight"] = matrix.dequantize(torch.bfloat16)
            else:
                tensors.update(model.flavour.tensors(prefix, matrix))

    for hot in experts.groups[: len(experts.hot)]:
        for slot, expert in enumerate(hot.ids):
            add(expert, [stack[slot] for stack in hot.matrices])
    for tail in experts.tail:
        for slot, expert in enumerate(tail.ids):
            matrices = tail.dequantize(slot)
            peaks = [matrix.abs().max() for matrix in matrices]
            if model.fused_global_scales:
                peaks[0] = peaks[1] = torch.maximum(peaks[0], peaks[1])
            add(expert, map(_round_to_nvfp4, matrices, peaks))
    return tensors


def kv_scales(model: RandomLaguna, layer: int) -> Tensors:
    return {
        f"model.layers.{layer}.self_attn.{name}_scale": torch.tensor([scale], dtype=torch.float32)
        for name, scale in zip("kv", model.kv_scales or (), strict=False)
    }


def _round_to_nvfp4(weight: torch.Tensor, peak: torch.Tensor) -> Nvfp4Matrix:
    """Good for random weights only: it assumes that no group is near zero."""
    groups = weight.contiguous().unflatten(-1, (-1, GROUP))
    peaks = groups.abs().amax(-1)
    multiplier = peak / (_E2M1_MAX * _E4M3_MAX)
    scales = (peaks / (_E2M1_MAX * multiplier)).clamp(max=_E4M3_MAX).to(torch.float8_e4m3fn)
    values = (groups / (scales.float() * multiplier)[..., None]).flatten(-2)
    codes = (values < 0).to(torch.uint8) << 3
    magnitudes = values.abs()
    for midpoint in _E2M1_MIDPOINTS:
        codes += magnitudes > midpoint
    return storable(Nvfp4Matrix(codes[:, 0::2] | (codes[:, 1::2] << 4), scales, multiplier))


def _write_quantized_config(
    model: RandomLaguna, folder: Path, bf16_layers: Collection[int], compact: bool
) -> None:
    plain = ["lm_head", "*.self_attn.*", "*.shared_expert.*", "*.mlp.gate", "model.layers.0.mlp.*"]
    plain += [f"{model.spec.experts_module(layer)}*" for layer in sorted(bf16_layers)]
    if model.flavour == MODELOPT:
        legacy = {
            "quant_algo": "NVFP4",
            "kv_cache_quant_algo": "FP8" if model.kv_scales else None,
            "group_size": GROUP,
            "exclude_modules": plain,
        }
        document = {"producer": {"name": "modelopt"}, "quantization": legacy}
        write_json(folder / "hf_quant_config.json", document)
    else:
        plain = ["re:" + glob.replace(".", r"\.").replace("*", ".*") + "$" for glob in plain]
    quantization = model.flavour.config(plain)
    if model.kv_scales:
        fp8 = {"num_bits": 8, "type": "float", "strategy": "tensor"}
        quantization["kv_cache_scheme"] = fp8 | {"symmetric": True, "dynamic": False}
    marker = {CONFIG_KEY: {"compacted": True}} if compact else {}
    write_config(model, folder, {"quantization_config": quantization, **marker})


def write_config(model: RandomLaguna, folder: Path, extras: dict[str, Any]) -> None:
    """The config, and a tokenizer with one token a byte that can decode any id."""
    write_json(folder / "config.json", model.config() | extras)
    end = "<end>"
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), end]
    pieces += [f"<{token}>" for token in range(END_TOKEN + 1, model.vocab)]
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": end,
        "chat_template": "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}\n"
        "{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}",
    }
    write_json(folder / "tokenizer_config.json", settings)
