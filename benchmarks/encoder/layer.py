"""Our encoder beside exllamav3's, on experts of a real layer.

    python -m benchmarks.encoder.layer sample MODEL WORK FILE --layer 12
    python -m benchmarks.encoder.layer compare FILE

WORK is the scratch folder of a `--bpw` conversion of MODEL. `compare` needs a GPU and FILE alone.
Both encoders get the same Hessians, of the inputs only; ours keeps the layer's shared vectors.
"""

from __future__ import annotations

import argparse
import json
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from sglang_laguna.bench.versions import versions
from sglang_laguna.convert.devices import compute_device
from sglang_laguna.convert.quantizers.hessian import routed_hessians
from sglang_laguna.convert.quantizers.search import load_search
from sglang_laguna.convert.quantizers.trellis import Task, encode_matrices
from sglang_laguna.convert.sources.expert import DenseExpert, Side
from sglang_laguna.convert.sources.source import Source
from sglang_laguna.convert.work.folder import RoutedInputs, Work
from sglang_laguna.formats.activation import SWIGLU
from sglang_laguna.formats.codebooks import MUL1
from sglang_laguna.formats.encodings import Trellis
from sglang_laguna.formats.exl3 import Exl3Matrix, decode_inner
from sglang_laguna.models.spec import PROJECTIONS
from sglang_laguna.storage.files import save_tensors
from sglang_laguna.storage.hub import fetch_model

HELD_OUT_SHARE = 0.25
Encode = Callable[[Task, Trellis], Exl3Matrix]


def sample(model: str, work: Work, layer: int, experts: int, tokens: int, file: Path) -> None:
    """Save the most used experts, and tokens from all over the calibration."""
    source, files = Source(fetch_model(model)), work.layer(layer)
    inputs, counts = files.inputs(), torch.tensor(files.stats().routed_tokens)
    rows = torch.linspace(0, len(inputs.x) - 1, tokens).long()
    tensors = {name: tensor[rows] for name, tensor in vars(inputs).items()}
    tensors |= {side: found.shared for side, found in files.sensitivity().items()}
    tensors["experts"] = counts.topk(experts).indices
    chosen = [source.read_expert(layer, n) for n in tensors["experts"].tolist()]
    dense = [DenseExpert.of(expert, torch.device("cpu"), torch.bfloat16) for expert in chosen]
    stacks = zip(PROJECTIONS, zip(*dense, strict=True), strict=True)
    save_tensors(file, tensors | {f"{name}_proj": torch.stack(each) for name, each in stacks})


def output_errors(file: Path, bits: int, encoders: dict[str, Encode]) -> dict[str, float]:
    """The relative L2 error of the experts' weighted outputs, on tokens that no Hessian saw."""
    device = compute_device()
    saved, squares = load_file(file, str(device)), Counter[str]()
    cut = int(len(saved["x"]) * (1 - HELD_OUT_SHARE))
    seen, unseen = (
        RoutedInputs(*(saved[name][rows] for name in ("x", "ids", "weights")))
        for rows in (slice(cut), slice(cut, None))
    )
    for slot, number in enumerate(saved["experts"].tolist()):
        expert = DenseExpert.of_matrices(saved[f"{it}_proj"][slot].float() for it in PROJECTIONS)
        tokens, test = seen.tokens_of(number), unseen.tokens_of(number)
        tasks = [
            Task(s, expert.weight(s), routed_hessians(expert, SWIGLU, tokens, s), slot, saved[s])
            for s in Side
        ]
        outputs = {"": expert}
        for name, encode in encoders.items():
            front, down = (encode(t, Trellis(bits, MUL1)).to(device).dequantize() for t in tasks)
            outputs[name] = DenseExpert(front[: len(front) // 2], front[len(front) // 2 :], down)
        exact, *coded = (
            SWIGLU(*it.project(test.x)) @ it.down.mT * test.weights[:, None]
            for it in outputs.values()
        )
        for name, difference in zip(outputs, (exact, *(y - exact for y in coded)), strict=True):
            squares[name] += difference.square().sum().item()  # type: ignore[assignment]
    return {name: (squares[name] / squares[""]) ** 0.5 for name in encoders}


def ours(task: Task, encoding: Trellis) -> Exl3Matrix:
    return encode_matrices([task], encoding, load_search(task.weight.device))[0].matrix


def ours_checked(task: Task, encoding: Trellis) -> Exl3Matrix:
    """Stop unless exllamav3's `reconstruct` decodes our tiles to the same bits as we do."""
    matrix = ours(task, encoding).to(task.weight.device)
    from exllamav3.ext import exllamav3_ext

    inner = decode_inner(matrix.trellis, MUL1)
    theirs = torch.empty_like(inner)
    exllamav3_ext.reconstruct(theirs, matrix.trellis, int(encoding.bits), False, True)
    if not torch.equal(theirs, inner):
        raise SystemExit(f"exllamav3 decodes our {encoding} tiles differently")
    return matrix


def exllamav3(task: Task, encoding: Trellis) -> Exl3Matrix:
    from exllamav3.modules.quant.exl3_lib.quantize import quantize_exl3_batch

    hessian = {"H": task.hessians.inputs.clone(), "count": 1, "finalized": False}
    arguments = {"K": int(encoding.bits), "mul1": True, "seed": task.seed, "apply_out_scales": True}
    weight = task.weight.mT.clone(memory_format=torch.contiguous_format)
    ((_, found),) = quantize_exl3_batch(
        [weight], [hessian], [arguments | {"devices": [weight.device]}]
    )
    return Exl3Matrix(found["trellis"], found["suh"], found["svh"], MUL1)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    steps = parser.add_subparsers(dest="step", required=True)
    first, second = map(steps.add_parser, ("sample", "compare"))
    first.add_argument("model")
    first.add_argument("work", type=Path)
    for step in (first, second):
        step.add_argument("file", type=Path)
    first.add_argument("--layer", type=int, required=True)
    first.add_argument("--experts", type=int, default=4)
    first.add_argument("--tokens", type=int, default=4096)
    second.add_argument("--bits", type=int, nargs="+", default=[2, 3, 4, 5])
    args = parser.parse_args()
    if args.step == "sample":
        sample(args.model, Work(args.work), args.layer, args.experts, args.tokens, args.file)
        return
    encoders: dict[str, Encode] = {"ours": ours_checked, "exllamav3": exllamav3}
    report: dict[str, Any] = {"card": torch.cuda.get_device_name(), "versions": versions()}
    report["rows"] = [{"bits": k, **output_errors(args.file, k, encoders)} for k in args.bits]
    print(json.dumps(report | {"reconstruct_agrees": True}, indent=1))


if __name__ == "__main__":
    main()
