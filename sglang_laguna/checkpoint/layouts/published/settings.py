"""The settings that say where the tail is, and finding the tier map without them."""

from __future__ import annotations

import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from sglang_laguna.checkpoint.layouts.published.tier_map import CUSTOM, map_name, tier_name
from sglang_laguna.errors import LagunaError
from sglang_laguna.storage.files import errors_at, user_path

TIER = "LAGUNA_HYBRID_TIER"
TAIL_DIR = "LAGUNA_HYBRID_TAIL_DIR"
TIER_MAP = "LAGUNA_HYBRID_TIER_MAP"
_SEARCH_DEPTH = 2


@dataclass(frozen=True)
class Settings:
    tier: str | None = None
    tail_dir: Path | None = None
    tier_map: Path | None = None

    @classmethod
    def from_environment(cls) -> Settings:
        tier, tail_dir, tier_map = (
            os.environ.get(name, "").strip() for name in (TIER, TAIL_DIR, TIER_MAP)
        )
        return cls(
            tier_name(tier, TIER) if tier else None,
            user_path(tail_dir) if tail_dir else None,
            user_path(tier_map) if tier_map else None,
        )

    @property
    def names_tail(self) -> bool:
        """Whether the settings say where the tail is, so that the model folder is not searched."""
        return self.tail_dir is not None or self.tier_map is not None

    def locate(self, model_dir: Path) -> tuple[Path, Path]:
        """The tier map and the tail folder."""
        if self.tail_dir is not None and not os.path.isdir(self.tail_dir):
            raise LagunaError(f"{self.tail_dir}: {TAIL_DIR} does not name a folder.")
        if self.tier_map is not None:
            path = self.tier_map
        elif self.tail_dir is not None:
            path = self._only_map(self.tail_dir, depth=0)
        else:
            path = self._only_map(model_dir, _SEARCH_DEPTH)
        return path, self.tail_dir or path.parent

    def maps(self, folder: Path, depth: int = _SEARCH_DEPTH) -> list[str]:
        """The tier's maps in and below `folder`, by their relative names."""
        name = map_name(self.tier or "*")
        with errors_at(folder):
            found = [
                path for level in range(depth + 1) for path in folder.glob("*/" * level + name)
            ]
        # Download tools keep second copies in hidden folders.
        names = sorted(str(path.relative_to(folder)) for path in found)
        return [name for name in names if not name.startswith(".") and "/." not in name]

    def _only_map(self, folder: Path, depth: int) -> Path:
        name, names = map_name(self.tier or "*"), self.maps(folder, depth)
        with errors_at(folder):
            if len(names) > 1:
                choice = TAIL_DIR if self.tier else TIER
                raise LagunaError(
                    f"there are several tier maps ({', '.join(names)}); "
                    f"set {choice} or {TIER_MAP} to choose one."
                )
            if not names and (others := replace(self, tier=None).maps(folder, depth)):
                tiers = {Path(other).name.split("-")[1] for other in others}
                raise missing_tier(f"there is no {name}", tiers)
            if not names:
                where = "this folder or two levels below it" if depth else "this folder"
                raise LagunaError(
                    f"there is no {name} in {where}; set {TAIL_DIR} to the folder that holds "
                    f"it, or {TIER_MAP} to the file."
                )
        return folder / names[0]


def missing_tier(cause: str, present: Collection[str]) -> LagunaError:
    tiers = " or ".join(sorted(it if it == CUSTOM else it.upper() for it in present))
    return LagunaError(f"{cause}; download that tier, or set {TIER} to one that is here: {tiers}.")
