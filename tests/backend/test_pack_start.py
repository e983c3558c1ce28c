"""What SGLang is told of an EXL3 pack, and a worker's start on one."""

import io
import logging
import os
import shutil
from contextlib import redirect_stderr
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from sglang_laguna.backend import FLAG
from sglang_laguna.checkpoint.nvfp4_layouts import MODELOPT
from sglang_laguna.demo.run import MODEL
from sglang_laguna.errors import LagunaError
from sglang_laguna.ops.reference import reference_moe
from sglang_laguna.storage.files import read_json, write_json
from sglang_laguna.testing.packs import write_experts_only
from sglang_laguna.testing.writers import write_hybrid, write_stock
from tests.backend.in_process import resolve, start_worker
from tests.backend.models import edited_tensors
from tests.checkpoint.packs import GOLDEN, SLICED

pytestmark = pytest.mark.in_sglang

RUNNER = "sglang.srt.model_executor.model_runner"
WHOLE_EXPERTS = replace(MODEL, slices=1)
BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def change_config(folder, **changes):
    write_json(folder / "config.json", read_json(folder / "config.json") | changes)


def write_sliced(folder):
    """With the description of its NVFP4 source, in both places."""
    write_stock(replace(WHOLE_EXPERTS, flavour=MODELOPT), folder)
    stale = read_json(folder / "config.json")["quantization_config"] | {"ignore": []}
    for shard in folder.glob("*.safetensors"):
        shard.unlink()
    write_experts_only(replace(WHOLE_EXPERTS, flavour=MODELOPT), folder)
    change_config(folder, hybrid_tr3_tail=SLICED, quantization_config=stale, laguna_hybrid=None)


def test_without_the_flag_the_message_names_it(tmp_path):
    write_sliced(tmp_path)
    for folder in (GOLDEN / "packs/laguna-mul1", tmp_path):
        with pytest.raises(LagunaError, match=f"{folder}/config.json .* add {FLAG}"):
            resolve(folder, flag="")


@pytest.mark.parametrize(
    "kind", ["folded rotation", "mixed precision", "other names", "ModelOpt's other names"]
)
def test_sglang_takes_the_descriptions_that_we_accept_of_a_base(tmp_path, kind):
    rotation = {"apply": [{"targets": ["Linear"], "location": "weight_input"}], "type": "hadamard"}
    layers = {
        MODEL.spec.experts_module(at): {"quant_algo": "NVFP4", "group_size": 16} for at in (1, 2)
    }
    model, changes = {
        "folded rotation": (MODEL, {"transform_config": {"config_groups": {"R1": rotation}}}),
        "mixed precision": (
            replace(MODEL, flavour=MODELOPT),
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers},
        ),
        # As where SGLang's class does not call its 16-bit modules what the checkpoint does.
        "other names": (MODEL, {"ignore": ["attention"]}),
        "ModelOpt's other names": (replace(MODEL, flavour=MODELOPT), {"ignore": ["attention"]}),
    }[kind]
    write_hybrid(model, tmp_path)
    (tmp_path / "hf_quant_config.json").unlink(missing_ok=True)
    described = read_json(tmp_path / "config.json")["quantization_config"]
    change_config(tmp_path, quantization_config=described | changes)
    with mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)):
        layer = start_worker(tmp_path).model.model.layers[1]
    assert type(layer.mlp.experts.quant_method).__name__ == "HybridMoeMethod"
    stored = model.layer_tensors(1)["model.layers.1.self_attn.o_proj.weight"]
    assert torch.equal(layer.self_attn.o_proj.weight, stored)


def test_a_draft_is_the_checkpoints_own_however_its_path_is_spelled(tmp_path):
    from sglang.srt.arg_groups.overrides import resolving_view

    pack = GOLDEN / "packs/glm4-mcg"
    (tmp_path / "link").symlink_to(pack)
    os.environ["HOME"] = str(tmp_path)
    for path in (f"{pack}/", tmp_path / "link", "~/link"):
        arguments = resolving_view(resolve(pack, f"--speculative-draft-model-path {path}"))
        assert arguments.speculative_draft_model_path == str(pack)


