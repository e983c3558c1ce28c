"""A draft that does not come from the served checkpoint."""

import pytest
from safetensors.torch import load_file

from sglang_laguna.errors import LagunaError
from sglang_laguna.storage.files import save_tensors
from sglang_laguna.testing.writers import write_hybrid
from tests.backend.in_process import publish, resolve
from tests.backend.test_speculative import TWIN, draft_is_the_twin


@pytest.mark.in_sglang
@pytest.mark.parametrize(
    ("stored", "parameter"),
    [
        ("layers.1.self_attn.k_proj", "layers.1.self_attn.qkv_proj"),
        ("layers.1.input_layernorm", "layers.1.input_layernorm"),
        ("norm", "norm"),
    ],
)
def test_a_draft_that_lacks_a_matrix_or_a_norm_is_refused(tmp_path, stored, parameter):
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.server_args import PortArgs

    write_hybrid(TWIN, tmp_path / "target")
    flags = draft_is_the_twin(tmp_path / "draft")
    for shard in (tmp_path / "draft").glob("*.safetensors"):
        tensors = load_file(shard)
        tensors.pop(f"model.{stored}.weight", None)
        save_tensors(shard, tensors)
    publish(server_args := resolve(tmp_path / "target", flags))
    with pytest.raises(LagunaError, match=f"tensor of model.{parameter}.weight,"):
        Scheduler(server_args, PortArgs.init_new(server_args))
