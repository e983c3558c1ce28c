"""Each family in the published layout, as `convert --tier` writes it, in SGLang's own class."""

import pytest
from safetensors.torch import load_file

from sglang_laguna.checkpoint.hybrid import open_checkpoint
from sglang_laguna.storage.files import save_tensors
from tests.convert.cases import convert
from tests.convert.conftest import encoded_matrices, encoder, text
from tests.models import test_blocks, twins, writers
from tests.models.stand_ins import worker
from tests.models.test_tools import IN_TRANSFORMERS, publish

__all__ = ["encoded_matrices", "encoder", "text"]

pytestmark = [pytest.mark.in_sglang, pytest.mark.thorough]

ONLY_BPW = ("gpt_oss", "gemma4", "nemotron_h")


@pytest.fixture(params=[it for it in IN_TRANSFORMERS if it not in ONLY_BPW])
def converted(request, encoder, text, tmp_path):
    source, out, twin = publish(request.param, tmp_path), tmp_path / "out", tmp_path / "twin"
    assert convert(source, out, text, tier="TR2", accept_uncalibrated=True)
    checkpoint = open_checkpoint(out)
    assert checkpoint.layout.name == "published"
    tensors = {name: it.clone() for name, it in load_file(twin / "model.safetensors").items()}
    spec = checkpoint.spec.named_as(tensors)
    experts = writers.dequantized_experts(spec, 1, checkpoint.read_layer(1))
    if not experts.keys() <= tensors.keys():
        experts = writers.stacked(spec, 1, experts, tensors)
    assert experts.keys() <= tensors.keys()
    save_tensors(twin / "model.safetensors", tensors | experts)
    return out, source, test_blocks.transformers_block(twins.load(twin))


def test_the_block_matches_transformers(converted):
    out, source, expected = converted
    with worker(out, "cpu") as runner:
        test_blocks.check_block(test_blocks.find_block(runner.model, 1), expected, "cpu")
        test_blocks.check_other_weights(runner.model, source)
