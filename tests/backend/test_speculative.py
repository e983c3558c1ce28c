"""Speculative decoding leaves the target's output as it is, whatever the draft proposes."""

from unittest import mock

import pytest
import torch

from sglang_laguna.demo.run import MODEL
from sglang_laguna.storage.files import write_json
from sglang_laguna.testing.check import ask
from sglang_laguna.testing.random_model import RandomLaguna
from sglang_laguna.testing.tolerance import LOGPROB_LIMIT
from sglang_laguna.testing.writers import write_dequantized, write_hybrid
from tests.backend.in_process import publish, resolve

DRAFT_TOKENS = 4


def check_output(server, reference):
    server.wait_for()
    answers = ask(server)
    error = reference.median_error(answers)
    greedy = []
    for answer in answers:
        logits = reference.model(torch.tensor([answer.prompt + answer.tokens])).logits[0]
        greedy += (
            logits[len(answer.prompt) - 1 : -1].argmax(-1) == torch.tensor(answer.tokens)
        ).tolist()
    print(error, sum(greedy), len(greedy))
    assert error < LOGPROB_LIMIT
    assert sum(greedy) > 0.85 * len(greedy)  # rounding decides the near ties

    sampling = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
    reply = server.post("/generate", {"input_ids": [11, 12], "sampling_params": sampling})
    assert reply.json()["meta_info"]["spec_verify_ct"] > 0
    assert server.output().count("laguna_hybrid: tier=") == 1


@pytest.mark.server
@pytest.mark.gpu
def test_dflash_with_a_random_draft(checkpoint, serve, probe, tmp_path):
    folder, reference = checkpoint()
    draft = MODEL.config() | {
        "architectures": ["DFlashLagunaForCausalLM"],
        "num_hidden_layers": 1,
        "layer_types": ["sliding_attention"],
        "mlp_layer_types": ["dense"],
        "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
        "num_attention_heads_per_layer": [MODEL.heads[0]],
        "dflash_config": {
            "block_size": DRAFT_TOKENS,
            "mask_token_id": MODEL.vocab - 1,
            "num_target_layers": MODEL.spec.num_layers,
            "target_layer_ids": [0, 1],
        },
    }
    write_json(tmp_path / "draft/config.json", draft)
    server = serve(
        *(folder, "cuda", "--speculative-algorithm", "DFLASH"),
        *("--speculative-draft-model-path", tmp_path / "draft"),
        *("--speculative-draft-load-format", "dummy"),
        path=[probe],
        env={"LAGUNA_PROBE_GREEDY_DFLASH": "1"},
    )
    check_output(server, reference)


class FullAttentionLaguna(RandomLaguna):
    """So that a draft of the same kind needs no sliding-window cache pool of its own."""

    def config(self):
        layer_types = ["full_attention"] * (self.sparse_layers + 1)
        return super().config() | {"layer_types": layer_types, "sliding_window": 0}


TWIN = FullAttentionLaguna(num_experts=16, top_k=4, head_dim=128, heads=(4, 4))


def draft_is_the_twin(folder):
    """The target's own weights in bf16, so that most proposals are accepted."""
    write_dequantized(TWIN, folder, torch.bfloat16)
    return (
        f"--speculative-algorithm STANDALONE --speculative-draft-model-path {folder} "
        f"--speculative-num-steps {DRAFT_TOKENS - 1} --speculative-eagle-topk 1 "
        f"--speculative-num-draft-tokens {DRAFT_TOKENS}"
    )


@pytest.mark.server
@pytest.mark.gpu
def test_a_draft_with_moe_layers(checkpoint, serve, tmp_path):
    folder, reference = checkpoint(TWIN)
    check_output(serve(folder, "cuda", *draft_is_the_twin(tmp_path / "draft").split()), reference)


@pytest.mark.in_sglang
def test_a_drafts_own_moe_layers_go_to_the_stock_method(tmp_path):
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.server_args import PortArgs

    write_hybrid(TWIN, tmp_path / "target")
    server_args = resolve(tmp_path / "target", draft_is_the_twin(tmp_path / "draft"))
    publish(server_args)
    # Stop once both models are loaded: the rest of speculative decoding needs a GPU.
    with (
        mock.patch.object(
            Scheduler, "init_memory_pools", autospec=True, side_effect=InterruptedError
        ) as next_step,
        pytest.raises(InterruptedError),
    ):
        Scheduler(server_args, PortArgs.init_new(server_args))
    (scheduler,) = next_step.call_args.args
    runners = scheduler.tp_worker.model_runner, scheduler.draft_worker.draft_worker.draft_runner
    target, draft = (runner.model.model.layers[1].mlp for runner in runners)

    assert type(target.experts.quant_method).__name__ == "HybridMoeMethod"
    assert type(draft.experts.quant_method).__name__ == "UnquantizedFusedMoEMethod"
    x = torch.randn(8, TWIN.hidden).bfloat16()
    with torch.no_grad():
        ours, stock = target(x).float(), draft(x).float()
    assert (ours - stock).norm() < 0.02 * stock.norm()
