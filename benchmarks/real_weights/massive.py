"""Hold the kernels against float64 on the massive activations of Granite's layer 5."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from pydoc_data.topics import topics
from unittest.mock import patch

import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoTokenizer

from sglang_laguna.bench.accuracy import relative_errors
from sglang_laguna.bench.gpu import Gpu
from sglang_laguna.checkpoint.hybrid import open_checkpoint
from sglang_laguna.checkpoint.placement import Placement
from sglang_laguna.formats.experts import LayerWeights
from sglang_laguna.ops.cuda import expect_encodings
from sglang_laguna.ops.layer import prepare_layer
from sglang_laguna.ops.moe import cast_output, fused_moe
from sglang_laguna.ops.options import PLAIN, MoeOptions
from sglang_laguna.ops.reference import reference_moe
from sglang_laguna.ops.settings import PORTABLE_SETTING
from sglang_laguna.storage.files import save_tensors
from sglang_laguna.testing.tolerance import OVERALL_LIMIT, ROW_LIMIT

LAYER, TOKENS = 5, 256
ROWS = (1, 2, 4, 8, 16, 64, 256, 1024, 8192)  # the tokens are repeated
_INPUTS = ("x", "weights", "ids")


@torch.no_grad()
def record_inputs(source: str, path: Path) -> None:
    """What the original model gives that layer's experts, on a page of Python's manual."""
    model = AutoModel.from_pretrained(source, num_hidden_layers=LAYER + 1, dtype=torch.float32)
    tokens = AutoTokenizer.from_pretrained(source)(topics["calls"], return_tensors="pt").input_ids

    def save(_: torch.nn.Module, given: tuple[torch.Tensor, ...]) -> None:
        x, ids, weights = given
        save_tensors(path, dict(zip(_INPUTS, (x.bfloat16(), weights, ids.int()), strict=True)))

    model.layers[LAYER].block_sparse_moe.experts.register_forward_pre_hook(save)
    model(tokens[:, :TOKENS])


def errors(weights: LayerWeights, batch: list[torch.Tensor], gpu: Gpu) -> Iterator[torch.Tensor]:
    """Overall and in the worst row: eager and in a graph, at each size, on each path."""
    layer = prepare_layer(weights, gpu.device)
    expected = reference_moe(batch[0], batch[1], batch[2], weights, dtype=torch.float64)
    print(f"{sorted(map(str, layer.encodings))}: outputs reach {expected.abs().max():.0f}")
    for rows, portable, options in product(ROWS, "01", (PLAIN, MoeOptions(deterministic=True))):
        chosen = torch.arange(rows, device=gpu.device) % TOKENS
        x, router, ids = (tensor[chosen] for tensor in batch)

        def call() -> torch.Tensor:
            return cast_output(fused_moe(x, router, ids, layer, options=options), x.dtype)  # noqa: B023

        with patch.dict(os.environ, {PORTABLE_SETTING: portable}):
            for out in (call(), *gpu.capture([call])):
                yield torch.tensor(relative_errors(out, expected[chosen]))


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.real_weights.massive", None, __doc__)
    parser.add_argument("folder", help="a conversion of Granite 3.1 1B")
    parser.add_argument("inputs", type=Path, help="a file that keeps the layer's inputs")
    parser.add_argument("--source", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    args = parser.parse_args()
    if not args.inputs.exists():
        record_inputs(args.source, args.inputs)
    gpu, checkpoint, inputs = Gpu(), open_checkpoint(args.folder), load_file(args.inputs, "cuda")
    expect_encodings(checkpoint.encodings)
    weights = checkpoint.read_layer(LAYER, Placement(0, 1)).to(gpu.device)
    found = torch.stack(list(errors(weights, [inputs[name] for name in _INPUTS], gpu)))
    overall, by_row = found.amax(0).tolist()
    print(f"{gpu.name}: {overall:.2e} overall, {by_row:.2e} in the worst row")
    return int(not (overall <= OVERALL_LIMIT and by_row <= ROW_LIMIT))


if __name__ == "__main__":
    sys.exit(main())
