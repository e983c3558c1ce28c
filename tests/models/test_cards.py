"""SGLang's own resolution of each family's launch line, as if on each kind of card."""

import os
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest

from sglang_laguna.backend import NAME
from sglang_laguna.backend.attention import TILELANG_FLAGS
from sglang_laguna.backend.cache_sizes import TargetCard, as_if_on
from sglang_laguna.errors import LagunaError
from sglang_laguna.units import GIB
from tests.models import recipes, writers

pytestmark = pytest.mark.in_sglang

ARCHS = (86, 90, 100, 120, 121)
NEWER_CARD = "serve this model on sm_90 or newer"
# By family and card, the remedy that the default line gets.
REFUSED = {
    **{it: {86: NEWER_CARD} for it in ("glm_moe_dsa", "deepseek_v4", "deepseek_v41")},
    **{
        it: {86: NEWER_CARD, 120: f"use {TILELANG_FLAGS}", 121: f"use {TILELANG_FLAGS}"}
        for it in ("glm5_next", "deepseek_v32")
    },
}
# The attention backends that have kernels for only some cards.
ONLY_ON = {"fa3": (86, 90), "trtllm": (100,), "trtllm_mla": (100,), "flashmla_kv": (90, 100)}
ONLY_ON |= {"flashmla_sparse": (90, 100), "flashinfer_sparse_mla": (120, 121)}


@contextmanager
def on_card(arch):
    """Gives a record of the times that a checkpoint was opened."""
    from sglang_laguna.backend import served

    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ))  # SGLang keeps some choices there
        stack.enter_context(as_if_on(TargetCard(96 * GIB, divmod(arch, 10))))
        stack.enter_context(mock.patch("sglang_laguna.backend.launch._archs", return_value=[arch]))
        for needs_nvcc in ("require_compiler", "require_library"):
            stack.enter_context(mock.patch(f"sglang_laguna.ops.jit.{needs_nvcc}"))
        opens = mock.patch.object(served, "open_checkpoint", wraps=served.open_checkpoint)
        yield stack.enter_context(opens)


def resolved(pack, flags=""):
    from sglang.srt.arg_groups.overrides import resolving_view
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args

    load_plugins()
    line = f"--model-path {pack} --quantization exl3 --trust-remote-code --device cuda {flags}"
    server_args = prepare_server_args(line.split())
    server_args.resolve_once()
    return resolving_view(server_args)


@pytest.fixture
def pack(family, tmp_path):
    return writers.write_family(family, "stock", tmp_path)[0]


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(it, marks=() if it in ("glm5_next", "deepseek_v41") else pytest.mark.thorough)
        for it in recipes.SERVED
    ],
)
def test_the_default_line_suits_the_card_or_is_refused_before_the_download(family, pack):
    os.environ["HF_MODULES_CACHE"] = str(pack.parent)
    # Its replay needs layers that share a compressed cache, which the small model lacks.
    flags = "--no-enable-decoder-swa-bounded-replay" * (family == "deepseek_v41")
    for arch in ARCHS:
        remedy = REFUSED.get(family, {}).get(arch, "")
        with on_card(arch) as opens:
            if remedy:
                with pytest.raises(LagunaError, match=f"sm_{arch}: {remedy}"):
                    resolved(pack, flags)
                assert [call.kwargs["weights"] for call in opens.call_args_list] == [False]
            if remedy != NEWER_CARD:
                check_backends(resolved(pack, f"{flags} {remedy.removeprefix('use ')}"), arch)


def check_backends(chosen, arch):
    attention = chosen.attention_backend, chosen.dsa_prefill_backend, chosen.dsa_decode_backend
    print(arch, attention, chosen.kv_cache_dtype, chosen.dsv4_attn_backend)
    assert all(arch in ONLY_ON.get(backend, ARCHS) for backend in attention)
    assert (chosen.moe_runner_backend, chosen.moe_a2a_backend) == (NAME, "none")
    assert chosen.quantization is None and chosen.disable_shared_experts_fusion
    assert chosen.dsv4_attn_backend != "flashmla_mega"


@pytest.mark.parametrize("family", ["glm_moe_dsa"])
def test_flags_that_lead_to_a_data_centre_backend_are_refused(pack):
    with on_card(120), pytest.raises(LagunaError, match="use --kv-cache-dtype fp8_e4m3"):
        resolved(pack, "--kv-cache-dtype bfloat16")
