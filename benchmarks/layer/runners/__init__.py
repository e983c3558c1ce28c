"""The runners that are timed. An adapter is imported only when its turn comes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

from benchmarks.layer.cases import PLANNED_ROWS, TIERS, Case, Tier
from sglang_laguna.testing.tolerance import OVERALL_LIMIT

# Peers round to 16 bits between stages. One lost route of ten would still be far outside this.
_PEER_TOLERANCE = 2e-2


@dataclass(frozen=True)
class Runner:
    title: str
    adapter: str  # "module:name" of a callable (copies of the weights, cases) -> base.Adapter
    hybrid: bool  # else every expert is NVFP4
    packages: tuple[str, ...] = ()  # a peer's imports; without one of them it is absent
    serves: Callable[[Tier], bool] = lambda tier: True
    int8: bool = False  # the reference must round activations as this runner does

    @property
    def tolerance(self) -> float:
        return _PEER_TOLERANCE if self.packages else OVERALL_LIMIT

    def takes(self, case: Case) -> bool:
        """Beyond the planned size, the only question is how our own time grows."""
        return self.serves(TIERS[case.tier]) and (case.tokens <= PLANNED_ROWS or not self.packages)


_SGLANG = ("sglang", "sgl_kernel")
_HERE = "benchmarks.layer.runners"
_INT8, _STOCK, _PUBLISHED = map(attrgetter, ("has_int8", "is_stock", "is_published"))
_PARTS = (*_SGLANG, "exllamav3")
RUNNERS = {
    "ours": Runner("Ours", f"{_HERE}.ours:Ours", True),
    "portable": Runner("Ours, portable", f"{_HERE}.ours:Portable", True),
    "portable_100kb": Runner("Ours, portable, 100 KB", f"{_HERE}.ours:PortableSmall", True),
    "int8": Runner("Ours, int8", f"{_HERE}.ours:Int8", True, serves=_INT8, int8=True),
    "portable_int8": Runner(
        "Ours, portable int8", f"{_HERE}.ours:PortableInt8", True, serves=_INT8, int8=True
    ),
    "deterministic": Runner("Ours, deterministic", f"{_HERE}.ours:Deterministic", True),
    "exllamav3": Runner("exllamav3", f"{_HERE}.exllama:Exllama", True, ("exllamav3",), _STOCK),
    "published": Runner(
        "Published method", f"{_HERE}.published:Published", True, _PARTS, _PUBLISHED
    ),
    "best_hybrid_parts": Runner(
        "Best hybrid parts", f"{_HERE}.hybrid_parts:HybridParts", True, _PARTS, _PUBLISHED
    ),
    "marlin": Runner("All NVFP4, Marlin", f"{_HERE}.marlin:Marlin", False, _SGLANG),
    "humming": Runner(
        "All NVFP4, Humming", f"{_HERE}.humming:Humming", False, (*_SGLANG, "humming")
    ),
    "bf16": Runner("bf16 grouped GEMM", f"{_HERE}.bf16:Bf16", False, _SGLANG),
}
DEFAULT_RUNNERS = tuple(name for name in RUNNERS if name != "deterministic")
