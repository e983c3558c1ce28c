"""A draft that does not come from the served checkpoint."""

import re
from dataclasses import replace
from unittest import mock

import pytest
import torch

from sglang_laguna.demo.run import MODEL
from sglang_laguna.errors import LagunaError
from sglang_laguna.storage.files import read_json
from sglang_laguna.testing.check import Reference
from tests.backend import foreign_drafts
from tests.backend.foreign_drafts import HIDDEN, KINDS, STEPS
from tests.backend.in_process import start_worker
from tests.backend.models import edited_tensors
from tests.backend.test_linears import QWEN
from tests.backend.test_speculative import check_output
from tests.models import twins, writers
from tests.models.stand_ins import load_draft, worker
from tests.models.test_beside_fp8 import AFTER_LOADING

HOOKS = "sglang.srt.arg_groups.speculative_hook"
TARGET = read_json(QWEN / "config.json")


def loader(draft, folder):
    """Starts the target. The function that it returns loads the draft with other tensors."""
    for needs_a_gpu in (AFTER_LOADING, f"{HOOKS}._handle_dflash", f"{HOOKS}._handle_dspark"):
        mock.patch(needs_a_gpu).start()
    runner = start_worker(QWEN, f"{draft.write(folder)} --speculative-num-draft-tokens 3")

    def load(tensors):
        replace(draft, tensors=tensors).write(folder)
        return load_draft(runner).model

    return load


def without(tensors, name):
    return {key: tensor for key, tensor in tensors.items() if key != name}


def as_parameter(name):
    """What SGLang calls the parameter that a stored tensor fills, as a pattern."""
    name = re.sub(r"experts\.\d+\.down_proj\.", "experts.w2_", name)
    name = re.sub(r"experts\.\d+\.\w+\.", "experts.w13_", name)
    name = re.sub(r"\b(gate|up)_proj", "gate_up_proj", re.sub(r"\b[qkv]_proj", "qkv_proj", name))
    return re.escape(name.replace("midlayer", "layers.0"))


@pytest.mark.in_sglang
@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(it, marks=() if it in ("eagle3", "in_fp8") else pytest.mark.thorough)
        for it in KINDS
    ],
)
def test_each_tensor_is_needed_or_known_to_be_spare(kind, tmp_path):
    draft = KINDS[kind](TARGET)
    load = loader(draft, tmp_path)
    load(draft.tensors)
    for name in draft.tensors:
        if name in draft.spare:
            load(without(draft.tensors, name))
            continue
        with pytest.raises(LagunaError, match=f"lacks a tensor of (model.)?{as_parameter(name)},"):
            load(without(draft.tensors, name))

    norm = next(name for name in draft.tensors if "post_attention" in name)
    later_layer = re.sub(r"layers\.0|midlayer", "layers.1", norm)
    unknown = norm.replace("post_attention", "post_mlp")
    bias = norm.replace("post_attention_layernorm.weight", "self_attn.o_proj.bias")
    for name in (later_layer, unknown, bias):
        with pytest.raises(LagunaError, match=f"(no use for|could not take) {name}"):
            load(draft.tensors | {name: torch.ones(HIDDEN).bfloat16()})


@pytest.mark.in_sglang
def test_an_eagle_without_a_bias_gets_none(tmp_path):
    draft = foreign_drafts.eagle(TARGET)
    load, bias = loader(draft, tmp_path), torch.randn(HIDDEN).bfloat16()
    assert not load(draft.tensors).model.fc.bias.any()
    assert torch.equal(load(draft.tensors | {"fc.bias": bias}).model.fc.bias, bias)


@pytest.mark.in_sglang
def test_eagle3_keeps_an_ordinary_token_map_and_takes_no_wider_matrix(tmp_path):
    draft = foreign_drafts.eagle3(TARGET)
    load = loader(draft, tmp_path)
    tokens = load(draft.tensors).hot_token_id
    assert type(tokens) is torch.Tensor and tokens.tolist() == list(range(0, 256, 2))
    name = "midlayer.mlp.up_proj.weight"
    with pytest.raises(LagunaError, match=f"{name} has the shape"):
        load(draft.tensors | {name: draft.tensors[name].repeat(2, 1)})


@pytest.fixture
def with_its_source(request, tmp_path):
    return writers.write_family(request.param, "stock", tmp_path, mtp=True)[::2]


@pytest.mark.in_sglang
@pytest.mark.parametrize(
    "with_its_source",
    [
        "glm4_moe",
        *(
            pytest.param(family, marks=pytest.mark.thorough)
            for family in ("deepseek_v3", "qwen3_next", "glm5_next", "deepseek_v4", "qwen4_exp")
        ),
    ],
    indirect=True,
)
def test_the_mtp_layer_of_another_checkpoint(with_its_source):
    """Many packs leave theirs out, and people then take the source's."""
    pack, source = with_its_source
    flags = f"--speculative-algorithm EAGLE --speculative-draft-model-path {source} {STEPS}"
    with worker(pack, "cpu", flags) as runner:
        load_draft(runner)
        with edited_tensors(source) as tensors:
            del tensors[next(name for name in tensors if re.search("enorm|norm_embedding", name))]
        with pytest.raises(LagunaError, match=r"lacks a tensor of \S*(enorm|norm_embedding)"):
            load_draft(runner)


@pytest.mark.gpu
@pytest.mark.server
@pytest.mark.parametrize("kind", KINDS)
def test_a_whole_draft_is_served(kind, checkpoint, serve, probe, tmp_path):
    arguments = ("--fp8-gemm-backend", "triton")
    if kind in ("dflash", "dspark"):  # GLM's class does not feed these
        pack, reference = checkpoint(MODEL)
    else:
        pytest.importorskip("flash_mla", reason="EAGLE imports it whatever the attention backend")
        pack, twin, _ = writers.write_family("glm4_moe", "stock", tmp_path, num_hidden_layers=4)
        reference, arguments = Reference(twins.load(twin)), (*arguments, "--skip-tokenizer-init")
    flags = KINDS[kind](read_json(pack / "config.json")).write(tmp_path / "draft").split()
    env = {"LAGUNA_PROBE_GREEDY_DFLASH": "1"}
    check_output(serve(pack, "cuda", *flags, *arguments, path=[probe], env=env), reference)