def test_a_draft_from_another_pack_is_refused(tmp_path):
    write_sliced(tmp_path)
    for draft in (GOLDEN / "packs/laguna-mul1", tmp_path):
        with pytest.raises(LagunaError, match=r"another checkpoint: remove --speculative-draft"):
            resolve(GOLDEN / "packs/glm4-mcg", f"--speculative-draft-model-path {draft}")


def test_a_config_that_sglang_cannot_decode_is_refused_saying_how_to_save_it(tmp_path):
    config = shutil.copytree(GOLDEN / "packs/glm4-mcg", tmp_path / "pack") / "config.json"
    text = config.read_text()
    for encoding in ("utf-8-sig", "utf-16"):
        config.write_text(text, encoding)
        with pytest.raises(LagunaError, match=f"{config}: .* UTF-8 without a byte-order mark"):
            resolve(config.parent)


def test_w4a16_experts_do_not_make_sglang_want_its_own_runner_on_sm100(tmp_path):
    from sglang.srt.arg_groups.model_overrides.qwen3_moe import _qwen3_moe_family_overrides
    from sglang.srt.arg_groups.overrides import model_config_of
    from sglang.srt.runtime_context import override_platform

    folder = shutil.copytree(GOLDEN / "packs/qwen3-mixed", tmp_path / "pack")
    module = "model.layers.1.self_attn.o_proj"
    make_block_fp8(folder, module, [])
    w4a16 = {"quant_algo": "W4A16_NVFP4", "group_size": 16}
    layers = {f"model.layers.{at}.mlp.experts": w4a16 for at in (0, 1)} | {module: w4a16}
    rest = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    change_config(
        folder, quantization_config={"quant_method": "exl3", "non_routed_quantization": rest}
    )
    server_args = resolve(folder, "--quantization modelopt_mixed")
    config = model_config_of(server_args).hf_config
    assert config.quantization_config["quantized_layers"][module] == w4a16
    with override_platform(is_sm100=True):
        assert "moe_runner_backend" not in _qwen3_moe_family_overrides(server_args, config)
        config.quantization_config = rest
        with pytest.raises(ValueError, match="W4A16_NVFP4 MoE layers require"):
            _qwen3_moe_family_overrides(server_args, config)


def test_a_dispatcher_that_sglang_imposes_is_not_blamed_on_a_flag(folder):
    from sglang.srt.arg_groups import overrides
    from sglang.srt.arg_groups.model_overrides.minimax_m3 import _minimax_m3_overrides
    from sglang.srt.runtime_context import override_platform
    from sglang.srt.server_args import prepare_server_args

    from sglang_laguna.backend import launch

    def resolve_as_for_minimax(server_args):
        config = SimpleNamespace(quantization_config=None)
        overrides.declare_resolution(server_args, "model", quantization="minimax_m3_nvfp4")
        overrides.declare_resolution(server_args, "defaults", moe_a2a_backend="none")
        with override_platform(is_blackwell=True):
            chosen = _minimax_m3_overrides(server_args, config)
        overrides.declare_resolution(server_args, "model", **chosen)

    resolve(folder)
    server_args = prepare_server_args(
        ["--model-path", str(folder), "--device", "cpu", *FLAG.split()]
    )
    with pytest.raises(LagunaError, match="megamoe, which SGLang chooses on Blackwell"):
        launch.resolve_arguments(resolve_as_for_minimax, server_args)


def test_a_stale_description_does_not_reach_sglang(tmp_path):
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    write_sliced(tmp_path)
    runner = start_worker(tmp_path)
    assert runner.model_config.quantization is None
    x, ids, weights = (
        torch.randn(4, MODEL.hidden).bfloat16(),
        torch.arange(16).view(4, 4),
        torch.rand(4, 4),
    )
    out = runner.model.model.layers[1].mlp.experts(x, StandardTopKOutput(weights, ids, None))
    torch.testing.assert_close(
        out, reference_moe(x, weights, ids, WHOLE_EXPERTS.layer_weights(1)).bfloat16()
    )


def make_block_fp8(folder, module, plain):
    with edited_tensors(folder) as tensors:
        for suffix in ("trellis", "suh", "svh", "mul1"):
            del tensors[f"{module}.{suffix}"]
        tensors[f"{module}.weight"] = codes = torch.randn(256, 256).to(torch.float8_e4m3fn)
        tensors[f"{module}.weight_scale_inv"] = torch.full((2, 2), 0.25)
    rest = BLOCK_FP8 | {"modules_to_not_convert": plain}
    change_config(
        folder, quantization_config={"quant_method": "exl3", "non_routed_quantization": rest}
    )
    return codes


