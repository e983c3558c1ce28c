"""Compiles the kernels' own sources for the host, against the stand-ins in this folder."""

import fcntl
import hashlib
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tvm_ffi

from sglang_laguna.ops import jit, toolkit

HERE = Path(__file__).parent
# Parsing these would take most of a small source's time, so they are compiled once.
SYSTEM_HEADERS = "cuda_bf16.h cuda_fp16.h cuda_runtime_api.h algorithm cmath deque functional"


def gxx(*arguments):
    subprocess.run(["g++", *arguments], check=True)


def build_for_host(target, folder, sources=None, tuning=("-Og",)):
    """`folder` may be shared between processes, and keeps what one build can leave to the next."""
    sources = sources or target.sources
    own = folder / hashlib.sha256(repr((target.codecs_header, sources)).encode()).hexdigest()[:12]
    own.mkdir(parents=True, exist_ok=True)
    headers = toolkit.toolkit_root(toolkit.find_nvcc()) / "include"
    flags = ["-std=c++17", *tuning, "-fPIC", "-fvisibility=hidden", "-fno-gnu-unique"]
    # The checked longjmp refuses to change stacks.
    flags += ["-U_FORTIFY_SOURCE", "-fno-strict-aliasing", *target.defines]
    flags += [f"-I{HERE}", f"-I{own}", f"-I{headers}", *jit.include_flags()]
    system = folder / f"system{''.join(tuning)}.h"

    def compile_one(source):
        knows_codecs = source.parent.name not in ("host", "routing")
        output = (
            own / f"{source.stem}.o" if knows_codecs else folder / f"{source.stem}{target.int8}.o"
        )
        if not output.exists():
            gxx(*flags, "-include", system, "-x", "c++", "-c", source, "-o", output)
        return output

    library = own / "host.so"
    with (folder / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (compiled := Path(f"{system}.gch")).exists():
            system.write_text("".join(f"#include <{it}>\n" for it in SYSTEM_HEADERS.split()))
            gxx(*flags, "-x", "c++-header", system, "-o", compiled)
        if not library.exists():
            (own / jit.CODECS_HEADER).write_text(target.codecs_header)
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                objects = list(pool.map(compile_one, sources))
            gxx("-shared", *objects, "-o", library)
    return tvm_ffi.load_module(str(library))
