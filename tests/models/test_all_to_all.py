"""Each family's all-to-all branch, under SGLang's real dispatcher and a stand-in for DeepEP."""

import json
import re
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from sglang_laguna.errors import LagunaError
from sglang_laguna.models.families import FAMILIES
from sglang_laguna.testing.check import Reference, ask
from sglang_laguna.testing.dispatch import lossless_rows
from sglang_laguna.testing.network import free_port
from sglang_laguna.testing.tolerance import LOGPROB_LIMIT, ROW_LIMIT
from tests.backend import deepep
from tests.backend.in_process import bind_cpu_ranks, resolve, run_two_ranks
from tests.backend.models import edited_tensors
from tests.backend.test_parallel import serve_two_ranks
from tests.models import recipes, test_blocks, twins, writers
from tests.models.stand_ins import load_draft, worker

DEEPEP = "--moe-a2a-backend deepep"
X = lossless_rows(64, recipes.HIDDEN, torch.Generator().manual_seed(0))
# Slots 8 and 9 are replicas.
PLACEMENT = json.dumps({"physical_to_logical_map": [[5, 0, 3, 6, 1, 2, 7, 4, 0, 3]] * 2})
REPLICAS = f"--ep-num-redundant-experts 2 --init-expert-location {PLACEMENT.replace(' ', '')}"
PAD_HEADS = "sglang.srt.model_executor.model_runner.adjust_config_with_unaligned_cpu_tp"
QWEN3_MOE = recipes.Recipe(
    {"num_experts": recipes.EXPERTS, "moe_intermediate_size": recipes.WIDTH, "norm_topk_prob": True}
)
FP8 = "--deepep-dispatcher-output-dtype fp8"


def case(family, arguments="", mtp=False, usual=False):
    name = "-".join(filter(None, (family, "mtp" * mtp, arguments.partition(" ")[0].strip("-"))))
    marks = () if usual else pytest.mark.thorough
    return pytest.param((family, arguments, mtp), id=name, marks=marks)


@pytest.fixture
def model(request, tmp_path, monkeypatch):
    monkeypatch.setitem(recipes.RECIPES, "qwen3_moe", QWEN3_MOE)
    family, arguments, mtp = request.param
    pack, twin, _ = writers.write_family(family, "stock", tmp_path, mtp=mtp)
    reference = twins.load_draft(twin)[0] if mtp else twins.load(twin)
    return pack, arguments, mtp, test_blocks.transformers_block(reference, X)


@pytest.mark.in_sglang
@pytest.mark.parametrize(
    "model",
    [
        *(
            case(name)
            for name, family in FAMILIES.items()
            if family.all_to_all and name not in recipes.TOO_NEW
        ),
        case("glm4_moe", REPLICAS, usual=True),
        case("deepseek_v3", FP8, mtp=True, usual=True),
    ],
    indirect=True,
)
def test_two_ranks_give_the_block_of_transformers(model):
    bind_cpu_ranks()
    port = free_port()
    run_two_ranks(lambda rank: check_rank(*model, "cpu", rank, 2, port))


@pytest.mark.gpu
@pytest.mark.in_sglang
@pytest.mark.parametrize("model", [case("glm4_moe", usual=True)], indirect=True)
def test_one_rank_on_the_gpu_gives_the_block_of_transformers(model):
    check_rank(*model, "cuda", 0, 1, None)


@torch.no_grad()
def check_rank(pack, arguments, mtp, expected, device, rank, ranks, port):
    from sglang.srt.layers.dp_attention import set_is_extend_in_batch
    from sglang.srt.model_executor.forward_batch_info import ForwardMode

    deepep.install()
    # On the CPU, SGLang would pad DeepSeek-V4's one KV head to two, which its class refuses.
    # Qwen's linear attention needs the sizes that this step adds to the config.
    if "linear_num_value_heads" not in (pack / "config.json").read_text():
        mock.patch(PAD_HEADS, lambda config, *_: config).start()
    with worker(pack, device, f"{DEEPEP} --tp-size {ranks} {arguments}", rank, port) as runner:
        block = test_blocks.find_block(load_draft(runner).model if mtp else runner.model, 1 + mtp)
        for mode in (ForwardMode.EXTEND, ForwardMode.DECODE):
            set_is_extend_in_batch(mode.is_extend())
            batch = mock.Mock(forward_mode=mode, num_token_non_padded=None)
            for cut in (40, 0):  # then the first rank is idle
                own = slice(None) if ranks == 1 else (slice(cut), slice(cut, None))[rank]
                out = block(X[own].to(device, copy=True), forward_batch=batch).float().cpu()
                wanted = torch.tensor(expected)[own]
                assert out.shape == wanted.shape
                if len(out):
                    errors = (out - wanted).norm(dim=1) / wanted.norm(dim=1)
                    print(f"BLOCK rank {rank}, {mode.name}: median {errors.median():.4f}")
                    # In a few rows, rounding to bf16 flips the router's choice.
                    assert errors.quantile(0.9) < ROW_LIMIT
    wire = "fp8" if arguments == FP8 else "bf16"
    assert deepep.Buffer.used == {("normal", wire), ("low_latency", wire)}


