"""Tables in the row format, in SGLang's own models."""

import os
from functools import partial
from importlib.metadata import version
from unittest import mock

import pytest
import torch

from sglang_laguna.errors import LagunaError
from sglang_laguna.testing.check import Reference, ask
from sglang_laguna.testing.network import free_port
from sglang_laguna.testing.tolerance import LOGPROB_LIMIT
from tests.backend.in_process import run_two_ranks
from tests.backend.models import edited_tensors
from tests.backend.test_pack_start import change_config as change_wrapper
from tests.models import recipes, writers
from tests.models.reloading import reloading
from tests.models.row_tables import pack_embedding, write_qwen
from tests.models.stand_ins import load_draft, worker
from tests.models.test_books_rules import change_config

in_sglang = pytest.mark.in_sglang


@pytest.fixture
def qwen(tmp_path):
    return write_qwen(tmp_path, mtp=True)


def module(model, ending):
    return next(it for name, it in model.named_modules() if name.endswith(ending))


def embedding_of(model):
    return module(model, "embed_tokens")


def assert_gives(layer, table, device="cpu"):
    """A rotation's sums may round a value the other way."""
    ids = torch.randperm(len(table), generator=torch.Generator().manual_seed(0)).view(-1, 4)
    torch.testing.assert_close(layer(ids.to(device)).cpu(), table[ids], rtol=2**-7, atol=1e-6)


def assert_packed(layer, share=1):
    packed = layer.weight.packed_rows
    assert len(packed.codes) <= share * layer.num_embeddings_padded
    assert layer.weight.nbytes <= packed.codes.nbytes * 1.1 < len(packed.codes) * packed.width


@in_sglang
def test_two_ranks_hold_halves_and_a_draft_borrows_the_embedding(qwen):
    cores = sorted(os.sched_getaffinity(0))
    os.environ["SGLANG_CPU_OMP_THREADS_BIND"] = f"{cores[0]}|{cores[-1]}"
    os.environ["SGLANG_NCCL_SO_PATH"] = "/nonexistent"
    (pack, tokens, ngrams), port = qwen, free_port()

    def run(rank):
        with worker(pack, "cpu", "--tp-size 2", rank, port) as runner:
            for ending, table in (("embed_tokens", tokens), (".ngram_embedding", ngrams)):
                assert_packed(layer := module(runner.model, ending), share=0.5)
                assert_gives(layer, table)
            draft = load_draft(runner).model
            draft.set_embed_and_head(*runner.model.get_embed_and_head())
            assert_gives(embedding_of(draft), tokens)

    run_two_ranks(run)


def check_host_table(qwen, device, arguments):
    """As SGLang uses it: gathered into a buffer of its own, ahead of the layer."""
    pack, _, ngrams = qwen
    with mock.patch("torch.cuda.Stream"), worker(pack, device, arguments) as runner:
        layer, ids = (
            module(runner.model, ".ngram_embedding"),
            torch.arange(len(ngrams)).view(-1, 16),
        )
        assert layer.weight.is_cpu and layer.weight.nbytes < ngrams.nbytes / 4
        assert_gives(layer, ngrams, device)
        out = layer.allocate_output((len(ids), 16 * layer.embedding_dim), device)
        layer.gather(ids.to(device), out=out.view(len(ids), 16, -1))
        assert torch.equal(out.cpu(), ngrams[ids].flatten(1))
    return layer


@in_sglang
def test_a_table_in_a_file(qwen, tmp_path):
    arguments = f"--ple-offload-backend file --ple-offload-dir {tmp_path / 'tables'}"
    check_host_table(qwen, "cpu", f"--ple-offload-embedding {arguments}")
    (file,) = (tmp_path / "tables").rglob("*.bin")
    assert file.stat().st_size < qwen[2].nbytes / 4


class Store:
    """Stands in for Mooncake's."""

    def initialize(self, rows):
        self.rows = torch.cat([rows, torch.zeros_like(rows[:1])])

    def lookup(self, ids):
        return self.rows[ids]


@in_sglang
@pytest.mark.skipif(version("sglang").startswith("0."), reason="needs SGLang 1.0.1")
def test_a_table_in_sglangs_row_store(qwen):
    with mock.patch("sglang.srt.mem_cache.engram.embedding.create_storage", lambda _: Store()):
        assert not check_host_table(qwen, "cpu", "--enable-hi-engram").weight.numel()


def replayed(layer, ids):
    """Captured on other ids."""
    buffer, graph = torch.zeros_like(ids), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer(buffer)
    buffer.copy_(ids)
    graph.replay()
    return out.clone()


