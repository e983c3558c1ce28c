"""Keeping a trial server off the network."""

from __future__ import annotations

import ctypes
import fcntl
import re
import socket
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

HOST = "127.0.0.1"

_CLONE_NEWNET = 0x40000000
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 0x1
# With these, or a start of their names, groups of ranks meet apart or across hosts.
_OWN_STORES = re.compile(r"--(dp|data-p|dist-i|nccl-i|nn|conf)[\w-]*")


@contextmanager
def loopback_only() -> Iterator[bool]:
    """Give this thread, and what it starts, a network that has only 127.0.0.1.

    Yields whether it could: making a network namespace takes a privilege.
    """
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net", "rb") as home:
        if libc.unshare(_CLONE_NEWNET) != 0:
            yield False
            return
        try:
            with socket.socket() as control:
                fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
            yield True
        finally:
            if libc.setns(home.fileno(), _CLONE_NEWNET) != 0:
                raise OSError(ctypes.get_errno(), "could not return to the host's network")


def needs_tcp_store(arguments: Sequence[str]) -> str | None:
    """The server's flag, if any, under which its ranks cannot all meet through one file.

    Whatever `--host` says, torch's TCP store listens on every interface.
    """
    return next((flag[0] for flag in map(_OWN_STORES.match, arguments) if flag), None)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return int(probe.getsockname()[1])
