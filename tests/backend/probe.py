"""An SGLang plugin that lets a test look inside a worker, and damage it.

It logs the GPU memory in use. When the cache is flushed, it applies the sabotage that
the file named by LAGUNA_PROBE_SABOTAGE asks for.
"""

import gc
import os
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType


def without_factor(group):
    return replace(group, up=replace(group.up, svh=group.up.svh / 128))


def without_padded_run(group):
    """As if the width had been rounded down to whole runs of 128, not up."""
    svh = group.gate.svh.clone()
    svh[..., -128:] = 0
    return replace(group, gate=replace(group.gate, svh=svh))


SABOTAGES = {
    "factor": lambda layer: tuple(map(without_factor, layer.tail)),
    "padding": lambda layer: tuple(map(without_padded_run, layer.tail)),
    "none": lambda layer: layer.tail,
    "drop": lambda layer: (),
    "shift": lambda layer: tuple(replace(g, ids=g.ids[1:] + g.ids[:1]) for g in layer.tail),
}
intact_layers = {}


def register():
    runner = "sglang.srt.model_executor.model_runner.ModelRunner"
    scheduler = "sglang.srt.managers.scheduler.Scheduler"
    HookRegistry.register(f"{runner}.load_model", lambda *_: log_memory("loaded"))
    post_load = "sglang.srt.model_loader.loader.post_load_weights"  # called for dummy weights
    HookRegistry.register(post_load, lambda *_: log_memory("experts-next"))
    HookRegistry.register(f"{scheduler}.flush_cache", on_flush, HookType.BEFORE)
    if "LAGUNA_PROBE_CPU_ATTENTION" in os.environ and not torch.cuda.is_available():
        norms = "sglang.srt.models.minimax_m2.MiniMaxM2QKRMSNorm._forward_naive"  # it is Triton's
        HookRegistry.register(norms, plain_norms, HookType.REPLACE)
        backend = "sglang.srt.layers.attention.base_attn_backend.AttentionBackend.forward"
        HookRegistry.register(backend, without_sinks, HookType.AROUND)
    if not find_spec("cutlass"):  # Llama's and Qwen's dense MLPs import it to choose a fused GEMM
        choice = "sglang.srt.layers.dual_gemm.DualGemm._select_mode"
        HookRegistry.register(choice, lambda *_: None, HookType.REPLACE)
    if "LAGUNA_PROBE_ATTENTION" in os.environ:
        from tests.models import attention

        attention.install()
    if "LAGUNA_PROBE_CPU_OPERATORS" in os.environ and not torch.cuda.is_available():
        from tests.models.stand_ins import server_patches

        for patch in server_patches():
            patch.start()
    if "LAGUNA_PROBE_DRAFTS" in os.environ:
        HookRegistry.register(f"{runner}.forward", record_draft, HookType.AROUND)
        if not torch.cuda.is_available():
            leave_out_later_drafts()
    if "LAGUNA_PROBE_RECORDER" in os.environ and not torch.cuda.is_available():
        # SGLang's recorder asks these of whatever device torch was built for.
        module = torch.get_device_module()
        module.is_current_stream_capturing = module.empty_cache = lambda: False
    if "LAGUNA_PROBE_DEEPEP" in os.environ:
        from tests.backend import deepep

        deepep.install()
    if os.environ.keys() & {"LAGUNA_PROBE_DEEPEP", "LAGUNA_PROBE_PADDED_BATCHES"}:
        from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend

        # Batches are padded to a multiple of the ranks, for which the CPU's attention lacks this.
        TorchNativeAttnBackend.get_cpu_graph_seq_len_fill_value = lambda backend: 1
    if "LAGUNA_PROBE_UNPINNED" in os.environ and not torch.cuda.is_available():
        pin_nothing()
    if "LAGUNA_PROBE_OFFLOAD_UNIT" in os.environ:
        from sglang_laguna.backend import offload_limits

        offload_limits.UNIT = int(os.environ["LAGUNA_PROBE_OFFLOAD_UNIT"])
    if "LAGUNA_PROBE_CPU_TRANSFER" in os.environ:
        from sglang.srt.disaggregation.mooncake.conn import MooncakeKVSender

        # That path pins memory, which needs CUDA.
        MooncakeKVSender.supports_host_tensor_indices = False
    if "LAGUNA_PROBE_GREEDY_DFLASH" in os.environ and not find_spec("flashinfer"):
        from sglang.srt.speculative import dflash_utils

        # DFlash rehearses sampling at start-up, which needs FlashInfer. Greedy requests do not.
        dflash_utils._DFLASH_SAMPLING_VERIFY_AVAILABLE = False


