"""Mistral 4's query scale in absorbed attention, which a GPU runs at every decode step."""

from unittest import mock

import pytest
import torch

from tests.backend.in_process import start_worker
from tests.models.writers import write_family


@pytest.fixture
def mistral(tmp_path):
    return write_family("mistral4", "stock", tmp_path)[0]


@pytest.mark.in_sglang
def test_every_attention_backend_gets_the_scale_once(mistral):
    attention = start_worker(mistral).model.model.layers[0].self_attn
    positions, factors = torch.tensor([7, 8, 24]), 1 + 0.5 * torch.tensor([1.0, 2, 4]).log()
    factors = factors[:, None, None]
    for backend, fuses_rope in (("triton", 0), ("fa3", 0), ("trtllm_mla", 0), ("trtllm_mla", 1)):
        attention.current_attention_backend = backend
        ones = [torch.ones(3, 2, 4) for _ in range(4)]
        with (
            mock.patch.object(attention, "_fuse_rope_for_trtllm_mla", return_value=fuses_rope),
            mock.patch.object(attention.attn_mqa, "forward", side_effect=InterruptedError) as run,
            pytest.raises(InterruptedError),
        ):
            attention.forward_absorb_core(*ones, mock.Mock(), None, positions, None, factors, None)
        given = run.call_args.kwargs
        assert given.get("llama_4_scaling") is None  # the backend would apply it again
        queries = torch.cat([run.call_args.args[0], given.get("q_rope", torch.empty(0))], -1)
        torch.testing.assert_close(queries, factors.expand(3, 2, 8))

    with (
        mock.patch.object(attention, "use_intel_amx_backend", True, create=True),
        mock.patch.object(torch.ops, "sgl_kernel", create=True) as kernels,
    ):
        kernels.qkv_proj_with_rope_fused_weight.return_value = torch.ones(3, 2, 8), None, None
        state = attention.forward_absorb_fused_mla_rope_cpu_prepare(positions, None, None, None)
    torch.testing.assert_close(state[0], factors.expand(3, 2, 8))
