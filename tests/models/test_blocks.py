"""The MoE block of each family's own class in SGLang, loaded by SGLang, against transformers'.

This needs no attention kernel, so it covers the families that no server here can run.
"""

import inspect
import re
from functools import partial
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from sglang_laguna.errors import LagunaError
from sglang_laguna.models.needless import is_never_built
from sglang_laguna.models.packed_modules import must_decode
from sglang_laguna.models.spec import model_spec
from sglang_laguna.storage.files import read_json
from sglang_laguna.testing.tolerance import ROW_LIMIT
from tests.checkpoint.packs import GOLDEN
from tests.models import recipes, twins, writers
from tests.models.stand_ins import load_draft, unpack, worker

pytestmark = pytest.mark.in_sglang
ROUTED = re.compile(r"\.experts\.(\d|gate_up_proj|down_proj)|\.moe\.(gate|up|down)_proj")


def inputs(hidden):
    return torch.randn(64, hidden, generator=torch.Generator().manual_seed(0)).bfloat16()


def cases(families, usual):
    """By default each family runs in one layout, and they take turns."""
    return [
        pytest.param(
            (family, layout),
            id=f"{family}-{layout}",
            marks=() if layout == usual(at) else pytest.mark.thorough,
        )
        for at, family in enumerate(families)
        for layout in writers.LAYOUTS
    ]


@torch.no_grad()
def transformers_block(model, x=None):
    """As a list, since it goes to another process."""
    layer = getattr(model.model, "language_model", model.model).layers[1]
    x = (inputs(model.config.get_text_config().hidden_size) if x is None else x).float()
    if hasattr(layer, "experts"):  # Gemma's layer has no module around these
        _, weights, ids = layer.router(x)
        return layer.experts(x, ids, weights).tolist()
    out = (layer.mixer if hasattr(layer, "mixer") else layer.mlp)(x[None])
    return (out[0] if isinstance(out, tuple) else out).view(x.shape).tolist()


def require_kernels(family, device):
    if device == "cuda" and family in (
        "glm5_next",
        "glm_moe_dsa",
        "deepseek_v32",
        "deepseek_v4",
        "deepseek_v41",
    ):
        pytest.importorskip("deep_gemm", reason="SGLang's class needs it on CUDA")


@pytest.fixture
def target(request, device, tmp_path):
    require_kernels(request.param[0], device)
    pack, twin, published = writers.write_family(*request.param, tmp_path)
    return pack, published, transformers_block(twins.load(twin))


@pytest.fixture
def draft(request, device, tmp_path):
    require_kernels(request.param[0], device)
    pack, twin, published = writers.write_family(*request.param, tmp_path, mtp=True)
    return pack, published, transformers_block(twins.load_draft(twin)[0])


@pytest.mark.parametrize(
    "target", cases(recipes.SERVED, lambda at: writers.LAYOUTS[at % 3]), indirect=True
)
def test_the_block_matches_transformers(target, device):
    pack, published, expected = target
    with worker(pack, device) as runner:
        check_block(find_block(runner.model, 1), expected, device)
        check_other_weights(runner.model, published)


@pytest.mark.parametrize(
    "draft", cases(recipes.WITH_MTP, lambda at: writers.LAYOUTS[(at + 1) % 3]), indirect=True
)
def test_the_draft_gets_the_mtp_layer_and_its_own_workspace(draft, device):
    pack, published, expected = draft
    with worker(pack, device) as runner:
        model = load_draft(runner).model
        blocks = find_block(runner.model, 1), find_block(model, 2)
        check_block(blocks[1], expected, device)
        check_other_weights(model, published)
        for later in range(3, 2 + len(getattr(model, "stages", ()))):  # DSpark's
            assert find_block(model, later).experts.quant_method.quant_info.layer.tail
    first, second = (block.experts.quant_method.quant_info.workspace for block in blocks)
    assert first and second and first is not second


@pytest.fixture
def source_mtp(tmp_path):
    return writers.write_family("glm4_moe", "experts-only", tmp_path, mtp="source")[0]


