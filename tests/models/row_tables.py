"""Gives a family's small pack tables in the row format, as exllamav3 stores them."""

import torch
from safetensors.torch import load_file

from sglang_laguna.models.needless import is_embedding
from sglang_laguna.storage.files import read_json, save_tensors, write_json
from tests.models import writers
from tests.ops.tables import decoded, ngram_table, token_table

NGRAMS = "model.language_model.layers.0.ple.ple_embedding.ngram_embedding"
WITH_NGRAMS = {
    "ple_layer_ids": [1],
    "ngram_vocab_size_base": 100,
    "split_ngram_parts": 12,
    "ple_embed_dim": 16 * 160,
}
_HASHES = {
    "head_offsets": "ngram_heads_offsets",
    "head_vocab_sizes": "ngram_heads_vocab_sizes",
    "layer_multipliers": "layer_multipliers",
}


def read_tensors(folder):
    return {name: it.clone() for name, it in load_file(folder / "model.safetensors").items()}


def pack_embedding(pack, twin=None, bits=4):
    """Returns what it decodes to, which `twin` gets too."""
    tensors = read_tensors(pack)
    name = min(filter(is_embedding, tensors), key=len)
    source, module = tensors.pop(name), name.removesuffix(".weight")
    code, codes = token_table(*source.shape, bits, source.float().std().item())
    tensors |= {f"{module}.trellis": codes, f"{module}.signs": code.signs}
    save_tensors(pack / "model.safetensors", tensors)
    weight = decoded(code, codes).to(source.dtype).contiguous()
    if twin:
        save_tensors(twin / "model.safetensors", read_tensors(twin) | {name: weight})
    return weight


def pack_ngrams(pack, bits=3, part_rows=500):
    """In a file that the index omits, and in other parts than SGLang's. Returns it decoded."""
    tensors, parent = read_tensors(pack), NGRAMS.rpartition(".")[0]
    source = torch.cat([tensors.pop(name) for name in list(tensors) if name.startswith(NGRAMS)])
    table = {key: tensors.pop(f"{parent}.{name}") for key, name in _HASHES.items()}
    code, codes = ngram_table(*source.shape, bits, table["head_offsets"])
    parts = {f"shard_{at}.trellis": it.clone() for at, it in enumerate(codes.split(part_rows))}
    table |= {"head_bias": code.bias} | (parts if len(parts) > 1 else {"trellis": codes})
    save_tensors(pack / "model.safetensors", tensors)
    save_tensors(
        pack / "ngram_embedding.safetensors", {f"{NGRAMS}.{key}": it for key, it in table.items()}
    )
    return decoded(code, codes).bfloat16()


def write_qwen(root, mtp=False):
    """Qwen3.8 with both kinds of table. Returns its folder, and both decoded."""
    pack = writers.write_family("qwen4_exp", "experts-only", root, mtp, **WITH_NGRAMS)[0]
    config = read_json(pack / "config.json")
    config["text_config"] |= WITH_NGRAMS
    write_json(pack / "config.json", config)
    return pack, pack_embedding(pack), pack_ngrams(pack)
