"""Our experts in a family's block, against the same block on SGLang's own runner."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor

import pytest
from safetensors.torch import load_file

from sglang_laguna.models.spec import model_spec
from sglang_laguna.storage.files import read_json, save_tensors, write_json
from tests.models import writers
from tests.models.stand_ins import worker
from tests.models.test_blocks import check_block, find_block, inputs, run_block

pytestmark = [pytest.mark.thorough, pytest.mark.in_sglang]

FAMILIES = ("qwen3_vl_moe", "step3p5", "step3p7", "gpt_oss", "gemma4", "nemotron_h", "hy_v3")
FAMILIES += ("mistral4", "kimi_k2", "kimi_k25", "glm4_moe_lite")


@pytest.fixture(params=FAMILIES)
def folders(request, device, tmp_path):
    if device == "cpu" and request.param in ("step3p5", "step3p7", "nemotron_h"):
        pytest.skip("on a CPU, SGLang's runner lacks its activation")
    pack, _, decoded = writers.write_family(request.param, "stock", tmp_path)
    if request.param == "mistral4":
        rewrite_as_deepseek(decoded)
    return pack, decoded


def rewrite_as_deepseek(folder):
    """SGLang has no class for transformers' form of Mistral 4."""
    spec, tensors = model_spec(read_json(folder / "config.json")), {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        name = name.removeprefix("language_model.")
        if match := re.fullmatch(r"(.*\.experts)\.(\w+)_proj", name):
            parts = match[2].split("_")
            for expert, joined in enumerate(tensor):
                for part, matrix in zip(parts, joined.chunk(len(parts)), strict=True):
                    tensors[f"{match[1]}.{expert}.{part}_proj.weight"] = matrix.clone()
        elif name.startswith(("model.", "lm_head.")):
            tensors[name] = tensor.clone()
    save_tensors(folder / "model.safetensors", tensors)
    write_json(folder / "config.json", spec.family.served_as(spec.text_config))


def on_the_stock_runner(folder, hidden, device):
    arguments = "--moe-runner-backend triton --disable-shared-experts-fusion"
    with worker(folder, device, arguments) as runner:
        block = find_block(runner.model, 1)
        assert block.experts.w2_weight.numel() > 0
        return run_block(block, inputs(hidden).to(device)).tolist()


def test_the_block_matches_sglangs_own_on_the_decoded_weights(folders, device):
    pack, decoded = folders
    hidden = model_spec(read_json(pack / "config.json")).model_hidden
    # SGLang's settings belong to a process.
    context = multiprocessing.get_context("spawn" if device == "cuda" else "fork")
    with ProcessPoolExecutor(1, context) as other:
        expected = other.submit(on_the_stock_runner, decoded, hidden, device)
        with worker(pack, device) as runner:
            check_block(find_block(runner.model, 1), expected.result(), device)
