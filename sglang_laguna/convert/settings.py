"""What the user asks for, and the records that tie a conversion's files to it."""

from __future__ import annotations

import hashlib
import json
import math
import re
from collections.abc import Sequence
from dataclasses import MISSING, asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from sglang_laguna.checkpoint.layouts.published.tier_map import BIT_WIDTHS
from sglang_laguna.convert.options import (
    COPIED,
    DEFAULT_BPW,
    DEFAULT_MIN_ROUTED_TOKENS,
    LEAST_BPW,
    MOST_BPW,
    CodebookName,
    Engine,
    default_linear_bits,
)
from sglang_laguna.convert.quantizers.distortion import encoding_at
from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.codebooks import CODEBOOKS, MUL1
from sglang_laguna.formats.encodings import Trellis
from sglang_laguna.models.spec import ModelSpec

_TIERS = ("TR2", "TR3")
_RATE = r"\s*[1-8](\.[05]0*)?\s*"
_DIGESTS = {"source": "the source model", "text": "the --calibration text"}


@dataclass(frozen=True)
class CalibrationOptions:
    """As given on the command line; `None` is an option that was left out."""

    file: Path | None = None
    tokens: int | None = None
    chats: bool | None = None

    def __post_init__(self) -> None:
        if self.tokens is not None and self.tokens < 1:
            raise LagunaError(f"--tokens must be at least 1, not {self.tokens}")


