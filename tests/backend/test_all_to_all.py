"""The hooks for DeepEP's formats, through SGLang's `MoeRunner` and with its dispatch types."""

import pytest
import torch

from sglang_laguna.bench.accuracy import relative_errors
from sglang_laguna.formats.activation import Activation
from sglang_laguna.formats.codebooks import MUL1
from sglang_laguna.formats.encodings import NVFP4, Trellis
from sglang_laguna.formats.experts import layer_of
from sglang_laguna.formats.synthetic import random_group, with_shared_vectors
from sglang_laguna.ops.layer import prepare_layer
from sglang_laguna.ops.options import MoeOptions
from sglang_laguna.ops.reference import reference_moe
from sglang_laguna.ops.workspace import Workspace
from sglang_laguna.testing.dispatch import WIRES, ByExpert, lossless_rows, to_wire
from sglang_laguna.testing.tolerance import OVERALL_LIMIT, ROW_LIMIT

pytestmark = pytest.mark.in_sglang

# Five groups of 128 leave the last word of packed scales partly filled.
EXPERTS, RANKS, TOP_K, HIDDEN, WIDTH, CAPACITY = 4, 2, 3, 640, 128, 256
LIMIT = 1.0  # it binds


class Rank:
    """The first of two, whose model has a routed scale that the hooks must leave to it."""

    def __init__(self, kind, device):
        from sglang.srt.layers.moe.moe_runner import MoeRunner, MoeRunnerConfig

        from sglang_laguna.backend.all_to_all import register_all_to_all
        from sglang_laguna.backend.runner import BACKEND, HybridQuantInfo, register_runner

        register_runner()
        register_all_to_all()
        self.rng = rng = torch.Generator(device).manual_seed(0)
        if kind == "hybrid":
            hot = random_group([2], NVFP4, HIDDEN, WIDTH, rng)
            tail = random_group([0, 1, 3], Trellis(3), HIDDEN, WIDTH, rng)
            self.weights = layer_of(EXPERTS, HIDDEN, [hot, tail])
        else:
            tail = random_group(range(EXPERTS), Trellis(3, MUL1), HIDDEN, WIDTH, rng)
            self.weights = with_shared_vectors(layer_of(EXPERTS, HIDDEN, [tail]))
        layer = prepare_layer(self.weights, device)
        self.info = HybridQuantInfo(
            layer,
            ep_size=RANKS,
            workspace=Workspace([layer], CAPACITY, TOP_K),
            padded_workspace=Workspace([layer], CAPACITY * TOP_K, 1, padded=True),
        )
        config = MoeRunnerConfig(
            params_dtype=torch.bfloat16, routed_scaling_factor=2.5, swiglu_limit=LIMIT
        )
        self.runner = MoeRunner(BACKEND, config)

    def run(self, dispatch_output):
        out = self.runner.run(dispatch_output, self.info)
        assert out.format.value == dispatch_output.format.value
        assert out.topk_ids is dispatch_output.topk_ids
        assert out.topk_weights is dispatch_output.topk_weights
        assert out.hidden_states.shape == dispatch_output.hidden_states.shape
        assert out.hidden_states.dtype == torch.bfloat16 and out.hidden_states.is_contiguous()
        return out.hidden_states

    def draw(self, tokens, among=EXPERTS * RANKS):
        """Rows, weights and ids, with -1 for the other rank's experts."""
        scores = torch.rand(tokens, among, generator=self.rng, device=self.rng.device)
        weights, ids = scores.topk(TOP_K)
        return lossless_rows(tokens, HIDDEN, self.rng), weights, ids.where(ids < EXPERTS, -1)

    def check(self, out, x, weights, ids):
        if len(x):
            options = MoeOptions(Activation(limit=LIMIT))
            expected = reference_moe(x, weights, ids, self.weights, options)
            overall, worst = relative_errors(out, expected)
            assert overall < OVERALL_LIMIT and worst < ROW_LIMIT, (len(x), overall, worst)

    def low_latency(self, rows, sent):
        """`sent` is how many tokens this rank sent, which need not be what the other did."""
        from sglang.srt.layers.moe.token_dispatcher import DeepEPLLDispatchOutput

        _, weights, ids = self.draw(sent)
        expected_m = sent * TOP_K // EXPERTS + 1
        return DeepEPLLDispatchOutput(
            rows.values, rows.scales, ids, weights, rows.masked_m, expected_m
        )

    def check_low_latency(self, out, rows, x, ids):
        """Each live row is its expert's own output, with no weight on it."""
        routes = ids[rows.token, rows.choice, None]
        self.check(out[rows.live], x[rows.token], torch.ones_like(routes).float(), routes)


@pytest.fixture(params=["hybrid", "mul1"])
def kind(request):
    return request.param


def test_normal_gives_the_weighted_sum_of_the_local_experts(kind, device):
    from sglang.srt.layers.moe.token_dispatcher import DeepEPNormalDispatchOutput

    rank = Rank(kind, device)
    for wire in WIRES:
        for tokens in (0, 1, 37, CAPACITY + 9):
            x, weights, ids = rank.draw(tokens)
            out = rank.run(DeepEPNormalDispatchOutput(*to_wire(x, wire), ids, weights, []))
            rank.check(out, x, weights, ids)


def test_low_latency_reads_only_live_rows_and_leaves_them_unweighted(kind, device):
    rank = Rank(kind, device)
    # An idle cluster, an idle rank, usual batches, and every route of a full batch on this rank.
    batches = [(0, 0, 8), (40, 0, 8), (2, 1, 8), (60, 30, 8), (CAPACITY, 128, EXPERTS)]
    for wire in WIRES:
        for tokens, sent, among in batches:
            x, _, ids = rank.draw(tokens, among)
            rows = ByExpert.of(x, ids, EXPERTS, CAPACITY, wire)
            assert rows.values[~rows.live].float().isnan().all()
            rank.check_low_latency(rank.run(rank.low_latency(rows, sent)), rows, x, ids)


@pytest.mark.gpu
def test_a_graph_of_low_latency_goes_by_the_counts_at_each_replay(kind):
    rank = Rank(kind, "cuda")
    for wire in WIRES:
        for sent in (1, 16, 128):  # one for each GEMM
            x, _, ids = rank.draw(sent * RANKS)
            held = ByExpert.of(x, ids, EXPERTS, CAPACITY, wire)
            dispatch_output, graph = rank.low_latency(held, sent), torch.cuda.CUDAGraph()
            rank.run(dispatch_output)
            with torch.cuda.graph(graph):
                out = rank.run(dispatch_output)
            for tokens, among in ((CAPACITY, EXPERTS), (0, 8), (1, TOP_K), (77, 8)):
                x, _, ids = rank.draw(tokens, among)
                rows = ByExpert.of(x, ids, EXPERTS, CAPACITY, wire)
                for name in ("values", "masked_m", *["scales"] * (wire != "bf16")):
                    getattr(held, name).copy_(getattr(rows, name))
                out.fill_(torch.nan)
                graph.replay()
                rank.check_low_latency(out, rows, x, ids)
