"""What a built library holds and was built from. It lies beside the library, as JSON."""

from __future__ import annotations

import hashlib
import os
from importlib import metadata
from pathlib import Path

import tvm_ffi
from pydantic import BaseModel, ValidationError


class Manifest(BaseModel):
    arch: int
    encodings: list[str]
    int8: bool
    release: str
    tvm_ffi: str
    machine: str
    linears: bool = False
    alone: str | None = None  # a folder of the kernels that is a library of its own
    sha256: str | None = None  # of the library

    @classmethod
    def here(
        cls, arch: int, encodings: list[str], int8: bool, linears: bool, alone: str | None
    ) -> Manifest:
        # A checkout on the path need not be installed.
        releases = (found.version for found in metadata.distributions(name="sglang-laguna"))
        return cls(
            arch=arch,
            encodings=encodings,
            int8=int8,
            linears=linears,
            alone=alone,
            release=next(releases, "unknown"),
            tvm_ffi=tvm_ffi.__version__,
            machine=os.uname().machine,
        )

    @classmethod
    def read(cls, library: Path) -> Manifest | None:
        try:
            return cls.model_validate_json(library.with_suffix(".json").read_bytes())
        except (OSError, ValidationError):
            return None

    def write(self, library: Path, contents: Path) -> None:
        """`contents` is the file that will become `library`."""
        signed = self.model_copy(update={"sha256": _digest(contents)})
        library.with_suffix(".json").write_text(signed.model_dump_json() + "\n")

    @property
    def purpose(self) -> str:
        return self.alone or ("linears" if self.linears else "experts")

    def differences(self, wanted: Manifest) -> list[str]:
        """What its library lacks of the `wanted` one."""
        found = []
        if self.arch != wanted.arch:
            found.append(f"it is for sm_{self.arch}")
        if self.purpose != wanted.purpose:
            found.append(f"it is for {self.purpose}")
        elif missing := [name for name in wanted.encodings if name not in self.encodings]:
            found.append(f"it has {', '.join(self.encodings)}, but not {', '.join(missing)}")
        if wanted.int8 and not self.int8:
            found.append("it has no int8 kernels")
        return found

    def other_tools(self, wanted: Manifest) -> list[str]:
        """Why its library is not the one that this installation would build for its contents."""
        pairs = {
            "by sglang-laguna": (self.release, wanted.release),
            "with apache-tvm-ffi": (self.tvm_ffi, wanted.tvm_ffi),
            "on": (self.machine, wanted.machine),
        }
        found = [f"it was built {how} {a}, not {b}" for how, (a, b) in pairs.items() if a != b]
        return found or ["it was built from other sources of the kernels"]


def is_whole(library: Path) -> bool:
    """Whether it can be read, and has the bytes that were built. A cache gets copied and cut."""
    manifest = Manifest.read(library)
    return bool(manifest and os.access(library, os.R_OK) and manifest.sha256 == _digest(library))


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
