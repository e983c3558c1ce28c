"""The block that `sglang-laguna bench` prints, for pasting into a bug report."""

from __future__ import annotations

import os
import platform
from contextlib import suppress

import torch

import sglang_laguna
from sglang_laguna.bench.gpu import Gpu
from sglang_laguna.bench.layer import Timing
from sglang_laguna.bench.versions import versions
from sglang_laguna.errors import LagunaError
from sglang_laguna.ops.settings import ACTIVATIONS_SETTING, PORTABLE_SETTING
from sglang_laguna.ops.tolerance import OVERALL_LIMIT, ROW_LIMIT
from sglang_laguna.ops.toolkit import find_nvcc, nvcc_version
from sglang_laguna.units import GIB

HEADER = "Tokens        us  Byte floor  FLOP floor  Over floor    Error  Kernels"


def describe_machine(gpu: Gpu) -> dict[str, str]:
    card = torch.cuda.get_device_properties(gpu.device)
    found = {"sglang-laguna": sglang_laguna.__version__, **versions()}
    driver = found.pop("driver", "unknown")
    with suppress(LagunaError):
        found["nvcc"] = ".".join(map(str, nvcc_version(find_nvcc(10 * card.major + card.minor))))
    names = (ACTIVATIONS_SETTING, PORTABLE_SETTING)
    settings = [f"{name}={os.environ[name]}" for name in names if os.environ.get(name)]
    return {
        "card": f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / GIB:.1f} GiB, "
        f"{card.multi_processor_count} multiprocessors",
        "rates": f"{gpu.bytes_per_second / 1e9:.0f} GB/s read, "
        f"{gpu.flops_per_second / 1e12:.0f} bf16 TFLOP/s",
        "driver": f"{driver}, CUDA {torch.version.cuda} in torch, {platform.platform()}",
        "versions": ", ".join(f"{name} {version}" for name, version in found.items()),
        "settings": " ".join(settings) or "none",
    }


def timing_line(timing: Timing) -> str:
    if timing.us is None:
        return f"{timing.tokens:6}  MISMATCH: {timing.failure} ({timing.kernels})"
    floors = timing.byte_floor_us, timing.flop_floor_us
    return (
        f"{timing.tokens:6}{timing.us:10.1f}{floors[0]:12.1f}{floors[1]:12.1f}"
        f"{timing.us / max(floors):12.2f}{timing.error:9.1e}  {timing.kernels}"
    )


def verdict(passed: bool) -> str:
    limits = f"{OVERALL_LIMIT:.0e} overall and {ROW_LIMIT:.0e} in any row"
    if passed:
        return f"PASS: the error against the reference is within {limits}."
    return f"FAIL: the error against the reference may be {limits}. Do not serve on this card."
