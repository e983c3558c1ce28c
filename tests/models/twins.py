"""transformers' own models of the dequantized twins."""

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from sglang_laguna.models.spec import model_spec
from sglang_laguna.storage.files import read_json, save_tensors, write_json


def load(folder):
    wrapped = "text_config" in read_json(folder / "config.json")
    model_class = AutoModelForImageTextToText if wrapped else AutoModelForCausalLM
    model, report = model_class.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["mismatched_keys"], report
    return model


def load_as_served(folder):
    """SGLang keeps DeepSeek-V4's KV cache in FP8, which alone moves a log-probability by 0.04."""
    model = load(folder)
    if model.config.model_type != "deepseek_v4":
        return model

    def to_fp8(module, given, kv):
        plain, rotary = kv.tensor_split([-model.config.qk_rope_head_dim], -1)
        runs = plain.unflatten(-1, (-1, 64))
        scales = (runs.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448).log2().ceil().exp2()
        rounded = (runs / scales).to(torch.float8_e4m3fn).float() * scales
        return torch.cat([rounded.flatten(-2), rotary], -1)

    for layer in model.model.layers:
        layer.self_attn.kv_norm.register_forward_hook(to_fp8)
    return model


def mtp_prefixes(spec):
    """Of the last layer's tensors, and of the MTP layer's."""
    return (spec.block_module(layer).rpartition(".")[0] + "." for layer in (1, spec.num_layers))


def load_draft(twin):
    """The twin with the MTP layer in the place of its last, and that layer's other tensors."""
    tensors, config = load_file(twin / "model.safetensors"), read_json(twin / "config.json")
    last, draft = mtp_prefixes(model_spec(config).named_as(tensors))
    own = {name.removeprefix(draft): it for name, it in tensors.items() if name.startswith(draft)}
    tensors |= {last + name: it.clone() for name, it in own.items() if last + name in tensors}
    save_tensors(twin.with_name("draft") / "model.safetensors", tensors)
    write_json(twin.with_name("draft") / "config.json", config)
    return load(twin.with_name("draft")), {name: tensor.float() for name, tensor in own.items()}
