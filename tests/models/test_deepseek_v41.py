"""DeepSeek-V4.1 in its published form, with the parts that DeepSeek-V4 lacks."""

import pytest
import torch
from safetensors.torch import load_file

from tests.backend.models import edited_tensors
from tests.models import deepseek_v41
from tests.models.stand_ins import load_draft, worker
from tests.models.test_blocks import check_other_weights


@pytest.fixture
def small(tmp_path):
    return deepseek_v41.write_small(tmp_path)


@pytest.mark.in_sglang
def test_shared_caches_tables_and_dspark_layers_get_their_weights(small):
    pack, decoded = small
    with edited_tensors(pack) as tensors:  # as exllamav3's converter adds it
        tensors["layers.1.attn.compressor.ape"] = torch.zeros(2, 512)
    with worker(pack, "cpu") as runner:
        model, draft = runner.model, load_draft(runner).model
        table = load_file(decoded / "model.safetensors")["layers.1.engram.embed.weight"]
        assert model.model.layers[1].engram.embed.weight.float().equal(table.float())
        assert model.stored_linears["layers.4.attn.indexer.wq_b"].is_packed
        assert model.stored_linears["layers.1.attn.compressor.wgate"].is_decoded
        for loaded in (model, draft):
            check_other_weights(loaded, decoded)
