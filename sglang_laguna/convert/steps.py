"""One run's way through the stages, beside any other runs that share its folders."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, lru_cache, partial
from itertools import groupby

import torch

from sglang_laguna.convert.data.tokens import prefix_digests
from sglang_laguna.convert.devices import compute_device
from sglang_laguna.convert.jobs import Job
from sglang_laguna.convert.linears import Linear
from sglang_laguna.convert.options import Stage
from sglang_laguna.convert.outputs.companions import find_companions
from sglang_laguna.convert.quantizers.search import prepare_search
from sglang_laguna.convert.request import Conversion
from sglang_laguna.convert.sources.expert import SourceMatrix
from sglang_laguna.convert.sources.matrices import read_matrix
from sglang_laguna.convert.stages.calibrate import pending_layers
from sglang_laguna.convert.stages.encode import Reader, encode_layer
from sglang_laguna.convert.stages.pack import pack
from sglang_laguna.convert.stages.plan import export_tail
from sglang_laguna.convert.work.begun import finished_id
from sglang_laguna.convert.work.lock import share_out, turn
from sglang_laguna.convert.work.provenance import check_source, record_text
from sglang_laguna.errors import LagunaError
from sglang_laguna.progress import progress

_MILLION = 10**6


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
            record_text(run.work, prefix_digests(found), run.drawn_from)
        if not run.work.tokens_path.exists():
            run.work.write_tokens(found, torch.tensor(run.draw.in_prompt))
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
    if recipe.split_layers and not any(map(recipe.output.expert_jobs, recipe.split_layers)):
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
    output, layers = run.recipe.output, run.recipe.chosen
    for layer in layers:
        output.check_written(layer)
    jobs = [job for layer in layers for job in output.jobs(layer)]
    if not (pending := output.pending(jobs)):
        return
    run.say("Compiling the trellis search.")
    prepare_search(compute_device(), {job.encoding for job in pending})

    total = sum(job.weights for job in jobs)
    done = total - sum(job.weights for job in pending)
    with progress("encode", total, "million weight", done, _MILLION) as bar:
        share_out(run.work, layers, partial(_encode_layer, run, bar.update))


def _encode_layer(run: Conversion, on_progress: Callable[[int], object], layer: int) -> None:
    output, lenient = run.recipe.output, run.request.accept_errors
    jobs = output.pending(output.jobs(layer))
    read = _reader(run, layer, jobs)
    if accepted := encode_layer(run.work, jobs, read, output.write, on_progress, lenient):
        run.say(f"These matrices are kept over the limit: {', '.join(accepted)}.")


def _reader(run: Conversion, layer: int, jobs: list[Job]) -> Reader:
    """From the source, or from the copies that `--stage plan` left in the work folder."""
    files = run.work.layer(layer)
    is_copied = files.weights_path.exists() or not run.needs_source
    experts = files.tail_weights() if is_copied and any(job.sides for job in jobs) else None
    copied_linears = lru_cache(1)(run.recipe.output.linear_files.weights)

    def read(job: Job) -> dict[str, SourceMatrix]:
        if job.expert is not None:
            return experts[job.expert] if experts else run.source.read_expert(layer, job.expert)
        if run.needs_source:
            return {job.name: read_matrix(run.source.base, job.name)}
        return copied_linears(job.layer)

    return read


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
