"""Asking the hub again. Its client retries a file's download, but no other request."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from sglang_laguna.errors import LagunaError

Result = TypeVar("Result")

WAITS = (1, 2, 4, 8, 16)  # seconds
_LONGEST_WAIT = 300  # the hub counts requests in windows of five minutes
_BUSY = (408, 429, 500, 502, 503, 504)


def patiently(repo: str, ask: Callable[[], Result]) -> Result:
    waits = iter(WAITS)
    while True:
        try:
            return ask()
        except Exception as error:  # the client passes on the errors of its HTTP and Xet libraries
            cause = " ".join(str(error).split()) or type(error).__name__
            if _is_unreachable(error):
                raise LagunaError(
                    f"{repo}: there is no such folder, and the hub cannot be reached ({cause}). "
                    "To use a copy that is in its cache, set HF_HUB_OFFLINE=1."
                ) from error
            if (asked := _wait_asked(error)) is None:
                raise LagunaError(
                    f"{repo}: there is no such folder, and fetching it from the hub failed "
                    f"({cause})."
                ) from error
            if (wait := next(waits, None)) is None:
                raise LagunaError(
                    f"{repo}: the hub failed {len(WAITS) + 1} times ({cause}); try again later."
                ) from error
        seconds = min(max(wait, asked), _LONGEST_WAIT)
        print(f"{repo}: the hub did not answer; asking again in {seconds} s.", file=sys.stderr)
        time.sleep(seconds)


def _is_unreachable(error: BaseException) -> bool:
    from httpx import ConnectError, ConnectTimeout

    return any(isinstance(cause, ConnectError | ConnectTimeout) for cause in _causes(error))


def _wait_asked(error: BaseException) -> int | None:
    """In seconds, or `None` if asking again would not help."""
    from httpx import HTTPStatusError, ReadError, ReadTimeout, RemoteProtocolError
    from huggingface_hub.errors import HfHubHTTPError
    from huggingface_hub.utils import parse_ratelimit_headers

    for cause in _causes(error):
        if isinstance(cause, EOFError | ReadError | ReadTimeout | RemoteProtocolError):
            return 0
        if isinstance(cause, HfHubHTTPError | HTTPStatusError):
            if cause.response.status_code not in _BUSY:
                return None
            headers = cause.response.headers
            if (limit := parse_ratelimit_headers(headers)) and not limit.remaining:
                return limit.reset_in_seconds
            return int(after) if (after := headers.get("Retry-After", "")).isdecimal() else 0
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__
