from dataclasses import replace

import pytest
import torch

from sglang_laguna.errors import LagunaError
from sglang_laguna.ops.layer import pack_layer, prepare_layer
from tests.ops.cases import layer_with, small_layer


def with_part(weights, tier, projection, **parts):
    (experts,) = getattr(weights, tier)
    matrix = replace(getattr(experts, projection), **parts)
    return replace(weights, **{tier: (replace(experts, **{projection: matrix}),)})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda w: replace(w, width=192), "a multiple of 128"),
        (lambda w: replace(w, hidden=256), r"hot gate codes must be torch.uint8 \[2, 256, 128\]"),
        (lambda w: replace(w, num_experts=10**6), "1 to 4096 experts"),
        (lambda w: replace(w, num_experts=3), r"lie in 0\.\.2"),
        (
            lambda w: replace(w, tail=(replace(w.tail[0], ids=w.hot[0].ids),)),
            "both hot and in the tail",
        ),
        (lambda w: replace(w, tail=(replace(w.tail[0], ids=w.tail[0].ids[:1] * 2),)), "distinct"),
        (lambda w: replace(w, tail=w.tail * 2), "512 channels in a layer of width 256"),
        (lambda w: replace(w, width=8192, tail=w.tail * 17), "34 slices; 32 is the most"),
        (
            lambda w: replace(w, tail=(replace(w.tail[0], up=w.hot[0].up),)),
            "cannot be K3-mcg, nvfp4",
        ),
        (lambda w: with_part(w, "tail", "up", suh=w.tail[0].up.suh.float()), "tail up suh"),
        (lambda w: with_part(w, "tail", "down", svh=w.tail[0].down.svh[:1]), "tail down svh"),
        (
            lambda w: with_part(w, "tail", "gate", trellis=w.tail[0].gate.trellis[..., :40]),
            "K2.5-mcg, which EXL3 does not have",
        ),
        (
            lambda w: with_part(
                w, "hot", "up", scales=torch.full_like(w.hot[0].up.scales, torch.nan)
            ),
            "hot up scales hold a NaN",
        ),
    ],
)
def test_bad_weights_are_refused(spoil, message):
    with pytest.raises(LagunaError, match=message):
        prepare_layer(spoil(small_layer()), "cpu")


def test_an_unknown_device_is_refused():
    with pytest.raises(LagunaError, match="Device meta is not available"):
        prepare_layer(small_layer(), "meta")


def test_packing_adds_no_bytes_to_speak_of_and_leaves_its_input_alone():
    groups = (range(9), "nvfp4", 256), ((9,), "mxfp4", 256), (range(10, 20), "K2.5-mul1", 256, 2)
    weights = layer_with(*groups, hidden=1024)
    stored = [tensor for tier in weights.groups for tensor in tier.tensors]
    before = [tensor.clone() for tensor in stored]
    packed = pack_layer(weights, torch.device("cpu"))
    assert packed.nbytes <= 1.001 * prepare_layer(weights, "cpu").nbytes
    for tensor, original in zip(stored, before, strict=True):
        assert torch.equal(tensor.view(torch.uint8), original.view(torch.uint8))
