"""What checking recorded hashes adds to a start: `python -m benchmarks.startup.hashes DIR`.

The folder needs no list of checksums, and is left as it is: links to its files get one.
"""

from __future__ import annotations

import argparse
import json
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

from sglang_laguna.storage.caches import CACHE_SETTING
from sglang_laguna.storage.checksums import file_digest, write_checksums
from sglang_laguna.storage.hashes import check_hashes


def measure(model_dir: Path) -> dict[str, float]:
    with (
        tempfile.TemporaryDirectory() as scratch,
        patch.dict(os.environ, {CACHE_SETTING: f"{scratch}/cache"}),
    ):
        folder, files = Path(scratch), []
        for number, path in enumerate(model_dir.resolve().rglob("*.safetensors")):
            files.append(folder / f"{number}.safetensors")
            files[-1].symlink_to(path)
        with ThreadPoolExecutor() as pool:  # which also brings them into the page cache
            write_checksums(folder, dict(zip(files, pool.map(file_digest, files), strict=True)))
        starts = []
        for _ in range(2):
            wall, cpu = time.perf_counter(), time.process_time()
            check_hashes(folder, files)
            starts.append((time.perf_counter() - wall, time.process_time() - cpu))
        gigabytes = sum(path.stat().st_size for path in files) / 1e9
    (first, first_cpu), (later, _) = starts
    return {
        "files": len(files),
        "gigabytes": round(gigabytes, 2),
        "cores": len(os.sched_getaffinity(0)),
        "first_seconds": round(first, 2),
        "later_seconds": round(later, 3),
        "gigabytes_a_cpu_second": round(gigabytes / first_cpu, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_dir", type=Path)
    if not any((model_dir := parser.parse_args().model_dir).rglob("*.safetensors")):
        parser.error(f"{model_dir} holds no safetensors files")
    print(json.dumps(measure(model_dir)))


if __name__ == "__main__":
    main()
