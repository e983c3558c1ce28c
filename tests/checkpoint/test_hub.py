"""Hub ids, through the real client against a hub on the loopback interface."""

import hashlib
import json
import shutil
import socket
import threading
from collections import Counter
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest
import torch
from huggingface_hub import constants, snapshot_download

from sglang_laguna.checkpoint.hybrid import open_checkpoint
from sglang_laguna.checkpoint.layouts.published.settings import TAIL_DIR, TIER
from sglang_laguna.checkpoint.preview import preview
from sglang_laguna.cli import inspect, verify
from sglang_laguna.storage.checksums import file_digest
from sglang_laguna.storage.hub import fetch_model
from sglang_laguna.storage.tensor_folder import TensorFolder
from sglang_laguna.testing.writers import write_hybrid
from tests.checkpoint import packs
from tests.checkpoint.test_layouts import error

REPO = "owner/hybrid"
OLD, NEW = "a" * 40, "b" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        api = path.startswith("/api/models/")
        owner, name, *rest = path.removeprefix("/api/models").strip("/").split("/", 4)
        revision = rest[1] if rest else "main"
        commit = hub.main if revision == "main" else revision
        if f"{owner}/{name}" != REPO or commit not in hub.commits:
            return self.reply(b"{}", 404, {"X-Error-Code": "RepoNotFound"})
        files = hub.commits[commit]
        if not api:
            if self.command == "GET":
                hub.downloads.append((commit, rest[2]))
            etag = hashlib.sha256(files[rest[2]]).hexdigest()  # as of every large file
            headers = {"X-Repo-Commit": commit, "ETag": f'"{etag}"'}
            data, status = files[rest[2]], 200
            if (wanted := self.headers["Range"]) and not getattr(hub, "ignores_ranges", False):
                data, status = data[: int(wanted.removeprefix("bytes=0-")) + 1], 206
            if self.command == "GET":
                vars(hub).setdefault("sent", Counter())[rest[2]] += len(data)
            if self.command == "GET" and wanted and getattr(hub, "cuts", None):
                kept, is_announced = hub.cuts.pop()
                headers |= {"Content-Length": len(data)} if is_announced else {}
                data = data[:kept]
            return self.reply(data, status, headers)
        if getattr(hub, "busy", {}).get(kind := "tree" if rest[:1] == ["tree"] else "info"):
            hub.busy[kind] -= 1
            return self.reply(b"{}", 429, {"Retry-After": 7})
        if rest[:1] == ["tree"]:
            answer = [
                {"type": "file", "path": file, "size": len(data), "oid": digest(data)}
                for file, data in files.items()
            ]
        else:
            answer = {"id": REPO, "sha": commit, "siblings": [{"rfilename": f} for f in files]}
            hub.main = hub.next_main or hub.main
        return self.reply(json.dumps(answer).encode(), 200, {})

    do_HEAD = do_GET

    def reply(self, body, status, headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture(scope="module")
def commits(model, tmp_path_factory):
    """Two revisions with different weights, each with both tiers over a full base."""
    commits = {}
    for seed, commit in enumerate((OLD, NEW)):
        folder = tmp_path_factory.mktemp("repo")
        for tier in ("TR2", "TR3"):
            write_hybrid(replace(model, tier=tier, seed=seed), folder, compact=False)
        files = [path for path in folder.rglob("*") if path.is_file()]
        commits[commit] = {str(path.relative_to(folder)): path.read_bytes() for path in files}
    return commits


@pytest.fixture
def hub(commits, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.socket.listen(64)
    server.commits, server.main, server.next_main, server.downloads = commits, OLD, None, []
    server.busy, server.cuts = Counter(), []
    endpoint = f"http://127.0.0.1:{server.server_port}"
    overrides = {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }
    for name, value in overrides.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv(TIER, "TR3")
    resolve = socket.getaddrinfo

    def only_the_mock(host, port, *arguments):
        assert (host, port) == server.server_address
        return resolve(host, port, *arguments)

    monkeypatch.setattr(socket, "getaddrinfo", only_the_mock)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def downloaded(hub, part):
    return [name for _, name in hub.downloads if part in name]


def test_only_the_chosen_tier_is_fetched_at_one_commit_while_main_moves(hub, model):
    hub.next_main = NEW
    checkpoint = open_checkpoint(REPO)
    assert hub.main == NEW
    assert {commit for commit, _ in hub.downloads} == {OLD} == {checkpoint.model_dir.name}
    assert (len(downloaded(hub, "/tr3/")), downloaded(hub, "/tr2/")) == (12, [])
    found, expected = checkpoint.read_layer(1).tail[0], model.layer_weights(1).tail[0]
    assert torch.equal(found.up.trellis[found.ids.index(expected.ids[0])], expected.up.trellis[0])


def test_a_second_start_fetches_only_what_is_missing_and_a_third_works_offline(hub, monkeypatch):
    checkpoint = open_checkpoint(REPO)
    lost = max(checkpoint.layout.tail_dir.rglob("expert-*"))
    lost.resolve().unlink()
    lost.unlink()
    hub.downloads.clear()
    open_checkpoint(REPO)
    assert hub.downloads == [(OLD, str(lost.relative_to(checkpoint.model_dir)))]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_checkpoint(REPO).model_dir.name == OLD


def test_dummy_weights_fetch_no_tensors_and_follow_revision_and_cache_dir(hub, tmp_path):
    checkpoint = open_checkpoint(REPO, revision=NEW, cache_dir=str(tmp_path / "x"), weights=False)
    assert checkpoint.model_dir.name == NEW and checkpoint.model_dir.is_relative_to(tmp_path / "x")
    assert downloaded(hub, "safetensors") == []


def test_a_local_tail_serves_a_base_from_the_hub(hub, pristine, monkeypatch):
    monkeypatch.setenv(TAIL_DIR, str(pristine / "tail"))
    assert open_checkpoint(REPO).layout.tail_dir == pristine / "tail"
    assert (len(downloaded(hub, "model-")), downloaded(hub, "expert-")) == (3, [])


def test_several_maps_are_refused_before_any_weights_are_fetched(hub, monkeypatch, refused):
    monkeypatch.delenv(TIER)
    with refused("several tier maps", TIER):
        open_checkpoint(REPO)
    assert downloaded(hub, "safetensors") == []


def test_an_unknown_repository_is_refused(hub, refused):
    with refused("owner/typo: there is no such folder", "404"):
        open_checkpoint("owner/typo")


def test_a_source_model_comes_with_its_tokenizer_and_without_subfolders(hub, commits):
    folder = fetch_model(REPO)
    assert {path.name for path in folder.iterdir()} == {n for n in commits[OLD] if "/" not in n}


def test_a_cache_that_an_older_client_filled_works_offline(hub, monkeypatch, tmp_path):
    open_checkpoint(REPO)
    (trees,) = (tmp_path / "cache").glob("*/trees")
    shutil.rmtree(trees)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_checkpoint(REPO).read_layer(1).tail
    assert open_checkpoint(REPO, revision=OLD).model_dir.name == OLD


def publish(hub, folder, **more):
    files = filter(Path.is_file, folder.rglob("*"))
    hub.commits = {OLD: {str(it.relative_to(folder)): it.read_bytes() for it in files} | more}


def test_a_pack_loads_from_the_hub(hub, tmp_path):
    pack = packs.sliced_with_hot()
    publish(hub, pack.write(tmp_path / "pack"))
    assert error(pack, REPO) < 1e-5


def test_a_main_branch_that_holds_only_a_readme_names_the_flag(hub, refused):
    hub.commits = {OLD: {"README.md": b"See the branches."}}
    with refused(REPO, "--revision"):
        open_checkpoint(REPO)


def test_another_container_is_refused_before_any_weights_are_fetched(hub, tmp_path, refused):
    publish(hub, packs.experts_only().write(tmp_path / "pack"), **{"experts/exlr8-layer-3": b"x"})
    with refused("EXLR8"):
        open_checkpoint(REPO)
    assert downloaded(hub, "safetensors") == downloaded(hub, "exlr8") == []


def test_an_unknown_model_is_refused_before_any_weights_are_fetched(hub, tmp_path, refused):
    publish(hub, packs.experts_only(model_type="dbrx").write(tmp_path / "pack"))
    with refused("'dbrx'", "glm5_next", "olmoe"):
        open_checkpoint(REPO)
    assert downloaded(hub, "safetensors") == []


def publish_pack(hub, name):
    folder = packs.GOLDEN / "packs" / name
    hub.commits = {**hub.commits, NEW: {path.name: path.read_bytes() for path in folder.iterdir()}}
    return folder


@pytest.mark.parametrize("ignores_ranges", [False, True])
def test_inspect_reads_only_the_headers_of_a_revision(hub, run_command, tmp_path, ignores_ranges):
    folder, hub.ignores_ranges = publish_pack(hub, "qwen3-mixed"), ignores_ranges
    result = run_command(inspect.command, REPO, "--json", "--revision", NEW)
    whole = json.loads(run_command(inspect.command, folder, "--json").stdout)
    assert json.loads(result.stdout) == whole | {"headers_only": True, "fingerprint": None}
    assert "\r" not in result.stderr
    header = 8 + int.from_bytes(hub.commits[NEW]["model.safetensors"][:8], "little")
    assert ignores_ranges or hub.sent["model.safetensors"] == 8 + header
    assert not list((tmp_path / "cache").rglob("*.safetensors"))


def test_inspect_leaves_open_what_only_the_values_tell(hub, run_command):
    publish_pack(hub, "laguna-mul1")
    report = json.loads(run_command(inspect.command, REPO, "--json", "--revision", NEW).stdout)
    assert {layer["up_scale"] for layer in report["layers"]} == {None}


def test_a_published_checkpoint_is_inspected_without_its_tail(hub, pristine, run_command):
    text = run_command(inspect.command, REPO).stdout
    assert f"{REPO}/tail/laguna-tr3-tier-map.json" in text and "only the shards' headers" in text
    assert downloaded(hub, "expert-") == []
    memory = [
        json.loads(run_command(inspect.command, it, "--json").stdout)["memory"]
        for it in (REPO, pristine)
    ]
    assert memory[0] == memory[1]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:100], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "not a safetensors file"),
    ],
)
def test_a_bad_shard_on_the_hub_is_refused_by_its_name_there(hub, refused, damage, cause):
    publish_pack(hub, "qwen3-mixed")
    hub.commits[NEW]["model.safetensors"] = damage(hub.commits[NEW]["model.safetensors"])
    with refused(f"{REPO}/model.safetensors: ", cause), preview(REPO, NEW) as found:
        found.checkpoint()
    assert not found.folder.exists()


