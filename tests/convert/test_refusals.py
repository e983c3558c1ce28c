"""What cannot end well is refused, as early as it can be known, and nothing wrong is finished."""

import os
import shutil
import threading

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from sglang_laguna.checkpoint.markers import UNFINISHED_MARKER
from sglang_laguna.cli.convert import command
from sglang_laguna.convert import preflight, request
from sglang_laguna.convert.options import Stage
from sglang_laguna.convert.quantizers import gpu_search
from sglang_laguna.convert.sources.source import Source
from sglang_laguna.convert.stages import encode
from sglang_laguna.convert.work import lock
from sglang_laguna.errors import LagunaError
from sglang_laguna.storage.files import read_json, save_tensors, write_json
from sglang_laguna.storage.hub import Snapshot
from tests.convert.cases import contents, convert, edited_copy, later

EXPERTS = "model.layers.1.mlp.experts"
FP8 = {"quant_method": "fp8"}


@pytest.fixture
def hub(sources, tmp_path, monkeypatch):
    """A hub model with some changes to its config, whose weights must not be fetched."""

    def hub(**config):
        folder = edited_copy(sources("qwen"), tmp_path / "snapshot", **config)
        for path in folder.glob("*.safetensors"):
            path.unlink()
        monkeypatch.setattr(Snapshot, "open", lambda repo, *_: Snapshot(repo, folder, None))
        monkeypatch.setattr(request, "fetch_model", lambda *_: pytest.fail("it was downloaded"))
        return "some/model"

    return hub


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({"model_type": "dbrx"}, {}, "model_type"),
        ({"vocab_size": ...}, {}, "vocab_size"),
        ({"rope_parameters": {"rope_type": "nope"}}, {}, "transformers refuses"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": "x"}}, {}, "refuses"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 0}}, {}, "RoPE"),
        ({"quantization_config": {"quant_method": "awq"}}, {"bpw": 3}, "quantized by 'awq'"),
        ({"quantization_config": {"quant_method": "exl3"}}, {"bpw": 3}, "EXL3 already"),
        ({"quantization_config": FP8 | {"config_groups": 2}}, {"bpw": 3}, "config_groups is 2"),
        (
            {"quantization_config": FP8 | {"config_groups": {"a": {"targets": 1}}}},
            {"bpw": 3},
            "names",
        ),
        ({"moe_intermediate_size": 192}, {}, "with --bpw"),
        ({}, {"expert_gib": 1e-5}, "too little"),
        ({}, {"bpw": 2, "hot_layers": "0"}, "too little"),
        ({}, {"bpw": 2.5, "rates": "3,4"}, "at least 3 bits"),
    ],
)
def test_a_hub_model_is_refused_from_its_config(hub, text, out, config, options, message):
    with pytest.raises(LagunaError, match=message):
        convert(hub(**config), out, text, **options)
    assert not out.exists()


def test_a_folder_has_no_revisions(sources, out):
    with pytest.raises(LagunaError, match="--revision is for a hub id"):
        command(str(sources("qwen")), out, revision="v2")


def test_the_estimate_comes_before_the_download(hub, text, out, capsys):
    model = hub()
    assert not convert(model, out, text, bpw=3, dry_run=True)
    estimate = capsys.readouterr().out
    assert "The routed experts will take" in estimate
    with pytest.raises(pytest.fail.Exception, match="it was downloaded"):
        convert(model, out, text, bpw=3)
    assert capsys.readouterr().out == estimate and not out.exists()


@pytest.mark.parametrize(
    ("device", "message"),
    [("cpu", r"needs a C\+\+ compiler"), ("cuda", "nvcc was not found.*`convert` extra.*the CPU")],
)
def test_a_missing_tool_is_reported_at_once(hub, text, out, monkeypatch, device, message):
    monkeypatch.setattr(preflight, "compute_device", lambda: torch.device(device))
    monkeypatch.setattr(gpu_search, "card_arch", lambda device: 90)
    monkeypatch.setattr("sglang_laguna.ops.toolkit._candidates", list)
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(LagunaError, match=message):
        convert(hub(), out, text)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("qwen", f"{EXPERTS}.2.down_proj.bias"),
        ("qwen", f"{EXPERTS}.4.down_proj.weight"),
        ("qwen", f"{EXPERTS}.2.down_proj.weight_scale"),
        ("granite", "model.layers.1.block_sparse_moe.input_linear.bias"),
        ("modelopt", f"{EXPERTS}.3.up_proj.pre_quant_scale"),
        ("nvfp4", f"{EXPERTS}.3.up_proj.weight_zero_point"),
    ],
)
def test_an_experts_tensor_is_never_dropped(sources, text, tmp_path, out, kind, name):
    folder = edited_copy(
        sources(kind), tmp_path / "source", lambda t: t.update({name: torch.ones(128)})
    )
    with pytest.raises(LagunaError, match=f"holds {name}"):
        convert(folder, out, text)
    assert not out.exists()


