"""The searches' distortion on Gaussian tiles: python -m benchmarks.encoder.search

Both stand beside Viterbi's algorithm in floats. The CPU's is timed, and the GPU's needs a GPU.
"""

from __future__ import annotations

import argparse
import json
import time
import timeit
from functools import partial, reduce

import torch

from sglang_laguna.bench.versions import versions
from sglang_laguna.convert.devices import compute_device
from sglang_laguna.convert.quantizers.cpu_search import cpu_search
from sglang_laguna.convert.quantizers.distortion import best_deviation
from sglang_laguna.convert.quantizers.gpu_search import gpu_search
from sglang_laguna.formats.codebooks import PAIR, STATE_BITS
from sglang_laguna.formats.encodings import ENCODINGS, Trellis

REPEATS = 9
_GPU_BATCH = 100  # tiles, whose costs take up to 32 MB each


def exact_search(tiles: torch.Tensor, encoding: Trellis) -> torch.Tensor:
    """Viterbi in floats. As in exllamav3, a pass over the ring turned by half fixes its seam."""
    values = encoding.codebook.values(tiles.device).float().view(1 << STATE_BITS, -1).T.contiguous()
    rings = tiles.unflatten(1, (-1, len(values)))
    half = rings.shape[1] // 2
    new_bits = (torch.arange(2 * half + 2) * encoding.step_bits).int().diff().tolist()
    found = []
    for batch in rings.split(_GPU_BATCH if tiles.is_cuda else 1):
        turned = _cheapest_paths(batch.roll(half, 1), values, new_bits, None)
        found.append(_cheapest_paths(batch, values, new_bits, turned[:, half, None] >> new_bits[0]))
    return torch.cat(found)


def _cheapest_paths(
    targets: torch.Tensor, values: torch.Tensor, new_bits: list[int], junction: torch.Tensor | None
) -> torch.Tensor:
    """`new_bits` are by step, and for one more."""
    count, steps = targets.shape[:2]
    nodes = [1 << STATE_BITS - bits for bits in new_bits]
    costs = [targets.new_zeros(count, nodes[0])]
    if junction is not None:
        costs[0].fill_(torch.inf).scatter_(1, junction, 0)
    for step in range(steps):
        squares = (values - targets[:, step, :, None]).square_().unbind(1)
        through = reduce(torch.Tensor.add_, squares).view(count, nodes[step], -1)
        costs.append(through.add_(costs[-1][..., None]).view(count, -1, nodes[step + 1]).amin(1))
    node, states = costs[-1].argmin(1, keepdim=True) if junction is None else junction, []
    for step in reversed(range(steps)):
        choices = node + torch.arange(0, 1 << STATE_BITS, nodes[step + 1], device=node.device)
        errors = (values.T[choices] - targets[:, step, None]).square().sum(2)
        through = costs[step].gather(1, choices >> new_bits[step]) + errors
        states.append(choices.gather(1, through.argmin(1, keepdim=True)))
        node = states[-1] >> new_bits[step]
    return torch.cat(states[::-1], 1)


def gaussian_tiles(count: int, encoding: Trellis) -> torch.Tensor:
    rng = torch.Generator().manual_seed(0)
    return torch.randn(count, 256, generator=rng) * best_deviation(encoding)


def distortion(tiles: torch.Tensor, states: torch.Tensor, encoding: Trellis) -> float:
    error = (
        encoding.codebook.values(tiles.device).float()[states.to(tiles.device)].flatten(1) - tiles
    )
    return (error.square().sum() / tiles.square().sum()).item()


def measure(encoding: Trellis, count: int, machines: list[str]) -> dict[str, object]:
    tiles, device = gaussian_tiles(count, encoding), compute_device()
    microseconds = {}
    for machine in machines:
        search = partial(cpu_search, tiles, encoding, machine)
        # The least of several runs, since a virtual core's speed depends on its neighbours.
        seconds = min(timeit.repeat(search, timer=time.process_time, repeat=REPEATS, number=1))
        microseconds[machine] = seconds / tiles.numel() * 1e6
    row: dict[str, object] = {
        "encoding": str(encoding),
        "distortion": distortion(tiles, cpu_search(tiles, encoding), encoding),
        "reference_distortion": distortion(
            tiles, exact_search(tiles.to(device), encoding), encoding
        ),
        "microseconds_a_weight_a_core": microseconds,
    }
    if device.type == "cuda":
        row["gpu_distortion"] = distortion(tiles, gpu_search(tiles.to(device), encoding), encoding)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    every_rate = [f"K{bits}-mul1" for bits in range(1, 9)] + [f"K{b}-pair" for b in PAIR.rates]
    parser.add_argument("--encodings", nargs="+", choices=ENCODINGS, default=every_rate)
    parser.add_argument("--machines", nargs="*", default=["native"], help="as g++'s -march")
    parser.add_argument("--tiles", type=int, default=200)
    args = parser.parse_args()
    encodings = [it for name in args.encodings if isinstance(it := ENCODINGS[name], Trellis)]
    report = {
        "versions": versions(),
        "card": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "reference": "float Viterbi",
        "tiles": args.tiles,
        "rows": [measure(encoding, args.tiles, args.machines) for encoding in encodings],
    }
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