def test_headers_come_from_the_cache_where_it_has_them(hub, monkeypatch):
    expected = open_checkpoint(REPO).expert_bytes()
    hub.downloads.clear()
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        with preview(REPO) as found:
            assert found.checkpoint(needs_shards=True).expert_bytes() == expected
    assert hub.downloads == []


def test_a_look_at_a_newer_commit_leaves_an_offline_server_its_weights(hub, monkeypatch):
    open_checkpoint(REPO)
    hub.main = NEW
    with preview(REPO) as found:
        assert found.snapshot.commit == NEW
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_checkpoint(REPO).model_dir.name == OLD


def test_verify_takes_a_revision_but_not_for_a_folder(hub, pristine, run_command, refused):
    result = run_command(verify.command, REPO, "--device", "cpu", "--layer", 1, "--revision", NEW)
    assert result.exit_code == 0 and {commit for commit, _ in hub.downloads} == {NEW}
    with refused("--revision is for a hub id"):
        run_command(verify.command, pristine, "--revision", NEW)


@pytest.fixture
def waits(monkeypatch):
    waits = []
    monkeypatch.setattr("sglang_laguna.storage.retries.time", SimpleNamespace(sleep=waits.append))
    return waits


def previewed_bytes():
    with preview(REPO) as found:
        return found.checkpoint(needs_shards=True).expert_bytes()


