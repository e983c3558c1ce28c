"""What the bare command means, and the text that it calibrates on."""

import base64
import json
import shutil
import time
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

from benchmarks.quality.held_out import TEXT
from sglang_laguna.cli.main import app
from sglang_laguna.convert import pipeline
from sglang_laguna.convert.data import defaults
from sglang_laguna.convert.data.text import read_documents
from sglang_laguna.convert.data.tokens import Tokenizer, load_tokenizer, token_rows
from sglang_laguna.convert.options import Stage
from sglang_laguna.convert.request import Request
from sglang_laguna.convert.settings import CalibrationOptions, PlanOptions, PlanSettings
from sglang_laguna.convert.sources.source import Source
from sglang_laguna.convert.stages.plan_rates import sensitivities
from sglang_laguna.convert.work.folder import LayerStats, Sensitivity, Work
from sglang_laguna.errors import LagunaError
from sglang_laguna.storage.files import read_json, write_json
from tests.convert.cases import LAGUNA
from tests.models.test_tools import publish


def resolved(recorded=None, **options):
    return PlanOptions(**options).resolve(LAGUNA.spec, recorded)


def test_no_size_means_tr3s_size_by_rates():
    assert resolved() == resolved(bpw=3.375, linear_bits=6, compensate=True, hedge=True)
    assert resolved().half_rates and not resolved(tier="TR3").half_rates
    assert resolved(hot_layers="1").bpw == resolved(rates="3,4").bpw == 3.375
    assert resolved(tier="TR3").compensate and resolved(expert_gib=1.0).compensate


def test_all_hot_is_still_ordinary_nvfp4():
    assert resolved(hot_layers="all") == resolved(hot_layers="all", tier="TR3", compensate=True)
    assert resolved(hot_layers="2", keep_layers="1").tier == "TR3"


@pytest.mark.parametrize(
    ("begun", "repeated"),
    [
        (PlanSettings("TR3", None, 3, [], [], 256), {"tier": "TR3"}),
        (PlanSettings(None, None, 0, [], [], 256, 3.0, compensate=True), {"bpw": 3.0}),
    ],
)
def test_what_was_begun_under_earlier_defaults_keeps_them(begun, repeated):
    assert resolved(begun) == resolved(begun, **repeated) == begun
    assert begun.options().resolve(LAGUNA.spec) == begun


def test_hedging_lifts_the_experts_that_calibration_seldom_needed():
    def layer(*values):
        found = Sensitivity(torch.tensor(values, dtype=torch.float64), None)
        stats = LayerStats([1] * 3, [999] * 3, 1, [1] * 3)
        return SimpleNamespace(sensitivity=lambda: {"front": found}, stats=lambda: stats)

    layers = layer(0, 1, 2), layer(2, 4, 900)
    assert sensitivities(layers, resolved()).flatten().tolist() == [3, 4, 5, 5, 7, 903]
    assert sensitivities(layers, resolved(hedge=False)).flatten().tolist() == [0, 1, 2, 2, 4, 900]


def with_template(source, folder, template):
    shutil.copytree(source, folder)
    settings = read_json(folder / "tokenizer_config.json") | {"chat_template": template}
    write_json(folder / "tokenizer_config.json", settings)
    return Source(folder)


def decoded_rows(source, count):
    prose = defaults.corpus_documents(held_out=False)
    rows = defaults.mixed_draw(Tokenizer(source), prose, count).rows()
    assert len(torch.cat(rows)) == count
    return load_tokenizer(source.folder).batch_decode(rows)


def test_three_rows_in_eight_are_chats_and_each_begins_with_a_document(sources, corpus):
    rows = decoded_rows(Source(sources()), 16 * 256)
    of_chats = [row.startswith(("user: ", "system: ")) for row in rows]
    assert sum(of_chats) == 6 and of_chats[0]
    starts = {it[:50] for it in defaults.corpus_documents(held_out=False)}
    assert all(is_chat or row[:50] in starts for row, is_chat in zip(rows, of_chats, strict=True))


@pytest.mark.parametrize("template", [None, "{{ raise_exception('roles must alternate') }}"])
def test_without_a_template_that_takes_them_chats_are_plain(sources, corpus, tmp_path, template):
    source = with_template(sources(), tmp_path / "model", template)
    assert decoded_rows(source, 300)[0].startswith(("User: ", "System: "))
    assert all(isinstance(it, str) for it in defaults.chats(Tokenizer(source), held_out=False))


def test_mistrals_own_tokenizer_file_does_not_hide_the_template(sources, tmp_path):
    shutil.copytree(sources(), folder := tmp_path / "model")
    write_json(folder / "config.json", {"model_type": "mistral3"})
    write_json(folder / "tekken.json", {})
    assert load_tokenizer(folder).chat_template == load_tokenizer(sources()).chat_template


