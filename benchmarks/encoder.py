"""Time the encode stage on random experts of Laguna-S's size: python -m benchmarks.encoder"""

from __future__ import annotations

import argparse
import json
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.provenance import versions
from sglang_laguna.convert.options import DEFAULT_MIN_ROUTED_TOKENS, DEFAULT_TOKENS
from sglang_laguna.convert.quantizers import trellis
from sglang_laguna.convert.quantizers.hessian import plain_hessians
from sglang_laguna.convert.settings import CalibrationSettings, PlanSettings
from sglang_laguna.convert.sources.expert import DenseExpert, StoredExpert
from sglang_laguna.convert.stages.encode import encode_layer
from sglang_laguna.convert.work.folder import LayerSplit, RoutedInputs, Work, write_record
from sglang_laguna.formats.synthetic import random_nvfp4

HIDDEN, WIDTH, EXPERTS, TOP_K = 3072, 1024, 256, 10


def write_layer(work: Work, count: int, bits: int, device: torch.device) -> None:
    """What calibrating and planning leave for a layer, but with only `count` tail experts."""
    rng, files = torch.Generator(device).manual_seed(0), work.layer(1)
    write_record(work.calibration_path, CalibrationSettings("", "", DEFAULT_TOKENS, 2048))
    write_record(work.plan_path, PlanSettings(None, 1, bits, [], [], DEFAULT_MIN_ROUTED_TOKENS))
    files.write_split(LayerSplit([], list(range(count)), []))
    x = torch.randn(DEFAULT_TOKENS, HIDDEN, generator=rng, device=device, dtype=torch.bfloat16)
    weights, ids = torch.rand(DEFAULT_TOKENS, EXPERTS, generator=rng, device=device).topk(TOP_K)
    files.write_inputs(RoutedInputs(x, ids.short(), weights / TOP_K))
    shapes = {"gate": (HIDDEN, WIDTH), "up": (HIDDEN, WIDTH), "down": (WIDTH, HIDDEN)}
    experts: dict[int, StoredExpert] = {
        expert: {name: random_nvfp4((), *shape, rng) for name, shape in shapes.items()}
        for expert in range(count)
    }
    files.write_tail_weights(experts)


def warm_up(encoder: trellis.Encoder, bits: int) -> None:
    """Start CUDA's libraries, which a conversion does once, on two small experts."""
    expert = DenseExpert(*torch.randn(3, 256, 256, device=encoder.device))
    encoder.encode([trellis.Task(expert, plain_hessians(expert), 0)] * 2, bits, slices=2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bits", type=int, choices=(2, 3, 4), default=3)
    parser.add_argument("--batches", type=int, default=2)
    args = parser.parse_args()
    encoder, batch = trellis.load_encoder(), trellis.batch_size(HIDDEN, WIDTH)
    with tempfile.TemporaryDirectory() as folder:
        work = Work(Path(folder))
        write_layer(work, args.batches * batch, args.bits, encoder.device)
        warm_up(encoder, args.bits)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        times = [time.perf_counter()]
        encode_layer(encoder, work, work.folder, 1, lambda: times.append(time.perf_counter()))
    report = {
        "card": torch.cuda.get_device_name(encoder.device),
        "versions": versions(),
        "bits": args.bits,
        "experts": len(times) - 1,
        # The first batch also loads the layer's inputs, which a whole layer does only once.
        "seconds_an_expert": (times[-1] - times[0]) / (len(times) - 1),
        "seconds_an_expert_last_batch": (times[-1] - times[-1 - batch]) / batch,
        "peak_reserved_gb": torch.cuda.max_memory_reserved() / 1e9,
    }
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
