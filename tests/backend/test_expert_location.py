"""Recording routes, and serving a fixed placement with replicas."""

import json
import re
from dataclasses import replace
from functools import partial

import pytest
import torch

from sglang_laguna.demo.run import MODEL
from sglang_laguna.errors import LagunaError
from sglang_laguna.testing.check import NEW_TOKENS, PROMPTS, Reference, ask
from sglang_laguna.testing.tolerance import LOGPROB_LIMIT
from sglang_laguna.testing.writers import write_hybrid
from tests.backend.in_process import start_worker
from tests.backend.models import write_family
from tests.backend.test_parallel import serve_two_ranks, summaries
from tests.backend.test_serving import ADMIN_KEY, AS_ADMIN

EXPERTS, LAYERS, REPLICAS = MODEL.num_experts, MODEL.spec.num_layers, 4
SPARE = f"--ep-num-redundant-experts {REPLICAS}"
RECORD = f"--expert-distribution-recorder-mode stat {ADMIN_KEY}"


def shuffled(experts=EXPERTS, layers=LAYERS):
    rng = torch.Generator().manual_seed(0)
    slots = [torch.randperm(experts + REPLICAS, generator=rng) % experts for _ in range(layers)]
    return torch.stack(slots).tolist()


def placement(folder, slots):
    (path := folder / "placement.json").write_text(json.dumps({"physical_to_logical_map": slots}))
    return f"--init-expert-location {path}"


def record(server, folder):
    """The answers, SGLang's file, and its count of routes by layer and expert."""
    assert server.post("/start_expert_distribution_record", {}, **AS_ADMIN).ok
    answers = ask(server)
    for step in ("stop", "dump"):
        assert server.post(f"/{step}_expert_distribution_record", {}, **AS_ADMIN).ok
    (path,) = folder.glob("expert_distribution_recorder_*.pt")
    return answers, path, torch.load(path, map_location="cpu")["logical_count"].sum(0)


def expected_counts(spec, reference, answers):
    counts = torch.zeros(spec.num_layers, EXPERTS)

    def count(layer, module, given):
        counts[layer] += given[1].flatten().bincount(minlength=EXPERTS)

    for layer in spec.sparse_layers:
        experts = reference.model.model.layers[layer].mlp.experts
        experts.register_forward_pre_hook(partial(count, layer))
    with torch.no_grad():
        for answer in answers:
            reference.model(torch.tensor([answer.prompt + answer.tokens[:-1]]))
    return counts


@pytest.fixture
def serve_ep2(serve, probe, device, tmp_path):
    env = {"SGLANG_EXPERT_DISTRIBUTION_RECORDER_DIR": str(tmp_path), "LAGUNA_PROBE_RECORDER": "1"}

    def start(folder, arguments):
        arguments = f"--ep-size 2 --disable-radix-cache {arguments}".split()
        return serve_two_ranks(serve, folder, device, *arguments, path=[probe], env=env)

    return start


@pytest.mark.server
def test_ep2_serves_and_records_a_shuffled_placement(checkpoint, serve_ep2, device, tmp_path):
    """One rank has no hot expert in layer 1, and one has no tail expert in layer 2."""
    model = replace(MODEL, custom={1: (1, 3), 2: (EXPERTS - 1, 3)})
    if device == "cuda":  # on the CPU, SGLang's stock MoE has no expert parallelism
        model = replace(model, sparse_layers=3, kept_layers=(3,), bf16_layers=(3,))
    slots, plans = shuffled(layers=model.spec.num_layers), model.tier_map().layers
    assert slots[1].count(*plans[1].hot) == slots[2].count(*plans[2].tail) == 1
    folder, reference = checkpoint(model)
    servers = serve_ep2(folder, f"{placement(tmp_path, slots)} {SPARE} {RECORD} --enable-metrics")
    answers, _, counts = record(servers[0], tmp_path)
    error = reference.median_error(answers)
    expected = expected_counts(model.spec, reference, answers)
    # Both ranks count every route, and the scheduler may run one step past the last token.
    strays = float((counts / 2 - expected).abs().sum() / expected.sum())
    print(f"SERVED a shuffled placement: {error:.4f}, routes miscounted: {strays:.4f}")
    assert error < LOGPROB_LIMIT
    tokens = sum(map(len, PROMPTS)) + len(PROMPTS) * (NEW_TOKENS - 1)
    assert expected.sum() == tokens * model.top_k * model.sparse_layers
    assert strays < 0.03

    lines = re.findall(r"^sglang:laguna_hybrid_info\{(.*)\} 1.0$", metrics(servers[0]), re.M)
    gauges = [dict(re.findall(r'(\w+)="(.*?)"', line)) for line in lines]
    logged = summaries(servers[0])
    assert len({gauge["moe_ep_rank"] for gauge in gauges}) == len(gauges) == len(logged) > 0
    assert all(any(fields.items() <= gauge.items() for gauge in gauges) for fields in logged)


