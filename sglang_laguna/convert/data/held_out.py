"""Rows of tokens to judge a model on, by kind of text."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from sglang_laguna.convert.data.defaults import CHAT, chats
from sglang_laguna.convert.data.records import Chat, Document
from sglang_laguna.convert.data.text import drawn
from sglang_laguna.convert.data.tokens import Tokenizer, check_token_count, plain_draw


class Row(NamedTuple):
    tokens: torch.Tensor
    kind: str = ""
    first: int = 0  # the position of the first prediction that counts

    @property
    def counted(self) -> int:
        return max(0, len(self.tokens) - 1 - self.first)


def held_out_rows(tokenizer: Tokenizer, prose: dict[str, list[Document]], count: int) -> list[Row]:
    """Equally many tokens of chats and of each kind of `prose`, as far as each goes."""
    check_token_count([it for documents in prose.values() for it in documents], count)
    share = max(2, count // (1 + len(prose)))
    talks = drawn(chats(tokenizer, held_out=True), count)
    rows = list(own_rows(tokenizer, talks, CHAT, share))
    for kind, documents in prose.items():
        rows += (Row(tokens, kind) for tokens in plain_draw(tokenizer, documents, share).rows())
    return [row for row in rows if row.counted]


def own_rows(
    tokenizer: Tokenizer, documents: Iterable[Document], kind: str, count: int
) -> Iterator[Row]:
    """A row for each document, up to `count` predictions. A chat counts from its first answer."""
    for document in documents:
        first = tokenizer.prompt_length(document) - 1 if isinstance(document, Chat) else 0
        length = min(tokenizer.row_length, first + count + 1)
        row = Row(torch.tensor(tokenizer.tokens(document, length)[:length]), kind, first)
        if row.counted:
            yield row
        if (count := count - row.counted) <= 0:
            return
