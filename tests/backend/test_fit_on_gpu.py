"""`sglang-laguna fit` against the pools of real servers. The card must be otherwise empty."""

import json
import re
import subprocess
import sys

import pytest
import torch
from transformers import AutoConfig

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
SERVE = f"serve {FLAG} --load-format dummy --skip-tokenizer-init"
SERVE += " --attention-backend triton --sampling-backend pytorch"


def program(package):
    return [sys.executable, "-c", f"from {package}.cli.main import main; main()"]


@pytest.mark.parametrize(("family", "cache"), [("laguna", "fp8_e4m3"), ("deepseek_v3", "bfloat16")])
def test_the_tokens_are_within_5_percent_of_the_servers(family, cache, cleanup, tmp_path):
    if torch.cuda.get_device_properties(0).total_memory < 75 * GIB:
        pytest.skip("needs a GPU with 80 GB")
    model = tmp_path / "model"
    write_json(model / "config.json", CONFIGS[family]() | DESCRIPTIONS["stock"])
    command = [*program("sglang"), *SERVE.split(), "--model-path", str(model)]
    command += ["--kv-cache-dtype", "auto" if cache == "bfloat16" else cache]
    env = server_environment("cuda")
    server = cleanup.enter_context(Process(command, free_port(), tmp_path / "server.log", env))

    fit = [*program("sglang_laguna"), "fit", model, "--tp-size", "1", "--json"]
    caches = json.loads(subprocess.check_output(fit, env=env))["caches"]
    (predicted,) = (it["kv_tokens"] for it in caches if it["kv_cache_dtype"] == cache)

    server.wait_for("Memory pool end")  # the graphs, which take minutes, come after the pool
    found = int(re.search(r"(?:full_layer_tokens=|#tokens: )(\d+)", server.output())[1])
    print(f"FIT {family} {cache}: {predicted:,} for {found:,}, {predicted / found - 1:+.2%}")
    assert predicted == pytest.approx(found, rel=0.05)
