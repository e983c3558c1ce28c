"""One server at a time, against transformers."""

import re
from dataclasses import replace

import pytest

from sglang_laguna.checkpoint.nvfp4_layouts import MODELOPT
from sglang_laguna.demo.run import MODEL
from sglang_laguna.testing.check import PROMPTS, Reference, ask
from sglang_laguna.testing.tolerance import LOGPROB_LIMIT
from tests.backend.models import edited_tensors, write_family

pytestmark = pytest.mark.server


ADMIN_KEY, AS_ADMIN = "--admin-api-key KEY", {"headers": {"Authorization": "Bearer KEY"}}


def flush(server, **options):
    assert server.post("/flush_cache?timeout=30", {}, **options).ok


def test_compacted_tr3_matches_transformers_until_its_tail_is_damaged(
    checkpoint, serve, probe, tmp_path
):
    folder, reference = checkpoint()
    order = tmp_path / "sabotage"
    env = {"LAGUNA_PROBE_SABOTAGE": str(order)}
    server = serve(folder, "cpu", *ADMIN_KEY.split(), path=[probe], env=env)
    server.wait_for()
    assert "enable_pdmux" not in server.output()

    # Refused updates must leave the model as it was, which the first check below shows.
    for path, body in [
        ("/update_weights_from_disk", {"model_path": str(folder)}),
        ("/begin_weight_update", {}),
    ]:
        reply = server.post(path, body, **AS_ADMIN)
        assert reply.status_code == 400
        assert "does not support in-place weight updates" in reply.text
    reply = server.post("/weights_checker", {"action": "reset_tensors"}, **AS_ADMIN)
    assert reply.status_code == 400 and "does not support /weights_checker" in reply.text

    errors = {}
    for sabotage in ("none", "drop", "shift"):
        order.write_text(sabotage)
        flush(server, **AS_ADMIN)
        errors[sabotage] = reference.median_error(ask(server))
    print(errors)
    assert errors["none"] < LOGPROB_LIMIT
    assert min(errors["drop"], errors["shift"]) > 5 * LOGPROB_LIMIT
    assert "Loading tail experts: 100%" in server.output()


@pytest.mark.gpu
def test_graphs_match_transformers_and_memory_stays_flat(checkpoint, serve, probe):
    folder, reference = checkpoint(replace(MODEL, hidden=1024, width=512, num_experts=32, top_k=6))
    server = serve(folder, "cuda", "--decode-log-interval", 8, path=[probe])
    server.wait_for()
    start = len(server.output())

    # Alone, each prompt fits a prefill graph. Together they are too long for one.
    alone = [answer for prompt in PROMPTS for answer in ask(server, [prompt])]
    batches = re.findall(r"(Prefill|Decode) batch.*cuda graph: (\w+)", server.output()[start:])
    for _ in range(5):
        flush(server)
        together = ask(server)
    errors = reference.median_error(alone), reference.median_error(together)
    memory = re.findall(r"probe: flushed allocated=(\d+)", server.output())
    print(errors, memory)

    assert all(error < LOGPROB_LIMIT for error in errors)
    assert set(batches) == {("Prefill", "True"), ("Decode", "True")}
    assert len(memory) == 5 and int(memory[-1]) <= int(memory[1]) + 2**16
    assert "kernels=reference" not in server.output()
    assert server.output().index("workspace=") < server.output().index("KV Cache is allocated")


@pytest.mark.gpu
def test_kept_layers_run_on_the_stock_methods(checkpoint, serve):
    """ModelOpt's method is the one that cannot run under a plugin's name."""
    model = replace(MODEL, sparse_layers=3, kept_layers=(2, 3), bf16_layers=(3,), flavour=MODELOPT)
    # Stock methods apply gate's global scale to up as well.
    folder, reference = checkpoint(replace(model, fused_global_scales=True))
    server = serve(folder, "cuda")
    server.wait_for()
    error = reference.median_error(ask(server))
    print(error)
    assert error < LOGPROB_LIMIT
    assert " layers=1 kept_layers=2 " in server.output()


@pytest.mark.gpu
def test_deterministic_answers_do_not_depend_on_the_batch(checkpoint, serve):
    folder, reference = checkpoint()
    server = serve(folder, "cuda", "--enable-deterministic-inference", "--disable-radix-cache")
    server.wait_for()
    together = ask(server)
    assert reference.median_error(together) < LOGPROB_LIMIT
    assert ask(server) == together
    assert ask(server, PROMPTS[::-1] * 3) == together[::-1] * 3
    assert [ask(server, [prompt])[0] for prompt in PROMPTS] == together


@pytest.mark.gpu
def test_fp8_kv_cache_uses_the_checkpoints_scales(checkpoint, serve):
    """V is made so small that FP8 holds it as zero, unless it is divided by its scale."""
    shrink = 2.0**-14
    folder, reference = checkpoint(replace(MODEL, kv_scales=(1 / 32, shrink / 32)))
    with edited_tensors(folder) as tensors:
        for layer in range(MODEL.spec.num_layers):
            tensors[f"model.layers.{layer}.self_attn.v_proj.weight"] *= shrink
            tensors[f"model.layers.{layer}.self_attn.o_proj.weight"] /= shrink

    server = serve(folder, "cuda", "--kv-cache-dtype", "fp8_e4m3")
    server.wait_for()
    answers = ask(server)
    error = reference.median_error(answers)
    for layer in reference.model.model.layers:
        layer.self_attn.v_proj.weight.data.zero_()
    without_scales = reference.median_error(answers)
    print(error, without_scales)
    # FP8's own rounding, up to 6% a value, comes on top of bf16's.
    assert error < 3 * LOGPROB_LIMIT
    assert without_scales > 10 * LOGPROB_LIMIT


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_moe"])
def test_other_families_with_a_kept_layer(family, serve, device, tmp_path):
    write_family(family, tmp_path / "hybrid", tmp_path / "dequantized")
    server = serve(tmp_path / "hybrid", device)
    server.wait_for()
    error = Reference(tmp_path / "dequantized").median_error(ask(server))
    print(error)
    assert error < LOGPROB_LIMIT
    assert " layers=2 kept_layers=1 " in server.output()
