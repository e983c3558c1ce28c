"""The shapes in which data sets keep a text or a chat."""

from __future__ import annotations

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from itertools import islice
from typing import Any

from sglang_laguna.errors import LagunaError

_ROLES = ("system", "developer", "user", "assistant", "tool")
_SHAREGPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "function_call": "assistant",
    "observation": "tool",
}
# Each field that makes a record, and those that are read beside it.
_CHAT = ("system", "tools")
_FIELDS = {
    "messages": _CHAT,
    "text": (),
    "conversations": _CHAT,
    "instruction": ("input", "output", "response", *_CHAT),
    "prompt": ("completion", "response", *_CHAT),
}


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    tools: list[Any] | None
    origin: str  # the file and line, for a template's error


Document = str | Chat


def characters_in(document: Document) -> int:
    """Of a chat, roughly."""
    return len(document if isinstance(document, str) else str([document.messages, document.tools]))


def used_fields(names: Collection[str], origin: str) -> list[str]:
    used = {
        name for field, others in _FIELDS.items() if field in names for name in (field, *others)
    }
    if not used:
        fields = ", ".join(map(repr, islice(names, 20))) or "no fields"
        wanted = ", ".join(map(repr, _FIELDS))
        raise LagunaError(f"{origin}: a record needs one of {wanted}, but has {fields}")
    return [name for name in names if name in used]


def document_of(record: Any, origin: str) -> Document | None:
    """`None` for an empty record."""
    if not isinstance(record, dict):
        return _text(record, origin)
    # Tables give every record every column.
    given = {
        it: record[it] for it in used_fields(record, origin) if record[it] not in (None, "", [])
    }
    if "messages" in given:
        return _chat(given["messages"], given, origin)
    if "text" in given:
        return _text(given["text"], origin)
    if "conversations" in given:
        return _chat(_from_sharegpt(given["conversations"]), given, origin)
    if "instruction" in given:
        return _chat(_from_alpaca(given, origin), given, origin)
    if "prompt" not in record:
        return None
    if "completion" not in record and "response" not in record:
        raise LagunaError(f"{origin}: a record needs a 'completion' too, but has 'prompt' alone")
    parts = [given[name] for name in ("prompt", "completion", "response") if name in given][:2]
    if parts and all(isinstance(part, list) for part in parts):
        return _chat([message for part in parts for message in part], given, origin)
    return _text("".join(_string(part, origin) for part in parts), origin)


def unix_lines(text: str) -> str:
    if "\r" not in text:
        return text
    return re.sub(r"\r+\n?", lambda run: "\n" * (1 if "\n" in run[0] else len(run[0])), text)


def _from_sharegpt(turns: Any) -> Any:
    def message(turn: Any) -> Any:
        if not (isinstance(turn, dict) and isinstance(turn.get("from"), str)):
            return turn
        speaker = turn["from"].strip().lower()
        return {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": turn.get("value")}

    return list(map(message, turns)) if isinstance(turns, list) else turns


def _from_alpaca(record: dict[str, Any], origin: str) -> list[dict[str, Any]]:
    asked = (_string(record[name], origin) for name in ("instruction", "input") if name in record)
    messages = [{"role": "user", "content": "\n\n".join(asked)}]
    if answer := record.get("output", record.get("response")):
        messages.append({"role": "assistant", "content": answer})
    return messages


def _chat(messages: Any, record: dict[str, Any], origin: str) -> Chat:
    if not isinstance(messages, list):
        raise LagunaError(f"{origin}: 'messages' must be a list of messages")
    cleaned = [_message(m, f"{origin}, message {number}") for number, m in enumerate(messages, 1)]
    if isinstance(system := record.get("system"), str) and cleaned[0]["role"] != "system":
        cleaned.insert(0, _message({"role": "system", "content": system}, origin))
    tools = _parsed(record.get("tools"), f"{origin}: 'tools'")
    if isinstance(tools, list):
        tools = [_parsed(tool, f"{origin}: a tool") for tool in tools]
    return Chat(cleaned, tools, origin)


def _message(message: Any, where: str) -> dict[str, Any]:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise LagunaError(f"{where}: a message needs a 'role' and a 'content'")
    message = {name: value for name, value in message.items() if value is not None}
    role, content = message["role"].strip().lower(), message.get("content")
    if role not in _ROLES:  # templates skip such a message without a word
        raise LagunaError(f"{where}: the role {role!r} is not one of {', '.join(_ROLES)}")
    if calls := _parsed(message.get("tool_calls"), f"{where}: 'tool_calls'"):
        if not isinstance(calls, list):
            raise LagunaError(f"{where}: 'tool_calls' must be a list")
        message["tool_calls"] = [_tool_call(call, where) for call in calls]
        content = "" if content is None else content
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, dict) else part for part in content]
        content = "".join(parts) if all(isinstance(p, str) for p in parts) else None  # type: ignore[arg-type]
    if not isinstance(content, str):
        raise LagunaError(f"{where}: 'content' must be text, or a list of text parts")
    return message | {"role": role, "content": _clean(content, where)}


def _tool_call(call: Any, where: str) -> Any:
    """The API keeps arguments as a JSON string, and a server parses it for the template."""
    function = call.get("function") if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("arguments"), str)):
        return call
    arguments = _parsed(function["arguments"] or "{}", f"{where}: a tool call's 'arguments'")
    return call | {"function": function | {"arguments": arguments}}


def _parsed(value: Any, what: str) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value or "null")
    except (ValueError, RecursionError):
        raise LagunaError(f"{what} is a string, but not JSON: {value[:40]!r}") from None


def _text(value: Any, origin: str) -> str | None:
    text = "" if value is None else _string(value, origin)
    return _clean(text, origin) if text.strip() else None


def _string(value: Any, origin: str) -> str:
    if not isinstance(value, str):
        shown = json.dumps(value, default=str)[:40]
        raise LagunaError(f"{origin}: the text must be a string, not {shown}")
    return value


def _clean(text: str, origin: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        escape = ascii(text[error.start]).strip("'")
        raise LagunaError(f"{origin}: {escape} is half of a surrogate pair") from error
    return unix_lines(text)
