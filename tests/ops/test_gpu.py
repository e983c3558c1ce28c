"""What only a GPU can show: full size, graphs, streams and long runs."""

from itertools import product

import pytest
import torch
import tvm_ffi

from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.encodings import ENCODINGS
from sglang_laguna.formats.synthetic import random_layer
from sglang_laguna.ops import cuda, jit
from sglang_laguna.ops.layer import prepare_layer
from sglang_laguna.ops.moe import fused_moe, hybrid_moe
from sglang_laguna.ops.options import MoeOptions
from sglang_laguna.ops.reference import reference_moe
from sglang_laguna.ops.workspace import Workspace
from sglang_laguna.testing.tolerance import ROW_LIMIT
from tests.ops.cases import assert_close, layer_with, random_batch
from tests.ops.conftest import KERNELS
from tests.ops.ranges import RANGE_CASES

pytestmark = pytest.mark.gpu

RATES = {2: range(18), 3: range(18, 159), 4: range(159, 241), 5: range(241, 256)}
PAIRED = ["K2-pair", "K2.5-pair", "K3-pair", "K3.5-pair", "K4-pair", "K5-mul1"]
LAGUNA_S = {
    "TR3": [(range(64), "nvfp4", 1024), (range(64, 256), "K3-mcg", 1024, 2)],
    "TR2": [(range(96), "nvfp4", 1024), (range(96, 256), "K2-mcg", 1024, 2)],
    "mixed": [(ids, f"K{bits}-mul1", 1024) for bits, ids in RATES.items()],
    "paired": [(range(first, 256, 6), name, 1024) for first, name in enumerate(PAIRED)],
}
# Each is one build, and mixes codebooks and rates.
_SINGLES = [name for name in ENCODINGS if "pair" not in name]
BUILDS = [
    *(_SINGLES[first::10] for first in range(10)),
    ["nvfp4", "K1.5-pair", "K2.5-pair", "K4-pair"],
    ["K2-pair", "K3-pair", "K3.5-pair", "K5-mul1"],
]
DECODE_ROWS = [1, 2, 3, 4, 7, 16, 33, 64, 127, 129, 256, 307]
PREFILL_ROWS = [308, 513, 1024, 1446, 2047, 4096, 5001, 8191, 8192]


class Case:
    """A layer, a batch, and its float64 result, which holds for any part of the batch."""

    def __init__(self, weights, rows, top_k, seed=0):
        self.weights = weights
        self.layer = prepare_layer(self.weights, "cuda")
        self.batch = [tensor.cuda() for tensor in random_batch(self.weights, rows, top_k, seed)]
        self.expected = reference_moe(*self.batch, self.weights, dtype=torch.float64)

    def rows(self, count, first=0):
        return [tensor[first : first + count] for tensor in self.batch]


def medium_case(seed=0):
    sizes = dict(num_experts=32, hot_count=8, hidden=1024, width=512, bits=3)
    return Case(random_layer(**sizes, seed=seed, device="cuda"), 2048, 4, seed)


@pytest.fixture(scope="module", params=LAGUNA_S)
def laguna_s(request):
    shared = request.param in ("mixed", "paired")
    return Case(
        layer_with(*LAGUNA_S[request.param], hidden=3072, shared=shared, device="cuda"), 8192, 10
    )


@pytest.mark.parametrize("names", BUILDS, ids=" ".join)
def test_every_encoding_alone_and_mixed(names, monkeypatch):
    monkeypatch.setattr(cuda, "_expected", {ENCODINGS[name] for name in names})
    trellises = [name for name in names if name.startswith("K")]
    by_matrix = " ".join((trellises * 3)[:3])
    layers = [[(range(32), name, 384)] for name in names]
    mixed = [(range(first, 32, 4), name, 512) for first, name in enumerate(names)]
    layers.append([*mixed, (range(3, 32, 4), by_matrix, 512, 2)])
    for groups in layers:
        for shared in {False, groups[-1][1].startswith("K")}:
            case = Case(layer_with(*groups, hidden=1024, shared=shared, device="cuda"), 8192, 2)
            for portable in "01":
                monkeypatch.setenv("LAGUNA_HYBRID_PORTABLE", portable)
                check_eager_graphed_and_deterministic(case)


