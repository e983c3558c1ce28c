import shutil
from dataclasses import replace

import pytest
import torch
from compressed_tensors import QuantizationConfig
from safetensors import safe_open

from sglang_laguna.checkpoint.hybrid import open_checkpoint
from sglang_laguna.checkpoint.markers import CONFIG_KEY
from sglang_laguna.convert.outputs.description import config_files
from sglang_laguna.convert.sources.source import Source
from sglang_laguna.convert.work.folder import Work
from sglang_laguna.errors import LagunaError
from sglang_laguna.models.spec import PROJECTIONS
from sglang_laguna.reports.evaluate import evaluate
from sglang_laguna.storage.files import read_json, write_json
from sglang_laguna.storage.tensor_folder import INDEX_NAME
from sglang_laguna.testing.writers import write_stock
from sglang_laguna.units import GIB
from tests.convert.cases import LAGUNA, contents, convert, same_bytes, write_text

CPU = torch.device("cpu")


def assert_true_description(folder):
    """A matrix is excluded from quantization exactly if it is stored unquantized."""
    result = Source(folder)
    for name in result.base.names:
        module, _, suffix = name.rpartition(".")
        is_matrix = len(result.base.info(name).shape) > 1 and "embed" not in name
        if is_matrix and suffix in ("weight", result.flavour.codes):
            assert result.quantization.excludes(module) != result.is_quantized(module), name


@pytest.mark.parametrize("kind", ["nvfp4", "mixed", "modelopt-mixed", "bf16", "granite", "qwen"])
def test_the_result_is_the_source_with_its_experts_recoded(encoder, sources, text, out, kind):
    source, before = Source(sources(kind)), contents(sources(kind))
    assert convert(source.folder, out, text)
    assert contents(source.folder) == before
    hybrid = open_checkpoint(out)
    base, spec = hybrid.tensors, hybrid.spec
    assert hybrid.layout.tier_map.tier == "TR3" and hybrid.layout.tier_map.base_fingerprint
    assert read_json(out / INDEX_NAME)["weight_map"].keys() == base.names
    assert_true_description(out)
    for name in source.base.names:
        layer, tensor = source.expert_layer(name), spec.parse(name)
        if layer is None or (source.is_nvfp4(layer) and tensor.expert in hybrid.tiers(layer)[0]):
            assert same_bytes(base.read(name), source.base.read(name))
    for layer in spec.sparse_layers:
        weights, originals = hybrid.read_layer(layer), source.dense_experts(layer, CPU)
        for tier, limit in ((weights.hot[0], 0.11), (weights.tail[0], 0.25)):
            for slot, expert in enumerate(tier.ids):
                for found, wanted in zip(tier.dequantize(slot), originals[expert], strict=True):
                    assert (found - wanted).norm() < limit * wanted.norm()
    # Of the tail, the base holds only the tensors that stop a stock loader, which Laguna's lacks.
    tensors = {name: spec.parse(name) for name in base.names}
    guards = [name for name, t in tensors.items() if t and t.expert in hybrid.tiers(t.layer)[1]]
    assert len(guards) == (len(spec.sparse_layers) if kind in ("granite", "qwen") else 0)
    assert all(len(base.info(name).shape) == 1 for name in guards)
    assert hybrid.config[CONFIG_KEY] == {"compacted": True}


@pytest.mark.parametrize(
    ("tier", "hot", "bits", "average"), [("TR3", 2, 3, 3.25), ("TR2", 3, 2, 2.75)]
)
def test_tiers_meet_the_published_runtimes_checks(
    encoder, text, tmp_path, out, tier, hot, bits, average
):
    write_stock(replace(LAGUNA, num_experts=8, sparse_layers=1), tmp_path / "source")
    convert(tmp_path / "source", out, text, tier=tier)
    document = read_json(out / f"tail/laguna-{tier.lower()}-tier-map.json")
    encodings = {"hot_encoding": "nvfp4", "tail_encoding": f"trellis{bits}"}
    assert (document["tier"], document["coverage_gate"]["passed"]) == (tier, True)
    assert document["bit_budget"] == encodings | {
        "hot_weight_bits": 4,
        "tail_weight_bits": bits,
        "hot_experts_per_sparse_layer": hot,
        "tail_experts_per_sparse_layer": 8 - hot,
        "target_average_weight_bits": average,
        "nominal_average_weight_bits": average,
        "budget_passed": True,
    }
    layer = document["layers"]["1"]
    assert layer.items() >= encodings.items()
    assert sorted(layer["hot_experts"] + layer["tail_experts"]) == list(range(8))
    assert sum(layer["routed_tokens"]) == 2 * document["calibration"]["tokens"]
    fields = "trellis", "suh", "svh", "mcg"
    names = {f"{p}_proj.rank{rank}.{f}" for p in PROJECTIONS for rank in (0, 1) for f in fields}
    for expert in layer["tail_experts"]:
        path = out / f"tail/{tier.lower()}/layer-01/expert-{expert:03d}.safetensors"
        with safe_open(path, "pt") as file:
            assert set(file.keys()) == names
            assert file.get_tensor("up_proj.rank1.mcg").item() & 0xFFFFFFFF == 0xCBAC1FED
            assert file.metadata() == {
                "format": "exl3-trellis",
                "bits": str(bits),
                "tp": "2",
                "layer": "1",
                "expert": str(expert),
                "mcg_multiplier": "0xcbac1fed",
                "hessian": "routed-real-activations",
                "conversion_id": document["conversion_id"],
            }


