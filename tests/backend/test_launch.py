"""What stops the launching process, before any worker starts."""

import logging
import os
import shutil
import sys
from importlib.metadata import version
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from sglang_laguna.backend import FLAG
from sglang_laguna.checkpoint.layouts.published.tail import tail_path
from sglang_laguna.checkpoint.markers import UNFINISHED_MARKER
from sglang_laguna.demo.run import MODEL
from sglang_laguna.errors import LagunaError
from sglang_laguna.storage.files import read_json, write_json
from sglang_laguna.testing.writers import write_dequantized
from tests.backend.in_process import load_model, publish, resolve
from tests.backend.models import write_family
from tests.checkpoint.packs import GOLDEN

pytestmark = pytest.mark.in_sglang

ONLINE = {"config_groups": {"R4": {"apply": [{"location": "input"}]}}}
REFUSED = {
    "--enable-eplb --cpu-offload-gb 4": "moving offloaded experts",
    "--enable-eplb --enable-deterministic-inference": "equal bits",
    "--ep-dispatch-algorithm fake": "choice between replicas",
    "--elastic-ep-backend mooncake": "elastic",
    "--moe-a2a-backend deepep": "all-to-all",
    "--moe-a2a-backend deepep_v2": "all-to-all",
    "--moe-a2a-backend mori": "all-to-all",
    "--dwdp-size 2": "other ranks' experts",
    "--lora-target-modules q_proj down_proj": "LoRA on experts",
    "--lora-target-modules all": "LoRA on experts",
    "--enforce-shared-experts-fusion": "fused shared experts",
    "--enable-waterfill": "fused shared experts",
    "--offload-group-size 2": "offloading",
    "--enable-paged-experts": "offloading",
    "--kt-weight-path experts": "offloading",
    "--checkpoint-engine-wait-weights-before-ready": "weight updates",
    "--custom-weight-loader my.loader": "weight updates",
    "--enable-memory-saver": "weight updates",
    "--startup-weight-load-mode overlap": "after graph capture",
    "--weight-cache-mode daemon": "weight cache",
    "--load-format sharded_state": "load format",
    "--model-impl transformers": "model implementations",
    "--enable-torch-compile": "torch.compile",
    "--enable-fused-qk-norm-rope --json-model-override-args "
    '{"rope_scaling":{"rope_type":"linear","factor":2.0}}': "scaled RoPE",
    "--enable-nvidia-megakernel": "whole-model",
    "--enable-two-batch-overlap": "two batches",
    **(
        {"--enable-pdmux": "two batches"}
        if version("sglang").startswith("0.")
        else {"--cuda-graph-persistence load": "an earlier start"}
    ),
    "--device xpu": "this device",
    "--dtype float32 --device cuda": "fp32",
    "--use-ray": "Ray",
    "--speculative-moe-runner-backend laguna_hybrid": "draft",
}


def test_unsupported_flags_are_refused_by_name(folder):
    resolve(folder, "--device cpu:0")
    for arguments, feature in REFUSED.items():
        flag = arguments.split()[0]
        with pytest.raises(LagunaError, match=f"does not support .*{feature}.*: .*{flag}"):
            resolve(folder, arguments)


def test_a_tier_setting_beside_a_pack_is_logged():
    os.environ["LAGUNA_HYBRID_TIER"] = "TR3"
    with mock.patch.object(logging.getLogger("sglang_laguna.backend.launch"), "warning") as warn:
        resolve(GOLDEN / "packs/qwen3-mixed")
    assert warn.call_args.args[-1].startswith("LAGUNA_HYBRID_TIER is ignored")


def test_mtp_layers_load_in_the_models_format():
    from sglang_laguna.backend.refusals import check_draft_format

    def check(load_format, draft_format, draft=None):
        arguments = mock.Mock(model_path="pack", speculative_draft_model_path=draft)
        arguments.load_format, arguments.speculative_draft_load_format = load_format, draft_format
        check_draft_format(arguments)

    check("dummy", None)
    check("auto", "safetensors")
    check("auto", "pt", "another")
    for given in ("auto", "sharded_state"), ("auto", "dummy", "pack"), ("dummy", "auto"):
        with pytest.raises(LagunaError, match="remove --speculative-draft-load-format"):
            check(*given)


def test_rocm_is_refused(folder):
    with (
        mock.patch.object(torch.version, "hip", "6.4"),
        pytest.raises(LagunaError, match="ROCm"),
    ):
        resolve(folder)


def test_a_tp_size_that_splits_a_rotation_is_refused(folder):
    resolve(folder, "--tp-size 2")
    with pytest.raises(LagunaError, match=r"\b1\b.*\b2\b"):
        resolve(folder, "--tp-size 4")


