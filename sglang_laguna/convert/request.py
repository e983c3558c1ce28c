"""What the user asks for, and what that comes to for one model and one work folder."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path

import torch

from sglang_laguna.checkpoint.nvfp4_layouts import MODELOPT_FILE
from sglang_laguna.convert.data.defaults import corpus_documents, mixed_draw
from sglang_laguna.convert.data.text import Documents, read_documents
from sglang_laguna.convert.data.tokens import (
    Draw,
    Tokenizer,
    check_token_count,
    plain_draw,
    tokens_digest,
)
from sglang_laguna.convert.linears import Linear, find_linears, nearest_sparse_layer
from sglang_laguna.convert.options import DEFAULT_TOKENS, Stage, Text
from sglang_laguna.convert.outputs.companions import LEGAL_FILES, WEIGHT_FILES
from sglang_laguna.convert.recipes.exllamav3 import Exllamav3Recipe
from sglang_laguna.convert.recipes.rates import RatesRecipe
from sglang_laguna.convert.recipes.recipe import Recipe
from sglang_laguna.convert.recipes.tiers import TiersRecipe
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
from sglang_laguna.convert.work.begun import WORK_FOLDER, read_begun
from sglang_laguna.convert.work.folder import Work
from sglang_laguna.convert.work.provenance import read_provenance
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
    """Each part is worked out when it is first needed, so that nothing is fetched in vain.

    An option that is left out has the value that the output was begun with.
    """

    def __init__(self, request: Request, say: Callable[[str], object]) -> None:
        self.request, self.say = request, say
        self.stages = [request.stage] if request.stage else list(Stage)
        self.out = user_path(request.out)
        self.drawn_from: Text | None = None
        self.begun = begun = read_begun(self.out)
        work = request.work or (begun and begun.work)
        self.work = Work(user_path(work) if work else self.out / WORK_FOLDER)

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
        provenance = read_provenance(self.work)
        begun_at = provenance.revision if provenance.name.lower() == name.lower() else None
        finished_at = self.begun.revision if self.begun else None
        revision = self.request.revision or begun_at or finished_at
        return Snapshot.open(name, revision, None, ["config.json", MODELOPT_FILE])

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
    def text_file(self) -> Path | None:
        file = self.request.calibration.file or (self.begun and self.begun.text_file)
        return user_path(file) if file else None

    @property
    def wanted_tokens(self) -> int:
        recorded = self._recorded_calibration
        asked = self.request.calibration.tokens or (self.begun and self.begun.wanted_tokens)
        return asked or (recorded.tokens if recorded else DEFAULT_TOKENS)

    @property
    def draws_text(self) -> bool:
        """Whether the tokens must be drawn, to learn if they are the recorded ones."""
        given, recorded = self.request.calibration, self._recorded_calibration
        if not (self.needs_source or self.source_is_local):
            return False
        if recorded is None:
            return Stage.CALIBRATE in self.stages
        asked = self.begun and self.begun.wanted_tokens
        names_text = given.file is not None or given.chats is not None
        return names_text or given.tokens not in (None, recorded.tokens, asked)

    @cached_property
    def documents(self) -> Documents:
        if self.text_file:
            return read_documents(self.text_file, self.say)
        return corpus_documents(held_out=False)

    @cached_property
    def draw(self) -> Draw:
        wanted, chats = self.wanted_tokens, self.request.calibration.chats
        check_token_count(self.documents, wanted)
        tokenizer, recorded = Tokenizer(self.source), self._recorded_calibration
        plain = cache(lambda: plain_draw(tokenizer, self.documents, wanted))
        if chats is None:  # what was begun on the corpus alone goes on with it
            chats = not (recorded and recorded.text == tokens_digest(torch.cat(plain().rows())))
        if chats and not self.text_file:
            draw, self.drawn_from = mixed_draw(tokenizer, list(self.documents), wanted), Text.MIXED
        else:
            draw, self.drawn_from = plain(), Text.FILE if self.text_file else Text.CORPUS
        del self.documents
        if (count := len(draw.tokens)) < wanted:
            self.say(f"The calibration text has only {count} tokens, not {wanted}; using them all.")
        return draw

    def rows(self) -> list[torch.Tensor]:
        """The calibration's tokens."""
        if self.work.tokens_path.exists():
            return self.work.tokens()
        if tokens_digest(torch.cat(rows := self.draw.rows())) != self.calibration.text:
            raise LagunaError(
                f"this conversion was begun with other text than "
                f"{self.text_file or 'the default'}; name that text with --calibration"
            )
        return rows

    @cached_property
    def _recorded_calibration(self) -> CalibrationSettings | None:
        if self.begun:
            return self.begun.calibration
        return self.work.calibration() if self.work.calibration_path.exists() else None

    @cached_property
    def calibration(self) -> CalibrationSettings:
        if Stage.CALIBRATE not in self.stages:
            self.work.calibration()  # which says what must be run first
        if self.draws_text:
            rows, identity = self.draw.rows(), self.source.identity()
            tokens = torch.cat(rows)
            return CalibrationSettings(identity, tokens_digest(tokens), len(tokens), len(rows[0]))
        recorded = self._recorded_calibration or self.work.calibration()
        return replace(recorded, source=self.source.identity()) if self.needs_source else recorded

    @cached_property
    def settings(self) -> PlanSettings:
        follows_a_plan = self.request.stage in (Stage.ENCODE, Stage.PACK)
        # The plan in a scratch folder that lies elsewhere may be another output's.
        is_inside = self.work.folder.parent.resolve() == self.out.resolve()
        recorded = self.begun.plan if self.begun else None
        if recorded is None and (follows_a_plan or (is_inside and self.work.plan_path.exists())):
            recorded = self.work.plan()
        given = self.request.plan.resolve(self.spec, recorded)
        if follows_a_plan and (changes := differences(self.work.plan(), given)):
            raise LagunaError(
                f"{self.work.folder} was planned with other settings ({changes}); "
                "repeat those, or run --stage plan again"
            )
        return given

    @cached_property
    def recipe(self) -> Recipe:
        by_rates = Exllamav3Recipe if self.settings.engine else RatesRecipe
        kind = by_rates if self.settings.bpw else TiersRecipe
        chosen = parse_layers("--layers", self.request.layers or "all", self.spec)
        return kind(self.out, self.work, self.spec, self.settings, chosen, bool(self.request.stage))

    @cached_property
    def linears(self) -> list[Linear]:
        """Those of the whole model that are encoded."""
        files, settings = self.recipe.output.linear_files, self.settings
        has_our_plan = self.work.plan_path.exists() and self.work.plan() == settings
        if not self.needs_source or (has_our_plan and files.is_planned):
            return files.planned()
        source = self.source
        found = find_linears(source.config, source.spec, source.base, settings.linear_bits)
        return [
            replace(linear, codebook=settings.codebook)
            for linear in found
            if self.recipe.encodes(linear, source)
        ]

    @cached_property
    def chosen_linears(self) -> list[Linear]:
        chosen = self.recipe.chosen
        return [it for it in self.linears if nearest_sparse_layer(self.spec, it.layer) in chosen]
