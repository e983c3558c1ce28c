"""The rules of loading that one tensor of each kind does not show."""

import logging
import multiprocessing
import shutil
from dataclasses import replace
from unittest import mock

import pytest
import torch

from sglang_laguna.demo.run import MODEL
from sglang_laguna.errors import LagunaError
from sglang_laguna.models.spec import model_spec
from sglang_laguna.storage.files import read_json, write_json
from sglang_laguna.testing.network import free_port
from sglang_laguna.testing.packs import write_experts_only
from tests.backend.in_process import bind_cpu_ranks, resolve, run_two_ranks
from tests.backend.models import edited_tensors
from tests.backend.test_pack_start import make_block_fp8
from tests.checkpoint.packs import GOLDEN
from tests.models import writers
from tests.models.reloading import reloading
from tests.models.stand_ins import worker
from tests.models.test_tools import HARDER

pytestmark = pytest.mark.in_sglang

TEXT_ONLY = '--json-model-override-args {"language_model_only":true}'


def without(tensors, *words):
    left = {name: it for name, it in tensors.items() if not any(word in name for word in words)}
    assert len(left) < len(tensors)
    return left


def change_config(folder, changes):
    config = read_json(folder / "config.json")
    (config.get("text_config") or config).update(changes)
    write_json(folder / "config.json", config)


@pytest.fixture
def pack(request, tmp_path):
    return writers.write_family(request.param, "experts-only", tmp_path)[0]


def of(*families):
    return pytest.mark.parametrize("pack", families, indirect=True)


@of("minimax_m2")
def test_minimax_m2_gets_zeros_for_its_router_bias_only_if_every_layer_lacks_it(pack):
    logger = logging.getLogger("sglang_laguna.backend.unloaded")
    with mock.patch.object(logger, "warning") as warn, reloading(pack) as loader:
        assert not warn.called
        model = loader.load(without(loader.tensors, "e_score_correction_bias"))
        assert "no e_score_correction_bias" in warn.call_args.args[-1]
        biases = [it for name, it in model.named_parameters() if "e_score" in name]
        assert len(biases) == 2 and all(bias.eq(0).all() for bias in biases)
        with pytest.raises(LagunaError, match=r"lacks .*layers\.1\..*e_score_correction_bias"):
            loader.load(without(loader.tensors, "1.block_sparse_moe.e_score"))


@of("glm4_moe")
def test_a_tensor_of_the_wrong_size_or_with_nan_is_refused(pack):
    keys, norm = "model.layers.1.self_attn.k_proj.weight", "model.norm.weight"
    with reloading(pack) as loader:
        for name, tensor, cause in [
            (keys, loader.tensors[keys].repeat(2, 1), r" has the shape \[512, 256\]"),
            (norm, loader.tensors[norm].repeat(2), r" \(AssertionError"),
            (norm, loader.tensors[norm] * torch.nan, ", or holds NaN"),
        ]:
            with pytest.raises(LagunaError, match=name + cause):
                loader.load(loader.tensors | {name: tensor})


@of("glm4_moe")
def test_a_matrix_that_sglang_would_pad_is_refused_but_not_one_with_zeros(pack):
    """SGLang pads in one way on a CPU, and in another on a GPU."""
    output, up = "model.layers.1.self_attn.o_proj.weight", "model.layers.0.mlp.up_proj.weight"
    with reloading(pack) as loader:
        tensors = loader.tensors
        for is_cpu in (True, False):
            with mock.patch("sglang.srt.layers.linear._is_cpu", is_cpu):
                loader.load(tensors | {name: tensors[name] * 0 for name in (output, up)})
                for name, cut in (output, tensors[output][:, :-8]), (up, tensors[up][:-8]):
                    with pytest.raises(LagunaError, match=f"{name}.* filled up with zeros"):
                        loader.load(tensors | {name: cut.contiguous()})


@pytest.mark.parametrize("layout", ["experts-only", "stock"])
def test_a_matrix_that_is_stored_both_fused_and_in_parts_is_refused(layout, tmp_path):
    """In the second layout, the parts are trellises."""
    module = "layers.0.linear_attn.in_proj_qkvz"
    with reloading(writers.write_family("qwen3_5_moe", layout, tmp_path)[0]) as loader:
        layer = loader.target.model.get_submodule(f"model.{module}")
        fused = torch.ones(layer.output_size, layer.input_size).bfloat16()
        with pytest.raises(LagunaError, match=f"{module}.weight is stored twice over, in "):
            loader.load(loader.tensors | {f"model.language_model.{module}.weight": fused})


