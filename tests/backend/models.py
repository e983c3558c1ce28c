"""Checkpoints beyond what `RandomLaguna` writes."""

import shutil
from contextlib import contextmanager
from dataclasses import replace

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from sglang_laguna.checkpoint.layouts.published.base import stock_guard
from sglang_laguna.checkpoint.layouts.published.tier_map import map_name, write_tier_map
from sglang_laguna.checkpoint.markers import CONFIG_KEY
from sglang_laguna.checkpoint.nvfp4_layouts import COMPRESSED_TENSORS
from sglang_laguna.models.spec import PROJECTIONS, model_spec
from sglang_laguna.storage.files import read_json, save_tensors, write_json
from sglang_laguna.storage.tensor_folder import write_index
from sglang_laguna.testing.random_model import RandomLaguna
from sglang_laguna.testing.writers import write_hybrid


@contextmanager
def edited_tensors(folder):
    """All of a base's tensors, written back as one shard."""
    tensors = {}
    for shard in list(folder.glob("*.safetensors")):
        tensors |= {name: tensor.clone() for name, tensor in load_file(shard).items()}
        shard.unlink()
    yield tensors
    save_tensors(folder / "model.safetensors", tensors)
    write_index(folder)


def write_family(family, hybrid, dequantized):
    """A model of another family round a `RandomLaguna`'s experts. Its layer 0 is kept in bf16."""
    donor = RandomLaguna(top_k=4)
    sizes = {"hidden_size": donor.hidden, "intermediate_size": donor.width}
    sizes |= {"num_local_experts": donor.num_experts, "num_experts_per_tok": donor.top_k}
    sizes |= {"num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2}
    own = {
        "granitemoe": {"attention_multiplier": 1 / 8},
        "qwen3_moe": {"moe_intermediate_size": donor.width, "norm_topk_prob": True},
    }[family]
    config = AutoConfig.for_model(
        family, vocab_size=donor.vocab, initializer_range=donor.hidden**-0.5, **sizes, **own
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(hybrid)
    spec = model_spec(read_json(hybrid / "config.json"))
    model.float()

    with edited_tensors(hybrid) as tensors:
        for layer in donor.spec.sparse_layers:
            for name in list(tensors):
                owner = spec.parse(name)
                if name in spec.stacked_names(layer) or (owner and owner.layer == layer):
                    del tensors[name]
            weights = donor.layer_weights(layer)
            _set_experts(model.get_submodule(spec.experts_module(layer)), weights)
            for slot, expert in enumerate(weights.hot[0].ids):
                for projection in PROJECTIONS:
                    prefix = spec.matrix_name(layer, expert, projection)
                    matrix = getattr(weights.hot[0], projection)[slot]
                    tensors |= COMPRESSED_TENSORS.tensors(prefix, matrix)
        tensors |= stock_guard(spec, COMPRESSED_TENSORS, donor.tier_map())
    model.save_pretrained(dequantized)

    ignore = ["lm_head", r"re:.*self_attn\..*", r"re:.*\.gate$", r"re:.*layers\.0\..*"]
    extras = {"quantization_config": COMPRESSED_TENSORS.config(ignore)}
    extras |= {CONFIG_KEY: {"compacted": True}}
    write_json(hybrid / "config.json", read_json(hybrid / "config.json") | extras)
    _borrow_tail(donor, hybrid)


def _set_experts(module, weights):
    for tier in weights.groups:
        for slot, expert in enumerate(tier.ids):
            gate, up, down = tier.dequantize(slot)
            module.gate_up_proj.data[expert] = torch.cat([gate, up])
            module.down_proj.data[expert] = down


def _borrow_tail(donor, hybrid):
    source = hybrid.with_name("donor")
    write_hybrid(donor, source)
    for tokenizer_file in source.glob("tokenizer*"):
        shutil.copy(tokenizer_file, hybrid)
    shutil.copytree(source / "tail/tr3", hybrid / "tail/custom")
    tier_map = replace(donor.tier_map(), tier="custom", kept_layers=(0,))
    write_tier_map(hybrid / "tail" / map_name("custom"), tier_map)
