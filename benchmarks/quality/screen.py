"""What single changes to the `--bpw` recipe do to a whole model's KL, with a modelled trellis.

    python -m benchmarks.quality.screen MODEL WORK --json FILE

WORK is the scratch folder of a `--bpw` conversion of MODEL, kept with `--keep-work`;
its `calibrate` stage is enough. Its plan is the baseline, so make it with `--no-half-rates` to see
what those gain. All recipes go through the model side by side, on the same text and the same
noise. With `--cache`, a stopped run goes on from its last layer.
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import torch

from benchmarks.quality.held_out import screening_rows
from benchmarks.quality.noise import Scales, distortion, modelled
from benchmarks.quality.whole import reference_predictions
from sglang_laguna.bench.versions import versions
from sglang_laguna.convert.data.tokens import tokens_digest
from sglang_laguna.convert.devices import fast_type
from sglang_laguna.convert.jobs import expert_job
from sglang_laguna.convert.quantizers.allocation import allocate
from sglang_laguna.convert.quantizers.hessian import Hessians
from sglang_laguna.convert.sources.expert import DenseExpert, Side
from sglang_laguna.convert.sources.routed import RoutedExperts
from sglang_laguna.convert.sources.source import Source
from sglang_laguna.convert.sources.stream import StreamedModel
from sglang_laguna.convert.stages.encode import LayerEncoder
from sglang_laguna.convert.stages.plan_rates import (
    budget_of,
    pair_distortion,
    pair_size,
    sensitivities,
)
from sglang_laguna.convert.work.folder import RoutedInputs, Work
from sglang_laguna.formats.codebooks import MUL1
from sglang_laguna.formats.encodings import Trellis
from sglang_laguna.progress import progress
from sglang_laguna.reports.evaluate import BLOCK, standard_error
from sglang_laguna.reports.predictions import Predictions
from sglang_laguna.storage.files import replacing, write_json
from sglang_laguna.storage.hub import fetch_model

CPU = torch.device("cpu")
TOKENS = 16400


@dataclass(frozen=True)
class Recipe:
    """The defaults are the converter's."""

    rates: str = "planned"  # or "half", "tied" (down has the rate of gate and up), or "uniform"
    scales: Scales = Scales.USUAL
    two_sided: bool = True
    sequential: bool = False  # calibrated on the outputs of the quantized layers before
    seed: int = 0


BASELINE, SEQUENTIAL = "baseline", "sequential"
RECIPES = {
    "unquantized": None,  # what the screen's own rounding adds to every row
    BASELINE: Recipe(),
    "another-seed": Recipe(seed=1),
    "uniform": Recipe(rates="uniform"),
    "half-rates": Recipe(rates="half"),
    "tied-rates": Recipe(rates="tied"),
    "one-sided": Recipe(two_sided=False),
    "block-scales": Recipe(scales=Scales.BY_BLOCK),
    "output-scales": Recipe(scales=Scales.BY_HESSIAN),
    SEQUENTIAL: Recipe(sequential=True),
}


def screen(
    model: str, work: Work, names: Sequence[str], tokens: int, cache_folder: Path | None
) -> dict[str, Any]:
    source = Source(fetch_model(model))
    rows = screening_rows(source, tokens)
    text, recipes = tokens_digest(torch.cat(rows)), {n: RECIPES[n] for n in (BASELINE, *names)}
    saved = (
        cache_folder / f"{work.conversion_id()}-{text}-{'-'.join(recipes)}"
        if cache_folder
        else None
    )
    states = last_states(source, work, rows, recipes, saved)
    counts, sums = divergences(reference_predictions(source, rows, cache_folder), states)
    if saved:
        saved.unlink()  # its name says nothing of the code that made it
    return {
        "model": model,
        "versions": versions(),
        "bpw": work.plan().bpw,
        "calibration_tokens": work.calibration().tokens,
        "tokens": int(counts.sum()),
        "text_digest": text,
        "products": str(fast_type(CPU)),
        "rows": [{"name": name} | paired(sums[name], sums[BASELINE], counts) for name in states],
    }


def plan_rates(work: Work, kind: str) -> dict[int, list[tuple[float, ...]]]:
    """For each layer and expert, the rate of each side."""
    spec, settings = work.spec(), work.plan()
    budget = budget_of(spec, settings, {})
    rates: Sequence[float] = budget.rates
    if kind == "half":
        rates = [rate for rate in MUL1.rates if budget.rates[0] <= rate <= budget.rates[-1]]
    elif kind == "uniform":
        rates = [rate for rate in budget.rates if rate == settings.bpw]
    pairs = [pair for pair in product(rates, rates) if kind != "tied" or pair[0] == pair[1]]
    sizes = torch.tensor([pair_size(pair) for pair in pairs], dtype=torch.float64)
    left = sizes.new_tensor([pair_distortion(pair, distortion) for pair in pairs])
    losses = sensitivities(map(work.layer, spec.sparse_layers), settings).flatten(0, 1) @ left.mT
    chosen = allocate(sizes.expand_as(losses), losses, budget.size).view(-1, spec.num_experts)
    by_layer = zip(spec.sparse_layers, chosen.tolist(), strict=True)
    return {layer: [pairs[choice] for choice in choices] for layer, choices in by_layer}


