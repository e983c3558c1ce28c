"""DeepSeek-V4.1 as it is published, which transformers cannot write.

Runs of its layers share a compressed cache and an index. It has n-gram tables and DSpark layers.
"""

import re
import shutil

import torch

from sglang_laguna.formats.codebooks import MUL1
from sglang_laguna.formats.encodings import Trellis
from sglang_laguna.formats.experts import layer_of
from sglang_laguna.formats.synthetic import random_group
from sglang_laguna.models.spec import model_spec
from sglang_laguna.storage.files import save_tensors, write_json
from sglang_laguna.testing.packs import expert_tensors
from tests.checkpoint.packs import GOLDEN
from tests.models import writers
from tests.models.recipes import YARN

# DeepSeek-V4.1-Flash's own, without its vision tower.
FLASH = {"vocab_size": 129280, "hidden_size": 5120, "moe_intermediate_size": 2304}
FLASH |= {"num_hidden_layers": 40, "num_attention_heads": 64, "num_key_value_heads": 1}
FLASH |= {"head_dim": 512, "qk_rope_head_dim": 64, "q_lora_rank": 1280, "sliding_window": 128}
FLASH |= {"o_lora_rank": 1024, "o_groups": 8, "swiglu_limit": 10.0, "rms_norm_eps": 1e-20}
FLASH |= {"max_position_embeddings": 1 << 20, "rope_theta": 10000, "compress_rope_theta": 160000}
FLASH |= {"rope_scaling": YARN | {"factor": 16, "original_max_position_embeddings": 65536}}
FLASH |= {"n_routed_experts": 384, "n_shared_experts": 1, "num_experts_per_tok": 6}
FLASH |= {"scoring_func": "sqrtsoftplus", "topk_method": "noaux_tc", "norm_topk_prob": True}
FLASH |= {"routed_scaling_factor": 1.5, "compress_ratios": [0] * 2 + [2] * 18 + [1] * 20 + [0] * 3}
FLASH |= {"kv_source_layer_ids": [2, 8, 14, 20], "candidate_source_layer_id": 20}
FLASH |= {"index_source_layer_ids": [2, 8, 14, 20, 24, 28, 32, 36], "index_topk": 512}
FLASH |= {"index_n_heads": 32, "index_head_dim": 128}
FLASH |= {"candidate_topk_blocks": 2048, "candidate_block_size": 8}
FLASH |= {"hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6}
FLASH |= {"engram_layer_ids": [1, 14], "engram_num_embeddings": [384006168, 384016682]}
FLASH |= {"engram_max_ngram_size": 4, "engram_vocab_size": 16000000, "engram_n_heads": 8}
FLASH |= {"engram_head_dim": 256, "engram_pad_token_id": 2, "engram_compressed_vocab_size": 99092}
FLASH |= {"num_nextn_predict_layers": 3, "dspark_target_layer_ids": [37, 38, 39]}
FLASH |= {"dspark_block_size": 5, "dspark_noise_token_id": 128799, "dspark_markov_rank": 256}
FLASH |= {"dspark_n_routed_experts": 128, "dspark_num_experts_per_tok": 3}

TOKENIZER = GOLDEN / "packs/glm4-mcg"  # 416 of its 512 tokens differ once they are normalized
SMALL = FLASH | {"vocab_size": 512, "hidden_size": 512, "moe_intermediate_size": 256}
SMALL |= {"num_hidden_layers": 5, "num_attention_heads": 8, "q_lora_rank": 256}
SMALL |= {"o_lora_rank": 128, "o_groups": 2, "n_routed_experts": 8, "num_experts_per_tok": 2}
SMALL |= {"max_position_embeddings": 2048, "rope_scaling": YARN}
SMALL |= {"compress_ratios": [0, 2, 2, 1, 1, 0, 0], "kv_source_layer_ids": [1, 3]}
SMALL |= {"index_source_layer_ids": [1, 3, 4], "candidate_source_layer_id": 3}
# A table has a prime number of rows for each head and n-gram size: the first six from 100.
SMALL |= {"engram_layer_ids": [1], "engram_vocab_size": 100, "engram_n_heads": 2}
SMALL |= {"engram_num_embeddings": [101 + 103 + 107 + 109 + 113 + 127]}
SMALL |= {"engram_compressed_vocab_size": 416, "dspark_noise_token_id": 3}
SMALL |= {"num_nextn_predict_layers": 2, "dspark_target_layer_ids": [3, 4]}
SMALL |= {"dspark_n_routed_experts": 4, "dspark_num_experts_per_tok": 2}
# What exllamav3 makes a trellis of, outside the routed experts.
LINEAR = re.compile(r"(?!.*engram)(.*\.(w[123]|wq_[ab]|wkv|wgate|wo_[ab]|main_proj)|head)\.weight")


def config_of(text):
    return {
        "architectures": ["DeepseekV41ForCausalLM"],
        "model_type": "deepseek_v41",
        "dtype": "bfloat16",
        **{f"{token}_token_id": number for number, token in enumerate(("bos", "eos", "pad"))},
        "text_config": text | {"model_type": "deepseek_v41_text"},
    }


def shapes(c):
    """Of every tensor but the routed experts'."""
    hidden, vocab, rank = c["hidden_size"], c["vocab_size"], c["dspark_markov_rank"]
    found = {"embed.weight": [vocab, hidden], "head.weight": [vocab, hidden]}
    found |= {"norm.weight": [hidden]}
    for layer in range(c["num_hidden_layers"]):
        parts = _block(c, c["n_routed_experts"]) | _shared_caches(c, layer) | _engram(c, layer)
        found |= {f"layers.{layer}.{name}": shape for name, shape in parts.items()}
    stages = len(c["dspark_target_layer_ids"])
    for stage in range(stages):
        parts = _block(c, c["dspark_n_routed_experts"])
        if stage == 0:
            parts |= {"main_norm.weight": [hidden], "main_proj.weight": [hidden, stages * hidden]}
        if stage == stages - 1:
            parts |= {"norm.weight": [hidden], "confidence_head.proj.weight": [1, hidden + rank]}
            parts |= {f"markov_head.markov_w{it}.weight": [vocab, rank] for it in (1, 2)}
        found |= {f"mtp.{stage}.{name}": shape for name, shape in parts.items()}
    return found


def _block(c, experts):
    hidden, width, streams = c["hidden_size"], c["moe_intermediate_size"], c["hc_mult"]
    heads, head, rank = c["num_attention_heads"], c["head_dim"], c["q_lora_rank"]
    outputs, mixes = c["o_groups"] * c["o_lora_rank"], (2 + streams) * streams
    weights = {
        "attn.wq_a": [rank, hidden],
        "attn.q_norm": [rank],
        "attn.wq_b": [heads * head, rank],
        "attn.wkv": [head, hidden],
        "attn.kv_norm": [head],
        "attn.wo_a": [outputs, heads * head // c["o_groups"]],
        "attn.wo_b": [hidden, outputs],
        "attn_norm": [hidden],
        "ffn_norm": [hidden],
        "ffn.gate": [experts, hidden],
        "ffn.shared_experts.w1": [width, hidden],
        "ffn.shared_experts.w3": [width, hidden],
        "ffn.shared_experts.w2": [hidden, width],
    }
    found = {f"{name}.weight": shape for name, shape in weights.items()}
    for site in ("hc_attn", "hc_ffn"):
        found |= {f"{site}_fn": [mixes, streams * hidden], f"{site}_base": [mixes]}
        found |= {f"{site}_scale": [3]}
    return found | {"attn.attn_sink": [heads], "ffn.gate.bias": [experts]}


def _shared_caches(c, layer):
    hidden, head, key, weights = c["hidden_size"], c["head_dim"], c["index_head_dim"], {}
    if layer in c["kv_source_layer_ids"]:
        weights |= {"compressor.wkv": [head, hidden], "compressor.norm": [head]}
        weights |= {"indexer.wk": [key, head], "indexer.k_norm": [key]}
        if c["compress_ratios"][layer] > 1:
            weights |= {"compressor.wgate": [head, hidden]}
    if layer in c["index_source_layer_ids"]:
        weights |= {"indexer.wq_b": [c["index_n_heads"] * key, c["q_lora_rank"]]}
        weights |= {"indexer.weights_proj": [c["index_n_heads"], hidden]}
    return {f"attn.{name}.weight": shape for name, shape in weights.items()}


def _engram(c, layer):
    if layer not in c["engram_layer_ids"]:
        return {}
    rows, size = (
        c["engram_num_embeddings"][c["engram_layer_ids"].index(layer)],
        c["engram_head_dim"],
    )
    streams, hidden = c["hc_mult"], c["hidden_size"]
    inputs = (c["engram_max_ngram_size"] - 1) * c["engram_n_heads"] * size
    found = {"embed.weight": [rows, size], "embed.scale": [rows, size // 32]}
    found |= {"wkv.weight": [(streams + 1) * hidden, inputs]}
    found |= {"q_weight": [streams, hidden], "k_weight": [streams, hidden]}
    return {f"engram.{name}": shape for name, shape in found.items()}


def _drawn(name, shape, rng):
    values = torch.randn(shape, generator=rng)
    if name.endswith("engram.embed.weight"):
        return values.to(torch.float8_e4m3fn)
    if name.endswith("engram.embed.scale"):
        return torch.exp2(values.round() - 2).to(torch.float8_e8m0fnu)
    if name.endswith(("norm.weight", "q_weight", "k_weight")):
        return (1 + 0.1 * values).bfloat16()
    if len(shape) == 1:
        return 0.1 * values
    values *= 1 if name == "embed.weight" else 0.6 * shape[1] ** -0.5
    return values if name.endswith("_fn") else values.bfloat16()


def write_small(root):
    """Returns a stock pack, and the same model with its weights decoded."""
    config, rng = config_of(SMALL), torch.Generator().manual_seed(0)
    spec, drawn = model_spec(config), {n: _drawn(n, it, rng) for n, it in shapes(SMALL).items()}
    pack, decoded = {}, dict(drawn)
    for name, tensor in drawn.items():
        if match := LINEAR.fullmatch(name):
            decoded[name] = writers._quantize_dense(match[1], tensor, drawn, pack, rng)
        else:
            pack[name] = tensor
    for layer in (*spec.sparse_layers, *spec.draft_layers):
        ids = list(range(spec.experts_in(layer)))
        group = random_group(ids, Trellis(3, MUL1), spec.hidden, spec.width, rng)
        weights = layer_of(len(ids), spec.hidden, [group])
        pack |= expert_tensors(spec, layer, weights)
        decoded |= writers.dequantized_experts(spec, layer, weights)
    for name, tensors, more in [
        ("pack", pack, writers.DESCRIPTIONS["stock"]),
        ("decoded", decoded, {}),
    ]:
        save_tensors(root / name / "model.safetensors", tensors)
        write_json(root / name / "config.json", config | more)
        for file in TOKENIZER.glob("tokenizer*"):
            shutil.copy(file, root / name)
    return root / "pack", root / "decoded"
