"""What programs that were written for an earlier release may use. Add to these lists; cut none."""

import inspect
import pkgutil

import pytest
from typer.main import get_command

from sglang_laguna.cli.main import app

OPTIONS = {
    "convert": "--tier --expert-gib --bits --hot-layers --keep-layers --min-routed-tokens "
    "--accept-uncalibrated --accept-errors --calibration --tokens --stage --layers --work "
    "--keep-work",
    "demo": "",
    "eval": "--reference --text --tokens --json",
    "inspect": "--json --plot",
    "verify": "--layer --device --dtype --tp-size",
}
PARAMETERS = {
    "sglang_laguna:load_layer": "model_dir index device tp_rank tp_size",
    "sglang_laguna:hybrid_moe": "x topk_weights topk_ids layer workspace",
    "sglang_laguna:Workspace": "layers max_rows top_k",
    "sglang_laguna.checkpoint.models:Family": "block router projections stacked width_key "
    "sparse_layers",
}
MOVED = {
    "sglang_laguna.checkpoint.models:FAMILIES": "sglang_laguna.models.spec:FAMILIES",
    "sglang_laguna.demo.server:CPU_SHIM": "sglang_laguna.testing.server:CPU_SHIM",
    "sglang_laguna.ops.cuda:PORTABLE_SETTING": "sglang_laguna.ops.settings:PORTABLE_SETTING",
}


@pytest.mark.parametrize("command", OPTIONS)
def test_a_command_keeps_its_options(command):
    parameters = get_command(app).commands[command].params
    assert {option for it in parameters for option in it.opts} >= set(OPTIONS[command].split())


@pytest.mark.parametrize("name", PARAMETERS)
def test_new_parameters_come_last_and_have_defaults(name):
    released = PARAMETERS[name].split()
    found = list(inspect.signature(pkgutil.resolve_name(name)).parameters.values())
    assert [it.name for it in found[: len(released)]] == released
    assert all(it.default is not it.empty for it in found[len(released) :])


@pytest.mark.parametrize("name", MOVED)
def test_a_moved_name_is_still_at_its_old_place(name):
    assert pkgutil.resolve_name(name) is pkgutil.resolve_name(MOVED[name])
