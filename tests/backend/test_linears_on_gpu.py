"""Servers on a pack that exllamav3 wrote, in the modes that need a GPU."""

import pytest

from sglang_laguna.storage.files import read_json, write_json
from sglang_laguna.testing.check import PROMPTS, ask
from sglang_laguna.testing.network import HOST, free_port
from sglang_laguna.testing.tolerance import LOGPROB_LIMIT, RECORDED_LOGPROB_LIMIT
from tests.backend.test_packs import PACKS, errors
from tests.backend.test_parallel import LIMITS, ask_both, start_workers, summaries
from tests.models.test_servers import regrets_of

pytestmark = [pytest.mark.server, pytest.mark.gpu]

PACK = PACKS / "laguna-mul1"


def assert_greedy(server, answers):
    """By the server's own prefill. Rounding decides near ties, and may flip a route."""
    regrets = sorted(it for a in answers for it in regrets_of(server, a.prompt, a.tokens))
    assert regrets[int(0.9 * len(regrets))] < LOGPROB_LIMIT


def test_deterministic_answers_do_not_depend_on_the_batch(serve):
    server = serve(PACK, "cuda", "--enable-deterministic-inference", "--disable-radix-cache")
    server.wait_for()
    assert summaries(server)[0]["decoded_matrices"] == "0"
    assert max(errors(server, PACK.name)) < RECORDED_LOGPROB_LIMIT
    together = ask(server)
    assert ask(server, PROMPTS[::-1] * 3) == together[::-1] * 3
    assert [ask(server, [prompt])[0] for prompt in PROMPTS] == together


def test_dflash_drafts_through_the_packed_head(serve, probe, tmp_path):
    config = read_json(PACK / "config.json")
    del config["quantization_config"]
    shape = {"block_size": 4, "mask_token_id": config["vocab_size"] - 1, "target_layer_ids": [0, 1]}
    draft = config | {
        "architectures": ["DFlashLagunaForCausalLM"],
        "num_hidden_layers": 1,
        "layer_types": ["sliding_attention"],
        "mlp_layer_types": ["dense"],
        "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
        "num_attention_heads_per_layer": [config["num_attention_heads"]],
        "dflash_config": shape | {"num_target_layers": config["num_hidden_layers"]},
    }
    write_json(tmp_path / "draft/config.json", draft)
    drafting = serve(
        *(PACK, "cuda", "--speculative-algorithm", "DFLASH"),
        *("--speculative-draft-model-path", tmp_path / "draft"),
        *("--speculative-draft-load-format", "dummy"),
        path=[probe],
        env={"LAGUNA_PROBE_GREEDY_DFLASH": "1"},
    )
    plain = serve(PACK, "cuda")
    drafting.wait_for()
    plain.wait_for()
    assert summaries(drafting)[0]["decoded_matrices"] == "0"
    assert_greedy(plain, ask(drafting))


def test_prefill_and_decode_workers(serve):
    port, plain = free_port(), serve(PACK, "cuda", env={"LAGUNA_HYBRID_LINEARS": "decoded"})
    workers = start_workers(serve, PACK, "cuda", port, *LIMITS, env={"MC_TCP_BIND_ADDRESS": HOST})
    plain.wait_for()
    assert [fields["decoded_matrices"] for fields in summaries(*workers)] == ["0", "0"]
    assert_greedy(plain, ask_both(workers, port))
