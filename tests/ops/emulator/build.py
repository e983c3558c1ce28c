"""Compiles the kernels' own sources for the host, against the stand-ins in this folder."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tvm_ffi

from sglang_laguna.ops import jit

HERE = Path(__file__).parent


def build_for_host(target, folder):
    toolkit = jit.toolkit_root(jit.find_nvcc()) / "include"
    flags = ["-std=c++17", "-Og", "-fPIC", "-fvisibility=hidden", "-fno-gnu-unique"]
    # The checked longjmp refuses to change stacks.
    flags += ["-U_FORTIFY_SOURCE", "-fno-strict-aliasing", *target.defines]
    flags += [f"-I{HERE}", f"-I{toolkit}", *jit.include_flags()]

    def compile_one(source):
        # Most sources depend on neither the bit width nor the dtype, and are compiled once.
        bits = target.bits if source.stem.startswith("product") else ""
        dtype = target.bfloat16 if source.stem in ("scale", "cast") else ""
        output = folder / f"{source.stem}{bits}{dtype}.o"
        if not output.exists():
            subprocess.run(["g++", *flags, "-x", "c++", "-c", source, "-o", output], check=True)
        return output

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_one, target.sources))
    library = folder / f"host{target.bits}{target.bfloat16}.so"
    subprocess.run(["g++", "-shared", *objects, "-o", library], check=True)
    return tvm_ffi.load_module(str(library))
