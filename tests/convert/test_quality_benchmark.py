import json

import torch

from benchmarks import encoder as encoder_benchmark
from benchmarks import quality
from sglang_laguna.convert.data import text as texts
from sglang_laguna.convert.options import Stage
from sglang_laguna.convert.quantizers import trellis
from sglang_laguna.convert.stages.encode import encode_layer
from sglang_laguna.convert.work.folder import Work
from tests.convert.cases import convert


def test_a_prepared_layer_is_measured(encoder, sources, text, tmp_path, out, monkeypatch):
    monkeypatch.setattr(texts, "default_documents", lambda held_out: texts.read_documents(text))
    for stage in (Stage.CALIBRATE, Stage.PLAN):
        convert(sources(), out, text, stage=stage, hot_layers="1")
    quality.prepare(Work(out / "work"), str(sources()), str(sources()), tokens=64)
    assert quality.measure(out, 2, tmp_path / "report.json", quality.STEPS)
    errors = json.loads((tmp_path / "report.json").read_text())["errors"]
    # The original is itself NVFP4, so only bf16's rounding separates the two.
    assert errors["all_nvfp4"] < 0.01 < errors["hybrid"] < 0.5


def test_the_encoder_benchmarks_layer_can_be_encoded(encoder, tmp_path, monkeypatch):
    for name, size in {"HIDDEN": 128, "WIDTH": 128, "DEFAULT_TOKENS": 4096}.items():
        monkeypatch.setattr(encoder_benchmark, name, size)
    work = Work(tmp_path)
    encoder_benchmark.write_layer(work, count=2, bits=3, device=torch.device("cpu"))
    encode_layer(trellis.load_encoder(), work, tmp_path, 1, lambda: None)
    assert len(list(tmp_path.glob("custom/layer-01/expert-*"))) == 2