@pytest.mark.server
@pytest.mark.thorough
def test_a_server_prefills_in_normal_mode_and_decodes_in_low_latency(serve, probe, tmp_path):
    pack, twin, _ = writers.write_family("glm4_moe", "stock", tmp_path)
    arguments = (*DEEPEP.split(), "--skip-tokenizer-init")
    path, env = [probe, Path(__file__).parents[2]], {"LAGUNA_PROBE_DEEPEP": "1"}
    (server,) = serve_two_ranks(serve, pack, "cpu", *arguments, path=path, env=env)
    error = Reference(twins.load(twin)).median_error(ask(server))
    print(f"SERVED with DeepEP's stand-in: {error:.4f}")
    assert error < LOGPROB_LIMIT
    forms = set(re.findall(r"deepep: (\w+ (?:bf16|fp8))", server.output()))
    assert forms == {"normal bf16", "low_latency bf16"}


@pytest.fixture
def packs(request, tmp_path):
    def write(family, mtp):
        (root := tmp_path / family).mkdir()
        return writers.write_family(family, "experts-only", root, mtp=mtp)[0]

    return [write(*each) for each in request.param]


@pytest.mark.in_sglang
@pytest.mark.parametrize(
    "packs", [[("glm4_moe", True), ("minimax_m2", False), ("qwen3_next", True)]], indirect=True
)
def test_what_would_not_work_is_refused_by_name(packs):
    glm, minimax, qwen = packs
    nixl = "--moe-a2a-backend nixl"
    resolve(glm, f"{nixl} --deepep-mode low_latency")
    draft = f"--speculative-draft-model-path {glm} --speculative-moe-a2a-backend deepep"
    unnamed_draft = "--speculative-algorithm EAGLE --speculative-moe-a2a-backend deepep"
    for pack, arguments, message in (
        (minimax, nixl, "nixl for minimax_m2, .*: use --moe-a2a-backend deepep or none"),
        (glm, nixl, "normal mode, which nixl lacks: use --deepep-mode low_latency"),
        (glm, f"{DEEPEP} --deepep-dispatcher-output-dtype nvfp4", "this wire: .* bf16 or fp8"),
        (glm, f"{DEEPEP} --enable-single-batch-overlap", "remove --enable-single-batch-overlap"),
        (glm, f"{DEEPEP} --dtype float16", "float16: use --dtype bfloat16"),
        (
            qwen,
            f"{unnamed_draft} --disable-radix-cache",
            "MTP layers: remove --speculative-moe-a2a-backend",
        ),
        (glm, draft, "MTP layers: remove --speculative-moe-a2a-backend"),
    ):
        with pytest.raises(LagunaError, match=message):
            resolve(pack, arguments)


@pytest.mark.in_sglang
@pytest.mark.parametrize("packs", [[("glm4_moe", False)]], indirect=True)
def test_normal_mode_without_deep_gemm_is_refused(packs):
    refused = pytest.raises(LagunaError, match="DeepGEMM off: use --deepep-mode low_latency")
    with refused, worker(packs[0], "cpu", DEEPEP):
        pass


@pytest.mark.in_sglang
@pytest.mark.parametrize("packs", [[("glm4_moe", "source")]], indirect=True)
def test_a_draft_that_sglang_cannot_dispatch_to_is_refused(packs):
    deepep.install()
    refused = pytest.raises(
        LagunaError, match=r"draft's .*: use --speculative-moe-a2a-backend none"
    )
    with worker(packs[0], "cpu", DEEPEP) as runner, refused:
        load_draft(runner)


@pytest.mark.in_sglang
@pytest.mark.parametrize("packs", [[("glm4_moe", False)]], indirect=True)
def test_a_class_that_sums_its_experts_terms_itself_is_refused(packs):
    from sglang.srt.layers.moe.ep_moe.layer import DeepEPMoE

    deepep.install()
    layer = partial(DeepEPMoE, no_combine=True)
    with (
        mock.patch("sglang.srt.models.glm4_moe.get_moe_impl_class", return_value=layer),
        pytest.raises(LagunaError, match="its own way: use --moe-a2a-backend none"),
        worker(packs[0], "cpu", DEEPEP),
    ):
        pass


@pytest.fixture
def with_kept_layer(tmp_path):
    pack, _, source = writers.write_family(
        "glm4_moe", "experts-only", tmp_path, first_k_dense_replace=0
    )
    plain, experts = load_file(source / "model.safetensors"), "model.layers.0.mlp.experts."
    with edited_tensors(pack) as tensors:
        for name in [name for name in tensors if name.startswith(experts)]:
            del tensors[name]
        tensors |= {name: it for name, it in plain.items() if name.startswith(experts)}
    return pack


@pytest.mark.in_sglang
def test_a_kept_layer_that_sglang_cannot_dispatch_to_is_refused(with_kept_layer):
    deepep.install()
    refused = pytest.raises(LagunaError, match=r"kept layer 0, .*: use --moe-a2a-backend none")
    with refused, worker(with_kept_layer, "cpu", DEEPEP):
        pass