@dataclass(frozen=True)
class PlanOptions:
    """As given on the command line; `None` is an option that was left out."""

    tier: str | None = None
    expert_gib: float | None = None
    bits: int | None = None
    hot_layers: str | None = None
    keep_layers: str | None = None
    min_routed_tokens: int | None = None
    bpw: float | None = None
    rates: str | None = None
    compensate: bool | None = None
    linear_bits: int | None = None
    codebook: str | None = None
    hedge: bool | None = None
    half_rates: bool | None = None
    engine: str | None = None

    def __post_init__(self) -> None:
        if self.tier is not None and self.tier.upper() not in _TIERS:
            raise LagunaError(f"--tier must be TR2 or TR3, not {self.tier!r}")
        if self.tier is not None and self.expert_gib is not None:
            raise LagunaError("--tier and --expert-gib both set the hot counts; give only one")
        if self.bpw is not None and (self.tier is not None or self.expert_gib is not None):
            raise LagunaError("--bpw, --tier and --expert-gib each set the size; give only one")
        if self.bpw is not None and not LEAST_BPW <= self.bpw <= MOST_BPW:
            raise LagunaError(f"--bpw must be from {LEAST_BPW:g} to {MOST_BPW:g}, not {self.bpw:g}")
        if self.linear_bits not in (None, *range(1, 9), COPIED):
            raise LagunaError(
                f"--linear-bits must be from 1 to 8, or {COPIED} to copy the linear layers, "
                f"not {self.linear_bits}"
            )
        if self.rates is not None and not re.fullmatch(rf"{_RATE}(,{_RATE})*", self.rates):
            raise LagunaError(
                f"--rates takes bits from 1 to 8, as in 2,3,4 or 2.5,3, not {self.rates!r}"
            )
        if self.codebook not in (None, *CodebookName):
            raise LagunaError(f"--codebook must be mul1 or pair, not {self.codebook!r}")
        if self.engine not in (None, *Engine):
            raise LagunaError(f"--for must be {Engine.EXLLAMAV3}, not {self.engine!r}")
        if self.expert_gib is not None and not 0 < self.expert_gib < math.inf:
            raise LagunaError(f"--expert-gib must be a positive number, not {self.expert_gib}")
        if self.bits not in (None, *BIT_WIDTHS):
            raise LagunaError(f"--bits must be 2, 3 or 4, not {self.bits}")
        if self.min_routed_tokens is not None and self.min_routed_tokens < 1:
            raise LagunaError("--min-routed-tokens must be at least 1")

    def resolve(self, spec: ModelSpec, recorded: PlanSettings | None = None) -> PlanSettings:
        """Options that were left out take their recorded values, or else their defaults."""
        usual = recorded or PlanSettings(None, None, 0, [], [], DEFAULT_MIN_ROUTED_TOKENS)
        kept, hot = usual.keep_layers, usual.hot_layers
        if self.keep_layers is not None:
            kept = parse_layers("--keep-layers", self.keep_layers, spec)
        if self.hot_layers is not None:
            hot = parse_layers("--hot-layers", self.hot_layers, spec)
        if len(kept) == len(spec.sparse_layers):
            raise LagunaError("--keep-layers leaves no layer to convert")
        if self.hot_layers is not None and _is_all(self.hot_layers):
            hot = [layer for layer in hot if layer not in kept]
        if both := sorted(set(hot) & set(kept)):
            raise LagunaError(f"layer {both[0]} is in both --hot-layers and --keep-layers")
        minimum = self.min_routed_tokens or usual.min_routed_tokens
        settings = replace(usual, hot_layers=hot, keep_layers=kept, min_routed_tokens=minimum)
        # With nothing left to size, the result is an ordinary NVFP4 checkpoint.
        sized = self._with_size(settings, is_all_hot=not settings.split_layers(spec))
        return self._with_engine(self._with_switches(sized, recorded))

    def _with_size(self, usual: PlanSettings, is_all_hot: bool) -> PlanSettings:
        # One of the three ways to give a size puts the recorded one aside.
        given = self.tier, self.expert_gib, self.bpw
        tier, gib, bpw = given if any(given) else (usual.tier, usual.expert_gib, usual.bpw)
        if not (tier or gib or bpw):
            tier, bpw = ("TR3", None) if is_all_hot else (None, DEFAULT_BPW)
        if self.bits is not None and not gib:
            raise LagunaError("--bits goes with --expert-gib; a tier has its own bit width")
        for option, value in {
            "--rates": self.rates,
            "--linear-bits": self.linear_bits,
            "--hedge": self.hedge,
            "--half-rates": self.half_rates,
        }.items():
            if value is not None and not bpw:
                raise LagunaError(f"{option} goes with --bpw")
        if self.codebook is not None and not bpw:
            raise LagunaError("--codebook goes with --bpw; the published layout has its own")
        unsized = replace(
            usual,
            tier=None,
            expert_gib=None,
            bits=0,
            bpw=None,
            rates=[],
            linear_bits=COPIED,
            codebook=MUL1.name,
        )
        if tier:
            return replace(unsized, tier=tier.upper(), bits=int(tier[-1]))
        if gib:
            bits = self.bits or (usual.bits if usual.expert_gib else 3)
            return replace(unsized, expert_gib=gib, bits=bits)
        assert bpw
        rates = _parse_rates(self.rates) if self.rates else usual.rates
        codebook = str(self.codebook or usual.codebook)
        if lacking := [it for it in rates if it not in MUL1.rates]:
            raise LagunaError(
                f"--rates has {lacking[0]:g}, but the only half rates are 1.5, 2.5 and 3.5"
            )
        bits = self.linear_bits or (usual.linear_bits if usual.bpw else default_linear_bits(bpw))
        return replace(unsized, bpw=float(bpw), rates=rates, linear_bits=bits, codebook=codebook)

    def _with_switches(self, settings: PlanSettings, recorded: PlanSettings | None) -> PlanSettings:
        switches: dict[str, Any] = dict.fromkeys(("hedge", "half_rates"), bool(settings.bpw))
        switches["compensate"] = True
        if recorded and bool(recorded.bpw) == bool(settings.bpw):
            switches = {name: getattr(recorded, name) for name in switches}
        given = {name: it for name in switches if (it := getattr(self, name)) is not None}
        return replace(settings, **(switches | given))

    def _with_engine(self, settings: PlanSettings) -> PlanSettings:
        if not (engine := self.engine or settings.engine):
            return settings
        for option, is_set in {
            "--hot-layers": settings.hot_layers,
            "--keep-layers": settings.keep_layers,
            "--tier": settings.tier,
            "--expert-gib": settings.expert_gib,
            f"--codebook {settings.codebook}": settings.codebook != MUL1.name,
        }.items():
            if is_set:
                raise LagunaError(
                    f"{option} contradicts --for {engine}, whose experts are all EXL3 trellises "
                    "in ordinary shards; leave one of them out"
                )
        return replace(settings, engine=str(engine))


@dataclass(frozen=True)
class CalibrationSettings:
    source: str  # a digest of the checkpoint
    text: str  # a digest of the tokens
    tokens: int
    row_length: int


