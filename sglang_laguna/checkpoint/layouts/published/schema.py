"""The fields of a tier map's JSON. Unknown ones are ignored."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    StrictStr,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from sglang_laguna.models.spec import MAX_EXPERTS
from sglang_laguna.storage.fields import Integer, Number, Truth, Word


def _none_if_invalid(value: object, validate: ValidatorFunctionWrapHandler) -> Any:
    try:
        return validate(value)
    except ValidationError:
        return None


# Serving does not use such a field, and other tools' maps may give its name another meaning.
_OPTIONAL = WrapValidator(_none_if_invalid)
_BOUNDED = Field(max_length=MAX_EXPERTS, fail_fast=True)
_Ids = Annotated[list[Integer], _BOUNDED]
_Record = Annotated[Annotated[list[Number], _BOUNDED] | None, _OPTIONAL]


class Version(BaseModel):
    """Read first, since a later version's other fields may differ."""

    format_version: Annotated[Integer, Field(ge=1)] = 1


class Gate(BaseModel, extra="allow"):
    passed: Truth = False


class LayerEntry(BaseModel):
    hot_experts: _Ids
    tail_experts: _Ids
    hot_encoding: Word = None
    tail_encoding: Word = None
    saliency: _Record = None
    routed_tokens: _Record = None


class CustomBudget(BaseModel):
    budget_passed: Truth = True


class TierBudget(BaseModel):
    budget_passed: Truth
    hot_encoding: Word
    tail_encoding: Word
    hot_weight_bits: Number
    tail_weight_bits: Number
    hot_experts_per_sparse_layer: Integer
    tail_experts_per_sparse_layer: Integer
    nominal_average_weight_bits: Number
    target_average_weight_bits: Number


class Document(BaseModel):
    tier: Any = None
    coverage_gate: Gate
    bit_budget: dict[str, Any] | None = None  # its fields depend on the tier
    layers: dict[str, LayerEntry]
    kept_layers: Annotated[_Ids, BeforeValidator(lambda value: value or [])] = []
    calibration: Annotated[dict[str, Any] | None, _OPTIONAL] = None
    base_fingerprint: StrictStr | None = None
    conversion_id: StrictStr | None = None
