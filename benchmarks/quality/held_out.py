"""The tokens that every conversion of the model is judged on."""

from __future__ import annotations

from pathlib import Path

import torch

from sglang_laguna.convert.data.defaults import CHAT, corpus_documents
from sglang_laguna.convert.data.held_out import Row, own_rows
from sglang_laguna.convert.data.text import drawn, read_documents, total_characters
from sglang_laguna.convert.data.tokens import Tokenizer, plain_draw
from sglang_laguna.convert.sources.source import Source

TEXT = Path(__file__).with_name("text")
TOKENS = 32769  # in three equal parts
CORPUS, OTHER, RECALL = "corpus", "other", "recall"
_RECALL_SHARE = 1 / 8  # on top of the three parts


def judged_rows(source: Source, tokens: int) -> list[Row]:
    tokenizer, third = Tokenizer(source), tokens // 3
    # A row predicts one token fewer than it has.
    length = third + -(-third // (tokenizer.row_length - 1))
    prose = plain_draw(tokenizer, corpus_documents(held_out=True), length)
    rows = [Row(it, CORPUS) for it in prose.rows()]
    rows += own_rows(tokenizer, read_documents(TEXT / "other.jsonl"), OTHER, third)
    rows += own_rows(tokenizer, read_documents(TEXT / "answers.jsonl"), CHAT, third)
    licences, left = list(read_documents(TEXT / "licences.jsonl")), int(tokens * _RECALL_SHARE)
    for number, licence in enumerate(licences):  # the shortest is first
        (row,) = own_rows(tokenizer, [licence], RECALL, left // (len(licences) - number))
        rows.append(row)
        left -= row.counted
    return rows


def screening_rows(source: Source, tokens: int) -> list[torch.Tensor]:
    """From the corpus's held-out part too, but from the other end of its draw."""
    tokenizer, documents = Tokenizer(source), corpus_documents(held_out=True)
    unused = list(drawn(documents, total_characters(documents)))[len(documents) // 2 :]
    return [row for row in plain_draw(tokenizer, unused, tokens).rows() if len(row) > 1]
