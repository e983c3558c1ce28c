"""Where a conversion computes, and in which type."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")


def compute_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def compute_devices() -> list[torch.device]:
    """Every visible GPU, or else the CPU, whose cores torch and the search share out themselves."""
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return gpus if torch.cuda.is_available() else [torch.device("cpu")]


def has_room(device: torch.device, nbytes: int) -> bool:
    """Whether data that could stay in RAM may be kept on a GPU instead."""
    if device.type != "cuda":
        return False
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return nbytes < (torch.cuda.mem_get_info(device)[0] + cached) // 3


def on_every_device(
    work: Callable[[Item, torch.device], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """Give each item to the next device that is free. Results come in order."""
    devices = compute_devices()
    if len(devices) == 1:  # in this thread, so that Ctrl-C need not wait
        yield from (work(item, devices[0]) for item in items)
        return
    free: SimpleQueue[torch.device] = SimpleQueue()
    for device in devices:
        free.put(device)

    def run(item: Item) -> Result:
        device = free.get()
        try:
            with torch.cuda.device(device if device.type == "cuda" else -1):
                return work(item, device)
        finally:
            free.put(device)

    if devices[0].type == "cuda":  # torch loads its solvers on first use, which is not thread-safe
        torch.linalg.cholesky(torch.eye(1, device=devices[0]))
    with ThreadPoolExecutor(len(devices)) as pool:
        yield from pool.map(run, items)


def fast_type(device: torch.device) -> torch.dtype:
    """The type for products that only gather statistics: bf16, unless it would be emulated."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        # oneDNN keeps a kernel for each shape, and every expert's token count makes a new one.
        for setting in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            os.environ.setdefault(setting, "64")
        features = torch.cpu.get_capabilities()
        native = any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return torch.bfloat16 if native else torch.float32
