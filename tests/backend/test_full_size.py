"""All 48 layers of Laguna-S on one GPU, with dummy weights."""

import re

import pytest
import torch

from sglang_laguna.checkpoint.hybrid import open_checkpoint
from sglang_laguna.testing.check import ask
from sglang_laguna.testing.random_model import LAGUNA_S
from sglang_laguna.testing.writers import write_hybrid

pytestmark = [pytest.mark.server, pytest.mark.gpu]


def test_laguna_s_tr3_starts_with_little_more_than_its_stored_bytes(serve, probe, tmp_path):
    if torch.cuda.get_device_properties(0).total_memory < 75 * 2**30:
        pytest.skip("needs a GPU with 80 GB")
    write_hybrid(LAGUNA_S, tmp_path / "model", weights=False)
    server = serve(
        *(tmp_path / "model", "cuda", "--load-format", "dummy", "--kv-cache-dtype", "fp8_e4m3"),
        *("--mem-fraction-static", 0.9, "--max-total-tokens", 10**8),
        path=[probe],
    )
    server.wait_for()
    assert all(torch.tensor(answer.logprobs).isfinite().all() for answer in ask(server))
    log = server.output()
    pattern = "probe:|laguna_hybrid:|Load weight|KV Cache is|max_total_num_tokens="
    print(*(line for line in log.splitlines() if re.search(pattern, line)), sep="\n")

    dense = int(re.search(r"probe: experts-next allocated=(\d+)", log)[1])
    total, peak = map(int, re.search(r"probe: loaded allocated=(\d+) peak=(\d+)", log).groups())
    stored = open_checkpoint(tmp_path / "model", weights=False).expert_bytes()
    layer = stored / LAGUNA_S.sparse_layers
    print(f"{stored=} resident={(total - dense) / stored:.4f} peak={(peak - total) / layer:.2f}")
    assert stored <= total - dense <= 1.03 * stored
    assert peak - total <= layer