def test_one_changed_byte_of_the_source_is_refused_but_a_copy_is_not(
    encoder, sources, text, tmp_path, out
):
    folder = shutil.copytree(sources("qwen"), tmp_path / "source")
    convert(folder, out, text, stage=Stage.CALIBRATE)
    path, identity = folder / "model.safetensors", Source(folder).identity()
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(-2, os.SEEK_END)
        file.write(b"\x55")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert Source(folder).identity() == identity  # its samples miss the byte
    for run in (lambda: convert(folder, out, text), lambda: later(Stage.PLAN, folder, out)):
        with pytest.raises(LagunaError, match=r"model\.safetensors has changed"):
            run()
    assert convert(sources("qwen"), out, text)


def test_beside_a_running_conversion_only_its_own_settings_may_work(
    encoder, sources, text, tmp_path, out, monkeypatch
):
    convert(sources(), tmp_path / "alone", text)
    monkeypatch.setattr(lock, "_PATIENCE_SECONDS", 0.2)
    has_started, may_go_on = threading.Event(), threading.Event()

    def held_up(*arguments):
        if threading.current_thread() is first:
            has_started.set()
            may_go_on.wait(120)
        return encoder(*arguments)

    monkeypatch.setattr(encode, "encode_matrices", held_up)
    first = threading.Thread(target=convert, args=(sources(), out, text), kwargs={"layers": "1"})
    first.start()
    try:
        assert has_started.wait(120)
        # Nothing has been written yet, so without the lock the plan could still be changed.
        for target, work in ((out, None), (tmp_path / "other", out / "work")):
            with pytest.raises(LagunaError, match="with other settings is running"):
                convert(sources(), target, text, tier="TR2", work=work)
        assert not convert(sources(), out, text, layers="2")
    finally:
        may_go_on.set()
        first.join()
    assert contents(out) == contents(tmp_path / "alone")


@pytest.mark.parametrize("options", [{}, {"bpw": 3.0}], ids=["tier", "bpw"])
def test_a_finished_output_that_has_lost_a_file_is_not_called_finished(
    encoder, sources, text, tmp_path, out, options
):
    convert(sources("qwen"), out, text, **options)
    for path in [
        *out.rglob("*.safetensors"),
        *out.rglob("*map.json"),
        *out.glob("*index.json"),
        out / "config.json",
        out / "tokenizer.json",
    ]:
        path.rename(tmp_path / "lost")
        with pytest.raises(LagunaError, match=r"damaged|not empty"):
            convert(sources("qwen"), out, text, **options)
        (tmp_path / "lost").rename(path)
    assert convert(sources("qwen"), out, text, **options)


def test_a_damaged_scratch_file_is_named(encoder, sources, text, out):
    source, work = sources("qwen"), out / "work"
    convert(source, out, text, bpw=3.3, stage=Stage.CALIBRATE)
    later(Stage.PLAN, source, out)
    later(Stage.ENCODE, source, out, layers="0")

    def refused(path, stage):
        with pytest.raises(LagunaError, match=f"{path.name} is damaged; delete it"):
            later(stage, source, out)

    for name, change in [
        ("calibration.json", {"tokens": "600"}),
        ("plan.json", {"bpw": None}),
        ("plan.json", {"hot_layers": [7]}),
        ("provenance.json", {"digests": []}),
        ("layer-01/split.json", {"tail": [0, 1, 2, 2]}),
        ("layer-01/split.json", {"rates": {"front": [3] * 4, "down": [3, 3, 3, 9]}}),
    ]:
        write_json(work / name, (saved := read_json(work / name)) | change)
        refused(work / name, Stage.PACK)
        write_json(work / name, saved)
    # As a copy between hosts leaves them when it is cut short.
    for pattern in ("layer-01/tail-weights*", "layer-00/encoded/*"):
        path = min(work.glob(pattern))
        path.write_bytes(path.read_bytes()[:-1000] + bytes(1000))
        refused(path, Stage.ENCODE)
        path.unlink()
    assert convert(source, out, text, bpw=3.3)


def test_a_folder_that_the_first_release_left_half_done_resumes(
    encoder, sources, text, tmp_path, out
):
    convert(sources(), tmp_path / "whole", text)
    convert(sources(), out, text, layers="1")
    # These are the files and the fields that it wrote.
    (out / "work/provenance.json").unlink()
    for path in (out / "work").rglob("*.safetensors"):
        with safe_open(path, "pt") as file:
            save_tensors(path, load_file(path), {"origin": file.metadata()["origin"]})
    plan = {"tier", "expert_gib", "bits", "hot_layers", "keep_layers", "min_routed_tokens"}
    assert read_json(out / "work/plan.json").keys() == plan
    marked = read_json(out / UNFINISHED_MARKER)["settings"]
    assert marked.keys() == plan | {"source", "text", "tokens", "row_length"}
    encoder.tasks.clear()
    assert convert(sources(), out, text)
    assert encoder.experts == 3 and contents(out) == contents(tmp_path / "whole")
