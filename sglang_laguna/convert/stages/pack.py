"""Stage 4: write the shards, then the source's other files, the checksums and the config."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

from sglang_laguna.checkpoint.markers import UNFINISHED_MARKER
from sglang_laguna.convert.outputs.card import write_card
from sglang_laguna.convert.outputs.companions import copy_companions
from sglang_laguna.convert.outputs.output import Output
from sglang_laguna.convert.outputs.published import TAIL_FOLDER
from sglang_laguna.convert.sources.source import Source
from sglang_laguna.convert.work.folder import remove_leftovers
from sglang_laguna.errors import LagunaError
from sglang_laguna.progress import progress
from sglang_laguna.storage.checksums import file_digest, write_checksums
from sglang_laguna.storage.files import errors_at, save_tensors, write_json
from sglang_laguna.storage.tensor_file import TensorFile
from sglang_laguna.storage.tensor_folder import INDEX_NAME, write_index
from sglang_laguna.storage.threads import in_parallel


def pack(source: Source, output: Output, layers: Collection[int]) -> str | None:
    """Write the shards of `layers`. Finish the checkpoint, or return what it still lacks."""
    shards, identity = output.shards(source), output.work.conversion_id()
    planned = [n for n in output.converted if output.work.layer(n).split_path.exists()]
    waiting = [layer for layer in output.converted if layer not in planned or output.pending(layer)]
    pending = [
        shard
        for shard in shards
        if shard.layer in layers
        and not shard.path.exists()
        and set(waiting).isdisjoint(shard.encoded_layers)
    ]
    with progress("pack", len(pending), "shard") as bar:
        for shard in pending:
            save_tensors(shard.path, shard.tensors(), {"format": "pt", "conversion_id": identity})
            bar.update()
    if waiting:
        return f"these layers are not fully encoded: {','.join(map(str, waiting))}"
    if absent := [shard.path.name for shard in shards if not shard.path.exists()]:
        return f"{len(absent)} shards are not packed, the first being {absent[0]}"
    for path in sorted(output.out.glob("[!.]*.safetensors")):
        _check_shard(path, identity)
    for layer in output.converted:
        output.check_written(layer)
    _finish(source, output, [shard.path for shard in shards])
    return None


def _check_shard(path: Path, identity: str) -> None:
    try:
        with errors_at(path), TensorFile(path) as file:
            if file.header()[1].get("conversion_id") != identity:
                raise LagunaError("the file comes from another conversion.")
    except LagunaError as error:
        raise LagunaError(f"{error} Delete it, and it will be packed again.") from None


def _finish(source: Source, output: Output, shards: list[Path]) -> None:
    out = output.out
    remove_leftovers(out)
    write_index(out)
    files = output.describe(source)
    copy_companions(source.folder, out)
    # Users edit configs and templates, so only what holds or finds weights has a checksum.
    tail = (path for path in (out / TAIL_FOLDER).rglob("[!.]*") if path.is_file())
    paths = [*shards, out / INDEX_NAME, *tail]
    write_checksums(out, dict(zip(paths, in_parallel(file_digest, paths), strict=True)))
    write_card(source, output, sum(path.stat().st_size for path in paths))
    # config.json comes last, so that no engine at all can load the folder before it is whole.
    for name, content in files.items():
        write_json(out / name, content)
    (out / UNFINISHED_MARKER).unlink(missing_ok=True)