@pytest.mark.parametrize("kind", ["info", "tree"])
@pytest.mark.parametrize("read", [previewed_bytes, lambda: open_checkpoint(REPO).expert_bytes()])
def test_a_busy_hub_is_asked_again_when_it_says(hub, tmp_path, waits, kind, read):
    publish(hub, folder := packs.experts_only(128).write(tmp_path / "pack"))
    hub.busy[kind] = 1
    assert read() == open_checkpoint(folder).expert_bytes() and waits == [7]


def test_a_hub_that_stays_busy_is_not_called_a_missing_folder(hub, waits, refused):
    hub.busy["info"] = 99
    with refused(f"{REPO}: the hub failed 6 times", "429"):
        open_checkpoint(REPO)
    assert waits == [7, 7, 7, 8, 16]


@pytest.mark.parametrize("is_announced", [False, True])
def test_a_header_that_is_cut_short_is_fetched_again(hub, tmp_path, waits, is_announced):
    publish(hub, folder := packs.experts_only(128).write(tmp_path / "pack"))
    hub.cuts = [(5, is_announced)] * 3
    assert previewed_bytes() == open_checkpoint(folder).expert_bytes() and len(waits) == 3


@pytest.mark.parametrize("form", ["id", "offline", "snapshot", "local-dir"])
def test_a_download_is_held_against_the_hubs_hashes(hub, tmp_path, monkeypatch, refused, form):
    publish(hub, packs.experts_only(128).write(tmp_path / "pack"))
    folder = snapshot_download(REPO, local_dir=tmp_path / "here" if form == "local-dir" else None)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", form == "offline")
    model = REPO if form in ("id", "offline") else folder
    shard = packs.zero(open_checkpoint(model).tensors["model.norm.weight"])
    with refused(shard, "SHA-256 differs"):
        open_checkpoint(model)