def pin_nothing():
    """LoRA pins memory, which needs a GPU."""

    def unpinned(make):
        return lambda *args, **kwargs: make(*args, **kwargs | {"pin_memory": False})

    torch.tensor, torch.zeros = unpinned(torch.tensor), unpinned(torch.zeros)
    torch.Tensor.pin_memory = lambda tensor: tensor


def without_sinks(forward, *args, sinks=None, **kwargs):
    """MiMo-V2 passes them even where it has none, and the CPU's attention takes none."""
    assert sinks is None or not sinks.exp().gt(1e-30).any()
    return forward(*args, **kwargs)


def plain_norms(module, *inputs):
    weights = module._q_norm.weight, module._k_norm.weight
    return [
        torch.rms_norm(x, w.shape, w, module._eps) for x, w in zip(inputs, weights, strict=True)
    ]


def leave_out_later_drafts():
    """A request's first draft needs none of these, and the CPU has none of them."""
    factory = "sglang.srt.speculative.draft_utils.DraftBackendFactory"
    for target in (
        "sglang.srt.mem_cache.memory_pool.MHATokenToKVPool._init_kv_copy_and_warmup",
        f"{factory}.create_decode_backend",
        f"{factory}.create_draft_extend_backend",
    ):
        HookRegistry.register(target, lambda *_: None, HookType.REPLACE)
    torch.cuda.synchronize = lambda *_: None


def record_draft(forward, runner, batch, *args, **kwargs):
    """Save what a draft is given for a prompt, and what it makes of that."""
    if not (runner.is_draft_worker and batch.forward_mode.name == "EXTEND"):
        return forward(runner, batch, *args, **kwargs)
    seen = {
        "tokens": batch.input_ids.cpu().clone(),
        "hidden": batch.spec_info.hidden_states.cpu().clone(),
    }
    out = forward(runner, batch, *args, **kwargs)
    seen["logits"] = out.logits_output.next_token_logits[0].cpu()
    torch.save(seen, Path(os.environ["LAGUNA_PROBE_DRAFTS"], f"{len(seen['tokens'])}.pt"))
    return out


def log_memory(moment):
    if torch.cuda.is_available():
        gc.collect()  # so that garbage does not look like a leak
        now, peak = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()
        print(f"probe: {moment} allocated={now} peak={peak}", flush=True)


def on_flush(scheduler, *args, **kwargs):
    log_memory("flushed")
    if "LAGUNA_PROBE_SWAP_STOCK_EXPERTS" in os.environ:
        for name, stack in scheduler.tp_worker.model_runner.model.named_parameters():
            if name.endswith(("w13_weight", "w2_weight")):
                stack.data.copy_(stack.roll(1, 0))
    if "LAGUNA_PROBE_SABOTAGE" not in os.environ:
        return
    order = Path(os.environ["LAGUNA_PROBE_SABOTAGE"])
    sabotage = SABOTAGES[order.read_text() if order.exists() else "none"]
    for module in scheduler.tp_worker.model_runner.model.modules():
        if info := getattr(getattr(module, "quant_method", None), "quant_info", None):
            layer = intact_layers.setdefault(module.layer_id, info.layer)
            info.layer = replace(layer, tail=sabotage(layer))
