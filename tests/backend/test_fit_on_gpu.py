"""`sglang-laguna fit` against the pools of real servers. The card must be otherwise empty."""

import json
import re
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig

from benchmarks.serve.models import write_pack
from sglang_laguna.backend import FLAG
from sglang_laguna.storage.files import write_json
from sglang_laguna.testing.network import free_port
from sglang_laguna.testing.random_model import LAGUNA_S
from sglang_laguna.testing.server import Process, server_environment
from sglang_laguna.units import GIB
from tests.models.writers import DESCRIPTIONS

pytestmark = [pytest.mark.server, pytest.mark.gpu]

# transformers' defaults are DeepSeek-V3's sizes. It lacks these keys, which SGLang reads.
DEEPSEEK = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}
DEEPSEEK |= {"architectures": ["DeepseekV3ForCausalLM"], "num_nextn_predict_layers": 0}
CONFIGS = {
    "laguna": LAGUNA_S.config,
    "deepseek_v3": lambda: AutoConfig.for_model(
        "deepseek_v3", num_hidden_layers=9, dtype="bfloat16", **DEEPSEEK
    ).to_dict(),
}
# Not `start_server`, whose small limits change how SGLang divides the card.
SERVE = f"{FLAG} --skip-tokenizer-init --attention-backend triton --sampling-backend pytorch"


def program(package):
    return [sys.executable, "-c", f"from {package}.cli.main import main; main()"]


def compare(model, flags, **settings):
    if torch.cuda.get_device_properties(0).total_memory < 75 * GIB:
        pytest.skip("needs a GPU with 80 GB")
    line, env = [*SERVE.split(), *flags.split()], server_environment("cuda") | settings
    fit = [*program("sglang_laguna"), "fit", model, "--json", "--", *line]
    report = json.loads(subprocess.check_output(fit, env=env))
    command = [*program("sglang"), "serve", "--model-path", str(model), *line]
    log = model.parent / f"server-{(port := free_port())}.log"
    with Process(command, port, log, env) as server:
        server.wait_for("Memory pool end")  # the graphs, which take minutes, come after the pool
        found = int(re.search(r"(?:full_layer_tokens=|#tokens: )(\d+)", server.output())[1])
    predicted = report["caches"][0]["kv_tokens"]
    print(f"FIT {flags} {settings}: {predicted:,} for {found:,}, {predicted / found - 1:+.2%}")
    assert predicted == pytest.approx(found, rel=0.01)


@pytest.mark.parametrize(("family", "cache"), [("laguna", "fp8_e4m3"), ("deepseek_v3", "auto")])
def test_the_tokens_are_within_1_percent_of_the_servers(family, cache, cleanup, tmp_path):
    write_json(tmp_path / "model/config.json", CONFIGS[family]() | DESCRIPTIONS["stock"])
    compare(tmp_path / "model", f"--load-format dummy --kv-cache-dtype {cache}")


@pytest.fixture(scope="module")
def whole_pack(tmp_path_factory):
    """Laguna-S with few experts. Decoding its linears takes about 8% of an H100's cache."""
    folder = tmp_path_factory.mktemp("whole") / "model"
    write_pack(replace(LAGUNA_S, num_experts=16), folder)
    return folder


@pytest.mark.parametrize("linears", ["packed", "decoded"])
def test_so_are_they_with_trellis_linears(linears, whole_pack, cleanup):
    compare(whole_pack, "--kv-cache-dtype fp8_e4m3", LAGUNA_HYBRID_LINEARS=linears)
