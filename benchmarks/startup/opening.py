"""Time and memory to open and check a rank-sliced pack of 800,000 tensors.

    python -m benchmarks.startup.opening

The pack has GLM-5.2's counts and sizes. Its shards are sparse files: headers, and then a hole.
"""

from __future__ import annotations

import argparse
import json
import math
import multiprocessing
import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

HIDDEN, WIDTH, EXPERTS, HOT, SLICES, BITS = 6144, 2048, 256, 64, 4, 3
_ITEM_BYTES = {"U8": 1, "F8_E4M3": 1, "I16": 2, "F16": 2, "I32": 4, "F32": 4}


def layer_tensors(layer: int) -> Iterator[tuple[str, str, list[int]]]:
    for expert in range(EXPERTS):
        width = WIDTH if expert < HOT else WIDTH // SLICES
        for name in ("gate", "up", "down"):
            outputs, inputs = (HIDDEN, width) if name == "down" else (width, HIDDEN)
            prefix = f"model.layers.{layer}.mlp.experts.{expert}.{name}_proj"
            if expert < HOT:
                yield f"{prefix}.weight", "U8", [outputs, inputs // 2]
                yield f"{prefix}.weight_scale", "F8_E4M3", [outputs, inputs // 16]
                yield f"{prefix}.weight_scale_2", "F32", []
                yield f"{prefix}.input_scale", "F32", []
                continue
            for rank in range(SLICES):
                yield (
                    f"{prefix}.rank{rank}.trellis",
                    "I16",
                    [inputs // 16, outputs // 16, 16 * BITS],
                )
                yield f"{prefix}.rank{rank}.suh", "F16", [inputs]
                yield f"{prefix}.rank{rank}.svh", "F16", [outputs]
                yield f"{prefix}.rank{rank}.mcg", "I32", []


def write_pack(folder: Path, layers: int) -> None:
    weight_map: dict[str, str] = {}
    for layer in range(layers):
        shard, header, end = f"model-layer-{layer:03d}.safetensors", {}, 0
        for name, dtype, shape in layer_tensors(layer):
            start, end = end, end + _ITEM_BYTES[dtype] * math.prod(shape)
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
        weight_map |= dict.fromkeys(header, shard)
        text = json.dumps(header).encode()
        with (folder / shard).open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(file.tell() + end)
    config = {
        "model_type": "qwen3_moe",
        "num_hidden_layers": layers,
        "hidden_size": HIDDEN,
        "moe_intermediate_size": WIDTH,
        "num_experts": EXPERTS,
        "num_experts_per_tok": 8,
        "hybrid_tr3_tail": {
            "format": "exl3-trellis",
            "codebook": "mcg",
            "bits": BITS,
            "tp": SLICES,
        },
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": weight_map}, indent=2)
    )


def time_opening(folder: Path) -> dict[str, float]:
    """The times leave out Python's imports, and the peak does not."""
    from sglang_laguna.checkpoint.hybrid import open_checkpoint

    wall, cpu = time.perf_counter(), time.process_time()
    checkpoint = open_checkpoint(folder)
    return {
        "tensors": len(checkpoint.tensors.names),
        "wall_seconds": round(time.perf_counter() - wall, 1),
        "cpu_seconds": round(time.process_time() - cpu, 1),
        "peak_gb": round(peak_bytes() / 1e9, 2),
    }


def peak_bytes() -> int:
    """Not `getrusage`, whose peak a process inherits from the one that started it."""
    (kib,) = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(kib) * 1024


def measure(layers: int) -> dict[str, float]:
    """Each step has a fresh process, so that the peak is the opening's alone."""
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as name, context.Pool(1, maxtasksperchild=1) as pool:
        pool.apply(write_pack, (Path(name), layers))
        return pool.apply(time_opening, (Path(name),))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=81, help="each has 9,984 tensors")
    if (layers := parser.parse_args().layers) < 1:
        parser.error("--layers must be at least 1")
    print(json.dumps(measure(layers)))


if __name__ == "__main__":
    main()
