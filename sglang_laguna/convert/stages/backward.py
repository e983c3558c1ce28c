"""Stage 1 under `--bpw`: run the source to its logits and back, and keep each layer's gradients.

The way up saves the states that enter each layer. The way down runs a layer again from those, now
with gradients, and leaves its inputs, routes and output gradients in their place.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch

from sglang_laguna.convert.devices import compute_device, fast_type
from sglang_laguna.convert.linears import Linear
from sglang_laguna.convert.sources.source import Source
from sglang_laguna.convert.sources.stream import StreamedModel
from sglang_laguna.convert.stages.calibrate import RecordingExperts, latest_states
from sglang_laguna.convert.stages.linears import InputRecorder
from sglang_laguna.convert.work.folder import Work
from sglang_laguna.convert.work.linears import LinearWork
from sglang_laguna.progress import progress

# Of a prediction within a prompt, which is seldom read. At full worth, a template's own words take
# a third of all the gradients, and the rates with them. The answers still reach it by attention.
_PROMPT_WORTH = 1 / 32


def layers_without_gradients(work: Work, layers: Collection[int]) -> list[int]:
    return [
        layer
        for layer, files in zip(layers, map(work.layer, layers), strict=True)
        if not all(p.exists() for p in (files.stats_path, files.inputs_path, files.gradients_path))
    ]


def backpropagate(
    source: Source,
    work: Work,
    rows: list[torch.Tensor],
    layers: Collection[int],
    linears: Sequence[Linear] = (),
) -> None:
    """Record the gradients of `layers`, and on the way up the Hessians of `linears`."""
    pending = layers_without_gradients(work, layers)
    watched = LinearWork(work, source.spec).layers_without_hessians(linears)
    if not (pending or watched):
        return
    device, count = compute_device(), source.spec.num_layers
    model = StreamedModel(source, rows, device, fast_type(device))
    if not pending:
        _go_up(model, work, rows, range(0), watched)
        return
    saved = (n for n in range(max(pending) + 1, count + 1) if work.gradient_path(n).exists())
    top, bottom = next(saved, count), min(pending)
    resumed = work.gradient_path(top).exists()
    _go_up(model, work, rows, range(bottom, top + (not resumed)), watched)
    if not resumed:
        _write_top_gradients(model, work, rows, count)
    gradients = work.read_rows(work.gradient_path(top), rows)
    with progress("backward", count - bottom, "layer", done=count - top) as bar:
        for index in reversed(range(bottom, top)):
            work.state_path(index + 1).unlink(missing_ok=True)
            recorder = RecordingExperts(model, source, index) if index in pending else None
            model.retreat(work.read_rows(work.state_path(index), rows), gradients, index, recorder)
            if recorder is not None:
                _write(work, index, recorder)
            del recorder  # before the next layer is loaded
            work.write_rows(work.gradient_path(index), gradients)
            work.gradient_path(index + 1).unlink(missing_ok=True)
            bar.update()


def _write_top_gradients(
    model: StreamedModel, work: Work, rows: list[torch.Tensor], count: int
) -> None:
    rng = torch.Generator(model.device).manual_seed(0)
    hidden = work.read_rows(work.state_path(count), rows)
    gradients = [model.fisher_gradient(row, rng) for row in hidden]
    for row, in_prompt in zip(gradients, work.in_prompt().split(len(rows[0])), strict=True):
        row[in_prompt] *= _PROMPT_WORTH**0.5
    work.write_rows(work.gradient_path(count), gradients)


def _go_up(
    model: StreamedModel,
    work: Work,
    rows: list[torch.Tensor],
    wanted: range,
    watched: dict[int, list[Linear]],
) -> None:
    """Save the states that enter the `wanted` layers, and the Hessians of the `watched` ones."""
    stops = sorted({*watched, *(n for n in wanted if not work.state_path(n).exists())})
    if not stops:
        return
    start, hidden = latest_states(work, stops[0], rows) or (0, model.embed())
    with progress("forward", stops[-1] + 1, "layer", done=start) as bar:
        for index in range(start, stops[-1] + 1):
            if index in stops and not work.state_path(index).exists():
                work.write_rows(work.state_path(index), hidden)
            if index - 1 not in wanted and index in stops:  # those served only to resume from
                work.state_path(index - 1).unlink(missing_ok=True)
            if index in watched:
                recorder = InputRecorder(watched[index], model.device)
                model.watch(hidden, index, recorder)
                LinearWork(work, work.spec()).write_hessians(index, recorder.results())
            elif index < stops[-1]:
                model.advance(hidden, index)
            bar.update()
    if stops[-1] not in wanted:
        work.state_path(stops[-1]).unlink(missing_ok=True)


def _write(work: Work, layer: int, recorder: RecordingExperts) -> None:
    files, (inputs, stats) = work.layer(layer), recorder.results()
    # An earlier calibration's routes may differ by rounding, and gradients must match theirs.
    files.write_inputs(inputs)
    files.write_stats(stats)
    files.write_gradients(torch.cat(recorder.gradients))
