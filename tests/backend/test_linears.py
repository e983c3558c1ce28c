"""Packed linears in a worker, against the weights that exllamav3's formats give when decoded."""

import logging
import os
import shutil
from itertools import product
from unittest import mock

import pytest
import torch

from sglang_laguna.backend import NAME
from sglang_laguna.checkpoint.hybrid import open_checkpoint
from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.codebooks import MCG
from sglang_laguna.formats.encodings import Trellis
from sglang_laguna.formats.synthetic import random_exl3
from sglang_laguna.models.spec import PROJECTIONS, model_spec
from sglang_laguna.storage.files import read_json, save_tensors, write_json
from sglang_laguna.testing.packs import matrix_tensors
from sglang_laguna.testing.tolerance import OVERALL_LIMIT
from tests.backend.in_process import load_model, publish, resolve, start_worker
from tests.backend.models import edited_tensors
from tests.backend.test_pack_start import RUNNER, change_config
from tests.checkpoint.packs import GOLDEN
from tests.models import writers
from tests.models.stand_ins import ARGUMENTS

pytestmark = pytest.mark.in_sglang

QWEN = GOLDEN / "packs/qwen3-mixed"
ATTENTION = "model.layers.1.self_attn"
X = torch.randn(5, 256, generator=torch.Generator().manual_seed(0)).bfloat16()


@pytest.fixture
def pack(tmp_path):
    return shutil.copytree(QWEN, tmp_path / "pack")


def decoded(folder, *modules):
    dense = open_checkpoint(folder).layout.dense
    return torch.cat([dense[module].decode("cpu", torch.float32) for module in modules])


def assert_near(found, expected):
    assert found.shape == expected.shape
    assert (found.float().cpu() - expected).norm() < OVERALL_LIMIT * expected.norm()


def put(tensors, module, replacement):
    for name in [name for name in tensors if name.startswith(f"{module}.")]:
        del tensors[name]
    tensors.update(replacement)


def put_trellis(tensors, module, outputs, inputs, bits=4):
    matrix = random_exl3((), inputs, outputs, Trellis(bits, MCG), torch.Generator().manual_seed(0))
    put(tensors, module, matrix_tensors(module, matrix))
    return matrix.dequantize()


def start_logged(folder, arguments="", device="cpu"):
    with mock.patch.object(logging.getLogger("sglang_laguna.backend.worker"), "info") as log:
        runner = start_worker(folder, arguments, device)
    return runner.model, dict(field.split("=") for field in log.call_args.args[-1].split())


@torch.no_grad()
def test_a_fused_module_of_two_rates_16_bits_and_biases(pack, device):
    query = decoded(pack, f"{ATTENTION}.q_proj")
    value = (torch.randn(128, 256) / 16).half()
    with edited_tensors(pack) as tensors:
        key = put_trellis(tensors, f"{ATTENTION}.k_proj", 128, 256, bits=6)
        put(tensors, f"{ATTENTION}.v_proj", {f"{ATTENTION}.v_proj.weight": value})
        for layer in (0, 1):
            for part, size in {"q": 256, "k": 128, "v": 128, "o": 256}.items():
                tensors[f"model.layers.{layer}.self_attn.{part}_proj.bias"] = torch.randn(
                    size
                ).half()
        bias = torch.cat([tensors[f"{ATTENTION}.{part}_proj.bias"] for part in "qkv"])
    change_config(pack, attention_bias=True)
    model, fields = start_logged(pack, device=device)
    fused = model.get_submodule(f"{ATTENTION}.qkv_proj")
    assert_near(fused(X.to(device))[0], X.float() @ torch.cat([query, key, value]).T + bias)
    assert (fields["packed_matrices"], fields["decoded_matrices"]) == ("8", "0")


def test_sglangs_amx_kernels_are_refused_with_the_remedy():
    with (
        mock.patch("sglang.srt.utils.cpu_has_amx_support", return_value=True),
        pytest.raises(LagunaError, match="AMX kernels: set LAGUNA_HYBRID_LINEARS=decoded"),
    ):
        start_worker(QWEN)


