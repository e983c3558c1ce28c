"""The runners that are timed. An adapter is imported only when its turn comes."""

from __future__ import annotations

from dataclasses import dataclass

from benchmarks.cases import PLANNED_ROWS, Case

_OUR_TOLERANCE = 5e-3
# Peers round to 16 bits between stages. One lost route of ten would still be far outside this.
_PEER_TOLERANCE = 2e-2


@dataclass(frozen=True)
class Runner:
    title: str
    adapter: str  # "module:name" of a callable (copies of the weights, cases) -> base.Adapter
    hybrid: bool  # else every expert is NVFP4
    packages: tuple[str, ...] = ()  # a peer's imports; without one of them it is absent

    @property
    def tolerance(self) -> float:
        return _PEER_TOLERANCE if self.packages else _OUR_TOLERANCE

    def takes(self, case: Case) -> bool:
        """Beyond the planned size, the only question is how our own time grows."""
        return case.tokens <= PLANNED_ROWS or not self.packages


_SGLANG = ("sglang", "sgl_kernel")
_HERE = "benchmarks.runners"
RUNNERS = {
    "ours": Runner("Ours", f"{_HERE}.ours:Ours", True),
    "portable": Runner("Ours, portable", f"{_HERE}.ours:Portable", True),
    "deterministic": Runner("Ours, deterministic", f"{_HERE}.ours:Deterministic", True),
    "published": Runner(
        "Published method", f"{_HERE}.published:Published", True, (*_SGLANG, "exllamav3")
    ),
    "best_hybrid_parts": Runner(
        "Best hybrid parts", f"{_HERE}.hybrid_parts:HybridParts", True, (*_SGLANG, "exllamav3")
    ),
    "marlin": Runner("All NVFP4, Marlin", f"{_HERE}.marlin:Marlin", False, _SGLANG),
    "humming": Runner(
        "All NVFP4, Humming", f"{_HERE}.humming:Humming", False, (*_SGLANG, "humming")
    ),
    "bf16": Runner("bf16 grouped GEMM", f"{_HERE}.bf16:Bf16", False, _SGLANG),
}
DEFAULT_RUNNERS = tuple(name for name in RUNNERS if name != "deterministic")
