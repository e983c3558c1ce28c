import re
import sys

from tqdm import tqdm

from sglang_laguna.progress import DownloadLines, progress


def run():
    with progress("outer", 6, "expert", steps_a_unit=3) as outer:
        with progress("inner", 2, "layer") as inner:
            inner.update(2)
        outer.update(6)


def test_off_a_terminal_progress_is_plain_lines(capsys):
    run()
    assert re.sub(r" \[.* so far, .* left\]", "", capsys.readouterr().err) == (
        "outer: 0%, 0/2 experts\n"
        "inner: 0%, 0/2 layers\n"
        "inner: 100%, 2/2 layers\n"
        "outer: 100%, 2/2 experts\n"
    )


def test_on_a_terminal_it_is_a_bar(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    run()
    assert "\router: 100%|" in capsys.readouterr().err


def test_a_resumed_run_estimates_from_its_own_work():
    with progress("encode", 96, "expert", done=60, steps_a_unit=3) as bar:
        bar.update(6)
        assert "[00:10 so far, 00:50 left]" in bar.format_meter(**bar.format_dict | {"elapsed": 10})


def test_a_download_gives_a_line_every_ten_seconds_however_often_it_is_redrawn(capsys):
    with DownloadLines(desc="Fetching", total=9) as bar:
        for waited in (0, 6, 6, 6):
            bar.start_t -= waited
            bar.n += 1
            bar.refresh()
        bar.start_t -= 60  # closing it adds none
    assert capsys.readouterr().err == "Fetching: 3/9 [00:12 so far]\n"


def test_lines_send_no_cursor_codes_when_more_are_open_than_a_screen_has_rows(capsys):
    """The hub client leaves two open for each download, until they are collected."""
    left_open = [DownloadLines(total=1) for _ in range(30)]
    for lines in left_open:
        lines.close()
    assert capsys.readouterr().err == ""


def test_a_message_that_is_written_through_tqdm_erases_no_line(capsys):
    with progress("pack", 2, "shard"):
        tqdm.write("a warning", file=sys.stderr)
    assert capsys.readouterr().err == "pack: 0%, 0/2 shards [00:00 so far, ? left]\na warning\n"
