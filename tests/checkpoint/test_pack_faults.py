"""Packs that are damaged, foreign or ambiguous."""

import json
from contextlib import suppress

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_laguna.checkpoint.hybrid import open_checkpoint
from sglang_laguna.checkpoint.placement import Placement
from sglang_laguna.checkpoint.up_scale import UP_SCALE
from sglang_laguna.errors import LagunaError
from sglang_laguna.reports.summary import summarize
from tests.checkpoint import packs
from tests.checkpoint.test_layouts import LIMITS, error

E = "model.layers.0.mlp.experts"
HEAD = {"lm_head.trellis": torch.ones(16, 8, 64).short()}
HEAD |= {"lm_head.suh": torch.ones(256).half(), "lm_head.svh": torch.ones(128).half()}
HEADERS = [
    ("experts-only", {f"{E}.1.up_proj.trellis": None}, f"{E}.1.up_proj.trellis' is missing"),
    ("experts-only", {f"{E}.1.up_proj.svh": None}, f"{E}.1.up_proj.svh' is missing"),
    ("experts-only", {f"{E}.0.up_proj.suh": torch.ones(256)}, "must be float16 [256]"),
    (
        "experts-only",
        {f"{E}.0.up_proj.trellis": torch.ones(16, 32, 40).short()},
        "2.5 bits a weight, which mcg",
    ),
    (
        "experts-only",
        {f"{E}.0.up_proj.trellis": torch.ones(16, 30, 64).short()},
        "multiples of 128",
    ),
    ("experts-only", {f"{E}.0.up_proj.mul1": torch.tensor(1).int()}, "one codebook"),
    ("experts-only", {f"{E}.0.up_proj.bias": torch.ones(512)}, "expert biases"),
    (
        "experts-only",
        {f"{E}.4.up_proj.suh": torch.ones(256).half()},
        "beyond config.json's 4 experts",
    ),
    ("experts-only", {"lm_head.suh": torch.ones(256).half()}, "lm_head.trellis' is missing"),
    (
        "experts-only",
        {"lm_head.weight": torch.ones(2, 2).to(torch.float8_e4m3fn)},
        "non_routed_quantization",
    ),
    ("hot", {f"{E}.2.up_proj.weight_scale": torch.ones(512, 16).byte()}, "must be uint8 [512, 8]"),
    ("experts-only", HEAD | {"lm_head.bias": torch.ones(5)}, "for each of 128 outputs"),
    ("hot", {f"{E}.2.up_proj.weight_scale": None}, "has a matrix that is not"),
    ("hot", {f"{E}.3.up_proj.pre_quant_scale": torch.ones(256)}, "per-channel input scales"),
    ("sliced-hot", {f"{E}.1.down_proj.rank3.trellis": None}, "down_proj.rank3.trellis' is missing"),
    (
        "sliced-hot",
        {f"{E}.1.{p}.rank3.trellis": None for p in packs.PROJECTIONS},
        "rank3.trellis' is missing",
    ),
    ("sliced-hot", {f"{E}.1.up_proj.rank2.mcg": None}, "no marker"),
    ("shared-h", {f"{E}.shared_h.up_proj.rank1.suh": None}, "up_proj.rank1.suh' is missing"),
]


@pytest.mark.parametrize(("name", "changes", "cause"), HEADERS, ids=[case[2] for case in HEADERS])
def test_a_bad_header_is_refused_at_opening(tmp_path, refused, name, changes, cause):
    pack = packs.PACKS[name]()
    pack.tensors = {key: it for key, it in (pack.tensors | changes).items() if it is not None}
    with refused(tmp_path, cause):
        open_checkpoint(pack.write(tmp_path))


@pytest.mark.parametrize("name", ["experts-only", "sliced-hot"])
@pytest.mark.parametrize("width", [256, 1024])
def test_a_config_with_another_width_is_refused(tmp_path, refused, name, width):
    pack = packs.PACKS[name]()
    pack.config["moe_intermediate_size"] = width
    with refused(tmp_path, f"{E}.0.gate_proj"):
        open_checkpoint(pack.write(tmp_path))


def test_a_marker_that_only_the_index_has_is_not_taken_for_3inst(tmp_path, refused, edit_tensors):
    marker = f"{E}.0.up_proj.mcg"
    shard = open_checkpoint(packs.experts_only().write(tmp_path)).tensors.path(marker)
    with edit_tensors(shard) as (tensors, _):
        del tensors[marker]
    with refused(f"{marker}' is missing"):
        open_checkpoint(tmp_path)


