"""A real server, under CUDA graphs, for each family whose attention is sparse."""

import re

import pytest
import torch

from sglang_laguna.testing.check import Reference, ask, score
from sglang_laguna.testing.tolerance import LOGPROB_LIMIT
from tests.backend.test_parallel import summaries
from tests.backend.test_serving import flush
from tests.models import attention, deepseek_v41, twins, writers
from tests.models.test_servers import ARGUMENTS, TEXT_ONLY

pytestmark = [pytest.mark.server, pytest.mark.gpu, pytest.mark.thorough]

_STATES = ("--max-mamba-cache-size", 128, *TEXT_ONLY)
_DSA = ("--attention-backend", "dsa", "--kv-cache-dtype", "bfloat16")
_DSA += ("--dsa-prefill-backend", "tilelang", "--dsa-decode-backend", "tilelang")
_DSV4 = ("--attention-backend", "dsv4", "--max-total-tokens", 65536, "--swa-full-tokens-ratio", 0.5)
_DSV4 += ("--chunked-prefill-size", 1024)
FLAGS = {
    "glm5_next": (*_DSA, *_STATES),
    "glm_moe_dsa": _DSA,
    "qwen4_exp": _STATES,
    "deepseek_v4": _DSV4,
    "deepseek_v41": _DSV4,
}


@pytest.fixture
def start(serve, probe, tmp_path):
    env = attention.for_this_host(probe) | {"HF_MODULES_CACHE": str(tmp_path)}
    env |= {"TORCHDYNAMO_DISABLE": "1"}  # compiling SGLang's small helpers outlasts the test

    def start(family, folder, *more, settings=(), **options):
        arguments = (*ARGUMENTS, *FLAGS[family], "--decode-log-interval", 1, *more)
        return serve(folder, "cuda", *arguments, path=[probe], env=env | dict(settings), **options)

    return start


def answers_under_graphs(server):
    server.wait_for()
    answers = ask(server)
    assert set(re.findall(r"Decode batch.*cuda graph: (\w+)", server.output())) == {"True"}
    fields = summaries(server)[0]
    assert fields["kernels"] != "reference" and int(fields["packed_matrices"]) > 0
    return answers


def check(family, error, swapped):
    print(f"SERVED {family}: {error:.4f}, with experts swapped {swapped:.4f}")
    assert error < LOGPROB_LIMIT < swapped / 3


@pytest.mark.parametrize("family", ["glm5_next", "glm_moe_dsa", "qwen4_exp", "deepseek_v4"])
def test_a_stock_pack_matches_transformers(family, start, tmp_path):
    pack, twin, _ = writers.write_family(family, "stock", tmp_path)
    server = start(family, pack)
    reference = Reference(twins.load_as_served(twin))
    answers = answers_under_graphs(server)
    error = reference.median_error(answers)
    for name, stack in reference.model.named_parameters():
        if ".experts." in name:
            stack.data = stack.data.roll(1, 0)
    check(family, error, reference.median_error(answers))


def median_error(stock, answers):
    errors = []
    for answer in answers:
        (expected,) = score(stock, torch.tensor([answer.prompt + answer.tokens]))
        errors.append(expected[-len(answer.tokens) :] - torch.tensor(answer.logprobs))
    return float(torch.cat(errors).abs().median())


def test_deepseek_v41_matches_stock_sglang_on_the_decoded_weights(start, tmp_path):
    """transformers has no class for it."""
    family, swap = "deepseek_v41", {"LAGUNA_PROBE_SWAP_STOCK_EXPERTS": "1"}
    pack, decoded = deepseek_v41.write_small(tmp_path)
    server = start(family, pack)
    eager = ("--disable-decode-cuda-graph", "--disable-prefill-cuda-graph")
    stock = start(family, decoded, *eager, settings=swap, flag="--moe-runner-backend triton")
    answers = answers_under_graphs(server)
    stock.wait_for()
    error = median_error(stock, answers)
    flush(stock)
    check(family, error, median_error(stock, answers))
