"""A conversion of each family, with packed linears, in SGLang."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from sglang_laguna.checkpoint.hybrid import open_checkpoint
from sglang_laguna.storage.files import save_tensors
from sglang_laguna.testing.check import Reference, ask
from sglang_laguna.testing.tolerance import LOGPROB_LIMIT
from tests.convert.cases import convert
from tests.convert.conftest import encoded_matrices, encoder, sources, text
from tests.models import attention, twins
from tests.models.recipes import HIDDEN, TOO_NEW, WIDTH
from tests.models.stand_ins import worker
from tests.models.test_blocks import check_other_weights
from tests.models.test_servers import ARGUMENTS, GPU_ARGUMENTS, ON_CPU, TEXT_ONLY
from tests.models.test_sparse_attention_servers import FLAGS
from tests.models.test_tools import IN_TRANSFORMERS, publish

__all__ = ["encoded_matrices", "encoder", "sources", "text"]
pytestmark = pytest.mark.thorough

# Families without a recipe, by the kind of source that the converter's tests have for them.
OTHERS = {"laguna": "bf16", "granitemoe": "granite", "qwen3_moe": "qwen"}
CONVERTIBLE = [family for family in IN_TRANSFORMERS if family not in TOO_NEW]
# A CPU serves these with plain torch for some of SGLang's operators.
WITH_STAND_INS = ("deepseek_v3", "glm4_moe_lite", "kimi_k25", "mistral4", "qwen3_vl_moe")
NO_CPU_SERVER = [family for family in CONVERTIBLE if family not in (*ON_CPU, *WITH_STAND_INS)]
SPARSE = FLAGS | {"deepseek_v32": FLAGS["glm_moe_dsa"]}
MORE_ARGUMENTS = GPU_ARGUMENTS | {
    **SPARSE,
    "kimi_k25": TEXT_ONLY,
    "qwen3_5_moe_text": GPU_ARGUMENTS["qwen3_next"],
}
# With padding, 8-bit trellises would take more than `--bpw` may be.
UNPADDED = {
    "gpt_oss": {"hidden_size": HIDDEN, "intermediate_size": WIDTH},
    **{family: {"moe_intermediate_size": WIDTH} for family in ("gemma4", "nemotron_h")},
}


@pytest.fixture
def converted(request, encoder, sources, text, tmp_path):
    """The result, its source, and the source as transformers loads it."""
    family, out = request.param, tmp_path / "out"
    sizes = UNPADDED.get(family, {})
    source = sources(OTHERS[family]) if family in OTHERS else publish(family, tmp_path, **sizes)
    convert(source, out, text, bpw=8.0, rates="8", linear_bits=8, accept_uncalibrated=True)
    return family, out, source, source if family in OTHERS else tmp_path / "twin"


def served(families, device, *marks):
    convertible = (it for it in (*OTHERS, *families) if it in (*OTHERS, *IN_TRANSFORMERS))
    return [pytest.param(family, device, marks=marks) for family in convertible]


@pytest.mark.server
@pytest.mark.parametrize(
    ("converted", "device"),
    [*served((*ON_CPU, *WITH_STAND_INS), "cpu"), *served(CONVERTIBLE, "cuda", pytest.mark.gpu)],
    indirect=["converted"],
)
def test_a_server_agrees_with_the_source(converted, device, serve, probe, tmp_path):
    family, out, _, twin = converted
    env = {"HF_MODULES_CACHE": str(tmp_path), "LAGUNA_PROBE_CPU_ATTENTION": "1"}
    if family in WITH_STAND_INS:
        env["LAGUNA_PROBE_CPU_OPERATORS"] = "1"
    if family in SPARSE:  # that kernel takes only the published sizes
        env |= attention.for_this_host(probe) | {"SGLANG_OPT_USE_TILELANG_MHC_PRE": "0"}
    server = serve(out, device, *ARGUMENTS, *MORE_ARGUMENTS.get(family, ()), path=[probe], env=env)
    reference = Reference(twins.load_as_served(twin))
    server.wait_for()
    error = reference.median_error(ask(server))
    print(f"SERVED converted {family} on {device}: {error:.4f}")
    assert error < LOGPROB_LIMIT
    count = len(open_checkpoint(out).layout.dense)
    assert count > 0 and f"linears=packed packed_matrices={count} " in server.output()


@pytest.fixture
def with_decoded_twin(converted, tmp_path):
    _, out, source, _ = converted
    tensors = load_file(source / "model.safetensors")
    for module, matrix in open_checkpoint(out).layout.dense.items():
        weight, decoded = tensors[f"{module}.weight"], matrix.decode("cpu", torch.bfloat16)
        assert (decoded - weight).float().norm() < 2**-6 * weight.float().norm()
        tensors[f"{module}.weight"] = decoded
    save_tensors(tmp_path / "decoded/model.safetensors", tensors)
    shutil.copy(source / "config.json", tmp_path / "decoded")
    return out, tmp_path / "decoded"


@pytest.mark.in_sglang
@pytest.mark.parametrize("converted", NO_CPU_SERVER, indirect=True)
def test_where_no_cpu_server_runs_the_class_holds_the_sources_weights(with_decoded_twin):
    out, decoded = with_decoded_twin
    with worker(out, "cpu") as runner:
        held = runner.model.stored_linears.values()
        assert held and all(linear.is_packed for linear in held)
        check_other_weights(runner.model, decoded)