def test_no_packed_module_ever_has_a_weight_of_16_bits():
    def note(module, name, parameter):
        if type(parameter) is torch.nn.Parameter and parameter.dim() == 2 and parameter.numel():
            shapes.add(tuple(parameter.shape))

    shapes = set()
    torch.nn.modules.module.register_module_parameter_registration_hook(note)
    with mock.patch("sglang_laguna.formats.exl3.decode_inner", side_effect=AssertionError):
        model = start_worker(QWEN).model
    assert shapes == {(512, 256), (8, 256)}  # the embeddings and the routers
    sizes = [
        model.get_parameter(f"{it}.weight").numel() for it in ("lm_head", f"{ATTENTION}.qkv_proj")
    ]
    assert sizes == [0, 0]


def test_a_module_that_gets_no_trellis_is_an_ordinary_one(pack):
    weight, module = torch.randn(256, 256).bfloat16(), f"{ATTENTION}.o_proj"
    with edited_tensors(pack) as tensors:
        put(tensors, module, {f"{module}.weight": weight})
    layer = start_worker(pack).model.get_submodule(module)
    assert type(layer.quant_method).__name__ == "UnquantizedLinearMethod"
    assert torch.equal(layer.weight, weight)


def test_the_setting_gives_decoded_weights():
    os.environ["LAGUNA_HYBRID_LINEARS"] = "bf16"
    with pytest.raises(LagunaError, match="LAGUNA_HYBRID_LINEARS must be packed or decoded"):
        resolve(QWEN)
    os.environ["LAGUNA_HYBRID_LINEARS"] = "decoded"
    model, fields = start_logged(QWEN)
    assert torch.equal(model.lm_head.weight[:500], decoded(QWEN, "lm_head").bfloat16())
    counts = fields["linears"], fields["packed_matrices"], fields["decoded_matrices"]
    assert counts == ("decoded", "0", "9") and fields["decoding_adds"] == "0.7MiB"


@torch.no_grad()
def test_the_head_gives_fp32_logits_also_to_a_draft_that_borrows_its_weight(device):
    from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead

    model = start_worker(QWEN, "--enable-fp32-lm-head", device).model
    borrower = ParallelLMHead(500, 256)
    del borrower.weight
    borrower.weight = model.get_embed_and_head()[1]
    expected = torch.nn.functional.pad(X.float() @ decoded(QWEN, "lm_head").T, (0, 12))
    for head in (model.lm_head, borrower):
        logits = model.logits_processor._compute_lm_head(X.to(device), head)
        assert logits.dtype == torch.float32
        assert_near(logits, expected)


def test_features_that_read_a_matrix_get_it_decoded(tmp_path):
    from sglang.srt.arg_groups.overrides import resolving_view
    from sglang.srt.server_args import prepare_server_args

    from sglang_laguna.backend.packed import packed_modules

    config = read_json(QWEN / "config.json") | {"quantization_config": None}
    write_json(tmp_path / "plain/config.json", config | {"dflash_config": {"block_size": 4}})
    domino = {"projector_type": "domino", "gru_hidden_dim": 8, "emb_dim": 8, "block_size": 4}
    domino |= {"shift_label": True, "pure_draft_prefix_len": 1}
    write_json(tmp_path / "domino/config.json", config | {"dflash_config": domino})
    dflash = f"--speculative-algorithm DFLASH --speculative-draft-model-path {tmp_path}"
    checkpoint = open_checkpoint(QWEN)
    for line, expected in {
        "--enable-lora --lora-target-modules q_proj o_proj": set(),
        "--enable-lora --lora-target-modules q_proj lm_head": {"lm_head"},
        "--lora-paths adapter": {"lm_head"},
        "--speculative-algorithm EAGLE --speculative-token-map map.pt": {"lm_head"},
        f"{dflash}/plain": set(),
        f"{dflash}/plain --tp-size 2": {"lm_head"},
        f"{dflash}/domino": {"lm_head"},
        "--enable-cp-decode-attn-tp": {"o_proj"},
        "--enable-symm-mem --tp-size 2": set(),
        "--enable-symm-mem --tp-size 4": {"o_proj"},
    }.items():
        arguments = resolving_view(prepare_server_args(["--model-path", str(QWEN), *line.split()]))
        left = checkpoint.layout.dense.keys() - packed_modules(checkpoint, arguments)
        assert {module.rpartition(".")[2] for module in left} == expected, line


