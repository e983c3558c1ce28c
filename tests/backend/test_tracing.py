import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from sglang_laguna.backend.tracing import Trace, Traced


def traced(tensor):
    trace = Trace(tensor)
    return Traced.of(tensor, frozenset([trace])), trace


def test_tensors_are_followed_through_a_join_a_cast_and_a_thread():
    (codes, first), (scale, second), (dropped, third) = (
        traced(torch.full((2, 2), value)) for value in (1.0, 2.0, 3.0)
    )
    dropped.clone().to(torch.half).sum()
    joined, parameter = torch.cat([codes * scale, torch.zeros(2, 2)]), torch.empty(4, 2).half()
    assert not first.is_used
    with ThreadPoolExecutor() as pool:
        pool.submit(parameter.copy_, joined.half()).result()
    assert (first.is_used, second.is_used, third.is_used) == (True, True, False)
    assert type(parameter) is torch.Tensor and parameter[:, 0].tolist() == [2, 2, 0, 0]


@pytest.mark.parametrize(
    "load",
    [
        lambda parameter, tensor: parameter.fill_(tensor.item()),
        lambda parameter, tensor: parameter.__setitem__(0, tensor),
        lambda parameter, tensor: parameter.copy_(other=tensor.reshape(1)),
    ],
)
def test_each_way_to_load_a_scalar_uses_it(load):
    (tensor, trace), parameter = traced(torch.tensor(3.0)), torch.zeros(1)
    load(parameter, tensor)
    assert trace.is_used and parameter == 3


def test_a_trace_counts_the_channels_taken_and_does_not_hold_the_tensor():
    plain = torch.ones(8, 4)
    alive, (tensor, trace) = weakref.ref(plain), traced(plain)
    for part in tensor.chunk(2):
        torch.empty(3, 4).copy_(part[:3])
    del plain, tensor, part
    assert trace.taken == {0: 6} and alive() is None


def test_codes_are_widened_only_if_no_scale_was_applied():
    (bare, first), (scaled, second) = (traced(torch.ones(2).to(torch.float8_e4m3fn)) for _ in "ab")
    torch.empty(2).copy_(bare)
    torch.empty(2).copy_(scaled.float() * 2)
    assert first.is_widened and not second.is_widened
