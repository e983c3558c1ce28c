"""A conversion from start to finish, or one stage of it. Every stage skips what is done."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path

import torch

from sglang_laguna.checkpoint.layouts.published.budget import tail_expert_bytes
from sglang_laguna.checkpoint.layouts.published.tail import slice_count
from sglang_laguna.convert.data.text import default_documents, read_documents
from sglang_laguna.convert.data.tokens import token_rows
from sglang_laguna.convert.options import DEFAULT_TOKENS, Stage
from sglang_laguna.convert.progress import progress
from sglang_laguna.convert.quantizers import trellis
from sglang_laguna.convert.settings import (
    CalibrationOptions,
    CalibrationSettings,
    PlanOptions,
    PlanSettings,
    conversion_id,
    differences,
    parse_layers,
)
from sglang_laguna.convert.sources.source import Source
from sglang_laguna.convert.stages.calibrate import calibrate, pending_layers
from sglang_laguna.convert.stages.encode import check_written, encode_layer, pending_experts
from sglang_laguna.convert.stages.pack import TAIL_FOLDER, pack, pending_shards
from sglang_laguna.convert.stages.plan import export_tail, hot_total, plan
from sglang_laguna.convert.stages.shards import Shards
from sglang_laguna.convert.work import disk, guards
from sglang_laguna.convert.work.folder import Work
from sglang_laguna.errors import LagunaError
from sglang_laguna.models.spec import ModelSpec
from sglang_laguna.storage.files import user_path
from sglang_laguna.storage.hub import fetch_model


@dataclass(frozen=True)
class Request:
    source: str
    out: Path
    calibration: CalibrationOptions = field(default_factory=CalibrationOptions)
    plan: PlanOptions = field(default_factory=PlanOptions)
    accept_uncalibrated: bool = False
    accept_errors: bool = False
    stage: Stage | None = None
    layers: str | None = None
    work: Path | None = None
    keep_work: bool = False


def convert(request: Request, say: Callable[[str], object] = print) -> bool:
    """Do what is asked and not yet done. Returns whether the output is now finished."""
    return _Run(request, say).run()


class _Run:
    def __init__(self, request: Request, say: Callable[[str], object]) -> None:
        self.request, self.say = request, say
        self.stages = [request.stage] if request.stage else list(Stage)
        self.out = user_path(request.out)
        self.tail_dir = self.out / TAIL_FOLDER
        self.work = Work(user_path(request.work) if request.work else self.out / "work")

    def run(self) -> bool:
        if finished := guards.finished_id(self.out):
            return self._already_finished(finished)
        if Stage.ENCODE in self.stages and not self.request.plan.has_no_tail:
            trellis.require_encoder()
        if self._has_source():
            guards.refuse_overlap(user_path(self.request.source), self.out, self.work)
        guards.refuse_foreign(self.out, self.work)
        guards.check_calibration(self.work, self.calibration)
        guards.check_output(self.out, self.work, self.calibration, self.settings)
        disk.require_space(self._space_needed())
        guards.mark_unfinished(self.out, self.work, self.calibration, self.settings)
        if not self.work.calibration_path.exists():
            guards.record_calibration(self.work, self.source, self.calibration)
        if changes := guards.record_plan(self.work, self.settings):
            self.say(f"The plan has changed: {changes}.")
        if Stage.CALIBRATE in self.stages:
            calibrate(self.source, self.work, self.rows, self.layers, self.split_layers)
        if Stage.PLAN in self.stages:
            self._plan()
        if Stage.ENCODE in self.stages:
            self._encode()
        return Stage.PACK in self.stages and self._pack()

    @cached_property
    def source(self) -> Source:
        source = Source(fetch_model(self.request.source))
        guards.refuse_overlap(source.folder, self.out, self.work)
        source.require_every_expert()
        return source

    @cached_property
    def spec(self) -> ModelSpec:
        return self.work.spec() if self.request.stage == Stage.ENCODE else self.source.spec

    @cached_property
    def rows(self) -> list[torch.Tensor]:
        file = self.request.calibration.file
        wanted = self.request.calibration.tokens or DEFAULT_TOKENS
        documents = read_documents(user_path(file)) if file else default_documents(held_out=False)
        rows = token_rows(self.source, documents, wanted)
        if (count := sum(map(len, rows))) < wanted:
            self.say(f"The calibration text has only {count} tokens, not {wanted}; using them all.")
        return rows

    @cached_property
    def calibration(self) -> CalibrationSettings:
        """A later stage that is run alone takes the recorded settings, unless it is given any."""
        if Stage.CALIBRATE not in self.stages:
            recorded = self.work.calibration()
            given = self.request.calibration != CalibrationOptions()
            if self.request.stage == Stage.ENCODE and not (given and self._has_source()):
                return recorded
            if not given:
                return replace(recorded, source=self.source.identity())
        rows = self.rows
        text = hashlib.sha256(torch.cat(rows).numpy().tobytes()).hexdigest()[:16]
        return CalibrationSettings(self.source.identity(), text, sum(map(len, rows)), len(rows[0]))

    @cached_property
    def settings(self) -> PlanSettings:
        options, stage = self.request.plan, self.request.stage
        recorded = self.work.plan() if stage and self.work.plan_path.exists() else None
        given = options.resolve(self.spec, recorded)
        if stage in (Stage.ENCODE, Stage.PACK) and (
            changes := differences(asdict(self.work.plan()), asdict(given))
        ):
            raise LagunaError(
                f"{self.work.folder} was planned with other settings ({changes}); "
                "repeat those, or leave them all out"
            )
        return given

    @cached_property
    def chosen(self) -> list[int]:
        """The sparse layers that this run is about."""
        return parse_layers("--layers", self.request.layers or "all", self.spec)

    @cached_property
    def layers(self) -> list[int]:
        return [
            layer for layer in self.settings.converted_layers(self.spec) if layer in self.chosen
        ]

    @cached_property
    def split_layers(self) -> list[int]:
        return [layer for layer in self.settings.split_layers(self.spec) if layer in self.chosen]

    @cached_property
    def shards(self) -> Shards:
        return Shards(self.source, self.work, self.out, self.settings)

    def _has_source(self) -> bool:
        return Path(self.request.source).expanduser().is_dir()

    def _already_finished(self, identity: str) -> bool:
        if self.request.stage or identity != conversion_id(self.calibration, self.settings):
            made = "" if self.request.stage else ", made with other settings"
            raise LagunaError(
                f"{self.out} already holds a finished model{made}; choose a new folder"
            )
        # A run that was killed while cleaning up left scratch, unless that now serves another.
        planned = self.work.plan_path.exists()
        if planned and self.work.conversion_id() == identity:
            self._clean_up()
        return True

    def _plan(self) -> None:
        if missing := pending_layers(self.work, self.layers, ()):
            raise LagunaError(f"layer {missing[0]} is not calibrated; run --stage calibrate first")
        plan(self.source, self.work, self.settings, self.layers, self.request.accept_uncalibrated)
        if self.request.stage == Stage.PLAN:
            for layer in self.split_layers:
                export_tail(self.source, self.work, layer)

    def _encode(self) -> None:
        work, layers = self.work, self.split_layers
        for layer in layers:
            check_written(work, self.tail_dir, layer)
        pending = {layer: len(pending_experts(work, self.tail_dir, layer)) for layer in layers}
        if not any(pending.values()):
            return
        self.say("Loading exllamav3. The first time, it compiles for several minutes.")
        encoder = trellis.load_encoder()
        total = sum(len(work.layer(layer).split().tail) for layer in layers)
        with progress("encode", total, "expert", done=total - sum(pending.values())) as bar:
            for layer in filter(pending.get, layers):
                # In one go, a layer's copy of its weights exists only while it is encoded.
                if self.request.stage is None:
                    export_tail(self.source, work, layer)
                lenient = self.request.accept_errors
                if accepted := encode_layer(
                    encoder, work, self.tail_dir, layer, bar.update, lenient
                ):
                    self.say(f"Layer {layer} keeps experts over the limit: {', '.join(accepted)}.")
                if self.request.stage is None:
                    work.layer(layer).weights_path.unlink()

    def _pack(self) -> bool:
        if lacking := pack(self.shards, self.chosen):
            self.say(f"{self.out} is not finished yet: {lacking}.")
            return False
        self._clean_up()
        return True

    def _clean_up(self) -> None:
        if not self.request.keep_work:
            self.work.remove()

    def _space_needed(self) -> list[tuple[Path, int]]:
        spec, stages, scratch, output = self.spec, self.stages, 0, 0
        pending = pending_layers(self.work, self.layers, self.split_layers)
        if Stage.CALIBRATE in stages and pending:
            tokens = self.calibration.tokens
            scratch += disk.state_bytes(spec, tokens)
            scratch += len(set(pending) & set(self.split_layers)) * disk.input_bytes(spec, tokens)
        if Stage.PLAN in stages:
            stored = self.source.expert_bytes()
            copies = [
                stored[layer] * (1 - self._hot_count(layer) / spec.num_experts)
                for layer in self.split_layers
                if not self.work.layer(layer).weights_path.exists()
            ]
            scratch += int(sum(copies) if self.request.stage else max(copies, default=0))
        if Stage.ENCODE in stages:
            experts = sum(spec.num_experts - self._hot_count(layer) for layer in self.split_layers)
            experts -= sum(
                len(list(self.tail_dir.glob(f"*/layer-{layer:02d}/*.safetensors")))
                for layer in self.split_layers
            )
            output += int(
                experts * tail_expert_bytes(spec, self.settings.bits, slice_count(spec.width))
            )
        if Stage.PACK in stages:
            for number in pending_shards(self.shards, self.chosen):
                hot = self._hot_count(number) if number in self.layers else 0
                output += self.shards.nbytes(number, hot)
        return [(self.out, output), (self.work.folder, scratch)]

    def _hot_count(self, layer: int) -> float:
        """Exact once the layer is planned, and the average over layers before that."""
        if layer in self.settings.hot_layers:
            return self.spec.num_experts
        if Stage.PLAN not in self.stages:
            return len(self.work.layer(layer).split().hot)
        return self._mean_hot_count

    @cached_property
    def _mean_hot_count(self) -> float:
        return hot_total(self.source, self.settings) / len(self.settings.split_layers(self.spec))
