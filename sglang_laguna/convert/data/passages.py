"""Cutting plain text into passages, so that even a small token count draws on many parts of it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from sglang_laguna.errors import LagunaError

MOST_RECORD_CHARACTERS = 1 << 26  # fifty times what the default token count takes
_LENGTH = 2000
_PASSAGE = re.compile(rf".{{1,{_LENGTH}}}(?:\n|\Z)|.{{{_LENGTH}}}", re.DOTALL)


def passages(text: str) -> list[str]:
    return [passage for passage in _PASSAGE.findall(text) if passage.strip()]


def plain_passages(pieces: Iterable[str], origin: str) -> Iterator[str]:
    """The passages of the joined `pieces`, without blank lines and the spaces that end a line."""
    rest = ""
    for piece in pieces:
        *lines, begun = (rest + piece).split("\n")
        text = "\n".join([*filter(None, map(str.rstrip, lines)), begun])
        # What comes next can change only a passage that reaches the end.
        settled, start = len(text.rstrip()) - _LENGTH - 1, 0
        while start < settled and (match := _PASSAGE.match(text, start)):
            start = match.end()
            if not match[0].isspace():
                yield match[0]
        if len(rest := text[start:]) > MOST_RECORD_CHARACTERS // 16:
            raise LagunaError(f"{origin} has millions of spaces in a row")
    yield from passages(rest.rstrip())


def too_long(origin: str) -> LagunaError:
    return LagunaError(
        f"{origin}: a record has over {MOST_RECORD_CHARACTERS:,} characters; "
        "give each text or chat a record of its own"
    )