def test_mtp_experts_left_as_in_the_source_get_the_stock_method(source_mtp):
    with worker(source_mtp, "cpu") as runner:
        experts = load_draft(runner).model.model.decoder.mlp.experts
    stored = load_file(source_mtp / "model.safetensors")
    names = (
        f"model.layers.2.mlp.experts.{expert}.down_proj.weight" for expert in range(recipes.EXPERTS)
    )
    assert torch.equal(experts.w2_weight, torch.stack([stored[name] for name in names]))


def test_a_draft_from_a_pack_without_mtp_layers_is_refused_saying_so():
    with (
        worker(GOLDEN / "packs/glm4-mcg", "cpu") as runner,
        pytest.raises(LagunaError, match=r"has no MTP layer.*--speculative-algorithm"),
    ):
        load_draft(runner)


def check_block(block, expected, device):
    expected = torch.tensor(expected)
    errors = (run_block(block, inputs(expected.shape[1]).to(device)) - expected).norm(
        dim=1
    ) / expected.norm(dim=1)
    print(f"BLOCK median {errors.median():.4f}")
    # In a few rows, rounding to bf16 flips the router's choice.
    assert errors.quantile(0.9) < ROW_LIMIT


@torch.no_grad()
def check_other_weights(model, published):
    """Giving the class's own loader the dequantized twin must change nothing."""
    from sglang_laguna.backend.weights import in_sglangs_names

    def weights():
        found = dict(model.named_parameters(remove_duplicate=False))
        for name, module in model.named_modules():  # MLA keeps two reshaped halves of `kv_b_proj`
            found |= {f"{name}.{half}": getattr(module, half, None) for half in ("w_kc", "w_vc")}
        return {name: it.float().nan_to_num() for name, it in found.items() if it is not None}

    # What `fit` and the converter take the server to decode.
    assert all(must_decode(name) for name, it in model.stored_linears.items() if it.is_decoded)
    unpack(model)
    # SGLang 1.0.1 folds MiMo's value scale into `o_proj` as it loads, unless that is packed.
    if any(getattr(module, "v_scale_folded", None) is False for module in model.modules()):
        model._fold_attention_value_scale_into_o_proj = lambda: None
    before = {name: tensor.clone() for name, tensor in weights().items()}
    # Once loaded, DeepSeek-V4.1's layers hold their successors, whose own names would be left out.
    model.named_parameters = partial(model.named_parameters, remove_duplicate=False)
    tensors = load_file(published / "model.safetensors")
    spec = model_spec(read_json(published / "config.json"))
    wanted = (it for it in tensors if not (ROUTED.search(it) or is_never_built(spec, it)))
    model.load_weights(in_sglangs_names(spec, ((name, tensors[name]) for name in wanted)))
    # A GPU may round a decoded weight the other way.
    torch.testing.assert_close(weights(), before, rtol=2**-7, atol=1e-6)


def find_block(model, layer):
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE

    blocks = (it for it in model.modules() if isinstance(getattr(it, "experts", None), FusedMoE))
    # A stock layer has no `index`.
    (block,) = (
        it
        for it in blocks
        if getattr(it.experts.quant_method, "index", it.experts.layer_id) == layer
    )
    block.owner = (next(it for it in model.modules() if block in it.children()),)
    return block


@torch.no_grad()
def run_block(block, x):
    from sglang.srt.model_executor.forward_batch_info import ForwardMode

    parameters, (layer,) = inspect.signature(block.forward).parameters, block.owner
    others = {
        "forward_batch": lambda: mock.Mock(
            forward_mode=ForwardMode.EXTEND, num_token_non_padded=None
        ),
        # Gemma's and Step's layers hold these parts of the block themselves.
        "router_logits": lambda: layer.router(x),
        "shared_output": lambda: layer.share_expert(x),
    }
    given = {name: make() for name, make in others.items() if name in parameters}
    return block(x, **given).float().cpu()