def test_fp8_outside_the_experts_stays_with_sglang_and_a_trellis_does_not(tmp_path):
    folder = shutil.copytree(GOLDEN / "packs/laguna-mul1", tmp_path / "pack")
    codes = make_block_fp8(folder, "model.layers.1.self_attn.o_proj", ["g_proj"])
    from sglang.srt.layers.quantization.fp8 import Fp8LinearMethod

    with (
        mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
        mock.patch.object(Fp8LinearMethod, "process_weights_after_loading"),  # repacks on a GPU
    ):
        attention = start_worker(folder).model.model.layers[1].self_attn
    assert isinstance(attention.o_proj.quant_method, Fp8LinearMethod)
    assert torch.equal(attention.o_proj.weight.view(torch.uint8), codes.view(torch.uint8))
    assert attention.o_proj.weight_scale_inv.eq(0.25).all()
    assert type(attention.qkv_proj.quant_method).__name__ == "PackedLinearMethod"


def test_block_fp8_elsewhere_does_not_make_the_experts_need_whole_blocks(tmp_path):
    """Their width is 192, as a rank's even share of 768 would be at TP4."""
    from sglang.srt.layers.quantization.fp8 import Fp8LinearMethod

    folder = shutil.copytree(GOLDEN / "packs/qwen3-mixed", tmp_path / "pack")
    make_block_fp8(folder, "model.layers.1.self_attn.o_proj", ["gate"])
    with (
        mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
        mock.patch.object(Fp8LinearMethod, "process_weights_after_loading"),
        # On the CPU alone, SGLang would widen the experts to whole blocks.
        mock.patch(f"{RUNNER}.adjust_config_with_unaligned_cpu_tp", lambda config, *_: config),
    ):
        runner = start_worker(folder)
    runner.model.model.layers[0].mlp.experts.quant_method = None  # as a kept layer's is not ours
    with mock.patch(f"{RUNNER}.check_quantized_moe_compatibility") as sglangs_check:
        runner.check_quantized_moe_compatibility()
    sglangs_check.assert_called_once()


def test_a_whole_16_bit_layer_is_kept_and_a_whole_nvfp4_one_is_hot(tmp_path):
    write_experts_only(
        replace(WHOLE_EXPERTS, sparse_layers=3, kept_layers=(2, 3), bf16_layers=(3,)), tmp_path
    )
    with mock.patch.object(logging.getLogger("sglang_laguna.backend.worker"), "info") as log:
        layers = start_worker(tmp_path).model.model.layers
    assert " layers=2 kept_layers=1 hot_experts=20 tail_experts=12 " in log.call_args.args[-1]
    assert type(layers[3].mlp.experts.quant_method).__name__ == "UnquantizedFusedMoEMethod"


@pytest.mark.parametrize("layout", ["stock", "sliced"])
def test_dummy_weights_need_only_the_descriptions(tmp_path, layout):
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    if layout == "stock":
        shutil.copytree(GOLDEN / "packs/laguna-mul1", tmp_path, dirs_exist_ok=True)
    else:
        write_sliced(tmp_path)
    for shard in tmp_path.glob("model*"):
        shard.unlink()
    experts = start_worker(tmp_path, "--load-format dummy").model.model.layers[1].mlp.experts
    routes = StandardTopKOutput(torch.ones(8, 1), torch.arange(8)[:, None], None)
    out = experts(torch.randn(8, MODEL.hidden).bfloat16(), routes)
    assert out.isfinite().all() and out.abs().sum(1).min() > 0


@pytest.mark.parametrize(("is_sm120", "runner"), [(True, "flashinfer_cutlass"), (False, "auto")])
def test_a_modelopt_draft_gets_the_runner_that_stock_sglang_would_use(
    folder, tmp_path, is_sm120, runner
):
    from sglang.srt.arg_groups import overrides

    write_stock(replace(MODEL, flavour=MODELOPT), tmp_path / "draft")
    with mock.patch.object(type(overrides.get_platform()), "is_sm120", is_sm120, create=True):
        server_args = resolve(folder, f"--speculative-draft-model-path {tmp_path / 'draft'}")
    assert overrides.resolving_view(server_args).speculative_moe_runner_backend == runner


