"""The import that users put in their launch scripts."""

from sglang_laguna.testing.server import CPU_SHIM

__all__ = ["CPU_SHIM"]
