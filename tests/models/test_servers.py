"""A real server for each family whose attention runs here, against transformers."""

import re

import pytest
import torch

from sglang_laguna.storage.files import read_json, write_json
from sglang_laguna.testing.check import NEW_TOKENS, PROMPTS, Reference, ask
from sglang_laguna.testing.tolerance import LOGPROB_LIMIT
from tests.backend.models import edited_tensors
from tests.backend.test_parallel import serve_two_ranks, summaries
from tests.models import recipes, twins, writers

pytestmark = [pytest.mark.server, pytest.mark.thorough]

ON_CPU = ("glm4_moe", "mixtral", "olmoe", "mimo_v2_flash", "mimo_v2", "minimax_m2")
ON_CPU += ("step3p5", "step3p7", "hy_v3")
ON_GPU = (*ON_CPU, "deepseek_v3", "qwen3_next", "qwen3_5_moe", "minimax_m3_vl")
ON_GPU += ("gpt_oss", "gemma4", "nemotron_h", "mistral4")
ARGUMENTS = ("--skip-tokenizer-init", "--trust-remote-code")
# Otherwise a multimodal wrapper's server would look for its image processor.
TEXT_ONLY = ("--json-model-override-args", '{"language_model_only": true}')
GPU_ARGUMENTS = {
    "qwen3_next": ("--max-mamba-cache-size", 128),
    "qwen3_5_moe": ("--max-mamba-cache-size", 128, *TEXT_ONLY),
    "nemotron_h": ("--max-mamba-cache-size", 128),
    **dict.fromkeys(("minimax_m3_vl", "gemma4", "step3p7", "qwen3_vl_moe"), TEXT_ONLY),
    # The small MiMos have no sliding layer.
    **dict.fromkeys(("mimo_v2_flash", "mimo_v2"), ("--disable-hybrid-swa-memory",)),
}
# The CPU's attention has no sinks, no Mamba, and one size of cache for all layers.
FIT_FOR_CPU = {
    "gpt_oss": {},
    "gemma4": {"head_dim": 128, "num_key_value_heads": 2},
    "nemotron_h": {"layers_block_type": ["attention", "moe"] * 2},
    "mistral4": {},
}
MTP = ("--speculative-algorithm", "EAGLE", "--speculative-num-steps", 2)
MTP += ("--speculative-eagle-topk", 1, "--speculative-num-draft-tokens", 3)
LIKELY_TOKENS = 4


@pytest.mark.parametrize(
    ("family", "device"),
    [
        *((family, "cpu") for family in ON_CPU),
        *(pytest.param(family, "cuda", marks=pytest.mark.gpu) for family in ON_GPU),
    ],
)
def test_a_stock_pack_matches_transformers(family, device, serve, probe, tmp_path):
    pack, twin, _ = writers.write_family(family, "stock", tmp_path)
    env = {"HF_MODULES_CACHE": str(tmp_path), "LAGUNA_PROBE_CPU_ATTENTION": "1"}
    server = serve(pack, device, *ARGUMENTS, *GPU_ARGUMENTS.get(family, ()), path=[probe], env=env)
    check_server(server, twin, f"{family} on {device}")


@pytest.mark.parametrize("family", FIT_FOR_CPU)
def test_each_other_kind_of_expert_in_a_cpu_server(family, serve, probe, tmp_path):
    pack, twin, _ = writers.write_family(family, "stock", tmp_path, **FIT_FOR_CPU[family])
    if family == "nemotron_h":
        config = read_json(pack / "config.json")
        write_json(pack / "config.json", config | {"hybrid_override_pattern": "*E*E"})
    for folder in (pack, twin):
        with edited_tensors(folder) as tensors:
            for name in (name for name in tensors if name.endswith(".sinks")):
                tensors[name].fill_(-100)
    # SGLang refuses torch's attention for two of them, unless it falls back on it from this.
    arguments = *ARGUMENTS, *GPU_ARGUMENTS.get(family, ()), "--attention-backend", "intel_amx"
    arguments += ("--disable-radix-cache",)
    env = {"LAGUNA_PROBE_CPU_ATTENTION": "1", "LAGUNA_PROBE_CPU_OPERATORS": "1"}
    check_server(serve(pack, "cpu", *arguments, path=[probe], env=env), twin, f"{family} on cpu")


def check_server(server, twin, label):
    reference = Reference(twins.load(twin))
    server.wait_for()
    error = reference.median_error(answers := ask(server))
    for name, stack in reference.model.named_parameters():
        if ".experts." in name:
            stack.data = stack.roll(1, 0)
    swapped = reference.median_error(answers)
    print(f"SERVED {label}: {error:.4f}, and {swapped:.4f} with experts swapped")
    assert error < LOGPROB_LIMIT < swapped


def test_uneven_shares_of_three_slices(device, serve, tmp_path):
    pack, twin, _ = writers.write_family("glm4_moe", "rank-sliced", tmp_path)
    servers = serve_two_ranks(serve, pack, device, *ARGUMENTS)
    error = Reference(twins.load(twin)).median_error(ask(servers[0]))
    print(f"SERVED uneven TP2 on {device}: {error:.4f}")
    assert recipes.WIDTH == 3 * 128 and error < LOGPROB_LIMIT
    first, second = summaries(*servers)
    assert first["weights"] == second["weights"]


