"""Imports run one way, in the order of the table in the architecture's page."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "sglang_laguna"


def rows():
    """By each package or module, its row."""
    table = (ROOT / "docs/architecture.md").read_text().split("## Packages")[1].split("\n## ")[0]
    cells = re.findall(r"^\| (`.*?) \|", table, re.M)
    return {name: at for at, cell in enumerate(cells) for name in re.findall(r"`(\w+)", cell)}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                if match := re.match(r"sglang_laguna\.(\w+)", prefix + alias.name):
                    yield match[1]


def test_no_module_imports_from_a_row_above_its_own():
    order, upward = rows(), set()
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        name = path.relative_to(PACKAGE)
        own = order[name.parts[0].removesuffix(".py")]
        upward |= {f"{name}: {it}" for it in imported(path) if order.get(it, own) < own}
    assert not upward


def test_the_commands_that_judge_a_checkpoint_need_no_test_code():
    for path in (*PACKAGE.glob("bench/*.py"), *PACKAGE.glob("reports/*.py")):
        assert "testing" not in imported(path), path
