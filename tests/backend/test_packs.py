"""Checkpoints that exllamav3's own converter wrote, against the answers that exllamav3 gave."""

import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from sglang_laguna.testing.check import score
from sglang_laguna.testing.tolerance import RECORDED_LOGPROB_LIMIT
from tests.backend.test_parallel import serve_two_ranks, summaries
from tests.backend.test_serving import flush

pytestmark = pytest.mark.server

PACKS = Path(__file__).parents[1] / "golden/packs"


def errors(server, pack):
    """The median errors of prefill, and of decoding."""
    recorded = load_file(PACKS / f"{pack}.expected.safetensors")
    rows, expected = recorded["input_ids"], recorded["logprobs"]
    prefill = score(server, rows) - expected[:, :-1].gather(2, rows[:, 1:, None])[..., 0]
    decode = [decode_errors(server, *pair) for pair in zip(rows, expected, strict=True)]
    return float(prefill.abs().median()), float(torch.cat(decode).median())


def decode_errors(server, row, expected):
    """A bias makes a prompt go on with its recorded token, so the next comes from a decode step."""
    lengths, probed = range(8, 46, 5), list(range(3, 483, 10))  # one batch of the largest graph
    sampling = [
        {"temperature": 0, "max_new_tokens": 2, "logit_bias": {str(int(row[length])): 100}}
        for length in lengths
    ]
    prompts = [row[:length].tolist() for length in lengths]
    body = {"input_ids": prompts, "sampling_params": sampling, "return_logprob": True}
    reply = server.post("/generate", body | {"token_ids_logprob": probed})
    assert reply.ok, reply.text
    found = []
    for length, result in zip(lengths, reply.json(), strict=True):
        assert result["output_ids"][0] == row[length]
        got = torch.tensor(
            [step[0] for step in result["meta_info"]["output_token_ids_logprobs"][1]]
        )
        # The bias shifts every other token's log-probability alike.
        difference = got - expected[length, probed]
        found.append((difference - difference.median()).abs())
    return torch.cat(found)


def check(servers, pack, device):
    found = errors(servers[0], pack)
    print(pack, found, summaries(*servers))
    assert all(error < RECORDED_LOGPROB_LIMIT for error in found)
    if device == "cuda":
        log = servers[0].output()
        assert "kernels=reference" not in log
        assert set(re.findall(r"Decode batch.*cuda graph: (\w+)", log)) == {"True"}
    for fields in summaries(*servers):
        assert (fields["linears"], fields["decoded_matrices"]) == ("packed", "0")
        assert int(fields["packed_matrices"]) >= 9
    return fields


@pytest.mark.parametrize(
    ("pack", "up_scale", "sabotage"),
    [("laguna-mul1", "128", "factor"), ("qwen3-mixed", "1", "padding"), ("glm4-mcg", "1", "drop")],
)
def test_a_pack_as_it_was_written(pack, up_scale, sabotage, device, serve, probe, tmp_path):
    order = tmp_path / "sabotage"
    env = {"LAGUNA_PROBE_SABOTAGE": str(order)} if device == "cpu" else {}
    server = serve(PACKS / pack, device, "--decode-log-interval", 1, path=[probe], env=env)
    server.wait_for()
    fields = check([server], pack, device)
    assert (fields["layout"], fields["up_scale"]) == ("stock", up_scale)
    if device == "cpu":
        order.write_text(sabotage)
        flush(server)
        mishandled = errors(server, pack)
        print(sabotage, mishandled)
        assert all(error > 1.5 * RECORDED_LOGPROB_LIMIT for error in mishandled)


def test_qwen_with_mixed_rates_and_padding_at_tp2(serve, device):
    """The second rank holds 64 real channels and 64 of padding."""
    servers = serve_two_ranks(serve, PACKS / "qwen3-mixed", device, "--decode-log-interval", 1)
    fields = check(servers, "qwen3-mixed", device)
    assert fields["encodings"] == "K2-mul1+K2.5-mul1+K3.5-mul1+K5-mul1"
