"""Keeping accounts for a draft from another checkpoint, by the rules of SGLang's draft classes."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from sglang.srt.runtime_context import get_exec, get_parallel

from sglang_laguna.backend.misfilled import Filling
from sglang_laguna.backend.tracing import release_kept
from sglang_laguna.backend.unloaded import Marks, naming_the_tensor
from sglang_laguna.backend.unread import NamedTensor, Reading, Section
from sglang_laguna.errors import LagunaError
from sglang_laguna.models import needless
from sglang_laguna.models.inventory import listed
from sglang_laguna.models.spec import ModelSpec, model_spec
from sglang_laguna.storage.files import errors_at

# SGLang gives a whole checkpoint to these classes, which take its MTP layers.
_MTP_CLASS = re.compile(r"(NextN|MTP|ForCausalLMDSpark)$")
_MTP_COUNTS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")
# Only training reads these: EAGLE3's mask of its vocabulary, and the target's norm and head.
_FOR_TRAINING = re.compile(r"(^|\.)(t2d$|verifier_)")
# EAGLE has no norm before its first layer. EAGLE3 builds one for each later layer, in vain.
_EAGLES_FIRST_NORM = re.compile(r"^layers\.0\.input_layernorm\.weight$")
_EAGLE3S_LATER_NORMS = re.compile(r"\.layers\.[1-9]\d*\.input_layernorm\.weight$")
_EAGLES_BIAS = "model.fc.bias"
# DSpark builds it only to verify drafts of varying length.
_CONFIDENCE = "confidence_head"
# These may hand stored experts to a kernel that cannot be traced. Their marks still count.
_QUANTIZED_AT_LOAD = ("nvfp4_online", "modelopt_fp4")
_LAYER = re.compile(r"(?:^|\.)(?:layers|mtp)\.([0-9]{1,9})\.")
_EXPERT = re.compile(r"(?<=\.experts\.)[0-9]+(?=\.)")


@contextmanager
def requiring_draft_weights(
    model: torch.nn.Module, weights: Iterable[NamedTensor], runner: Any
) -> Iterator[Reading]:
    """Gives the weights for the draft's loader. It must fill each parameter, and use each one."""
    rules, draft = DraftRules(model, runner), runner.model_config.model_path
    if rules.has_optional_bias:
        model.get_parameter(_EAGLES_BIAS).data.zero_()
    # A draft's class may build slots for replicas, and never route to them.
    marks = Marks(model, rules.must_be_filled, not get_exec().moe.ep_num_redundant_experts)
    reading, filling = Reading(weights, rules), Filling(model)
    with naming_the_tensor(reading, draft):
        yield reading
    release_kept(model)
    if unfilled := [*marks.left(), *_missing_token_map(model)]:
        raise LagunaError(
            f"the draft {draft} lacks a tensor of {listed(unfilled)}, or holds NaN in it: "
            "download it again, and check that --speculative-algorithm suits it."
        )
    with errors_at(draft):
        reading.check()
        filling.check(reading)


def _missing_token_map(model: Any) -> list[str]:
    """Without `d2t`, SGLang takes the places in EAGLE3's smaller vocabulary for token ids."""
    if getattr(model, "hot_token_id", ()) is not None:
        return []
    size = getattr(model.config, "draft_vocab_size", None)
    return ["d2t"] if size and size < model.config.vocab_size else []


class DraftRules:
    def __init__(self, model: torch.nn.Module, runner: Any) -> None:
        self._model, self._runner = model, runner
        self._config = runner.model_config.hf_text_config
        self._class_name = type(model).__name__
        self.is_mtp = _MTP_CLASS.search(self._class_name) is not None
        self._spec: ModelSpec | None = None
        with suppress(LagunaError):  # few drafts belong to a family that we serve
            self._spec = model_spec(runner.model_config.hf_config.to_dict())

    @property
    def has_optional_bias(self) -> bool:
        """SGLang builds it even for an EAGLE that was trained without, and fills it at random."""
        is_built = _EAGLES_BIAS in dict(self._model.named_parameters())
        return is_built and not getattr(self._config, "bias", False)

    def must_be_filled(self, parameter: str) -> bool:
        if needless.is_preset(self._spec, parameter):
            return False
        if needless.is_in_tower(parameter):
            return bool(self._runner.model_config.is_multimodal) and not self.is_mtp
        if needless.is_borrowed(parameter):
            return self._has_own(parameter)
        if parameter == _EAGLES_BIAS:
            return not self.has_optional_bias
        return not ("Eagle3" in self._class_name and _EAGLE3S_LATER_NORMS.search(parameter))

    def may_be_unread(self, name: str) -> bool:
        # A head or an embedding that the draft needs would show as unfilled.
        if needless.is_borrowed(name) or needless.may_be_unread(self._spec, name):
            return True
        if self._class_name.endswith("Eagle") and _EAGLES_FIRST_NORM.search(name):
            return True
        if self._runner.model_config.quantization in _QUANTIZED_AT_LOAD and _EXPERT.search(name):
            return True
        section = self.section(name)
        is_others = section == Section(False, None) if self.is_mtp else section.is_mtp
        return is_others or _FOR_TRAINING.search(name) is not None

    def kin(self, name: str) -> Hashable:
        return _EXPERT.sub("", name) if get_parallel().moe_ep_size > 1 else name

    def section(self, name: str) -> Section:
        layer = int(match[1]) if (match := _LAYER.search(name)) else None
        first = getattr(self._config, "num_hidden_layers", 0)
        count = max(getattr(self._config, key, None) or 0 for key in _MTP_COUNTS)
        is_named = any(word.startswith("mtp") for word in name.split("."))
        return Section(is_named or layer in range(first, first + count), layer)

    def optional_module(self, name: str) -> str | None:
        if _CONFIDENCE in name:
            return _CONFIDENCE
        return needless.optional_module(self._spec, name)

    def _has_own(self, parameter: str) -> bool:
        """Whether the draft keeps this head or embedding, and does not take its target's."""
        algorithm = self._runner.spec_algorithm
        if algorithm.is_standalone():
            return True
        if not algorithm.is_eagle3():
            return getattr(self._model, "is_nemotron_35_draft", False)
        if getattr(self._model, "load_lm_head_from_target", False):
            return False
        width = self._config.hidden_size
        is_narrower = (getattr(self._config, "target_hidden_size", None) or width) != width
        return needless.is_head(parameter) or is_narrower
