"""A converted folder is fit to upload."""

import shlex
import shutil

import pytest
from huggingface_hub import ModelCard
from huggingface_hub.utils import filter_repo_objects
from typer.testing import CliRunner

from sglang_laguna.cli.main import app
from sglang_laguna.convert.work.disk import in_gib
from sglang_laguna.storage import hub
from sglang_laguna.storage.checksums import read_checksums
from tests.convert.cases import convert

LEGAL = ["License.md", "licence", "Notice", "USE_POLICY.md", "MODEL_LICENSE", "LICENSES/MIT"]


def test_a_hub_models_legal_files_and_origin_are_kept(
    encoder, sources, text, tmp_path, out, monkeypatch
):
    remote = shutil.copytree(sources("qwen"), tmp_path / "remote")
    (remote / "LICENSES").mkdir()
    for name in [*LEGAL, "policy.pt"]:
        (remote / name).write_text(name)
    (remote / "README.md").write_text("---\nlicense: apache-2.0\nbase_model: us/older\n---\nHi")
    snapshot, asked = tmp_path / "models--us--tiny/snapshots/abc123", []

    def ask_hub(repo, revision, cache_dir, wanted, unwanted=()):
        asked.append(revision)
        names = [str(path.relative_to(remote)) for path in remote.rglob("*") if path.is_file()]
        for name in filter_repo_objects(names, allow_patterns=wanted, ignore_patterns=unwanted):
            (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
            if not (snapshot / name).exists():
                shutil.copy(remote / name, snapshot / name)
        return snapshot

    monkeypatch.setattr(hub, "_ask_hub", ask_hub)
    arguments = ["convert", "us/tiny", out, "--revision", "v2", "--bpw", 3.3, "--calibration", text]
    arguments += ["--tokens", 600, "--min-routed-tokens", 8]
    assert CliRunner().invoke(app, list(map(str, arguments))).exit_code == 0
    assert asked[0] == "v2" and set(asked[1:]) == {"abc123"}
    assert [(out / name).read_text() for name in LEGAL] == LEGAL
    assert not (snapshot / "policy.pt").exists()
    card = ModelCard.load(out / "README.md")
    assert (card.data.base_model, card.data.license) == ("us/tiny", "apache-2.0")
    size = in_gib(sum((out / name).stat().st_size for name in read_checksums(out)))
    launch = "sglang serve --model-path MODEL --moe-runner-backend laguna_hybrid"
    assert all(part in card.text for part in ("abc123", " --bpw 3.3`", size, launch))


@pytest.mark.parametrize(
    ("front", "fields"),
    [
        ("\ufeff---\r\nlicense: no\r\nlicense_name: 2.0\r\n---\r\n", ("no", "2.0")),
        ('---\nlicense: "a\\n---\\ngated: true"\n---\n', ("a\n---\ngated: true", None)),
        ("---\nlicense: [mit, other]\nlicense_name: {a: b}\n---\n", (["mit", "other"], None)),
        ("---\nlicense: [\n---\n", (None, None)),
        ("No front matter", (None, None)),
    ],
)
def test_the_sources_text_stays_text(sources, text, tmp_path, out, front, fields):
    name = "a: [b] `c`\n---\n<d>"
    folder = shutil.copytree(sources("qwen"), tmp_path / name)
    (folder / "README.md").write_bytes(front.encode())
    convert(folder, out, text, hot_layers="all")
    card = ModelCard.load(out / "README.md")
    assert (card.data.base_model, card.data.license, card.data.license_name) == (name, *fields)
    assert "gated" not in card.data and "<d>" not in card.text
    assert ("None could be read" in card.text) == (fields[0] is None)


def test_the_cards_settings_make_the_same_model_again(encoder, sources, text, out):
    convert(sources("qwen"), out, text, expert_gib=1.0, bits=2, keep_layers="1", compensate=True)
    options = (out / "README.md").read_text().split("| Settings | `")[1].partition("`")[0]
    arguments = ["convert", sources("qwen"), out, *shlex.split(options), "--calibration", text]
    arguments += ["--tokens", 600]
    assert "is finished" in CliRunner().invoke(app, list(map(str, arguments))).stdout
