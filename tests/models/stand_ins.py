"""Loading any family's class without its attention's kernels. For `in_sglang` tests only."""

import importlib
import os
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import torch

from sglang_laguna.storage.files import read_json
from tests.backend.in_process import load_model, publish, resolve

ARGUMENTS = "--skip-tokenizer-init --trust-remote-code --disable-radix-cache"
# On CUDA, DeepSeek-V4.1 would otherwise need layers that share a compressed cache.
ARGUMENTS += " --no-enable-decoder-swa-bounded-replay"
WITHOUT_TORCH_ATTENTION = ("gpt_oss", "gemma4")  # SGLang refuses it for these
ADD_MAMBA = (
    "sglang.srt.model_executor.model_runner_components.attention_backend_setup.attn_backend_wrapper"
)
# On CUDA it frees two matrices once it has joined them, and they could not be loaded again.
JOIN_QKV = "sglang.srt.models.minimax_m3.MiniMaxM3Attention.maybe_build_fused_qkv_index"


@contextmanager
def worker(folder, device, arguments="", rank=0, port=None):
    """Gives the target's `ModelRunner`. Its weights are loaded; it has no cache yet."""
    os.environ["HF_MODULES_CACHE"] = str(folder.parent)
    os.environ["SGLANG_OPT_USE_TILELANG_MHC_PRE"] = "0"
    with ExitStack() as stack:
        for patch in cpu_patches() if device == "cpu" else [mock.patch(JOIN_QKV)]:
            stack.enter_context(patch)
        for patch in remembering_loads():
            stack.enter_context(patch)
        if read_json(folder / "config.json")["model_type"] in WITHOUT_TORCH_ATTENTION:
            arguments += " --attention-backend triton"
        server_args = resolve(folder, f"{ARGUMENTS} {arguments}", device=device)
        publish(server_args, rank)
        yield load_model(server_args, port)


def remembering_loads():
    """The parameter that each packed module was loaded through, and each trellis's fate."""
    from sglang_laguna.backend.linear import PackedLinearMethod
    from sglang_laguna.backend.linear_source import LinearSource

    create, finish_loading = PackedLinearMethod.create_weights, LinearSource.finish

    def finish(source, model, *args):
        finish_loading(source, model, *args)
        model.stored_linears = source.stored

    def create_weights(method, layer, *args, **kwargs):
        create(method, layer, *args, **kwargs)
        layer.first_weights = [layer.weight]

    return [
        mock.patch.object(PackedLinearMethod, "create_weights", create_weights),
        mock.patch.object(LinearSource, "finish", finish),
    ]


@torch.no_grad()
def unpack(model):
    """Give each packed module the weight that it multiplies by, ready to be loaded again."""
    for layer in model.modules():
        for first in getattr(layer, "first_weights", ()):
            weight = layer.weight.data
            if packed := getattr(layer.weight, "packed", None):
                x = torch.eye(first.shape[1], dtype=packed.dtype, device=first.device)
                weight = layer.quant_method.apply(layer, x).T
            elif not weight.numel():  # a draft's head
                weight = torch.zeros(first.shape, device=first.device)
            layer.weight = torch.nn.Parameter(weight, requires_grad=False)
            for name in ("weight_loader", "input_dim", "output_dim"):
                setattr(layer.weight, name, getattr(first, name))


def load_draft(runner):
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.layers.moe import utils

    server_args = runner.server_args
    path = server_args.speculative_draft_model_path  # `None` for the checkpoint's MTP layers
    with ExitStack() as stack:
        if hasattr(utils, "speculative_moe_backend_context"):  # later runners choose for themselves
            stack.enter_context(utils.speculative_moe_backend_context())
            stack.enter_context(utils.speculative_moe_a2a_backend_context())
        return type(runner)(
            model_config=ModelConfig.from_server_args(
                server_args, model_path=path, is_draft_model=True
            ),
            mem_fraction_static=0.8,
            gpu_id=0,
            nccl_port=runner.dist_port,
            server_args=server_args,
            is_draft_worker=True,
        )


def cpu_patches():
    from sglang.srt.models import deepseek_v2, minimax_m3, qwen2_moe

    return [
        *server_patches(),
        mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
        mock.patch("torch.cuda.current_device", return_value="cpu"),
        mock.patch.object(deepseek_v2, "silu_and_mul_clamp", clamped_swiglu),
        mock.patch.object(qwen2_moe, "fused_gate_sigmoid_mul_add", add_gated),
        mock.patch.object(minimax_m3.MiniMaxM3MoE, "_compute_router_logits", router_logits),
    ]


def server_patches():
    """Those that a whole server on a CPU needs too."""
    from sglang.srt.layers.rotary_embedding import factory
    from sglang.srt.models import deepseek_v2
    from sglang.srt.models.registry import ModelRegistry

    # These look up an x86 build's operators when they are imported.
    with mock.patch.object(torch.ops, "sgl_kernel", mock.Mock(), create=True):
        from sglang.srt.models import gemma4_causal

        qwens = ("qwen3_5", "qwen3_5_text", "qwen3_5_mtp", "qwen4_exp", "qwen4_exp_mtp")
        for name in ("gemma4_causal", "gemma4_mm", *qwens):
            entry = importlib.import_module(f"sglang.srt.models.{name}").EntryClass
            ModelRegistry.models.update(
                {it.__name__: it for it in (entry if isinstance(entry, list) else [entry])}
            )
    return [
        mock.patch(ADD_MAMBA, lambda runner, attention: attention),
        mock.patch.object(factory, "get_rope_cpu", lambda *given: factory.get_rope(*given[:8])),
        # torch's attention always reads the cache, which holds latents.
        mock.patch.object(
            deepseek_v2.DeepseekV2AttentionMLA,
            "dispatch_attn_forward_method",
            lambda *_: deepseek_v2.AttnForwardMethod.MLA,
        ),
        mock.patch("torch.mm", partial(widening_mm, torch.mm)),
        mock.patch.object(gemma4_causal.Gemma4RMSNorm, "forward_native", always_scaled_norm),
        mock.patch.object(gemma4_causal, "_is_cpu", False, create=True),  # torch's operators serve
    ]


def clamped_swiglu(gate_up, out, limit):
    """The shared expert's."""
    gate, up = gate_up.float().chunk(2, -1)
    out.copy_(torch.nn.functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit))


def widening_mm(mm, a, b, out_dtype=None, **kwargs):
    """On a CPU, torch has no `out_dtype`."""
    return mm(a.to(out_dtype or a.dtype), b.to(out_dtype or b.dtype), **kwargs)


def always_scaled_norm(norm, x):
    """As on CUDA. The router folds its scale into a norm that has none of its own."""
    normed = torch.nn.functional.rms_norm(x.float(), x.shape[-1:], eps=norm.eps)
    return (normed * (norm.weight + norm.scale_shift)).to(x.dtype)


def add_gated(x, gate, shared, out):
    out += torch.sigmoid(x @ gate)[:, None] * shared


def router_logits(block, x, *args, **kwargs):
    return x.float() @ block.gate.weight.float().T
