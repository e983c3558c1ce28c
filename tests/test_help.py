import pytest
from typer.testing import CliRunner

from sglang_laguna.cli.main import app


@pytest.mark.parametrize("command", [[], *([it.name] for it in app.registered_commands)], ids=str)
def test_switches_are_shown_without_a_value(command):
    text = CliRunner().invoke(app, [*command, "--help"], catch_exceptions=False).stdout
    assert "--help" in text and "bool" not in text.lower()
