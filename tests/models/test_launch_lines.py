"""Each line of docs/launch-lines.md, sized by `fit` on a full-size pack that has only headers."""

import re
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest

from sglang_laguna.backend.attention import check_attention
from sglang_laguna.backend.cache_sizes import parse_flags
from sglang_laguna.models.spec import PROJECTIONS, model_spec
from sglang_laguna.storage.files import read_json, write_json
from tests.backend.test_fit import fit
from tests.models import deepseek_v41, recipes
from tests.models.hollow import trellis, write_header, write_hollow_pack
from tests.models.writers import DESCRIPTIONS

pytestmark = [pytest.mark.in_sglang, pytest.mark.thorough]

PAGE = (Path(__file__).parents[2] / "docs/launch-lines.md").read_text()
FAMILIES = {"GLM": "glm5_next", "DeepSeek": "deepseek_v41", "Qwen": "qwen4_exp"}
CARDS = {
    "RTX PRO 6000": (120, "--gpu-gib 95.6"),
    "DGX Spark": (121, "--gpu-gib 121.7 --unified-memory"),
}
ROW = re.compile(r"^\| (\d) ([\w ]+) \| ([\d.]+) \| ([\w, ]+) \| `(.*)` \|$", re.MULTILINE)


def cases():
    for model, family in FAMILIES.items():
        section = PAGE.split(f"\n## {model}")[1].split("\n## ")[0]
        line = re.search(r"--quantization exl3(.*?)```", section, re.DOTALL)[1]
        rows = ROW.findall(section)
        assert len(rows) == 2 * len(CARDS)
        for count, card, bits, tokens, flags in rows:
            given = re.sub(r"[\\']", "", f"{line} {flags}")
            yield pytest.param(
                family, card, float(bits), tokens, given, id=f"{model}-{count}-{card}"
            )


def write_deepseek(folder, bits):
    config, tensors = deepseek_v41.config_of(deepseek_v41.FLASH), {}
    spec, types = model_spec(config), {"embed.weight": "F8_E4M3", "embed.scale": "F8_E8M0"}
    for name, shape in deepseek_v41.shapes(deepseek_v41.FLASH).items():
        if match := deepseek_v41.LINEAR.fullmatch(name):
            tensors |= trellis(match[1], *shape, 6 if match[1] == "head" else 4)
        else:
            tensors[name] = types.get(name.partition("engram.")[2], "BF16"), shape
    for layer in (*spec.sparse_layers, *spec.draft_layers):
        for expert, projection in product(range(spec.experts_in(layer)), PROJECTIONS):
            module = spec.matrix_name(layer, expert, projection)
            tensors |= trellis(module, *spec.matrix_shape(projection), bits)
    write_json(folder / "config.json", config | DESCRIPTIONS["stock"])
    write_header(folder / "model.safetensors", tensors)


def add_qwens_table(folder, heads=16, width=160, bits=5):
    table = "model.language_model.layers.1.ple.ple_embedding.ngram_embedding"
    tensors = {"trellis": ("I16", [heads * 20_000_000, 1 + width * bits // 16])}
    tensors |= {"head_bias": ("F16", [heads, width]), "layer_multipliers": ("I64", [3])}
    tensors |= dict.fromkeys(("head_offsets", "head_vocab_sizes"), ("I64", [heads]))
    write_header(folder / "table.safetensors", {f"{table}.{n}": it for n, it in tensors.items()})
    return {"ple_layer_ids": [2], "eos_token_id": 248044, "max_position_embeddings": 262144}


def as_glm_is_published(text):
    published, kinds = recipes.RECIPES["glm5_next"].published, text["layer_types"]
    linear = [layer for layer, kind in enumerate(kinds) if kind == "linear_attention"]
    full = [layer for layer in range(len(kinds)) if layer not in linear]
    own = {"num_heads": text["linear_num_heads"], "kda_layers": linear, "full_attn_layers": full}
    kinds = ["full_attention" if layer in full else kind for layer, kind in enumerate(kinds)]
    return published | {
        "layer_types": kinds,
        "index_kpool": 4,
        "linear_attn_config": published["linear_attn_config"] | own,
    }


@pytest.fixture
def pack(family, bits, tmp_path):
    if family == "deepseek_v41":
        write_deepseek(tmp_path, bits)
        return tmp_path
    write_hollow_pack(family, tmp_path, bits=bits)
    config = read_json(tmp_path / "config.json")
    text = config["text_config"]
    del text["architectures"]  # SGLang's class for GLM would take its `None` for the model's
    text |= add_qwens_table(tmp_path) if family == "qwen4_exp" else as_glm_is_published(text)
    write_json(tmp_path / "config.json", config)
    return tmp_path


@pytest.mark.skipif(bool(recipes.TOO_NEW), reason="the page is for SGLang 1.0.1")
@pytest.mark.parametrize(("family", "card", "bits", "tokens", "flags"), list(cases()))
def test_fit_finds_what_the_page_says(family, card, bits, tokens, flags, pack):
    arch, memory = CARDS[card]
    defaults = {"dsa_prefill_backend": None, "dsa_decode_backend": None, "kv_cache_dtype": "auto"}
    check_attention(family, arch, SimpleNamespace(**defaults | parse_flags(flags.split())))
    report = fit(pack, f"{memory} --arch {arch} -- {flags}")
    (cache,) = report["caches"]
    print(f"FIT {family} {card} {bits}: {cache}, {report['host_bytes']} on the host", report)
    assert report["fits"] is (tokens != "Does not fit")
    if report["fits"]:
        assert cache["kv_tokens"] == pytest.approx(int(tokens.replace(",", "")), rel=0.05)
