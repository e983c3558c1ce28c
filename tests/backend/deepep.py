"""A stand-in for DeepEP's `Buffer` over torch.distributed, under SGLang's real dispatcher."""

from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist

from sglang_laguna.testing.dispatch import ByExpert, to_wire

DONE = SimpleNamespace(current_stream_wait=lambda: None)
HINTS = SimpleNamespace(
    get_nvl_buffer_size_hint=lambda *_: 0, get_rdma_buffer_size_hint=lambda *_: 0
)


def install():
    """For the rest of the process. The dispatcher alone is told that DeepGEMM is there."""
    from sglang.srt.layers.moe.token_dispatcher import deepep

    from sglang_laguna.backend import all_to_all

    deepep.deep_gemm_wrapper = all_to_all.deep_gemm_wrapper = SimpleNamespace(
        ENABLE_JIT_DEEPGEMM=True, DEEPGEMM_BLACKWELL=False, DEEPGEMM_SCALE_UE8M0=False
    )
    deepep.Buffer, deepep.use_deepep = Buffer, True
    deepep.sglang_per_token_group_quant_fp8 = lambda x, *_, **__: to_wire(x, "fp8")
    deepep.get_cuda_version = lambda: (13, 0)
    deepep._is_mnnvl_fabric_supported = lambda: False
    make_buffer = deepep.DeepEPBuffer.get_deepep_buffer

    def without_a_card(*args):
        card = SimpleNamespace(multi_processor_count=Buffer.num_sms)
        with mock.patch("torch.cuda.get_device_properties", return_value=card):
            return make_buffer(*args)

    deepep.DeepEPBuffer.get_deepep_buffer = without_a_card


class Buffer:
    """Every rank gets everything, and keeps what DeepEP would have sent it."""

    num_sms = 20
    capture = get_low_latency_rdma_size_hint = staticmethod(lambda *_: 0)
    get_dispatch_config = get_combine_config = staticmethod(lambda ranks: HINTS)
    used = set()  # noqa: RUF012

    def __init__(self, group, *sizes, low_latency_mode, **options):
        self.group, self.low_latency_mode = group, low_latency_mode
        self.rank, self.group_size = group.rank(), group.size()

    def clean_low_latency_buffer(self, *sizes):
        pass

    def get_dispatch_layout(self, topk_idx, num_experts, **options):
        return None, None, topk_idx[topk_idx >= 0].bincount(minlength=num_experts), None, None

    def dispatch(self, x, topk_idx, topk_weights, num_tokens_per_expert, **options):
        is_fp8 = isinstance(x, tuple)
        self._note("normal", "fp8" if is_fp8 else "bf16")
        experts = len(num_tokens_per_expert) // self.group_size
        ids, own = self._gather(topk_idx)
        ids = ids - self.rank * experts
        local = (ids >= 0) & (ids < experts)
        arrives = local.any(1)
        parts = tuple(self._gather(part)[0][arrives] for part in (x if is_fp8 else [x]))
        weights = self._gather(topk_weights)[0].where(local, 0)[arrives]
        counts = ids[local].bincount(minlength=experts).tolist()
        ids = ids.where(local, -1)[arrives]
        return parts if is_fp8 else parts[0], ids, weights, counts, (arrives, own), DONE

    def combine(self, x, handle, **options):
        arrives, own = handle
        assert x.dtype == torch.bfloat16 and x.is_contiguous() and len(x) == arrives.sum()
        share = x.new_zeros(len(arrives), x.shape[1], dtype=torch.float32)
        share[arrives] = x.float()
        return self._sum(share, own), None, DONE

    def low_latency_dispatch(self, x, topk_idx, most_tokens, num_experts, use_fp8, **options):
        assert x.dtype == torch.bfloat16 and len(x) <= most_tokens
        wire = "ue8m0" if options.get("use_ue8m0") else "fp8" if use_fp8 else "bf16"
        self._note("low_latency", wire)
        experts, capacity = num_experts // self.group_size, most_tokens * self.group_size
        ids, own = self._gather(topk_idx)
        rows = ByExpert.of(self._gather(x)[0], ids - self.rank * experts, experts, capacity, wire)
        received = (rows.values, rows.scales) if use_fp8 else rows.values
        return received, rows.masked_m, (rows, own, topk_idx), DONE, lambda: None

    def low_latency_combine(self, x, topk_idx, topk_weights, handle, **options):
        rows, own, sent = handle
        assert x.dtype == torch.bfloat16 and x.is_contiguous() and x.shape == rows.values.shape
        assert torch.equal(topk_idx, sent)
        return self._sum(rows.combine(x, self._gather(topk_weights)[0]), own), DONE, lambda: None

    def _note(self, *form):
        if form not in self.used:
            self.used.add(form)
            print("deepep:", *form, flush=True)

    def _gather(self, rows):
        """All ranks' rows, and where this one's lie."""
        parts = [None] * self.group_size
        dist.all_gather_object(parts, rows.float().cpu(), self.group)
        first = sum(map(len, parts[: self.rank]))
        return torch.cat(parts).to(rows), slice(first, first + len(rows))

    def _sum(self, share, own):
        shares = self._gather(share[None])[0]
        return shares.sum(0)[own].bfloat16()
