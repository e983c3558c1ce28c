"""Speculative decoding leaves the target's output as it is, whatever the draft proposes."""

from dataclasses import replace

import pytest
import torch

from sglang_laguna.checkpoint.files import write_json
from sglang_laguna.checkpoint.synthetic_writer import write_dequantized
from sglang_laguna.demo.check import TOLERANCE, ask
from sglang_laguna.demo.run import MODEL

pytestmark = [pytest.mark.server, pytest.mark.gpu]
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
    assert error < TOLERANCE
    assert sum(greedy) > 0.85 * len(greedy)  # rounding decides the near ties

    sampling = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
    reply = server.post("/generate", {"input_ids": [11, 12], "sampling_params": sampling})
    assert reply.json()["meta_info"]["spec_verify_ct"] > 0
    assert server.output().count("laguna_hybrid: tier=") == 1


def test_dflash_with_a_random_draft(checkpoint, serve, tmp_path):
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
    )
    check_output(server, reference)


def test_a_drafts_own_moe_layers_go_to_the_stock_method(checkpoint, serve, tmp_path):
    folder, reference = checkpoint()
    write_dequantized(replace(MODEL, seed=1), tmp_path / "draft", torch.bfloat16)
    server = serve(
        *(folder, "cuda", "--speculative-algorithm", "STANDALONE"),
        *("--speculative-draft-model-path", tmp_path / "draft"),
        *("--speculative-num-steps", DRAFT_TOKENS - 1, "--speculative-eagle-topk", 1),
        *("--speculative-num-draft-tokens", DRAFT_TOKENS, "--disable-hybrid-swa-memory"),
    )
    check_output(server, reference)