def metrics(server):
    return server.request("GET", "/metrics").text


@pytest.mark.server
@pytest.mark.thorough
def test_a_restart_on_its_own_record_gives_a_plain_servers_answers(checkpoint, serve_ep2, tmp_path):
    folder, _ = checkpoint()
    servers = serve_ep2(folder, RECORD)
    plain, path, _ = record(servers[0], tmp_path)
    for server in servers:
        server.stop()
    placed = ask(serve_ep2(folder, f"--init-expert-location {path} {SPARE}")[0])
    # Ranks round their partial sums, so a near tie may go the other way; compare up to there.
    errors = []
    for ours, theirs in zip(placed, plain, strict=True):
        same = (torch.tensor(ours.tokens) == torch.tensor(theirs.tokens)).cumprod(0).bool()
        errors += (torch.tensor(ours.logprobs) - torch.tensor(theirs.logprobs))[same].abs().tolist()
    print(f"SERVED SGLang's plan: {len(errors)} tokens, {torch.tensor(errors).median():.4f}")
    assert len(errors) > len(PROMPTS) * NEW_TOKENS / 2
    assert torch.tensor(errors).median() < LOGPROB_LIMIT


@pytest.fixture
def granite(tmp_path):
    write_family("granitemoe", tmp_path / "hybrid", tmp_path / "dequantized")
    x = torch.randn(32, MODEL.hidden).bfloat16()
    layers = Reference(tmp_path / "dequantized").model.model.layers
    with torch.no_grad():
        expected = [layer.block_sparse_moe(x.float()[None])[0].tolist() for layer in layers]
    return tmp_path / "hybrid", x.tolist(), expected


@pytest.mark.in_sglang
def test_a_class_that_knows_no_replicas_gets_them_in_hybrid_and_kept_layers(granite):
    folder, x, expected = granite
    runner = start_worker(folder, f"{placement(folder, shuffled(8))} {SPARE}")
    for layer, wanted in zip(runner.model.model.layers, torch.tensor(expected), strict=True):
        block = layer.block_sparse_moe
        assert block.experts.num_local_experts == 8 + REPLICAS
        with torch.no_grad():
            errors = (block(torch.tensor(x).bfloat16()) - wanted).norm(dim=1) / wanted.norm(dim=1)
        assert errors.quantile(0.8) < 0.02


@pytest.mark.in_sglang
@pytest.mark.parametrize(
    ("slots", "cause"),
    [
        ([[0, *range(EXPERTS - 1)]] * LAYERS, "a slot, and name no others; see expert 15"),
        ([[-1, *range(1, EXPERTS)]] * LAYERS, "see expert -1"),
        (shuffled(), "20 slots, but its 16 experts and --ep-num-redundant-experts make 16"),
        ([[*range(EXPERTS)]] * 2, "layer 2 0 slots"),
    ],
    ids=["missing", "negative", "too many", "too few layers"],
)
def test_a_placement_that_does_not_fit_is_refused(slots, cause, tmp_path):
    write_hybrid(MODEL, tmp_path, weights=False)
    with pytest.raises(LagunaError, match=f"--init-expert-location .*{cause}"):
        start_worker(tmp_path, f"{placement(tmp_path, slots)} --load-format dummy")
