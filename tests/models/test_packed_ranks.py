"""Each rank's packed linears, against the share that SGLang's loader takes of the decoded twin."""

import re
from unittest import mock

import pytest

from sglang_laguna.testing.network import free_port
from tests.backend.in_process import bind_cpu_ranks, run_two_ranks
from tests.models import recipes, writers
from tests.models.stand_ins import load_draft, worker
from tests.models.test_all_to_all import PAD_HEADS
from tests.models.test_blocks import check_other_weights

pytestmark = pytest.mark.in_sglang

# With the rarer matrices that exllamav3 encodes.
LINEAR = re.compile(
    writers.LINEAR.pattern.replace(
        "|lm_head", r"|lm_head|visual.*attn\.proj|index_(qk?|[kvo])_proj|\b(e|h|main)_proj"
    )
)
DP_ATTENTION = "--attn-dp-size 2 --enable-dp-lm-head"


def case(family, arguments="", usual=False):
    marks = () if usual else pytest.mark.thorough
    return pytest.param((family, arguments), id=f"{family}{'-dp' * bool(arguments)}", marks=marks)


@pytest.fixture
def model(request, tmp_path, monkeypatch):
    monkeypatch.setattr(writers, "LINEAR", LINEAR)
    family, arguments = request.param
    mtp = family in recipes.WITH_MTP
    pack, _, published = writers.write_family(family, "stock", tmp_path, mtp=mtp)
    return pack, published, arguments, mtp


@pytest.mark.parametrize(
    "model",
    [
        # Its dense MLP is cut inside a run of 128, and it fuses trellises with 16-bit matrices.
        *(case(family, usual=family == "glm5_next") for family in recipes.SERVED),
        case("glm4_moe", DP_ATTENTION, usual=True),
        case("deepseek_v3", DP_ATTENTION),
    ],
    indirect=True,
)
def test_two_ranks_hold_their_shares(model):
    bind_cpu_ranks()
    port = free_port()
    run_two_ranks(lambda rank: check_rank(*model, rank, port))


def check_rank(pack, published, arguments, mtp, rank, port):
    # SGLang pads heads on a CPU alone. Qwen's linear attention needs the sizes that this step adds.
    if "linear_num_value_heads" not in (pack / "config.json").read_text():
        mock.patch(PAD_HEADS, lambda config, *_: config).start()
    with worker(pack, "cpu", f"--tp-size 2 {arguments}", rank, port) as runner:
        for model in [runner.model, *([load_draft(runner).model] if mtp else ())]:
            assert any(it.is_packed for it in model.stored_linears.values())
            check_other_weights(model, published)
