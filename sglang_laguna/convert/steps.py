"""One run's way through the stages, beside any other runs that share its folders."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from itertools import groupby

import torch

from sglang_laguna.convert.data.tokens import prefix_digests
from sglang_laguna.convert.devices import compute_device
from sglang_laguna.convert.linears import Linear
from sglang_laguna.convert.options import Stage
from sglang_laguna.convert.outputs.companions import find_companions
from sglang_laguna.convert.quantizers.search import prepare_search
from sglang_laguna.convert.request import Conversion
from sglang_laguna.convert.sources.expert import SourceExpert, SourceMatrix
from sglang_laguna.convert.sources.matrices import read_matrix
from sglang_laguna.convert.stages.calibrate import pending_layers
from sglang_laguna.convert.stages.encode import encode_layer
from sglang_laguna.convert.stages.linears import encode_linears
from sglang_laguna.convert.stages.pack import pack
from sglang_laguna.convert.stages.plan import export_tail
from sglang_laguna.convert.work.begun import finished_id
from sglang_laguna.convert.work.lock import share_out, turn
from sglang_laguna.convert.work.provenance import check_source, record_text
from sglang_laguna.errors import LagunaError
from sglang_laguna.models.spec import PROJECTIONS
from sglang_laguna.progress import progress

_MILLION = 10**6
OnProgress = Callable[[int], object]


def run_stages(run: Conversion, accept_uncalibrated: bool) -> None:
    if run.needs_source:
        with turn(run.work, "provenance"):
            check_source(run.work, run.source)
    if Stage.CALIBRATE in run.stages:
        # Each layer's states replace the last's, so runs that stand side by side take turns here.
        with turn(run.work, Stage.CALIBRATE):
            _calibrate(run)
    if Stage.PLAN in run.stages:
        _plan(run, accept_uncalibrated)
    if Stage.ENCODE in run.stages:
        _encode(run)
    if Stage.PACK in run.stages:
        with turn(run.work, Stage.PACK):
            if not finished_id(run.out):
                _pack(run)


def _calibrate(run: Conversion) -> None:
    @cache
    def rows() -> list[torch.Tensor]:
        found = run.rows()
        with turn(run.work, "provenance"):
            record_text(run.work, prefix_digests(found))
        if not run.work.tokens_path.exists():
            run.work.write_tokens(found)
        return found

    if run.draws_text:
        rows()
    run.recipe.calibrate(run.source, rows, run.chosen_linears)


def _plan(run: Conversion, accept_uncalibrated: bool) -> None:
    recipe, files = run.recipe, run.recipe.output.linear_files
    missing = pending_layers(run.work, recipe.layers, ())
    if missing := missing or list(files.layers_without_hessians(run.chosen_linears)):
        raise LagunaError(f"layer {missing[0]} is not calibrated; run --stage calibrate first")
    recipe.plan(run.source, accept_uncalibrated)
    if not files.is_planned:
        files.write_plan(run.linears)
    if recipe.split_layers and not any(map(recipe.output.jobs, recipe.split_layers)):
        coded = "nothing is trellis-coded" + " but the linear layers" * bool(run.linears)
        run.say(f"The budget keeps every expert of these layers hot, so {coded}.")
    if run.request.stage == Stage.PLAN:
        for layer in recipe.split_layers:
            export_tail(run.source, run.work, layer)
        for layer, linears in _by_layer(run.chosen_linears).items():
            if not files.weights_path(layer).exists():
                weights = {it.module: read_matrix(run.source.base, it.module) for it in linears}
                files.write_weights(layer, weights)


def _encode(run: Conversion) -> None:
    recipe, output, linears = run.recipe, run.recipe.output, run.chosen_linears
    for layer in recipe.chosen:
        output.check_written(layer)
    jobs = [job for layer in recipe.split_layers for job in output.pending(layer)]
    pending = output.linear_files.pending(linears)
    if not (jobs or pending):
        return
    if (device := compute_device()).type == "cuda":
        run.say("Loading exllamav3. The first time, it compiles for several minutes.")
    else:
        run.say("Compiling the trellis search.")
    prepare_search(device, {it.encoding for it in jobs} | {it.encoding for it in pending})

    total = sum(job.matrices for layer in recipe.split_layers for job in output.jobs(layer))
    done = total - sum(job.matrices for job in jobs)
    with progress("encode", total, "expert", done, len(PROJECTIONS)) as bar:
        share_out(run.work, recipe.split_layers, partial(_encode_experts, run, bar.update))
    total = sum(linear.weights for linear in linears)
    done = total - sum(linear.weights for linear in pending)
    with progress("encode linears", total, "million weight", done, _MILLION) as bar:
        share_out(run.work, recipe.chosen, partial(_encode_linears, run, bar.update))


def _encode_experts(run: Conversion, on_progress: OnProgress, layer: int) -> None:
    output, files = run.recipe.output, run.work.layer(layer)
    if not (jobs := output.pending(layer)):
        return
    read: Callable[[int], SourceExpert]
    if run.needs_source and not files.weights_path.exists():
        read = partial(run.source.read_expert, layer)
    else:
        read = files.tail_weights().__getitem__
    lenient = run.request.accept_errors
    if accepted := encode_layer(run.work, jobs, read, output.write, on_progress, lenient):
        run.say(f"Layer {layer} keeps experts over the limit: {', '.join(accepted)}.")


def _encode_linears(run: Conversion, on_progress: OnProgress, sparse_layer: int) -> None:
    output, files = run.recipe.output, run.recipe.output.linear_files
    for layer, linears in _by_layer(files.pending(output.linears_with(sparse_layer))).items():
        read: Callable[[str], SourceMatrix]
        if run.needs_source:
            read = partial(read_matrix, run.source.base)
        else:
            read = files.weights(layer).__getitem__
        if accepted := encode_linears(files, linears, read, on_progress, run.request.accept_errors):
            run.say(f"These linear layers are kept over the limit: {', '.join(accepted)}.")


def _by_layer(linears: list[Linear]) -> dict[int, list[Linear]]:
    return {layer: list(some) for layer, some in groupby(linears, lambda linear: linear.layer)}


def _pack(run: Conversion) -> None:
    source, recipe = run.source, run.recipe
    check_source(run.work, source)  # encoding may have taken hours
    companions = find_companions(source.folder, run.text_file)
    if lacking := pack(source, recipe.output, recipe.chosen, companions):
        if len(recipe.chosen) == len(run.spec.sparse_layers):
            raise LagunaError(f"{run.out} cannot be finished: {lacking}; run --stage encode first")
        run.say(f"{run.out} is not finished yet: {lacking}.")