@pytest.mark.parametrize(("kind", "kept"), [("mixed", 2), ("modelopt-mixed", 1), ("granite", 1)])
def test_kept_layers_stay_as_they_are(encoder, sources, text, out, kind, kept):
    source = Source(sources(kind))
    convert(source.folder, out, text, keep_layers=str(kept))
    hybrid = open_checkpoint(out)
    assert (hybrid.layout.tier_map.tier, hybrid.layout.tier_map.kept_layers) == ("custom", (kept,))
    for name in source.base.names:
        if source.expert_layer(name) == kept:
            assert same_bytes(hybrid.tensors.read(name), source.base.read(name))
    assert_true_description(out)
    matrix = hybrid.spec.matrix_name(kept, 0, "gate")
    assert hybrid.layout.quantization.excludes(matrix) != source.is_nvfp4(kept)


def test_a_budget_is_filled_and_not_passed(encoder, sources, text, out):
    budget = 390_000
    convert(sources(), out, text, expert_gib=budget / GIB)
    assert budget - 16_000 < open_checkpoint(out).expert_bytes() <= budget


def test_all_hot_needs_no_encoder_and_gives_an_ordinary_nvfp4_source(sources, text, out):
    convert(sources("granite"), out, text, hot_layers="all", keep_work=True)
    result = Source(out)
    result.require_every_expert()
    assert CONFIG_KEY not in result.config
    QuantizationConfig.model_validate(result.config["quantization_config"])
    scale = result.base.read(f"{result.spec.matrix_name(1, 0, 'gate')}.input_global_scale")
    assert scale.item() == pytest.approx(448 * 6 / Work(out / "work").layer(1).stats().input_peak)


def test_compensation_brings_hot_experts_nearer_the_source(sources, tmp_path):
    seen, unseen = (write_text(tmp_path / f"{n}.txt", seed=n, letters=40) for n in range(2))
    source, found = sources("uneven"), []
    for compensate in (False, True):
        out = tmp_path / str(compensate)
        convert(source, out, seen, tokens=3000, hot_layers="all", compensate=compensate)
        found.append(evaluate(str(out), str(source), unseen, 1024).kl_divergence)
    assert found[1] < 0.6 * found[0]


def test_a_compacted_model_is_refused_as_a_source(encoder, sources, text, tmp_path, out):
    convert(sources(), out, text)
    with pytest.raises(LagunaError, match="must be a whole checkpoint"):
        convert(out, tmp_path / "again", text)


def test_companion_files_are_copied_and_other_weights_are_not(
    encoder, sources, text, tmp_path, out
):
    folder = shutil.copytree(sources("modelopt-mixed"), tmp_path / "source")
    wanted = ["chat_template.jinja", "generation_config.json", "modeling_laguna.py", "LICENSE"]
    wanted.append("additional_chat_templates/tools.jinja")
    (folder / "additional_chat_templates").mkdir()
    for number, name in enumerate([*wanted, "pytorch_model.bin"]):
        (blob := tmp_path / str(number)).write_text("{}")
        (folder / name).symlink_to(blob)  # as in a hub snapshot
    convert(folder, out, text)
    for name in [*wanted, "tokenizer.json", "tokenizer_config.json"]:
        assert (out / name).read_bytes() == (folder / name).read_bytes()
        assert not (out / name).is_symlink()
    assert not (out / "pytorch_model.bin").exists()
    legacy = read_json(out / "hf_quant_config.json")["quantization"]
    assert legacy["exclude_modules"] == open_checkpoint(out).config["quantization_config"]["ignore"]


@pytest.mark.parametrize(
    "patterns",
    [
        [r"re:model\.layers\.[12]\."],
        [f"model.layers.2.mlp.experts.{e}.{p}_proj" for e in range(4) for p in PROJECTIONS]
        + [r"re:.*(self_attn|shared_expert|layers\.1\.mlp)"],
    ],
    ids=["whole layers", "matrix by matrix"],
)
def test_a_pattern_loses_only_the_experts_that_are_now_quantized(tmp_path, patterns):
    write_stock(replace(LAGUNA, bf16_layers=(1, 2)), tmp_path)
    config = read_json(tmp_path / "config.json")
    config["quantization_config"]["ignore"] = patterns
    config["quantization_config"]["config_groups"]["group_0"]["targets"] = ["re:none"]
    write_json(tmp_path / "config.json", config)
    write_json(tmp_path / "config.json", config_files(Source(tmp_path), [2])["config.json"])
    result = Source(tmp_path).quantization
    assert not result.excludes("model.layers.2.mlp.experts.3.up_proj")
    assert result.excludes("model.layers.1.mlp.experts.3.up_proj")
    assert result.excludes("model.layers.2.self_attn.qkv_proj")
    assert result.excludes("model.layers.2.mlp.shared_expert.down_proj")
    targets = read_json(tmp_path / "config.json")["quantization_config"]["config_groups"][
        "group_0"
    ]["targets"]
    assert replace(result, ignore=targets).excludes("model.layers.2.mlp.experts.3.up_proj")