def test_kimis_text_is_cut_into_words_as_its_own_code_cuts_it(tmp_path):
    folder = publish("kimi_k25", tmp_path)
    for file in folder.glob("tokenizer*"):
        file.unlink()
    # Each pair would merge, but for a cut between its two.
    merged = [b"lC", b" " + "汉".encode()[:1], b"t'"]
    ranks = enumerate([*(bytes([byte]) for byte in range(256)), *merged])
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in ranks)
    (folder / "tiktoken.model").write_text("".join(lines))
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "TikTokenTokenizer"})
    tokens = Tokenizer(Source(folder)).tokens("camelCase 汉 it's", 99)
    assert tokens == [*"camelCase 汉 i".encode(), 258, ord("s")]


def test_a_template_that_names_the_day_draws_the_same_on_any_day(sources, tmp_path):
    source = with_template(sources(), tmp_path / "model", "{{ strftime_now('%f') }}")
    (path := tmp_path / "a.json").write_text('{"messages": [{"role": "user", "content": "a"}]}')
    (first,) = token_rows(source, read_documents(path), 9)
    time.sleep(0.001)
    assert torch.equal(first, token_rows(source, read_documents(path), 9)[0])


def test_evaluation_text_and_licences_stay_out_of_calibration(sources, corpus):
    seen, unseen = (defaults.corpus_documents(held_out=it) for it in (False, True))
    assert (len(seen), len(unseen)) == (36, 4) and not set(seen) & set(unseen)
    tokenizer = Tokenizer(source := Source(sources()))
    seen, unseen = (
        {json.dumps(chat.messages) for chat in defaults.chats(tokenizer, held_out=it)}
        for it in (False, True)
    )
    assert len(seen) > 6 * len(unseen) > 0 and not seen & unseen
    licences = "".join(read_documents(TEXT / "licences.jsonl"))
    (corpus / "code.utf8").write_text(licences * 3)  # most passages then begin in the middle of one
    assert not any(row[:60] in licences for row in decoded_rows(source, 48 * 256))


def test_a_few_tokens_draw_on_many_passages(sources, corpus, monkeypatch):
    monkeypatch.setattr(defaults, "_EXCERPT", 60)
    starts = [it[:50] for it in defaults.corpus_documents(held_out=False)]
    few = "".join(decoded_rows(Source(sources()), 3 * 256))
    assert sum(it in few for it in starts) == 8  # two rows of prose
    decoded_rows(Source(sources()), 48 * 256)  # more than such excerpts would fill


def calibrate(source, out, **options):
    calibration = CalibrationOptions(**options)
    pipeline.convert(Request(str(source), out, calibration, stage=Stage.CALIBRATE))
    return Work(out / "work")


def test_what_was_begun_on_the_corpus_alone_goes_on_with_it(sources, corpus, out):
    source = Source(sources("qwen"))
    work = calibrate(source.folder, out, tokens=300, chats=False)
    earlier = token_rows(source, defaults.corpus_documents(held_out=False), 300)
    assert torch.equal(torch.cat(work.tokens()), torch.cat(earlier))
    for path in (work.tokens_path, work.layer(1).gradients_path):  # as format 2 left it
        path.unlink()
    assert torch.equal(torch.cat(calibrate(source.folder, out).tokens()), torch.cat(earlier))
    with pytest.raises(LagunaError, match="text differs"):
        calibrate(source.folder, out, chats=True)


def test_chats_are_not_mixed_into_a_file(sources, text, out):
    with pytest.raises(LagunaError, match="are for the default text"):
        calibrate(sources("qwen"), out, file=text, chats=True)


def test_the_bare_command_and_eval_fill_in_the_card(encoder, sources, corpus, tmp_path, out):
    def run(*arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)))
        assert result.exit_code == 0, result.exception
        return result.stdout

    source, card = sources("qwen"), out / "README.md"
    run("convert", source, out, "--tokens", 600, "--min-routed-tokens", 1)
    before = card.read_text()
    assert read_json(out / "config.json")["quantization_config"]["bits"] == 3.375
    for part in (
        *("| Routed experts | 3.375: ", "| Head | 6 |", "| Embeddings and the rest | As in"),
        *("600 tokens of exllamav3's corpus and", "| Loads in | SGLang, with sglang-laguna |"),
        "Not measured.",
    ):
        assert part in before

    options = "--reference", source, "--tokens", 900
    lines = run("eval", source, out, *options, "--json", "--no-card").splitlines()
    itself, ours = map(json.loads, lines)
    assert list(ours["kinds"]) == ["chat", "web", "wiki"] and itself["difference"] is None
    assert sum(it["tokens"] for it in ours["kinds"].values()) == ours["tokens"]
    for it in (ours, *ours["kinds"].values()):  # the first's KL is zero
        wanted = {"kl": it["kl_divergence"], "standard_error": it["kl_standard_error"]}
        assert it["difference"] == pytest.approx(wanted, abs=1e-6) and it["kl_divergence"] > 1e-3
    run("eval", out, "--reference", sources("padded"), "--tokens", 9)
    assert card.read_text() == before

    assert "+0.00000 ± 0.00000" in run("eval", out, out, *options)
    after = card.read_text()
    assert f"| chat | 300 | {ours['kinds']['chat']['kl_divergence']:.5f} ± " in after
    assert after.count("| chat |") == 1 and "first's" not in after
    assert after.partition("## Quality")[0] == before.partition("## Quality")[0]