@pytest.mark.parametrize("path", [f"gpu-{kernel}" for kernel in KERNELS], indirect=True)
@pytest.mark.parametrize("names", BUILDS, ids=" ".join)
def test_every_encoding_at_the_ends_of_the_range(path, names, monkeypatch):
    monkeypatch.setattr(cuda, "_expected", {ENCODINGS[name] for name in names})
    hot = [((3, 0), name, 256) for name in names if not name.startswith("K")]
    for name, shared, case in product(names[len(hot) :], (False, True), RANGE_CASES):
        tail = (1, 2) if hot else range(4), name, 256, 2
        case(path, layer_with(*hot, tail, hidden=256, shared=shared))


def check_eager_graphed_and_deterministic(case):
    workspace, exact = Workspace([case.layer], 8192, 2), MoeOptions(deterministic=True)
    whole = fused_moe(*case.batch, case.layer, workspace, exact)
    assert_close(whole, case.expected)
    for rows in (1, 2, 7, 20, 33, 100, 300, 600, 1024, 2047, 2600, 8192):
        assert_close(hybrid_moe(*case.rows(rows), case.layer, workspace), case.expected[:rows])
        assert torch.equal(fused_moe(*case.rows(rows), case.layer, workspace, exact), whole[:rows])
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            out = hybrid_moe(*case.rows(rows, 8192 - rows), case.layer, workspace)
            graph.capture_end()
        graph.replay()
        assert_close(out, case.expected[8192 - rows :])


@pytest.mark.parametrize("portable", ["0", "1"])
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(
    "names", [[f"K{bits}-mul1" for bits in RATES], PAIRED], ids=["mul1", "paired"]
)
def test_int8_matches_its_reference_at_full_size(portable, shared, names, monkeypatch):
    monkeypatch.setenv("LAGUNA_HYBRID_PORTABLE", portable)
    groups = [(range(first, 32, len(names)), name, 1024) for first, name in enumerate(names)]
    weights = layer_with(*groups, hidden=3072, shared=shared, device="cuda")
    x, router, ids = (tensor.cuda() for tensor in random_batch(weights, 4096, 4))
    x[::500, 7] = 1000
    options, layer = MoeOptions(int8=True), prepare_layer(weights, "cuda")
    expected = reference_moe(x, router, ids, weights, options, torch.float64)
    for rows in (600, 1300, 4096):
        out = fused_moe(x[:rows], router[:rows], ids[:rows], layer, options=options)
        assert_close(out, expected[:rows])


@pytest.mark.parametrize("portable", ["0", "1"])
def test_laguna_s_at_every_size(laguna_s, portable, monkeypatch):
    monkeypatch.setenv("LAGUNA_HYBRID_PORTABLE", portable)
    workspace = Workspace([laguna_s.layer], 8192, 10)
    overall, by_row, names = 0, 0, sorted(map(str, laguna_s.layer.encodings))
    for rows in DECODE_ROWS + PREFILL_ROWS:
        out = hybrid_moe(*laguna_s.rows(rows), laguna_s.layer, workspace)
        expected = laguna_s.expected[:rows]
        assert_close(out, expected)
        overall = max(overall, (out - expected).norm() / expected.norm())
        by_row = max(by_row, ((out - expected).norm(dim=1) / expected.norm(dim=1)).max())
    print(f"{names}, {portable=}: {overall:.2e} overall, {by_row:.2e} by row")


def test_laguna_s_is_deterministic_on_request(laguna_s):
    def run(count, first=0):
        options = MoeOptions(deterministic=True)
        return fused_moe(*laguna_s.rows(count, first), laguna_s.layer, options=options)

    whole = run(8192)
    assert_close(whole, laguna_s.expected)
    for count, first in [(8192, 0), (1, 0), (1, 8191), (17, 40), (256, 1000), (3000, 5000)]:
        assert torch.equal(run(count, first), whole[first : first + count])