def test_a_missing_shard_is_named(tmp_path, refused):
    (packs.experts_only().write(tmp_path) / "model-1.safetensors").unlink()
    with refused("'model-1.safetensors' is missing"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("name", "tensor", "value", "cause"),
    [
        ("experts-only", "0.down_proj.trellis", 0, "run of zeros"),
        ("experts-only", "1.gate_proj.trellis", 0, "run of zeros"),
        ("experts-only", "0.up_proj.svh", torch.inf, "not finite"),
        ("experts-only", "0.up_proj.mcg", 7, "unknown codebook, 0x7"),
        ("hot", "2.up_proj.weight_scale", 255, "NaN"),
    ],
)
def test_bad_values_are_refused_by_loading_and_inspect(
    tmp_path, refused, name, tensor, value, cause
):
    pack = packs.PACKS[name]()
    flat = pack.tensors[f"{E}.{tensor}"].view(-1)
    flat[len(flat) // 2 :] = value
    checkpoint = open_checkpoint(pack.write(tmp_path))
    for read in (lambda: checkpoint.read_layer(0, Placement(1, 2)), lambda: summarize(checkpoint)):
        with refused(checkpoint.tensors.path(f"{E}.{tensor}"), tensor, cause):
            read()


@pytest.mark.parametrize(
    ("file", "maker"),
    [("exl3-layer-00003.safetensors", "b12x"), ("experts/exlr8-layer-003.bin", "EXLR8")],
)
def test_other_containers_are_refused_by_name(tmp_path, refused, file, maker):
    path = packs.experts_only().write(tmp_path) / file
    path.parent.mkdir(exist_ok=True)
    path.touch()
    with refused(tmp_path, maker):
        open_checkpoint(tmp_path)


def test_a_later_format_is_refused(tmp_path, refused):
    with refused("format_version is 99", "upgrade"):
        open_checkpoint(packs.experts_only(laguna_hybrid={"format_version": 99}).write(tmp_path))


def laguna(divisors, **config):
    """Each expert's up is stored divided by its number."""
    pack = packs.experts_only(model_type="laguna", mlp_layer_types=["sparse"], **config)
    for expert, divisor in enumerate(divisors):
        pack.tensors[f"{E}.{expert}.up_proj.svh"] /= divisor
    return pack


@pytest.mark.parametrize("divisor", [1, 128])
def test_the_ratio_of_gate_to_up_finds_the_factor(tmp_path, divisor):
    pack = laguna([divisor] * 4)
    assert error(pack, pack.write(tmp_path), tp=2, ep=2) < 10 * LIMITS["cpu"]
    assert open_checkpoint(tmp_path).up_scales == {0: divisor}


@pytest.mark.parametrize("divisors", [[11] * 4, [128, 1, 1, 1], [2048] * 4, [1 / 128] * 4])
def test_an_unclear_ratio_names_the_setting_that_settles_it(
    tmp_path, refused, monkeypatch, divisors
):
    laguna(divisors).write(tmp_path)
    with refused(tmp_path, "layer 0", UP_SCALE):
        open_checkpoint(tmp_path)
    monkeypatch.setenv(UP_SCALE, " 128")
    assert open_checkpoint(tmp_path).up_scales == {0: 128}
    monkeypatch.setenv(UP_SCALE, "64")
    with refused(f"{UP_SCALE} is '64'", "1 or 128"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize(
    "change",
    [{"model_type": "qwen3_moe"}, *({"laguna_hybrid": {"format_version": v}} for v in (2, 3))],
)
def test_no_factor_is_sought_where_none_can_occur(tmp_path, change):
    pack = laguna([128] * 4)
    pack.config |= change
    layer = open_checkpoint(pack.write(tmp_path)).read_layer(0)
    assert torch.equal(layer.tail[0].up.svh[0, 0], pack.tensors[f"{E}.0.up_proj.svh"])


def test_inspect_and_loading_agree_on_the_limits(tmp_path, refused, monkeypatch):
    checkpoint = open_checkpoint(packs.experts_only().write(tmp_path))
    for limit, value in [
        ("MAX_EXPERTS", 3),
        ("MAX_WIDTH", 384),
        ("MAX_HIDDEN", 128),
        ("MAX_SLICES", 0),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(f"sglang_laguna.ops.checks.{limit}", value)
            for read in (lambda: summarize(checkpoint), lambda: checkpoint.read_layer(0)):
                with refused("the kernels take"):
                    read()


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 2**70)
    | st.floats()
    | st.sampled_from(["", "3", "exl3", "²"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["0", "k", "bits"]), inner, max_size=2)
    ),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def sliced(tmp_path_factory):
    pack = packs.sliced_with_hot()
    pack.config["quantization_config"] = packs.EXL3 | {
        "non_routed_quantization": {},
        "codebook": "mcg",
    }
    pack.config |= {
        "laguna_hybrid": {"format_version": 2},
        "text_config": {},
        "transform_config": {},
    }
    return pack.write(tmp_path_factory.mktemp("fuzz")), pack.config


@settings(max_examples=400, deadline=None, derandomize=True)
@given(st.data(), JSON, st.booleans())
def test_fuzzed_descriptions_open_or_are_refused(sliced, data, value, is_sliced):
    folder, config = sliced
    files = {"config": config, "tier_bitmap": {"0": {"keep_nvfp4": [2], "k": [3] * 4}}}
    files = json.loads(json.dumps(files))
    if not is_sliced:
        del files["config"]["hybrid_tr3_tail"]
    node = files[data.draw(st.sampled_from(sorted(files)))]
    key = data.draw(st.sampled_from(sorted(node)))
    if isinstance(node[key], dict) and node[key] and data.draw(st.integers(0, 3)):
        node, key = node[key], data.draw(st.sampled_from(sorted(node[key])))
    node[key] = value
    for name, document in files.items():
        (folder / f"{name}.json").write_text(json.dumps(document))
    for weights in (False, True):
        with suppress(LagunaError):
            assert open_checkpoint(folder, weights=weights).expert_bytes() >= 0
