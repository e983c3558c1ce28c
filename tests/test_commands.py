"""What every command shares."""

import re
import tomllib
from pathlib import Path

import pytest
from typer.testing import CliRunner

import sglang_laguna
from sglang_laguna.cli.main import app
from sglang_laguna.environment import KNOWN_SETTINGS

ROOT = Path(__file__).parents[1]
PACK = str(ROOT / "tests/golden/packs/qwen3-mixed")


def test_the_version_is_the_projects():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert sglang_laguna.__version__ == version
    assert CliRunner().invoke(app, ["--version"]).stdout == f"sglang-laguna {version}\n"


def test_a_wheel_would_hold_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {path.parent.relative_to(ROOT) for path in (ROOT / "sglang_laguna").rglob("*.py")}
    assert {".".join(folder.parts) for folder in folders} == set(listed) - {"sglang_laguna.kernels"}


def test_the_shell_completes_commands():
    typed = {
        "_SGLANG_LAGUNA_COMPLETE": "complete_bash",
        "COMP_WORDS": "sglang-laguna ver",
        "COMP_CWORD": "1",
    }
    assert CliRunner().invoke(app, prog_name="sglang-laguna", env=typed).stdout.split() == [
        "verify"
    ]


@pytest.mark.parametrize(
    ("name", "nearest"),
    [
        ("LAGUNA_HYBRID_ACTIVATION", "ACTIVATIONS"),
        ("LAGUNA_HYBRID_TIERMAP", "TIER_MAP"),
        ("laguna_hybrid_portable", "PORTABLE"),
    ],
)
def test_a_mistyped_setting_gets_a_warning_with_the_nearest(name, nearest):
    result = CliRunner().invoke(
        app, ["inspect", PACK], env={name: "1", "LAGUNA_HYBRID_PORTABLE": "1"}
    )
    assert result.exit_code == 0
    assert result.stderr == (
        f"warning: {name} is not a setting, and is ignored. "
        f"The nearest is LAGUNA_HYBRID_{nearest}.\n"
    )


def test_inspect_warns_of_a_tier_that_a_pack_cannot_have():
    result = CliRunner().invoke(app, ["inspect", PACK], env={"LAGUNA_HYBRID_TIER": "TR2"})
    assert result.exit_code == 0
    assert result.stderr.startswith(f"warning: LAGUNA_HYBRID_TIER is ignored: {PACK} ")


@pytest.mark.parametrize("command", [command.name for command in app.registered_commands])
def test_every_command_warns_and_all_but_the_demo_take_a_revision(command):
    result = CliRunner().invoke(app, [command, "--help"], env={"LAGUNA_HYBRID_TEIR": "1"})
    assert "The nearest is LAGUNA_HYBRID_TIER." in result.stderr
    assert ("--revision" in result.stdout) == (command != "demo")


def test_the_known_settings_are_those_that_are_read_and_documented():
    def named_in(paths):
        return set(
            re.findall(r"LAGUNA_HYBRID_([A-Z_]+)", "".join(path.read_text() for path in paths))
        )

    assert named_in((ROOT / "sglang_laguna").rglob("*.py")) == set(KNOWN_SETTINGS)
    assert named_in([ROOT / "docs/serving.md"]) == set(KNOWN_SETTINGS)