@pytest.mark.gpu
@in_sglang
@pytest.mark.parametrize("place", ["--ple-offload-embedding", "--no-ple-offload-embedding"])
def test_lookups_in_a_graph(qwen, place):
    pack, tokens, ngrams = qwen
    with worker(pack, "cuda", place) as runner:
        for ending, table in (("embed_tokens", tokens), (".ngram_embedding", ngrams)):
            assert_packed(layer := module(runner.model, ending))
            is_on_host = table is ngrams and "--no" not in place
            assert layer.weight.packed_rows.codes.is_cpu == is_on_host
            assert_gives(partial(replayed, layer), table, "cuda")


@in_sglang
@pytest.mark.thorough
@pytest.mark.parametrize(
    ("changes", "sizes"),
    [
        ({"ngram_vocab_size_base": 50}, r"\[\d+, 160\], but config.json makes that \[\d+, 160\]"),
        ({"ple_embed_dim": 16 * 128}, r"160\], but config.json makes that \[\d+, 128\]"),
    ],
)
def test_a_table_of_another_size_is_refused(qwen, changes, sizes):
    change_config(qwen[0], changes)
    with pytest.raises(LagunaError, match=sizes), worker(qwen[0], "cpu"):
        pass


@in_sglang
@pytest.mark.thorough
def test_an_embedding_of_another_vocabulary_is_refused(qwen):
    with edited_tensors(qwen[0]) as tensors:
        (name,) = (name for name in tensors if name.endswith("embed_tokens.trellis"))
        tensors[name] = torch.cat([tensors[name]] * 2)
    sizes = rf"\[{2 * recipes.VOCAB}, \d+\], but config.json"
    with pytest.raises(LagunaError, match=sizes), worker(qwen[0], "cpu"):
        pass


@pytest.fixture
def with_embedding(request, tmp_path):
    pack, twin, _ = writers.write_family(request.param, "stock", tmp_path)
    return pack, twin, pack_embedding(pack, twin if request.param == "glm4_moe" else None)


def of(*families, usual=()):
    cases = [pytest.param(it, marks=() if it in usual else pytest.mark.thorough) for it in families]
    return pytest.mark.parametrize("with_embedding", cases, indirect=True)


@in_sglang
@of(*recipes.SERVED, usual=["deepseek_v4"])
def test_every_familys_embedding_stays_packed_unless_the_head_is_tied_to_it(with_embedding):
    pack, _, tokens = with_embedding
    with reloading(pack) as loader:
        layer = embedding_of(loader.target.model)
        if loader.spec.ties_head:
            torch.testing.assert_close(layer.weight[: len(tokens)], tokens)
        else:
            assert_gives(layer, tokens)
            assert_packed(layer)


@in_sglang
@pytest.mark.thorough
@pytest.mark.parametrize("is_tied", [False, True])
def test_an_embedding_is_decoded_if_the_wrapper_ties_the_head_to_it(qwen, is_tied):
    pack, tokens, _ = qwen
    change_config(pack, {"tie_word_embeddings": not is_tied})  # the text model's, which loses
    change_wrapper(pack, tie_word_embeddings=is_tied)
    with worker(pack, "cpu") as runner:
        layer = embedding_of(runner.model)
        assert (runner.model.lm_head is layer) == is_tied
        if is_tied:
            torch.testing.assert_close(layer.weight[: len(tokens)], tokens)
        else:
            assert_packed(layer)


@in_sglang
@of("glm4_moe")
def test_an_embedding_that_an_adapter_may_change_is_decoded(with_embedding):
    arguments = "--enable-lora --max-lora-rank 8 --lora-target-modules embed_tokens"
    with mock.patch("sglang.srt.model_executor.model_runner.LoRAManager") as manager:
        manager.return_value.target_modules = {"embed_tokens"}
        with worker(with_embedding[0], "cpu", arguments) as runner:
            assert torch.equal(
                embedding_of(runner.model).weight[: recipes.VOCAB], with_embedding[2]
            )


@pytest.mark.server
@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.thorough), pytest.param("cuda", marks=pytest.mark.gpu)],
)
@of("glm4_moe", usual=["glm4_moe"])
def test_a_server_with_a_packed_embedding(with_embedding, device, serve):
    pack, twin, _ = with_embedding
    server = serve(pack, device, "--skip-tokenizer-init")
    server.wait_for()
    assert Reference(twin).median_error(ask(server)) < LOGPROB_LIMIT
