"""Stage 4: write the shards, then the source's other files, the checksums and the config."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial
from pathlib import Path

from sglang_laguna.checkpoint.markers import UNFINISHED_MARKER
from sglang_laguna.convert.outputs.card import write_card
from sglang_laguna.convert.outputs.companions import copy_companions
from sglang_laguna.convert.outputs.output import Output
from sglang_laguna.convert.sources.source import Source
from sglang_laguna.convert.work.begun import TAIL_FOLDER
from sglang_laguna.convert.work.folder import remove_leftovers
from sglang_laguna.errors import LagunaError
from sglang_laguna.progress import progress
from sglang_laguna.storage.checksums import write_checksums
from sglang_laguna.storage.files import errors_at, save_tensors, write_json
from sglang_laguna.storage.tensor_file import TensorFile
from sglang_laguna.storage.tensor_folder import INDEX_NAME, write_index
from sglang_laguna.storage.threads import in_parallel


def pack(
    source: Source, output: Output, layers: Collection[int], companions: Collection[Path]
) -> str | None:
    """Write the shards of `layers`. Finish the checkpoint, or return what it still lacks."""
    shards = [*output.shards(source), *output.draft_shards(source)]
    identity, digests = output.work.conversion_id(), output.digests
    waiting = [layer for layer in output.spec.sparse_layers if not output.is_encoded(layer)]
    # Nothing vouches for a shard whose digest was not recorded as it was written.
    absent = [it for it in shards if not (it.path.exists() and digests.recorded(it.path))]
    pending = [
        it for it in absent if it.layer in layers and set(waiting).isdisjoint(it.encoded_layers)
    ]
    with progress("pack", len(pending), "shard") as bar:
        for shard in pending:
            metadata = {"format": "pt", "conversion_id": identity}
            digests.write(shard.path, partial(save_tensors, shard.path, shard.tensors(), metadata))
            absent.remove(shard)
            bar.update()
    if waiting:
        return f"these layers are not fully encoded: {','.join(map(str, waiting))}"
    if absent:
        return f"{len(absent)} shards are not packed, the first being {absent[0].path.name}"
    for path in sorted(output.out.glob("[!.]*.safetensors")):
        _check_shard(path, identity)
    for layer in output.converted:
        output.check_written(layer)
    _finish(source, output, [shard.path for shard in shards], companions)
    return None


def _check_shard(path: Path, identity: str) -> None:
    try:
        with errors_at(path), TensorFile(path) as file:
            if file.header()[1].get("conversion_id") != identity:
                raise LagunaError("the file comes from another conversion.")
    except LagunaError as error:
        raise LagunaError(f"{error} Delete it, and it will be packed again.") from None


def _finish(
    source: Source, output: Output, shards: list[Path], companions: Collection[Path]
) -> None:
    out, digests = output.out, output.digests
    # Other runs may be writing in a scratch folder that lies here.
    remove_leftovers(out, below=False)
    for folder in {out / TAIL_FOLDER, *(out / it.parent for it in companions)} - {out}:
        remove_leftovers(folder)
    digests.write(out / INDEX_NAME, partial(write_index, out))
    files = output.describe(source)
    copy_companions(source.folder, companions, out)
    # Users edit configs and templates, so only what holds or finds weights has a checksum.
    paths = [*shards, out / INDEX_NAME, *output.files()]
    try:
        write_checksums(out, dict(zip(paths, in_parallel(digests.checked, paths), strict=True)))
    except LagunaError as error:
        raise LagunaError(f"{error} Delete it, and it will be written again.") from None
    digests.forget()
    write_card(source, output, sum(path.stat().st_size for path in paths))
    # config.json comes last, so that no engine at all can load the folder before it is whole.
    for name, content in files.items():
        write_json(out / name, content)
    (out / UNFINISHED_MARKER).unlink(missing_ok=True)