@pytest.mark.parametrize(
    "reader",
    [
        "weight_updater._unsupported_derived_weight_cache_error",
        "weight_exporter.WeightExporter._weight_export_unsupported_reason",
    ],
)
def test_a_private_attribute_that_sglang_no_longer_reads_stops_the_worker(folder, reader):
    with (
        mock.patch(f"sglang.srt.model_executor.model_runner_components.{reader}", lambda _: None),
        pytest.raises(LagunaError, match=f"{reader} did not apply"),
    ):
        start_worker(folder)


def test_a_renamed_argument_is_not_passed_over():
    from sglang_laguna.backend import compat

    with mock.patch("sglang.__version__", "9.0"):
        with pytest.raises(LagunaError, match=r"ServerArgs\.enable_eplb"):
            compat.argument(object(), "enable_eplb", False)
        assert compat.argument(object(), "enable_pdmux", False) is False  # gone in 1.0.1


def test_one_bar_counts_the_tail_of_the_layers_that_the_first_rank_builds(folder):
    from sglang_laguna.backend.residence import Residence
    from sglang_laguna.backend.source import ExpertSource
    from sglang_laguna.checkpoint.hybrid import open_checkpoint
    from sglang_laguna.checkpoint.placement import Placement

    for layers, rank, shown in [((1, 2), 0, "24/24"), ((2,), 0, "12/12"), ((1, 2), 1, None)]:
        source = ExpertSource(open_checkpoint(folder), dummy=False, residence=Residence())
        source.placements = dict.fromkeys(layers, Placement(rank, 2))
        with redirect_stderr(io.StringIO()) as text:
            for layer in layers:
                source.read(layer, torch.device("cpu"))
        assert shown in text.getvalue() if shown else text.getvalue() == ""


def test_mxfp8_outside_the_experts_does_not_take_the_runner_away(folder):
    """As for MiniMax-M3, where SGLang takes its `quantization` from the config."""
    from sglang.srt.arg_groups import overrides
    from sglang.srt.arg_groups.model_override_base import model_config_of
    from sglang.srt.server_args import prepare_server_args

    from sglang_laguna.backend import NAME, launch

    def resolve_as_sglang_does(server_args):
        model_config_of(server_args)  # which it reads first, and keeps
        overrides.declare_resolution(server_args, "model", quantization="mxfp8")
        view = overrides.resolving_view(server_args)
        chosen = overrides._moe_runner_backend_quant_constraints(view)
        assert chosen["moe_runner_backend"] != NAME
        overrides.declare_resolution(server_args, "quantization", **chosen)

    resolve(folder)
    server_args = prepare_server_args(
        ["--model-path", str(folder), "--device", "cpu", *FLAG.split()]
    )
    launch.resolve_arguments(resolve_as_sglang_does, server_args)
    assert overrides.resolving_view(server_args).moe_runner_backend == NAME


@pytest.mark.parametrize(("pack", "activations"), [("laguna-mul1", "int8"), ("glm4-mcg", "16-bit")])
def test_the_log_says_whether_int8_is_used(pack, activations):
    os.environ["LAGUNA_HYBRID_ACTIVATIONS"] = "int8"
    logger = logging.getLogger("sglang_laguna.backend.worker")
    with mock.patch.object(logger, "info") as log, mock.patch.object(logger, "warning") as warn:
        start_worker(GOLDEN / "packs" / pack)
    assert log.call_args.args[-1].endswith(f" activations={activations}")
    assert warn.called == (activations == "16-bit")


def test_a_compiler_that_cannot_build_and_a_bad_setting_stop_the_launch_before_a_download(tmp_path):
    os.environ["LAGUNA_HYBRID_CACHE_DIR"] = str(tmp_path)
    with (
        mock.patch("sglang_laguna.storage.hub.Snapshot.open", side_effect=AssertionError),
        mock.patch("torch.cuda.is_available", return_value=True),
        mock.patch("sglang_laguna.ops.cuda.card_arch", return_value=999),
    ):
        with pytest.raises(LagunaError, match="nvcc"):
            resolve("owner/name", device="cuda")
        os.environ["LAGUNA_HYBRID_ACTIVATIONS"] = "fp8"
        with pytest.raises(LagunaError, match="must be fp16 or int8"):
            resolve("owner/name")