@torch.no_grad()
def test_an_adapter_adds_to_packed_attention(tmp_path):
    from sglang.srt.model_executor.forward_batch_info import ForwardMode

    from tests.backend.probe import pin_nothing

    a, b = (torch.randn(8, 256) / 16).bfloat16(), torch.randn(256, 8).bfloat16()
    prefix, targets = f"base_model.model.{ATTENTION}.o_proj", ["o_proj"]
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": targets}
    write_json(tmp_path / "adapter_config.json", config)
    tensors = {f"{prefix}.lora_A.weight": a, f"{prefix}.lora_B.weight": b}
    save_tensors(tmp_path / "adapter_model.safetensors", tensors)
    flags = "--lora-backend torch_native --lora-target-modules qkv_proj o_proj"
    server_args = resolve(QWEN, f"--lora-paths one={tmp_path} {flags}")
    server_args.check_server_args()
    publish(server_args)
    pin_nothing()
    runner = load_model(server_args)
    manager, attention = runner.lora_manager, runner.model.get_submodule(ATTENTION)
    manager.fetch_new_loras(set(manager.loras))
    batch = mock.Mock(forward_mode=ForwardMode.DECODE, batch_size=5, lora_ids=[*manager.loras] * 5)
    manager.prepare_lora_batch(batch)

    weight = decoded(QWEN, f"{ATTENTION}.o_proj") + b.float() @ a.float()
    assert_near(attention.o_proj(X)[0], X.float() @ weight.T)
    fused = decoded(QWEN, *(f"{ATTENTION}.{part}_proj" for part in "qkv"))
    assert_near(attention.qkv_proj(X)[0], X.float() @ fused.T)
    assert attention.o_proj.weight.numel() == runner.model.lm_head.weight.numel() == 0


@torch.no_grad()
def test_a_compiled_graph_holds_one_opaque_op_for_every_batch_size(device):
    def record(graph, inputs):
        graphs.append(
            [str(node.target) for node in graph.graph.nodes if node.op == "call_function"]
        )
        return graph

    os.environ.pop("TORCHDYNAMO_DISABLE", None)
    torch._dynamo.config.disable, graphs = False, []
    layer = start_worker(QWEN, device=device).model.get_submodule(f"{ATTENTION}.qkv_proj")
    compiled = torch.compile(layer, backend=record, fullgraph=True, dynamic=True)
    for x in (X.to(device), X[:3].to(device)):
        assert torch.equal(compiled(x)[0], layer(x)[0])
    assert graphs == [[f"{NAME}.packed_linear.default"]]


@torch.no_grad()
def test_deterministic_mode_reaches_the_linears():
    flags = "--enable-deterministic-inference --attention-backend triton"
    with mock.patch(f"{RUNNER}.ModelRunner.maybe_enable_batch_invariant_mode"):  # it needs a GPU
        model = start_worker(QWEN, flags).model
    with mock.patch("sglang_laguna.backend.linear.packed_linear") as product:
        model.get_submodule(f"{ATTENTION}.qkv_proj")(X)
    assert product.call_args.kwargs["deterministic"] is True


def test_the_quantization_flag_alone_selects_the_runner():
    from sglang.srt.arg_groups.overrides import resolving_view

    with pytest.raises(LagunaError, match="remove --moe-runner-backend triton"):
        resolve(QWEN, flag="--quantization exl3 --moe-runner-backend triton")
    server_args = resolve(QWEN, flag="--quantization exl3")
    assert resolving_view(server_args).moe_runner_backend == NAME
    publish(server_args)
    layer = load_model(server_args).model.model.layers[1]
    assert type(layer.mlp.experts.quant_method).__name__ == "HybridMoeMethod"
    assert type(layer.self_attn.o_proj.quant_method).__name__ == "PackedLinearMethod"


def test_a_library_that_the_linears_lack_stops_the_launch():
    def require(target):
        if target.linears:
            raise LagunaError(" ".join(sorted(map(str, target.encodings))))

    with (
        mock.patch("sglang_laguna.backend.launch._archs", return_value=[90]),
        mock.patch("sglang_laguna.ops.jit.require_compiler"),
        mock.patch("sglang_laguna.ops.jit.require_library", require),
    ):
        with pytest.raises(LagunaError, match=r"^K4-mul1 K6-mul1$"):
            resolve(QWEN)
        os.environ["LAGUNA_HYBRID_LINEARS"] = "decoded"
        resolve(QWEN)


