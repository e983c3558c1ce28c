"""Embeddings and n-gram tables in exllamav3's row format, as the commands see them."""

import pytest
import torch

from sglang_laguna.checkpoint import rows as stored_rows
from sglang_laguna.checkpoint.hybrid import open_checkpoint
from sglang_laguna.checkpoint.preview import Preview
from sglang_laguna.cli import build, inspect
from sglang_laguna.environment import LINEARS_SETTING
from sglang_laguna.fit.others import checkpoint_weights
from sglang_laguna.ops import jit
from sglang_laguna.reports.verify import check_table, verify
from tests.checkpoint import packs
from tests.checkpoint.test_tables import ENGRAM, PLE, SCALE, SHARDS, write
from tests.ops.tables import decoded, ngram_table, token_table

HASHER = PLE.rpartition(".")[0]
NGRAMS, CODES = ngram_table(256, 160, 3, starts=[0, 101])
HASHES = {
    "head_offsets": NGRAMS.starts,
    "head_vocab_sizes": torch.tensor([101, 103]),
    "layer_multipliers": torch.tensor([3, 5, 7]),
}
PARTS = {f"shard_{at}.trellis": part.clone() for at, part in enumerate(CODES.split(100))}
TABLE = HASHES | PARTS | {"head_bias": NGRAMS.bias}
EMBEDDING = "mtp.embed_tokens"  # the model's own would call for a whole model
TOKENS, TOKEN_CODES = token_table(40, packs.HIDDEN, 5)
ROWS = {f"{EMBEDDING}.trellis": TOKEN_CODES, f"{EMBEDDING}.signs": TOKENS.signs}


def write_table(folder, changes=None, others=None, **config):
    """`None` removes a tensor."""
    table = {f"{PLE}.{key}": it for key, it in (TABLE | (changes or {})).items()} | (others or {})
    return write(
        folder, "qwen4_exp", {n: it for n, it in table.items() if it is not None}, **config
    )


def changed(tensor, place, value):
    tensor = tensor.clone()
    tensor[place] = value
    return tensor


@pytest.mark.parametrize("changes", [{}, dict.fromkeys(PARTS) | {"trellis": CODES}])
def test_a_ranks_rows_are_read_across_parts(tmp_path, monkeypatch, changes):
    monkeypatch.setattr(stored_rows, "_READ_BYTES", 2000)
    table = open_checkpoint(write_table(tmp_path, changes)).layout.rows[PLE]
    assert (table.shape, table.bits) == ((256, 160), 3)
    table.read_into(share := torch.empty_like(CODES[:130]), 90)
    assert torch.equal(share, CODES[90:220])
    assert torch.equal(table.decode("cpu", torch.float32), decoded(NGRAMS, CODES))


def test_sglang_gets_the_hashes_and_nothing_of_the_sources_table(tmp_path):
    stale = SHARDS | SCALE | {f"{HASHER}.layer_multipliers": torch.tensor([1, 1, 1])}
    folder = write_table(tmp_path, others=stale, ple_embedding_dtype="float8_e4m3fn")
    checkpoint = open_checkpoint(folder)
    given = dict(checkpoint.tensors.stream(checkpoint.layout.other_names, True))
    del given["model.norm.weight"]
    assert {name.removeprefix(HASHER): it.tolist() for name, it in given.items()} == {
        ".ngram_heads_offsets": [0, 101],
        ".ngram_heads_vocab_sizes": [101, 103],
        ".layer_multipliers": [3, 5, 7],
    }


