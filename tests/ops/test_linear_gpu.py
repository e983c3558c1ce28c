"""Packed linears at full size, in graphs and beside other work: what the emulator cannot show."""

import pytest
import torch

from sglang_laguna.bench.linear import LAGUNA_S_LINEARS
from sglang_laguna.formats.linear import join_outputs
from sglang_laguna.ops.layer import prepare_layer
from sglang_laguna.ops.linear import SCRATCH_BYTES, packed_linear, prepare_linear
from sglang_laguna.ops.moe import hybrid_moe
from sglang_laguna.ops.reference import reference_moe
from sglang_laguna.ops.settings import PORTABLE_SETTING
from tests.ops.cases import TRELLISES, assert_close, layer_with, random_batch
from tests.ops.linears import random_linear, random_rows

pytestmark = pytest.mark.gpu
COUNTS = (1, 2, 4, 7, 8, 9, 16, 17, 33, 57, 100, 185, 300, 512, 513, 1500)


def full_size(name, encoding="K4-mul1"):
    inputs, outputs = LAGUNA_S_LINEARS[name]
    parts = [
        random_linear(inputs, n, encoding, seed, device="cuda") for seed, n in enumerate(outputs)
    ]
    weights = join_outputs(parts)
    return prepare_linear(weights, "cuda"), weights.dequantize(torch.float64, "cuda")


def check_eager_and_replayed(linear, weight, rows):
    x = random_rows(rows, linear).cuda()
    assert_close(packed_linear(x, linear), x.double() @ weight.T)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = packed_linear(x, linear)
    for _ in range(2):
        x.normal_(), out.fill_(torch.nan)
        graph.replay()
        assert_close(out, x.double() @ weight.T)


@pytest.mark.parametrize("portable", "01")
@pytest.mark.parametrize("name", LAGUNA_S_LINEARS)
def test_laguna_s_eager_and_in_a_graph(name, portable, monkeypatch):
    monkeypatch.setenv(PORTABLE_SETTING, portable)
    linear, weight = full_size(name)
    for rows in COUNTS:
        check_eager_and_replayed(linear, weight, rows)


@pytest.mark.parametrize("group", range(-(-len(TRELLISES) // 4)))
def test_every_codebook_and_rate(group, monkeypatch):
    """A few encodings a library, so that several processes can share the compiling."""
    parts = [random_linear(1152, 384, str(encoding)) for encoding in TRELLISES[4 * group :][:4]]
    weights = join_outputs(parts)
    linear, weight = prepare_linear(weights, "cuda"), weights.dequantize(torch.float64, "cuda")
    for portable in "01":
        monkeypatch.setenv(PORTABLE_SETTING, portable)
        for rows in COUNTS:
            x = random_rows(rows, linear).cuda()
            by_part = (rows, len(parts), 384)
            expected = (x.double() @ weight.T).view(by_part)
            assert_close(packed_linear(x, linear).view(by_part), expected)


@pytest.mark.parametrize("rows", [1, 16, 64, 1024])
def test_a_chain_beside_routed_experts_on_a_second_stream(rows):
    """Each linear starts while the one that writes its input still runs, and in reused scratch."""
    (up, up_weight), (down, down_weight) = full_size("shared_gate_up"), full_size("shared_down")
    experts = layer_with((range(16), "K3-mul1", 512), hidden=3072, device="cuda")
    layer = prepare_layer(experts, "cuda")
    x, router, ids = (tensor.cuda() for tensor in random_batch(experts, rows, top_k=4))
    side = torch.cuda.Stream()

    def step():
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            middle = packed_linear(x, up)
            shared = packed_linear(middle[:, 1024:], down)
        routed = hybrid_moe(x, router, ids, layer)
        torch.cuda.current_stream().wait_stream(side)
        return middle, shared, routed

    first = step()
    assert_close(first[0], x.double() @ up_weight.T)
    assert_close(first[1], first[0][:, 1024:].double() @ down_weight.T)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        steps = [step() for _ in range(8)]
    for _ in range(25):
        for _, shared, _ in steps:
            shared.fill_(torch.nan)
        graph.replay()
        assert all(torch.equal(shared, first[1]) for _, shared, _ in steps)
    assert_close(steps[-1][2], reference_moe(x, router, ids, experts, dtype=torch.float64))


@pytest.mark.parametrize("warmed", [False, True])
def test_one_linear_on_two_streams_at_once(warmed):
    linear, _ = full_size("shared_down")
    rows = [random_rows(count, linear).cuda() for count in (2, 3)]
    expected = [packed_linear(x, linear) for x in rows]
    graph, main, side, outputs = (
        torch.cuda.CUDAGraph(),
        torch.cuda.Stream(),
        torch.cuda.Stream(),
        [],
    )
    for stream in (main, side) * warmed:
        with torch.cuda.stream(stream):
            packed_linear(rows[0], linear)
    with torch.cuda.graph(graph, stream=main):
        side.wait_stream(main)
        for x, stream in zip(rows, (main, side), strict=True):
            with torch.cuda.stream(stream):
                outputs.append([packed_linear(x, linear) for _ in range(100)])
        main.wait_stream(side)
    graph.replay()
    for right, found in zip(expected, outputs, strict=True):
        assert all(torch.equal(out, right) for out in found)


def test_deterministic_bits_at_full_size():
    linear, weight = full_size("o")
    x = random_rows(3000, linear).cuda()
    whole = packed_linear(x, linear, deterministic=True)
    assert_close(whole, x.double() @ weight.T)
    for rows in (1, 5, 40, 65, 700):
        assert torch.equal(packed_linear(x[-rows:], linear, deterministic=True), whole[-rows:])


def test_a_head_takes_its_stored_bytes_and_bounded_scratch():
    weights = random_linear(3072, 100352, device="cuda")
    full_size("shared_down")  # the library has counters of its own
    before = torch.cuda.memory_allocated()
    linear = prepare_linear(weights, "cuda")
    assert torch.cuda.memory_allocated() - before <= 1.02 * weights.nbytes
    for rows, deterministic in ((16, False), (512, False), (2048, False), (2048, True)):
        x = random_rows(rows, linear).cuda()
        packed_linear(x, linear)  # cuBLAS makes its own workspace once
        torch.cuda.reset_peak_memory_stats()
        out = packed_linear(x, linear, deterministic=deterministic)
        assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= SCRATCH_BYTES
        del out