def test_a_remedy_for_the_hubs_cache_can_be_followed(hub, tmp_path, refused):
    folder = packs.experts_only(128).write(tmp_path / "pack")
    publish(hub, folder)
    shard = packs.zero(open_checkpoint(REPO).tensors["model.norm.weight"])
    with refused(f"delete {shard.resolve()},"):
        open_checkpoint(REPO)
    shard.resolve().unlink()
    shards = open_checkpoint(REPO).layout.shards
    sums = [file_digest(it) for it in shards[:-1]] + ["0" * 64]
    stale = "".join(f"{digest}  {it.name}\n" for digest, it in zip(sums, shards, strict=True))
    (shard.parent / "SHA256SUMS").write_text(stale)
    with refused("--local-dir"):
        open_checkpoint(REPO)


def test_shards_in_subfolders_are_fetched_and_previewed(hub, tmp_path):
    pack = packs.selective()
    publish(hub, pack.write(tmp_path / "pack"), **{"original/a.safetensors": b"x"})
    assert previewed_bytes() == open_checkpoint(tmp_path / "pack").expert_bytes()
    assert not list((tmp_path / "cache").rglob("*.safetensors"))
    source = TensorFolder(fetch_model(REPO))
    assert not source.absent and any(it.parent != source.model_dir for it in source.shards)
    assert error(pack, REPO) < 1e-5 and downloaded(hub, "original") == []


def test_an_unreachable_hub_names_the_setting_that_uses_the_cache(hub, monkeypatch, refused):
    expected = open_checkpoint(REPO).expert_bytes()
    hub.shutdown()
    hub.server_close()
    assert open_checkpoint(REPO).expert_bytes() == expected
    with refused("cannot be reached", "HF_HUB_OFFLINE=1"):
        previewed_bytes()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert previewed_bytes() == expected


def test_a_cache_without_the_optional_lists_works_offline(hub, tmp_path, monkeypatch):
    optional = {"SHA256SUMS": b"", "quantization_config.json": b"{}"}
    publish(hub, packs.experts_only(128).write(tmp_path / "pack"), **optional)
    folder = open_checkpoint(REPO).model_dir
    for name in optional:
        (folder / name).unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_checkpoint(REPO).layers == [0]
