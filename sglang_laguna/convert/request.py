"""What the user asks for, and what that comes to for one model and one work folder."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path

import torch

from sglang_laguna.checkpoint.nvfp4_layouts import MODELOPT_FILE
from sglang_laguna.convert.data.text import Documents, default_documents, read_documents
from sglang_laguna.convert.data.tokens import token_rows, tokens_digest
from sglang_laguna.convert.options import DEFAULT_TOKENS, Stage
from sglang_laguna.convert.outputs.companions import LEGAL_FILES, WEIGHT_FILES
from sglang_laguna.convert.outputs.experts_only import ExpertsOnlyOutput
from sglang_laguna.convert.outputs.output import Output
from sglang_laguna.convert.outputs.published import PublishedOutput
from sglang_laguna.convert.settings import (
    CalibrationOptions,
    CalibrationSettings,
    PlanOptions,
    PlanSettings,
    differences,
    parse_layers,
)
from sglang_laguna.convert.sources.source import Description, Source
from sglang_laguna.convert.work import guards
from sglang_laguna.convert.work.folder import Work
from sglang_laguna.errors import LagunaError
from sglang_laguna.models.spec import ModelSpec
from sglang_laguna.storage.files import user_path
from sglang_laguna.storage.hub import Snapshot, fetch_model, local_folder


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
    dry_run: bool = False
    revision: str | None = None  # of a hub id


class Conversion:
    """Each part is worked out when it is first needed, so that nothing is fetched in vain."""

    def __init__(self, request: Request, say: Callable[[str], object]) -> None:
        self.request, self.say = request, say
        self.stages = [request.stage] if request.stage else list(Stage)
        self.out = user_path(request.out)
        self.work = Work(user_path(request.work) if request.work else self.out / "work")

    @property
    def needs_source(self) -> bool:
        return self.request.stage != Stage.ENCODE

    @property
    def source_is_local(self) -> bool:
        return os.path.isdir(user_path(self.request.source))

    @cached_property
    def snapshot(self) -> Snapshot | None:
        if local_folder(name := self.request.source):
            return None
        return Snapshot.open(name, self.request.revision, None, ["config.json", MODELOPT_FILE])

    @cached_property
    def description(self) -> Description:
        return Description(
            self.snapshot.folder if self.snapshot else user_path(self.request.source)
        )

    @cached_property
    def source(self) -> Source:
        source = Source(
            fetch_model(self.request.source, self.snapshot.commit if self.snapshot else None)
        )
        if self.snapshot:
            self.snapshot.fetch(LEGAL_FILES, unwanted=WEIGHT_FILES)
        guards.refuse_overlap(source.folder, self.out, self.work)
        source.require_every_expert()
        return source

    @cached_property
    def spec(self) -> ModelSpec:
        return self.description.spec if self.needs_source else self.work.spec()

    @property
    def wanted_tokens(self) -> int:
        return self.request.calibration.tokens or DEFAULT_TOKENS

    @cached_property
    def documents(self) -> Documents:
        if file := self.request.calibration.file:
            return read_documents(user_path(file), self.say)
        return default_documents(held_out=False)

    @cached_property
    def rows(self) -> list[torch.Tensor]:
        rows = token_rows(self.source, self.documents, wanted := self.wanted_tokens)
        del self.documents
        if (count := sum(map(len, rows))) < wanted:
            self.say(f"The calibration text has only {count} tokens, not {wanted}; using them all.")
        return rows

    @cached_property
    def calibration(self) -> CalibrationSettings:
        """A later stage that is run alone takes the recorded settings, unless it is given any."""
        if Stage.CALIBRATE not in self.stages:
            recorded = self.work.calibration()
            given = self.request.calibration != CalibrationOptions()
            if not (self.needs_source or (given and self.source_is_local)):
                return recorded
            if not given:
                return replace(recorded, source=self.source.identity())
        tokens = torch.cat(self.rows)
        text, identity = tokens_digest(tokens), self.source.identity()
        return CalibrationSettings(identity, text, len(tokens), len(self.rows[0]))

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
    def output(self) -> Output:
        layout = ExpertsOnlyOutput if self.settings.bpw else PublishedOutput
        return layout(self.out, self.work, self.spec, self.settings)

    @cached_property
    def chosen(self) -> list[int]:
        """The sparse layers that this run is about."""
        return parse_layers("--layers", self.request.layers or "all", self.spec)

    @cached_property
    def layers(self) -> list[int]:
        return [n for n in self.settings.converted_layers(self.spec) if n in self.chosen]

    @cached_property
    def split_layers(self) -> list[int]:
        return [n for n in self.settings.split_layers(self.spec) if n in self.chosen]

    @cached_property
    def calibrated_layers(self) -> list[int]:
        """To plan for `--bpw`, a run needs every layer, whichever it goes on to encode."""
        if self.settings.bpw and self.request.stage is None:
            return self.settings.converted_layers(self.spec)
        return self.layers

    @cached_property
    def layers_with_inputs(self) -> list[int]:
        if self.settings.bpw or self.settings.compensate:
            return self.calibrated_layers
        return self.split_layers
