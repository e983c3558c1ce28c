"""The most served families, converted by exllamav3 1.7.4 itself, against its own answers.

exllamav3 builds its extension at its first import, which takes about five minutes on 16 cores.
"""

import shutil
import subprocess
import sys
from importlib.metadata import distributions

import pytest
import torch

from sglang_laguna.storage.files import read_json, save_tensors, write_json
from sglang_laguna.testing.check import ask
from sglang_laguna.testing.tolerance import RECORDED_LOGPROB_LIMIT
from tests.backend.test_linears_on_gpu import assert_greedy
from tests.backend.test_packs import errors
from tests.models import deepseek_v41, writers
from tests.models.published import LIMIT
from tests.models.test_servers import MTP
from tests.models.test_sparse_attention_servers import answers_under_graphs, start
from tests.models.test_tools import HARDER

__all__ = ["start"]

HAS_EXLLAMA = any(it.version == "1.7.4" for it in distributions(name="exllamav3"))
pytestmark = [pytest.mark.server, pytest.mark.gpu, pytest.mark.thorough]
pytestmark += [pytest.mark.skipif(not HAS_EXLLAMA, reason="needs exllamav3 1.7.4")]

DRAFTS = {"glm5_next": MTP, "qwen4_exp": MTP, "deepseek_v41": ("--speculative-algorithm", "DSPARK")}
ROWS, TOKENS = 16, 256  # of calibration
GLM_IMAGES = {"patch_size": 14, "temporal_patch_size": 2, "merge_size": 2}
GLM_IMAGES |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
GLM_IMAGES |= {"min_image_tokens": 16, "max_image_tokens": 256}
GLM_IMAGES |= {"image_processor_type": "Glm5NextImageProcessor"}


def write_source(family, root):
    """With its MTP layers, and any n-gram table."""
    if family == "deepseek_v41":
        return deepseek_v41.write_small(root)[1]
    # Its MTP layer's fused norm needs over 256 channels.
    changes = {"hidden_size": 512, "vocab_size": 512}
    changes |= HARDER[family] if family == "qwen4_exp" else {}
    # exllamav3 clamps the gate after SiLU, transformers and SGLang before it. That moves a
    # log-probability by 0.17 at the recipe's limit of 1, and not at the published one.
    changes |= LIMIT if family == "glm5_next" else {}
    source = writers.write_family(family, "experts-only", root, mtp=True, **changes)[2]
    for file in deepseek_v41.TOKENIZER.glob("tokenizer*"):
        shutil.copy(file, source)
    if family == "glm5_next":  # as it is published, which transformers does not write
        config = read_json(source / "config.json")
        config["text_config"]["layer_types"] = ["linear_attention", "deepseek_sparse_attention"]
        write_json(source / "config.json", config)
        write_json(source / "processor_config.json", {"image_processor": GLM_IMAGES})
    return source


def run(*command):
    subprocess.run([sys.executable, "-m", *map(str, command)], check=True)


@pytest.mark.parametrize("family", DRAFTS)
def test_the_pack_is_served_as_exllamav3_serves_it(family, start, tmp_path):
    source, pack, text = write_source(family, tmp_path), tmp_path / "exl3", tmp_path / "text"
    tokens = torch.randint(3, 500, (ROWS, TOKENS), generator=torch.Generator().manual_seed(1))
    save_tensors(text, {"input_ids": tokens})
    run(
        *("exllamav3.conversion.convert_model", "--bits", 4, "--work_dir", tmp_path / "work"),
        *("--in_dir", source, "--out_dir", pack),
        *("--cal_data", text, "--cal_rows", ROWS, "--cal_cols", TOKENS),
    )
    assert read_json(pack / "config.json")["quantization_config"]["version"] == "1.7.4"
    run("tests.models.exllama_answers", pack, f"{pack}.expected.safetensors")

    server, drafting = start(family, pack), start(family, pack, *DRAFTS[family])
    answers_under_graphs(server)
    found = errors(server, pack)
    print(f"SERVED exllamav3's {family}: {found}")
    assert all(error < RECORDED_LOGPROB_LIMIT for error in found)
    drafting.wait_for()
    assert "laguna_hybrid draft: " in drafting.output()
    assert_greedy(server, ask(drafting))