def test_packed_weights_take_no_more_room_than_stored_ones(laguna_s):
    stored = sum(t.nbytes for tier in laguna_s.weights.groups for t in tier.tensors)
    on_host = laguna_s.weights.to("cpu")
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    layer = prepare_layer(on_host, "cuda")
    assert layer.nbytes <= torch.cuda.memory_allocated() - before <= 1.03 * stored
    assert torch.cuda.max_memory_allocated() - before <= 2 * stored


@pytest.mark.parametrize("shared_workspace", [True, False])
def test_graphs_replay_with_new_routes_after_a_larger_call(shared_workspace):
    case = medium_case()
    workspace = Workspace([case.layer], 512, 4) if shared_workspace else None
    hybrid_moe(*case.rows(1), case.layer, workspace)
    captured = []
    for rows in (1, 2, 3, 17, 300, 700):
        inputs, graph = [tensor.clone() for tensor in case.rows(rows)], torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = hybrid_moe(*inputs, case.layer, workspace)
        captured.append((graph, inputs, out))
    assert_close(hybrid_moe(*case.batch, case.layer, workspace), case.expected)
    for first in (100, 1000):
        for graph, inputs, out in captured:
            for tensor, fresh in zip(inputs, case.rows(len(out), first), strict=True):
                tensor.copy_(fresh)
            graph.replay()
            assert_close(out, case.expected[first : first + len(out)])


def test_two_layers_on_two_streams():
    cases = [medium_case(seed) for seed in (1, 2)]
    lanes = [(case, Workspace([case.layer], 2048, 4), torch.cuda.Stream()) for case in cases]
    torch.cuda.synchronize()
    results = []
    for rows in (1, 2048, 60, 300) * 10:
        for case, workspace, stream in lanes:
            with torch.cuda.stream(stream):
                results.append((case, hybrid_moe(*case.rows(rows), case.layer, workspace)))
    torch.cuda.synchronize()
    for case, out in results:
        assert_close(out, case.expected[: len(out)])


def test_thousands_of_alternating_shapes_without_a_sync():
    case = medium_case()
    workspace = Workspace([case.layer], 2048, 4)
    worst = torch.zeros((), dtype=torch.float64, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        for turn in range(400):
            counts = (1, 300, 5, 80, 1500, 2, 33, 130)
            outs = [hybrid_moe(*case.rows(rows, turn), case.layer, workspace) for rows in counts]
            expected = torch.cat([case.expected[turn : turn + rows] for rows in counts])
            errors = (torch.cat(outs) - expected).norm(dim=1) / expected.norm(dim=1)
            worst = torch.maximum(worst, errors.max())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert worst < ROW_LIMIT


class AmperePtx(jit.Target):
    """The driver compiles PTX for whichever card it has."""

    @property
    def flags(self):
        return [flag.replace("code=sm_", "code=compute_") for flag in super().flags]


def test_the_branches_for_sm_80_run_on_this_card(monkeypatch):
    case = Case(layer_with((range(32), "K3-mul1", 512, 2), hidden=1024, device="cuda"), 2048, 4)
    module = tvm_ffi.load_module(str(jit.library_for(AmperePtx(80, case.layer.encodings))))
    monkeypatch.setattr(cuda, "_loaded", {})
    # A count of multiprocessors that no tile size was chosen for.
    kernels = cuda.Kernels(module, cuda.Card(47, 100 << 10, False), case.layer.encodings, False)
    monkeypatch.setattr(cuda, "_load", lambda *_: kernels)
    for rows in (1, 17, 80, 300, 2048):
        assert_close(hybrid_moe(*case.rows(rows), case.layer), case.expected[:rows])


def test_float32_is_refused_rather_than_run_on_the_reference():
    case = medium_case()
    x, router, ids = case.rows(1)
    with pytest.raises(LagunaError, match="bfloat16 or float16"):
        hybrid_moe(x.float(), router, ids, case.layer)
