"""`load_layer`, `inspect`, `verify`, `eval` and `convert` on every family."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

import sglang_laguna
from sglang_laguna.checkpoint.hybrid import open_checkpoint
from sglang_laguna.cli.inspect import command as inspect
from sglang_laguna.models.packed_modules import must_decode
from sglang_laguna.reports.evaluate import compare
from sglang_laguna.reports.predictions import open_source, predict
from sglang_laguna.reports.verify import verify
from tests.checkpoint.packs import GOLDEN
from tests.convert.cases import convert
from tests.convert.conftest import encoded_matrices, encoder, text
from tests.models import recipes, twins, writers

__all__ = ["encoded_matrices", "encoder", "text"]

IN_TRANSFORMERS = [family for family, recipe in recipes.RECIPES.items() if not recipe.model_class]
ROWS = list(torch.randint(3, 490, (3, 40), generator=torch.Generator().manual_seed(0)))
# What a layer needs beyond its own input: the tokens, or the positions that an earlier one chose.
HARDER = {
    "glm5_next": {"layer_types": ["full_attention"] * 2, "indexer_types": ["full", "shared"]},
    "glm_moe_dsa": {"indexer_types": ["full", "shared"]},
    "deepseek_v4": {"num_hash_layers": 1, "compress_ratios": [0, 4], "index_n_heads": 4},
    "qwen4_exp": {"ple_layer_ids": [1], "ngram_vocab_size_base": 100, "split_ngram_parts": 12},
}


@pytest.mark.parametrize("family", recipes.RECIPES)
def test_a_loaded_layer_has_its_models_activation(family, tmp_path, run_command):
    pack, twin, _ = writers.write_family(family, "rank-sliced", tmp_path)
    modules = dict(twins.load(twin).named_modules())
    (name,) = (name for name in modules if re.search(r"layers\.1\.(\w+\.)?experts$", name))
    ranks = [sglang_laguna.load_layer(pack, 1, "cpu", rank, 2) for rank in range(2)]
    x, (weights, ids) = torch.randn(16, ranks[0].hidden), torch.rand(16, recipes.EXPERTS).topk(2)
    out = sum(sglang_laguna.hybrid_moe(x, weights, ids, layer) for layer in ranks)
    expected = modules[name](x, ids, weights)
    assert (out - expected).norm() < 5e-3 * expected.norm()  # the twin is rounded to bf16

    report = json.loads(run_command(inspect, pack, "--json").stdout)
    assert (report["model_type"], len(report["layers"][-1]["hot_experts"])) == (
        recipes.RECIPES[family].wrapper_type or family,
        2,
    )
    assert {check.passed for check in verify(str(pack), device="cpu")} == {None}


@pytest.mark.parametrize(
    ("family", "changes"),
    [*((it, {}) for it in IN_TRANSFORMERS), *HARDER.items()],
    ids=[*IN_TRANSFORMERS, *(f"harder-{it}" for it in HARDER)],
)
def test_one_layer_at_a_time_gives_what_the_whole_model_gives(family, changes, tmp_path):
    pack, twin, _ = writers.write_family(family, "stock", tmp_path, **changes)
    if changes or "mimo" in family:  # its published config is the plain recipe's, or needs its code
        described = json.loads((twin / "config.json").read_text())
        (pack / "config.json").write_text(json.dumps(described | writers.DESCRIPTIONS["stock"]))
    with torch.no_grad():
        expected = twins.load(twin)(torch.stack(ROWS), use_cache=False).logits.log_softmax(-1)
    found = predict(open_source(str(pack)), ROWS, family)
    logprobs = torch.stack([found.model.logits(row) for row in found.hidden]).log_softmax(-1)
    assert (logprobs - expected).abs().median() < 0.005


def publish(family, root, **changes):
    mtp = family in recipes.WITH_MTP
    source = writers.write_family(family, "experts-only", root, mtp=mtp, **changes)[2]
    for file in (GOLDEN / "packs/qwen3-mixed").glob("tokenizer*"):
        shutil.copy(file, source)
    return source


@pytest.mark.parametrize(
    ("family", "bits"),
    [
        *((family, 16) for family in ("glm5_next", "deepseek_v4")),
        *(pytest.param(family, 6, marks=pytest.mark.thorough) for family in IN_TRANSFORMERS),
    ],
)
def test_a_conversion_is_close_and_passes_the_rest_through(family, bits, encoder, text, tmp_path):
    source, out = publish(family, tmp_path), tmp_path / "out"
    assert convert(source, out, text, bpw=4.0, linear_bits=bits, accept_uncalibrated=True)
    result = compare(*(predict(open_source(str(it)), ROWS, family) for it in (out, source)), ROWS)
    checkpoint = open_checkpoint(out)
    print(f"CONVERTED {family}: {result.kl_divergence:.4f}")
    assert 0 < result.kl_divergence < 0.03
    dense = checkpoint.layout.dense
    assert any(map(checkpoint.spec.layer_of, dense)) == (bits == 6)
    assert not any(map(must_decode, dense))
    assert checkpoint.layers == list(checkpoint.spec.sparse_layers)
    original = open_source(str(source))
    for name, tensor in load_file(source / "model.safetensors").items():
        if name.removesuffix(".weight") in dense:
            decoded = dense[name.removesuffix(".weight")].decode("cpu", torch.float32)
            assert (decoded - tensor).norm() < 2**-5 * tensor.float().norm(), name
        elif original.expert_layer(name) not in checkpoint.layers:
            assert torch.equal(checkpoint.tensors.read(name), tensor)


@pytest.mark.parametrize("family", sorted(recipes.RECIPES.keys() - IN_TRANSFORMERS))
def test_a_family_that_transformers_lacks_is_refused_saying_so(family, text, tmp_path, refused):
    source = publish(family, tmp_path)
    with refused("run transformers' model", "class"):
        convert(source, tmp_path / "out", text, bpw=4.0)
    with refused("run transformers' model", "class"):
        predict(open_source(str(tmp_path / "pack")), ROWS, family)
