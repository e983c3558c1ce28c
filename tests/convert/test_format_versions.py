"""What a release wrote must always open. Add a new version beside these files; never rewrite them.

Each is a tiny random Laguna, converted with `--keep-work` and the tests' CPU encoder.
"""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import sglang_laguna
from sglang_laguna.checkpoint.hybrid import open_checkpoint
from sglang_laguna.convert.work.folder import Work

GOLDEN = Path(__file__).parents[1] / "golden"
pytestmark = pytest.mark.parametrize("version", [1])


def test_a_checkpoint_gives_the_output_that_it_gave(version):
    saved = load_file(GOLDEN / f"format-{version}-layer.safetensors")
    layer = sglang_laguna.load_layer(GOLDEN / f"format-{version}", 1, "cpu")
    out = sglang_laguna.hybrid_moe(saved["x"], saved["weights"], saved["ids"], layer)
    torch.testing.assert_close(out, saved["out"])


def test_a_calibration_still_belongs_to_its_checkpoint(version):
    folder = GOLDEN / f"format-{version}"
    work, tier_map = Work(folder / "work"), open_checkpoint(folder).layout.tier_map
    files, plan = work.layer(1), tier_map.layers[1]
    assert work.conversion_id() == tier_map.conversion_id
    assert tuple(files.split().tail) == plan.tail
    assert tuple(files.stats().saliency) == plan.saliency
    assert tuple(files.inputs().ids.flatten().bincount().tolist()) == plan.routed_tokens
