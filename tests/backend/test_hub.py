"""A hub id as `--model-path`, against a hub on the loopback interface."""

import threading
from dataclasses import replace
from http.server import ThreadingHTTPServer

import pytest

from sglang_laguna.demo.run import MODEL
from sglang_laguna.testing.check import ask
from sglang_laguna.testing.network import HOST
from sglang_laguna.testing.tolerance import LOGPROB_LIMIT
from sglang_laguna.testing.writers import write_hybrid
from tests.checkpoint.test_hub import NEW, OLD, REPO, Handler


class HandlerWithAbsentFiles(Handler):
    """SGLang and transformers ask for many optional files."""

    def do_GET(self):
        try:
            super().do_GET()
        except KeyError:
            self.reply(b"", 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": OLD})

    do_HEAD = do_GET


@pytest.mark.server
def test_a_hub_id_serves_one_commit_and_one_tier_while_main_moves(
    checkpoint, serve, cleanup, tmp_path
):
    folder, reference = checkpoint(replace(MODEL, tier="TR2"), compact=False)
    write_hybrid(MODEL, tmp_path / "other")
    files = {
        str(path.relative_to(root)): path.read_bytes()
        for root in (tmp_path / "other", folder)
        for path in root.rglob("*")
        if path.is_file()
    }
    hub = cleanup.enter_context(ThreadingHTTPServer((HOST, 0), HandlerWithAbsentFiles))
    hub.commits, hub.main, hub.next_main, hub.downloads = {OLD: files, NEW: files}, OLD, NEW, []
    threading.Thread(target=hub.serve_forever, daemon=True).start()
    cleanup.callback(hub.shutdown)

    env = {
        "HF_ENDPOINT": f"http://{HOST}:{hub.server_port}",
        "HF_HOME": str(tmp_path / "home"),
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
        "LAGUNA_HYBRID_TIER": "TR2",
    }
    server = serve(REPO, "cpu", env=env)
    server.wait_for()
    assert reference.median_error(ask(server)) < LOGPROB_LIMIT
    fetched = [name for _, name in hub.downloads if "expert-" in name]
    assert sorted(fetched) == sorted(name for name in files if "/tr2/" in name)
    assert hub.main == NEW and {commit for commit, _ in hub.downloads} == {OLD}
