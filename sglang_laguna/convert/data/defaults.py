"""The default text: exllamav3's corpus, and the model-written chats that come with this package."""

from __future__ import annotations

import random
import re
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any

from sglang_laguna.convert.data.passages import passages
from sglang_laguna.convert.data.records import Chat, Document
from sglang_laguna.convert.data.text import drawn, read_documents, total_characters
from sglang_laguna.convert.data.tokens import Draw, Tokenizer
from sglang_laguna.errors import LagunaError

CHAT = "chat"
_KINDS = {"c4": "web", "tiny": "stories"}  # the corpus's other files are named for what they hold
_HELD_OUT_SHARE = 0.1
_CHATS_FILE = Path(__file__).with_name("chats.jsonl")
_HELD_OUT_CHATS = slice(4, None, 8)  # the file is sorted by topic
_ROW_LENGTH = 1024  # short, so that even a few tokens hold many beginnings
_EXCERPT = 256  # tokens of a passage, while there are enough passages: many topics beat a few
_CHAT_SHARE = 3 / 8
# The chats are few. Using them again keeps their share, but shows the experts nothing new.
_MOST_CHAT_PASSES = 4
# Models know these by heart, which makes them a test of recall that calibration must not see.
# A passage may start or end anywhere in one, so a single word is enough to leave it out.
_LICENCE = re.compile(
    r"licen[sc]|copyright|warrant(y|ies)|redistribut|permission is hereby|free software"
    r"|such damage|dealings in the|franklin street",
    re.IGNORECASE,
)


def corpus(*, held_out: bool) -> dict[str, list[Document]]:
    """By kind of text. The end of each file is kept back for evaluation."""
    package = find_spec("exllamav3")  # importing it would compile its extension
    folders = package.submodule_search_locations if package else None
    pattern = "conversion/standard_cal_data/*.utf8"
    files = sorted(path for folder in folders or () for path in Path(folder).glob(pattern))
    if not files:
        raise LagunaError(
            "the default text comes with exllamav3, which is not installed: install this "
            f"package's `convert` extra, or pass {'--text' if held_out else '--calibration'} FILE"
        )
    kinds: dict[str, list[Document]] = {}
    for path in files:
        found = passages(path.read_text("utf-8-sig"))
        split = round(len(found) * (1 - _HELD_OUT_SHARE))
        kinds[_KINDS.get(path.stem, path.stem)] = [*(found[split:] if held_out else found[:split])]
    return kinds


def corpus_documents(*, held_out: bool) -> list[Document]:
    return list(chain.from_iterable(corpus(held_out=held_out).values()))


def chats(tokenizer: Tokenizer, *, held_out: bool) -> list[Document]:
    """As plain text where the model has no template, or one that refuses a role or a tool."""
    found: list[Any] = list(read_documents(_CHATS_FILE))
    if held_out:
        found = found[_HELD_OUT_CHATS]
    else:
        del found[_HELD_OUT_CHATS]
    return [chat if tokenizer.takes(chat) else _transcript(chat) for chat in found]


def mixed_draw(tokenizer: Tokenizer, prose: list[Document], count: int) -> Draw:
    """Up to `count` tokens, in rows of either chats or `prose`."""
    prose = [it for it in prose if not _LICENCE.search(str(it))]
    talks, rng = chats(tokenizer, held_out=False), random.Random(0)
    of_chats = (it for _ in range(_MOST_CHAT_PASSES) for it in rng.sample(talks, len(talks)))
    of_prose = iter(drawn(prose, total_characters(prose)))
    draw = Draw(length := min(_ROW_LENGTH, tokenizer.row_length))
    excerpt = max(_EXCERPT, 2 * count // max(1, len(prose)))
    chat_tokens = 0
    while len(draw.tokens) < count:
        wants_chat = chat_tokens <= _CHAT_SHARE * len(draw.tokens)
        if wants_chat and _add_row(draw, tokenizer, of_chats, length):
            chat_tokens += length
        elif not _add_row(draw, tokenizer, of_prose, excerpt):
            break
    draw.cut(count)
    return draw


def _add_row(draw: Draw, tokenizer: Tokenizer, documents: Iterator[Document], most: int) -> bool:
    """It begins where a document does, as a request would: a row's first token is special."""
    start = len(draw.tokens)
    for document in documents:
        draw.add(tokenizer, document, most)
        if len(draw.tokens) >= start + draw.row_length:
            draw.cut(start + draw.row_length)
            return True
    draw.cut(start)
    return False


def _transcript(chat: Chat) -> str:
    return "\n\n".join(
        f"{it['role'].title()}: {it['content'] or it['tool_calls'][0]['function']}"
        for it in chat.messages
    )
