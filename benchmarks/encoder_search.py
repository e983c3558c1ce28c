"""The CPU search's distortion and speed on Gaussian tiles: python -m benchmarks.encoder_search

It stands beside exllamav3's search where there is a GPU, and else beside that algorithm in torch.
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
from sglang_laguna.convert.quantizers.search import load_search
from sglang_laguna.formats.codebooks import PAIR, STATE_BITS
from sglang_laguna.formats.encodings import ENCODINGS, Trellis

REPEATS = 9


def exact_search(tiles: torch.Tensor, encoding: Trellis) -> torch.Tensor:
    """Viterbi in floats. As in exllamav3, a pass over the ring turned by half fixes its seam."""
    values, bits = (
        encoding.codebook.values().float().view(1 << STATE_BITS, -1),
        int(encoding.step_bits),
    )
    nodes, by_weight = 1 << (STATE_BITS - bits), values.T.contiguous()
    tiles = tiles.unflatten(1, (-1, len(by_weight)))

    def path(targets: torch.Tensor, junction: int | None) -> list[int]:
        costs = [torch.zeros(nodes)]
        if junction is not None:
            costs[0].fill_(torch.inf)[junction] = 0
        for target in targets:
            errors = reduce(torch.Tensor.add_, (by_weight - target[:, None]).square_())
            through = errors.view(nodes, -1).add_(costs[-1][:, None])
            costs.append(through.view(-1, nodes).amin(0))
        node, states = int(costs[-1].argmin()) if junction is None else junction, []
        for target, before in zip(targets.flip(0), costs[-2::-1], strict=True):
            choices = torch.arange(node, len(values), nodes)
            best = (before[choices >> bits] + (values[choices] - target).square().sum(1)).argmin()
            states.append(int(choices[best]))
            node = states[-1] >> bits
        return states[::-1]

    half = tiles.shape[1] // 2
    return torch.tensor([path(t, path(t.roll(half, 0), None)[half - 1] % nodes) for t in tiles])


def gaussian_tiles(count: int, encoding: Trellis) -> torch.Tensor:
    rng = torch.Generator().manual_seed(0)
    return torch.randn(count, 256, generator=rng) * best_deviation(encoding)


def distortion(tiles: torch.Tensor, states: torch.Tensor, encoding: Trellis) -> float:
    error = encoding.codebook.values().float()[states.cpu()].flatten(1) - tiles
    return (error.square().sum() / tiles.square().sum()).item()


def measure(encoding: Trellis, count: int, machines: list[str]) -> dict[str, object]:
    tiles, device = gaussian_tiles(count, encoding), compute_device()
    other = load_search(device) if device.type == "cuda" else exact_search
    microseconds = {}
    for machine in machines:
        search = partial(cpu_search, tiles, encoding, machine)
        # The least of several runs, since a virtual core's speed depends on its neighbours.
        seconds = min(timeit.repeat(search, timer=time.process_time, repeat=REPEATS, number=1))
        microseconds[machine] = seconds / tiles.numel() * 1e6
    return {
        "encoding": str(encoding),
        "distortion": distortion(tiles, cpu_search(tiles, encoding), encoding),
        "reference_distortion": distortion(tiles, other(tiles.to(device), encoding), encoding),
        "microseconds_a_weight_a_core": microseconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    every_rate = [f"K{bits}-mul1" for bits in range(1, 9)] + [f"K{b}-pair" for b in PAIR.rates]
    parser.add_argument("--encodings", nargs="+", choices=ENCODINGS, default=every_rate)
    parser.add_argument("--machines", nargs="+", default=["native"], help="as g++'s -march")
    parser.add_argument("--tiles", type=int, default=200)
    args = parser.parse_args()
    encodings = [it for name in args.encodings if isinstance(it := ENCODINGS[name], Trellis)]
    report = {
        "versions": versions(),
        "reference": "exllamav3" if torch.cuda.is_available() else "float Viterbi",
        "tiles": args.tiles,
        "rows": [measure(encoding, args.tiles, args.machines) for encoding in encodings],
    }
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
