"""From documents to the rows of tokens that a model is run on."""

from __future__ import annotations

import random
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from sglang_laguna.convert.data.text import Chat, Document
from sglang_laguna.convert.sources.source import Source
from sglang_laguna.errors import LagunaError

_ROW_LENGTH = 2048


def token_rows(source: Source, documents: list[Document], count: int) -> list[torch.Tensor]:
    """Up to `count` tokens from documents drawn in a fixed random order, cut into rows."""
    tokenizer = _load_tokenizer(source.folder)
    separator = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    tokens: list[int] = []
    for document in random.Random(0).sample(documents, len(documents)):
        tokens += _tokenize(tokenizer, document) + separator
        if len(tokens) >= count:
            break
    if max(tokens, default=0) >= source.config["vocab_size"]:
        raise LagunaError(f"the tokenizer of {source.folder} has more tokens than its model")
    length = min(_ROW_LENGTH, source.config.get("max_position_embeddings", _ROW_LENGTH))
    return list(torch.tensor(tokens[:count], dtype=torch.int64).split(length))


def _load_tokenizer(folder: Path) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # transformers and tokenizers raise many unrelated types
        cause = str(error).strip().partition("\n")[0]
        raise LagunaError(f"cannot load the tokenizer of {folder}: {cause}") from error
    # Without its files, transformers builds a tokenizer that knows only the special tokens.
    if not tokenizer("text", add_special_tokens=False)["input_ids"]:
        raise LagunaError(f"cannot load the tokenizer of {folder}: it has no vocabulary")
    return tokenizer


def _tokenize(tokenizer: Any, document: Document) -> list[int]:
    if not isinstance(document, Chat):
        return tokenizer(document, verbose=False)["input_ids"]
    if not tokenizer.chat_template:
        raise LagunaError(f"{document.origin}: the model has no chat template; use 'text' records")
    try:
        text = tokenizer.apply_chat_template(document.messages, document.tools, tokenize=False)
    except Exception as error:  # a template may raise anything
        raise LagunaError(f"{document.origin}: the chat template failed: {error}") from error
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
