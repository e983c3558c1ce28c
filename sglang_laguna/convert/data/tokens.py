"""From documents to the rows of tokens that a model is run on."""

from __future__ import annotations

import hashlib
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
from tokenizers import Regex, pre_tokenizers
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
# Some templates name the day, and a rerun on another must draw the same tokens.
_TODAY = datetime(2025, 6, 15, 12)
# Only Kimi's own code says how it cuts text into words. transformers would cut as GPT-4 does.
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&\P{Han}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&\P{Han}]"
_WORD = r"[^\r\n\p{L}\p{N}]?%s(?i:'(?:[stmd]|re|ve|ll))?"
_KIMI_PIECES = (
    r"\p{Han}+",
    _WORD % f"{_UPPER}*{_LOWER}+",
    _WORD % f"{_UPPER}+{_LOWER}*",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+|\s+(?!\S)|\s+",
)


@dataclass
class Draw:
    """Tokens that have been drawn so far."""

    row_length: int
    tokens: list[int] = field(default_factory=list)
    # For each, whether the next is part of a chat's prompt, which the model is never asked for.
    in_prompt: list[bool] = field(default_factory=list)

    def add(self, tokenizer: Tokenizer, document: Document, most: int) -> None:
        tokens, prompt = tokenizer.tokens(document, most)[:most] + tokenizer.separator, 0
        if isinstance(document, Chat):
            with suppress(ValueError, LagunaError):  # it has no answer, or begins with one
                prompt = tokenizer.prompt_length(document)
        self.tokens += tokens
        self.in_prompt += (position + 1 < prompt for position in range(len(tokens)))

    def cut(self, count: int) -> None:
        del self.tokens[count:], self.in_prompt[count:]

    def rows(self) -> list[torch.Tensor]:
        return list(torch.tensor(self.tokens, dtype=torch.int64).split(self.row_length))


class Tokenizer:
    """A source's own, with its chat template."""

    def __init__(self, source: Source) -> None:
        self._source, self._inner = source, load_tokenizer(source.folder)
        is_kimi = source.config["model_type"].startswith("kimi")
        if is_kimi and (source.folder / "tiktoken.model").exists():
            words = pre_tokenizers.Split(Regex("|".join(_KIMI_PIECES)), "isolated")
            as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
            self._inner.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
        end = self._inner.eos_token_id
        self.separator: list[int] = [] if end is None else [end]
        self.row_length = min(_ROW_LENGTH, context_length(source) or _ROW_LENGTH)

    def tokens(self, document: Document, wanted: int) -> list[int]:
        """At least `wanted` of them, without the time and memory that all may take."""
        text = self._render(document) if isinstance(document, Chat) else document
        return self._encode(text, isinstance(document, Chat), wanted)

    def prompt_length(self, chat: Chat) -> int:
        """The count of tokens before its first answer."""
        roles = [message["role"] for message in chat.messages]
        asked = replace(chat, messages=chat.messages[: roles.index("assistant")])
        return len(self._encode(self._render(asked, is_prompt=True), True, self.row_length))

    def takes(self, chat: Chat) -> bool:
        with suppress(LagunaError):
            return bool(self._render(chat))
        return False

    def _encode(self, text: str, is_chat: bool, wanted: int) -> list[int]:
        length = (wanted + _CUT_MARGIN) * _CHARACTERS_A_TOKEN
        while True:
            found = self._inner(text[:length], add_special_tokens=not is_chat, verbose=False)
            tokens = found["input_ids"]
            if length >= len(text) or len(tokens) >= wanted + _CUT_MARGIN:
                break
            length *= 2
        if max(tokens + self.separator, default=0) >= vocabulary_size(self._source):
            folder = self._source.folder
            raise LagunaError(f"the tokenizer of {folder} has more tokens than its model")
        return tokens

    def _render(self, chat: Chat, is_prompt: bool = False) -> str:
        if not (template := self._inner.chat_template):
            raise LagunaError(f"{chat.origin}: the model has no chat template; use 'text' records")
        messages = chat.messages
        if "developer" not in str(template):
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        try:
            return self._inner.apply_chat_template(
                messages,
                chat.tools,
                tokenize=False,
                add_generation_prompt=is_prompt,
                strftime_now=_TODAY.strftime,
            )
        except Exception as error:  # a template may raise anything
            raise LagunaError(f"{chat.origin}: the chat template failed: {error}") from error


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
    return plain_draw(Tokenizer(source), documents, count).rows()


def plain_draw(tokenizer: Tokenizer, documents: Documents, count: int) -> Draw:
    draw = Draw(tokenizer.row_length)
    for document in drawn(documents, 2 * _CHARACTERS_A_TOKEN * count):
        draw.add(tokenizer, document, count - len(draw.tokens))
        if len(draw.tokens) >= count:
            break
    draw.cut(count)
    return draw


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
        # Mistral's own format would leave out the chat template.
        tokenizer = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False, mistral_format=False
        )
    except Exception as error:  # transformers and tokenizers raise many unrelated types
        cause = str(error).strip().partition("\n")[0]
        raise LagunaError(f"cannot load the tokenizer of {folder}: {cause}") from error
    # Without its files, transformers builds a tokenizer that knows only the special tokens.
    if not tokenizer("text", add_special_tokens=False)["input_ids"]:
        raise LagunaError(f"cannot load the tokenizer of {folder}: it has no vocabulary")
    return tokenizer