@dataclass(frozen=True)
class PlanSettings:
    tier: str | None
    expert_gib: float | None
    bits: int  # of the tail; 0 under `bpw`
    hot_layers: list[int]
    keep_layers: list[int]
    min_routed_tokens: int
    # A new field needs a default that means what earlier releases did: see `record_of`.
    bpw: float | None = None
    rates: list[float] = field(default_factory=list)  # that `bpw` may use; if empty, those near it
    compensate: bool = False
    linear_bits: int = COPIED
    codebook: str = MUL1.name
    hedge: bool = False
    half_rates: bool = False
    engine: str | None = None  # that must load the result too

    def options(self) -> PlanOptions:
        """Those that resolve to these settings."""

        def listed(numbers: Sequence[float]) -> str | None:
            return ",".join(map(str, numbers)) or None

        usual_linear_bits = default_linear_bits(self.bpw) if self.bpw else COPIED
        return PlanOptions(
            self.tier,
            self.expert_gib,
            self.bits if self.expert_gib else None,
            listed(self.hot_layers),
            listed(self.keep_layers),
            None if self.min_routed_tokens == DEFAULT_MIN_ROUTED_TOKENS else self.min_routed_tokens,
            self.bpw,
            listed(self.rates),
            None if self.compensate else False,
            None if self.linear_bits == usual_linear_bits else self.linear_bits,
            codebook=None if self.codebook == MUL1.name else self.codebook,
            hedge=None if self.hedge == bool(self.bpw) else self.hedge,
            half_rates=None if self.half_rates == bool(self.bpw) else self.half_rates,
            engine=self.engine,
        )

    def encoding(self, bits: float) -> Trellis:
        """Of a matrix at this rate, under `bpw`."""
        return encoding_at(bits, CODEBOOKS[self.codebook])

    @property
    def map_tier(self) -> str:
        return "custom" if self.hot_layers or self.keep_layers else self.tier or "custom"

    def converted_layers(self, spec: ModelSpec) -> list[int]:
        return [layer for layer in spec.sparse_layers if layer not in self.keep_layers]

    def split_layers(self, spec: ModelSpec) -> list[int]:
        """The layers whose experts the plan divides between the tiers."""
        return [layer for layer in self.converted_layers(spec) if layer not in self.hot_layers]


def calibration_id(calibration: CalibrationSettings) -> str:
    return _digest(calibration)


def conversion_id(calibration: CalibrationSettings, plan: PlanSettings) -> str:
    return _digest(calibration, plan)


def record_of(settings: Any) -> dict[str, Any]:
    """A dataclass without the fields that are at their defaults.

    So a new field changes no id, and the scratch folders of earlier releases still resume.
    """
    defaults = {
        it.name: it.default if it.default_factory is MISSING else it.default_factory()
        for it in fields(settings)
    }
    return {name: value for name, value in asdict(settings).items() if value != defaults[name]}


def differences(old: Any, new: Any) -> str:
    """Between two sets of settings, by the options behind them."""
    before, after = asdict(old), asdict(new)

    def change(name: str) -> str:
        if name in _DIGESTS:
            return f"{_DIGESTS[name]} differs"
        return f"--{option_name(name)} was {_shown(before[name])}, is now {_shown(after[name])}"

    changed = (name for name in before if before[name] != after[name] and name != "row_length")
    return "; ".join(map(change, changed))


def option_name(field_name: str) -> str:
    return "for" if field_name == "engine" else field_name.replace("_", "-")


def parse_layers(option: str, text: str, spec: ModelSpec) -> list[int]:
    """The sparse layers in `1,4-7`, `all` or `none`. A range may span dense layers."""
    if text.strip().lower() == "none":
        return []
    if _is_all(text):
        return list(spec.sparse_layers)
    chosen: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,6})\s*(?:-\s*([0-9]{1,6})\s*)?", part)
        if not match:
            raise LagunaError(f"{option} takes layers as in 1,4-7 or `all`, not {text!r}")
        first, last = int(match[1]), int(match[2] or match[1])
        found = [layer for layer in spec.sparse_layers if first <= layer <= last]
        if not found or last >= spec.num_layers:
            raise LagunaError(
                f"{option} {part.strip()} does not fit this model, whose routed experts are in "
                f"layers {spec.sparse_layers[0]}-{spec.sparse_layers[-1]}"
            )
        chosen.update(found)
    return sorted(chosen)


def _parse_rates(text: str) -> list[float]:
    """Whole ones are integers, since ids are made of the numbers as they are written."""
    return sorted(
        {int(rate) if rate.is_integer() else rate for rate in map(float, text.split(","))}
    )


def _digest(*settings: Any) -> str:
    record = json.dumps(list(map(record_of, settings)), sort_keys=True)
    return hashlib.sha256(record.encode()).hexdigest()[:16]


def _shown(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return (",".join(map(str, value)) if isinstance(value, list) else str(value or "")) or "not set"


def _is_all(text: str) -> bool:
    return text.strip().lower() == "all"