@of("gpt_oss")
def test_16_bit_experts_that_sglang_takes_only_in_stacks_are_refused_one_by_one(pack):
    spec = model_spec(read_json(pack / "config.json"))
    layer, shapes = spec.sparse_layers[-1], {}
    with edited_tensors(pack) as tensors:
        for name in [it for it in tensors if it.startswith(f"{spec.experts_module(layer)}.")]:
            stored, (module, _, leaf) = tensors.pop(name), name.rpartition(".")
            tensors |= {name: stored} if leaf == "bias" else {}
            shapes[f"{module}.weight"] = spec.matrix_shape(spec.parse(name).projection)
        tensors |= {name: torch.ones(shape).half() for name, shape in shapes.items()}
    with pytest.raises(LagunaError, match=f"layer {layer} .* one by one.* only in stacks"):
        resolve(pack)


@of("glm5_next")
def test_a_pack_without_its_tower_is_refused_with_the_remedy(pack):
    with edited_tensors(pack) as tensors:
        for name in tensors.keys() - without(tensors, "visual"):
            del tensors[name]
    with pytest.raises(LagunaError, match=r"lacks .* visual\..*language_model_only"):
        worker(pack, "cpu").__enter__()


@of("glm5_next", "qwen3_5_moe")
def test_a_server_of_text_takes_a_pack_with_or_without_its_tower(pack):
    """SGLang builds the first one's tower even then, and not the second's."""
    with reloading(pack, TEXT_ONLY) as loader:
        loader.load(without(loader.tensors, "visual"))
        with pytest.raises(LagunaError, match="A_log"):
            loader.load(without(loader.tensors, "visual", "A_log"))


def test_a_quantized_layer_needs_its_scale_and_a_plain_one_takes_no_codes(tmp_path):
    from sglang.srt.layers.quantization.fp8 import Fp8LinearMethod

    folder = shutil.copytree(GOLDEN / "packs/laguna-mul1", tmp_path / "pack")
    make_block_fp8(folder, module := "model.layers.1.self_attn.o_proj", ["g_proj"])
    (folder / "model.safetensors.index.json").unlink()
    with (
        mock.patch.object(Fp8LinearMethod, "process_weights_after_loading"),  # repacks on a GPU
        reloading(folder) as loader,
    ):
        with pytest.raises(LagunaError, match=module):
            loader.load(without(loader.tensors, "weight_scale_inv"))
        router = loader.spec.router_name(1)
        codes = loader.tensors[router].to(torch.float8_e4m3fn)
        with pytest.raises(LagunaError, match=router):
            loader.load(loader.tensors | {router: codes})


@pytest.fixture
def harder(request, tmp_path):
    """With the parts that the plain recipes leave out."""
    family, changes = request.param[0], HARDER[request.param[0]]
    pack = writers.write_family(family, "experts-only", tmp_path, **changes)[0]
    change_config(pack, changes)
    return pack, request.param[1]


@pytest.mark.parametrize(
    "harder",
    [
        ("deepseek_v4", ("tid2eid", "attn.compressor.ape", "indexer.weights_proj")),
        ("glm_moe_dsa", ("indexer.wk",)),
        ("qwen4_exp", ("shard_3", "ple.key_proj")),
    ],
    ids=lambda case: case[0],
    indirect=True,
)
def test_hashed_routes_compressors_shared_indexers_and_tables(harder):
    pack, needed = harder
    with reloading(pack) as loader:
        for word in needed:
            with pytest.raises(LagunaError, match=word.rpartition(".")[2]):
                loader.load(without(loader.tensors, word))


@of("deepseek_v4")
def test_a_swiglu_limit_of_zero_is_none_to_every_expert(pack):
    change_config(pack, {"swiglu_limit": 0.0})
    with worker(pack, "cpu") as runner:
        block = runner.model.model.layers[1].mlp
    assert block.experts.moe_runner_config.swiglu_limit is None
    assert block.shared_experts.swiglu_limit is None


@pytest.mark.parametrize(
    ("arguments", "refusing"), [("--pp-size 2", [1]), ("--tp-size 2 --ep-size 2", [0, 1])]
)
def test_ranks_leave_each_other_their_shares_and_nothing_else(tmp_path, arguments, refusing):
    """The last layer's experts are 16-bit, so that SGLang shares them out."""
    write_experts_only(replace(MODEL, slices=1, kept_layers=(2,), bf16_layers=(2,)), tmp_path)
    with edited_tensors(tmp_path):  # joins the shards
        pass
    (tmp_path / "model.safetensors.index.json").unlink()
    bind_cpu_ranks()
    context, port = multiprocessing.get_context("fork"), free_port()
    barrier, refused = context.Barrier(2, timeout=300), context.Array("i", 4)

    def run(rank):
        with reloading(tmp_path, arguments, rank, port) as loader:
            barrier.wait()
            loader.folder = shutil.copytree(tmp_path, tmp_path.with_name(f"{tmp_path.name}-{rank}"))
            for at, name in enumerate(("adapter.weight", "model.layers.2.adapter.weight")):
                try:
                    loader.load(loader.tensors | {name: torch.ones(2)})
                except LagunaError as error:
                    refused[2 * at + rank] = name in str(error)
            barrier.wait()

    run_two_ranks(run)
    assert list(refused) == [rank in refusing for rank in range(2)] * 2
