"""A draft that does not come from the served checkpoint."""

import pytest
from safetensors.torch import load_file

from sglang_laguna.errors import LagunaError
from sglang_laguna.storage.files import save_tensors
from sglang_laguna.testing.writers import write_hybrid
from tests.backend.in_process import publish, resolve
from tests.backend.test_speculative import TWIN, draft_is_the_twin


@pytest.mark.in_sglang
def test_a_draft_that_lacks_a_matrix_is_refused(tmp_path):
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.server_args import PortArgs

    write_hybrid(TWIN, tmp_path / "target")
    flags = draft_is_the_twin(tmp_path / "draft")
    for shard in (tmp_path / "draft").glob("*.safetensors"):
        tensors = load_file(shard)
        tensors.pop("model.layers.1.self_attn.k_proj.weight", None)
        save_tensors(shard, tensors)
    publish(server_args := resolve(tmp_path / "target", flags))
    with pytest.raises(LagunaError, match=r"tensor of model.layers.1.self_attn.qkv_proj.weight,"):
        Scheduler(server_args, PortArgs.init_new(server_args))