def test_a_model_without_experts_is_refused_by_name(tmp_path):
    config = {"model_type": "qwen3", "quantization_config": {"quant_method": "exl3"}}
    write_json(tmp_path / "config.json", config)
    with pytest.raises(LagunaError, match=r"qwen3.* has no routed experts"):
        resolve(tmp_path, flag="--quantization exl3")


def test_a_missing_or_misshapen_vector_stops_the_launch(tmp_path):
    for name, length in [("o_proj.suh", 0), ("k_proj.svh", 0), ("q_proj.svh", 128)]:
        pack = shutil.copytree(QWEN, tmp_path / name)
        with edited_tensors(pack) as tensors:
            vector = tensors.pop(f"{ATTENTION}.{name}")
            tensors.update({f"{ATTENTION}.{name}": vector[:length]} if length else {})
        with pytest.raises(LagunaError, match=f"{ATTENTION}.{name}"):
            resolve(pack)


@pytest.mark.parametrize(
    ("module", "shape", "message"),
    [
        ("k_proj", (256, 256), "1.self_attn.qkv_proj is larger than config.json"),
        ("o_proj", (256, 128), "1.self_attn.o_proj is smaller than config.json"),
        ("g_proj", (256, 256), "no use for .*1.self_attn.g_proj"),
    ],
)
def test_a_trellis_that_does_not_fit_the_model_stops_the_worker(pack, module, shape, message):
    with edited_tensors(pack) as tensors:
        put_trellis(tensors, f"{ATTENTION}.{module}", *shape)
    with pytest.raises(LagunaError, match=message):
        start_worker(pack)


@pytest.mark.parametrize("fault", ["dropped", "NaN"])
def test_a_fused_module_without_one_of_its_parts_stops_the_worker(pack, fault):
    from sglang.srt.layers.linear import QKVParallelLinear

    def load_all_but_keys(layer, *given, load=QKVParallelLinear.weight_loader):
        return None if given[-1] == "k" else load(layer, *given)

    if fault == "dropped":
        QKVParallelLinear.weight_loader = load_all_but_keys
    else:
        with edited_tensors(pack) as tensors:
            module = f"{ATTENTION}.k_proj"
            put(tensors, module, {f"{module}.weight": torch.full((128, 256), torch.nan)})
    with pytest.raises(LagunaError, match=r"lacks a tensor of .*self_attn.qkv_proj"):
        start_worker(pack)


@pytest.fixture
def granite(tmp_path):
    """Its head is tied to its embeddings."""
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 256, "intermediate_size": 128, "num_local_experts": 2}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 500}
    config = AutoConfig.for_model("granitemoe", tie_word_embeddings=True, **sizes)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path)
    change_config(tmp_path, quantization_config={"quant_method": "exl3"})
    spec = model_spec(read_json(tmp_path / "config.json"))
    with edited_tensors(tmp_path) as tensors:
        for name in spec.stacked_names(1):
            del tensors[name]
        for expert, projection in product(range(2), PROJECTIONS):
            put_trellis(
                tensors, spec.matrix_name(1, expert, projection), *spec.matrix_shape(projection)
            )
        for bits, part in enumerate("qkvo", 3):
            put_trellis(tensors, f"{ATTENTION}.{part}_proj", 256, 256, bits)
    return tmp_path


@torch.no_grad()
def test_granite_keeps_its_tied_head(granite, device):
    model = start_worker(granite, device=device).model
    fused = decoded(granite, *(f"{ATTENTION}.{part}_proj" for part in "qkv"))
    assert_near(model.get_submodule(f"{ATTENTION}.qkv_proj")(X.to(device))[0], X.float() @ fused.T)
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.fixture
def deepseek(tmp_path):
    return writers.write_family("deepseek_v41", "stock", tmp_path)[0]


def test_deepseek_v41_gets_an_attention_backend_that_feeds_packed_linears(deepseek):
    from sglang.srt.arg_groups.overrides import resolving_view

    with pytest.raises(LagunaError, match="use --dsv4-attn-backend flashmla"):
        resolve(deepseek, f"{ARGUMENTS} --dsv4-attn-backend flashmla_mega")
    on_sm100 = "sglang.srt.arg_groups.deepseek_v4_hook._default_dsv4_attention_backend"
    with mock.patch(on_sm100, return_value="flashmla_mega"):
        assert resolving_view(resolve(deepseek, ARGUMENTS)).dsv4_attn_backend == "flashmla"