def paired(sums: torch.Tensor, baseline: torch.Tensor, counts: torch.Tensor) -> dict[str, float]:
    """From each block's summed KL. A few blocks hold much of it, and sway `block_change` less."""
    logarithms = (sums / baseline).log() * counts
    typical = (logarithms.sum() / counts.sum()).exp().item()
    return {
        "kl": (sums.sum() / counts.sum()).item(),
        "kl_standard_error": standard_error(sums, counts),
        "change": (sums.sum() / baseline.sum()).item() - 1,
        "change_standard_error": standard_error(sums, baseline),
        "block_change": typical - 1,
        "block_change_standard_error": typical * standard_error(logarithms, counts),
    }


def last_states(
    source: Source,
    work: Work,
    rows: list[torch.Tensor],
    recipes: Mapping[str, Recipe | None],
    saved: Path | None,
) -> dict[str, list[torch.Tensor]]:
    """Under each recipe, the last layer's output for `rows`."""
    dtype, calibration = fast_type(CPU), _calibration_rows(source, work)
    tested, calibrated = (StreamedModel(source, it, CPU, dtype) for it in (rows, calibration))
    coded = {name: recipe for name, recipe in recipes.items() if recipe}
    plans = {recipe.rates: plan_rates(work, recipe.rates) for recipe in coded.values()}
    if saved and saved.exists():
        start, states, seen = torch.load(saved)
    else:
        start, states = 0, {name: tested.embed() for name in recipes}
        seen = calibrated.embed() if SEQUENTIAL in recipes else []
    with progress("screen", source.spec.num_layers, "layer", done=start) as bar:
        for layer in range(start, source.spec.num_layers):
            experts = {}
            if layer in source.spec.sparse_layers:
                inputs = _inputs(calibrated, seen, layer) if seen else None
                experts = _modelled_layer(source, work, layer, coded, plans, inputs)
            for name, hidden in states.items():
                tested.advance(hidden, layer, experts.get(name))
            calibrated.advance(seen, layer, experts.get(SEQUENTIAL))
            if saved:
                with replacing(saved) as partial:
                    torch.save((layer + 1, states, seen), partial)
            bar.update()
    return states


def _calibration_rows(source: Source, work: Work) -> list[torch.Tensor]:
    if source.identity() != work.calibration().source:
        raise SystemExit(f"{work.folder} was not calibrated from this model")
    return work.tokens()


def _modelled_layer(
    source: Source,
    work: Work,
    layer: int,
    recipes: Mapping[str, Recipe],
    plans: Mapping[str, Mapping[int, list[tuple[float, ...]]]],
    sequential_inputs: RoutedInputs | None,
) -> dict[str, RoutedExperts]:
    stored = cache(lambda expert: source.read_expert(layer, expert))
    encoders = {
        sequential: LayerEncoder(
            work,
            layer,
            lambda job: stored(job.expert),
            True,
            sequential_inputs if sequential else None,
        )
        for sequential in {recipe.sequential for recipe in recipes.values()}
    }
    matrices: dict[str, list[torch.Tensor]] = {name: [] for name in recipes}
    for expert, (number, side) in product(range(source.spec.num_experts), enumerate(Side)):
        job, done = expert_job(source.spec, layer, expert, (side,), Trellis(0)), {}
        tasks = {kind: encoder.task(job, side, CPU) for kind, encoder in encoders.items()}
        for name, recipe in recipes.items():
            task, bits = tasks[recipe.sequential], plans[recipe.rates][layer][expert][number]
            if not recipe.two_sided:
                task = replace(task, hessians=Hessians(task.hessians.inputs))
            if (key := (replace(recipe, rates=""), bits)) not in done:
                done[key] = modelled(task, bits, recipe.scales, recipe.seed).to(fast_type(CPU))
            matrices[name] += done[key].chunk(side.matrices)
    return {
        name: RoutedExperts(
            [DenseExpert.of_matrices(found[n : n + 3]) for n in range(0, len(found), 3)]
        )
        for name, found in matrices.items()
    }


class _Listener(RoutedExperts):
    def __init__(self) -> None:
        super().__init__([])
        self.calls: list[tuple[torch.Tensor, ...]] = []

    def forward(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        self.calls.append((x.bfloat16(), ids.short(), weights.float()))
        return torch.zeros_like(x)


def _inputs(model: StreamedModel, hidden: list[torch.Tensor], layer: int) -> RoutedInputs:
    model.advance([row.clone() for row in hidden], layer, listener := _Listener())
    return RoutedInputs(*map(torch.cat, zip(*listener.calls, strict=True)))


def divergences(
    reference: Predictions, states: Mapping[str, list[torch.Tensor]]
) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """Each block's count of positions, and its summed KL under each recipe."""

    def blocks(hidden: list[torch.Tensor]) -> list[torch.Tensor]:
        return [block for row in hidden for block in row[:-1].split(BLOCK)]

    counts, sums = [], []
    for exact, *others in zip(*map(blocks, (reference.hidden, *states.values())), strict=True):
        theirs = reference.model.logits(exact).log_softmax(-1)
        chances, ours = theirs.exp(), (reference.model.logits(it).log_softmax(-1) for it in others)
        sums.append([(theirs - it).mul_(chances).sum(-1).double().sum().item() for it in ours])
        counts.append(len(exact))
    by_recipe = torch.tensor(sums, dtype=torch.float64).mT
    return by_recipe.new_tensor(counts), dict(zip(states, by_recipe, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("work", type=Path)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--tokens", type=int, default=TOKENS)
    parser.add_argument("--cache", type=Path, help="a folder for the reference and the states")
    parser.add_argument("--json", type=Path, required=True)
    args = parser.parse_args()
    results = screen(args.model, Work(args.work), args.recipes, args.tokens, args.cache)
    print(*map(json.dumps, results["rows"]), sep="\n")
    write_json(args.json, results)


if __name__ == "__main__":
    main()