@pytest.mark.parametrize(
    ("family", "device"),
    [
        ("glm4_moe", "cpu"),
        *(pytest.param(it, "cuda", marks=pytest.mark.gpu) for it in ("glm4_moe", "deepseek_v3")),
    ],
)
def test_trellis_mtp_experts_draft_for_their_target(family, device, serve, probe, tmp_path):
    """SGLang verifies drafts only on a GPU, so on the CPU each request ends at its first draft."""
    if device == "cuda":
        pytest.importorskip("flash_mla", reason="EAGLE imports it whatever the attention backend")
    hidden = 512 if family == "deepseek_v3" else recipes.HIDDEN  # its fused_eh_norm needs over 256
    pack, twin, _ = writers.write_family(family, "stock", tmp_path, mtp=True, hidden_size=hidden)
    (drafts := tmp_path / "drafts").mkdir()
    arguments = (*ARGUMENTS, *MTP, "--disable-radix-cache", "--skip-server-warmup")
    arguments += ("--disable-overlap-schedule",) * (device == "cpu")
    server = serve(pack, device, *arguments, path=[probe], env={"LAGUNA_PROBE_DRAFTS": str(drafts)})
    reference, draft = Reference(twins.load(twin)), twins.load_draft(twin)
    server.wait_for()
    assert re.search(
        r"laguna_hybrid draft: tier=custom layers=1 .* tail_experts=8 ", server.output()
    )

    for prompt in PROMPTS:
        body = {"input_ids": prompt, "sampling_params": {"temperature": 0, "max_new_tokens": 1}}
        assert server.post("/generate", body).ok
    seen = [torch.load(drafts / f"{len(prompt)}.pt") for prompt in PROMPTS]
    errors = torch.tensor([draft_error(*draft, it) for it in seen])
    with_the_targets_layer = torch.tensor(
        [draft_error(reference.model, draft[1], it) for it in seen]
    )
    print(f"SERVED {family}'s draft on {device}: {errors}, wrong layer {with_the_targets_layer}")
    assert errors.quantile(0.5) < LOGPROB_LIMIT < with_the_targets_layer.min() / 3
    if device == "cuda":
        answers = ask(server)
        error, regrets = (
            reference.median_error(answers),
            torch.cat([*map(reference.regrets, answers)]),
        )
        print(f"SERVED {family} with MTP: {error:.4f}, not greedy: {regrets[regrets > 0]}")
        assert error < LOGPROB_LIMIT
        # Each token is transformers' greedy one, but for ties within rounding and flipped routes.
        assert regrets.quantile(0.95) < LOGPROB_LIMIT
        body["sampling_params"] |= {"max_new_tokens": 8, "ignore_eos": True}
        assert server.post("/generate", body).json()["meta_info"]["spec_verify_ct"] > 0


@pytest.mark.gpu
def test_drafting_keeps_the_targets_greedy_output(serve, tmp_path):
    pytest.importorskip("flash_mla", reason="EAGLE imports it whatever the attention backend")
    pack = write_guessable_model(tmp_path)
    drafting, plain = (serve(pack, "cuda", *ARGUMENTS, *more) for more in (MTP, ()))
    drafting.wait_for()
    plain.wait_for()
    replies = generate(drafting)
    outputs = [reply["output_ids"] for reply in replies]
    same = sum(a == b["output_ids"] for a, b in zip(outputs, generate(plain), strict=True))
    regrets = torch.tensor([regrets_of(plain, *it) for it in zip(PROMPTS, outputs, strict=True)])
    # The prompt gives one token, and each verification one more than it accepts.
    accepted = sum(NEW_TOKENS - 1 - reply["meta_info"]["spec_verify_ct"] for reply in replies)
    print(f"SERVED {accepted} accepted, {same} same texts, not greedy: {regrets[regrets > 0]}")
    assert accepted > 0
    assert regrets.max() < LOGPROB_LIMIT  # the two attention kernels may break a tie differently


def write_guessable_model(folder):
    """It has so few likely tokens that a random draft hits some, and no route that can flip."""
    routes = {"num_experts_per_tok": recipes.EXPERTS}
    pack, _, _ = writers.write_family("glm4_moe", "stock", folder, mtp=True, **routes)
    with edited_tensors(pack) as tensors:
        head = tensors["lm_head.svh"]
        head[:10] = head[10 + LIKELY_TOKENS :] = 0
    return pack


def generate(server):
    sampling = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
    return server.post("/generate", {"input_ids": PROMPTS, "sampling_params": sampling}).json()


def regrets_of(server, prompt, tokens):
    """How far the server puts each token below its likeliest, given those before it."""
    body = {"input_ids": prompt + tokens, "sampling_params": {"max_new_tokens": 1}}
    body |= {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 1}
    found = server.post("/generate", body).json()["meta_info"]
    steps = zip(found["input_top_logprobs"], found["input_token_logprobs"], strict=True)
    return [best[0][0] - given[0] for best, given in list(steps)[len(prompt) :]]


@torch.no_grad()
def draft_error(model, own, seen):
    """The median error of the draft's log-probabilities, given the target's states."""

    def normed(x, name):
        return torch.nn.functional.rms_norm(
            x, x.shape[-1:], own[f"{name}.weight"], model.config.rms_norm_eps
        )

    embedded = model.model.embed_tokens(seen["tokens"])
    joined = torch.cat([normed(embedded, "enorm"), normed(seen["hidden"].float(), "hnorm")], 1)
    x, positions = (joined @ own["eh_proj.weight"].T)[None], torch.arange(len(joined))[None]
    mask = torch.full((1, 1, len(joined), len(joined)), -torch.inf).triu(1)
    rotation = model.model.rotary_emb(x, positions)
    out = model.model.layers[1](x, attention_mask=mask, position_embeddings=rotation)
    expected = model.lm_head(normed(out[0, -1], "shared_head.norm")).log_softmax(-1)
    return round(float((seen["logits"].float().log_softmax(-1) - expected).abs().median()), 4)