def test_a_tp_size_that_does_not_divide_the_heads_is_refused(folder):
    with pytest.raises(LagunaError, match="heads cannot be divided over 4 ranks; use --tp-size 2"):
        resolve(folder, "--tp-size 4 --ep-size 2")
    resolve(folder, "--tp-size 4 --ep-size 2 --attn-dp-size 2")


def test_an_ep_size_that_does_not_divide_the_experts_is_refused(folder):
    with pytest.raises(LagunaError, match="change --ep-size"):
        resolve(folder, "--tp-size 3 --ep-size 3")
    with pytest.raises(LagunaError, match="17 experts and replicas; change --ep-size"):
        resolve(folder, "--tp-size 2 --ep-size 2 --ep-num-redundant-experts 1")


def test_a_modelscope_id_is_not_looked_for_on_another_hub(folder):
    os.environ["SGLANG_USE_MODELSCOPE"] = "1"
    with pytest.raises(LagunaError, match="ModelScope"):
        resolve("owner/name")


def change_json(path, change):
    document = read_json(path)
    change(document)
    write_json(path, document)


def test_a_faulty_checkpoint_stops_the_launch_with_its_file_and_cause(folder, tmp_path):
    tier_map = "tail/laguna-tr3-tier-map.json"
    tail = tail_path(folder / "tail", "TR3", 1, MODEL.tier_map().layers[1].tail[0])
    tail = str(tail.relative_to(folder))

    def edit(change):
        return lambda path: change_json(path, change)

    faults = [
        (tier_map, "coverage", edit(lambda it: it["coverage_gate"].update(passed=False))),
        (tier_map, "budget", edit(lambda it: it["bit_budget"].update(tail_weight_bits=2))),
        (tier_map, "layer 2", edit(lambda it: it["layers"].pop("2"))),
        ("config.json", "gelu", edit(lambda it: it.update(hidden_act="gelu"))),
        (
            "config.json",
            "transform_config",
            edit(lambda it: it["quantization_config"].update(transform_config=ONLINE)),
        ),
        (tail, "missing", os.remove),
        (tail, "truncated", lambda path: os.truncate(path, 5000)),
        ("", "unfinished", lambda path: (path / UNFINISHED_MARKER).touch()),
    ]
    for number, (name, cause, damage) in enumerate(faults):
        copy = shutil.copytree(folder, tmp_path / str(number))
        damage(copy / name)
        with pytest.raises(LagunaError, match=f"^{copy / name}: .*{cause}") as caught:
            resolve(copy)
        assert "\n" not in str(caught.value)


def test_a_compacted_base_on_another_backend_names_the_flag(folder):
    for flag in ("", "--moe-runner-backend triton"):
        with pytest.raises(LagunaError, match=f"config.json .* add {FLAG}"):
            resolve(folder, flag=flag)


def test_a_home_relative_path_is_expanded(folder):
    from sglang.srt.arg_groups.overrides import resolving_view

    os.environ["HOME"] = str(folder.parent)
    assert resolving_view(resolve(f"~/{folder.name}")).model_path == str(folder)


def test_another_backend_gets_an_unpatched_sglang(tmp_path):
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE

    write_dequantized(MODEL, tmp_path, torch.bfloat16)
    build_layer = FusedMoE.__init__
    server_args = resolve(tmp_path, flag="")
    publish(server_args)
    experts = load_model(server_args).model.model.layers[1].mlp.experts

    assert type(experts.quant_method).__name__ == "UnquantizedFusedMoEMethod"
    assert FusedMoE.__init__ is build_layer
    assert "sglang_laguna.backend.worker" not in sys.modules
    assert not torch.cuda.is_initialized()


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_moe"])
def test_without_the_plugin_the_stock_loader_trips_on_the_guard(family, tmp_path):
    """These models do not notice absent experts, as the load without the guard shows."""
    from sglang.srt.model_loader.loader import DefaultModelLoader

    os.environ["SGLANG_PLUGINS"] = "none"
    write_family(family, tmp_path / "hybrid", tmp_path / "dequantized")
    server_args = resolve(tmp_path / "hybrid", flag="")
    publish(server_args)
    with (
        mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
        mock.patch.object(DefaultModelLoader, "postprocess_weights"),  # repacks on a GPU
        mock.patch.object(DefaultModelLoader, "load_weights_only"),
    ):
        model = load_model(server_args).model
    tensors = load_file(tmp_path / "hybrid/model.safetensors")
    model.load_weights(item for item in tensors.items() if item[1].shape != (3,))
    with pytest.raises((IndexError, RuntimeError, ValueError)):
        model.load_weights(tensors.items())


def test_a_mistyped_setting_is_logged(folder):
    logger = logging.getLogger("sglang_laguna.backend.launch")
    with (
        mock.patch.dict(os.environ, LAGUNA_HYBRID_TEIR="TR2"),
        mock.patch.object(logger, "warning") as warn,
    ):
        resolve(folder)
    assert warn.call_args.args[-1].endswith("The nearest is LAGUNA_HYBRID_TIER.")