@pytest.mark.parametrize(
    ("changes", "others", "cause"),
    [
        ({"shard_1.trellis": None}, {}, "shard_1.trellis' is missing"),
        ({"trellis": CODES}, {}, "shard_3.trellis' is missing"),
        ({"head_bias": None}, {}, "head_bias' is missing"),
        ({"head_bias": NGRAMS.bias.float()}, {}, "must be float16 [heads, width]"),
        ({"head_bias": torch.ones(2, 128).half()}, {}, "hold 128 values at no rate"),
        ({"head_offsets": torch.tensor([0])}, {}, "must be int64 [2]"),
        ({"shard_2.trellis": CODES[:56, :21].clone()}, {}, "must be int16 [56, 31]"),
        ({}, {f"{EMBEDDING}.trellis": TOKEN_CODES}, "signs' is missing"),
        ({}, ROWS | {f"{EMBEDDING}.signs": torch.ones(9, 256).half()}, "must be float16"),
        ({}, {"model.visual.pos_embed.trellis": CODES}, "only a token embedding or"),
    ],
)
def test_the_headers_show(tmp_path, refused, changes, others, cause):
    write_table(tmp_path, changes, others)
    for read in (lambda: open_checkpoint(tmp_path), Preview(tmp_path).checkpoint):
        with refused(cause):
            read()


def test_deepseeks_table_in_the_row_format_is_refused(tmp_path, refused):
    with refused("engram.embed.trellis", "source model's"):
        open_checkpoint(
            write(tmp_path, "deepseek_v41", ENGRAM | {"layers.0.engram.embed.trellis": CODES})
        )


@pytest.mark.parametrize(
    ("changes", "others", "cause"),
    [
        ({"shard_2.trellis": None}, {}, "a part is missing"),
        ({"head_offsets": torch.tensor([0, 100])}, {}, "does not add up"),
        ({"head_bias": changed(NGRAMS.bias, 1, torch.nan)}, {}, "is not finite"),
        ({"shard_1.trellis": changed(CODES[:100], (7, 0), 0x7C00)}, {}, "scale that is not finite"),
        ({"shard_1.trellis": changed(CODES[:100], slice(20, 90), 0)}, {}, "run of zeros"),
        ({}, ROWS | {f"{EMBEDDING}.signs": changed(TOKENS.signs, 0, 0)}, "only 1 and -1"),
    ],
)
def test_reading_shows(tmp_path, refused, changes, others, cause):
    with refused(cause):
        list(verify(str(write_table(tmp_path, changes, others)), device="cpu"))


@pytest.mark.parametrize(
    ("config", "setting", "is_packed"),
    [
        ({}, "packed", True),
        ({}, "decoded", False),
        ({"tie_word_embeddings": True}, "packed", False),
    ],
)
def test_inspect_and_fit_count_what_a_server_holds(
    tmp_path, run_command, monkeypatch, config, setting, is_packed
):
    monkeypatch.setenv(LINEARS_SETTING, setting)
    said = run_command(inspect.command, write_table(tmp_path, others=ROWS, **config)).stdout
    assert f"{PLE}, 256 rows of 160 at 3 bits, stays packed" in said
    assert f"at 5 bits, {'stays packed' if is_packed else 'is decoded'}" in said
    held = {it.name: it.nbytes for it in checkpoint_weights(open_checkpoint(tmp_path))}
    assert held[f"{PLE}.weight"] == CODES.nbytes + NGRAMS.bias.nbytes
    packed = TOKEN_CODES.nbytes + TOKENS.signs.nbytes
    assert held[f"{EMBEDDING}.weight"] == (packed if is_packed else 2 * 40 * packs.HIDDEN)


def test_build_compiles_the_lookup(tmp_path, run_command, monkeypatch):
    monkeypatch.setattr(jit, "require_compiler", lambda arch: None)
    monkeypatch.setattr(jit, "library_for", str)
    assert (
        "sm_120 (tables)" in run_command(build.command, write_table(tmp_path), "--arch", 120).stdout
    )


def test_a_table_is_in_the_fingerprint(tmp_path):
    other = {"shard_0.trellis": CODES[100:200].clone()}
    folders = (write_table(tmp_path / "a"), write_table(tmp_path / "b", other))
    assert len({open_checkpoint(folder).layout.fingerprint for folder in folders}) == 2


@pytest.mark.gpu
def test_verify_runs_the_kernel(tmp_path, monkeypatch):
    monkeypatch.setattr("sglang_laguna.reports.verify._TABLE_SAMPLE", 35)
    for module, table in open_checkpoint(write_table(tmp_path, others=ROWS)).layout.rows.items():
        assert check_table(module, table, torch.device("cuda", 0), torch.bfloat16).passed
