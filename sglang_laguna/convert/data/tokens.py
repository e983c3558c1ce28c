"""From documents to the rows of tokens that a model is run on."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from sglang_laguna.convert.data.records import Chat, Document
from sglang_laguna.convert.data.text import Documents, drawn, total_characters
from sglang_laguna.convert.options import DEFAULT_TOKENS
from sglang_laguna.convert.sources.model import context_length, vocabulary_size
from sglang_laguna.convert.sources.source import Source
from sglang_laguna.errors import LagunaError

_ROW_LENGTH = 2048
_CHARACTERS_A_TOKEN = 5
_CUT_MARGIN = 256  # tokens; cutting a text may change its last few
_SHORTEST_PREFIX = 64
_MOST_TOKENS = 1 << 24  # terabytes of scratch, even for a small model
_MOST_TOKENS_A_CHARACTER = 4  # a token has at least one byte


def check_token_count(documents: Documents, count: int) -> None:
    """A short text is used whole, but a count that it is far from reaching is a mistake."""
    if count > _MOST_TOKENS:
        raise LagunaError(f"--tokens is {count:,}, but must be at most {_MOST_TOKENS:,}")
    characters = total_characters(documents)
    if count > max(DEFAULT_TOKENS, _MOST_TOKENS_A_CHARACTER * (characters + len(documents))):
        raise LagunaError(
            f"--tokens is {count:,}, but the text has only {characters:,} characters; "
            "ask for fewer, or give more text"
        )


def token_rows(source: Source, documents: Documents, count: int) -> list[torch.Tensor]:
    """Up to `count` tokens from documents drawn in a fixed random order, cut into rows."""
    check_token_count(documents, count)
    tokenizer = load_tokenizer(source.folder)
    separator = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    tokens: list[int] = []
    for document in drawn(documents, 2 * _CHARACTERS_A_TOKEN * count):
        tokens += _tokenize(tokenizer, document, count - len(tokens)) + separator
        if len(tokens) >= count:
            break
    if max(tokens, default=0) >= vocabulary_size(source):
        raise LagunaError(f"the tokenizer of {source.folder} has more tokens than its model")
    length = min(_ROW_LENGTH, context_length(source) or _ROW_LENGTH)
    return list(torch.tensor(tokens[:count], dtype=torch.int64).split(length))


def tokens_digest(tokens: torch.Tensor) -> str:
    return hashlib.sha256(tokens.numpy().tobytes()).hexdigest()[:16]


def prefix_digests(rows: list[torch.Tensor]) -> list[str]:
    """Of the first 64, 128, 256, ... tokens: any two draws from one text share the shorter list."""
    tokens = torch.cat(rows)
    doublings = (len(tokens) // _SHORTEST_PREFIX).bit_length()
    return [tokens_digest(tokens[: _SHORTEST_PREFIX << n]) for n in range(doublings)]


def is_calibration_text(calibration: dict[str, Any], rows: list[torch.Tensor]) -> bool:
    """Whether `rows` come from the text behind a checkpoint's calibration record."""
    if calibration.get("text") == tokens_digest(torch.cat(rows)):
        return True
    recorded = calibration.get("prefixes")
    pairs = list(
        zip(recorded if isinstance(recorded, list) else [], prefix_digests(rows), strict=False)
    )
    return bool(pairs) and all(theirs == ours for theirs, ours in pairs)


def load_tokenizer(folder: Path) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # transformers and tokenizers raise many unrelated types
        cause = str(error).strip().partition("\n")[0]
        raise LagunaError(f"cannot load the tokenizer of {folder}: {cause}") from error
    # Without its files, transformers builds a tokenizer that knows only the special tokens.
    if not tokenizer("text", add_special_tokens=False)["input_ids"]:
        raise LagunaError(f"cannot load the tokenizer of {folder}: it has no vocabulary")
    return tokenizer


def _tokenize(tokenizer: Any, document: Document, wanted: int) -> list[int]:
    """At least `wanted` of the document's tokens, without the time and memory that all may take."""
    is_chat = isinstance(document, Chat)
    text = _render(tokenizer, document) if isinstance(document, Chat) else document
    length = (wanted + _CUT_MARGIN) * _CHARACTERS_A_TOKEN
    while True:
        found = tokenizer(text[:length], add_special_tokens=not is_chat, verbose=False)["input_ids"]
        if length >= len(text) or len(found) >= wanted + _CUT_MARGIN:
            return found
        length *= 2


def _render(tokenizer: Any, chat: Chat) -> str:
    if not tokenizer.chat_template:
        raise LagunaError(f"{chat.origin}: the model has no chat template; use 'text' records")
    messages = chat.messages
    if "developer" not in str(tokenizer.chat_template):
        messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
    try:
        return tokenizer.apply_chat_template(messages, chat.tools, tokenize=False)
    except Exception as error:  # a template may raise anything
        raise LagunaError(f"{chat.origin}: the chat template failed: {error}") from error
